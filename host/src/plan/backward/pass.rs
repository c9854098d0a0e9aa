//! One pass: its schedule, its launch and, if its tiles are split, the launch that adds their parts.

use super::split::{self, Load, Parts, WHOLE};
use crate::plan::schedule::{self, is_uneven};
use crate::plan::{kernel, launch, maps, tiles};
use crate::problem::{Gradients, Limits, Problem};
use crate::queue::Queue;
use crate::{DType, Result};
use ferroflash_kernels::backward::{Params, Split, combine, preprocess};
use ferroflash_kernels::params::{Forward, Schedule, Tensor, Window};
use ferroflash_kernels::variants::{BackwardKernel, Family};

#[derive(Clone, Copy, Debug)]
pub(super) struct Pass {
    pub kernel: &'static BackwardKernel,
    pub grid: u32,
    pub parts: Parts,
    pub refines_deltas: bool,
    /// That of whole tiles.
    pub whole: Schedule,
    /// That of their parts.
    pub schedule: Schedule,
    pub is_dynamic: bool,
    /// The columns of each gradient; 0 in one that the pass does not compute.
    pub columns: [u32; 2],
}

/// What the passes of one call share.
pub(super) struct Common<'a> {
    pub problem: &'a Problem,
    pub gradients: &'a Gradients,
    pub forward: &'a Forward,
    pub rows: &'a preprocess::Params,
    /// The address of the room for partial results.
    pub partials: u64,
}

impl Pass {
    pub fn new(kernel: &'static BackwardKernel, problem: &Problem, limits: &Limits) -> Result<Self> {
        let BackwardKernel { kernel: entry, pass, .. } = kernel;
        if entry.shared_bytes > limits.shared_bytes_per_block {
            return Err(kernel::too_little_shared_memory(limits));
        }
        let (is_over_keys, sizes) = (pass.is_over_keys(), problem.sizes);
        let own = if is_over_keys { schedule::transposed(problem) } else { *problem };
        let whole = schedule::cut(&own, pass.rows(), 0)?;

        let Window { left, right } = window(problem, is_over_keys);
        let [stationary, streamed, rows] = [own.sizes.seqlen_q, own.sizes.seqlen_k, pass.rows()].map(|n| n as u64);
        let [longest, mean] = split::streamed_rows(stationary, streamed, rows, [left as u64, right as u64]);
        let load = Load {
            tiles: whole.tiles().into(),
            heads: if is_over_keys { (sizes.heads / sizes.kv_heads) as u32 } else { 1 },
            longest,
            mean,
            multiprocessors: limits.multiprocessors.into(),
            resident: kernel::resident_ctas(entry, limits).into(),
        };
        let parts = if whole.tiles() == 0 { WHOLE } else { split::choose(problem, &load) };

        let count = parts[0] * parts[1];
        let schedule = Schedule { group: whole.group * count, pairs: whole.pairs * count, ..whole };
        let last_group_pairs = tiles::last_group_pairs(&own, &schedule, limits.multiprocessors * entry.min_blocks);
        let max_grid = kernel::max_grid(entry, limits);
        Ok(Self {
            kernel,
            grid: schedule.tiles().min(max_grid),
            parts,
            // Under dropout the output's rounding can be all there is to a dominant key's dK, and a sink's gradient is
            // one sum of deltas. Other calls are spared the time.
            refines_deltas: problem.dropout.is_some() || problem.sinks != 0,
            whole,
            // Under a causal mask, it is the first keys that the most queries see.
            schedule: Schedule { last_group_pairs, ascends: is_over_keys.into(), ..schedule },
            is_dynamic: is_uneven(problem) && schedule.tiles() > max_grid,
            columns: [(pass.computes_ds(), sizes.head_dim), (pass.computes_dv(), sizes.value_dim)]
                .map(|(is_computed, dim)| if is_computed { dim as u32 } else { 0 }),
        })
    }

    /// The room that the partial results take.
    pub fn partial_bytes(&self) -> u64 {
        let (_, split) = self.partials(0);
        split.part_stride * u64::from(split.parts())
    }

