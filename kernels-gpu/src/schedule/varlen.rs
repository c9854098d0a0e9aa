//! Finds the tiles of a packed batch, whose offsets only the device knows.
//!
//! The tokens fall into `sequences + 2` *parts*: those before the first offset, the sequences, and those after the last
//! offset. The first and last parts have no keys, so their rows come out as zeros. Part `p`, starting at token `t`,
//! owns the *slots* from `t / tile_tokens + p` on. That leaves room for all its tiles with no prefix sum, at the price
//! of at most one empty slot for each part.

use super::Schedule;
use crate::arch;
use crate::tile::lane;
use crate::work::Sequence;
use core::hint::select_unpredictable;

/// The offsets of a packed batch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Offsets {
    /// The address of `sequences + 1` i32 offsets of queries, or 0 if the batch is not packed.
    pub queries: u64,
    /// The same for keys, or 0 if a cache holds them.
    pub keys: u64,
    /// The size of the batch, packed or not.
    pub sequences: u32,
}

impl Offsets {
    /// The slots of `tokens` tokens.
    pub fn slots(sequences: usize, tokens: usize, tile_tokens: usize) -> usize {
        tokens / tile_tokens + sequences + 2
    }

    /// Where a part starts by the list at `list`. Whatever the list holds, that is within `total`.
    #[inline]
    unsafe fn start(&self, list: u64, part: u32, total: u32) -> u32 {
        let offset = arch::load_global(list + 4 * part.saturating_sub(1).min(self.sequences) as u64);
        (offset as i32).max(0).min(total as i32) as u32
    }

    #[inline]
    unsafe fn query_start(&self, part: u32, total: u32) -> u32 {
        let listed = self.start(self.queries, part, total);
        let unlisted = select_unpredictable(part == 0, 0, total);
        select_unpredictable(part.wrapping_sub(1) <= self.sequences, listed, unlisted)
    }

    /// The last part that `starts_in_time(part, its first token)`, which must hold for all parts up to some.
    ///
    /// # Safety
    /// The warp is converged, and the offsets are readable.
    #[inline]
    pub(crate) unsafe fn search(&self, tokens: u32, starts_in_time: impl Fn(u32, u32) -> bool) -> u32 {
        // Each round the lanes try 32 evenly spaced parts.
        let (mut part, parts) = (0, self.sequences + 2);
        let mut step = parts;
        while step > 1 {
            step = step.div_ceil(32);
            let tried = part + lane() * step;
            let is_before = (tried < parts) & starts_in_time(tried, self.query_start(tried, tokens));
            part += ((arch::ballot(is_before) | 1).count_ones() - 1) * step;
        }
        part
    }

    /// Whether a part is one of the sequences.
    #[inline]
    pub(crate) fn is_sequence(&self, part: u32) -> bool {
        part.wrapping_sub(1) < self.sequences
    }

    /// A part, with the keys that the offsets give it.
    ///
    /// # Safety
    /// The offsets are readable.
    #[inline]
    pub(super) unsafe fn sequence(&self, part: u32, [tokens, key_tokens]: [u32; 2]) -> Sequence {
        let [first_query, end_query] = [part, part + 1].map(|part| self.query_start(part, tokens));
        let [first_key, end_key] =
            if self.keys == 0 { [0; 2] } else { [part, part + 1].map(|part| self.start(self.keys, part, key_tokens)) };
        Sequence {
            batch: part.min(self.sequences).saturating_sub(1),
            first_query,
            queries: end_query.saturating_sub(first_query),
            cache_row: 0,
            first_key,
            keys: end_key.saturating_sub(first_key),
        }
    }
}

/// The part that owns a slot.
///
/// # Safety
/// The warp is converged, and the offsets are readable.
#[inline]
pub unsafe fn owner(schedule: &Schedule, slot: u32) -> u32 {
    // A part's first slot is at most `slot` if it starts within this many tokens.
    let tokens = |part: u32| (slot + 1).saturating_sub(part) as u64 * schedule.tile_tokens as u64;
    schedule.offsets.search(schedule.seqlen_q, |part, start| (start as u64) < tokens(part))
}
