//! Asynchronous copies between global and shared memory: TMA and `cp.async`.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

instructions! {
    /// Starts copying the box at `at` of a rank-5 tensor map; `barrier` counts its bytes as they land.
    ///
    /// # Safety
    /// `map` is the address of a valid map. `to` is 128-byte aligned, and unused until `barrier` has been waited for.
    pub unsafe fn tma_load(to: u32, map: u64, at: [i32; 5], barrier: u32) {
        asm!("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes",
            "[{}], [{}, {{{}, {}, {}, {}, {}}}], [{}];",
            in(reg32) to, in(reg64) map,
            in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3], in(reg32) at[4], in(reg32) barrier)
    }

    /// Brings a box into L2.
    ///
    /// # Safety
    /// `map` is the address of a valid map.
    pub unsafe fn tma_prefetch(map: u64, at: [i32; 5]) {
        asm!("cp.async.bulk.prefetch.tensor.5d.L2.global [{}, {{{}, {}, {}, {}, {}}}];",
            in(reg64) map, in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3], in(reg32) at[4])
    }

    /// Starts copying a box the other way, as a bulk copy. What lies outside the tensor is left out.
    ///
    /// # Safety
    /// As [`tma_load`] for `map` and the alignment, and otherwise as [`bulk_store`].
    pub unsafe fn tma_store(map: u64, at: [i32; 5], from: u32) {
        asm!("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [{}, {{{}, {}, {}, {}, {}}}], [{}];",
            in(reg64) map,
            in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3], in(reg32) at[4], in(reg32) from)
    }

    /// Starts copying a multiple of 16 `bytes` from shared to global memory.
    ///
    /// # Safety
    /// Both addresses are aligned to 16 bytes. Nothing writes the source until [`bulk_wait_for_reads`], and nothing
    /// else uses the destination until [`bulk_wait`].
    pub unsafe fn bulk_store(to: u64, from: u32, bytes: u32) {
        asm!("cp.async.bulk.global.shared::cta.bulk_group [{}], [{}], {};", in(reg64) to, in(reg32) from, in(reg32) bytes)
    }

    /// As [`bulk_store`], but it adds f32 to those that are there.
    ///
    /// # Safety
    /// As [`bulk_store`].
    pub unsafe fn bulk_add_f32(to: u64, from: u32, bytes: u32) {
        asm!("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [{}], [{}], {};",
            in(reg64) to, in(reg32) from, in(reg32) bytes)
    }

    /// Closes this thread's group of bulk copies.
    ///
    /// # Safety
    /// The group is waited for before the thread ends.
    pub unsafe fn bulk_commit() { asm!("cp.async.bulk.commit_group;") }

    /// Waits until this thread's groups of bulk copies have read their sources.
    ///
    /// # Safety
    /// Needs sm_90.
    pub unsafe fn bulk_wait_for_reads() { asm!("cp.async.bulk.wait_group.read 0;") }

    /// Waits until they have written their destinations too.
    ///
    /// # Safety
    /// Needs sm_90.
    pub unsafe fn bulk_wait() { asm!("cp.async.bulk.wait_group 0;") }

    /// Starts copying 16 bytes where `valid` holds. Elsewhere it writes 16 zeros and reads nothing.
    ///
    /// # Safety
    /// Both addresses are aligned, `from` is readable where `valid` holds, and `to` is unused until waited for.
    pub unsafe fn cp_async(to: u32, from: u64, valid: bool) {
        asm!("{{ .reg .pred p; setp.eq.b32 p, {}, 0; cp.async.cg.shared.global.L2::128B [{}], [{}], 16, p; }}",
            in(reg32) valid as u32, in(reg32) to, in(reg64) from)
    }

    /// As [`cp_async`], through L1. It is for data that many warps copy at once, who would queue for a few lines of L2.
    ///
    /// # Safety
    /// As [`cp_async`].
    pub unsafe fn cp_async_cached(to: u32, from: u64, valid: bool) {
        asm!("{{ .reg .pred p; setp.eq.b32 p, {}, 0; cp.async.ca.shared.global [{}], [{}], 16, p; }}",
            in(reg32) valid as u32, in(reg32) to, in(reg64) from)
    }

    /// Closes this thread's group of `cp.async` copies.
    ///
    /// # Safety
    /// The group is waited for before the thread ends.
    pub unsafe fn cp_async_commit() { asm!("cp.async.commit_group;") }

    /// Arrives at a `barrier` once this thread's `cp.async` copies have landed, without waiting for them.
    ///
    /// # Safety
    /// The barrier counts this thread. A wgmma reads the bytes only after [`fence_async_proxy`](super::fence_async_proxy).
    pub unsafe fn cp_async_arrive(barrier: u32) {
        asm!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{}];", in(reg32) barrier)
    }

    /// Waits until at most `PENDING` of this thread's groups are under way.
    ///
    /// # Safety
    /// Other threads read the copied bytes only after a barrier.
    pub unsafe fn cp_async_wait<const PENDING>() { asm!("cp.async.wait_group {};", const PENDING) }
}
