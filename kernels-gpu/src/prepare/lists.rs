//! Writes the [lists](crate::params::BlockLists) of a launch, whose tiles and blocks may have any size.
//!
//! A CTA takes one list. Four lanes judge each block that the window reaches, and the first warp appends those that
//! are not hidden.

use crate::arch;
use crate::divisor::divide;
use crate::kernel::Kernel;
use crate::mask::{BlockMap, CustomMask, Entry};
use crate::schedule::Schedule;
use crate::tile::{lane, warp};
use crate::work::{Sequence, WorkTile};
use core::ops::Range;

const BLOCK_LANES: u32 = 4;
const THREADS: u32 = 32 * BLOCK_LANES;
/// The key ranges that a lane loads together.
const RANGES_AT_ONCE: u32 = 8;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub mask: CustomMask,
    /// Of one head, and of one sequence if all share their lists.
    pub schedule: Schedule,
    /// The rows of a block.
    pub block: u32,
    /// Each tile has lists for so many runs of heads, and each run so many query heads.
    pub runs: u32,
    pub run_heads: u32,
    /// 1 if the tiles hold keys, and the blocks queries.
    pub is_over_keys: u32,
    /// 1 if each of the schedule's parts is one tile.
    pub takes_whole_sequences: u32,
}

small_kernel!(list_blocks(Params) = kernel; threads: THREADS, min_blocks: 8, shared_bytes: 4 * THREADS / BLOCK_LANES);

/// With a CTA for each run of heads of each tile.
pub static KERNEL: Kernel = list_blocks::KERNEL;

/// Whether some of a block's scores may be visible, and whether some may be hidden.
#[derive(Clone, Copy, Default)]
struct Verdict {
    shows: bool,
    hides: bool,
}

/// # Safety
/// The mask and the schedule's lists are readable, and the block lists writable.
#[inline]
unsafe fn kernel(params @ Params { mask, schedule, .. }: &Params, _: u64) {
    let (lists, (number, run)) = (&mask.lists, divide(arch::block_idx(), params.runs));
    let append = |list: u32, place: u32, entry: Entry, wanted: bool| {
        arch::store_global(lists.entries + 4 * ((list << lists.capacity_log2) + place) as u64, entry.0, wanted)
    };
    let close = |list: u32, count: u32| {
        append(list, 0, Entry::NOTHING, (count == 0) & (arch::thread_idx() == 0));
        arch::store_global(lists.counts + 4 * list as u64, count.max(1), arch::thread_idx() == 0);
    };
    if arch::block_idx() == 0 {
        close(0, 0);
    }
    let Some(tile) = params.tile(number).filter(|tile| tile.sequence.keys > 0) else { return };

    let window = if params.is_over_keys != 0 { mask.window.transposed() } else { mask.window };
    let [mut first, end] = window.blocks(&tile, schedule.tile_tokens, params.block.max(1)).words();
    let (list, mut count) = (lists.number(&tile, run), 0);
    while first < end {
        let block = (first + arch::thread_idx() / BLOCK_LANES).min(end - 1);
        let Verdict { shows, hides } = params.judge(&tile, run, block);
        let verdicts = arch::shared_base();
        let own = verdicts + arch::thread_idx() / BLOCK_LANES * 4;
        arch::store_shared(own, shows as u32 + 2 * hides as u32, lane().is_multiple_of(BLOCK_LANES));
        arch::sync_threads();
        let (verdict, block) = (arch::load_shared(verdicts + 4 * lane()), first + lane());
        let is_listed = (verdict % 2 == 1) & (block < end);
        let listed = arch::ballot(is_listed);
        let place = count + (listed & ((1 << lane()) - 1)).count_ones();
        append(list, place, Entry::new(block, verdict >= 2), is_listed & (warp() == 0));
        (first, count) = (first + 32, count + listed.count_ones());
        arch::sync_threads();
    }
    close(list, count);
}

