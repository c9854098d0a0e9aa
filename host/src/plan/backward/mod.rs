//! The launches of a backward pass: the preprocess kernel, the passes, what finishes dQ, the bias and the sinks.

mod dbias;
mod method;
mod panels;
mod pass;
mod product;
mod split;
mod sums;

use super::masks::Masks;
use super::{kernel, launch, schedule};
use crate::problem::{Gradients, Limits, Problem};
use crate::queue::Queue;
use crate::{Arch, DType, Error, Result};
use dbias::DBias;
use ferroflash_kernels::backward::{dbias::Target, preprocess, stats};
use ferroflash_kernels::params::{Forward, Tensor};
use ferroflash_kernels::variants::Family;
use method::{Dq, Method};
use panels::Panels;
use pass::{Common, Pass};

/// The workspace starts with the flag for extreme LSEs, and a counter of tiles for each pass.
const HEADER_WORDS: u64 = 4;
/// The partial gradients, and what dQ needs after those, start on a line of the cache.
const ALIGNMENT: u64 = 128;

/// Up to so many rows, the pass over queries runs twice, so that dQ too gets the refined deltas. The stored output's
/// rounding can be most of one row's gradient, and in so few rows the accuracy rule does not allow for that.
const FEW_ROWS: u32 = 64;

/// How a backward pass will run.
#[derive(Clone, Copy, Debug)]
pub struct BackwardPlan {
    family: Family,
    method: Method,
    masks: Masks,
    dbias: Option<DBias>,
    /// Batch, tokens and heads. A packed batch counts as one sequence.
    rows: [u32; 3],
}

impl BackwardPlan {
    pub(crate) fn new(problem: &Problem, gradients: &Gradients, limits: &Limits) -> Result<Self> {
        let (sizes, limits) = (&problem.sizes, &limits.left_to(&problem.options)?);
        let family = kernel::family(problem, limits)?;
        let rows = [if problem.offsets.is_some() { 1 } else { sizes.batch }, sizes.seqlen_q, sizes.heads];
        let count: u128 = rows.iter().map(|&extent| extent as u128).product();
        if count >= 1 << 31 {
            return Err(Error::unsupported("a backward pass of batch * queries * heads", count, "under 2^31"));
        }
        // A number that is added to all of a row's scores changes only the LSE, and the share of a sink.
        let is_shift_seen = gradients.dlse != 0 || problem.sinks != 0 || !gradients.has_all_keys;
        let matters = |target: Target| target.extents[3] > 1 || is_shift_seen;
        let wants_dbias = gradients.dbias.is_some_and(matters) && problem.masks.bias.is_some();
        let method = method::choose(problem, limits, family, count <= FEW_ROWS.into(), wants_dbias)?.listed(problem)?;
        let panels = method.panels().zip(method.over_keys[0].as_ref()).filter(|_| wants_dbias);
        let dbias = gradients.dbias.map(|gradient| DBias::new(problem, limits, gradient, panels)).transpose()?;
        let plan = Self { family, method, masks: Masks::new(problem)?, dbias, rows: rows.map(|extent| extent as u32) };
        match plan.rooms().iter().try_fold(plan.stats_end() + ALIGNMENT, |sum, &bytes| sum.checked_add(bytes)) {
            Some(bytes) if bytes <= isize::MAX as u64 => Ok(plan),
            _ => Err(Error::unsupported("a workspace of", "2^63 bytes or more", "smaller problems")),
        }
    }

    /// The names of the kernels that compute the gradients, as a profiler shows them. Names may change between releases.
    pub fn kernels(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.launches().map(|(name, ..)| name)
    }

    /// The kernels' family; never `Auto`.
    pub fn arch(&self) -> Arch {
        Arch::of(self.family)
    }

    /// The device memory that the call asks for beyond its tensors. Without masks and bias it can do with 16 bytes for
    /// each query of each head, and 16 more, but then it runs more slowly and rounds differently.
    pub fn workspace_bytes(&self) -> usize {
        let rest: u64 = self.rooms().iter().sum();
        (self.stats_end() + if rest == 0 { 0 } else { ALIGNMENT + rest }) as usize
    }

    /// The name, the CTAs and the parts of each tile, for each of [`Self::kernels`]. Not a stable interface.
    #[doc(hidden)]
    pub fn launches(&self) -> impl Iterator<Item = (&'static str, u32, [u32; 2])> + use<> {
        let Method { over_queries, over_keys, dq, .. } = self.method;
        let passes = [matches!(dq, Dq::OwnPass).then_some(over_queries)].into_iter().chain(over_keys).flatten();
        let panels = [self.method.panels().copied(), self.method.for_dv].into_iter().flatten();
        passes
            .map(|pass| (pass.kernel.kernel.name, pass.grid(), pass.parts))
            .chain(panels.flat_map(Panels::product_launches))
    }

