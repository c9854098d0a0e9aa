//! TMA, mbarriers and `griddepcontrol`. The map has 16-bit elements, five dimensions and boxes of [`BOX`].

use super::{Params, Records};
use crate::arch::*;
use crate::kernel::{Family, Purpose};

const THREADS: u32 = 128;
pub const RECORDS: usize = 5;

pub const BOX: [u32; 5] = [64, 8, 2, 1, 1];
const BOX_BYTES: u32 = 16 * THREADS;
/// The shared offset and the origin of each box: one inside the tensor; one over three of its edges, which also lands
/// part of the way through the swizzle's pattern; and two that start before or end after it.
pub const COPIES: [(u32, [i32; 5]); 4] = [
    (0, [0, 3, 1, 1, 0]),
    (3 * BOX_BYTES + 384, [16, -3, 2, 0, 1]),
    (BOX_BYTES, [8, 0, 0, 1, 1]),
    (2 * BOX_BYTES, [-8, 15, 0, 0, 0]),
];
const BARRIERS: u32 = 5 * BOX_BYTES;

entry!(conformance_tma(Params) = run; family: Family::Sm90, threads: THREADS, min_blocks: 1, shared_bytes: BARRIERS + 16,
    purpose: Purpose::Test);

/// # Safety
/// The map and output are as the modules describe them, and `map` is the address of the parameters.
#[inline(always)]
unsafe fn run(params: &Params, map: u64) {
    let (out, thread, shared) = (Records::new(params, THREADS, RECORDS), thread_idx(), shared_base());
    let (full, local) = (shared + BARRIERS, shared + BARRIERS + 8);
    // SAFETY: the CTA synchronises after the barriers are set up, and each box is waited for before it is read.
    unsafe {
        // In a launch that overlaps no other, these must neither block nor change a result.
        wait_for_previous_grid();
        allow_next_grid();
        if thread == 0 {
            mbarrier_init(full, 1);
            mbarrier_init(local, THREADS / 2);
            fence_async_proxy();
        }
        sync_warp();
        sync_threads();
        if thread == 0 {
            tma_prefetch(map, COPIES[1].1);
            mbarrier_expect(full, 4 * BOX_BYTES);
            for i in 0..4 {
                tma_load(shared + COPIES[i].0, map, COPIES[i].1, full);
            }
        }
        mbarrier_wait(full, 0);
        for i in 0..4 {
            out.put(i, load_shared_x4(shared + COPIES[i].0 + 16 * thread));
        }

        mbarrier_wait(local, 1);
        let [earlier, first] = [1, 0].map(|parity| mbarrier_test(local, parity) as u32);
        sync_warp();
        sync_threads();
        mbarrier_arrive(local, thread % 2 == 1);
        mbarrier_wait(local, 0);
        sync_warp();
        out.put(4, [ballot(elect_one()).count_ones(), earlier, first, mbarrier_test(local, 0) as u32]);
    }
}
