//! The sliding window, of which a causal mask is a special case.

use super::KeyBlocks;
use crate::divisor::divide;
use crate::work::{Rows, Sequence, WorkTile};

/// A query at position `p` sees the keys `p - left ..= p + right`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

    /// A bit for each of a lane's entries in a row of an accumulator, whose first entry is of this `key`: whether it is
    /// in the range.
    #[inline]
    pub fn entries_from(self, key: i32) -> u32 {
        // A lane has two of every eight columns.
        let from = |first: i32| {
            let columns = (first - key).max(0) as u32;
            u32::MAX.unbounded_shl(columns / 8 * 2 + (columns % 8).min(2))
        };
        from(self.first) & !from(self.last + 1)
    }
}

impl Window {
    /// A bound that no sequence reaches, and that overflows no position.
    pub const OPEN: i32 = 1 << 30;

    /// That of a pass over keys, whose rows are keys.
    pub const fn transposed(self) -> Self {
        Self { left: self.right, right: self.left }
    }

    /// The keys that a token of a sequence sees.
    #[inline]
    pub(crate) fn keys_of(&self, sequence: &Sequence, token: u32) -> KeyRange {
        let position = sequence.position(token);
        KeyRange { first: (position - self.left).max(0), last: (position + self.right).min(sequence.keys as i32 - 1) }
    }

    /// The keys that a token of the tile's sequence sees.
    #[inline]
    pub(crate) fn key_range(&self, tile: &WorkTile, token: u32) -> KeyRange {
        self.keys_of(&tile.sequence, token)
    }

    /// What this lane's two rows see.
    #[inline]
    pub(crate) fn key_ranges(&self, rows: &Rows) -> [KeyRange; 2] {
        rows.mine().map(|query| self.key_range(&rows.tile, query.token))
    }

    /// Whether a token sees no key. Its output and gradients are then 0 and its LSE is -inf, whatever the tensors hold.
    #[inline]
    pub(crate) fn is_fully_masked(&self, tile: &WorkTile, token: u32) -> bool {
        self.key_range(tile, token).is_empty()
    }

    /// [`Self::is_fully_masked`] for this lane's two rows.
    #[inline]
    pub(crate) fn fully_masked_rows(&self, rows: &Rows) -> [bool; 2] {
        rows.mine().map(|query| self.is_fully_masked(&rows.tile, query.token))
    }

    /// Under a causal mask, moves a sequence's tiles of so many `tokens` so that the ragged one comes first, where it
    /// sees the fewest keys. That one takes the sequence's start for a sequence of its own.
    #[inline]
    pub(crate) fn ragged_first(&self, tile: WorkTile, tokens: u32) -> WorkTile {
        let Sequence { queries, keys, .. } = tile.sequence;
        let ragged = divide(queries - 1, tokens).1 + 1;
        if (self.left != Self::OPEN) | (self.right != 0) | (keys < queries) {
            tile
        } else if tile.token == 0 {
            WorkTile { sequence: Sequence { queries: ragged, keys: keys - queries + ragged, ..tile.sequence }, ..tile }
        } else {
            WorkTile { token: tile.token - tokens + ragged, ..tile }
        }
    }

    /// The blocks of `size` keys that `tokens` tokens from the tile's first one see. A tile that sees nothing gets one
    /// masked block, so that no pipeline has an empty case.
    #[inline]
    pub(crate) fn blocks(&self, tile: &WorkTile, tokens: u32, size: u32) -> KeyBlocks {
        let last_token = (tile.token + tokens).min(tile.sequence.queries).saturating_sub(1);
        let highest = self.key_range(tile, last_token).last.max(0) as u32 / size;
        KeyBlocks::from_words([(self.key_range(tile, tile.token).first as u32 / size).min(highest), highest + 1])
    }
}