    /// Queues the pass. `counter` is the address of a zeroed word for the tile scheduler, or 0.
    pub fn launch(&self, common: &Common, counter: u64, queue: &mut impl Queue) -> Result<()> {
        if self.grid == 0 {
            return Ok(());
        }
        let Common { problem, gradients, forward, rows, .. } = *common;
        let (sizes, is_over_keys, [dq, dk, dv]) = (&problem.sizes, self.kernel.pass.is_over_keys(), gradients.inputs);
        let queries = ([forward.q, rows.dout], [sizes.seqlen_q, sizes.heads]);
        let keys = ([forward.k, forward.v], [sizes.seqlen_k, sizes.kv_heads]);
        let (stationary, streamed) = if is_over_keys { (keys, queries) } else { (queries, keys) };
        let results = if is_over_keys { [dk, dv] } else { [dq, Tensor::default()] };
        let (partials, split) = self.partials(common.partials);
        let mut params = Params {
            maps: Default::default(),
            stationary: stationary.0,
            streamed: streamed.0,
            gradients: if split.is_on() { partials } else { results },
            split,
            stats: rows.stats,
            is_extreme: rows.is_extreme,
            schedule: Schedule { counter: if self.is_dynamic { counter } else { 0 }, ..self.schedule },
            window: window(problem, is_over_keys),
            score_mod: forward.score_mod,
            dropout: forward.dropout,
            scale: problem.scale,
            dims: [forward.head_dim, forward.value_dim],
            heads: if is_over_keys { forward.schedule.group / split.heads } else { 1 },
            has_all_keys: gradients.has_all_keys.into(),
            refines_deltas: self.refines_deltas.into(),
            dlse: rows.dlse,
        };
        if self.kernel.kernel.family == Family::Sm90 {
            let sides = [(stationary, 64), (streamed, self.kernel.pass.block as u32)];
            for (index, map) in params.maps.iter_mut().enumerate() {
                let ((tensors, [tokens, heads]), box_tokens) = sides[index / 2];
                let shape = [sizes.batch, tokens, heads, params.dims[index % 2] as usize];
                let spec = maps::by_head(sizes.dtype, &tensors[index % 2], shape, box_tokens, stationary.0[0].address);
                *map = queue.tensor_map(&spec)?;
            }
        }
        queue.launch(&self.kernel.kernel, self.grid, &params)?;
        if split.is_on() { self.combine(sizes.dtype, &params, results, queue) } else { Ok(()) }
    }

    fn combine(&self, dtype: DType, pass: &Params, gradients: [Tensor; 2], queue: &mut impl Queue) -> Result<()> {
        let is_over_keys = self.kernel.pass.is_over_keys();
        let steps = self.columns.map(|columns| columns.div_ceil(combine::COLUMNS));
        let params = combine::Params {
            pass: Params { schedule: self.whole, dims: self.columns, ..*pass },
            gradients,
            block: self.kernel.pass.block as u32,
            is_over_keys: is_over_keys.into(),
            slices: self.whole.tile_tokens / combine::CTA_ROWS,
            column_groups: if is_over_keys { steps[0] + steps[1] } else { 1 },
        };
        let grid = self.whole.tiles() * params.slices * params.column_groups;
        queue.launch(&combine::KERNELS[usize::from(dtype == DType::Bf16)], grid, &params)
    }

    /// Lays out the partial gradients at an address. Each part has them as (batch, head, token), and then its row sums.
    fn partials(&self, address: u64) -> ([Tensor; 2], Split) {
        let Schedule { seqlen_q, pairs, .. } = self.whole;
        let heads = u64::from(self.whole.sequence_pairs());
        let mut end = address;
        let mut tensor = |row_stride: u64| {
            let head_stride = row_stride * u64::from(seqlen_q);
            let batch_stride = if self.whole.offsets.queries != 0 { 0 } else { head_stride * heads };
            end += head_stride * u64::from(pairs);
            Tensor { address: end - head_stride * u64::from(pairs), batch_stride, row_stride, head_stride }
        };
        let gradients = self.columns.map(|columns| tensor(4 * u64::from(columns.next_multiple_of(combine::COLUMNS))));
        let sums = tensor(if self.kernel.pass.is_over_keys() { 0 } else { Split::SUM_BYTES });
        let part_stride = if self.parts == WHOLE { 0 } else { end - address };
        (gradients, Split { heads: self.parts[0], lengths: self.parts[1], part_stride, sums })
    }
}

/// A pass over keys has the window's sides exchanged.
fn window(problem: &Problem, is_over_keys: bool) -> Window {
    let Window { left, right } = launch::window(problem);
    if is_over_keys { Window { left: right, right: left } } else { Window { left, right } }
}
