//! A pass over keys that stores dS or P, one panel at a time, and what turns each panel into gradients.

use super::pass::{Common, Pass};
use super::product::Product;
use super::split::{self, LAUNCH_ROWS, Load, Parts, WHOLE};
use crate::plan::launch;
use crate::problem::{Limits, Problem};
use crate::queue::Queue;
use crate::{Error, Result};
use ferroflash_kernels::backward::{Panel, Params, product::MOST_TERMS};
use ferroflash_kernels::params::Schedule;

/// The room for a panel and the pass's partial gradients, for each multiprocessor. It holds the dS of a tile of 128
/// keys with 32k queries.
const ROOM: u64 = 8 << 20;
/// What a panel costs beyond its tiles: two launches, and the product's start and end.
const PANEL_ROWS: u64 = 3 * LAUNCH_ROWS;
/// The most parts of a tile that are tried.
const MOST_PARTS: u32 = 128;

#[derive(Clone, Copy, Debug)]
pub(super) struct Panels {
    /// The product for dQ, unless that has a pass of its own or the panels hold P.
    dq: Option<Product>,
    /// The product in place of the pass's second slice.
    rest: Option<Product>,
    /// Without its address.
    shape: Panel,
    /// The pass's (batch, head) pairs in all, and in each panel but the last.
    pairs: u32,
    panel_pairs: u32,
    /// The query heads of each.
    pair_heads: u32,
    /// The tiles of a pair that a panel holds. If those are not all, it has one head.
    tiles: u32,
    pair_tiles: u32,
    /// The rows of squares in a tile.
    tile_rows: u32,
    /// That of the pass, over all panels.
    pub time: u64,
    /// The scores that the busiest multiprocessor works through in the products.
    pub product_scores: u128,
}

