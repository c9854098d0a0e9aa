//! Shares the keys of a batch evenly among blocks of threads, from lengths that only the device knows.
//!
//! Lay the tiles of one column end to end, each as long as the blocks of keys that it visits.
//! That line is cut into equal *shares*, and each goes to one block of threads for every column, so that
//! neighbouring heads are read at the same time. A tile is cut into *pieces*, and a piece belongs to the share in which
//! it starts.

use crate::arch;
use crate::divisor::{Divisor, divide};
use crate::mask::{KeyBlocks, Window};
use crate::schedule::Schedule;
use crate::tile::lane;
use crate::work::{Sequence, WorkTile};
use core::ops::Range;

/// Where tiles are cut.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Partition {
    pub shares: Divisor,
    /// Those of one sequence.
    pub columns: Divisor,
    /// Into at most this many pieces, by the tile's own length alone. 0 cuts where the shares end.
    pub splits: u32,
    /// The fewest blocks of keys between two such cuts; at least 1.
    pub shortest: u32,
}

impl Partition {
    /// A tile with fewer blocks of keys takes as long as this many.
    pub const SHORTEST_TILE: u32 = 2;
    /// The line is shorter than this. Only offsets that go back and forth can say otherwise, and get no work.
    pub const LINE: u32 = 1 << 30;
    /// One block of threads merges all pieces of a tile, so more than about this many are slower.
    const MOST_SPLITS: u32 = 64;
}

/// Some of a tile's blocks of keys.
pub(crate) struct Split {
    pub tile: WorkTile,
    /// Never none.
    pub blocks: Range<u32>,
    pub index: u32,
    /// The tile's pieces.
    pub count: u32,
    /// The share in which the tile starts.
    pub first_share: u32,
    /// Whether it ends there too.
    pub is_within_share: bool,
    pub column: u32,
}

/// A sequence's stretch of the line.
struct Stretch {
    sequence: Sequence,
    tiles: u32,
    blocks: KeyBlocks,
}

impl Stretch {
    #[inline]
    fn tile_length(&self) -> u32 {
        self.blocks.count().max(Partition::SHORTEST_TILE)
    }

    #[inline]
    fn length(&self) -> u32 {
        self.tiles * self.tile_length()
    }
}

/// The pieces of one block of threads. All its warps find the same ones.
pub(crate) struct Splits<'a> {
    line: Line<'a>,
    partition: &'a Partition,
    share: u32,
    share_length: u32,
    /// What is left of the share.
    todo: Range<u32>,
    /// A sequence that starts at or before that, and where.
    part: u32,
    part_start: u32,
}

struct Line<'a> {
    schedule: &'a Schedule,
    window: &'a Window,
    block_keys: u32,
    column: u32,
}

impl Line<'_> {
    #[inline]
    unsafe fn stretch(&self, part: u32) -> Stretch {
        let (schedule, sequence) = (self.schedule, self.schedule.sequence(part));
        let tiles = (sequence.queries + schedule.tile_tokens - 1) >> schedule.tile_tokens.trailing_zeros();
        let whole = WorkTile { sequence, token: 0, head: 0, heads: 0, pack: 0, kv_head: 0 };
        let blocks = self.window.blocks(&whole, sequence.queries, self.block_keys);
        Stretch { sequence, tiles: if schedule.takes(&sequence) { tiles } else { 0 }, blocks }
    }
}

impl<'a> Splits<'a> {
    /// Measures the line, and finds this block's share of it.
    ///
    /// # Safety
    /// The warp is converged, the schedule's lists are readable, its tiles hold a power of two of tokens, and no
    /// sequence can be longer than [`Partition::LINE`].
    #[inline]
    pub unsafe fn new(schedule: &'a Schedule, window: &'a Window, partition: &'a Partition, block_keys: u32) -> Self {
        let share = partition.columns.divide(arch::block_idx());
        let column = arch::block_idx() - share * partition.columns.value;
        let line = Line { schedule, window, block_keys, column };

        // Each lane measures a run of sequences.
        let run = schedule.parts().div_ceil(32);
        let (mut length, mut longest) = (0, 0);
        for i in 0..run {
            let part = lane() * run + i;
            let stretch = line.stretch(part.min(schedule.parts() - 1));
            let counts = (part < schedule.parts()) & (stretch.tiles > 0);
            length = Partition::LINE.min(length + if counts { stretch.length() } else { 0 });
            longest = longest.max(if counts { stretch.tile_length() } else { 0 });
        }
        let end = running_sum(length);
        let total = arch::shuffle(end, 31) % Partition::LINE;
        let even_share = partition.shares.divide(total + partition.shares.value - 1);
        let share_length =
            even_share.max((arch::redux_max(longest as i32) as u32).div_ceil(Partition::MOST_SPLITS)).max(1);

        let start = share.saturating_mul(share_length).min(total);
        let todo = start..(start + share_length).min(total);
        let runs_before = arch::ballot(end <= start).count_ones().min(31);
        Self {
            line,
            partition,
            share,
            share_length,
            todo,
            part: runs_before * run,
            part_start: arch::shuffle(end - length, runs_before),
        }
    }

    /// # Safety
    /// As [`Self::new`].
    #[inline]
    pub unsafe fn next(&mut self) -> Option<Split> {
        let schedule = self.line.schedule;
        while self.todo.start < self.todo.end && self.part < schedule.parts() {
            let stretch = self.line.stretch(self.part);
            if self.todo.start >= self.part_start + stretch.length() {
                (self.part, self.part_start) = (self.part + 1, self.part_start + stretch.length());
                continue;
            }
            let offset = self.todo.start - self.part_start;
            let (tile, offset) = if stretch.tiles == 1 { (0, offset) } else { divide(offset, stretch.tile_length()) };
            let (tile_start, blocks) = (self.todo.start - offset, stretch.blocks.count());

            // Piece `i` ends `(i + 1) * size - phase` blocks into the tile.
            let (first_share, into_share) = divide(tile_start, self.share_length);
            let (size, phase) = match self.partition.splits {
                0 => (self.share_length, into_share),
                splits => (divide(blocks + splits - 1, splits).0.max(self.partition.shortest), 0),
            };
            let pieces_before = |offset: u32| divide(offset + phase + size - 1, size).0;
            let index = match self.partition.splits {
                0 => self.share - first_share,
                _ => pieces_before(offset),
            };
            let (from, to) = ((index * size).saturating_sub(phase), ((index + 1) * size - phase).min(blocks));
            if from >= blocks {
                self.todo.start = tile_start + stretch.tile_length();
                continue;
            }
            self.todo.start = tile_start + if to == blocks { stretch.tile_length() } else { to };
            return (tile_start + from < self.todo.end).then(|| Split {
                tile: schedule.tile_of(stretch.sequence, tile * schedule.tile_tokens, self.line.column),
                blocks: stretch.blocks.split(from..to),
                index,
                count: pieces_before(blocks),
                first_share,
                is_within_share: into_share + blocks <= self.share_length,
                column: self.line.column,
            });
        }
        None
    }
}

/// The sum of `value` over this lane and those before it, up to [`Partition::LINE`].
#[inline]
unsafe fn running_sum(mut value: u32) -> u32 {
    for distance in [1, 2, 4, 8, 16] {
        let earlier = arch::shuffle(value, lane().wrapping_sub(distance) % 32);
        value = Partition::LINE.min(value + if lane() >= distance { earlier } else { 0 });
    }
    value
}
