//! A streamed block, as the arithmetic of a step takes it.

use super::stats::{BlockStats, Field, LaneStats, Preloaded};
use super::{Config, Params};
use crate::mask::{Entry, KeyBlocks, Visit};
use crate::tile::Extent;

#[derive(Clone, Copy)]
pub struct Block {
    pub visit: Visit,
    /// Which of the streamed heads it is from.
    pub head: u32,
    pub stats: LaneStats,
    /// Some of its shifts, and later some of its deltas.
    pub shifts: Preloaded,
    pub deltas: Preloaded,
    pub listed: Listed,
}

/// What a list says of a step and of the one after it.
#[derive(Clone, Copy)]
pub struct Listed {
    pub entry: Entry,
    pub next: Entry,
    /// That of the next step, or -1 after the last.
    pub next_head: i32,
}

impl Listed {
    /// Starts reading the entries for the step `(head, place)` of a tile that streams these `blocks`.
    ///
    /// # Safety
    /// The tile's list, if it has one, has been written.
    #[inline]
    pub unsafe fn read<C: Config>(params: &Params, blocks: KeyBlocks, (head, place): (u32, u32)) -> Self {
        let (next_head, next) = blocks.after_in_heads((head, place), params.heads);
        let has_next = next as i32 >= blocks.last() as i32;
        let entry = |is_read: bool, place| if is_read { params.custom.lists.entry(place) } else { Entry::NOTHING };
        Self {
            entry: entry(C::IS_CUSTOM, place),
            next: entry(C::HAS_BIAS, if has_next { next } else { place }),
            next_head: if has_next { next_head as i32 } else { -1 },
        }
    }
}

/// The block that one of a job's blocks stands for.
///
/// # Safety
/// As [`Listed::read`], and the warp is converged.
#[inline]
pub unsafe fn block_at<C: Config>(params: &Params, place: u32) -> u32 {
    if C::IS_CUSTOM { params.custom.lists.block(place) } else { place }
}

impl Block {
    /// Under a custom mask, [`Fragment::visit`](super::step::Fragment::visit) finds its start, and `index` has no effect.
    ///
    /// # Safety
    /// In a pass over keys, the `stats` have arrived.
    #[inline]
    pub unsafe fn new<C: Config>(index: u32, head: u32, stats: BlockStats, listed: Listed) -> Self {
        let stats = stats.of_lane();
        let shifts = stats.preload::<C::Block>(Field::Shift, C::PASS.preloads);
        let visit = Visit::at(if C::IS_CUSTOM { 0 } else { index * C::Block::N as u32 });
        Self { visit, head, stats, shifts, deltas: Preloaded::default(), listed }
    }

    /// Its first token.
    #[inline]
    pub fn start(&self) -> u32 {
        self.visit.start
    }

    /// # Safety
    /// As [`Self::new`].
    #[inline]
    pub unsafe fn with_deltas<C: Config>(self) -> Self {
        Self { deltas: self.stats.preload::<C::Block>(Field::Delta, C::PASS.preloads), ..self }
    }
}
