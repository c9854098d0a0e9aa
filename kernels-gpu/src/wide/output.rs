//! Stores one warp's columns of a fragment's output.

use super::jobs::Partials;
use super::{Config, Params};
use crate::arch;
use crate::tensor::Tensor;
use crate::tile::{Accumulator, Extent, column};
use crate::work::Rows;

/// What the end of the softmax says of this lane's two rows.
#[derive(Clone, Copy)]
pub struct Ending {
    pub factors: [f32; 2],
    /// 0 for a fully masked row, and otherwise 1.
    pub kept: [u32; 2],
}

impl Ending {
    pub const UNCHANGED: Self = Self { factors: [1.0; 2], kept: [1; 2] };
}

/// Stores the `values` as the columns from `first`: normalised in the output, or as they are in partial results.
///
/// # Safety
/// The warp is converged, and `params` describes the tensors that the rows are in.
#[inline]
pub unsafe fn store<C: Config>(
    params: &Params,
    (rows, partials): (&Rows, Partials),
    (mut values, first): (Accumulator<C::Columns>, u32),
    ending: Ending,
) {
    let (out, columns) = (params.forward().out, params.forward().value_dim.saturating_sub(first));
    if !partials.exist() {
        values.scale_rows(ending.factors);
        let mut narrow = values.narrow::<C::Element>();
        narrow.keep_rows(ending.kept.map(|kept| kept != 0));
        return rows.in_tensor(&Tensor { address: out.address + 2 * first as u64, ..out }, columns).store(&narrow);
    }
    for (row, query) in rows.mine().into_iter().enumerate() {
        let address = partials.of_query(params, &rows.tile, query) + 4 * (first + column()) as u64;
        for j in 0..C::Columns::N / 8 {
            let pair = [0, 1].map(|i| values.fragments()[j][2 * row + i].to_bits());
            arch::store_global_x2(address + 32 * j as u64, pair, query.exists & (8 * (j as u32) < columns));
        }
    }
}
