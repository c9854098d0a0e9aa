//! The main loop of a warpgroup.
//!
//! Each turn on the tensor cores starts two products: the scores of one block of keys, and the weighted values of the
//! block before it. The softmax of the first runs while the second does, and then during the other warpgroups' turns.
//! The same pairing carries across tiles, so one tile is stored while the next one's scores are computed.

use super::layout::{KeyTile, Layout, QueryTile, ValueTile};
use crate::config::{Config, RowSum};
use crate::forward::{epilogue::epilogue, fallback::fallback, kept};
use crate::mask::Mask;
use crate::params::Forward;
use crate::schedule::queue::{Job, Receiver};
use crate::score::ScoreMod;
use crate::softmax::{Output, Rescale, SecondLevel, Softmax};
use crate::tile::{Accumulator, Consumer, Extent, InFlight, Operand, Product, Right, Transposed, Warpgroup, uniform};
use crate::work::SharedRows;
use core::marker::PhantomData;
use core::ops::Range;

type Scores<C> = Accumulator<<C as Config>::Keys>;
type Weights<C> = Operand<<C as Config>::Element, <C as Config>::Keys>;

/// A warpgroup's queries: their stage, and this warp's rows if the variant holds them in registers.
struct Queries<C: Config> {
    stage: QueryTile<C>,
    held: Operand<C::Element, C::HeadDim>,
}

/// A tile after some blocks of keys. It lacks the product of the last one's weights with their values.
struct Progress<C: Config> {
    softmax: Softmax<C>,
    weights: Weights<C>,
    output: Output<C>,
}

/// What all of a tile's steps share.
struct Task<'a, C: Config> {
    q: &'a Queries<C>,
    blocks: Range<u32>,
    mask: Mask,
    score_mod: ScoreMod,
}

/// One thread of an attending warpgroup. The whole warpgroup calls each method together, converged, under the
/// kernel's contract.
pub struct ConsumerWarpgroup<'a, C> {
    params: &'a Forward,
    group: Warpgroup,
    /// The warp's first row in a tile.
    first_row: u32,
    jobs: Receiver,
    q: Consumer,
    k: Consumer,
    v: Consumer,
    config: PhantomData<C>,
}

impl<'a, C: Config> ConsumerWarpgroup<'a, C> {
    #[inline]
    pub fn new(params: &'a Forward, layout: &Layout<C>, group: Warpgroup, first_row: u32) -> Self {
        let [q, k, v] = [layout.queries(group.index), layout.keys(), layout.values()].map(Consumer::new);
        Self { params, group, first_row, jobs: Receiver::new(layout.jobs()), q, k, v, config: PhantomData }
    }

    /// Works through the block's tiles.
    #[inline]
    pub unsafe fn run(mut self) {
        while self.jobs.has_job(0) {
            let rejected = self.attend_until_rejected();
            fallback::<C>(self.params, self.rows(), rejected);
            self.jobs.advance();
        }
    }

    /// Attends tile after tile, and stops at the last one or at one with rejected rows. Leaving the pipeline frees the
    /// registers that doing them again takes.
    #[inline]
    unsafe fn attend_until_rejected(&mut self) -> [bool; 2] {
        let mut q = self.queries(self.q.wait());
        let mut scores = self.start_scores(&q, self.k.wait()).wait::<0>();
        loop {
            let Progress { softmax, weights, output } = self.attend(&q, scores);

            // After the last tile the scores are of stale stages, and dropped: ptxas serialises a conditional wgmma.
            let more = self.jobs.has_job(1);
            q = self.queries(self.q.wait_if(more));
            let k = self.k.wait_if(more);
            let (output, next) =
                self.group.ping_pong(|| (self.start_values(output, &weights), self.start_scores(&q, k)));
            let mut output = output.wait::<1>();
            self.v.release();
            if C::IS_FP8 && SecondLevel::<C>::is_used(self.jobs.job().blocks) {
                Layout::<C>::second_level().repay(&mut output, &softmax);
            }

            let rejected = epilogue(self.params, &self.rows().load(), &softmax, &output);
            let stop = self.group.any(rejected[0] | rejected[1] | !more);
            scores = next.wait::<0>();
            if stop {
                return rejected;
            }
            self.jobs.advance();
        }
    }

    /// Runs the current tile over its keys, given the scores of the first block that it visits.
    #[inline]
    unsafe fn attend(&mut self, q: &Queries<C>, mut scores: Scores<C>) -> Progress<C> {
        let Job { tile, blocks } = self.jobs.job();
        let (score_mod, mask) =
            (self.params.score_mod_of::<C::Element>(&tile), Mask::new(&self.params.window, self.rows()));
        let (mut softmax, mut block) = (Softmax::<C>::new(), blocks.end - 1);

        self.k.release();
        self.q.release_if(C::VARIANT.holds_queries || block == blocks.start);
        softmax.follow(&mut scores, block * C::Keys::N as u32, &mask, &score_mod, false);
        softmax.weigh(&mut scores, &score_mod, kept::<C, C::Keys>(self.params, mask.rows, block * C::Keys::N as u32));
        let mut progress = Progress { weights: softmax.narrow(&scores), softmax, output: Output::zero() };

        let (task, plain) = (&Task { q, blocks, mask, score_mod }, self.plain_blocks(&score_mod));
        while block > task.blocks.start {
            if C::VARIANT.has_plain_loop && block <= plain.end {
                let lowest = plain.start.max(task.blocks.start + 1).max(SecondLevel::<C>::stretch_of(block));
                while block > lowest {
                    block -= 1;
                    progress = self.step::<true>(task, progress, block);
                }
            }
            block -= 1;
            progress = self.step::<false>(task, progress, block);
        }
        progress
    }

