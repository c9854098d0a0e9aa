//! The instructions for e4m3. The input is a 64 x 128 matrix M of bytes, then four floats for each thread.
//!
//! The warpgroup records:
//! - `M[.., 0..64] * transpose(M[32..56, 0..64])`, from shared memory, in two steps;
//! - `M[.., 64..96] * transpose(M[0..16, 96..128])`, from registers, added to the thread's floats;
//! - the conversions, and the loads that no other kernel has.

use super::wgmma::{operand, pin_all};
use super::{Params, Records};
use crate::arch::*;
use crate::kernel::{Family, Purpose};

const THREADS: u32 = 128;
pub const RECORDS: usize = 3 + 2 + 3;
pub const MATRIX_BYTES: u32 = 64 * 128;

entry!(conformance_e4m3(Params) = run; family: Family::Sm90, threads: THREADS, min_blocks: 1, shared_bytes: MATRIX_BYTES,
    purpose: Purpose::Test);

/// # Safety
/// The input and output are as the modules describe them.
#[inline(always)]
unsafe fn run(params: &Params, _: u64) {
    let (out, thread) = (Records::new(params, THREADS, RECORDS), thread_idx());
    let own = params.input + u64::from((thread / 32 * 16 + thread % 32 / 4) * 128 + 64 + thread % 4 * 4);
    // SAFETY: the fence and the barrier come between M's stores and its use, and the products are waited for.
    unsafe {
        for step in 0..4 {
            let (row, chunk) = (16 * step + thread / 8, thread % 8);
            let words = load_global_x4(params.input + u64::from(row * 128 + chunk * 16), true);
            store_shared_x4(shared_base() + row * 128 + (chunk ^ row) % 8 * 16, words);
        }
        fence_async_proxy();
        sync_threads();

        let floats = load_global_x4(params.input + u64::from(MATRIX_BYTES + 16 * thread), true).map(f32::from_bits);
        let a = [0, 8 * 128, 16, 8 * 128 + 16].map(|offset| load_global(own + offset));
        let (mut first, mut second) = ([[1.0; 4]; 3], [floats; 2]);
        pin_all(&mut first);
        pin_all(&mut second);
        wgmma_fence();
        // The descriptors count pairs of bytes.
        wgmma_shared::<false>(Format::E4m3, &mut first, operand(0, 0), operand(32, 0), false);
        wgmma_shared::<false>(Format::E4m3, &mut first, operand(0, 16), operand(32, 16), true);
        wgmma_registers::<false>(Format::E4m3, &mut second, a, operand(0, 48), true);
        let ticket = wgmma_commit();
        wgmma_wait::<0>();
        wgmma_claim(ticket);
        pin_all(&mut first);
        pin_all(&mut second);
        for i in 0..5 {
            out.put_floats(i, if i < 3 { first[i] } else { second[i - 3] });
        }

        let widened = widen_e4m3((thread | (thread + 128) << 8) as u16);
        out.put(5, [pack_e4m3(floats), widened, multiply_f16(widened, 0x3400_5c00), permute(a[0], a[1], 0x7250)]);
        let [low, high] = load_global_x2(params.input + u64::from(8 * thread), thread % 2 == 1);
        out.put(6, [low, high, 0, 0]);
        out.put(7, load_shared_x4_if(shared_base(), thread % 2 == 1));
    }
}
