//! The main loop of a consumer warpgroup.
//!
//! Each turn on the tensor cores starts two products: Q K^T for one block of keys, and P V for the block before it. The
//! softmax of the first runs while the second does, and then during the other warpgroups' turns. The same pairing
//! carries across tiles, so one tile is stored while the next one's scores are computed.

mod split;
mod stepwise;

use super::layout::{KeyTile, Layout, QueryTile, ValueTile};
use super::{Staging, bias};
use crate::arch;
use crate::config::{Config, Room, RowSum};
use crate::forward::fallback::{Suspects, fallback};
use crate::forward::{entry_at, mask, score_mod, visit};
use crate::forward::epilogue::{Numbers, epilogue};
use crate::forward::{output_rows, to_scores, with_dropout};
use crate::mask::{Entry, KeyBlocks, Mask, Visit};
use crate::params::Forward;
use crate::schedule::queue::{Job, Receiver};
use crate::score::ScoreMod;
use crate::softmax::{Moves, Output, Rescale, Scores, SecondLevel, Softmax, Speculation};
use crate::tile::{Consumer, Extent, GlobalRows, InFlight, InHalves, Operand, Product, Right, Transposed, Warpgroup};
use crate::work::{SharedRows, WorkTile};
use core::hint::cold_path;

type P<C> = Operand<<C as Config>::Element, <C as Config>::Keys>;

/// A row max from a sequence's last few keys says little about the others, so the block after them is checked too.
const FEW_KEYS: u32 = 16;
/// In e4m3 that holds at every row's end, and a row max from so many keys is [tentative](Moves::is_tentative).
const TENTATIVE_KEYS: u32 = 32;

/// A warpgroup's queries: their stage, and this warp's rows if the variant holds them in registers.
struct Queries<C: Config> {
    stage: QueryTile<C>,
    held: Operand<C::Element, C::HeadDim>,
}

/// A tile after some blocks of keys. Its output lacks the last one's P V.
struct Progress<C: Config> {
    softmax: Softmax<C>,
    speculation: Speculation,
    p: P<C>,
    output: Output<C>,
}

/// What all of a tile's steps share.
struct Task<'a, C: Config> {
    q: &'a Queries<C>,
    blocks: KeyBlocks,
    mask: Mask<'a>,
    score_mod: ScoreMod,
}

impl<'a, C: Config> Task<'a, C> {
    /// Such a variant loads what it seldom needs from shared memory again.
    const IS_SHORT_OF_REGISTERS: bool = Softmax::<C>::EARLY_FRAGMENTS == 0;
    /// Whether the queries' stage is released after the main loop, which saves instructions in it. The next tile's
    /// queries are in another stage by then.
    const RELEASES_Q_LATE: bool = C::VARIANT.query_stages > 1;

    #[inline]
    unsafe fn mask(&self) -> Mask<'a> {
        if Self::IS_SHORT_OF_REGISTERS { self.mask.reloaded() } else { self.mask }
    }

    /// The first block after this one on which the warp must not speculate, or -1.
    #[inline]
    unsafe fn next_required_check(&self, softmax: &Softmax<C>, mask: &Mask, block: u32) -> i32 {
        let next = self.blocks.after(block.max(1));
        let partial = mask.next_partial::<C::Keys>(next);
        let is_tentative = C::IS_FP8 && mask.follows_few_keys::<C::Keys>(next * C::Keys::N as u32, TENTATIVE_KEYS);
        // In 16 bits a flush is so rare that it need not be looked for in other blocks.
        let flush = if !C::IS_FP8 || softmax.can_fall() { SecondLevel::<C>::next_due(block) } else { -1 };
        if softmax.has_base() | is_tentative { block as i32 } else { partial.max(flush) }
    }
}

/// One thread of a consumer warpgroup. The whole warpgroup calls each method together, converged, under the
/// kernel's contract.
pub struct ConsumerWarpgroup<'a, C> {
    params: &'a Forward,
    /// Where the tensor maps are.
    address: u64,
    group: Warpgroup,
    /// The warp's first row in a tile.
    first_row: u32,
    jobs: Receiver,
    q: Consumer,
    k: Consumer,
    v: Consumer,
    staging: Staging<C>,
}

impl<'a, C: Config> ConsumerWarpgroup<'a, C> {
    #[inline]
    pub fn new(params: &'a Forward, address: u64, layout: &Layout<C>, group: Warpgroup, first_row: u32) -> Self {
        let [q, k, v] = [layout.queries(group.index), layout.keys(), layout.values()].map(Consumer::new);
        Self { params, address, group, first_row, jobs: Receiver::new(layout.jobs()), q, k, v, staging: Staging::new() }
    }

