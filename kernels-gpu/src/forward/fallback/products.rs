//! The fallback's two products, with `mma.sync` on operands from global memory. They widen e4m3 to f16.

use crate::arch;
use crate::config::Config;
use crate::forward::{Wide, load_cached};
use crate::params::Forward;
use crate::tile::warp::{RightFragment, RightOperand};
use crate::tile::{Accumulator, Element, Extent, N, Storage};
use crate::work::Rows;

/// Keys in one step.
pub type Keys<C> = <C as Config>::FallbackKeys;
/// The output's columns in one pass over the keys.
pub type Columns = N<64>;
/// Each lane loads 8 adjacent columns of V, so column `n` of fragment `j` is the output's column `8n + j`.
pub type Output = Accumulator<Columns>;

/// The dot products with the keys from `start`. Each lane loads 8 adjacent columns of both operands: their order does
/// not matter.
///
/// # Safety
/// The warp is converged, and `params` describes the tensors that the rows are in.
#[inline]
pub unsafe fn dot_products<C: Config>(params: &Forward, rows: &Rows, lane: u32, start: u32) -> Accumulator<Keys<C>> {
    let tile = &rows.tile;
    let queries = rows.mine().map(|query| tile.query_address(&params.q, query));
    let key = |j: usize| start + 8 * j as u32 + lane / 4;
    let mut keys = Keys::<C>::repeat(0);
    let keys = keys.as_mut();
    (0..Keys::<C>::N / 8).for_each(|j| keys[j] = tile.key_address(&params.schedule.cache.opaque(), &params.k, key(j)));
    // Three or four warpgroups have fewer registers for loads that are under way.
    let runs = if C::IS_HOPPER && C::VARIANT.groups() * C::VARIANT.blocks > 2 { 1 } else { 2 };
    let (mut scores, mut first_column) = (Accumulator::zero(), 0);
    while first_column < params.head_dim {
        for run in 0..runs {
            let at = first_column + 32 * run + lane % 4 * 8;
            let exists = at < params.head_dim;
            let [upper, lower] =
                queries.map(|query| C::Element::load_wide(query + (C::Element::BYTES * at) as u64, exists));
            for j in 0..Keys::<C>::N / 8 {
                let k = load_cached::<C>(params, keys[j], at, (key(j) < tile.sequence.keys) & exists);
                let d = &mut scores.fragments_mut()[j];
                for i in [0, 2] {
                    *d = arch::mma(
                        Wide::<C>::FORMAT,
                        [upper[i], lower[i], upper[i + 1], lower[i + 1]],
                        [k[i], k[i + 1]],
                        *d,
                    );
                }
            }
        }
        first_column += 32 * runs;
    }
    scores
}

/// This lane's share of a step's values: of each 16 keys, 8 columns of four.
pub struct LoadedValues([[[u32; 4]; 4]; 2]);

impl LoadedValues {
    /// # Safety
    /// As [`dot_products`].
    #[inline]
    pub unsafe fn load<C: Config>(params: &Forward, rows: &Rows, lane: u32, start: u32, first_column: u32) -> Self {
        let (tile, at) = (&rows.tile, first_column + lane / 4 * 8);
        Self(core::array::from_fn(|step| {
            [0, 1, 8, 9].map(|offset| {
                if 16 * step >= Keys::<C>::N {
                    return [0; 4];
                }
                let key = start + 16 * step as u32 + lane % 4 * 2 + offset;
                let row = tile.key_address(&params.schedule.cache.opaque(), &params.v, key);
                load_cached::<C>(params, row, at, (key < tile.sequence.keys) & (at < params.value_dim))
            })
        }))
    }
}

impl<E: Element, K: Extent> RightOperand<E, K> for LoadedValues {
    #[inline(always)]
    unsafe fn for_each(&self, mut visit: impl FnMut(usize, RightFragment)) {
        for j in 0..Columns::N / 8 {
            let picks = if j.is_multiple_of(2) { 0x5410 } else { 0x7632 };
            visit(j, self.0.map(|v| [0, 2].map(|key| arch::permute(v[key][j / 2], v[key + 1][j / 2], picks))));
        }
    }
}
