//! A counter in global memory that nobody had to clear.
//!
//! A memset before the kernel would cost a second launch. So a counter in use counts up from a tag. The first CTA that
//! finds another value there starts it, and the one that takes the last count removes the tag. So its memory may
//! hold anything beforehand, except a copy of a counter that was in use.

use crate::arch;

/// Each half is a signalling NaN as an f32, which no arithmetic leaves in memory.
const TAG: u64 = 0x7fa5_c3e1_ff9d_4b00;

/// Its methods act in the threads that are `active`.
#[derive(Clone, Copy)]
pub struct Counter {
    /// 8 aligned, writable bytes that nothing else uses.
    pub address: u64,
    /// How many counts all CTAs together take. Each takes at least one.
    pub total: u32,
}

impl Counter {
    /// Starts the counter, unless another CTA has.
    ///
    /// # Safety
    /// See the fields. A CTA calls it once, before it counts.
    #[inline]
    pub unsafe fn open(self, active: bool) {
        let found = arch::atomic_cas_u64(self.address, 0, TAG, active);
        arch::atomic_cas_u64(self.address, found, TAG, (found != 0) & (found.wrapping_sub(TAG) >= self.total.into()));
    }

    /// Takes the next count, from 0 on.
    ///
    /// # Safety
    /// This thread has [opened](Self::open) the counter.
    #[inline]
    pub unsafe fn take(self, active: bool) -> u32 {
        self.close_after(arch::atomic_add_u64_relaxed(self.address, 1, active), active)
    }

    /// As [`Self::take`], and it releases what this thread has written or waited for to those that take a later count.
    ///
    /// # Safety
    /// As [`Self::take`].
    #[inline]
    pub unsafe fn take_in_order(self, active: bool) -> u32 {
        self.close_after(arch::atomic_add_u64(self.address, 1, active), active)
    }

    #[inline]
    unsafe fn close_after(self, found: u64, active: bool) -> u32 {
        let count = found.wrapping_sub(TAG) as u32;
        arch::store_global_x2(self.address, [0; 2], active & (count == self.total - 1));
        count
    }
}
