//! Pipelines of shared-memory stages between producer warps and consumer warps, on mbarriers.

use super::lane;
use crate::arch;

/// Where a pipeline's stages and barriers are. Each stage has a *full* barrier and an *empty* one.
#[derive(Clone, Copy)]
pub struct Pipeline {
    first_stage: u32,
    stage_bytes: u32,
    stages: u32,
    barriers: u32,
}

impl Pipeline {
    /// A pipeline whose stages and barriers start at these offsets in the CTA's shared memory.
    #[inline]
    pub fn at(first_stage: u32, stage_bytes: u32, stages: u32, barriers: u32) -> Self {
        let base = arch::shared_base();
        Self { first_stage: base + first_stage, stage_bytes, stages, barriers: base + barriers }
    }

    /// The bytes that the barriers of a pipeline of `stages` stages take.
    pub const fn barrier_bytes(stages: u32) -> u32 {
        16 * stages
    }

    /// Sets the barriers up for so many producing threads, and so many `releases`: one for each consumer warp, or for
    /// each of its lanes.
    ///
    /// # Safety
    /// One thread calls it, and the CTA synchronises before the pipeline's first use.
    #[inline]
    pub unsafe fn init(&self, producers: u32, releases: u32) {
        for stage in 0..self.stages {
            arch::mbarrier_init(self.full(stage), producers);
            arch::mbarrier_init(self.empty(stage), releases);
        }
    }

    /// The address of the stage that item `count` goes through.
    #[inline]
    pub fn stage(&self, count: u32) -> u32 {
        self.first_stage + count % self.stages * self.stage_bytes
    }

    /// The stage for item `count`, without waiting for it.
    #[inline]
    pub fn empty_stage(&self, count: u32) -> EmptyStage {
        EmptyStage { address: self.stage(count), barrier: self.full(count) }
    }

    /// Waits until the consumers have released the stage for item `count`.
    ///
    /// # Safety
    /// The pipeline is initialised. The stage's last item but one has been released, and this one has not.
    #[inline]
    pub unsafe fn wait_until_empty(&self, count: u32) {
        arch::mbarrier_wait(self.empty(count), self.parity(count) ^ 1);
    }

    /// The address of item `count`, once it has been published.
    ///
    /// # Safety
    /// The pipeline is initialised. The caller has released the stage's last item, and the producer fills this one.
    #[inline]
    pub unsafe fn wait_until_full(&self, count: u32) -> u32 {
        arch::mbarrier_wait(self.full(count), self.parity(count));
        self.stage(count)
    }

    /// Gives the stage of item `count` back, if the warp `is_done` with it.
    ///
    /// # Safety
    /// All lanes call it and agree. If they are done, wgmmas on the stage are waited for, and loads have been used.
    #[inline]
    pub unsafe fn release_if(&self, count: u32, is_done: bool) {
        arch::mbarrier_arrive(self.empty(count), is_done & (lane() == 0));
    }

    #[inline]
    fn full(&self, count: u32) -> u32 {
        self.barriers + count % self.stages * 16
    }

    #[inline]
    fn empty(&self, count: u32) -> u32 {
        self.full(count) + 8
    }

    #[inline]
    fn parity(&self, count: u32) -> u32 {
        count / self.stages % 2
    }
}

/// The producer's end of a pipeline.
pub struct Producer {
    pipeline: Pipeline,
    filled: u32,
}

/// A stage that the producer may fill.
#[derive(Clone, Copy)]
pub struct EmptyStage {
    pub address: u32,
    /// Counts the bytes of the TMA copies into the stage.
    pub barrier: u32,
}

impl Producer {
    #[inline]
    pub fn new(pipeline: Pipeline) -> Self {
        Self { pipeline, filled: 0 }
    }

    /// Waits until the consumers have released the next stage.
    ///
    /// # Safety
    /// The pipeline is initialised, and each producer then calls [`EmptyStage::expect`] or [`EmptyStage::publish`].
    #[inline]
    pub unsafe fn acquire(&mut self) -> EmptyStage {
        let count = self.filled;
        self.filled += 1;
        self.pipeline.wait_until_empty(count);
        self.pipeline.empty_stage(count)
    }

    /// As [`Self::acquire`], where two stages take turns in the same memory: the last item must have been released.
    ///
    /// # Safety
    /// As [`Self::acquire`], and the pipeline has two stages.
    #[inline]
    pub unsafe fn wait_shared(&self) -> u32 {
        self.pipeline.wait_until_empty(self.filled + 1);
        self.pipeline.stage(self.filled)
    }

    /// Hands over what this thread has written since [`Self::wait_shared`], if that is `wanted`.
    ///
    /// # Safety
    /// As [`EmptyStage::publish`].
    #[inline]
    pub unsafe fn publish_if(&mut self, wanted: bool) {
        arch::mbarrier_arrive(self.pipeline.full(self.filled), wanted);
        self.filled += wanted as u32;
    }
}

impl EmptyStage {
    /// Hands the stage over once `bytes` bytes of TMA copies have landed.
    ///
    /// # Safety
    /// One lane calls it, and exactly that many bytes are copied.
    #[inline]
    pub unsafe fn expect(self, bytes: u32) {
        arch::mbarrier_expect(self.barrier, bytes);
    }

