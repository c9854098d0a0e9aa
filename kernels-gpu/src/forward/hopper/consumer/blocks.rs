//! A consumer warpgroup's way through one tile's blocks of keys.

use super::super::bias;
use super::{ConsumerWarpgroup, P, Queries};
use crate::arch;
use crate::config::Config;
use crate::forward::{entry_at, mask, score_mod, to_scores, visit, with_dropout};
use crate::mask::{Entry, KeyBlocks, Mask, Visit};
use crate::params::Forward;
use crate::schedule::queue::Job;
use crate::score::{Alibi, ScoreMod};
use crate::softmax::{Moves, Output, Probabilities, Rescale, Scores, SecondLevel, Softmax, Speculation};
use crate::tile::{Extent, InFlight, Product};
use crate::work::SharedRows;
use core::hint::cold_path;

/// A row max from a sequence's last few keys says little about the others, so the block after them is checked too.
const FEW_KEYS: u32 = 16;
/// In e4m3 that holds at every row's end, and a row max from so many keys is [tentative](Moves::is_tentative).
const TENTATIVE_KEYS: u32 = 32;

/// A tile after some blocks of keys. Its output lacks the last one's P V.
pub struct Progress<C: Config> {
    pub softmax: Softmax<C>,
    pub p: P<C>,
    pub output: Output<C>,
    speculation: Speculation,
}

/// A block whose softmax has begun.
struct Step<C: Config> {
    visit: Visit,
    scores: Scores<C>,
    /// What [`Softmax::start_probabilities`] has made of them.
    started: Scores<C>,
    /// Whether the row maxes have followed the scores, and what that asks of the output.
    is_checked: bool,
    rescale: Rescale,
}

/// What all of a tile's steps share.
struct Task<'a, C: Config> {
    q: &'a Queries<C>,
    blocks: KeyBlocks,
    mask: Mask<'a>,
    score_mod: ScoreMod,
    alibi: Alibi,
    /// The first of the blocks that need [`to_scores`] even if they are not checked, or -1.
    first_modified: i32,
}

impl<'a, C: Config> Task<'a, C> {
    /// Whether there are registers for `alibi` and `first_modified`.
    const IS_ROOMY: bool = !ConsumerWarpgroup::<C>::IS_SHORT_OF_REGISTERS && !C::IS_CUSTOM && !C::VARIANT.gathers;

    /// # Safety
    /// As [`Mask::new`] and [`ScoreMod::alibi`].
    #[inline]
    unsafe fn new(params: &'a Forward, q: &'a Queries<C>, rows: SharedRows, blocks: KeyBlocks) -> Self {
        let (mask, score_mod) = (mask::<C>(params, rows), score_mod::<C>(params, rows));
        let alibi = if Self::IS_ROOMY { score_mod.alibi(rows) } else { Alibi::default() };
        let first_modified = if score_mod.is_active() { i32::MAX } else { mask.left_edge::<C::Keys>() };
        Self { q, blocks, mask, score_mod, alibi, first_modified }
    }

    #[inline]
    fn alibi(&self) -> Option<Alibi> {
        Self::IS_ROOMY.then_some(self.alibi)
    }

    /// Whether a block that is not checked needs [`to_scores`]. With a bias, the score mod is applied before that.
    #[inline]
    fn modifies(&self, block: u32) -> bool {
        if Self::IS_ROOMY { block as i32 <= self.first_modified } else { !C::HAS_BIAS & self.score_mod.is_active() }
    }

    #[inline]
    unsafe fn mask(&self) -> Mask<'a> {
        if ConsumerWarpgroup::<C>::IS_SHORT_OF_REGISTERS { self.mask.reloaded() } else { self.mask }
    }

    /// The first block after this one on which the warp must not speculate, or -1.
    #[inline]
    unsafe fn next_required_check(&self, softmax: &Softmax<C>, mask: &Mask, block: u32) -> i32 {
        let next = self.blocks.after(block.max(1));
        // By a window's left edge a row has seen enough keys to speculate, if the edge is masked all the same.
        let left_edge = if Self::IS_ROOMY { -1 } else { mask.left_edge::<C::Keys>() };
        let partial = if mask.is_at_right_edge::<C::Keys>(next) { next as i32 } else { left_edge };
        let is_tentative = C::IS_FP8 && mask.follows_few_keys::<C::Keys>(next * C::Keys::N as u32, TENTATIVE_KEYS);
        // In 16 bits a flush is so rare that it need not be looked for in other blocks.
        let flush = if !C::IS_FP8 || softmax.can_fall() { SecondLevel::<C>::next_due(block) } else { -1 };
        if softmax.has_base() | is_tentative { block as i32 } else { partial.max(flush) }
    }

    /// Looks ahead from a `step` that was checked or tried twice.
    #[inline(always)]
    unsafe fn plan(&self, speculation: &mut Speculation, softmax: &Softmax<C>, step: &Step<C>, block: u32) {
        let mask = &self.mask();
        let visit = if C::IS_CUSTOM { step.visit } else { Visit::at(block * C::Keys::N as u32) };
        // A move at a mask's edge or at a flush says nothing of the blocks to come.
        let is_edge = mask.is_partial::<C::Keys>(visit)
            | C::IS_FP8 & mask.follows_few_keys::<C::Keys>(visit.start, TENTATIVE_KEYS);
        let has_risen = step.rescale.is_needed() & !SecondLevel::<C>::is_due(block) & !is_edge;
        speculation.plan::<C>(block, has_risen, self.next_required_check(softmax, mask, block));
    }
}

