//! Which scores of a block a custom mask leaves visible, as bits in the lanes that hold those scores.
//!
//! Each lane looks up one query's bits for some keys, and the warp then deals them out.

use super::CustomMask;
use crate::arch;
use crate::tile::{Accumulator, Extent, column, lane};
use crate::work::{Query, Rows};

/// A word for each 64 columns of a block.
#[derive(Clone, Copy)]
pub(crate) struct Visible {
    words: [u32; 2],
    /// 1 if the rows are keys. It is a word, since LLVM would keep a `bool`'s padding in local memory.
    is_transposed: u32,
}

impl Visible {
    #[inline]
    pub const fn all(is_transposed: bool) -> Self {
        Self { words: [u32::MAX; 2], is_transposed: is_transposed as u32 }
    }

    /// For rows of queries, and the keys from `start`: a multiple of 32, or of 16 in a block of 16.
    ///
    /// # Safety
    /// The warp is converged, and the mask covers the rows.
    #[inline]
    pub unsafe fn of_keys<W: Extent>(mask: &CustomMask, rows: &Rows, start: u32) -> Self {
        let lane = arch::opaque(lane());
        // A row that does not exist repeats one that does.
        let query = Query { exists: true, ..rows.query(lane / 4 + 8 * (lane % 2)) };
        let mut visible = Self::all(false);
        for word in 0..W::N.div_ceil(64) {
            let first = start / 32 * 32 + 64 * word as u32 + if W::N > 32 { 16 * (lane & 2) } else { 0 };
            let seen = mask.keys_seen(&rows.tile.sequence, query, first) >> if W::N < 32 { start % 32 } else { 0 };
            visible.words[word] = (0..if W::N > 32 { 4 } else { 2 }).fold(0, |bits, source| {
                bits | (arch::shuffle(seen, lane / 4 * 4 + source) >> column() & 0x0303_0303) << (2 * source)
            });
        }
        visible
    }

    /// For rows of keys, and the queries of a `head` from `start`.
    ///
    /// # Safety
    /// As [`Self::of_keys`].
    #[inline]
    pub unsafe fn of_queries<W: Extent>(mask: &CustomMask, rows: &Rows, head: u32, start: u32) -> Self {
        let (lane, sequence, key) =
            (arch::opaque(lane()), rows.tile.sequence.transposed(), rows.tile.token + rows.first);
        let mut visible = Self::all(true);
        for word in 0..W::N.div_ceil(64) {
            let [even, odd] = [0, 1].map(|odd| {
                let token = start + 64 * word as u32 + 2 * lane + odd;
                let query = Query { token: token.min(sequence.queries), head, exists: token < sequence.queries };
                mask.keys_seen(&sequence, query, key / 32 * 32) >> (key % 32)
            });
            let seen = arch::permute(even, odd, 0x5410);
            visible.words[word] = (0..(W::N - 64 * word).min(64) as u32 / 8).fold(0, |bits, fragment| {
                bits | (arch::shuffle(seen, 4 * fragment + lane % 4) >> (lane / 4) & 0x0101_0101) << fragment
            });
        }
        visible
    }

    /// Whether this lane sees all of its scores of a block, and whether it sees any.
    #[inline]
    pub fn all_and_any<W: Extent>(self) -> (bool, bool) {
        let mut used = [0; 2];
        Accumulator::<W>::zero().update(|_, row, offset| {
            used[offset / 64] |= self.bit(row, offset);
            0.0
        });
        let either = |words: [u32; 2]| words[0] & used[0] | words[1] & used[1] != 0;
        (!either(self.words.map(|word| !word)), either(self.words))
    }

    /// Replaces the hidden ones among some scores of the block, which start at its column `first`.
    #[inline(always)]
    pub fn apply<W: Extent>(self, scores: &mut Accumulator<W>, first: usize, hidden: f32) {
        scores.update(|score, row, offset| {
            let is_visible = self.words[(first + offset) / 64] & self.bit(row, first + offset) != 0;
            core::hint::select_unpredictable(is_visible, score, hidden)
        });
    }

    /// An entry's bit in its word.
    #[inline(always)]
    fn bit(self, row: usize, offset: usize) -> u32 {
        let (fragment, odd) = (offset % 64 / 8, offset % 2);
        1 << match self.is_transposed {
            0 => 8 * (fragment % 4) + 4 * (fragment / 4) + 2 * row + odd,
            _ => 16 * odd + 8 * row + fragment,
        }
    }
}
