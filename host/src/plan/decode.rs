//! Which sequences go to the decoding kernel, and its launch.

use super::kernel::{self, resident_ctas};
use super::lists::{Lists, Tiling};
use super::schedule::{self, LARGEST_PACK_LOG2};
use crate::problem::{Limits, Problem};
use crate::queue::Queue;
use crate::{DType, Error, Result, Softmax};
use ferroflash_kernels::decode::{COUNTER_BYTES, Params, ROWS, partial_bytes};
use ferroflash_kernels::params::{Divisor, Forward, Partition, Schedule, Tensor};
use ferroflash_kernels::variants::{DECODE_KERNELS, DecodeKernel, Family};

/// Without a cache, fewer keys than this are not worth splitting.
const FEW_KEYS: usize = 256;
/// With this many keys, the splits of a few tiles beat leaving most of the device idle.
const MANY_KEYS: usize = 2048;
/// Under batch invariance: so many splits at most, of so many keys at least.
const INVARIANT_SPLITS: usize = 8;
const INVARIANT_KEYS: usize = 512;

/// The sequences that the decoding kernel takes.
pub(super) enum Route {
    None,
    /// Those with at most so many queries.
    UpTo(u32),
    All,
}

/// A tile holds all query heads of a KV head, as far as they fit.
fn pack_log2(problem: &Problem) -> u32 {
    (problem.sizes.heads / problem.sizes.kv_heads).next_power_of_two().ilog2().min(LARGEST_PACK_LOG2)
}

pub(super) fn route(problem: &Problem, limits: &Limits) -> Result<Route> {
    let Problem { sizes, options, .. } = problem;
    let (is_packed, short) = (problem.offsets.is_some(), (ROWS >> pack_log2(problem)) as usize);
    match (sizes.dtype, sizes.kv_dtype, options.splits, options.softmax) {
        (DType::E4m3, _, Some(splits @ 2..), _) => {
            return Err(Error::unsupported("e4m3 queries with splits", splits, "1"));
        }
        (DType::E4m3, ..) => return Ok(Route::None),
        // No other kernel widens its keys.
        (_, DType::E4m3, _, Softmax::Auto | Softmax::Vector) => return Ok(Route::All),
        (_, DType::E4m3, _, mode) => {
            return Err(Error::unsupported("16-bit queries over e4m3 keys with softmax", mode, "auto, vector"));
        }
        _ => (),
    }
    if let Some(splits @ 2..) = options.splits {
        return match options.softmax {
            _ if problem.dropout.is_some() => Err(Error::unsupported("dropout with splits", splits, "1")),
            Softmax::Auto | Softmax::Vector if is_packed && !workload_fits(problem, u32::MAX) => {
                Ok(Route::UpTo(short as u32))
            }
            Softmax::Auto | Softmax::Vector => Ok(Route::All),
            mode => Err(Error::unsupported(format_args!("{splits} splits with softmax"), mode, "auto, vector")),
        };
    }
    let is_chosen = options.softmax != Softmax::Auto || options.overrides.kernel.is_some() || problem.dropout.is_some();
    if is_chosen || problem.cache.is_none() && (is_packed || sizes.seqlen_k < FEW_KEYS) {
        return Ok(Route::None);
    }
    let longest = options.max_seqlen_q.filter(|_| is_packed).map_or(sizes.seqlen_q, |most| most.min(sizes.seqlen_q));
    let rows = sizes.seqlen_q as u128 * sizes.heads as u128 * if is_packed { 1 } else { sizes.batch as u128 };
    let is_idle =
        options.splits.is_none() && sizes.seqlen_k >= MANY_KEYS && rows / 128 < (limits.multiprocessors / 4).into();
    let is_likely_short = is_packed && sizes.seqlen_q <= sizes.batch;
    let wants_all = longest <= short || !options.batch_invariant && (is_idle || is_likely_short);
    // Batch invariance would rather be refused than take another kernel for a larger batch.
    let may_try = |most_queries| options.batch_invariant || workload_fits(problem, most_queries);
    Ok(if wants_all && (workload_fits(problem, u32::MAX) || !is_packed && may_try(u32::MAX)) {
        Route::All
    } else if is_packed && may_try(short as u32) {
        Route::UpTo(short as u32)
    } else {
        Route::None
    })
}

/// Whether the kernel can count all blocks of keys of one head, at 32 keys each.
fn workload_fits(problem: &Problem, most_queries: u32) -> bool {
    let (tokens, batch) = (problem.sizes.seqlen_q as u128, problem.sizes.batch as u128);
    let tile_tokens = u128::from(ROWS >> pack_log2(problem));
    let sequence_tiles = tokens.min(most_queries.into()).div_ceil(tile_tokens);
    let tiles = match problem.offsets {
        Some(_) => (sequence_tiles * (batch + 2)).min(tokens / tile_tokens + batch + 2),
        None => sequence_tiles * batch,
    };
    tiles * (problem.sizes.seqlen_k as u128 / 32 + u128::from(Partition::SHORTEST_TILE))
        < Partition::MAX_WORKLOAD.into()
}

