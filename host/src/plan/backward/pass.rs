//! One pass: its schedule, its launch and, if its tiles are split, the launch that adds their parts.

use super::split::{self, Load, Parts, WHOLE};
use crate::plan::lists::{Lists, Tiling};
use crate::plan::schedule::{self, Sharing, is_uneven};
use crate::plan::{kernel, launch, maps};
use crate::problem::{Gradients, Limits, Problem};
use crate::queue::Queue;
use crate::{DType, Result};
use ferroflash_kernels::backward::{self, Params, Split, combine, preprocess, stats};
use ferroflash_kernels::params::{Forward, Schedule, Tensor, Window};
use ferroflash_kernels::variants::{BackwardKernel, Family};

#[derive(Clone, Copy, Debug)]
pub(super) struct Pass {
    pub kernel: &'static BackwardKernel,
    pub parts: Parts,
    pub refines_deltas: bool,
    pub only_refines_extremes: bool,
    /// That of whole tiles.
    pub whole: Schedule,
    /// That of their parts.
    pub schedule: Schedule,
    pub load: Load,
    pub max_grid: u32,
    /// The columns of each gradient; 0 in one that the pass does not compute.
    pub columns: [u32; 2],
    pub sharing: Option<Sharing>,
    pub lists: Option<Lists>,
}

/// What the passes of one call share.
#[derive(Clone, Copy)]
pub(super) struct Common<'a> {
    pub problem: &'a Problem,
    pub gradients: &'a Gradients,
    pub forward: &'a Forward,
    pub rows: &'a preprocess::Params,
    /// The addresses of the rooms for partial results and for lists.
    pub partials: u64,
    pub lists: u64,
}

impl Pass {
    /// A pass with whole tiles.
    pub fn new(kernel: &'static BackwardKernel, problem: &Problem, limits: &Limits) -> Result<Self> {
        let BackwardKernel { kernel: entry, pass, .. } = kernel;
        if entry.shared_bytes > limits.shared_bytes_per_block {
            return Err(kernel::too_little_shared_memory(limits));
        }
        let (is_over_keys, sizes) = (pass.is_over_keys(), problem.sizes);
        let own = if is_over_keys { schedule::transposed(problem) } else { *problem };
        // Under a causal mask, it is the first keys that the most queries see.
        let whole = Schedule { ascends: is_over_keys.into(), ..schedule::cut(&own, pass.rows(), 0)? };

        let Window { left, right } = window(problem, is_over_keys);
        let [stationary, streamed, rows] = [own.sizes.seqlen_q, own.sizes.seqlen_k, pass.rows()].map(|n| n as u64);
        let [longest, mean] = split::streamed_rows(stationary, streamed, rows, [left as u64, right as u64]);
        let load = Load {
            tiles: whole.tiles().into(),
            heads: if is_over_keys { (sizes.heads / sizes.kv_heads) as u32 } else { 1 },
            longest,
            mean,
            is_uneven: is_uneven(problem),
            multiprocessors: limits.multiprocessors.into(),
            resident: kernel::resident_ctas(entry, limits).into(),
        };
        let pass = Self {
            kernel,
            parts: WHOLE,
            refines_deltas: false,
            only_refines_extremes: false,
            whole,
            schedule: whole,
            load,
            max_grid: kernel::max_grid(entry, limits),
            columns: [(pass.computes_ds(), sizes.head_dim), (pass.computes_dv(), sizes.value_dim)]
                .map(|(is_computed, dim)| if is_computed { dim as u32 } else { 0 }),
            sharing: Sharing::new(problem, limits),
            lists: None,
        };
        Ok(pass.split(WHOLE))
    }

    /// The same pass with each tile in so many parts.
    pub fn split(self, parts: Parts) -> Self {
        let (whole, count) = (self.whole, parts[0] * parts[1]);
        let schedule = Schedule { group: whole.group * count, pairs: whole.pairs * count, ..whole };
        Self { parts, schedule: self.balanced(schedule), ..self }
    }

    /// The same pass with the lists that its parts need.
    pub fn listed(self, problem: &Problem) -> Result<Self> {
        let (pass, heads) = (&self.kernel.pass, self.load.heads / self.parts[0]);
        let (tokens, is_over_keys) = (Some(self.whole.tile_tokens), pass.is_over_keys());
        let tiling = Tiling { tokens, block: pass.block, heads, is_over_keys, takes: [0, u32::MAX] };
        Ok(Self { lists: Lists::new(problem, pass.masking.is_custom(), tiling)?, ..self })
    }

    /// [`schedule::balanced`], for as many CTAs as this pass runs at once, and in the order that the bias wants.
    pub fn balanced(&self, schedule: Schedule) -> Schedule {
        let at_once = self.load.multiprocessors as u32 * self.kernel.kernel.min_blocks;
        Sharing::arrange(self.sharing, schedule::balanced(schedule, self.load.is_uneven, at_once))
    }

    pub fn grid(&self) -> u32 {
        self.schedule.tiles().min(self.max_grid)
    }

    pub fn time(&self) -> u64 {
        self.load.time(self.parts)
    }

    /// The scores that a multiprocessor works through in a `time`.
    pub fn scores(&self, time: u64) -> u128 {
        u128::from(time) * u128::from(self.kernel.pass.rows() as u64 * self.load.resident)
    }

