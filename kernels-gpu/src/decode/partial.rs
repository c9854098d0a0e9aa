//! A *partial result*: that of a query over some of its keys, in shared or global memory.
//!
//! It is the output accumulator in f32, then its [`MaxAndSum`]. Keeping the max apart from the
//! sum, and not as an LSE, keeps the merge exact for logits of any size.

use super::Config;
use crate::arch;
use crate::params::Forward;
use crate::score::ScoreMod;
use crate::softmax::MaxAndSum;
use crate::tile::{Accumulator, Element, Extent, Storage, column, lane, widening};
use crate::work::{Query, WorkTile};
use core::hint::select_unpredictable;

/// The size of a partial result in global memory.
pub const fn partial_bytes(value_dim: u32) -> u32 {
    4 * value_dim + 16
}

/// The size of a partial result in shared memory, which puts the rows that a warp writes at once in different banks.
pub const fn shared_bytes<W: Extent>() -> u32 {
    4 * W::N as u32 + 32
}

/// Writes a fragment's rows as partial results in shared memory, each at `place(row)` if it has one.
///
/// # Safety
/// Nothing else is using those places.
#[inline]
pub unsafe fn store_partial<C: Config>(
    values: &Accumulator<C::Dim>,
    maxes_and_sums: [MaxAndSum; 2],
    place: impl Fn(u32) -> Option<u32>,
) {
    for row in 0..2 {
        let place = place(lane() / 4 + 8 * row as u32);
        let (partial, wanted) = (place.unwrap_or(0), place.is_some());
        for j in 0..C::Dim::N / 8 {
            let (pair, at) = if C::IS_FP8 {
                widening::adjacent(values, row, j)
            } else {
                ([0, 1].map(|i| values.fragments()[j][2 * row + i]), 8 * j as u32 + column())
            };
            arch::store_shared_x2(partial + 4 * at, pair.map(f32::to_bits), wanted);
        }
        let stats = [maxes_and_sums[row].max, maxes_and_sums[row].sum].map(f32::to_bits);
        arch::store_shared_x2(partial + 4 * C::Dim::N as u32, stats, wanted & (column() == 0));
    }
}

/// Four columns of a partial result, with its row max and row sum.
#[derive(Clone, Copy)]
pub struct Partial {
    values: [f32; 4],
    stats: MaxAndSum,
}

impl Partial {
    const EMPTY: Self = Self { values: [0.0; 4], stats: MaxAndSum::EMPTY };

    #[inline]
    fn from_bits(values: [u32; 4], max: u32, sum: u32) -> Self {
        Self {
            values: values.map(f32::from_bits),
            stats: MaxAndSum { max: f32::from_bits(max), sum: f32::from_bits(sum) },
        }
    }

    /// # Safety
    /// A barrier orders this after [`store_partial`].
    #[inline]
    pub unsafe fn load_shared<W: Extent>(partial: u32, column: u32) -> Self {
        let [max, sum] = arch::load_shared_x2(partial + 4 * W::N as u32);
        Self::from_bits(arch::load_shared_x4(partial + 4 * column), max, sum)
    }

    /// # Safety
    /// The semaphore orders this after [`Self::store`].
    #[inline]
    pub unsafe fn load(partial: u64, column: u32, value_dim: u32) -> Self {
        Self::load_if(true, partial, column, value_dim)
    }

    /// As [`Self::load`] if it `exists`, and otherwise an empty one.
    ///
    /// # Safety
    /// As [`Self::load`], if it exists.
    #[inline]
    pub unsafe fn load_if(exists: bool, partial: u64, column: u32, value_dim: u32) -> Self {
        let [max, sum, ..] = arch::load_fresh_x4(partial + 4 * value_dim as u64, exists);
        let max = select_unpredictable(exists, max, f32::MIN.to_bits());
        Self::from_bits(arch::load_fresh_x4(partial + 4 * column as u64, exists), max, sum)
    }

    /// # Safety
    /// The partial result is aligned to 16 bytes and writable.
    #[inline]
    pub unsafe fn store(self, partial: u64, column: u32, value_dim: u32) {
        arch::store_global_x4(partial + 4 * column as u64, self.values.map(f32::to_bits), true);
        let stats = [self.stats.max, self.stats.sum].map(f32::to_bits);
        arch::store_global_x2(partial + 4 * value_dim as u64, stats, column == 0);
    }

    /// Merges `count` results in their order, with `BATCH` calls of `load(index)` under way at a time.
    #[inline]
    pub fn merge<const BATCH: usize>(count: u32, score_mod: &ScoreMod, load: impl Fn(u32) -> Self) -> Self {
        let (mut merged, mut first) = (Self::EMPTY, 0);
        while first < count {
            // Places past the end repeat the last result, with a factor of 0.
            let parts: [Self; BATCH] = core::array::from_fn(|i| load((first + i as u32).min(count - 1)));
            let rescale =
                merged.stats.raise(parts.map(|part| part.stats.max).into_iter().fold(f32::MIN, arch::max), score_mod);
            merged.values = merged.values.map(|value| value * rescale);
            for i in 0..BATCH {
                let Self { values, stats } = parts[i];
                let factor =
                    select_unpredictable((i as u32) < count - first, merged.stats.exp(stats.max, score_mod), 0.0);
                merged.values = core::array::from_fn(|j| arch::fma(factor, values[j], merged.values[j]));
                merged.stats.sum = arch::fma(factor, stats.sum, merged.stats.sum);
            }
            first += BATCH as u32;
        }
        merged
    }

    /// Merges the results of two lanes whose numbers differ in one `bit`. Both get the same.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn merge_lanes(self, bit: u32, score_mod: &ScoreMod) -> Self {
        let of = |lane: u32| {
            let word = |x: f32| arch::shuffle(x.to_bits(), lane);
            Self::from_bits(self.values.map(word), word(self.stats.max), word(self.stats.sum))
        };
        let [lower, upper] = [lane() & !bit, lane() | bit].map(of);
        Self::merge::<2>(2, score_mod, |index| if index == 0 { lower } else { upper })
    }

    /// Normalises and stores the result over all of a query's keys, which are of type `S`. Under a mask that
    /// `is_custom`, a sum of 0 tells that there are none.
    ///
    /// # Safety
    /// `params` describes the tensors that the query is in.
    #[inline]
    pub unsafe fn epilogue<E: Element, S: Storage>(
        self,
        params: &Forward,
        score_mod: &ScoreMod,
        is_custom: bool,
        (tile, query, column): (&WorkTile, Query, u32),
    ) {
        let is_masked = params.window.is_fully_masked(tile, query.token) | is_custom & (self.stats.sum == 0.0);
        let result = self.stats.result::<E>(score_mod).unless_masked(is_masked).with_sink(score_mod, query);
        let factor = result.normaliser * params.value_descale::<S>(tile);
        let [a, b, c, d] = self.values.map(|value| if is_masked { 0.0 } else { value * factor });
        let address = tile.query_address(&params.out, query) + 2 * column as u64;
        arch::store_global_x2(address, [E::pack(a, b), E::pack(c, d)], true);
        let wants_lse = (params.lse.address != 0) & (column == 0);
        arch::store_global(tile.query_address(&params.lse, query), result.lse.to_bits(), wants_lse);
    }
}
