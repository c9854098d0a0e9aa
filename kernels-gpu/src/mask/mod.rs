//! Which keys a query sees, which blocks of keys a tile visits, and which of those need masking.

mod blocks;
mod values;
mod window;

pub(crate) use blocks::KeyBlocks;
pub(crate) use window::KeyRange;
pub use window::Window;

use crate::tile::{Accumulator, Extent, column};
use crate::work::SharedRows;

/// The mask of one fragment's rows. It holds only what every block of keys needs; partial blocks, which are rare,
/// load the rest again.
#[derive(Clone, Copy)]
pub(crate) struct Mask {
    window: Window,
    pub rows: SharedRows,
    /// Whether this lane's two rows exist.
    pub exists: [bool; 2],
    /// What all 16 rows see.
    common: KeyRange,
    /// Whether that reaches the sequence's end.
    sees_end: bool,
    /// What any of them sees.
    pub union: KeyRange,
}

impl Mask {
    /// # Safety
    /// The tile stays in shared memory while the mask is in use.
    #[inline]
    pub unsafe fn new(window: &Window, shared_rows: SharedRows) -> Self {
        let rows = shared_rows.load();
        let (top, bottom) =
            (window.key_range(&rows.tile, rows.query(0).token), window.key_range(&rows.tile, rows.query(15).token));
        Self {
            window: *window,
            rows: shared_rows,
            exists: rows.mine().map(|query| query.exists),
            common: KeyRange { first: bottom.first, last: top.last },
            sees_end: top.last + 1 == rows.tile.sequence.keys as i32,
            union: KeyRange { first: top.first, last: bottom.last },
        }
    }

    /// The same mask, worked out again from shared memory.
    ///
    /// # Safety
    /// As [`Self::new`].
    #[inline]
    pub unsafe fn reloaded(&self) -> Self {
        Self::new(&self.window, self.rows)
    }

    /// Whether the block of keys from `start` is partial: some row does not see all of it. Other blocks are full.
    #[inline]
    pub fn is_partial<W: Extent>(&self, start: u32) -> bool {
        (start + W::N as u32 - 1) as i32 > self.common.last || (start as i32) < self.common.first
    }

    /// As [`Self::is_partial`], but places past the sequence's end do not count: their values are loaded as zeros.
    #[inline]
    fn hides_keys<W: Extent>(&self, start: u32) -> bool {
        !self.sees_end & ((start + W::N as u32 - 1) as i32 > self.common.last) | ((start as i32) < self.common.first)
    }

    /// The first partial block among `block` and those that are visited after it, or -1.
    #[inline]
    pub fn next_partial<W: Extent>(&self, block: u32) -> i32 {
        let lowest_full = (self.common.first as u32).div_ceil(W::N as u32);
        if self.is_partial::<W>(block * W::N as u32) { block as i32 } else { lowest_full as i32 - 1 }
    }

    /// Whether any row from this fragment down to the one of `lowest` sees a key of the block from `start`.
    #[inline]
    pub fn sees_any<W: Extent>(&self, lowest: &Self, start: u32) -> bool {
        (start as i32 <= lowest.union.last) & ((start + W::N as u32) as i32 > self.union.first)
    }

    /// Whether the block of keys from `start` lies so far from what all rows see that none sees any of it. That holds
    /// for most of the blocks that [`Self::sees_any`] denies, and takes no further registers.
    #[inline]
    pub fn is_far_from<W: Extent>(&self, start: u32) -> bool {
        // From one row to the next, a range's ends move by at most one key.
        (start as i32 - 15 > self.common.last) | ((start + W::N as u32 + 15) as i32 <= self.common.first)
    }

    /// Replaces the scores of hidden keys by `hidden`. It selects and never adds, so a NaN there has no effect.
    ///
    /// # Safety
    /// As [`Self::new`].
    #[inline(always)]
    pub unsafe fn apply<W: Extent>(&self, scores: &mut Accumulator<W>, start: u32, hidden: f32) {
        if (start + W::N as u32 - 1) as i32 > self.common.last {
            let limit =
                self.window.key_ranges(&self.rows.load()).map(|key_range| key_range.last - (start + column()) as i32);
            scores.update(|score, row, offset| if offset as i32 > limit[row] { hidden } else { score });
        }
        if (start as i32) < self.common.first {
            let limit =
                self.window.key_ranges(&self.rows.load()).map(|key_range| key_range.first - (start + column()) as i32);
            scores.update(|score, row, offset| if (offset as i32) < limit[row] { hidden } else { score });
        }
    }
}