    /// Works through the CTA's tiles.
    #[inline]
    pub unsafe fn run(mut self) {
        // Otherwise LLVM keeps the phase of an earlier wait for this job in a register through the fallback.
        while self.jobs.has_job(arch::opaque(0)) {
            let suspects = self.attend_tiles();
            fallback::<C>(self.params, self.rows(), suspects);
            self.jobs.advance();
        }
    }

    /// Attends tile after tile, and stops at the last one or at one with suspect rows. Leaving the pipeline frees the
    /// registers that the fallback takes.
    #[inline]
    unsafe fn attend_tiles(&mut self) -> Suspects {
        bias::request_first::<C>(self.params, self.rows());
        let mut q = self.queries(self.q.wait());
        let mut scores = self.start_scores(&q, self.k.wait()).wait::<0>();
        loop {
            let (Progress { mut softmax, p, output, .. }, blocks) = self.attend(&q, scores);
            let has_flushed = SecondLevel::<C>::has_flushed(blocks, blocks.last());

            // After the last tile the scores are of stale stages, and dropped: ptxas serialises a conditional wgmma.
            let more = self.wait_for_next_tile();
            let k;
            (q, k) = (self.queries(self.q.stage()), self.k.stage());
            let (output, next) = self.group.ping_pong(|| (self.start_values(output, &p), self.start_scores(&q, k)));
            if more {
                let rows = SharedRows { address: self.jobs.next_tile_address(), first: self.first_row };
                bias::request_first::<C>(self.params, rows);
            }
            let mut output = output.wait::<1>();
            self.v.release();
            if has_flushed {
                self.second_level().merge(&mut output, &mut softmax, self.flushed_rows());
            }

            let suspects = epilogue(self.params, self.rows(), &softmax, &output, |numbers, suits_tma| {
                // TMA's store would not be ordered after a flush to the same rows.
                self.leave(numbers, blocks, suits_tma & (C::IS_FP8 | !has_flushed))
            });
            let more = if Task::<C>::IS_SHORT_OF_REGISTERS { self.jobs.had_next_job() } else { more };
            let stop = self.group.any(suspects.exist() | !more);
            scores = next.wait::<0>();
            if stop {
                bias::wait::<C>(self.params);
                return suspects;
            }
            self.jobs.advance();
        }
    }

    /// Waits for the next tile's job, queries and first keys, and tells whether there is one.
    #[inline]
    unsafe fn wait_for_next_tile(&self) -> bool {
        // Mostly they have long arrived. Tests overlap where waits follow each other, and queries imply a job.
        if !arch::vote_any(!(self.q.is_full() & self.k.is_full())) {
            return true;
        }
        let more = self.jobs.has_job(1);
        if more {
            self.q.wait();
            self.k.wait();
        }
        more
    }

    /// Runs the current tile over its keys, given the dot products with the first block that it visits. Also
    /// returns its blocks.
    #[inline]
    unsafe fn attend(&mut self, q: &Queries<C>, mut scores: Scores<C>) -> (Progress<C>, KeyBlocks) {
        let Job { tile, blocks } = self.jobs.seen_job();
        let mask = mask::<C>(self.params, self.rows());
        let task = &Task { q, blocks, mask, score_mod: score_mod::<C>(self.params, self.rows()) };
        let (mut softmax, mut block) = (Softmax::<C>::new(&task.score_mod), blocks.first());

        self.k.release();
        if !Task::<C>::RELEASES_Q_LATE {
            self.q.release_if(C::VARIANT.holds_queries || blocks.is_last(block));
        }
        let (entry, turn) = self.look_up(blocks, block);
        let visit = visit::<C>(&mask, entry);
        bias::prepare::<C>(self.params, mask.rows, turn);
        bias::add::<C>(self.params, mask.rows, &mut scores, visit, turn);
        to_scores::<C>(&mut scores, visit, &mask, &task.score_mod, None);
        softmax.start(&mut scores);
        let p = softmax.probabilities(scores);
        let has_few_keys = tile.sequence.keys <= visit.start + FEW_KEYS;
        let speculation = Speculation::until(if has_few_keys {
            block as i32
        } else {
            task.next_required_check(&softmax, &mask, block)
        });

        let p = with_dropout::<C, _, _>(self.params, mask.rows, visit.start, softmax.accept(p));
        let mut progress = Progress { p, softmax, speculation, output: Output::zero() };
        // Otherwise the zeros are written again before the loop, and not while the exponentials run.
        progress.output.pin();
        while !blocks.is_last(block) {
            // Otherwise LLVM keeps several counters, each with a bound of its own.
            block = arch::opaque(blocks.after(block));
            progress = self.step(task, progress, block);
        }
        if Task::<C>::RELEASES_Q_LATE {
            self.q.release();
        }
        (progress, if Task::<C>::IS_SHORT_OF_REGISTERS { self.jobs.seen_job().blocks } else { blocks })
    }

