//! Cuts a problem into tiles.

use crate::problem::{Limits, Problem};
use crate::sizes::Sizes;
use crate::{Error, Result};
use ferroflash_kernels::params::{Cache, Divisor, Offsets, Schedule};

/// Tile numbers stay below 2^31, with room for the requests that find none left.
const MOST_TILES: u128 = 1 << 30;

/// A warpgroup's 64 rows hold whole tokens.
pub(super) const LARGEST_PACK_LOG2: u32 = 6;

/// Whether some tiles take much longer than others.
pub(super) fn is_uneven(problem: &Problem) -> bool {
    problem.options.has_window() || problem.offsets.is_some() || problem.cache.is_some() || problem.has_custom_mask()
}

/// The (batch, head) pairs of one sequence, for tiles that hold `2^pack_log2` heads.
pub(super) fn sequence_pairs(Problem { sizes, .. }: &Problem, pack_log2: u32) -> usize {
    sizes.kv_heads * (sizes.heads / sizes.kv_heads).div_ceil(1 << pack_log2)
}

/// The (batch, head) pairs, and the tiles in each, for tiles of so many `rows` that hold `2^pack_log2` heads.
fn extents(problem: &Problem, rows: usize, pack_log2: u32) -> [usize; 2] {
    let (sizes, pairs) = (&problem.sizes, sequence_pairs(problem, pack_log2));
    match problem.offsets {
        Some(_) if sizes.seqlen_q > 0 => [pairs, Offsets::slots(sizes.batch, sizes.seqlen_q, rows >> pack_log2)],
        _ => [pairs * sizes.batch, sizes.seqlen_q.div_ceil(rows >> pack_log2)],
    }
}

pub(super) fn count_tiles(problem: &Problem, rows: usize, pack_log2: u32) -> u128 {
    extents(problem, rows, pack_log2).iter().map(|&extent| extent as u128).product()
}

/// The schedule of all sequences, with the static tile scheduler and no last L2 group.
pub(super) fn cut(problem: &Problem, rows: usize, pack_log2: u32) -> Result<Schedule> {
    let sizes = &problem.sizes;
    let ([pairs, pair_tiles], tiles) = (extents(problem, rows, pack_log2), count_tiles(problem, rows, pack_log2));
    if tiles > MOST_TILES {
        return Err(Error::unsupported("batch * heads * query tiles", tiles, "at most 2^30"));
    }
    let [queries, keys] = problem.offsets.unwrap_or_default();
    Ok(Schedule {
        counter: 0,
        offsets: Offsets { queries, keys, sequences: sizes.batch as u32 },
        cache: cache(problem),
        seqlen_q: sizes.seqlen_q as u32,
        seqlen_k: sizes.seqlen_k as u32,
        fewest_queries: 0,
        most_queries: u32::MAX,
        kv_heads: sizes.kv_heads as u32,
        group: (sizes.heads / sizes.kv_heads) as u32,
        pack_log2,
        tile_tokens: (rows >> pack_log2) as u32,
        pair_tiles: pair_tiles as u32,
        pairs: if tiles == 0 { 0 } else { pairs as u32 },
        first_pair: 0,
        group_pairs: (sizes.heads / sizes.kv_heads).div_ceil(1 << pack_log2) as u32,
        last_group_pairs: 0,
        ascends: 0,
        run_pairs: 0,
        first_slot: 0,
    })
}

/// The same tiles in L2 groups of so many `pairs`, and a last group that has at least `last`.
pub(super) fn regrouped(schedule: Schedule, pairs: u32, last: u32) -> Schedule {
    let before_last = schedule.pairs.saturating_sub(last.max(1)) / pairs * pairs;
    Schedule { group_pairs: pairs, last_group_pairs: schedule.pairs - before_last, ..schedule }
}

/// The same tiles in L2 groups of one KV head each, and a last one that evens out the end. Under a causal mask, two
/// tiles for each of the CTAs that run `at_once` are as much work as the longest tile.
pub(super) fn balanced(schedule: Schedule, is_uneven: bool, at_once: u32) -> Schedule {
    let last = if is_uneven { (2 * at_once).div_ceil(schedule.pair_tiles.max(1)) } else { 1 };
    regrouped(schedule, schedule.group.div_ceil(1 << schedule.pack_log2), last)
}

/// How tiles are ordered so that those which share a large bias read it at the same time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sharing {
    /// Whether a head's pairs follow each other through the batch, and not a sequence's through its heads.
    pub is_batch_inner: bool,
    group_pairs: u32,
}

impl Sharing {
    pub fn new(problem: &Problem, limits: &Limits) -> Option<Self> {
        let (sizes, bias) = (&problem.sizes, problem.masks.bias.filter(|bias| !bias.is_relative)?);
        let [batch, heads, queries, keys] = bias.numbers.extents;
        let bytes = ((heads * queries) as u64).saturating_mul(keys as u64 * if bias.is_f32 { 4 } else { 2 });
        let is_batch_inner = heads > 1;
        let sharers = if is_batch_inner { sizes.batch / batch } else { sizes.heads };
        // The pairs of a group keep their other operands in L2 meanwhile.
        let operands = 2 * sizes.seqlen_q.max(sizes.seqlen_k) as u64 * (sizes.head_dim + sizes.value_dim) as u64;
        let group_pairs = (sharers as u64).min(limits.l2_bytes / 3 / operands).max(2) as u32;
        (bytes > limits.l2_bytes / 8 && sharers > 1 && problem.offsets.is_none())
            .then_some(Self { is_batch_inner, group_pairs })
    }

    /// A [`balanced`] schedule in this order.
    pub fn arrange(sharing: Option<Self>, schedule: Schedule) -> Schedule {
        let Some(Self { is_batch_inner, group_pairs }) = sharing else { return schedule };
        Schedule { run_pairs: is_batch_inner.into(), ..regrouped(schedule, group_pairs, schedule.last_group_pairs) }
    }
}

/// The problem with its queries and keys exchanged, as far as a schedule knows them.
pub(super) fn transposed(problem: &Problem) -> Problem {
    let Sizes { seqlen_q, seqlen_k, kv_heads, .. } = problem.sizes;
    let sizes = Sizes { seqlen_q: seqlen_k, seqlen_k: seqlen_q, heads: kv_heads, ..problem.sizes };
    Problem { sizes, offsets: problem.offsets.map(|[q, k]| [k, q]), ..*problem }
}

/// Whether keys are found through a table. One that holds no key is never read.
pub(super) fn is_paged(problem: &Problem) -> bool {
    problem.sizes.seqlen_k > 0 && problem.cache.is_some_and(|cache| cache.table != 0)
}

fn cache(problem: &Problem) -> Cache {
    let Some(cache) = problem.cache else { return Cache::default() };
    let [pages, page_size] = problem.sizes.kv_extents.map(|extent| extent.max(1) as u32);
    Cache {
        lengths: cache.lengths,
        rows: cache.rows,
        left_pads: cache.left_pads,
        table: if is_paged(problem) { cache.table } else { 0 },
        table_stride: cache.table_stride.saturating_mul(size_of::<i32>() as u64),
        page_size: Divisor::new(page_size),
        pages,
        appended: match problem.append {
            Some(_) if problem.offsets.is_some() => Cache::ONE_PER_QUERY,
            _ => problem.sizes.appended as u32,
        },
    }
}
