//! A pass over keys that stores dS, one panel at a time, and the product that turns each panel into dQ.

use super::pass::{Common, Pass};
use super::split::{self, LAUNCH_ROWS, Load, Parts, WHOLE};
use crate::Result;
use crate::plan::{kernel, launch, schedule};
use crate::problem::{Limits, Problem};
use crate::queue::Queue;
use ferroflash_kernels::backward::{Panel, Params, product};
use ferroflash_kernels::params::Schedule;
use ferroflash_kernels::variants::{PRODUCT_KERNELS, ProductKernel};

/// The room for a panel and the pass's partial gradients, for each multiprocessor. It holds the dS of a tile of 128
/// keys with 32k queries.
const ROOM: u64 = 8 << 20;
/// What a panel costs beyond its tiles: two launches, and the product's start and end.
const PANEL_ROWS: u64 = 3 * LAUNCH_ROWS;
/// The most parts of a tile that are tried.
const MOST_PARTS: u32 = 128;

#[derive(Clone, Copy, Debug)]
pub(super) struct Panels {
    product: &'static ProductKernel,
    /// Of all heads.
    product_schedule: Schedule,
    /// Without its address.
    shape: Panel,
    /// The pass's (batch, head) pairs in all, and in each panel but the last.
    pairs: u32,
    panel_pairs: u32,
    /// The query heads of each.
    pair_heads: u32,
    /// That of the pass, over all panels.
    pub time: u64,
    /// The scores that the busiest multiprocessor works through in the products.
    pub product_scores: u128,
}

impl Panels {
    /// Also splits the tiles of the `pass`, which are whole. Gives nothing if a head does not fit the room.
    pub fn new(problem: &Problem, limits: &Limits, pass: Pass, over_queries: &Load) -> Option<(Self, Pass)> {
        let sizes = &problem.sizes;
        if sizes.seqlen_k > product::MOST_KEYS || sizes.seqlen_q > Panel::LONGEST {
            return None;
        }
        let product = PRODUCT_KERNELS.iter().find(|product| {
            (product.kernel.family, product.format) == (pass.kernel.kernel.family, pass.kernel.format)
                && product.shape.dim >= sizes.head_dim
                && product.kernel.shared_bytes <= limits.shared_bytes_per_block
        })?;
        let product_schedule = schedule::cut(problem, product.shape.rows(), 0).ok()?;
        let shape =
            Panel::new(sizes.seqlen_q as u32, sizes.seqlen_k as u32, sizes.heads as u32, launch::window(problem));
        let (group, resident) = (pass.load.heads, u64::from(kernel::resident_ctas(&product.kernel, limits)));
        let product_load = Load { resident, ..*over_queries };

        let with_parts = |room: u64, parts: u32| {
            let (pass, pair_heads) = (pass.split([parts, 1]), group / parts);
            let bytes = problem.options.overrides.panel_bytes.unwrap_or(room.saturating_sub(pass.partial_bytes()));
            let pairs = pass.schedule.pairs;
            let most = (bytes / (shape.head_bytes() * u64::from(pair_heads)).max(1)).min(pairs.into()) as u32;
            let plan = |panel_pairs: u32| {
                let over_panels = |of: &dyn Fn(u64) -> u64| {
                    let rest = if pairs.is_multiple_of(panel_pairs) { 0 } else { of((pairs % panel_pairs).into()) };
                    u64::from(pairs / panel_pairs) * of(panel_pairs.into()) + rest
                };
                let [tiles, product_tiles] =
                    [pass.schedule.pair_tiles, pair_heads * product_schedule.pair_tiles].map(u64::from);
                let time = over_panels(&|pairs| pass.load.time_of(pairs * tiles, parts.into()) + PANEL_ROWS);
                let product_time = over_panels(&|pairs| product_load.time_of(pairs * product_tiles, 1));
                let product_scores = u128::from(product_time) * u128::from(product.shape.rows() as u64 * resident);
                Self { product, product_schedule, shape, pairs, panel_pairs, pair_heads, time, product_scores }
            };
            // A few more panels may fill their last waves better.
            let fewest = (most > 0).then(|| pairs.div_ceil(most))?;
            let even = (fewest..fewest + 4).map(|panels| pairs.div_ceil(panels));
            (even.chain([most]).map(|pairs| (plan(pairs), pass))).min_by_key(cost)
        };
        let within = |room: u64| {
            let room = room * u64::from(limits.multiprocessors);
            if problem.options.overrides.parts.is_some() {
                return with_parts(room, split::choose(problem, &pass.load, 1)[0]);
            }
            let divisors = (1..=group.min(MOST_PARTS)).filter(|&parts| group.is_multiple_of(parts));
            divisors.filter_map(|parts| with_parts(room, parts)).min_by_key(cost)
        };
        // A small gain is not worth four times the workspace.
        let fastest = within(ROOM)?;
        within(ROOM / 4).filter(|small| 100 * cost(small) <= 103 * cost(&fastest)).or(Some(fastest))
    }

    /// One for the tile scheduler of each panel.
    pub fn counters(&self) -> u64 {
        self.pairs.div_ceil(self.panel_pairs).into()
    }

    pub fn bytes(&self) -> u64 {
        self.shape.head_bytes() * u64::from(self.panel_pairs * self.pair_heads)
    }

    /// As [`BackwardPlan::launches`](super::BackwardPlan::launches), for the first panel.
    pub fn product_launch(&self) -> (&'static str, u32, Parts) {
        (self.product.kernel.name, self.panel_pairs * self.pair_heads * self.product_schedule.pair_tiles, WHOLE)
    }

    /// Takes the addresses of the counters and of the panel.
    pub fn launch(
        &self,
        pass: &Pass,
        common: &Common,
        [counters, address]: [u64; 2],
        queue: &mut impl Queue,
    ) -> Result<()> {
        let (params, Common { gradients, forward, .. }) = (pass.params(common, queue)?, *common);
        for (index, first_pair) in (0..self.pairs).step_by(self.panel_pairs as usize).enumerate() {
            let pairs = self.panel_pairs.min(self.pairs - first_pair);
            let (first_head, heads) = (first_pair * self.pair_heads, pairs * self.pair_heads);
            let panel = self.shape.at(address, first_head);
            let schedule = pass.balanced(Schedule { first_pair, pairs, ..pass.schedule });
            pass.run(Params { panel, schedule: pass.dealt(schedule, counters + 4 * index as u64), ..params }, queue)?;

            let schedule = pass.balanced(Schedule { first_pair: first_head, pairs: heads, ..self.product_schedule });
            let (dq, scale) = (gradients.inputs[0], params.scales[0]);
            let params = product::Params {
                panel,
                k: forward.k,
                dq,
                schedule,
                window: forward.window,
                scale,
                head_dim: forward.head_dim,
            };
            queue.launch(&self.product.kernel, schedule.tiles(), &params)?;
        }
        pass.combine(common, &params, queue)
    }
}

/// A score takes the pass about three times as long as the product.
fn cost((panels, pass): &(Panels, Pass)) -> u128 {
    3 * pass.scores(panels.time) + panels.product_scores
}
