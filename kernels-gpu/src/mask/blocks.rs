//! The blocks of keys that a tile visits, and their order. Loaders and consumers both walk them through this type.

use crate::divisor::divide;
use core::ops::Range;

/// One or more blocks of keys. They are visited from the highest to the lowest: under a causal mask that starts at
/// the diagonal, where a language model's large scores tend to be.
///
/// Under a custom mask the numbers are not blocks but places in the [lists](super::BlockLists), which name the blocks.
#[derive(Clone, Copy)]
pub(crate) struct KeyBlocks {
    lowest: u32,
    end: u32,
}

impl KeyBlocks {
    /// The inverse of [`Self::words`].
    #[inline]
    pub fn from_words([lowest, end]: [u32; 2]) -> Self {
        Self { lowest, end }
    }

    /// What a job keeps of them in shared memory. The second word is not 0.
    #[inline]
    pub fn words(self) -> [u32; 2] {
        [self.lowest, self.end]
    }

    #[inline]
    pub fn count(self) -> u32 {
        self.end - self.lowest
    }

    /// The block that is visited first.
    #[inline]
    pub fn first(self) -> u32 {
        self.end - 1
    }

    #[inline]
    pub fn last(self) -> u32 {
        self.lowest
    }

    #[inline]
    pub fn is_last(self, block: u32) -> bool {
        block == self.lowest
    }

    /// The block that follows one which is not the last.
    #[inline]
    pub fn after(self, block: u32) -> u32 {
        block - 1
    }

    /// The block that `count` others follow, or the first if there are too few.
    #[inline]
    pub fn before_last(self, count: u32) -> u32 {
        (self.lowest + count).min(self.first())
    }

    /// The step after `(head, block)`, for a tile that visits each block in so many `heads` before the next.
    #[inline]
    pub fn after_in_heads(self, (head, block): (u32, u32), heads: u32) -> (u32, u32) {
        if head + 1 == heads { (0, block.wrapping_sub(1)) } else { (head + 1, block) }
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = u32> {
        (self.lowest..self.end).rev()
    }

    /// The `index`th of so many nearly equal `shares`, which are no more than the blocks, nor than 32.
    #[inline]
    pub fn share(self, index: u32, shares: u32) -> Self {
        let [lowest, end] = [index, index + 1].map(|index| self.lowest + divide(self.count() * index, shares).0);
        Self { lowest, end }
    }

    /// One KV split: the blocks at these places, counted from the lowest. Decoding reads them in that order.
    #[inline]
    pub fn split(self, places: Range<u32>) -> Range<u32> {
        self.lowest + places.start..self.lowest + places.end
    }
}
