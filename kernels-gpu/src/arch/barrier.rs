//! Named barriers, mbarriers and fences.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

instructions! {
    /// Waits for the whole CTA, on named barrier 0.
    ///
    /// # Safety
    /// Every warp of the CTA calls it, converged.
    pub unsafe fn sync_threads() { asm!("bar.sync 0;") }

    /// Arrives at named barrier `id` and waits until `threads` threads have.
    ///
    /// # Safety
    /// The warp is converged, and all who use the barrier agree on `threads`.
    pub unsafe fn barrier_sync(id: u32, threads: u32) { asm!("bar.sync {}, {};", in(reg32) id, in(reg32) threads) }

    /// Arrives at named barrier `id` without waiting.
    ///
    /// # Safety
    /// As [`barrier_sync`].
    pub unsafe fn barrier_arrive(id: u32, threads: u32) { asm!("bar.arrive {}, {};", in(reg32) id, in(reg32) threads) }

    /// As [`barrier_sync`], and tells whether any of the threads voted true.
    ///
    /// # Safety
    /// As [`barrier_sync`]; all who use the barrier use this function.
    pub unsafe fn barrier_any(id: u32, threads: u32, vote: bool) -> bool {
        let any: u32 = result_of!(
            "{{ .reg .pred p; setp.ne.b32 p, {3}, 0; bar.red.or.pred p, {1}, {2}, p; selp.b32 {0}, 1, 0, p; }}",
            in(reg32) id, in(reg32) threads, in(reg32) vote as u32);
        any != 0
    }

    /// Sets up an mbarrier whose phases each take `arrivals` arrivals.
    ///
    /// # Safety
    /// `barrier` is 8 aligned bytes of shared memory that nothing else uses.
    pub unsafe fn mbarrier_init(barrier: u32, arrivals: u32) {
        asm!("mbarrier.init.shared::cta.b64 [{}], {};", in(reg32) barrier, in(reg32) arrivals)
    }

    /// Arrives, in the threads where `active` holds.
    ///
    /// # Safety
    /// `barrier` is initialised.
    pub unsafe fn mbarrier_arrive(barrier: u32, active: bool) {
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p mbarrier.arrive.shared::cta.b64 _, [{}]; }}",
            in(reg32) active as u32, in(reg32) barrier)
    }

    /// Arrives, and makes the phase also wait for `bytes` bytes of TMA copies.
    ///
    /// # Safety
    /// `barrier` is initialised.
    pub unsafe fn mbarrier_expect(barrier: u32, bytes: u32) {
        asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};", in(reg32) barrier, in(reg32) bytes)
    }

    /// Waits until the phase of this `parity` is complete. On a new barrier, parity 1 is.
    ///
    /// # Safety
    /// `barrier` is initialised.
    pub unsafe fn mbarrier_wait(barrier: u32, parity: u32) {
        asm!("{{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [{}], {}; @!p bra WAIT; }}",
            in(reg32) barrier, in(reg32) parity)
    }

    /// Whether [`mbarrier_wait`] would return at once. If so, this orders as that does.
    ///
    /// # Safety
    /// `barrier` is initialised.
    pub unsafe fn mbarrier_test(barrier: u32, parity: u32) -> bool {
        let is_complete: u32 = result_of!(
            "{{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [{1}], {2}; selp.b32 {0}, 1, 0, p; }}",
            in(reg32) barrier, in(reg32) parity);
        is_complete != 0
    }

    /// Makes the writes to shared memory that this thread has made or waited for visible to later wgmma and TMA operations.
    ///
    /// # Safety
    /// Needs sm_90.
    pub unsafe fn fence_async_proxy() { asm!("fence.proxy.async.shared::cta;") }
}