impl Params {
    #[inline]
    unsafe fn tile(&self, number: u32) -> Option<WorkTile> {
        if self.takes_whole_sequences == 0 {
            return self.schedule.tile(number);
        }
        let sequence = self.schedule.sequence(number);
        (self.schedule.takes(&sequence) & (sequence.queries > 0)).then(|| self.schedule.tile_of(sequence, 0, 0))
    }

    /// The four lanes of a block get the same verdict. The warp is converged before and after.
    #[inline]
    unsafe fn judge(&self, WorkTile { sequence, token, .. }: &WorkTile, run: u32, block: u32) -> Verdict {
        let own = *token..(token + self.schedule.tile_tokens).min(sequence.queries);
        let streamed = block * self.block..((block + 1) * self.block).min(sequence.keys);
        let is_ragged = streamed.end - streamed.start < self.block;
        let (sequence, queries, keys) =
            if self.is_over_keys != 0 { (sequence.transposed(), streamed, own) } else { (*sequence, own, streamed) };
        let of_ranges = self.by_ranges(&sequence, &queries, &keys).in_block();
        let heads = run * self.run_heads..(run + 1) * self.run_heads;
        let of_map = match self.mask.map.exists() {
            true => by_map(&self.mask.map, &sequence, heads, &queries, &keys).in_block(),
            false => Verdict { shows: true, hides: false },
        };
        Verdict { shows: of_ranges.shows & of_map.shows, hides: of_ranges.hides | of_map.hides | is_ragged }
    }

    /// This lane's verdict on its share of the queries.
    #[inline]
    unsafe fn by_ranges(&self, sequence: &Sequence, queries: &Range<u32>, keys: &Range<u32>) -> Verdict {
        let (mut verdict, mut first) = (Verdict::default(), queries.start + lane() % BLOCK_LANES);
        let keys = keys.start as i32..keys.end as i32;
        while first < queries.end {
            let ranges: [_; RANGES_AT_ONCE as usize] = core::array::from_fn(|i| {
                self.mask.key_range(sequence, (first + BLOCK_LANES * i as u32).min(queries.end - 1), true)
            });
            for seen in ranges {
                verdict.shows |= seen.start.max(keys.start) < seen.end.min(keys.end);
                verdict.hides |= (seen.start > keys.start) | (seen.end < keys.end);
            }
            first += BLOCK_LANES * RANGES_AT_ONCE;
        }
        verdict
    }
}

/// This lane's verdict on its share of the cells.
#[inline]
unsafe fn by_map(
    map: &BlockMap,
    sequence: &Sequence,
    heads: Range<u32>,
    queries: &Range<u32>,
    keys: &Range<u32>,
) -> Verdict {
    let cells = |first: u32, tokens: &Range<u32>| {
        (first + tokens.start) >> map.side_log2..((first + tokens.end - 1) >> map.side_log2) + 1
    };
    let (rows, columns) = (cells(sequence.first_query, queries), cells(0, keys));
    let [height, width] = [&rows, &columns].map(|cells| cells.end - cells.start);
    let (mut verdict, mut index) = (Verdict::default(), lane() % BLOCK_LANES);
    while index < (heads.end - heads.start) * height * width {
        let (line, column) = divide(index, width);
        let (head, row) = divide(line, height);
        let cell =
            arch::load_global(map.cell(sequence.batch, heads.start + head, rows.start + row, columns.start + column));
        verdict.shows |= cell as i32 != BlockMap::HIDDEN;
        verdict.hides |= cell as i32 != BlockMap::FULL;
        index += BLOCK_LANES;
    }
    verdict
}

impl Verdict {
    /// That of the block's lanes together.
    #[inline]
    unsafe fn in_block(self) -> Self {
        arch::sync_warp();
        let any = |vote| (arch::ballot(vote) >> (lane() / BLOCK_LANES * BLOCK_LANES)) & ((1 << BLOCK_LANES) - 1) != 0;
        Self { shows: any(self.shows), hides: any(self.hides) }
    }
}
