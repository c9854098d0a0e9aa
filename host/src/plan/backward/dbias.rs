//! The launches that turn panels of dS into the gradient of the bias.

use super::panels::Panels;
use super::pass::Pass;
use crate::plan::{kernel, map};
use crate::problem::{Limits, Problem};
use crate::queue::Queue;
use crate::{DType, Error, Result};
use ferroflash_kernels::backward::dbias::{FoldParams, KERNELS, STRIP_KEYS, SumParams, THREADS, Target, WARPS};
use ferroflash_kernels::backward::{Panel, stats};
use ferroflash_kernels::params::Tensor;

/// So many warps on each multiprocessor keep the memory busy.
const BUSY_WARPS: u64 = 32;
/// Up to so many heads are added by one warp, however idle that leaves the GPU.
const FEW_HEADS: u64 = 8;
/// A CTA folds each number of the gradient if they are fewer than this.
const FEW_NUMBERS: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub(super) struct DBias {
    gradient: Target,
    /// Their extents, unless the panels are added straight into the gradient.
    sums: Option<[u32; 4]>,
    is_relative: bool,
    key_groups: u32,
}

impl DBias {
    /// Without panels the gradient is 0.
    pub fn new(problem: &Problem, limits: &Limits, gradient: Target, panels: Option<(&Panels, &Pass)>) -> Result<Self> {
        let Some((panels, pass)) = panels else {
            return Ok(Self { gradient, sums: Some([0; 4]), is_relative: false, key_groups: 1 });
        };
        let (scores @ [batch, heads, queries, keys], own) = (scores(problem), gradient.extents);
        let is_relative = problem.masks.bias.is_some_and(|bias| bias.is_relative);
        let folded =
            |axis: usize, least: u32| if own[axis] == scores[axis] { own[axis] } else { least.min(scores[axis]) };
        let [rows, columns] = match is_relative {
            true => [queries.min(16), 16 * (queries.div_ceil(16) + keys.div_ceil(16) - 1)],
            false => [folded(2, 16), folded(3, STRIP_KEYS)],
        };
        let (runs, strips) = (u64::from(rows.div_ceil(16)), u64::from(columns.div_ceil(STRIP_KEYS)));
        let busy = BUSY_WARPS * u64::from(limits.multiprocessors);

        // The sums keep as many sequences and heads apart as it takes to keep the GPU busy.
        let slices = busy.div_ceil(runs * strips);
        let sharers = u64::from(batch / own[0]) * u64::from(heads / own[1]);
        let is_dense = !is_relative && [rows, columns] == [own[2], own[3]];
        let [sum_batch, sum_heads] = if is_dense && sharers <= FEW_HEADS {
            [own[0], own[1]]
        } else {
            let sum_heads = if slices <= batch.into() { own[1] } else { heads };
            [slices.div_ceil(sum_heads.into()).clamp(own[0].into(), batch.into()) as u32, sum_heads]
        };
        // The heads from the first that shares a number of the bias to the last, in the order of the panels.
        let span = match (own[0] < batch, own[1] < heads, pass.schedule.run_pairs != 0) {
            (false, false, _) => 1,
            (true, false, true) => u64::from(batch * panels.pair_heads()),
            (false, true, false) => heads.into(),
            _ => u64::from(batch) * u64::from(heads),
        };
        let extents = [sum_batch, sum_heads, rows, columns];
        let is_direct = is_dense && extents == own && panels.holds_whole(span);

        let ctas = u64::from(sum_batch) * u64::from(sum_heads) * runs;
        let key_groups = (4 * busy / u64::from(WARPS)).div_ceil(ctas).min(strips.div_ceil(WARPS.into())) as u32;
        let plan = Self { gradient, sums: (!is_direct).then_some(extents), is_relative, key_groups };
        if !is_direct && plan.count() >= u64::from(THREADS) << 31 {
            return Err(Error::unsupported("the gradient of a bias whose elements number", plan.count(), "under 2^38"));
        }
        Ok(plan)
    }

    pub fn takes_panels(&self) -> bool {
        self.sums != Some([0; 4])
    }

    /// The room for the sums.
    pub fn bytes(&self) -> u64 {
        self.sums.map_or(0, |extents| extents.iter().fold(4u64, |bytes, &extent| bytes.saturating_mul(extent.into())))
    }

    fn count(&self) -> u64 {
        self.gradient.extents.iter().fold(1u64, |count, &extent| count.saturating_mul(extent.into()))
    }

    fn sums_at(&self, address: u64) -> Option<Target> {
        let extents @ [batch, heads, rows, columns] = self.sums?;
        let strides = map::compact([batch, heads, rows].map(|extent| extent as usize), 4 * u64::from(columns));
        Some(Target { rows: Tensor { address, ..strides }, extents, is_f32: 1 })
    }

    /// Comes before the first panel. `address` is that of the sums, here and below.
    pub fn start(&self, address: u64, queue: &mut impl Queue) -> Result<()> {
        queue.zero(address, (self.bytes() / 4) as usize)
    }

    /// Adds a panel that holds some rows of so many heads.
    pub fn add(
        &self,
        problem: &Problem,
        address: u64,
        (panel, heads, rows): (Panel, u32, [u32; 2]),
        queue: &mut impl Queue,
    ) -> Result<()> {
        let target = self.sums_at(address).unwrap_or(self.gradient);
        let params = SumParams {
            panel,
            heads,
            rows,
            extents: scores(problem),
            target,
            accumulates: self.sums.is_some().into(),
            skew: self.is_relative.into(),
            factor: stats::gain(kernel::format(problem.sizes.dtype)).recip(),
            key_groups: self.key_groups,
        };
        let [batch, heads, queries, _] = target.extents;
        let grid = batch * heads * queries.div_ceil(16) * self.key_groups;
        queue.launch(&KERNELS[usize::from(problem.sizes.dtype == DType::Bf16)], grid, &params)
    }

    /// Comes after the last panel.
    pub fn finish(&self, problem: &Problem, address: u64, queue: &mut impl Queue) -> Result<()> {
        let Some(sums) = self.sums_at(address) else { return Ok(()) };
        let ([.., queries, keys], count) = (scores(problem).map(i64::from), self.count());
        let origin = i64::from(self.gradient.extents[3] / 2) - (queries - 1) / 16 * 16 - (keys - queries);
        let is_cooperative = self.is_relative || count < FEW_NUMBERS && self.bytes() / 4 >= count * u64::from(THREADS);
        let params = FoldParams {
            sums,
            gradient: self.gradient,
            count,
            is_cooperative: is_cooperative.into(),
            skew: self.is_relative.into(),
            origin: if self.is_relative { origin as i32 } else { 0 },
        };
        let grid = if is_cooperative { count } else { count.div_ceil(THREADS.into()) };
        queue.launch(&KERNELS[2 + usize::from(problem.sizes.dtype == DType::Bf16)], grid as u32, &params)
    }
}

/// The batch, heads, queries and keys.
fn scores(Problem { sizes, .. }: &Problem) -> [u32; 4] {
    [sizes.batch, sizes.heads, sizes.seqlen_q, sizes.seqlen_k].map(|extent| extent as u32)
}
