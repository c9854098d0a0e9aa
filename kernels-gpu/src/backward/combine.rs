//! The kernel after a [split](super::split) pass: adds each tile's parts in their order, and ends the tile as the pass
//! would have.

use super::gradients::store_gradient;
use super::refine::RowSums;
use super::split::{blocks, lengths_in_use};
use super::stats::RowStats;
use crate::arch;
use crate::divisor::divide;
use crate::kernel::Kernel;
use crate::tensor::Tensor;
use crate::tile::{Accumulator, Bf16, Element, F16, N, warp};
use crate::work::Rows;

/// The rows that a CTA takes.
pub const CTA_ROWS: u32 = 64;
/// The columns that a warp adds at a time.
pub const COLUMNS: u32 = 32;
/// The parts whose loads are under way together.
const PARTS_AT_ONCE: usize = 4;

/// The grid has `column_groups` CTAs for each [`CTA_ROWS`] rows of each tile.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Those of the pass, but with the schedule of whole tiles, and no columns in a gradient that it does not compute.
    pub pass: super::Params,
    pub gradients: [Tensor; 2],
    /// Rows in a streamed block.
    pub block: u32,
    pub is_over_keys: u32,
    /// The rows of a tile over [`CTA_ROWS`], rounded up.
    pub slices: u32,
    /// The CTAs that share some rows' columns. It is 1 after a pass over queries, whose rows have statistics to refine.
    pub column_groups: u32,
}

small_kernel!(combine_f16(Params) = kernel::<F16>; threads: 2 * CTA_ROWS, min_blocks: 3);
small_kernel!(combine_bf16(Params) = kernel::<Bf16>; threads: 2 * CTA_ROWS, min_blocks: 3);

/// The kernel for f16, then the one for bf16.
pub static KERNELS: [Kernel; 2] = [combine_f16::KERNEL, combine_bf16::KERNEL];

/// # Safety
/// The pass has finished, and the gradients are aligned and writable.
#[inline]
unsafe fn kernel<E: Element>(params: &Params, _: u64) {
    let (pass, is_over_keys) = (&params.pass, params.is_over_keys != 0);
    let (place, mut step) = divide(arch::block_idx(), params.column_groups);
    let (number, slice) = divide(place, params.slices);
    let Some(tile) = pass.schedule.tile(number) else { return };
    let rows = &Rows { tile, first: slice * CTA_ROWS + 16 * warp() };
    if rows.first >= pass.schedule.tile_tokens {
        return;
    }
    // Parts whose heads have lists of their own are not split by length.
    let has_list = pass.custom.lists.exist() & (pass.split.lengths > 1);
    let lengths = lengths_in_use(pass, is_over_keys, blocks(pass, &tile, is_over_keys, has_list, params.block.max(1)));
    let parts = Parts { pass, lengths };

    let factors = if is_over_keys || pass.has_all_keys == 0 { [1.0; 2] } else { parts.refine_stats(rows) };
    // The CTAs of a column group take every so many steps of the first gradient, and go on in the second.
    let mut finish = |partial: Tensor, gradient: Tensor, columns: u32, factors: [f32; 2]| {
        while step * COLUMNS < columns {
            let column = step * COLUMNS;
            let from =
                |tensor: Tensor, bytes: u32| Tensor { address: tensor.address + (bytes * column) as u64, ..tensor };
            let mut sum = parts.sum(rows, &from(partial, 4), columns - column);
            sum.scale_rows(factors);
            store_gradient::<E, _>(&pass.window, rows, &sum, &from(gradient, 2), columns - column);
            step += params.column_groups;
        }
        step -= columns.div_ceil(COLUMNS);
    };
    finish(pass.gradients[0], params.gradients[0], pass.dims[0], factors.map(|factor| factor * pass.scales[0]));
    finish(pass.gradients[1], params.gradients[1], pass.dims[1], [pass.scales[1]; 2]);
}

/// The parts that a tile has. Each method needs a converged warp, under the kernel's contract.
struct Parts<'a> {
    pass: &'a super::Params,
    lengths: u32,
}

impl Parts<'_> {
    /// The sum over the parts of a tensor's first columns.
    #[inline]
    unsafe fn sum(&self, rows: &Rows, partial: &Tensor, columns: u32) -> Accumulator<N<{ COLUMNS as usize }>> {
        let (split, of_first_part, mut sum) = (&self.pass.split, rows.in_tensor(partial, columns), Accumulator::zero());
        let (mut of_heads, mut of_length) = (0, 0);
        while of_heads < split.heads {
            let mut loaded = [Accumulator::<N<{ COLUMNS as usize }>>::zero(); PARTS_AT_ONCE];
            for part in &mut loaded {
                let own = split.rows_of_part(of_first_part, of_heads * split.lengths + of_length);
                *part = own.only_if([of_heads < split.heads; 2]).load_f32();
                (of_heads, of_length) =
                    if of_length + 1 < self.lengths { (of_heads, of_length + 1) } else { (of_heads + 1, 0) };
            }
            for part in &mut loaded {
                sum.update(|entry, row, offset| entry + *part.entry_mut(row, offset));
            }
        }
        sum
    }

    /// As [`RowSums::refine_stats`], from the parts' row sums.
    #[inline]
    unsafe fn refine_stats(&self, rows: &Rows) -> [f32; 2] {
        let (mut sums, stats) = (RowSums::default(), RowStats::of_rows(&self.pass.stats, rows));
        for part in 0..self.lengths {
            sums.add_part(self.pass, rows, part);
        }
        sums.refine_stats(self.pass, rows, [stats.map(|stats| stats.shift), stats.map(|stats| stats.delta)])
    }
}
