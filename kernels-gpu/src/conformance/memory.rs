//! Narrow loads and stores, 64-bit atomics and cache hints. The input has four words for each thread of a CTA.

use super::{Params, Records};
use crate::arch::*;
use crate::kernel::{Family, Purpose};

const THREADS: u32 = 64;
pub const RECORDS: usize = 8;

entry!(conformance_memory(Params) = run; family: Family::Sm80, threads: THREADS, min_blocks: 1,
    shared_bytes: 16 * THREADS, purpose: Purpose::Test);

#[inline(always)]
fn split(a: u64, b: u64) -> [u32; 4] {
    [a as u32, (a >> 32) as u32, b as u32, (b >> 32) as u32]
}

/// # Safety
/// The input and output are as the modules describe them.
#[inline(always)]
unsafe fn run(params: &Params, _: u64) {
    let (out, thread) = (Records::new(params, THREADS, RECORDS), thread_idx());
    let (own, other, odd) = (shared_base() + 16 * thread, shared_base() + 16 * (thread ^ 32), thread % 2 == 1);
    // SAFETY: a barrier separates the shared stores from the loads, and only atomics touch another thread's records.
    unsafe {
        let input = params.input + 16 * u64::from(thread);
        prefetch(input);
        let [a, b, c, d] = load_global_x4(input, true);
        store_shared_x4(own, [1, 2, 3, 4]);
        store_shared(own + 4, a, odd);
        store_shared_x2(own + 8, [b, c], !odd);
        sync_threads();
        let (low, high) = (load_shared_x2(other), load_shared_x2(other + 8));
        out.put(0, [low[0], low[1], high[0], high[1]]);
        store_global_x2(out.address(1), [a, b], odd);
        store_global_x2(out.address(1) + 8, [c, d], !odd);

        let (x, y) = (u64::from(a) | u64::from(b) << 32, u64::from(c) | u64::from(d) << 32);
        let (sum, swapped) = (out.address(2), out.address(2) + 8);
        out.put(3, split(atomic_add_u64(sum, x, true), atomic_add_u64_relaxed(sum, y, odd)));
        atomic_cas_u64(swapped, 0, x, true);
        // The first fails on the high word alone.
        out.put(4, split(atomic_cas_u64(swapped, x ^ 1 << 32, 0, true), atomic_cas_u64(swapped, x, y, odd)));
        out.put(5, load_fresh_x4(sum, thread % 4 < 2));
        out.put(
            6,
            [
                load_global_u8(input + 3),
                load_global_u16(input + 6),
                load_global_or(input, odd, 5),
                load_shared(other + 4),
            ],
        );
        store_global_u16(out.address(6) + 2, d, odd);
        // The whole grid adds to the last record of the first thread.
        atomic_add_u64(params.output + 16 * (RECORDS as u64 - 1), x, true);
    }
}