    /// The bytes of what follows the row statistics: the partial gradients, the sums of dQ or a panel, the masks, the
    /// lists, and the sums of the bias's gradient.
    fn rooms(&self) -> [u64; 5] {
        let (method, dbias) = (&self.method, self.dbias.map_or(0, |dbias| dbias.bytes()));
        [method.partial_bytes(), method.bytes(), self.masks.bytes(), method.list_bytes(), dbias]
    }

    /// The words at the workspace's start that must be zero.
    fn zeroed_words(&self) -> u64 {
        HEADER_WORDS + self.method.counters().next_multiple_of(4)
    }

    fn stats_end(&self) -> u64 {
        4 * self.zeroed_words() + stats::BYTES * u64::from(self.count_rows())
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
        let ([batch, tokens, heads], Method { over_queries, over_keys, dq, .. }) = (self.rows, &self.method);
        let mut end = (workspace + self.stats_end()).next_multiple_of(ALIGNMENT);
        let [partials, room, of_masks, lists, of_dbias] = self.rooms().map(|bytes| {
            end += bytes;
            end - bytes
        });
        let (custom, bias) = self.masks.launch(problem, of_masks, queue)?;
        let forward = Forward { custom, bias, ..launch::params(problem, schedule::cut(problem, 1 << 16, 0)?) };
        // The row statistics are laid out as the LSE.
        let wider = |stride: u64| stride * (stats::BYTES / 4);
        let Tensor { batch_stride, row_stride, head_stride, .. } = forward.lse;
        let (batch_stride, row_stride, head_stride) = (wider(batch_stride), wider(row_stride), wider(head_stride));
        let stats = Tensor { address: workspace + 4 * self.zeroed_words(), batch_stride, row_stride, head_stride };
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
            extreme_lse: stats::extreme_lse(kernel::format(problem.sizes.dtype), matches!(dq, Dq::OwnPass)),
        };

        let common = &Common { problem, gradients, forward: &forward, rows: &of_rows, partials, lists };
        let counters = workspace + 4 * HEADER_WORDS;

        queue.zero(workspace, self.zeroed_words() as usize)?;
        let write_stats = &preprocess::KERNELS[usize::from(problem.sizes.dtype == DType::Bf16)];
        queue.launch(write_stats, self.count_rows().div_ceil(preprocess::CTA_ROWS), &of_rows)?;
        if self.count_rows() <= FEW_ROWS && gradients.has_all_keys && !problem.options.batch_invariant {
            Pass { refines_deltas: true, ..*over_queries }.launch(common, 0, queue)?;
        }
        if gradients.has_all_keys || !over_queries.only_refines_extremes {
            over_queries.launch(common, workspace + 4, queue)?;
        }
        self.dbias.iter().try_for_each(|dbias| dbias.start(of_dbias, queue))?;
        for (index, pass) in (2..).zip(over_keys.iter().flatten()) {
            let counter = workspace + 4 * index;
            match (dq, self.method.panels()) {
                (Dq::Sums(sums), _) => sums.launch(pass, common, [counter, counters, room], queue)?,
                (_, Some(panels)) if pass.kernel.pass.can_store_ds() => {
                    let dbias = self.dbias.filter(DBias::takes_panels);
                    // The bias is added after a softcap, so its gradient takes a pass whose dK is of no use.
                    let omits_slope = dbias.is_some() && problem.softcap > 0.0;
                    let add = |panel, heads, rows, queue: &mut _| {
                        dbias.map_or(Ok(()), |dbias| dbias.add(problem, of_dbias, (panel, heads, rows), queue))
                    };
                    panels.launch((pass, omits_slope), common, [counters, room], queue, add)?;
                    if omits_slope {
                        pass.launch(common, counter, queue)?;
                    }
                }
                _ if let Some(panels) = &self.method.for_dv => {
                    panels.launch((pass, false), common, [0, room], queue, |_, _, _, _| Ok(()))?;
                }
                _ => pass.launch(common, counter, queue)?,
            }
        }
        self.dbias.iter().try_for_each(|dbias| dbias.finish(problem, of_dbias, queue))?;
        queue.launch(&preprocess::KERNELS[2], if gradients.dsinks == 0 { 0 } else { heads }, &of_rows)
    }
}
