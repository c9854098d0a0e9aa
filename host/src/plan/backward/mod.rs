//! The launches of a backward pass: the preprocess kernel, the pass over queries, those over keys, and the sinks.

mod pass;
mod split;

use super::{kernel, launch, schedule};
use crate::problem::{Gradients, Limits, Problem};
use crate::queue::Queue;
use crate::{Arch, DType, Error, Result};
use ferroflash_kernels::backward::{preprocess, stats};
use ferroflash_kernels::params::Tensor;
use ferroflash_kernels::variants::{BACKWARD_KERNELS, BackwardKernel, Family, Purpose};
use pass::{Common, Pass};

/// The workspace starts with the flag for extreme LSEs, and a counter of tiles for each pass.
const HEADER_WORDS: usize = 1 + MOST_PASSES;
const HEADER_BYTES: u64 = 4 * HEADER_WORDS as u64;
const MOST_PASSES: usize = 3;
/// The partial gradients follow the row statistics, and start on a line of the cache.
const PARTIALS_ALIGNMENT: u64 = 128;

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

impl BackwardPlan {
    pub(crate) fn new(problem: &Problem, limits: &Limits) -> Result<Self> {
        let Problem { sizes, options, .. } = problem;
        let family = kernel::family(problem, limits)?;
        let rows = [if problem.offsets.is_some() { 1 } else { sizes.batch }, sizes.seqlen_q, sizes.heads];
        let count: u128 = rows.iter().map(|&extent| extent as u128).product();
        if count >= 1 << 31 {
            return Err(Error::unsupported("a backward pass of batch * queries * heads", count, "under 2^31"));
        }
        let able = BACKWARD_KERNELS.iter().filter(|BackwardKernel { kernel, format, pass }| {
            (kernel.family, *format) == (family, kernel::format(sizes.dtype))
                && pass.dim >= sizes.head_dim
                && pass.value_dim >= sizes.value_dim
        });
        let dims = |backward: &BackwardKernel| (backward.pass.dim, backward.pass.value_dim);
        let narrowest = able.clone().map(dims).min();
        let suited = able.filter(|backward| Some(dims(backward)) == narrowest);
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

    /// The device memory that the call needs beyond its tensors: 16 bytes for each query of each head, 16 more, and
    /// room for partial gradients if the call has too few tiles to fill the GPU. Without that room it runs more slowly.
    pub fn workspace_bytes(&self) -> usize {
        let partials = self.passes.iter().flatten().map(Pass::partial_bytes).max().unwrap_or(0);
        (self.stats_end() + if partials == 0 { 0 } else { PARTIALS_ALIGNMENT + partials }) as usize
    }

    /// The name, the CTAs and the parts of each tile, for each pass. Not a stable interface.
    #[doc(hidden)]
    pub fn launches(&self) -> impl Iterator<Item = (&'static str, u32, [u32; 2])> + use<> {
        self.passes.into_iter().flatten().map(|pass| (pass.kernel.kernel.name, pass.grid, pass.parts))
    }

    fn stats_end(&self) -> u64 {
        HEADER_BYTES + stats::BYTES * u64::from(self.count_rows())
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

        let partials = (workspace + self.stats_end()).next_multiple_of(PARTIALS_ALIGNMENT);
        let common = &Common { problem, gradients, forward: &forward, rows: &of_rows, partials };

        queue.zero(workspace, HEADER_WORDS)?;
        let write_stats = &preprocess::KERNELS[usize::from(problem.sizes.dtype == DType::Bf16)];
        queue.launch(write_stats, self.count_rows().div_ceil(preprocess::CTA_ROWS), &of_rows)?;
        let has_few_rows = self.count_rows() <= FEW_ROWS && gradients.has_all_keys && !problem.options.batch_invariant;
        if has_few_rows && let Some(dq) = self.passes[0] {
            Pass { refines_deltas: true, ..dq }.launch(common, 0, queue)?;
        }
        for (index, pass) in (1..).zip(self.passes.iter().flatten()) {
            pass.launch(common, workspace + 4 * index, queue)?;
        }
        queue.launch(&preprocess::KERNELS[2], if gradients.dsinks == 0 { 0 } else { heads }, &of_rows)
    }
}