    /// The room that the partial results take.
    pub fn partial_bytes(&self) -> u64 {
        let (_, split) = self.partials(0);
        split.part_stride * u64::from(split.parts())
    }

    /// Queues the pass. `counter` is the address of a zeroed word for the tile scheduler, or 0.
    pub fn launch(&self, common: &Common, counter: u64, queue: &mut impl Queue) -> Result<()> {
        if self.grid() == 0 {
            return Ok(());
        }
        let params = self.params(common, queue)?;
        self.run(Params { schedule: self.dealt(self.schedule, counter), ..params }, queue)?;
        self.combine(common, &params, queue)
    }

    /// A schedule with the `counter`, if it gains from one.
    pub fn dealt(&self, schedule: Schedule, counter: u64) -> Schedule {
        // A counter serves one launch.
        let gains = self.load.is_uneven && schedule.tiles() > self.max_grid && !self.kernel.pass.is_sliced();
        Schedule { counter: if gains { counter } else { 0 }, ..schedule }
    }

    /// Whether its gradient has more columns than one launch computes.
    pub fn has_second_slice(&self) -> bool {
        self.columns[0].max(self.columns[1]) > backward::Pass::MOST_COLUMNS as u32 && !self.only_refines_extremes
    }

    /// Queues the pass's own kernel, for the first slice of its columns. That has all that the statistics or a panel need.
    pub fn run_first_slice(&self, params: &Params, queue: &mut impl Queue) -> Result<()> {
        queue.launch(&self.kernel.kernel, params.schedule.tiles().min(self.max_grid), params)
    }

    /// Queues the pass's own kernel, for each slice of its columns.
    pub fn run(&self, params: Params, queue: &mut impl Queue) -> Result<()> {
        self.run_first_slice(&params, queue)?;
        if !self.has_second_slice() {
            return Ok(());
        }
        let first_column = backward::Pass::MOST_COLUMNS as u32;
        let skipped = u64::from(first_column * params.split.gradient_bytes());
        let gradients = params.gradients.map(|tensor| Tensor { address: tensor.address + skipped, ..tensor });
        self.run_first_slice(&Params { first_column, gradients, panel: Default::default(), ..params }, queue)
    }

    /// Also queues the kernel that writes the pass's lists.
    pub fn params(&self, common: &Common, queue: &mut impl Queue) -> Result<Params> {
        let Common { problem, gradients, forward, rows, .. } = *common;
        let (sizes, is_over_keys) = (&problem.sizes, self.kernel.pass.is_over_keys());
        let queries = ([forward.q, rows.dout], [sizes.seqlen_q, sizes.heads]);
        let keys = ([forward.k, forward.v], [sizes.seqlen_k, sizes.kv_heads]);
        let (stationary, streamed) = if is_over_keys { (keys, queries) } else { (queries, keys) };
        let gain = if is_over_keys { stats::gain(self.kernel.format) } else { 1.0 };
        let (partials, split) = self.partials(common.partials);
        let mut params = Params {
            maps: Default::default(),
            stationary: stationary.0,
            streamed: streamed.0,
            gradients: if split.is_on() { partials } else { self.results(gradients) },
            split,
            stats: rows.stats,
            is_extreme: rows.is_extreme,
            schedule: self.schedule,
            window: window(problem, is_over_keys),
            score_mod: forward.score_mod,
            dropout: forward.dropout,
            scales: [problem.scale / gain, forward.dropout.keep_scale / gain],
            dims: [forward.head_dim, forward.value_dim],
            heads: if is_over_keys { forward.schedule.group / split.heads } else { 1 },
            has_all_keys: gradients.has_all_keys.into(),
            refines_deltas: self.refines_deltas.into(),
            only_refines_extremes: self.only_refines_extremes.into(),
            waves_per_tile: 0,
            zero: 0,
            panel: Default::default(),
            dq_sums: Default::default(),
            dlse: rows.dlse,
            custom: Lists::launch(&self.lists, forward.custom, common.lists, queue)?,
            bias: forward.bias,
            omits_slope: 0,
            first_column: 0,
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
        Ok(params)
    }

    fn results(&self, gradients: &Gradients) -> [Tensor; 2] {
        let [dq, dk, dv] = gradients.inputs;
        if self.kernel.pass.is_over_keys() { [dk, dv] } else { [dq, Tensor::default()] }
    }

    /// Queues the kernel that adds the parts, if tiles are split.
    pub fn combine(&self, common: &Common, pass: &Params, queue: &mut impl Queue) -> Result<()> {
        if self.parts == WHOLE {
            return Ok(());
        }
        let is_over_keys = self.kernel.pass.is_over_keys();
        let steps = self.columns.map(|columns| columns.div_ceil(combine::COLUMNS));
        let params = combine::Params {
            pass: Params { schedule: self.whole, dims: self.columns, ..*pass },
            gradients: self.results(common.gradients),
            block: self.kernel.pass.block as u32,
            is_over_keys: is_over_keys.into(),
            slices: self.whole.tile_tokens.div_ceil(combine::CTA_ROWS),
            column_groups: if is_over_keys { steps[0] + steps[1] } else { 1 },
        };
        let grid = self.whole.tiles() * params.slices * params.column_groups;
        queue.launch(&combine::KERNELS[usize::from(common.problem.sizes.dtype == DType::Bf16)], grid, &params)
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
    if is_over_keys { launch::window(problem).transposed() } else { launch::window(problem) }
}
