//! The main loop of a consumer warpgroup.
//!
//! In its turn on the tensor cores a warpgroup adds one block to its gradients, and then starts the next block's two
//! products. It works on those during the other's turn. Without this ping-pong both would leave the tensor cores idle
//! at the same time.

use super::dq_share::DqShare;
use super::layout::{Layout, Stationary, Streamed};
use super::order::Direction;
use crate::arch;
use crate::backward::block::{Block, Listed};
use crate::backward::dq_sums::Chunk;
use crate::backward::gradients::Gradients;
use crate::backward::step::{Fragment, LeftOperand, Scores, has_extreme_rows};
use crate::backward::{Config, Params};
use crate::schedule::queue::Receiver;
use crate::tile::{Consumer, Extent, InFlight, N, Product, Shared, Warpgroup};
use crate::work::SharedRows;

/// The dot products of the first tensors of the two sides, and of the second ones if the pass needs them.
type Products<C> = (InFlight<Scores<C>>, Option<InFlight<Scores<C>>>);

/// One thread of a consumer warpgroup. The whole warpgroup calls each method together, converged, under the kernel's
/// contract.
pub struct ConsumerWarpgroup<'a, C> {
    params: &'a Params,
    group: Warpgroup,
    /// The warp's first row in a tile.
    first_row: u32,
    jobs: Receiver,
    stationary: Consumer,
    streamed: Consumer,
    dq: DqShare<C>,
}

impl<'a, C: Config> ConsumerWarpgroup<'a, C> {
    #[inline]
    pub fn new(params: &'a Params, group: Warpgroup, first_row: u32) -> Self {
        let [stationary, streamed] = [Layout::<C>::stationary(group.index), Layout::<C>::streamed()].map(Consumer::new);
        Self {
            params,
            group,
            first_row,
            jobs: Receiver::new(Layout::<C>::jobs()),
            stationary,
            streamed,
            dq: DqShare::new(group.index),
        }
    }

    /// Works through the CTA's tiles.
    #[inline]
    pub unsafe fn run(mut self) {
        let has_extreme_rows = has_extreme_rows(self.params);
        while self.jobs.has_job(0) {
            let rows = SharedRows { address: self.jobs.tile_address(), first: arch::opaque(self.first_row) };
            let mut fragment =
                Fragment::<C>::new(self.params, rows, has_extreme_rows, arch::shared_base() + Layout::<C>::FRAGMENTS);
            let gradients = self.stream(&mut fragment);
            gradients.store(self.params, &fragment, self.params.heads * self.jobs.job().blocks.count());
            self.jobs.advance();
        }
    }

    /// Streams the blocks of the current tile, each in all its heads.
    #[inline(always)]
    unsafe fn stream(&mut self, fragment: &mut Fragment<C>) -> Gradients<C> {
        let (blocks, heads, group) = (self.jobs.job().blocks, self.params.heads, self.group);
        let is_last = |head: u32, block: u32| blocks.is_last(block) & (head + 1 == heads);
        let direction = Direction::of::<C>(self.params, &self.jobs.job());
        let (mut head, mut block, mut gradients) = (0, blocks.first(), Gradients::<C>::zero());

        let listed = Listed::read::<C>(self.params, blocks, (head, block));
        fragment.request_bias(listed.entry, head);
        let (stationary, stage) = (self.stationary.wait(), self.streamed.wait());
        let products = group
            .ping_pong(|| (start_first_product::<C>(stationary, stage), start_second_product::<C>(stationary, stage)));
        let mut added = 0;
        let first = Block::new::<C>(direction.block::<C>(block), head, Layout::<C>::block_stats(stage), listed);
        let mut operands = self.left_operands(fragment, &mut gradients, products, (first, added), is_last(head, block));
        while !is_last(head, block) {
            (head, block) = blocks.after_in_heads((head, block), heads);
            let listed = Listed::read::<C>(self.params, blocks, (head, block));
            // After a share's stores, even a wait that is over at once would leave the tensor cores idle.
            let early = C::PASS.adds_dq().then(|| self.streamed.wait_ahead(1));
            let (next, products);
            (gradients, next, products) = group.ping_pong(
                #[inline(always)]
                || {
                    // A share of dQ goes first, and is sent off while the sum runs.
                    let share = C::PASS.adds_dq().then(|| self.dq.start_in_turn(added));
                    let sum = self.start_sum(gradients, &operands);
                    let spent =
                        share.map(|share| share.wait::<1>()).inspect(|chunk| self.dq.send_in_turn(chunk, added));
                    let stage = early.unwrap_or_else(|| self.streamed.wait_ahead(1));
                    let first = match spent {
                        Some(chunk) => start_first_product_in::<C>(&chunk, self.params.zero, stationary, stage),
                        None => start_first_product::<C>(stationary, stage),
                    };
                    let next =
                        Block::new::<C>(direction.block::<C>(block), head, Layout::<C>::block_stats(stage), listed);
                    // Only now are there registers for the second.
                    let sum = sum.wait::<1>();
                    self.streamed.release_by_lane();
                    (sum, next, (first, start_second_product::<C>(stationary, stage)))
                },
            );
            added += 1;
            operands = self.left_operands(fragment, &mut gradients, products, (next, added), is_last(head, block));
            if Gradients::<C>::is_due(added) {
                gradients.flush(self.params, fragment, added);
            }
        }
        if !C::PASS.adds_dq() {
            gradients = group.ping_pong(|| self.start_sum(gradients, &operands)).wait::<0>();
            self.streamed.release_by_lane();
        } else {
            gradients = group.ping_pong(|| {
                let gradients = self.start_sum(gradients, &operands).wait::<0>();
                self.streamed.release_by_lane();
                self.dq.send_in_turn(&self.dq.start_in_turn(added).wait::<0>(), added);
                gradients
            });
            group.ping_pong(|| self.dq.finish(added));
            self.stationary.release_by_lane();
        }
        gradients
    }

