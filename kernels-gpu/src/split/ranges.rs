//! Divides the keys of a batch evenly among CTAs, from lengths that only the device knows.
//!
//! The tiles of one head (or PackGQA pack of heads) are laid end to end, each as long as the blocks of keys that it
//! visits. That workload is divided into equal *ranges*. Each range goes to one CTA for every head, so that
//! neighbouring heads are read at the same time. A tile is divided into *splits*, and a split belongs to the range in
//! which it starts.

use crate::arch;
use crate::divisor::{Divisor, divide};
use crate::mask::{BlockLists, KeyBlocks, Window};
use crate::schedule::Schedule;
use crate::tile::lane;
use crate::work::{Sequence, WorkTile};
use core::ops::Range;

/// Where tiles are split.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Partition {
    pub ranges: Divisor,
    /// The (batch, head) pairs of one sequence.
    pub pairs: Divisor,
    /// The most splits of a tile, by its own length alone. With 0, tiles are split where the ranges end.
    pub splits: u32,
    /// The fewest blocks of keys in such a split; at least 1.
    pub shortest: u32,
}

impl Partition {
    /// A tile with fewer blocks of keys takes as long as this many.
    pub const SHORTEST_TILE: u32 = 2;
    /// The workload has fewer blocks than this. Only offsets that are not sorted can exceed it, and they get no work.
    pub const MAX_WORKLOAD: u32 = 1 << 30;
}

/// Some of a tile's blocks of keys.
#[derive(Default)]
pub(crate) struct Split {
    pub tile: WorkTile,
    /// Never empty.
    pub blocks: Range<u32>,
    pub index: u32,
    /// The tile's splits.
    pub count: u32,
    /// The range in which the tile starts.
    pub first_range: u32,
    /// Whether it ends there too.
    pub is_within_range: bool,
    pub pair: u32,
}

/// One sequence's part of the workload.
struct SequenceWork {
    sequence: Sequence,
    tiles: u32,
    blocks: KeyBlocks,
}

impl SequenceWork {
    #[inline]
    fn tile_length(&self) -> u32 {
        self.blocks.count().max(Partition::SHORTEST_TILE)
    }

    #[inline]
    fn length(&self) -> u32 {
        self.tiles * self.tile_length()
    }
}

/// The splits of one CTA. All its warps find the same ones.
pub(crate) struct Splits<'a> {
    workload: Workload<'a>,
    partition: &'a Partition,
    range: u32,
    range_length: u32,
    /// What is left of the range.
    todo: Range<u32>,
    /// A sequence that starts at or before that, and where.
    part: u32,
    part_start: u32,
}

struct Workload<'a> {
    schedule: &'a Schedule,
    window: &'a Window,
    /// Under a custom mask: one for all tiles of each sequence and KV head.
    lists: Option<&'a BlockLists>,
    block_keys: u32,
    pair: u32,
}

impl Workload<'_> {
    #[inline]
    unsafe fn work(&self, part: u32) -> SequenceWork {
        let (schedule, sequence) = (self.schedule, self.schedule.sequence(part));
        let tiles = (sequence.queries + schedule.tile_tokens - 1) >> schedule.tile_tokens.trailing_zeros();
        let whole = WorkTile { sequence, token: 0, head: 0, heads: 0, pack_log2: 0, kv_head: 0 };
        let blocks = match self.lists {
            Some(lists) => {
                let number = lists.number(&whole, schedule.tile_of(sequence, 0, self.pair).kv_head);
                lists.places(if schedule.takes(&sequence) & (tiles > 0) { number } else { 0 })
            }
            None => self.window.blocks(&whole, sequence.queries, self.block_keys),
        };
        SequenceWork { sequence, tiles: if schedule.takes(&sequence) { tiles } else { 0 }, blocks }
    }
}

/// How a kernel likes its ranges.
pub struct Cutting {
    pub block_keys: u32,
    /// No tile gets many more splits than this.
    pub most_splits: u32,
    /// Tiles of so many blocks fit in a range.
    pub few_blocks: u32,
    /// Where the tiles are alike, a range may have so many more blocks, so that it ends where they do.
    pub slack: u32,
}

