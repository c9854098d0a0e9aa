//! Finds the last CTA to finish a split of a tile.

use crate::arch;
use crate::counter::Counter;

/// The counter of one tile's finished splits. The whole CTA calls each method together, converged.
pub struct Semaphore {
    counter: Counter,
    shared: u32,
}

impl Semaphore {
    pub const SHARED_BYTES: u32 = 16;

    /// With one split, the `counter` is never touched.
    #[inline]
    pub fn new(counter: u64, splits: u32, shared: u32) -> Self {
        Self { counter: Counter { address: counter, total: splits }, shared }
    }

    /// Starts the counter, unless another CTA has.
    ///
    /// # Safety
    /// The counter is 8 aligned, writable bytes that only this tile's CTAs use.
    #[inline]
    pub unsafe fn open(&self) {
        self.counter.open((self.counter.total > 1) & (arch::thread_idx() == 0));
    }

    /// Publishes what the CTA has written, and tells whether there are other splits and all have done so.
    ///
    /// # Safety
    /// It is called once, after [`Self::open`], and nothing else uses the shared word.
    #[inline]
    pub unsafe fn is_last(&self) -> bool {
        if self.counter.total == 1 {
            return false;
        }
        arch::sync_threads();
        if arch::thread_idx() == 0 {
            let is_last = self.counter.take_in_order(true) == self.counter.total - 1;
            arch::store_shared_x2(self.shared, [is_last as u32; 2], true);
        }
        arch::sync_warp();
        arch::sync_threads();
        arch::load_shared_x2(self.shared)[0] != 0
    }
}
