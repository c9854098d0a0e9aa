//! What the passes need to know of each query: in the workspace, and for a streamed block in shared memory.

use crate::arch::{self, Format};
use crate::score::ScoreMod;
use crate::tensor::Tensor;
use crate::tile::{Extent, Storage, column};
use crate::work::{Rows, WorkTile};
use core::f32::consts::LOG2_E;

/// The size of a [`RowStats`] in the workspace.
pub const BYTES: u64 = 16;

/// Whether an LSE is *extreme*: so large that its rounding in f32 could keep a P of 1 from rounding to 1 in `E`.
#[inline]
pub(crate) fn is_extreme<E: Storage>(lse: f32) -> bool {
    (lse * LOG2_E).abs() >= if matches!(E::FORMAT, Format::F16) { 8192.0 } else { 65536.0 }
}

/// A query's row statistics. [`preprocess`](super::preprocess) writes them, and the pass over queries refines them for
/// the passes over keys. A key's P is `2^((logit - base) * log2(e) + shift)`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RowStats {
    /// `base` minus the LSE, in powers of two. It is -inf in a fully masked row, so that every P is 0.
    pub shift: f32,
    /// `dO . O`, less the LSE's gradient.
    pub delta: f32,
    /// 0, unless the LSE is extreme.
    pub base: f32,
    /// 1 if `base` is the row's largest logit so far, which the pass over queries raises as it goes. P then does not
    /// depend on how the forward pass rounded. Otherwise an extreme LSE is its own `base`.
    pub finds_max: u32,
}

impl RowStats {
    /// Zeros, unless it `exists`.
    ///
    /// # Safety
    /// If it exists, an earlier kernel has written it.
    #[inline]
    pub(crate) unsafe fn load(address: u64, exists: bool) -> Self {
        let [shift, delta, base, finds_max] = arch::load_global_x4(address, exists);
        let [shift, delta, base] = [shift, delta, base].map(f32::from_bits);
        Self { shift, delta, base, finds_max }
    }

    /// Those of this lane's two rows of a tile of queries.
    ///
    /// # Safety
    /// `stats` holds the rows.
    #[inline]
    pub(crate) unsafe fn of_rows(stats: &Tensor, rows: &Rows) -> [Self; 2] {
        rows.mine().map(|query| Self::load(rows.tile.query_address(stats, query), query.exists))
    }

    /// Those of query `token + skip`, which a tile of keys streams, or zeros past the sequence's end.
    ///
    /// # Safety
    /// `stats` holds that sequence and head.
    #[inline]
    pub(crate) unsafe fn of_streamed(
        stats: &Tensor,
        WorkTile { sequence, .. }: &WorkTile,
        head: u32,
        token: u32,
        skip: u32,
    ) -> Self {
        Self::load(
            stats.row(sequence.batch, sequence.first_key + token, head) + BYTES * skip as u64,
            token + skip < sequence.keys,
        )
    }

    /// The probability of its head's sink.
    ///
    /// # Safety
    /// The sinks, if any, are readable.
    #[inline]
    pub(crate) unsafe fn sink_probability(&self, score_mod: &ScoreMod, head: u32) -> f32 {
        if !score_mod.has_sinks() {
            return 0.0;
        }
        let excess = arch::min_nan(score_mod.sink(head), f32::MAX) - self.base;
        arch::exp2(arch::min_nan(arch::fma(excess, LOG2_E, self.shift), 0.0))
    }

    /// # Safety
    /// The address is writable if it is `wanted`.
    #[inline]
    pub(crate) unsafe fn store(self, address: u64, wanted: bool) {
        let [shift, delta, base] = [self.shift, self.delta, self.base].map(f32::to_bits);
        arch::store_global_x4(address, [shift, delta, base, self.finds_max], wanted);
    }
}

/// A part of a [`RowStats`], by its place.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Shift,
    Delta,
    Base,
}

/// The row statistics of a block of queries, field by field, ordered so that one load gives a lane the numbers of its
/// columns in two fragments.
#[derive(Clone, Copy)]
pub(crate) struct BlockStats(pub u32);

impl BlockStats {
    /// A multiple of 1024, so that tiles may follow.
    pub const fn bytes<W: Extent>() -> u32 {
        (W::N as u32 * BYTES as u32).next_multiple_of(1024)
    }

    /// # Safety
    /// Nothing else is using the place of query `index + skip`. `skip` is a multiple of 16.
    #[inline]
    pub unsafe fn store<W: Extent>(self, index: u32, skip: u32, row_stats: RowStats) {
        let place = self.0 + 4 * (index / 16 * 16 + index % 8 / 2 * 4 + index % 16 / 8 * 2 + index % 2);
        for (field, number) in [row_stats.shift, row_stats.delta, row_stats.base].into_iter().enumerate() {
            arch::store_shared(
                place + 4 * skip + (4 * W::N * field) as u32,
                number.to_bits(),
                index + skip < W::N as u32,
            );
        }
    }

    /// One field of this lane's columns in fragments `2 * pair` and `2 * pair + 1`.
    ///
    /// # Safety
    /// A barrier orders this after the stores.
    #[inline]
    pub unsafe fn load<W: Extent>(self, field: Field, pair: usize) -> [f32; 4] {
        arch::load_shared_x4(self.0 + 8 * column() + (4 * W::N * field as usize + 64 * pair) as u32).map(f32::from_bits)
    }
}