    /// Hands over what this thread has written to the stage.
    ///
    /// # Safety
    /// Each caller counts among the pipeline's producers.
    #[inline]
    pub unsafe fn publish(self) {
        arch::mbarrier_arrive(self.barrier, true);
    }

    /// Hands the stage over once this thread's `cp.async` copies have landed.
    ///
    /// # Safety
    /// As [`Self::publish`] and [`arch::cp_async_arrive`].
    #[inline]
    pub unsafe fn publish_copies(self) {
        arch::cp_async_arrive(self.barrier);
    }
}

/// A producer's own barrier, for copies that it must see before its consumers do.
pub struct FixupBarrier {
    barrier: u32,
    parity: u32,
}

impl FixupBarrier {
    pub const BYTES: u32 = 8;

    #[inline]
    pub fn new(barrier: u32) -> Self {
        Self { barrier, parity: 0 }
    }

    /// # Safety
    /// As [`Pipeline::init`].
    #[inline]
    pub unsafe fn init(&self) {
        arch::mbarrier_init(self.barrier, 1);
    }

    /// Has `copy` start the copies into `stage`, lets `amend` change what they wrote, and hands the stage over.
    ///
    /// # Safety
    /// The warp is converged and the barrier initialised. `copy` keeps the contract of [`EmptyStage::expect`].
    #[inline]
    pub unsafe fn fill(&mut self, stage: EmptyStage, copy: impl FnOnce(EmptyStage), amend: impl FnOnce()) {
        copy(EmptyStage { barrier: self.barrier, ..stage });
        arch::mbarrier_wait(self.barrier, self.parity);
        self.parity ^= 1;
        amend();
        arch::fence_async_proxy();
        arch::sync_warp();
        arch::mbarrier_arrive(stage.barrier, lane() == 0);
    }
}

/// A consumer warp's end of a pipeline. It may hold several stages, and releases the oldest first.
pub struct Consumer {
    pipeline: Pipeline,
    released: u32,
}

impl Consumer {
    #[inline]
    pub fn new(pipeline: Pipeline) -> Self {
        Self { pipeline, released: 0 }
    }

    /// The address of the oldest stage not yet released, once it is full.
    ///
    /// # Safety
    /// The pipeline is initialised, and the producer fills that stage.
    #[inline]
    pub unsafe fn wait(&self) -> u32 {
        self.wait_ahead(0)
    }

    /// Whether [`Self::wait`] would return at once, in which case this lane may skip it.
    ///
    /// # Safety
    /// The pipeline is initialised.
    #[inline]
    pub unsafe fn is_full(&self) -> bool {
        arch::mbarrier_test(self.pipeline.full(self.released), self.pipeline.parity(self.released))
    }

    /// The address of the oldest stage not yet released, without waiting for it.
    #[inline]
    pub fn stage(&self) -> u32 {
        self.stage_ahead(0)
    }

    /// As [`Self::stage`], `ahead` stages further on.
    #[inline]
    pub fn stage_ahead(&self, ahead: u32) -> u32 {
        self.pipeline.stage(self.released + ahead)
    }

    /// As [`Self::wait`], `ahead` stages further on.
    ///
    /// # Safety
    /// As [`Self::wait`], and the pipeline has more than `ahead` stages.
    #[inline]
    pub unsafe fn wait_ahead(&self, ahead: u32) -> u32 {
        self.pipeline.wait_until_full(self.released + ahead)
    }

    /// Leaves the oldest stage to another consumer.
    #[inline]
    pub fn skip(&mut self) {
        self.released += 1;
    }

    /// The address of the stage that was released last.
    #[inline]
    pub fn released_stage(&self) -> u32 {
        self.pipeline.stage(self.released.wrapping_sub(1))
    }

    /// Gives the oldest stage back.
    ///
    /// # Safety
    /// All lanes call it, and have finished reading the stage: wgmmas are waited for, and loads have been used.
    #[inline]
    pub unsafe fn release(&mut self) {
        self.release_if(true);
    }

    /// As [`Self::release`], for a pipeline that counts lanes. At the end of a loop's body a predicated arrival
    /// would look to ptxas like a divergent branch back, and cost the whole kernel its uniform registers.
    ///
    /// # Safety
    /// All lanes call it, and have finished reading the stage.
    #[inline]
    pub unsafe fn release_by_lane(&mut self) {
        self.release_by_lane_if(true);
    }

    /// As [`Self::release_by_lane`] if `is_done`, without a branch.
    ///
    /// # Safety
    /// As [`Self::release_if`].
    #[inline]
    pub unsafe fn release_by_lane_if(&mut self, is_done: bool) {
        arch::mbarrier_arrive(self.pipeline.empty(self.released), is_done);
        self.released += is_done as u32;
    }

    /// As [`Self::release`] if `is_done`, without a branch.
    ///
    /// # Safety
    /// As [`Self::release`], and all lanes agree on `is_done`.
    #[inline]
    pub unsafe fn release_if(&mut self, is_done: bool) {
        self.pipeline.release_if(self.released, is_done);
        self.released += is_done as u32;
    }
}
