//! Which keys a query sees, which blocks of keys a tile visits, and which of those need masking.

use crate::tile::{Accumulator, Extent, column};
use crate::work::{Rows, SharedRows, WorkTile};
use core::ops::Range;

/// A query at position `p` sees the keys `p - left ..= p + right`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub left: i32,
    pub right: i32,
}

/// The keys `first..=last`; none if `first > last`.
#[derive(Clone, Copy)]
pub(crate) struct KeyRange {
    pub first: i32,
    pub last: i32,
}

impl KeyRange {
    #[inline]
    pub fn is_empty(self) -> bool {
        self.first > self.last
    }
}

impl Window {
    /// A bound that no sequence reaches, and that overflows no position.
    pub const OPEN: i32 = 1 << 30;

    /// The keys that a token of the tile's sequence sees.
    #[inline]
    pub(crate) fn key_range(&self, tile: &WorkTile, token: u32) -> KeyRange {
        let position = tile.position(token);
        KeyRange {
            first: (position - self.left).max(0),
            last: (position + self.right).min(tile.sequence.keys as i32 - 1),
        }
    }

    /// What this lane's two rows see.
    #[inline]
    pub(crate) fn key_ranges(&self, rows: &Rows) -> [KeyRange; 2] {
        rows.mine().map(|query| self.key_range(&rows.tile, query.token))
    }

    /// The blocks of `size` keys that `tokens` tokens from the tile's first one see. A tile that sees nothing gets one
    /// masked block, so that no pipeline has an empty case.
    #[inline]
    pub(crate) fn blocks(&self, tile: &WorkTile, tokens: u32, size: u32) -> Range<u32> {
        let last = self.key_range(tile, (tile.token + tokens).min(tile.sequence.queries).saturating_sub(1)).last.max(0)
            as u32
            / size;
        (self.key_range(tile, tile.token).first as u32 / size).min(last)..last + 1
    }

    /// The blocks of `size` keys that are on no [edge](Mask::is_edge) for any of `count` rows from the first of `rows`.
    #[inline]
    pub(crate) fn inner_blocks(&self, rows: &Rows, count: u32, size: u32) -> Range<u32> {
        let [top, bottom] = [0, count - 1].map(|row| self.key_range(&rows.tile, rows.query(row).token));
        (bottom.first as u32).div_ceil(size)..top.last.max(0) as u32 / size
    }
}

/// The mask of one fragment's rows. It holds only what every block of keys needs; masked blocks, which are rare,
/// load the rest again.
#[derive(Clone, Copy)]
pub(crate) struct Mask {
    window: Window,
    pub rows: SharedRows,
    /// Whether this lane's two rows exist.
    pub exists: [bool; 2],
    /// What all 16 rows see.
    common: KeyRange,
    /// What any of them sees.
    pub union: KeyRange,
}

impl Mask {
    /// # Safety
    /// The tile stays where it is kept while the mask is in use.
    #[inline]
    pub unsafe fn new(window: &Window, kept: SharedRows) -> Self {
        let rows = kept.load();
        let (top, bottom) =
            (window.key_range(&rows.tile, rows.query(0).token), window.key_range(&rows.tile, rows.query(15).token));
        Self {
            window: *window,
            rows: kept,
            exists: rows.mine().map(|query| query.exists),
            common: KeyRange { first: bottom.first, last: top.last },
            union: KeyRange { first: top.first, last: bottom.last },
        }
    }

    /// Whether the block of keys from `start` holds a masked key or some row's last one. Blocks are visited from the
    /// last to the first, so in any other block every row sees all keys and has seen one before.
    #[inline]
    pub fn is_partial<W: Extent>(&self, start: u32) -> bool {
        (start + W::N as u32) as i32 > self.common.last || (start as i32) < self.common.first
    }

    /// Whether any row from this fragment down to the one of `lowest` sees a key of the block from `start`.
    #[inline]
    pub fn sees_any<W: Extent>(&self, lowest: &Self, start: u32) -> bool {
        (start as i32 <= lowest.union.last) & ((start + W::N as u32) as i32 > self.union.first)
    }

    /// Replaces the scores of hidden keys by `hidden`. It selects and never adds, so a NaN there has no effect.
    ///
    /// # Safety
    /// As [`Self::new`].
    #[inline]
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
