//! The blocks that each tile visits under a custom mask. A [kernel](crate::prepare::lists) writes them for each launch.

use super::KeyBlocks;
use crate::arch;
use crate::tile::uniform;
use crate::work::WorkTile;

/// A list for each tile, of its blocks in rising order. Heads and sequences whose masks are the same share theirs.
///
/// No list is empty, so that no pipeline has an empty case: a tile that sees nothing gets block 0, as a partial one.
/// List 0 is that of every sequence without keys.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct BlockLists {
    /// The address of each list's length, or 0 if there are no lists.
    pub counts: u64,
    /// The address of all lists' entries.
    pub entries: u64,
    /// The room of a list is a power of two, so that its place has no effect on when its tile flushes.
    pub capacity_log2: u32,
    /// Of the tokens in a tile.
    pub tile_log2: u32,
    /// The lists from one sequence to the next, and from one head to the next.
    pub batch_step: u32,
    pub head_step: u32,
}

/// A block's number, and whether it is partial.
#[derive(Clone, Copy)]
pub(crate) struct Entry(pub u32);

impl Entry {
    /// That of a tile which sees nothing.
    pub const NOTHING: Self = Self::new(0, true);

    #[inline]
    pub const fn new(block: u32, is_partial: bool) -> Self {
        Self(2 * block + is_partial as u32)
    }

    #[inline]
    pub fn block(self) -> u32 {
        self.0 / 2
    }

    #[inline]
    pub fn is_partial(self) -> bool {
        self.0 % 2 == 1
    }
}

impl BlockLists {
    #[inline]
    pub(crate) fn exist(&self) -> bool {
        self.counts != 0
    }

    /// The list of a tile in a `head`, which counts query heads, or runs of them that a tile takes together.
    #[inline]
    pub(crate) fn number(&self, WorkTile { sequence, token, .. }: &WorkTile, head: u32) -> u32 {
        let slot = (sequence.first_query >> self.tile_log2) + (token >> self.tile_log2);
        let number = 1 + sequence.batch * self.batch_step + head * self.head_step + slot;
        core::hint::select_unpredictable(sequence.keys == 0, 0, number)
    }

    /// The places of a list's entries.
    ///
    /// # Safety
    /// An earlier kernel has written that list.
    #[inline]
    pub(crate) unsafe fn places(&self, number: u32) -> KeyBlocks {
        let lowest = number << self.capacity_log2;
        KeyBlocks::from_words([lowest, lowest + arch::load_global(self.counts + 4 * number as u64)])
    }

    /// # Safety
    /// The place is one of [`Self::places`].
    #[inline]
    pub(crate) unsafe fn entry(&self, place: u32) -> Entry {
        Entry(arch::load_global(self.entries + 4 * place as u64))
    }

    /// The block at a place.
    ///
    /// # Safety
    /// As [`Self::entry`], and the warp is converged.
    #[inline]
    pub(crate) unsafe fn block(&self, place: u32) -> u32 {
        uniform(self.entry(place).block())
    }
}
