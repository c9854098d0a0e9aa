//! The launches of a backward pass: the preprocess kernel, the pass over queries, those over keys, and the sinks.

use super::launch;
use super::schedule::{self, is_uneven};
use super::{kernel, maps, tiles};
use crate::problem::{Gradients, Limits, Problem};
use crate::queue::Queue;
use crate::{Arch, DType, Error, Result};
use ferroflash_kernels::backward::{Params, preprocess, stats};
use ferroflash_kernels::params::{Forward, Schedule, Tensor, Window};
use ferroflash_kernels::variants::{BACKWARD_KERNELS, BackwardKernel, Family, Purpose};

/// The workspace starts with the flag for extreme LSEs, and a counter of tiles for each pass.
const HEADER_WORDS: usize = 1 + MOST_PASSES;
const HEADER_BYTES: u64 = 4 * HEADER_WORDS as u64;
const MOST_PASSES: usize = 3;

/// Up to so many rows, the pass over queries runs twice, so that dQ too gets the refined deltas. The stored output's
/// rounding can be most of one row's gradient, and in so few rows the accuracy rule does not allow for that.
const FEW_ROWS: u32 = 64;

/// How a backward pass will run.
#[derive(Clone, Copy, Debug)]
pub struct BackwardPlan {
    family: Family,
    passes: [Option<Pass>; MOST_PASSES],
    /// Batch, tokens and heads. A packed batch counts as one sequence.
    rows: [u32; 3],
}

#[derive(Clone, Copy, Debug)]
struct Pass {
    kernel: &'static BackwardKernel,
    schedule: Schedule,
    grid: u32,
    is_dynamic: bool,
    refines_deltas: bool,
}

impl BackwardPlan {
    pub(crate) fn new(problem: &Problem, limits: &Limits) -> Result<Self> {
        let Problem { sizes, options, .. } = problem;
        let family = kernel::family(problem, limits)?;
        let rows = [if problem.offsets.is_some() { 1 } else { sizes.batch }, sizes.seqlen_q, sizes.heads];
        let count: u128 = rows.iter().map(|&extent| extent as u128).product();
        if count >= 1 << 31 {
            return Err(Error::unsupported("a backward pass of batch * queries * heads", count, "under 2^31"));
        }
        let dim = sizes.head_dim.max(sizes.value_dim).next_power_of_two().max(64);
        let suited = BACKWARD_KERNELS.iter().filter(|backward| {
            (backward.kernel.family, backward.format, backward.pass.dim) == (family, kernel::format(sizes.dtype), dim)
        });
        let mut passes = [None; MOST_PASSES];
        for (pass, shipped) in
            passes.iter_mut().zip(suited.clone().filter(|backward| backward.kernel.purpose == Purpose::Product))
        {
            let is_chosen = |other: &&BackwardKernel| {
                other.pass.outputs == shipped.pass.outputs && Some(other.kernel.name) == options.overrides.kernel
            };
            *pass = Some(Pass::new(suited.clone().find(is_chosen).unwrap_or(shipped), problem, limits)?);
        }
        Ok(Self { family, passes, rows: rows.map(|extent| extent as u32) })
    }

    /// The names of the passes' kernels, as a profiler shows them. Names may change between releases.
    pub fn kernels(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.passes.into_iter().flatten().map(|pass| pass.kernel.kernel.name)
    }

    /// The kernels' family; never `Auto`.
    pub fn arch(&self) -> Arch {
        Arch::of(self.family)
    }

    /// The device memory that the call needs beyond its tensors: 16 bytes for each query of each head, and 16 more.
    pub fn workspace_bytes(&self) -> usize {
        (HEADER_BYTES + stats::BYTES * u64::from(self.count_rows())) as usize
    }

    fn count_rows(&self) -> u32 {
        if self.rows.contains(&0) { 0 } else { self.rows.iter().product() }
    }

