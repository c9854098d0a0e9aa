//! The main loop of a warpgroup.
//!
//! Each turn on the tensor cores starts two products: the scores of one block of keys, and the weighted values of the
//! block before it. The softmax of the first runs while the second does, and then during the other warpgroups' turns.
//! The same pairing carries across tiles, so one tile is stored while the next one's scores are computed.

use super::layout::{KeyTile, Layout, QueryTile, ValueTile};
use crate::forward::{finish::finish, kept, redo::redo};
use crate::mask::Mask;
use crate::params::Forward;
use crate::schedule::KeptRows;
use crate::schedule::queue::{Job, Receiver};
use crate::softmax::{Correction, Reserve, Scoring, Softmax, Weighted};
use crate::tile::{Accumulator, Consumer, Extent, InFlight, Operand, Product, Right, Transposed, Warpgroup, uniform};
use crate::variants::{Config, RowSum};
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
    weighted: Weighted<C>,
}

/// What all of a tile's steps share.
struct Task<'a, C: Config> {
    q: &'a Queries<C>,
    blocks: Range<u32>,
    mask: Mask,
    scoring: Scoring,
}

/// One thread of an attending warpgroup. The whole warpgroup calls each method together, converged, under the
/// kernel's contract.
pub struct Attender<'a, C> {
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

impl<'a, C: Config> Attender<'a, C> {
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
            redo::<C>(self.params, self.rows(), rejected);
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
            let Progress { softmax, weights, weighted } = self.attend(&q, scores);

            // After the last tile the scores are of stale stages, and dropped: ptxas serialises a conditional wgmma.
            let more = self.jobs.has_job(1);
            q = self.queries(self.q.wait_if(more));
            let k = self.k.wait_if(more);
            let (weighted, next) =
                self.group.in_turn(|| (self.start_values(weighted, &weights), self.start_scores(&q, k)));
            let mut weighted = weighted.wait::<1>();
            self.v.release();
            if C::IS_FP8 && Reserve::<C>::is_used(self.jobs.job().blocks) {
                Layout::<C>::reserve().repay(&mut weighted, &softmax);
            }

            let rejected = finish(self.params, &self.rows().load(), &softmax, &weighted);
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
        let (scoring, mask) = (self.params.scoring_of::<C::Element>(&tile), Mask::new(&self.params.band, self.rows()));
        let (mut softmax, mut block) = (Softmax::<C>::new(), blocks.end - 1);

        self.k.release();
        self.q.release_if(C::VARIANT.holds_queries || block == blocks.start);
        softmax.follow(&mut scores, block * C::Keys::N as u32, &mask, &scoring, false);
        softmax.weigh(&mut scores, &scoring, kept::<C, C::Keys>(self.params, mask.rows, block * C::Keys::N as u32));
        let mut progress = Progress { weights: softmax.narrow(&scores), softmax, weighted: Weighted::zero() };

        let (task, plain) = (&Task { q, blocks, mask, scoring }, self.plain_blocks(&scoring));
        while block > task.blocks.start {
            if C::VARIANT.has_plain_loop && block <= plain.end {
                let lowest = plain.start.max(task.blocks.start + 1).max(Reserve::<C>::stretch_of(block));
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
        let (Progress { mut softmax, weights, weighted }, Task { q, blocks, mask, scoring }) = (progress, task);
        let (k, start) = (self.k.wait(), block * C::Keys::N as u32);
        let (scores, sum) = self.group.in_turn(|| (self.start_scores(q, k), self.start_values(weighted, &weights)));

        let mut scores = scores.wait::<1>();
        self.k.release();
        if !PLAIN && !C::VARIANT.holds_queries {
            self.q.release_if(block == blocks.start);
        }
        let settles = !PLAIN && Reserve::<C>::is_due(block);
        let mut correction =
            if PLAIN { Correction::NONE } else { softmax.follow(&mut scores, start, mask, scoring, settles) };
        // Always true, but ptxas cannot tell. Without this branch, or the one in `trail`, it moves the
        // exponentials below the next wait.
        if Softmax::<C>::TRAILS || self.params.box_keys > 0 {
            softmax.weigh(&mut scores, scoring, kept::<C, C::Keys>(self.params, mask.rows, start));
            correction = softmax.trail(&mut scores, correction);
        }

        let mut weighted = sum.wait::<0>();
        self.v.release();
        let weights = softmax.narrow_and_trail(scores, &mut weighted);
        weighted.correct(correction);
        if settles {
            Layout::<C>::reserve().settle(&mut weighted, &mut softmax, Reserve::<C>::is_used(block + 1..blocks.end));
        }
        Progress { softmax, weights, weighted }
    }

    /// The blocks in which no warp of the group masks or alters a score.
    #[inline]
    unsafe fn plain_blocks(&self, scoring: &Scoring) -> Range<u32> {
        if !C::VARIANT.has_plain_loop {
            return 0..0;
        }
        let rows = KeptRows { first: self.first_row / 64 * 64, ..self.rows() }.load();
        let inner = self.params.band.inner_blocks(&rows, 64, C::Keys::N as u32);
        uniform(inner.start)..uniform(if scoring.alters() { 0 } else { inner.end })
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
                scores.set_transposed_product(q.stage.anew(), KeyTile::<C>::at(k));
            }
        })
    }

    #[inline]
    unsafe fn start_values(&self, mut weighted: Weighted<C>, weights: &Weights<C>) -> InFlight<Weighted<C>> {
        let stage = self.v.wait();
        weighted.pin();
        InFlight::start(weighted, |weighted| {
            if C::IS_FP8 {
                add_values(weighted, weights, Transposed(Layout::<C>::transposed(stage)));
            } else {
                add_values(weighted, weights, ValueTile::<C>::at(stage));
            }
        })
    }

    #[inline]
    unsafe fn rows(&self) -> KeptRows {
        KeptRows { address: self.jobs.tile_address(), first: self.first_row }
    }
}

/// The wgmmas that add a block's weighted values, and its weights where the tensor cores sum those.
///
/// # Safety
/// It is called under the contract of [`InFlight::start`], from its `issue`.
#[inline]
unsafe fn add_values<C: Config>(
    Weighted { values, sums }: &mut Weighted<C>,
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