    /// Takes one turn on the tensor cores, and turns a block's scores into its P.
    #[inline(always)]
    unsafe fn step(&mut self, task: &Task<C>, progress: Progress<C>, block: u32) -> Progress<C> {
        let (Progress { mut softmax, mut speculation, p, output }, Task { q, blocks, mask, score_mod }) =
            (progress, task);
        let (entry, turn) = self.look_up(*blocks, block);
        let k = self.k.wait();
        let (scores, output) = self.group.ping_pong(|| (self.start_scores(q, k), self.start_values(output, &p)));

        let visit = visit::<C>(mask, entry);
        bias::prepare::<C>(self.params, mask.rows, turn);
        let alibi = (!C::HAS_BIAS && !Task::<C>::IS_SHORT_OF_REGISTERS).then(|| score_mod.alibi(mask.rows, visit.start));
        let mut scores = scores.wait::<1>();
        self.k.release();
        if !C::VARIANT.holds_queries && !Task::<C>::RELEASES_Q_LATE {
            self.q.release_if(blocks.is_last(block));
        }
        let is_checked = !Softmax::<C>::SPECULATES || speculation.checks(block) | visit.is_partial();
        let may_fall = C::IS_FP8 && SecondLevel::<C>::is_due(block);
        let mut rescale = Rescale::NONE;
        let (params, rows) = (self.params, mask.rows);
        let (started, mut output) = finish_values(
            output,
            &mut self.v,
            #[inline(always)]
            || {
                bias::add::<C>(params, rows, &mut scores, visit, turn);
                // With a bias, that has applied the score mod.
                if is_checked | !C::HAS_BIAS & score_mod.is_active() {
                    cold_path();
                    let edges = task.mask();
                    to_scores::<C>(&mut scores, visit, &edges, score_mod, alibi);
                    if is_checked {
                        let is_tentative = match C::IS_FP8 && Softmax::<C>::SPECULATES {
                            true => edges.rows_after_few_keys::<C::Keys>(visit.start, TENTATIVE_KEYS),
                            false => [false; 2],
                        };
                        rescale = softmax.update_max(&mut scores, mask.exists, Moves { may_fall, is_tentative });
                        return Softmax::<C>::unstarted(scores);
                    }
                }
                softmax.start_probabilities(scores)
            },
        );

        let p = 'p: {
            if !is_checked {
                let p = softmax.finish_probabilities(started);
                if !arch::vote_any(Speculation::fails(&p)) {
                    break 'p p;
                }
                cold_path();
                rescale = softmax.update_max(&mut scores, mask.exists, Moves::USUAL);
            }
            let p = softmax.probabilities(scores);
            output.rescale_always(rescale);
            // What was worked out from the block before the exponentials would hold registers through them.
            let block = arch::opaque(block);
            if Softmax::<C>::SPECULATES {
                let mask = &task.mask();
                let visit = if C::IS_CUSTOM { visit } else { Visit::at(block * C::Keys::N as u32) };
                // A move at a mask's edge or at a flush says nothing of the blocks to come.
                let is_edge = mask.is_partial::<C::Keys>(visit)
                    | C::IS_FP8 & mask.follows_few_keys::<C::Keys>(visit.start, TENTATIVE_KEYS);
                let has_risen = rescale.is_needed() & !SecondLevel::<C>::is_due(block) & !is_edge;
                speculation.plan::<C>(block, has_risen, task.next_required_check(&softmax, mask, block));
            }
            if !C::IS_FP8 {
                self.flush_if_due(&mut output, &mut softmax, block);
            }
            p
        };
        if C::IS_FP8 {
            self.flush_if_due(&mut output, &mut softmax, arch::opaque(block));
        }
        let p = with_dropout::<C, _, _>(self.params, mask.rows, visit.start, softmax.accept(p));
        Progress { p, softmax, speculation, output }
    }

    /// The entry of a block, and what the bias needs to know of it.
    #[inline]
    unsafe fn look_up(&self, blocks: KeyBlocks, place: u32) -> (Entry, bias::Turn) {
        let is_last = blocks.is_last(place);
        let next = || entry_at::<C>(self.params, if is_last { place } else { blocks.after(place) });
        let next = (C::HAS_BIAS & !is_last).then_some(if C::HAS_BIAS { next() } else { Entry::NOTHING });
        (entry_at::<C>(self.params, place), bias::Turn { place, next })
    }

    /// Flushes the output to the second level if a block starts an interval.
    #[inline]
    unsafe fn flush_if_due(&self, output: &mut Output<C>, softmax: &mut Softmax<C>, block: u32) {
        if SecondLevel::<C>::is_due(block) {
            let has_flushed = SecondLevel::<C>::has_flushed(self.jobs.seen_job().blocks, block + 1);
            if matches!(C::VARIANT.room, Some(Room::SecondLevel)) {
                self.staging.wait_for_room(self.first_row);
            }
            self.second_level().flush(output, softmax, self.flushed_rows(), has_flushed);
        }
    }

    /// Leaves the warp's `numbers` of a tile that visits these `blocks` to TMA if it `may`, and tells whether it has.
    #[inline]
    unsafe fn leave(&mut self, numbers: &Numbers<C>, blocks: KeyBlocks, may: bool) -> bool {
        if !Staging::<C>::takes(blocks) {
            return false;
        }
        let room = match C::VARIANT.room {
            Some(Room::Queries) => QueryTile::<C>::at(self.q.released_stage()).row(0, self.first_row % 64),
            Some(Room::SecondLevel) => self.second_level().room(),
            _ => Layout::<C>::common_room(self.first_row),
        };
        self.staging.leave(numbers, self.first_row, may.then_some(room));
        may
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
    unsafe fn start_values(&self, mut output: Output<C>, p: &P<C>) -> InFlight<Output<C>> {
        let stage = self.v.wait();
        output.pin();
        InFlight::start(output, |output| {
            if C::IS_FP8 {
                add_values(output, p, Transposed(Layout::<C>::transposed(stage)));
            } else if C::VARIANT.gathers {
                add_values(output, p, InHalves(ValueTile::<C>::at(stage)));
            } else {
                add_values(output, p, ValueTile::<C>::at(stage));
            }
        })
    }

    #[inline]
    unsafe fn second_level(&self) -> SecondLevel<C> {
        Layout::<C>::second_level(WorkTile::opaque_zero(self.jobs.tile_address()))
    }

    /// Where the second level keeps this lane's rows. The splits of a tile cannot share the output's.
    #[inline]
    unsafe fn flushed_rows(&self) -> GlobalRows {
        if C::VARIANT.splits {
            return self.params.splits.rooms::<C>(self.rows()).own_rows();
        }
        output_rows(self.params, self.rows())
    }

    #[inline]
    unsafe fn rows(&self) -> SharedRows {
        SharedRows { address: self.jobs.tile_address(), first: self.first_row }
    }
}