impl<C: Config> ConsumerWarpgroup<'_, C> {
    /// Whether the queries' stage is released after the main loop, which saves instructions in it. The next tile's
    /// queries are in another stage by then.
    const RELEASES_Q_LATE: bool = C::VARIANT.query_stages > 1;

    /// Runs the current tile over its keys, given the dot products with the first block that it visits. Also
    /// returns its blocks.
    #[inline]
    pub(super) unsafe fn attend(&mut self, q: &Queries<C>, mut scores: Scores<C>) -> (Progress<C>, KeyBlocks) {
        let Job { tile, blocks } = self.jobs.job();
        let task @ &Task { mask, .. } = &Task::new(self.params, q, self.rows(), blocks);
        let (mut softmax, block) = (Softmax::<C>::new(&task.score_mod), blocks.first());

        self.k.release();
        if !Self::RELEASES_Q_LATE {
            self.q.release_if(C::VARIANT.holds_queries || blocks.is_last(block));
        }
        let (entry, turn) = self.look_up(blocks, block);
        let visit = visit::<C>(&mask, entry);
        bias::prepare::<C>(self.params, mask.rows, turn);
        bias::add::<C>(self.params, mask.rows, &mut scores, visit, turn);
        to_scores::<C>(&mut scores, visit, &mask, &task.score_mod, task.alibi());
        softmax.start(&mut scores);
        let p = softmax.probabilities(scores);
        let has_few_keys = tile.sequence.keys <= visit.start + FEW_KEYS;
        let next_check = if has_few_keys { block as i32 } else { task.next_required_check(&softmax, &mask, block) };
        let speculation = Speculation::new::<C>(block, next_check);

        let p = self.accept(&mut softmax, p, visit);
        let mut output = Output::zero();
        // Otherwise the zeros are written again before the loop, and not while the exponentials run.
        output.pin();
        let progress = self.attend_rest(task, Progress { softmax, p, output, speculation });
        if Self::RELEASES_Q_LATE {
            self.q.release();
        }
        (progress, if Self::IS_SHORT_OF_REGISTERS { self.jobs.job().blocks } else { blocks })
    }

    /// The main loop, over the blocks after a tile's first.
    ///
    /// ptxas keeps a loop's code together, and a jump over some of it misses the instruction cache. So the blocks whose
    /// speculation holds have a loop of their own, which the others leave.
    #[inline(always)]
    unsafe fn attend_rest(&mut self, task: &Task<C>, progress: Progress<C>) -> Progress<C> {
        let Progress { mut softmax, mut p, mut output, mut speculation } = progress;
        let (blocks, mut block) = (task.blocks, task.blocks.first());
        while !blocks.is_last(block) {
            let (last_p, visit) = loop {
                // Otherwise LLVM keeps several counters, each with a bound of its own.
                block = arch::opaque(blocks.after(block));
                let mut step;
                (step, output) = self.start_step(task, &mut softmax, &speculation, (&p, output), block);
                if !step.is_checked {
                    let tried = softmax.finish_probabilities(step.started);
                    let fails = Speculation::fails(&tried);
                    if !arch::vote_any(fails | blocks.is_last(block) | C::IS_FP8 & SecondLevel::<C>::is_due(block)) {
                        p = self.accept(&mut softmax, tried, step.visit);
                        continue;
                    }
                    if !arch::vote_any(fails) {
                        break (tried, step.visit);
                    }
                    cold_path();
                    step.rescale = softmax.update_max(&mut step.scores, task.mask.exists, Moves::USUAL);
                    step.started = softmax.start_probabilities(step.scores);
                }
                // Without a branch between them, the rest fills the gaps between the exponentials.
                let p = softmax.finish_probabilities(step.started);
                output.rescale_always(step.rescale);
                if Softmax::<C>::SPECULATES {
                    // What was worked out from the block before the exponentials would hold registers through them.
                    task.plan(&mut speculation, &softmax, &step, arch::opaque(block));
                }
                break (p, step.visit);
            };
            // This also keeps the two loops' ends apart.
            block = arch::opaque(block);
            self.flush_if_due(&mut output, &mut softmax, block);
            p = self.accept(&mut softmax, last_p, visit);
        }
        Progress { softmax, p, output, speculation }
    }

    /// Takes one turn on the tensor cores, for a block's Q K^T and the last one's P V. While that is under way, it
    /// begins the block's softmax, if the variant has the registers.
    #[inline(always)]
    unsafe fn start_step(
        &mut self,
        task @ Task { q, blocks, mask, score_mod, .. }: &Task<C>,
        softmax: &mut Softmax<C>,
        speculation: &Speculation,
        (p, output): (&P<C>, Output<C>),
        block: u32,
    ) -> (Step<C>, Output<C>) {
        let (params, (entry, turn)) = (self.params, self.look_up(*blocks, block));
        let k = self.k.wait();
        let (scores, output) = self.group.ping_pong(
            #[inline(always)]
            || (self.start_scores(q, k), self.start_values(output, p)),
        );

        let visit = visit::<C>(mask, entry);
        bias::prepare::<C>(params, mask.rows, turn);
        let mut scores = scores.wait::<1>();
        self.k.release();
        if !C::VARIANT.holds_queries && !Self::RELEASES_Q_LATE {
            self.q.release_if(blocks.is_last(block));
        }
        let is_checked = !Softmax::<C>::SPECULATES || speculation.checks(block) | visit.is_partial();
        let mut rescale = Rescale::NONE;
        let (started, output) = self.finish_values(
            output,
            #[inline(always)]
            || {
                bias::add::<C>(params, mask.rows, &mut scores, visit, turn);
                if is_checked | task.modifies(block) {
                    cold_path();
                    let edges = task.mask();
                    to_scores::<C>(&mut scores, visit, &edges, score_mod, task.alibi());
                    if is_checked {
                        let may_fall = C::IS_FP8 && SecondLevel::<C>::is_due(block);
                        let is_tentative = match C::IS_FP8 && Softmax::<C>::SPECULATES {
                            true => edges.rows_after_few_keys::<C::Keys>(visit.start, TENTATIVE_KEYS),
                            false => [false; 2],
                        };
                        rescale = softmax.update_max(&mut scores, mask.exists, Moves { may_fall, is_tentative });
                    }
                }
                softmax.start_probabilities(scores)
            },
        );
        (Step { visit, scores, started, is_checked, rescale }, output)
    }

    /// Waits for P V and releases the values, with `start_softmax` meanwhile if the variant has the registers.
    #[inline(always)]
    unsafe fn finish_values(
        &mut self,
        output: InFlight<Output<C>>,
        start_softmax: impl FnOnce() -> Scores<C>,
    ) -> (Scores<C>, Output<C>) {
        let zero = self.params.zero;
        let finish = || {
            let output = output.wait::<0>();
            self.v.release();
            output
        };
        if Self::IS_SHORT_OF_REGISTERS {
            let output = finish();
            return (start_softmax(), output);
        }
        let started = start_softmax();
        // The early exponentials stay before the wait. The others' P can go into the registers that P V has read.
        if Softmax::<C>::SPECULATES {
            arch::scheduling_fence(zero);
        }
        (started, finish())
    }

    /// Counts a block's P as final, and returns the left operand of its P V.
    #[inline(always)]
    unsafe fn accept(&self, softmax: &mut Softmax<C>, p: Probabilities<C>, visit: Visit) -> P<C> {
        with_dropout::<C, _, _>(self.params, self.rows(), visit.start, softmax.accept(p))
    }

    /// The entry of a block, and what the bias needs to know of it.
    #[inline]
    unsafe fn look_up(&self, blocks: KeyBlocks, place: u32) -> (Entry, bias::Turn) {
        let is_last = blocks.is_last(place);
        let next = || entry_at::<C>(self.params, if is_last { place } else { blocks.after(place) });
        let next = (C::HAS_BIAS & !is_last).then_some(if C::HAS_BIAS { next() } else { Entry::NOTHING });
        (entry_at::<C>(self.params, place), bias::Turn { place, next })
    }
}