    pub(crate) fn launch(
        &self,
        problem: &Problem,
        gradients: &Gradients,
        workspace: u64,
        queue: &mut impl Queue,
    ) -> Result<()> {
        let [batch, tokens, heads] = self.rows;
        let forward = launch::params(problem, schedule::cut(problem, 1 << 16, 0)?);
        // The row statistics are laid out as the LSE.
        let wider = |stride: u64| stride * (stats::BYTES / 4);
        let Tensor { batch_stride, row_stride, head_stride, .. } = forward.lse;
        let (batch_stride, row_stride, head_stride) = (wider(batch_stride), wider(row_stride), wider(head_stride));
        let stats = Tensor { address: workspace + HEADER_BYTES, batch_stride, row_stride, head_stride };
        let of_rows = preprocess::Params {
            out: forward.out,
            dout: gradients.dout,
            lse: forward.lse,
            dlse: Tensor { address: gradients.dlse, ..forward.lse },
            stats,
            is_extreme: workspace,
            dsinks: gradients.dsinks,
            score_mod: forward.score_mod,
            batch,
            tokens,
            heads,
            value_dim: forward.value_dim,
            has_all_keys: gradients.has_all_keys.into(),
        };

        queue.zero(workspace, HEADER_WORDS)?;
        let write_stats = &preprocess::KERNELS[usize::from(problem.sizes.dtype == DType::Bf16)];
        queue.launch(write_stats, self.count_rows().div_ceil(preprocess::CTA_ROWS), &of_rows)?;
        let has_few_rows = self.count_rows() <= FEW_ROWS && gradients.has_all_keys && !problem.options.batch_invariant;
        if has_few_rows && let Some(dq) = self.passes[0] {
            let extra_dq_pass = Pass { is_dynamic: false, refines_deltas: true, ..dq };
            extra_dq_pass.launch(problem, gradients, (&forward, &of_rows), 0, queue)?;
        }
        for (index, pass) in (1..).zip(self.passes.iter().flatten()) {
            pass.launch(problem, gradients, (&forward, &of_rows), workspace + 4 * index, queue)?;
        }
        queue.launch(&preprocess::KERNELS[2], if gradients.dsinks == 0 { 0 } else { heads }, &of_rows)
    }
}

impl Pass {
    fn new(kernel: &'static BackwardKernel, problem: &Problem, limits: &Limits) -> Result<Self> {
        if kernel.kernel.shared_bytes > limits.shared_bytes_per_block {
            return Err(kernel::too_little_shared_memory(limits));
        }
        let is_over_keys = kernel.pass.is_over_keys();
        let problem = &if is_over_keys { schedule::transposed(problem) } else { *problem };
        let schedule = schedule::cut(problem, kernel.pass.rows(), 0)?;
        let last_group_pairs =
            tiles::last_group_pairs(problem, &schedule, limits.multiprocessors * kernel.kernel.min_blocks);
        let max_grid = kernel::max_grid(&kernel.kernel, limits);
        Ok(Self {
            kernel,
            // Under a causal mask, it is the first keys that the most queries see.
            schedule: Schedule { last_group_pairs, ascends: is_over_keys.into(), ..schedule },
            grid: schedule.tiles().min(max_grid),
            is_dynamic: is_uneven(problem) && schedule.tiles() > max_grid,
            // Under dropout the output's rounding can be all there is to a dominant key's dK, and a sink's gradient is
            // one sum of deltas. Other calls are spared the time.
            refines_deltas: problem.dropout.is_some() || problem.sinks != 0,
        })
    }

    fn launch(
        &self,
        problem: &Problem,
        gradients: &Gradients,
        (forward, rows): (&Forward, &preprocess::Params),
        counter: u64,
        queue: &mut impl Queue,
    ) -> Result<()> {
        let sizes = &problem.sizes;
        if self.grid == 0 {
            return Ok(());
        }
        let (is_over_keys, [dq, dk, dv]) = (self.kernel.pass.is_over_keys(), gradients.inputs);
        let queries = ([forward.q, rows.dout], [sizes.seqlen_q, sizes.heads]);
        let keys = ([forward.k, forward.v], [sizes.seqlen_k, sizes.kv_heads]);
        let (stationary, streamed) = if is_over_keys { (keys, queries) } else { (queries, keys) };
        let mut params = Params {
            maps: Default::default(),
            stationary: stationary.0,
            streamed: streamed.0,
            gradients: if is_over_keys { [dk, dv] } else { [dq, Tensor::default()] },
            stats: rows.stats,
            is_extreme: rows.is_extreme,
            schedule: Schedule { counter: if self.is_dynamic { counter } else { 0 }, ..self.schedule },
            window: if is_over_keys {
                Window { left: forward.window.right, right: forward.window.left }
            } else {
                forward.window
            },
            score_mod: forward.score_mod,
            dropout: forward.dropout,
            scale: problem.scale,
            dims: [forward.head_dim, forward.value_dim],
            heads: if is_over_keys { forward.schedule.group } else { 1 },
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
        queue.launch(&self.kernel.kernel, self.grid, &params)
    }
}
