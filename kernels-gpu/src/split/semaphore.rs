//! Finds the last CTA to finish a split of a tile, with a counter that nobody had to clear.
//!
//! A memset before the kernel would cost a second launch. So a counter in use carries a tag in its upper 56 bits; the
//! first CTA that finds another value there starts it, and the last one to finish removes the tag.

use crate::arch;

/// Each half is a signalling NaN as an f32, which no arithmetic leaves in memory.
const TAG: u64 = 0x7fa5_c3e1_ff9d_4b00;
const COUNT: u64 = 0xff;

/// The counter of one tile's finished splits. The whole CTA calls each method together, converged.
pub struct Semaphore {
    counter: u64,
    splits: u32,
    shared: u32,
}

impl Semaphore {
    pub const SHARED_BYTES: u32 = 16;

    /// A tile has at most 255 `splits`. With one, the `counter` is never touched.
    #[inline]
    pub fn new(counter: u64, splits: u32, shared: u32) -> Self {
        Self { counter, splits, shared }
    }

    /// Starts the counter, unless another CTA has.
    ///
    /// # Safety
    /// The counter is 8 aligned, writable bytes that only this tile's CTAs use.
    #[inline]
    pub unsafe fn open(&self) {
        let is_mine = (self.splits > 1) & (arch::thread_idx() == 0);
        let found = arch::atomic_cas_u64(self.counter, 0, TAG, is_mine);
        arch::atomic_cas_u64(self.counter, found, TAG, (found != 0) & (found & !COUNT != TAG));
    }

    /// Publishes what the CTA has written, and tells whether there are other splits and all have done so.
    ///
    /// # Safety
    /// It is called once, after [`Self::open`], and nothing else uses the shared word.
    #[inline]
    pub unsafe fn is_last(&self) -> bool {
        if self.splits == 1 {
            return false;
        }
        arch::sync_threads();
        if arch::thread_idx() == 0 {
            let is_last = arch::atomic_add_u64(self.counter, 1, true) & COUNT == self.splits as u64 - 1;
            arch::store_global_x2(self.counter, [0; 2], is_last);
            arch::store_shared_x2(self.shared, [is_last as u32; 2], true);
        }
        arch::sync_warp();
        arch::sync_threads();
        arch::load_shared_x2(self.shared)[0] != 0
    }
}
