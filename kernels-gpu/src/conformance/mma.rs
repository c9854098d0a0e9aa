//! `cp.async`, `ldmatrix` and `mma.sync`. The input is two 16 x 16 matrices, A and B, of 16-bit elements.

use super::{Params, Records};
use crate::arch::*;
use crate::kernel::{Family, Purpose};

const THREADS: u32 = 32;
pub const RECORDS: usize = 5;

/// The row of A that is filled with zeros instead of being copied.
pub const ZERO_ROW: u32 = 5;
/// Bits set in each tf32 operand, which the instruction must ignore.
pub const TF32_NOISE: u32 = 0x1fff;
/// The bytes of one matrix.
const MATRIX: u32 = 512;

entry!(conformance_mma(Params) = run; family: Family::Sm80, threads: THREADS, min_blocks: 1, shared_bytes: 2 * MATRIX,
    purpose: Purpose::Test);

/// # Safety
/// The input and output are as the modules describe them.
#[inline(always)]
unsafe fn run(params: &Params, _: u64) {
    let (out, lane, shared) = (Records::new(params, THREADS, RECORDS), thread_idx(), shared_base());
    let row = shared + lane % 16 * 32 + lane / 16 * 16;
    let noisy = |bits: u32| f32::from_bits(bits | TF32_NOISE);
    let c = [1.0, 2.0, 3.0, 4.0];
    // SAFETY: the warp stays converged, and waits for each matrix before reading it.
    unsafe {
        cp_async(shared + 16 * lane, params.input + u64::from(16 * lane), lane / 2 != ZERO_ROW);
        cp_async_commit();
        cp_async_cached(shared + MATRIX + 16 * lane, params.input + u64::from(MATRIX + 16 * lane), true);
        cp_async_commit();
        cp_async_wait::<1>();
        sync_warp();
        let a = ldmatrix(row);
        cp_async_wait::<0>();
        sync_warp();
        let b = ldmatrix_transposed(row + MATRIX);
        out.put(0, a);
        out.put(1, b);
        out.put_floats(2, mma(Format::F16, a, [b[0], b[1]], c));
        out.put_floats(3, mma(Format::Bf16, a, [b[2], b[3]], c));
        let a = [noisy(a[0]), noisy(a[1]), noisy(a[2]), noisy(a[3])];
        out.put_floats(4, mma_tf32(a, [noisy(b[0]), noisy(b[1])], c));
    }
}
