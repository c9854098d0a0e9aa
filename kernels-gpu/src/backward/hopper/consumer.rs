//! The main loop of a consumer warpgroup.
//!
//! In its turn on the tensor cores a warpgroup adds one block to its gradients, and then starts the next block's two
//! products. It works on those during the other's turn. Without this ping-pong both would leave the tensor cores idle
//! at the same time.

use super::layout::{Layout, Stationary, Streamed};
use crate::arch;
use crate::backward::gradients::Gradients;
use crate::backward::step::{Block, Fragment, LeftOperand, Scores, is_fused};
use crate::backward::{Config, Params};
use crate::schedule::queue::Receiver;
use crate::tile::{Consumer, Extent, InFlight, N, Product, Shared, Warpgroup};
use crate::work::SharedRows;
use core::marker::PhantomData;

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
    config: PhantomData<C>,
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
            config: PhantomData,
        }
    }

    /// Works through the CTA's tiles.
    #[inline]
    pub unsafe fn run(mut self) {
        let is_fused = is_fused(self.params);
        while self.jobs.has_job(0) {
            let rows = SharedRows { address: self.jobs.tile_address(), first: arch::opaque(self.first_row) };
            let mut fragment = Fragment::<C>::new(self.params, rows, is_fused);
            let gradients = self.stream(&mut fragment);
            gradients.store(self.params, &fragment, self.params.heads * self.jobs.job().blocks.count());
            self.jobs.advance();
        }
    }

    /// Streams the blocks of the current tile, last first, for one head after another.
    #[inline(always)]
    unsafe fn stream(&mut self, fragment: &mut Fragment<C>) -> Gradients<C> {
        let (blocks, heads, group) = (self.jobs.job().blocks, self.params.heads, self.group);
        let is_last = |head: u32, block: u32| blocks.is_last(block) & (head + 1 == heads);
        let (mut head, mut block, mut gradients) = (0, blocks.first(), Gradients::<C>::zero());

        let (stationary, stage) = (self.stationary.wait(), self.streamed.wait());
        let products = group
            .ping_pong(|| (start_first_product::<C>(stationary, stage), start_second_product::<C>(stationary, stage)));
        let mut operands =
            self.left_operands(fragment, &mut gradients, products, (stage, head, block), is_last(head, block));
        let mut added = 0;
        while !is_last(head, block) {
            (head, block) = blocks.after_in_heads((head, block));
            let (stage, products);
            (gradients, stage, products) = group.ping_pong(|| {
                let sum = self.start_sum(gradients, &operands);
                let stage = self.streamed.wait_ahead(1);
                let first = start_first_product::<C>(stationary, stage);
                // Only now are there registers for the second.
                let sum = sum.wait::<1>();
                self.streamed.release_by_lane();
                (sum, stage, (first, start_second_product::<C>(stationary, stage)))
            });
            operands =
                self.left_operands(fragment, &mut gradients, products, (stage, head, block), is_last(head, block));
            added += 1;
            if Gradients::<C>::is_due(added) {
                gradients.flush(self.params, fragment, added);
            }
        }
        let gradients = group.ping_pong(|| self.start_sum(gradients, &operands)).wait::<0>();
        self.streamed.release_by_lane();
        gradients
    }

    /// Turns a block's products into the left operands of the gradients.
    #[inline(always)]
    unsafe fn left_operands(
        &mut self,
        fragment: &mut Fragment<C>,
        gradients: &mut Gradients<C>,
        (dots, dp): Products<C>,
        (stage, head, block): (u32, u32, u32),
        is_last: bool,
    ) -> [LeftOperand<C>; 2] {
        let block = Block { start: block * C::Block::N as u32, head, stats: Layout::<C>::block_stats(stage) };
        let mut p = if dp.is_some() { dots.wait::<1>() } else { dots.wait::<0>() };
        fragment.begin(&mut p, block);
        let dp = dp.map_or(Scores::<C>::zero(), |dp| dp.wait::<0>());
        self.stationary.release_by_lane_if(is_last);
        fragment.differentiate(p, dp, block, &mut gradients.first)
    }

    /// Starts adding the oldest streamed block to the gradients.
    #[inline]
    unsafe fn start_sum(&self, mut gradients: Gradients<C>, [ds, p]: &[LeftOperand<C>; 2]) -> InFlight<Gradients<C>> {
        let streamed = Streamed::<C>::at(self.streamed.stage());
        gradients.pin();
        InFlight::start(gradients, |Gradients { first, second }| {
            if C::PASS.computes_ds() {
                first.add_product(ds, streamed.first);
            }
            if C::PASS.computes_dv() {
                second.add_product(p, streamed.second);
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

#[inline]
unsafe fn start_second_product<C: Config>(stationary: u32, stage: u32) -> Option<InFlight<Scores<C>>> {
    let (rows, streamed) = (Stationary::<C>::at(stationary).second, Streamed::<C>::at(stage).second);
    C::PASS.computes_ds().then(|| start_product::<C, _>(rows, streamed))
}
