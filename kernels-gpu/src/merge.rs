//! Merges partial results of attention: each row becomes the mean of its parts, weighted by `exp(lse)`.
//!
//! Eight neighbouring lanes share a row and take 16 bytes each at a time. A lane writes only the bytes that it has
//! read, and the row's LSE is written once its warp has read it, so the result may replace a part.

use crate::arch;
use crate::kernel::Kernel;
use crate::tensor::Tensor;
use crate::tile::{Bf16, Element, F16};
use core::f32::consts::{LN_2, LOG2_E};

/// The most parts of one launch.
pub const MAX_PARTS: usize = 8;
/// The rows that a CTA works on at once.
pub const CTA_ROWS: u32 = THREADS / ROW_LANES;
const THREADS: u32 = 256;
const ROW_LANES: u32 = 8;
const CHUNK_BYTES: u32 = 16;

/// An output and its LSE, which has one f32 a row.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Part {
    pub out: Tensor,
    pub lse: Tensor,
}

/// The parameters of the merge kernels. Any grid covers all rows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Params {
    pub parts: [Part; MAX_PARTS],
    /// The address of its LSE is 0 when the caller does not want it.
    pub merged: Part,
    /// Batch times tokens times heads.
    pub rows: u64,
    pub tokens: u32,
    pub heads: u32,
    /// A multiple of 16.
    pub row_bytes: u32,
    /// The parts in use.
    pub count: u32,
}

small_kernel!(merge_f16(Params) = kernel::<F16>; threads: THREADS, min_blocks: 4);
small_kernel!(merge_bf16(Params) = kernel::<Bf16>; threads: THREADS, min_blocks: 4);

/// The kernel for f16, then the one for bf16.
pub static KERNELS: [Kernel; 2] = [merge_f16::KERNEL, merge_bf16::KERNEL];

/// # Safety
/// The tensors are aligned, the parts readable and the result writable. Each tensor of the result is either the very
/// same as a part's, or overlaps nothing.
#[inline]
unsafe fn kernel<E: Element>(params: &Params, _: u64) {
    let thread = arch::thread_idx();
    let mut first = arch::block_idx() as u64 * CTA_ROWS as u64;
    while first < params.rows {
        merge_row::<E>(params, first + (thread / ROW_LANES) as u64, thread % ROW_LANES);
        first += arch::grid_dim() as u64 * CTA_ROWS as u64;
    }
}

/// # Safety
/// As [`kernel`], and the whole warp calls it. `row` may lie past the last.
#[inline]
unsafe fn merge_row<E: Element>(params: &Params, row: u64, lane: u32) {
    let (exists, count) = (row < params.rows, params.count as usize);
    let (heads, tokens) = (params.heads.max(1) as u64, params.tokens.max(1) as u64);
    let row = if exists { row } else { 0 };
    let (batch, token, head) = ((row / heads / tokens) as u32, (row / heads % tokens) as u32, (row % heads) as u32);

    let (mut lses, mut sources) = ([f32::NEG_INFINITY; MAX_PARTS], [0; MAX_PARTS]);
    for part in 0..MAX_PARTS {
        if exists && part < count {
            lses[part] = f32::from_bits(arch::load_global(params.parts[part].lse.row(batch, token, head)));
            sources[part] = params.parts[part].out.row(batch, token, head);
        }
    }
    let (weights, lse) = weights_and_lse(&lses);
    arch::sync_warp();
    let Part { out, lse: lse_out } = params.merged;
    arch::store_global(lse_out.row(batch, token, head), lse.to_bits(), exists && lane == 0 && lse_out.address != 0);

    let (target, mut offset) = (out.row(batch, token, head), lane * CHUNK_BYTES);
    while exists && offset < params.row_bytes {
        let mut sums = [[0.0; 2]; 4];
        // Two loads are in flight at a time. An empty part is not read, so it may hold anything.
        for pair in 0..MAX_PARTS / 2 {
            if 2 * pair < count {
                let load = |i: usize| arch::load_global_x4(sources[i] + offset as u64, lses[i] != f32::NEG_INFINITY);
                let chunks = [load(2 * pair), load(2 * pair + 1)];
                for i in 0..2 {
                    for word in 0..4 {
                        let (weight, [low, high]) = (weights[2 * pair + i], E::unpack(chunks[i][word]));
                        sums[word] = [arch::fma(weight, low, sums[word][0]), arch::fma(weight, high, sums[word][1])];
                    }
                }
            }
        }
        let pack = |word: usize| E::pack(sums[word][0], sums[word][1]);
        arch::store_global_x4(target + offset as u64, [pack(0), pack(1), pack(2), pack(3)], true);
        offset += ROW_LANES * CHUNK_BYTES;
    }
}

/// Each part's weight in the row, and the row's LSE. If all parts are empty, the weights are 0 and the LSE is -inf.
#[inline]
fn weights_and_lse(lses: &[f32; MAX_PARTS]) -> ([f32; MAX_PARTS], f32) {
    // Starting from a finite number keeps -inf from being subtracted from itself.
    let mut max = f32::MIN;
    for part in 0..MAX_PARTS {
        max = arch::max(max, lses[part]);
    }
    let (mut weights, mut sum) = ([0.0; MAX_PARTS], 0.0);
    for part in 0..MAX_PARTS {
        weights[part] = arch::exp2((lses[part] - max) * LOG2_E);
        sum += weights[part];
    }
    let inverse = if sum == 0.0 { 0.0 } else { arch::reciprocal(sum) };
    for part in 0..MAX_PARTS {
        weights[part] *= inverse;
    }
    (weights, arch::fma(arch::log2(sum), LN_2, max))
}
