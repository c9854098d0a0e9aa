//! Indices, exchanges between lanes, barriers, and ordinary memory. The input has four words for each thread of a CTA.

use super::{Params, Records};
use crate::arch::*;
use crate::kernel::{Family, Purpose};

const THREADS: u32 = 64;
pub const RECORDS: usize = 10;

entry!(conformance_warp(Params) = run; family: Family::Sm80, threads: THREADS, min_blocks: 1, shared_bytes: 2 * BUFFER,
    purpose: Purpose::Test);

/// One record for each thread.
const BUFFER: u32 = 16 * THREADS;

/// # Safety
/// The input and output are as the modules describe them.
#[inline(always)]
unsafe fn run(params: &Params, _: u64) {
    let (out, thread) = (Records::new(params, THREADS, RECORDS), thread_idx());
    let slot = |buffer: u32, thread: u32| shared_base() + buffer * BUFFER + 16 * thread;
    // SAFETY: warps stay converged, and a barrier separates each shared store from another thread's load.
    unsafe {
        let input = params.input + 16 * u64::from(thread);
        let (x, words, odd) = (load_global(input), load_global_x4(input, true), thread % 2 == 1);
        out.put(0, [thread, block_idx(), grid_dim(), shared_base() % 1024]);
        out.put(1, [shuffle(x, thread * 7), shuffle_xor(x, 5), ballot(x % 2 == 1), 0]);
        out.put(2, [redux_max(x as i32) as u32, redux_min(x as i32) as u32, 0, 0]);

        store_shared_x4(slot(0, thread), words);
        sync_warp();
        out.put(3, load_shared_x4(slot(0, thread ^ 1)));
        sync_threads();
        out.put(4, load_shared_x4(slot(0, thread ^ 32)));

        // The first warp hands its input to the second, and does not wait.
        if shuffle(thread / 32, 0) == 0 {
            store_shared_x4(slot(1, thread), words);
            barrier_arrive(1, THREADS);
        } else {
            barrier_sync(1, THREADS);
            out.put(5, load_shared_x4(slot(1, thread - 32)));
        }
        let votes = [barrier_any(2, THREADS, thread == 37), barrier_any(2, THREADS, false)];
        out.put(6, [votes[0] as u32, votes[1] as u32, 0, 0]);

        out.put(7, load_global_x4(input, odd));
        store_global_x4(out.address(8), words, !odd);
        let own = out.address(9);
        atomic_add(own, x, true);
        store_global(own + 4, atomic_add(own, 1, odd), true);
        store_global(own + 8, x, odd);
        // The whole grid adds to the last word of the first thread.
        atomic_add(params.output + 16 * RECORDS as u64 - 4, thread, true);
    }
}