impl<'a> Splits<'a> {
    /// Measures the workload, and finds a `cta`'s range in it.
    ///
    /// # Safety
    /// The warp is converged, the schedule's lists are readable, its tiles hold a power of two of tokens, and no
    /// sequence can be longer than [`Partition::MAX_WORKLOAD`].
    #[inline]
    pub unsafe fn new(
        schedule: &'a Schedule,
        (window, lists): (&'a Window, Option<&'a BlockLists>),
        partition: &'a Partition,
        cta: u32,
        Cutting { block_keys, most_splits, few_blocks, slack }: Cutting,
    ) -> Self {
        let range = partition.pairs.divide(cta);
        let pair = cta - range * partition.pairs.value;
        let workload = Workload { schedule, window, lists, block_keys, pair };

        // Each lane measures a run of sequences.
        let run = schedule.parts().div_ceil(32);
        let (mut length, mut longest) = (0, 0);
        for i in 0..run {
            let part = lane() * run + i;
            let work = workload.work(part.min(schedule.parts() - 1));
            let counts = (part < schedule.parts()) & (work.tiles > 0);
            length = Partition::MAX_WORKLOAD.min(length + if counts { work.length() } else { 0 });
            longest = longest.max(if counts { work.tile_length() } else { 0 });
        }
        let end = running_sum(length);
        let total = arch::shuffle(end, 31) % Partition::MAX_WORKLOAD;
        let even_range = partition.ranges.divide(total + partition.ranges.value - 1);
        let longest = arch::redux_max(longest as i32) as u32;
        let mut range_length =
            even_range.max(if longest <= few_blocks { longest } else { longest.div_ceil(most_splits) }).max(1);
        if slack > 0 && longest > 0 {
            range_length = aligned(range_length, [total, longest], slack);
        }

        let start = range.saturating_mul(range_length).min(total);
        let todo = start..(start + range_length).min(total);
        let runs_before = arch::ballot(end <= start).count_ones().min(31);
        Self {
            workload,
            partition,
            range,
            range_length,
            todo,
            part: runs_before * run,
            part_start: arch::shuffle(end - length, runs_before),
        }
    }

    /// # Safety
    /// As [`Self::new`].
    #[inline]
    pub unsafe fn next(&mut self) -> Option<Split> {
        let mut split = Split::default();
        self.find(&mut split).then_some(split)
    }

    /// As [`Self::next`], where registers are few: ptxas holds the undefined fields of a `None` from the kernel's start.
    ///
    /// # Safety
    /// As [`Self::new`].
    #[inline]
    pub unsafe fn find(&mut self, split: &mut Split) -> bool {
        let schedule = self.workload.schedule;
        while self.todo.start < self.todo.end && self.part < schedule.parts() {
            let work = self.workload.work(self.part);
            if self.todo.start >= self.part_start + work.length() {
                (self.part, self.part_start) = (self.part + 1, self.part_start + work.length());
                continue;
            }
            let offset = self.todo.start - self.part_start;
            let (tile, offset) = if work.tiles == 1 { (0, offset) } else { divide(offset, work.tile_length()) };
            let (tile_start, blocks) = (self.todo.start - offset, work.blocks.count());

            // Split `i` ends `(i + 1) * size - phase` blocks into the tile.
            let (first_range, into_range) = divide(tile_start, self.range_length);
            let (size, phase) = match self.partition.splits {
                0 => (self.range_length, into_range),
                splits => (divide(blocks + splits - 1, splits).0.max(self.partition.shortest), 0),
            };
            let splits_before = |offset: u32| divide(offset + phase + size - 1, size).0;
            let index = match self.partition.splits {
                0 => self.range - first_range,
                _ => splits_before(offset),
            };
            let (from, to) = ((index * size).saturating_sub(phase), ((index + 1) * size - phase).min(blocks));
            if from >= blocks {
                self.todo.start = tile_start + work.tile_length();
                continue;
            }
            self.todo.start = tile_start + if to == blocks { work.tile_length() } else { to };
            *split = Split {
                tile: schedule.tile_of(work.sequence, tile * schedule.tile_tokens, self.workload.pair),
                blocks: work.blocks.split(from..to),
                index,
                count: splits_before(blocks),
                first_range,
                is_within_range: into_range + blocks <= self.range_length,
                pair: self.workload.pair,
            };
            return tile_start + from < self.todo.end;
        }
        false
    }
}

/// The next length of a range that is a multiple or a divisor of a `tile`'s, if that is near and fits the `total`.
#[inline]
fn aligned(range: u32, [total, tile]: [u32; 2], slack: u32) -> u32 {
    let length =
        if range >= tile { divide(range + tile - 1, tile).0 * tile } else { divide(tile, divide(tile, range).0).0 };
    let fits = (divide(total, tile).1 == 0) & (length >= range) & (length <= range + slack + range / 32);
    if fits { length } else { range }
}

/// The sum of `value` over this lane and those before it, up to [`Partition::MAX_WORKLOAD`].
#[inline]
unsafe fn running_sum(mut value: u32) -> u32 {
    for distance in [1, 2, 4, 8, 16] {
        let earlier = arch::shuffle(value, lane().wrapping_sub(distance) % 32);
        value = Partition::MAX_WORKLOAD.min(value + if lane() >= distance { earlier } else { 0 });
    }
    value
}
