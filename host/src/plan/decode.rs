//! The launch that decodes: it shares the keys of a few tiles evenly over the device.

use super::kernel::{self, resident_ctas};
use super::lists::{Lists, Tiling};
use super::route::{pack_log2, workload_fits};
use super::{schedule, wide};
use crate::problem::{Limits, Problem};
use crate::queue::Queue;
use crate::{DType, Error, Result, Softmax};
use ferroflash_kernels::decode::{COUNTER_BYTES, Params, ROWS, partial_bytes};
use ferroflash_kernels::params::{Divisor, Forward, Partition, Schedule, Tensor};
use ferroflash_kernels::variants::{DECODE_KERNELS, DecodeKernel, Family, Kernel, WideKernel};
use ferroflash_kernels::wide::{NOTE_BYTES, combine};

/// Under batch invariance: so many splits at most, of so many keys at least.
const INVARIANT_SPLITS: usize = 8;
const INVARIANT_KEYS: usize = 512;
/// With more rows than this for each KV head, wgmma is faster than `mma.sync`. In a large 16-bit batch, which
/// hides the wide kernel's longer start, half as many are enough.
const MANY_ROWS: usize = 32;

/// A call is small with at most so many keys for each multiprocessor.
const FEW_KEYS: usize = 512;

/// A kernel that can decode.
#[derive(Clone, Copy, Debug)]
pub(super) enum Decoder {
    Narrow(&'static DecodeKernel),
    Wide(&'static WideKernel),
}

impl Decoder {
    /// For sequences that are expected to have so many `queries`.
    fn choose(problem: &Problem, limits: &Limits, family: Family, queries: usize) -> Result<Self> {
        let Problem { sizes, options, .. } = problem;
        let is_large =
            sizes.kv_dtype != DType::E4m3 && 2 * sizes.batch * sizes.kv_heads >= limits.multiprocessors as usize;
        let rows = queries << pack_log2(problem, ROWS as usize);
        let has_many_rows = rows > MANY_ROWS >> u32::from(is_large) && !options.batch_invariant;
        let has_wide_kernel = family == Family::Sm90 && !problem.masking().is_custom();
        if problem.is_wide() || has_many_rows && has_wide_kernel && options.softmax == Softmax::Auto {
            return wide::choose(problem, limits, family).map(Self::Wide);
        }
        let suits = |decode: &&DecodeKernel| {
            decode.kernel.family == family
                && [decode.format, decode.cached] == [sizes.dtype, sizes.kv_dtype].map(kernel::format)
                && kernel::suits(decode.masking, problem)
                && decode.dim >= sizes.head_dim.max(sizes.value_dim)
                && decode.kernel.shared_bytes <= limits.shared_bytes_per_block
        };
        // Eight warps in one CTA leave half as many splits to merge as two CTAs would, but start each more slowly.
        let has_few_sequences = sizes.batch * sizes.kv_heads <= limits.multiprocessors as usize;
        let fills_device = !is_small(problem, limits, sizes.kv_heads) && !leaves_idle(limits, sizes.kv_heads);
        let gains = has_few_sequences && fills_device && !options.batch_invariant;
        let wants_one_cta = options.overrides.decodes_in_one_cta.unwrap_or(gains);
        let rank = |decode: &&DecodeKernel| (decode.dim, (decode.kernel.min_blocks == 1) != wants_one_cta);
        let best = DECODE_KERNELS.iter().filter(suits).min_by_key(rank);
        best.map(Self::Narrow).ok_or_else(|| kernel::too_little_shared_memory(limits))
    }

    pub fn entry(self) -> &'static Kernel {
        match self {
            Self::Narrow(DecodeKernel { kernel, .. }) | Self::Wide(WideKernel { kernel, .. }) => kernel,
        }
    }

    pub fn rows(self) -> usize {
        if let Self::Wide(wide) = self { wide.shape.rows() } else { ROWS as usize }
    }

    pub fn keys(self) -> usize {
        match self {
            Self::Narrow(narrow) => narrow.keys,
            Self::Wide(wide) => wide.shape.keys,
        }
    }

    fn takes_lists(self) -> bool {
        match self {
            Self::Narrow(narrow) => narrow.masking.is_custom(),
            Self::Wide(wide) => wide.shape.is_general,
        }
    }

    /// The heads in a tile. Tiles of different heads read their keys at the same time, and those of different tokens one
    /// after the other. So among the packs that give a wide kernel the fewest tiles, it takes the smallest.
    fn pack_log2(self, problem: &Problem, queries: usize) -> u32 {
        let (rows, group) = (self.rows(), problem.sizes.heads / problem.sizes.kv_heads);
        let tiles = |&pack_log2: &u32| group.div_ceil(1 << pack_log2) * queries.div_ceil(rows >> pack_log2);
        match self {
            Self::Wide(_) if problem.indices.is_some() => rows.ilog2(),
            Self::Wide(_) => (0..=pack_log2(problem, rows)).min_by_key(tiles).unwrap_or(0),
            Self::Narrow(_) => pack_log2(problem, rows),
        }
    }

    /// One CTA on each multiprocessor leaves the fewest splits to merge. A second one, if it fits, keeps the memory
    /// busy while the first has other things to do: multiplying more than one fragment, starting many splits or, unless
    /// the call is small, looking up pages, widening e4m3 or working through narrow heads.
    fn ranges(self, problem: &Problem, limits: &Limits, pairs: u32) -> u32 {
        let (sizes, sparse) = (&problem.sizes, limits.multiprocessors / pairs);
        let is_small = is_small(problem, limits, pairs as usize);
        let is_busy = |kernel: &DecodeKernel| {
            mean_queries(problem) << pack_log2(problem, ROWS as usize) > 16
                || sizes.batch >= 4 * sparse as usize
                || kernel.dim > 128
                || !is_small && (schedule::is_paged(problem) || kernel.cached != kernel.format || kernel.dim < 128)
        };
        let wants_one =
            matches!(self, Self::Narrow(kernel) if !is_busy(kernel) && !leaves_idle(limits, pairs as usize));
        (limits.multiprocessors * if wants_one { 1 } else { resident_ctas(self.entry(), limits) } / pairs).max(1)
    }
}

/// For sequences that each have so many (batch, head) `pairs`.
fn is_small(Problem { sizes, .. }: &Problem, limits: &Limits, pairs: usize) -> bool {
    sizes.batch.saturating_mul(sizes.seqlen_k) <= FEW_KEYS * (limits.multiprocessors as usize / pairs)
}

/// Whether one CTA for each multiprocessor, in a whole number for each of the `pairs`, leaves a quarter unused.
fn leaves_idle(limits: &Limits, pairs: usize) -> bool {
    let multiprocessors = limits.multiprocessors as usize;
    4 * (multiprocessors / pairs * pairs) < 3 * multiprocessors
}

pub(super) fn mean_queries(problem @ Problem { sizes, .. }: &Problem) -> usize {
    if problem.offsets.is_some() { sizes.seqlen_q / sizes.batch.max(1) } else { sizes.seqlen_q }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Decode {
    pub kernel: Decoder,
    pub grid: u32,
    /// Those of the counters and the partial results.
    split_bytes: u64,
    second_level_bytes: u64,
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
        // Beside long sequences, the mean says nothing of the short ones.
        let queries = if most_queries == u32::MAX { mean_queries(problem).max(1) } else { 1 };
        let kernel = Decoder::choose(problem, limits, family, queries)?;
        let schedule = schedule::cut(problem, kernel.rows(), kernel.pack_log2(problem, queries))?;
        let schedule = Schedule { most_queries, ..schedule };
        let (block, heads, takes) = (kernel.keys(), schedule.group, [0, most_queries]);
        let tiling = Tiling { tokens: None, block, heads, is_over_keys: false, takes };
        let lists = Lists::new(problem, kernel.takes_lists(), tiling)?;
        let pairs = if schedule.pairs == 0 { 0 } else { schedule.sequence_pairs() };
        let ranges = kernel.ranges(problem, limits, pairs.max(1));
        let (splits, shortest) = match options.splits {
            None if options.batch_invariant => (INVARIANT_SPLITS, INVARIANT_KEYS / block),
            splits => (splits.unwrap_or(0), 1),
        };

        // Whole sectors for each.
        let partial = u64::from(partial_bytes(sizes.value_dim as u32).next_multiple_of(32));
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
            let most_splits = splits.min(sizes.seqlen_k.div_ceil(shortest * block));
            (
                Tensor { batch_stride, ..partials },
                partials.batch_stride.saturating_mul(batch as u64),
                most_splits as u64,
            )
        };
        let is_split = most_splits > 1 && (splits > 0 || ranges > 1);
        let for_each_cta = if matches!(kernel, Decoder::Wide(_)) { NOTE_BYTES } else { COUNTER_BYTES };
        let counter_bytes = (u64::from(ranges * pairs) * for_each_cta).next_multiple_of(32);
        Ok(Self {
            kernel,
            grid: ranges * pairs,
            lists,
            split_bytes: if is_split {
                split_stride.saturating_mul(most_splits).saturating_add(counter_bytes)
            } else {
                0
            },
            second_level_bytes: match kernel {
                Decoder::Narrow(_) => 0,
                Decoder::Wide(wide) => wide::second_level_bytes(problem, wide, ranges * pairs),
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
        self.split_bytes.saturating_add(self.second_level_bytes + Lists::bytes(&self.lists))
    }

    /// `params` gives the parameters for a schedule.
    pub fn launch(
        &self,
        problem: &Problem,
        params: impl Fn(Schedule) -> Forward,
        workspace: u64,
        queue: &mut impl Queue,
    ) -> Result<()> {
        let (mut forward, partials) =
            (params(self.schedule), Tensor { address: workspace + self.partials.address, ..self.partials });
        let second_level = workspace + self.split_bytes;
        forward.custom = Lists::launch(&self.lists, forward.custom, second_level + self.second_level_bytes, queue)?;
        let params = Params {
            forward,
            partition: self.partition,
            counters: if self.split_bytes == 0 { 0 } else { workspace },
            partials,
            split_stride: self.split_stride,
            packs_partials: self.packs_partials.into(),
        };
        let Decoder::Wide(kernel) = self.kernel else {
            return queue.launch_promptly(self.kernel.entry(), self.grid, &params);
        };
        let params = wide::params(problem, kernel, params, second_level, queue)?;
        queue.launch_promptly(&kernel.kernel, self.grid, &params)?;
        let index =
            2 * usize::from(kernel.shape.family == Family::Sm90) + usize::from(problem.sizes.dtype == DType::Bf16);
        let grid = if self.split_bytes == 0 { 0 } else { self.grid * combine::SLICES };
        queue.launch_promptly(&combine::KERNELS[index], grid, &params)
    }
}