/// Waits for P V and releases the values, with `start_softmax` meanwhile if the variant has the registers.
///
/// The fences keep the early exponentials before the wait and the others after it, where their P can go straight into
/// the registers that the product has read.
#[inline(always)]
unsafe fn finish_values<C: Config, T>(
    output: InFlight<Output<C>>,
    v: &mut Consumer,
    start_softmax: impl FnOnce() -> T,
) -> (T, Output<C>) {
    let finish = || {
        let output = output.wait::<0>();
        v.release();
        output
    };
    if Softmax::<C>::EARLY_FRAGMENTS == 0 {
        let output = finish();
        return (start_softmax(), output);
    }
    let started = start_softmax();
    (started, finish())
}

/// The wgmmas that add a block's P V, and the rows of P where the tensor cores sum those.
///
/// # Safety
/// It is called under the contract of [`InFlight::start`], from its `issue`.
#[inline]
unsafe fn add_values<C: Config>(
    Output { values, sums }: &mut Output<C>,
    p: &P<C>,
    v: impl Right<C::Element, C::Keys, C::ValueDim>,
) {
    match C::VARIANT.row_sum {
        RowSum::Vector | RowSum::Rounded => values.add_product(p, v),
        RowSum::Widened => values.add_widened_product(sums, p, v),
        RowSum::Product => {
            values.add_product(p, v);
            sums.add_row_sums(p, Layout::<C>::ones());
        }
    }
}
