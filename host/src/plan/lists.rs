//! The launch that lists the blocks which each tile of another launch visits.

use super::{launch, schedule};
use crate::problem::Problem;
use crate::queue::Queue;
use crate::raw::masks::MapSource;
use crate::sizes::Sizes;
use crate::{Error, Result};
use ferroflash_kernels::params::{BlockLists, CustomMask, Schedule, Window};
use ferroflash_kernels::prepare::lists::{KERNEL, Params};

/// More tokens than a sequence has.
const WHOLE_LOG2: u32 = 30;

/// The tiles and blocks of the launch that reads the lists.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// The tokens in a tile, a power of two; or None if a list serves a whole sequence.
    pub tokens: Option<u32>,
    pub block: usize,
    /// The query heads that share a list.
    pub heads: u32,
    pub is_over_keys: bool,
    /// The fewest and the most queries of a sequence that the launch takes.
    pub takes: [u32; 2],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Lists {
    schedule: Schedule,
    /// Without the addresses.
    shape: BlockLists,
    block: u32,
    runs: [u32; 2],
    is_over_keys: bool,
    /// With the one for sequences without keys.
    count: u32,
}

/// Whether the mask differs from one sequence to the next, and from one head to the next.
pub(super) fn varies(problem: &Problem) -> [bool; 2] {
    let [batch, heads] = match &problem.masks.map {
        Some(MapSource::Booleans(mask)) => [mask.extents[0], mask.extents[1]],
        Some(MapSource::Lists(mask)) => [mask.extents[0], mask.extents[1]],
        None => [1; 2],
    };
    let has_own_lengths = problem.offsets.is_some() || problem.cache.is_some();
    [has_own_lengths || batch > 1 || problem.masks.ranges.is_some_and(|ranges| ranges.extents[0] > 1), heads > 1]
}

impl Lists {
    /// None unless they are for a kernel that `is_custom`.
    pub fn new(problem: &Problem, is_custom: bool, tiling: Tiling) -> Result<Option<Self>> {
        if !is_custom {
            return Ok(None);
        }
        let [by_batch, by_head] = varies(problem);
        let own = if tiling.is_over_keys { schedule::transposed(problem) } else { *problem };
        let sizes = Sizes { batch: if by_batch { own.sizes.batch } else { 1 }, heads: 1, kv_heads: 1, ..own.sizes };
        let tokens = tiling.tokens.map_or(sizes.seqlen_q.max(1), |tokens| tokens as usize);
        let [fewest_queries, most_queries] = tiling.takes;
        let schedule =
            Schedule { fewest_queries, most_queries, ..schedule::cut(&Problem { sizes, ..own }, tokens, 0)? };

        let (slots, batch_step) = match tiling.tokens {
            None => (schedule.parts(), 1),
            Some(_) => (schedule.tiles(), if problem.offsets.is_some() { 1 } else { schedule.pair_tiles }),
        };
        let runs = if by_head { [problem.sizes.heads as u32 / tiling.heads, tiling.heads] } else { [1, 1] };
        let Window { left, right } = launch::window(problem);
        let reach = (left as usize + right as usize + tokens) / tiling.block + 2;
        let capacity_log2 = sizes.seqlen_k.div_ceil(tiling.block).min(reach).next_power_of_two().ilog2();
        let count = 1 + u64::from(slots) * u64::from(runs[0]);
        if u128::from(count) << capacity_log2 >= 1 << 31 {
            return Err(Error::unsupported(
                "a mask or a bias whose blocks number",
                u128::from(count) << capacity_log2,
                "under 2^31",
            ));
        }
        let shape = BlockLists {
            capacity_log2,
            tile_log2: tiling.tokens.map_or(WHOLE_LOG2, u32::ilog2),
            batch_step: if by_batch { batch_step } else { 0 },
            head_step: if by_head { slots } else { 0 },
            ..BlockLists::default()
        };
        let Tiling { block, is_over_keys, .. } = tiling;
        Ok(Some(Self { schedule, shape, block: block as u32, runs, is_over_keys, count: count as u32 }))
    }

    /// A multiple of 16.
    pub fn bytes(lists: &Option<Self>) -> u64 {
        lists.map_or(0, |Self { shape, count, .. }| {
            (4 * u64::from(count) * (1 + (1 << shape.capacity_log2))).next_multiple_of(16)
        })
    }

    /// Fills the room at an address, and returns the mask with its lists.
    pub fn launch(lists: &Option<Self>, mask: CustomMask, address: u64, queue: &mut impl Queue) -> Result<CustomMask> {
        let Some(Self { schedule, shape, block, runs: [runs, run_heads], is_over_keys, count }) = *lists else {
            return Ok(mask);
        };
        let entries = address + 4 * u64::from(count);
        let mask = CustomMask { lists: BlockLists { counts: address, entries, ..shape }, ..mask };
        let params = Params {
            mask,
            schedule,
            block,
            runs,
            run_heads,
            is_over_keys: is_over_keys.into(),
            takes_whole_sequences: (shape.tile_log2 == WHOLE_LOG2).into(),
        };
        queue.launch(&KERNEL, count - 1, &params).map(|()| mask)
    }
}
