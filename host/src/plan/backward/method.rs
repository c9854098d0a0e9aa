//! Which kernels compute the gradients of a call.

use super::panels::Panels;
use super::pass::Pass;
use super::split::{self, WHOLE};
use super::sums::Sums;
use crate::plan::lists::Lists;
use crate::plan::{kernel, launch};
use crate::problem::{Limits, Problem};
use crate::{DqMethod, Result};
use ferroflash_kernels::backward::{Outputs, Split};
use ferroflash_kernels::variants::{BACKWARD_KERNELS, BackwardKernel, Family, Purpose};

#[derive(Clone, Copy, Debug)]
pub(super) struct Method {
    pub over_queries: Pass,
    pub over_keys: [Option<Pass>; 2],
    pub dq: Dq,
    /// Where dS is stored only for the gradient of the bias.
    pub for_bias: Option<Panels>,
    /// Where the pass for dV stores P, in the room that dS had.
    pub for_dv: Option<Panels>,
}

/// A [`DqMethod`] with its plan.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "planning must not allocate")]
pub(super) enum Dq {
    OwnPass,
    Sums(Sums),
    Panels(Panels),
}

impl Method {
    /// Where it stores dS, if it does.
    pub fn panels(&self) -> Option<&Panels> {
        if let Dq::Panels(panels) = &self.dq { Some(panels) } else { self.for_bias.as_ref() }
    }

    /// The words that it needs zeroed.
    pub fn counters(&self) -> u64 {
        if let Dq::Sums(sums) = &self.dq { sums.counters() } else { self.panels().map_or(0, Panels::counters) }
    }

    /// The room for the sums of dQ, or for a panel.
    pub fn bytes(&self) -> u64 {
        let panels = self.panels().into_iter().chain(&self.for_dv);
        if let Dq::Sums(sums) = &self.dq { sums.bytes() } else { panels.map(Panels::bytes).max().unwrap_or(0) }
    }

    /// The room for lists, which the passes use one after another.
    pub fn list_bytes(&self) -> u64 {
        self.over_keys
            .iter()
            .flatten()
            .chain([&self.over_queries])
            .map(|pass| Lists::bytes(&pass.lists))
            .max()
            .unwrap_or(0)
    }

    pub fn listed(self, problem: &Problem) -> Result<Self> {
        let [first, second] = self.over_keys.map(|pass| pass.map(|pass| pass.listed(problem)).transpose());
        Ok(Self { over_queries: self.over_queries.listed(problem)?, over_keys: [first?, second?], ..self })
    }

    /// The room for partial gradients, which the passes use one after another.
    pub fn partial_bytes(&self) -> u64 {
        self.over_keys.iter().flatten().chain([&self.over_queries]).map(Pass::partial_bytes).max().unwrap_or(0)
    }

    /// The time that it takes, but for a pass that computes only dV. Each weight is what a kernel takes for a score, as
    /// measured on an H100, in tenths of a product of the pass over queries.
    fn cost(&self, has_score_mod: bool) -> u128 {
        let Some(over_keys) = &self.over_keys[0] else { return 0 };
        let softmax = if has_score_mod { 25 } else { 0 };
        let weight = softmax + if over_keys.kernel.pass.computes_dv() { 45 } else { 32 };
        match &self.dq {
            Dq::OwnPass => {
                self.over_queries.scores(self.over_queries.time()) * (30 + softmax)
                    + over_keys.scores(over_keys.time()) * weight
            }
            Dq::Sums(sums) => over_keys.scores(sums.time) * if over_keys.kernel.pass.dim <= 96 { 57 } else { 64 },
            Dq::Panels(panels) => over_keys.scores(panels.time) * (weight + 4) + panels.product_scores * 16,
        }
    }
}

