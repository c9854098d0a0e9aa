//! wgmma and `setmaxnreg`. The input is a 64 x 128 matrix M of 16-bit elements.
//!
//! The first warpgroup stores M in shared memory. The second reads it as f16 and the third as bf16, and each records:
//! - `M[.., 0..32] * transpose(M[32..56, 64..96])`, from shared memory, in two steps;
//! - `M[.., 0..16] * transpose(M[0..8, 16..32]) + 1`, from registers;
//! - `M[.., 0..16] * M[16..32, 0..72]`, from registers and an N-major operand that ends inside its second panel;
//! - `transpose(M[16..32, 64..128]) * M[48..64, 0..8]`, from shared memory, with both operands transposed.

use super::{Params, Records};
use crate::arch::*;
use crate::kernel::{Family, Purpose};

const THREADS: u32 = 384;
pub const RECORDS: usize = 3 + 1 + 9 + 1;

/// The bytes of 64 columns of M.
const PANEL: u32 = 64 * 128;

entry!(conformance_wgmma(Params) = run; family: Family::Sm90, threads: THREADS, min_blocks: 1, shared_bytes: 2 * PANEL,
    purpose: Purpose::Test);

/// The descriptor of the operand whose first element is `M[row, column]`.
#[inline(always)]
pub(super) fn operand(row: u32, column: u32) -> u64 {
    let address = shared_base() + column / 64 * PANEL + row * 128 + column % 64 * 2;
    u64::from((address & 0x3ffff) >> 4) | u64::from(PANEL >> 4) << 16 | (1024 >> 4) << 32 | 1 << 62
}

#[inline(always)]
pub(super) fn pin_all<const N: usize>(d: &mut [[f32; 4]; N]) {
    for i in 0..N {
        for j in 0..4 {
            pin(&mut d[i][j]);
        }
    }
}

/// # Safety
/// The whole warpgroup calls it, converged, once M is in shared memory and fenced.
#[inline(always)]
unsafe fn multiply(params: &Params, format: Format) {
    let (out, thread) = (Records::new(params, THREADS, RECORDS), thread_idx() % 128);
    let own = params.input + u64::from((thread / 32 * 16 + thread % 32 / 4) * 256 + thread % 4 * 4);
    let (mut first, mut second, mut third, mut fourth) = ([[1.0; 4]; 3], [[1.0; 4]; 1], [[1.0; 4]; 9], [[1.0; 4]; 1]);
    // SAFETY: the caller's contract; each result is waited for before it is used.
    unsafe {
        let a = [load_global(own), load_global(own + 8 * 256), load_global(own + 16), load_global(own + 8 * 256 + 16)];
        pin_all(&mut first);
        pin_all(&mut second);
        pin_all(&mut third);
        pin_all(&mut fourth);
        wgmma_fence();
        wgmma_shared::<false>(format, &mut first, operand(0, 0), operand(32, 64), false);
        wgmma_shared::<false>(format, &mut first, operand(0, 16), operand(32, 80), true);
        let early = wgmma_commit();
        wgmma_registers::<false>(format, &mut second, a, operand(0, 16), true);
        wgmma_registers::<true>(format, &mut third, a, operand(16, 0), false);
        wgmma_shared::<true>(format, &mut fourth, operand(16, 64), operand(48, 0), false);
        let late = wgmma_commit();

        wgmma_wait::<1>();
        wgmma_claim(early);
        pin_all(&mut first);
        for i in 0..3 {
            out.put_floats(i, first[i]);
        }
        wgmma_wait::<0>();
        wgmma_claim(late);
        pin_all(&mut second);
        pin_all(&mut third);
        pin_all(&mut fourth);
        out.put_floats(3, second[0]);
        for i in 0..9 {
            out.put_floats(4 + i, third[i]);
        }
        out.put_floats(13, fourth[0]);
    }
}

/// # Safety
/// The input and output are as the modules describe them.
#[inline(always)]
unsafe fn run(params: &Params, _: u64) {
    let thread = thread_idx();
    // SAFETY: warpgroups branch as one, and the fence and the barrier come between M's stores and its use.
    unsafe {
        let group = shuffle(thread / 128, 0);
        if group == 0 {
            for step in 0..8 {
                let (row, chunk) = (8 * step + thread / 16, thread % 16);
                let words = load_global_x4(params.input + u64::from(row * 256 + chunk * 16), true);
                store_shared_x4(shared_base() + chunk / 8 * PANEL + row * 128 + (chunk ^ row) % 8 * 16, words);
            }
            fence_async_proxy();
        }
        sync_threads();
        if group == 0 {
            release_registers::<24>();
        } else {
            claim_registers::<240>();
            if group == 1 { multiply(params, Format::F16) } else { multiply(params, Format::Bf16) }
        }
    }
}