impl Panels {
    /// Also splits the tiles of the `pass`, which are whole. Gives nothing if a head does not fit the room.
    pub fn new(problem: &Problem, limits: &Limits, pass: Pass, over_queries: &Load) -> Option<(Self, Pass)> {
        let sizes = &problem.sizes;
        let has_ds = pass.kernel.pass.computes_ds();
        if sizes.seqlen_k > if has_ds { MOST_TERMS } else { Panel::LONGEST } || sizes.seqlen_q > Panel::LONGEST {
            return None;
        }
        let dq = if has_ds { Some(Product::new(problem, limits, &pass, false, over_queries)?) } else { None };
        let rest = pass.has_second_slice().then(|| Product::new(problem, limits, &pass, true, &pass.load)).flatten();
        let group = pass.load.heads;

        let with_parts = |room: u64, parts: u32| {
            let (pass, pair_heads) = (pass.split([parts, 1]), group / parts);
            let rest = rest.filter(|_| pair_heads as usize * sizes.seqlen_q <= MOST_TERMS);
            let slices = if pass.has_second_slice() && rest.is_none() { 2 } else { 1 };
            dq.or(rest)?;
            let bytes = problem.options.overrides.panel_bytes.unwrap_or(room.saturating_sub(pass.partial_bytes()));
            let (pairs, shape, unit) = (pass.schedule.pairs, shape(problem, &pass), unit(problem, &pass));
            let most = (bytes / (shape.head_bytes() * u64::from(pair_heads)).max(1)).min(pairs.into()) as u32;
            let plan = |panel_pairs: u32| {
                let over_panels = |of: &dyn Fn(u64) -> u64| {
                    let rest = if pairs.is_multiple_of(panel_pairs) { 0 } else { of((pairs % panel_pairs).into()) };
                    u64::from(pairs / panel_pairs) * of(panel_pairs.into()) + rest
                };
                let tiles = pass.schedule.pair_tiles;
                let time = over_panels(&|pairs| {
                    slices * pass.load.time_of(pairs * u64::from(tiles), parts.into()) + PANEL_ROWS
                });
                let scores = |product: Option<Product>, heads: u32, parts| {
                    product.map_or(0, |own| own.scores(over_panels(&|pairs| own.time(pairs * u64::from(heads), parts))))
                };
                let product_scores = scores(dq, pair_heads, 1) + scores(rest, 1, parts);
                Self {
                    dq,
                    rest,
                    shape,
                    pairs,
                    panel_pairs,
                    pair_heads,
                    tiles,
                    pair_tiles: tiles,
                    tile_rows: pass.schedule.tile_tokens / 16,
                    time,
                    product_scores,
                }
            };
            // A few more panels may fill their last waves better.
            let fewest = (most > 0).then(|| pairs.div_ceil(most))?;
            let even = (fewest..fewest + 4).map(|panels| pairs.div_ceil(panels));
            (even.chain([most]).map(|pairs| (plan(whole_units(pairs, unit)), pass))).min_by_key(cost)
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

    /// Panels for the gradient of the bias alone, and their `pass` with a part for each head. That split does not
    /// depend on the batch, and lets a panel be as small as one tile of one head.
    pub fn for_bias(problem: &Problem, limits: &Limits, pass: Pass) -> Result<(Self, Pass)> {
        let longest = problem.sizes.seqlen_q.max(problem.sizes.seqlen_k);
        if longest > Panel::LONGEST {
            return Err(Error::unsupported("the gradient of a bias at length", longest, "at most 2^19"));
        }
        let pass = pass.split([pass.load.heads, 1]);
        let (shape, Schedule { pairs, pair_tiles, tile_tokens, .. }) = (shape(problem, &pass), pass.schedule);
        let room = problem.options.overrides.panel_bytes.unwrap_or(ROOM * u64::from(limits.multiprocessors));
        let (panel_pairs, tiles) = match room / shape.head_bytes().max(1) {
            0 => (1, (room / shape.most_bytes(tile_tokens / 16)).clamp(1, pair_tiles.into()) as u32),
            most => (whole_units(most.min(pairs.into()) as u32, unit(problem, &pass)), pair_tiles),
        };
        let panels = Self {
            dq: None,
            rest: None,
            shape,
            pairs,
            panel_pairs,
            pair_heads: 1,
            tiles,
            pair_tiles,
            tile_rows: tile_tokens / 16,
            time: 0,
            product_scores: 0,
        };
        Ok((panels, pass))
    }

    /// One for the tile scheduler of each panel.
    pub fn counters(&self) -> u64 {
        u64::from(self.pairs.div_ceil(self.panel_pairs)) * u64::from(self.pair_tiles.div_ceil(self.tiles))
    }

    pub fn bytes(&self) -> u64 {
        match self.tiles < self.pair_tiles {
            true => self.shape.most_bytes(self.tiles * self.tile_rows),
            false => self.shape.head_bytes() * u64::from(self.panel_pairs * self.pair_heads),
        }
    }

    /// Whether each panel holds whole runs of so many of the pass's query heads, counted in its order.
    pub fn holds_whole(&self, heads: u64) -> bool {
        self.panel_pairs == self.pairs || u64::from(self.panel_pairs * self.pair_heads).is_multiple_of(heads)
    }

    /// The query heads that go together in the pass's order, before those of the next sequence.
    pub fn pair_heads(&self) -> u32 {
        self.pair_heads
    }

    /// As [`BackwardPlan::launches`](super::BackwardPlan::launches), for the first panel's products.
    pub fn product_launches(self) -> impl Iterator<Item = (&'static str, u32, Parts)> {
        [(self.rest, 1), (self.dq, self.pair_heads)].into_iter().filter_map(move |(product, heads)| {
            product.map(|own| (own.kernel.kernel.name, self.panel_pairs * heads * own.schedule.pair_tiles, WHOLE))
        })
    }

    /// Takes the addresses of the counters and of the panel, and calls `filled` with each panel, its heads and its rows.
    pub fn launch<Q: Queue>(
        &self,
        (pass, omits_slope): (&Pass, bool),
        common: &Common,
        [mut counter, address]: [u64; 2],
        queue: &mut Q,
        filled: impl Fn(Panel, u32, [u32; 2], &mut Q) -> Result<()>,
    ) -> Result<()> {
        let params = Params { omits_slope: omits_slope.into(), ..pass.params(common, queue)? };
        let all_rows = common.problem.sizes.seqlen_k.div_ceil(16) as u32;
        for first_pair in (0..self.pairs).step_by(self.panel_pairs as usize) {
            let pairs = self.panel_pairs.min(self.pairs - first_pair);
            let (first_head, heads) = (first_pair * self.pair_heads, pairs * self.pair_heads);
            for first_slot in (0..self.pair_tiles).step_by(self.tiles as usize) {
                let pair_tiles = self.tiles.min(self.pair_tiles - first_slot);
                let rows = [first_slot, first_slot + pair_tiles].map(|slot| (slot * self.tile_rows).min(all_rows));
                let panel = self.shape.at(address, first_head).starting_at_row(rows[0]);
                if common.problem.has_custom_mask() {
                    // The pass stores nothing for the blocks that it skips.
                    queue.zero(address, (self.bytes() / 4) as usize)?;
                }
                let schedule = pass.balanced(Schedule { first_pair, pairs, first_slot, pair_tiles, ..pass.schedule });
                let params = Params { panel, schedule: pass.dealt(schedule, counter), ..params };
                if let Some(rest) = &self.rest {
                    pass.run_first_slice(&params, queue)?;
                    rest.launch_rest(pass, &params, queue)?;
                } else {
                    pass.run(params, queue)?;
                }
                self.dq.iter().try_for_each(|dq| dq.launch_dq(pass, common, &params, queue))?;
                filled(panel, heads, rows, queue)?;
                counter += 4;
            }
        }
        if omits_slope { Ok(()) } else { pass.combine(common, &params, queue) }
    }
}

/// That of the panels of a `pass`, whose heads are in the order of its pairs.
fn shape(problem: &Problem, pass: &Pass) -> Panel {
    let sizes = &problem.sizes;
    let shape = Panel::new(sizes.seqlen_q as u32, sizes.seqlen_k as u32, sizes.heads as u32, launch::window(problem));
    if pass.schedule.run_pairs == 0 {
        shape
    } else {
        shape.in_runs(pass.load.heads / pass.parts[0], sizes.batch as u32)
    }
}

/// The adjacent pairs of a `pass` that share a bias, and so are best kept in one panel.
fn unit(problem: &Problem, pass: &Pass) -> u32 {
    match pass.sharing {
        Some(sharing) if sharing.is_batch_inner => problem.sizes.batch as u32,
        Some(_) => pass.schedule.sequence_pairs(),
        None => 1,
    }
}

/// So many `pairs`, less what does not fill a `unit`, unless that is all.
fn whole_units(pairs: u32, unit: u32) -> u32 {
    if pairs < unit { pairs } else { pairs / unit * unit }
}

/// A score takes the pass about three times as long as the product.
fn cost((panels, pass): &(Panels, Pass)) -> u128 {
    3 * pass.scores(panels.time) + panels.product_scores
}
