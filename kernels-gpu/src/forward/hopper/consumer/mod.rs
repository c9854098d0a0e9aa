//! The main loop of a consumer warpgroup.
//!
//! Each turn on the tensor cores starts two products: Q K^T for one block of keys, and P V for the block before it. The
//! softmax of the first runs while the second does, and then during the other warpgroups' turns. The same pairing
//! carries across tiles, so one tile is stored while the next one's scores are computed.

mod blocks;
mod split;
mod stepwise;

use super::layout::{KeyTile, Layout, QueryTile, ValueTile};
use super::{Staging, bias};
use crate::arch;
use crate::config::{Config, Room, RowSum};
use crate::forward::epilogue::{Numbers, epilogue};
use crate::forward::fallback::{Suspects, fallback};
use crate::forward::output_rows;
use crate::mask::KeyBlocks;
use crate::params::Forward;
use crate::schedule::queue::Receiver;
use crate::softmax::{Output, Scores, SecondLevel, Softmax};
use crate::tile::{Consumer, GlobalRows, InFlight, InHalves, Operand, Product, Right, Transposed, Warpgroup};
use crate::work::{SharedRows, WorkTile};
use blocks::Progress;

type P<C> = Operand<<C as Config>::Element, <C as Config>::Keys>;

/// A warpgroup's queries: their stage, and this warp's rows if the variant holds them in registers.
struct Queries<C: Config> {
    stage: QueryTile<C>,
    held: Operand<C::Element, C::HeadDim>,
}

/// One thread of a consumer warpgroup. The whole warpgroup calls each method together, converged, under the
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
    staging: Staging<C>,
}

impl<'a, C: Config> ConsumerWarpgroup<'a, C> {
    /// Such a variant loads what it seldom needs from shared memory again.
    const IS_SHORT_OF_REGISTERS: bool = Softmax::<C>::SPECULATES && C::VARIANT.early_fragments == 0;

    #[inline]
    pub fn new(params: &'a Forward, layout: &Layout<C>, group: Warpgroup, first_row: u32) -> Self {
        let [q, k, v] = [layout.queries(group.index), layout.keys(), layout.values()].map(Consumer::new);
        Self { params, group, first_row, jobs: Receiver::new(layout.jobs()), q, k, v, staging: Staging::new() }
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

            // TMA's store would not be ordered after a flush to the same rows.
            let may_leave = Staging::<C>::takes(blocks) & (C::IS_FP8 | !has_flushed);
            let suspects = epilogue(self.params, self.rows(), &softmax, &output, may_leave, |numbers, leaves| {
                self.leave(numbers, leaves, blocks);
            });
            let more = if Self::IS_SHORT_OF_REGISTERS { self.jobs.had_next_job() } else { more };
            let stop = self.group.any(suspects.exist() | !more);
            scores = next.wait::<0>();
            if stop {
                bias::wait::<C>(self.params);
                return suspects;
            }
            self.jobs.advance();
        }
    }

    /// Tells whether there is another tile. If so, its job has been seen, and its queries and first keys have arrived.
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
        } else if matches!(C::VARIANT.room, Some(Room::Queries)) {
            // The stale stage that the last product reads may hold an earlier tile's output.
            arch::fence_async_proxy();
        }
        more
    }

    /// Flushes the output to the second level if a block starts an interval.
    #[inline]
    unsafe fn flush_if_due(&self, output: &mut Output<C>, softmax: &mut Softmax<C>, block: u32) {
        if SecondLevel::<C>::is_due(block) {
            let has_flushed = SecondLevel::<C>::has_flushed(self.jobs.job().blocks, block + 1);
            if matches!(C::VARIANT.room, Some(Room::SecondLevel)) {
                self.staging.wait_for_room(self.first_row);
            }
            self.second_level().flush(output, softmax, self.flushed_rows(), has_flushed);
        }
    }

    /// Hands over the warp's `numbers` of a tile that visits these `blocks`, if it `leaves` them to TMA.
    #[inline]
    unsafe fn leave(&mut self, numbers: &Numbers<C>, leaves: bool, blocks: KeyBlocks) {
        if Staging::<C>::takes(blocks) {
            let room = match C::VARIANT.room {
                Some(Room::Queries) => QueryTile::<C>::at(self.q.released_stage()).row(0, self.first_row % 64),
                Some(Room::SecondLevel) => self.second_level().room(),
                _ => Layout::<C>::common_room(self.first_row),
            };
            self.staging.leave(numbers, leaves.then_some(room), self.first_row);
        }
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