/// One CTA on each multiprocessor fills the memory's queues, and leaves the fewest splits to merge. A second one
/// helps if the first often has other things to do: multiplying more than one fragment, starting many splits, or
/// both widening e4m3 and looking up pages.
fn ranges(problem: &Problem, limits: &Limits, kernel: &DecodeKernel, pairs: u32) -> u32 {
    let sizes = &problem.sizes;
    let mean_queries = if problem.offsets.is_some() { sizes.seqlen_q / sizes.batch.max(1) } else { sizes.seqlen_q };
    let sparse = limits.multiprocessors / pairs;
    let is_busy = mean_queries << pack_log2(problem) > 16
        || sizes.batch > 8 * sparse as usize
        || kernel.dim > 128
        || kernel.cached != kernel.format && problem.cache.is_some_and(|cache| cache.table != 0);
    let leaves_idle = 4 * sparse * pairs < 3 * limits.multiprocessors;
    let ctas = if is_busy || leaves_idle { resident_ctas(&kernel.kernel, limits) } else { 1 };
    (limits.multiprocessors * ctas / pairs).max(1)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Decode {
    pub kernel: &'static DecodeKernel,
    pub grid: u32,
    /// Those of the counters and the partial results.
    split_bytes: u64,
    lists: Option<Lists>,
    schedule: Schedule,
    partition: Partition,
    /// As [`Params`] has them, in a workspace at address 0.
    partials: Tensor,
    split_stride: u64,
    packs_partials: bool,
}

impl Decode {
    /// Plans the sequences that have at most so many queries.
    pub fn new(problem: &Problem, limits: &Limits, family: Family, most_queries: u32) -> Result<Self> {
        let Problem { sizes, options, .. } = problem;
        if !workload_fits(problem, most_queries) {
            return Err(Error::unsupported(
                "splits, batch invariance or e4m3 keys with batch * queries * keys",
                "this large",
                "fewer",
            ));
        }
        let suits = |decode: &&DecodeKernel| {
            decode.kernel.family == family
                && [decode.format, decode.cached] == [sizes.dtype, sizes.kv_dtype].map(kernel::format)
                && kernel::suits(decode.masking, problem)
                && decode.dim >= sizes.head_dim.max(sizes.value_dim)
                && decode.kernel.shared_bytes <= limits.shared_bytes_per_block
        };
        let kernel = DECODE_KERNELS.iter().find(suits).ok_or_else(|| kernel::too_little_shared_memory(limits))?;
        let schedule = Schedule { most_queries, ..schedule::cut(problem, ROWS as usize, pack_log2(problem))? };
        let (block, heads, takes) = (kernel.keys, schedule.group, [0, most_queries]);
        let lists = Lists::new(problem, Tiling { tokens: None, block, heads, is_over_keys: false, takes })?;
        let pairs = if schedule.pairs == 0 { 0 } else { schedule.sequence_pairs() };
        let ranges = ranges(problem, limits, kernel, pairs.max(1));
        let (splits, shortest) = match options.splits {
            None if options.batch_invariant => (INVARIANT_SPLITS, INVARIANT_KEYS / kernel.keys),
            splits => (splits.unwrap_or(0), 1),
        };

        let partial = u64::from(partial_bytes(sizes.value_dim as u32));
        let grid_of = |heads: u64, tokens: u64| Tensor {
            address: 0,
            head_stride: partial,
            row_stride: partial * heads,
            batch_stride: (partial * heads).saturating_mul(tokens),
        };
        // The long sequences of a packed batch need no partial results.
        let tokens = sizes.seqlen_q.min(most_queries as usize);
        let packs_partials = problem.offsets.is_some() && sizes.seqlen_q <= sizes.batch * tokens;
        let tokens = if packs_partials { sizes.seqlen_q } else { tokens };
        let (partials, split_stride, most_splits) = if splits == 0 {
            let partials = grid_of(1 << schedule.pack_log2, schedule.tile_tokens.min(schedule.seqlen_q).into());
            (partials, partials.batch_stride * u64::from(pairs), 2 * u64::from(ranges))
        } else {
            let partials = grid_of(sizes.heads as u64, tokens as u64);
            let (batch, batch_stride) = if packs_partials { (1, 0) } else { (sizes.batch, partials.batch_stride) };
            let most_splits = splits.min(sizes.seqlen_k.div_ceil(shortest * kernel.keys));
            (
                Tensor { batch_stride, ..partials },
                partials.batch_stride.saturating_mul(batch as u64),
                most_splits as u64,
            )
        };
        let is_split = most_splits > 1 && (splits > 0 || ranges > 1);
        let counter_bytes = u64::from(ranges * pairs) * COUNTER_BYTES;
        Ok(Self {
            kernel,
            grid: ranges * pairs,
            lists,
            split_bytes: if is_split {
                split_stride.saturating_mul(most_splits).saturating_add(counter_bytes)
            } else {
                0
            },
            schedule,
            partition: Partition {
                ranges: Divisor::new(ranges),
                pairs: Divisor::new(pairs.max(1)),
                splits: splits as u32,
                shortest: shortest as u32,
            },
            partials: Tensor { address: counter_bytes, ..partials },
            split_stride,
            packs_partials,
        })
    }

    pub fn workspace_bytes(&self) -> u64 {
        self.split_bytes.saturating_add(Lists::bytes(&self.lists))
    }

    /// `params` gives the parameters for a schedule.
    pub fn launch(&self, params: impl Fn(Schedule) -> Forward, workspace: u64, queue: &mut impl Queue) -> Result<()> {
        let (mut forward, partials) =
            (params(self.schedule), Tensor { address: workspace + self.partials.address, ..self.partials });
        forward.custom = Lists::launch(&self.lists, forward.custom, workspace + self.split_bytes, queue)?;
        let params = Params {
            forward,
            partition: self.partition,
            counters: workspace,
            partials,
            split_stride: self.split_stride,
            packs_partials: self.packs_partials.into(),
        };
        match self.kernel.kernel.family {
            Family::Sm90 => queue.launch_early(&self.kernel.kernel, self.grid, &params),
            Family::Sm80 => queue.launch(&self.kernel.kernel, self.grid, &params),
        }
    }
}
