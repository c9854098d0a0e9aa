//! A *custom mask*: key ranges and a block map, within the window.

use super::{BlockLists, BlockMap, Window};
use crate::arch;
use crate::tensor::Tensor;
use crate::work::{Query, Sequence};
use core::ops::Range;

/// Which keys each query sees. Its sides are never exchanged, even in a pass over keys.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CustomMask {
    pub window: Window,
    /// Two i32 for each query, which may be any numbers. Its address is 0 if there are no key ranges.
    pub ranges: Tensor,
    pub map: BlockMap,
    /// Keys from this one on are hidden, since the mask or the bias ends there.
    pub keys: i32,
    pub lists: BlockLists,
}

impl CustomMask {
    /// The keys that the window and the ranges leave to a token; none unless it `exists`.
    ///
    /// # Safety
    /// If it exists, its range is readable.
    #[inline]
    pub(crate) unsafe fn key_range(&self, sequence: &Sequence, token: u32, exists: bool) -> Range<i32> {
        let (within, address) =
            (self.window.keys_of(sequence, token), self.ranges.row(sequence.batch, sequence.first_query + token, 0));
        let bound = |offset: u64, open: i32| {
            arch::load_global_or(address + offset, exists & (self.ranges.address != 0), open as u32) as i32
        };
        let end = (within.last + 1).min(self.keys).min(bound(4, if exists { i32::MAX } else { 0 }));
        within.first.max(bound(0, 0))..end.max(0)
    }

    /// A bit for each of the 32 keys from `start`, a multiple of 32, that a query sees.
    ///
    /// # Safety
    /// The warp is converged. If the query exists, its range and its row of the map are readable.
    #[inline]
    pub(crate) unsafe fn keys_seen(
        &self,
        sequence: &Sequence,
        Query { token, head, exists }: Query,
        start: u32,
    ) -> u32 {
        let range = self.key_range(sequence, token, exists);
        let mapped = match self.map.exists() {
            true => self.map.keys_seen([sequence.batch, head, sequence.first_query + token], start, exists),
            false => u32::MAX,
        };
        let before = |key: i32| !(u64::MAX << (key - start as i32).clamp(0, 32)) as u32;
        mapped & before(range.end) & !before(range.start)
    }
}