/// The fastest method that the call allows, or the one that it names.
pub(super) fn choose(
    problem: &Problem,
    limits: &Limits,
    family: Family,
    has_few_rows: bool,
    wants_dbias: bool,
) -> Result<Method> {
    let pass =
        |outputs, options| find(problem, family, outputs, options).map(|kernel| Pass::new(kernel, problem, limits));
    let split = |pass: Pass| pass.split(split::choose(problem, &pass.load, Split::MOST_LENGTHS));
    let missing = || Err(kernel::too_little_shared_memory(limits));
    let with_ds =
        |options| pass(Outputs::DkAndDv, options).or_else(|| pass(Outputs::Dk, options)).unwrap_or_else(missing);

    let has_score_mod = launch::score_mod(problem).is_active() || problem.masks.bias.is_some();
    let has_options = has_score_mod || problem.dropout.is_some();
    // Under dropout the output's rounding can be all there is to a dominant key's dK, and a sink's gradient is one sum
    // of deltas. Other calls are spared the time.
    let refines_deltas = problem.dropout.is_some() || problem.sinks != 0;
    let over_queries = pass(Outputs::Dq, has_options || refines_deltas || has_few_rows).unwrap_or_else(missing)?;
    let (over_keys, dv) = (split(with_ds(has_options)?), pass(Outputs::Dv, has_options).transpose()?.map(split));
    let (for_bias, over_keys) = match wants_dbias {
        true => Panels::for_bias(problem, limits, over_keys).map(|(panels, pass)| (Some(panels), pass))?,
        false => (None, over_keys),
    };
    let own_pass = Method {
        over_queries: split(Pass { refines_deltas, ..over_queries }),
        over_keys: [Some(over_keys), dv],
        dq: Dq::OwnPass,
        for_bias,
        for_dv: None,
    };

    // The other methods refine no deltas. And the choice among them depends on the whole batch.
    let is_empty = over_queries.load.tiles == 0 || over_keys.load.tiles == 0;
    let is_invariant = problem.offsets.is_some() || problem.options.batch_invariant;
    let is_named = |pass: &Pass| Some(pass.kernel.kernel.name) == problem.options.overrides.kernel;
    // They also take every block of the window. And under a softcap, the bias needs another dS than dQ does.
    let is_unfit = problem.has_custom_mask() || wants_dbias && problem.softcap > 0.0;
    if refines_deltas || has_few_rows || is_unfit || is_invariant || is_empty || is_named(&over_keys) && dv.is_none() {
        return Ok(own_pass);
    }
    let instead = |pass, dq| Method {
        over_queries: Pass { only_refines_extremes: true, ..over_queries },
        over_keys: [Some(pass), dv],
        dq,
        for_bias: None,
        for_dv: None,
    };
    let ordered_adds = || {
        let (sums, pass) = Sums::new(problem, pass(Outputs::All, has_options)?.ok()?, &over_queries.load)?;
        Some(instead(pass, Dq::Sums(sums)))
    };
    let stored_ds = || {
        let in_panels = |pass: Pass| Panels::new(problem, limits, pass.split(WHOLE), &over_queries.load);
        let (panels, pass) = in_panels(with_ds(true).ok()?)?;
        let (for_dv, storing_p) = dv.and_then(in_panels).unzip();
        Some(Method { over_keys: [Some(pass), storing_p.or(dv)], for_dv, ..instead(pass, Dq::Panels(panels)) })
    };
    let other = match problem.options.overrides.dq {
        Some(DqMethod::OwnPass) => None,
        Some(DqMethod::OrderedAdds) => ordered_adds(),
        Some(DqMethod::StoredDs) => stored_ds(),
        None => ordered_adds().or_else(|| (has_score_mod || memory_keeps_up(problem, limits)).then(stored_ds)?).filter(
            |other| wants_dbias || problem.is_wide() || other.cost(has_score_mod) < own_pass.cost(has_score_mod),
        ),
    };
    Ok(other.unwrap_or(own_pass))
}

/// Whether writing and reading dS is faster than two products. At narrow heads that takes HBM, which the GPUs with a
/// minor compute capability of 0 have up to Blackwell's first.
fn memory_keeps_up(problem: &Problem, limits: &Limits) -> bool {
    problem.sizes.head_dim > 64 || matches!(limits.compute_capability, (8..=10, 0))
}

/// The first pass with these outputs, and with `options` if those are needed, among the narrowest that fit. An
/// experiment that the call names takes its place.
fn find(problem: &Problem, family: Family, outputs: Outputs, options: bool) -> Option<&'static BackwardKernel> {
    let sizes = &problem.sizes;
    let able = BACKWARD_KERNELS.iter().filter(|BackwardKernel { kernel, format, pass }| {
        (kernel.family, *format) == (family, kernel::format(sizes.dtype))
            && (kernel::suits(pass.masking, problem) || pass.is_sliced() && problem.is_wide())
            && pass.dim >= sizes.head_dim
            && pass.value_dim >= sizes.value_dim
    });
    let dims = |backward: &BackwardKernel| (backward.pass.dim, backward.pass.value_dim);
    let narrowest = able.clone().map(dims).min();
    let mut suited = able.filter(|backward| {
        Some(dims(backward)) == narrowest && backward.pass.outputs == outputs && backward.pass.has_options >= options
    });
    let named = suited.clone().find(|backward| Some(backward.kernel.name) == problem.options.overrides.kernel);
    named.or_else(|| suited.find(|backward| backward.kernel.purpose == Purpose::Product))
}
