//! Copies a bias of any strides into [chunks](crate::params::Bias). Each thread writes one.

use crate::arch;
use crate::kernel::Kernel;
use crate::tensor::Tensor;

pub const THREADS: u32 = 256;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub source: Tensor,
    /// The bytes from one of a row's numbers to the next.
    pub source_step: u64,
    /// The numbers in a row. Those outside it are the nearest.
    pub source_length: u32,
    /// Chunk `i` starts with the number `i * spacing - lead`.
    pub spacing: u32,
    pub lead: u32,
    /// The address of the copy, which is compact, as (batch, heads, rows, chunks).
    pub target: u64,
    /// The chunks in all.
    pub count: u64,
    /// The extents but for the batch. None is 0.
    pub extents: [u32; 3],
    pub is_f32: u32,
    /// The axis of `extents` along which neighbouring threads work, since the source's numbers are closest there.
    pub inner_axis: u32,
}

small_kernel!(align_bias(Params) = kernel; threads: THREADS, min_blocks: 4);

pub static KERNEL: Kernel = align_bias::KERNEL;

/// # Safety
/// The source is readable, and the target aligned and writable.
#[inline]
unsafe fn kernel(params: &Params, _: u64) {
    let index = arch::block_idx() as u64 * THREADS as u64 + arch::thread_idx() as u64;
    if index >= params.count {
        return;
    }
    let extents @ [heads, rows, chunks] = params.extents.map(|extent| extent.max(1) as u64);
    let is_inner = [0, 1, 2].map(|axis| axis == params.inner_axis);
    let inner = if is_inner[0] {
        heads
    } else if is_inner[1] {
        rows
    } else {
        chunks
    };
    let (mut place, mut batch) = ([index % inner; 3], index / inner);
    for axis in [2, 1, 0] {
        if !is_inner[axis] {
            (place[axis], batch) = (batch % extents[axis], batch / extents[axis]);
        }
    }
    let [head, row, chunk] = place;
    let index = ((batch * heads + head) * rows + row) * chunks + chunk;
    let first = chunk as i32 * params.spacing as i32 - params.lead as i32;
    let source = params.source.row(batch as u32, row as u32, head as u32);
    let address =
        |i: usize| source + (first + i as i32).min(params.source_length as i32 - 1).max(0) as u64 * params.source_step;
    if params.is_f32 != 0 {
        let numbers = [0, 4].map(|half| core::array::from_fn(|i| arch::load_global(address(half + i))));
        (0..2)
            .for_each(|half| arch::store_global_x4(params.target + 32 * index + 16 * half as u64, numbers[half], true));
    } else {
        let pair = |i: usize| arch::load_global_u16(address(2 * i)) | arch::load_global_u16(address(2 * i + 1)) << 16;
        arch::store_global_x4(params.target + 16 * index, core::array::from_fn(pair), true);
    }
}