    /// Takes one turn, and weighs a block. A `PLAIN` one is among [`Self::plain_blocks`], and neither ends the tile nor starts a stretch.
    #[inline(always)]
    unsafe fn step<const PLAIN: bool>(&mut self, task: &Task<C>, progress: Progress<C>, block: u32) -> Progress<C> {
        let (Progress { mut softmax, weights, output }, Task { q, blocks, mask, score_mod }) = (progress, task);
        let (k, start) = (self.k.wait(), block * C::Keys::N as u32);
        let (scores, sum) = self.group.ping_pong(|| (self.start_scores(q, k), self.start_values(output, &weights)));

        let mut scores = scores.wait::<1>();
        self.k.release();
        if !PLAIN && !C::VARIANT.holds_queries {
            self.q.release_if(block == blocks.start);
        }
        let settles = !PLAIN && SecondLevel::<C>::is_due(block);
        let mut rescale =
            if PLAIN { Rescale::NONE } else { softmax.follow(&mut scores, start, mask, score_mod, settles) };
        // Always true, but ptxas cannot tell. Without this branch, or the one in `trail`, it moves the
        // exponentials below the next wait.
        if Softmax::<C>::TRAILS || self.params.box_keys > 0 {
            softmax.weigh(&mut scores, score_mod, kept::<C, C::Keys>(self.params, mask.rows, start));
            rescale = softmax.trail(&mut scores, rescale);
        }

        let mut output = sum.wait::<0>();
        self.v.release();
        let weights = softmax.narrow_and_trail(scores, &mut output);
        output.correct(rescale);
        if settles {
            Layout::<C>::second_level().settle(
                &mut output,
                &mut softmax,
                SecondLevel::<C>::is_used(block + 1..blocks.end),
            );
        }
        Progress { softmax, weights, output }
    }

    /// The blocks in which no warp of the group masks or alters a score.
    #[inline]
    unsafe fn plain_blocks(&self, score_mod: &ScoreMod) -> Range<u32> {
        if !C::VARIANT.has_plain_loop {
            return 0..0;
        }
        let rows = SharedRows { first: self.first_row / 64 * 64, ..self.rows() }.load();
        let inner = self.params.window.inner_blocks(&rows, 64, C::Keys::N as u32);
        uniform(inner.start)..uniform(if score_mod.is_active() { 0 } else { inner.end })
    }

    #[inline]
    unsafe fn queries(&self, stage: u32) -> Queries<C> {
        let stage = QueryTile::<C>::at(stage);
        Queries {
            stage,
            held: if C::VARIANT.holds_queries { stage.rows(self.first_row % 64) } else { Operand::zero() },
        }
    }

    #[inline]
    unsafe fn start_scores(&self, q: &Queries<C>, k: u32) -> InFlight<Scores<C>> {
        InFlight::start(Scores::<C>::zero(), |scores| {
            if C::VARIANT.holds_queries {
                scores.set_transposed_product_of(&q.held, KeyTile::<C>::at(k));
            } else {
                scores.set_transposed_product(q.stage.opaque(), KeyTile::<C>::at(k));
            }
        })
    }

    #[inline]
    unsafe fn start_values(&self, mut output: Output<C>, weights: &Weights<C>) -> InFlight<Output<C>> {
        let stage = self.v.wait();
        output.pin();
        InFlight::start(output, |output| {
            if C::IS_FP8 {
                add_values(output, weights, Transposed(Layout::<C>::transposed(stage)));
            } else {
                add_values(output, weights, ValueTile::<C>::at(stage));
            }
        })
    }

    #[inline]
    unsafe fn rows(&self) -> SharedRows {
        SharedRows { address: self.jobs.tile_address(), first: self.first_row }
    }
}

/// The wgmmas that add a block's weighted values, and its weights where the tensor cores sum those.
///
/// # Safety
/// It is called under the contract of [`InFlight::start`], from its `issue`.
#[inline]
unsafe fn add_values<C: Config>(
    Output { values, sums }: &mut Output<C>,
    weights: &Weights<C>,
    v: impl Right<C::Element, C::Keys, C::ValueDim>,
) {
    match C::VARIANT.row_sum {
        RowSum::Vector | RowSum::Rounded => values.add_product(weights, v),
        RowSum::Widened => values.add_widened_product(sums, weights, v),
        RowSum::Product => {
            values.add_product(weights, v);
            sums.add_row_sums(weights, Layout::<C>::ones());
        }
    }
}
