//! Bulk copies in an order that CTAs agree on, and the moves of 8x8 matrices. The input has four words for each lane.

use super::{Params, Records};
use crate::arch::*;
use crate::kernel::{Family, Purpose};

const THREADS: u32 = 32;
pub const RECORDS: usize = 5;

entry!(conformance_bulk(Params) = run; family: Family::Sm90, threads: THREADS, min_blocks: 1, shared_bytes: 2 * BUFFER,
    purpose: Purpose::Test);

/// One record for each thread.
const BUFFER: u32 = 16 * THREADS;

/// # Safety
/// The input and output are as the modules describe them, and all CTAs fit on the device at once.
#[inline(always)]
unsafe fn run(params: &Params, _: u64) {
    let (out, lane, block) = (Records::new(params, THREADS, RECORDS), thread_idx(), block_idx());
    let (rows, numbers) = (shared_base(), shared_base() + BUFFER);
    // SAFETY: the warp stays converged, and its barrier and the fence come between each store and its use.
    unsafe {
        let words = load_global_x4(params.input + 16 * u64::from(lane), true);
        stmatrix(rows + 16 * lane, words);
        store_shared_x4(numbers + 16 * lane, [0, 1, 2, 3].map(|i| (((4 * lane + i) << block) as f32).to_bits()));
        sync_warp();
        out.put(0, load_shared_x4(rows + 16 * lane));
        store_streaming_x4(out.address(1), [movmatrix(words[0]), 0, 0, 0], lane % 3 != 0);

        // The whole grid adds to two records of the first thread, and counts in the next.
        let (sums, counter) = (params.output + 2 * 16, params.output + 4 * 16);
        wait_for_word(counter, block);
        fence_async_proxy();
        sync_warp();
        if elect_one() {
            if block == 0 {
                bulk_store(sums, numbers, 32)
            } else {
                bulk_add_f32(sums, numbers, 32)
            }
            bulk_commit();
            bulk_wait_for_reads();
            bulk_wait();
            release_word(counter, block + 1);
        }
    }
}
