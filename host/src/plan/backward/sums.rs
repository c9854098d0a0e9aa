//! The one pass that computes all gradients, and the kernel that rounds its sums of dQ.

use super::pass::{Common, Pass};
use super::split::{self, Load};
use crate::plan::schedule;
use crate::problem::Problem;
use crate::queue::Queue;
use crate::{DType, Result};
use ferroflash_kernels::backward::dq_sums::{self, CHUNK_BYTES, CHUNK_SIDE};
use ferroflash_kernels::backward::{DqSums, Params};
use ferroflash_kernels::params::Schedule;

/// Without a mask, a tile follows the one before it in its head by about so many blocks. If it were closer it would
/// wait for its turns, and if it were further L2 would lose the blocks in between.
const SPACING: u64 = 4;
/// The time from one tile's turn at a chunk to the next tile's, in [streamed rows](split).
const TURN_ROWS: u64 = 86;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sums {
    /// Without the addresses.
    shape: DqSums,
    chunks: u64,
    waves_per_tile: u32,
    /// That of the pass and of the rounding.
    pub time: u64,
}

impl Sums {
    /// Also arranges the tiles of the `pass`, which are whole.
    pub fn new(problem: &Problem, pass: Pass, over_queries: &Load) -> Option<(Self, Pass)> {
        let (sizes, block) = (&problem.sizes, pass.kernel.pass.block);
        let chunks = [sizes.seqlen_q.next_multiple_of(block), sizes.head_dim].map(|n| (n as u32).div_ceil(CHUNK_SIDE));
        let count = (sizes.batch * sizes.heads) as u64 * u64::from(chunks[0] * chunks[1]);
        let shape = DqSums { heads: sizes.heads as u32, chunks, ..DqSums::default() };

        let pass = pass.split(split::choose(problem, &pass.load, 1));
        let (schedule, waves_per_tile) = arrange(problem, &pass);
        // The tiles of a head that run together wait for each other at their start, and all must take their turns.
        let (slots, turns) = (pass.load.multiprocessors, over_queries.longest.div_ceil(pass.kernel.pass.rows() as u64));
        let together = turns.min(slots / u64::from(schedule.last_group_pairs.max(schedule.group_pairs)));
        let adding = (pass.time() + waiting(&pass) + together * TURN_ROWS / 2).max(turns * TURN_ROWS);
        // Rounding a query takes about as long as a tile takes to stream one.
        let rounding = (sizes.batch * sizes.heads * sizes.seqlen_q) as u64 / slots;
        let sums = Self { shape, chunks: count, waves_per_tile, time: adding + rounding };
        (count < 1 << 31).then_some((sums, Pass { schedule, ..pass }))
    }

    pub fn counters(&self) -> u64 {
        self.chunks
    }

    pub fn bytes(&self) -> u64 {
        self.chunks * u64::from(CHUNK_BYTES)
    }

    /// Takes the addresses of the tile scheduler's counter, of the chunks' counters, and of the sums.
    pub fn launch(
        &self,
        pass: &Pass,
        common: &Common,
        [counter, counters, address]: [u64; 3],
        queue: &mut impl Queue,
    ) -> Result<()> {
        let (sums, params) = (DqSums { address, counters, ..self.shape }, pass.params(common, queue)?);
        let schedule = Schedule { counter, ..pass.schedule };
        pass.run(Params { dq_sums: sums, schedule, waves_per_tile: self.waves_per_tile, ..params }, queue)?;

        let Common { problem, gradients, forward, .. } = *common;
        let schedule = schedule::cut(problem, CHUNK_SIDE as usize, 0)?;
        let (dq, scale) = (gradients.inputs[0], params.scales[0]);
        let round = dq_sums::Params { sums, dq, schedule, window: forward.window, scale, head_dim: forward.head_dim };
        let kernel = &dq_sums::KERNELS[usize::from(problem.sizes.dtype == DType::Bf16)];
        queue.launch(kernel, schedule.tiles() * sums.chunks[1], &round)?;
        pass.combine(common, &params, queue)
    }
}

/// The time that a CTA loses by waiting for turns, and for sums that L2 does not hold, as fitted on an H100.
fn waiting(Pass { load, kernel, .. }: &Pass) -> u64 {
    let rows = match (load.is_uneven, kernel.pass.dim) {
        (false, _) => 100,
        (true, ..=64) => 400,
        (true, _) => 250,
    };
    load.tiles * rows * u64::from(load.heads + 1) / 2 / load.multiprocessors
}

/// The pass's schedule in L2 groups, and its `waves_per_tile`. The more (batch, head) pairs a group has, the less their
/// tiles wait for each other, and the fewer of them share what L2 holds. The bounds are the best ones on an H100.
fn arrange(problem: &Problem, pass: &Pass) -> (Schedule, u32) {
    let (Pass { schedule, load, .. }, slots) = (*pass, pass.load.multiprocessors as u32);
    let heads = load.heads / pass.parts[0];
    if !load.is_uneven {
        let steps = (load.mean * u64::from(heads)).div_ceil(pass.kernel.pass.block as u64).max(1);
        let most = (slots / 5).max(3 * slots / 2 / schedule.pair_tiles).max(4);
        let pairs = ((SPACING * load.multiprocessors).div_ceil(steps) as u32).clamp(4, most);
        return (schedule::regrouped(schedule, pairs, pairs.div_ceil(2)), 0);
    }
    // A triangle's tiles end further apart, the more heads they stream.
    let is_triangle = problem.options.window.0.is_none() && problem.sizes.seqlen_q == problem.sizes.seqlen_k;
    let usual = (slots / 8).max(1);
    if heads < 3 || !is_triangle || !problem.options.causal || problem.sizes.head_dim <= 64 {
        return (schedule::regrouped(schedule, usual, schedule.last_group_pairs), 0);
    }
    // A wave is taken as a few tiles short, so that groups whose sizes are powers of two hold whole waves.
    let wave = 8 * usual;
    let groups = (schedule.pairs / usual.max(4 * wave / schedule.pair_tiles)).max(1);
    let pairs = schedule.pairs.div_ceil(groups);
    (schedule::regrouped(schedule, pairs, 1), (pairs.min(wave) << 16) / wave)
}