    /// Turns a block's products into the left operands of the gradients.
    #[inline(always)]
    unsafe fn left_operands(
        &mut self,
        fragment: &mut Fragment<C>,
        gradients: &mut Gradients<C>,
        (dots, dp): Products<C>,
        (block, step): (Block, u32),
        is_last: bool,
    ) -> [LeftOperand<C>; 2] {
        let block = fragment.visit(block);
        if fragment.is_biased() {
            arch::cp_async_wait::<0>();
            arch::sync_warp();
        }
        let dots = if dp.is_some() { dots.wait::<1>() } else { dots.wait::<0>() };
        let dp = || {
            let dp = dp.map_or(Scores::<C>::zero(), |dp| dp.wait::<0>());
            if !C::PASS.adds_dq() {
                self.stationary.release_by_lane_if(is_last);
            }
            dp
        };
        let [mut ds, p] = fragment.differentiate(dots, dp, block, &mut gradients.first);
        if fragment.fills_panel() {
            fragment.clear_missing_rows(&mut ds);
            fragment.fill_panel(&ds, &p, block);
        }
        if C::PASS.adds_dq() {
            fragment.clear_missing_rows(&mut ds);
            self.dq.share_ds(&ds, self.first_row % 64, step);
        }
        [ds, p]
    }

    /// Starts adding the oldest streamed block to the gradients.
    #[inline]
    unsafe fn start_sum(&self, mut gradients: Gradients<C>, [ds, p]: &[LeftOperand<C>; 2]) -> InFlight<Gradients<C>> {
        let (streamed, column) = (Streamed::<C>::at(self.streamed.stage()), self.params.first_column::<C>());
        gradients.pin();
        InFlight::start(gradients, |Gradients { first, second }| {
            if C::PASS.computes_ds() {
                first.add_product(ds, streamed.first.columns::<C::Columns>(column));
            }
            if C::PASS.computes_dv() {
                second.add_product(p, streamed.second.columns::<C::ValueColumns>(column));
            }
        })
    }
}

#[inline]
unsafe fn start_product<C: Config, K: Extent>(
    rows: Shared<C::Element, N<64>, K>,
    streamed: Shared<C::Element, C::Block, K>,
) -> InFlight<Scores<C>> {
    let rows = rows.opaque();
    InFlight::start(Scores::<C>::zero(), |product| product.set_transposed_product(rows, streamed))
}

#[inline]
unsafe fn start_first_product<C: Config>(stationary: u32, stage: u32) -> InFlight<Scores<C>> {
    start_product::<C, _>(Stationary::<C>::at(stationary).first, Streamed::<C>::at(stage).first)
}

/// As [`start_first_product`], in the registers of a `spent` chunk. ptxas finds that place for it only if it must
/// assume that the product adds to the chunk, which `zero` denies at run time.
#[inline]
unsafe fn start_first_product_in<C: Config>(
    spent: &Chunk,
    zero: u32,
    stationary: u32,
    stage: u32,
) -> InFlight<Scores<C>> {
    let (rows, mut dots) = (Stationary::<C>::at(stationary).first.opaque(), Scores::<C>::zero());
    dots.update(|_, row, offset| {
        spent.fragments().get(offset / 8).map_or(0.0, |fragment| fragment[2 * row + offset % 2])
    });
    dots.pin();
    InFlight::start(dots, |dots| dots.transposed_product(rows, Streamed::<C>::at(stage).first, zero != 0))
}

#[inline]
unsafe fn start_second_product<C: Config>(stationary: u32, stage: u32) -> Option<InFlight<Scores<C>>> {
    let (rows, streamed) = (Stationary::<C>::at(stationary).second, Streamed::<C>::at(stage).second);
    C::PASS.computes_ds().then(|| start_product::<C, _>(rows, streamed))
}
