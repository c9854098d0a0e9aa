//! A tile's share of a block's dQ: the product of dS with the tile's keys.
//!
//! It sums over the keys of both consumers, which therefore exchange dS through shared memory. Each then computes one
//! [chunk](crate::backward::dq_sums) of the share: half of the block's queries, or half of its columns. The ping-pong
//! orders all those accesses. In the first consumer's turn the second is still working on that step's dS, so the first
//! is always one step behind, and takes a further turn at the tile's end.

use super::GROUPS;
use super::layout::{Layout, Square, Stationary};
use crate::arch;
use crate::backward::Config;
use crate::backward::dq_sums::{Chunk, place_in_chunk};
use crate::backward::step::LeftOperand;
use crate::tile::{Consumer, Extent, InFlight, Producer};
use core::marker::PhantomData;

/// Which half of a block's queries and which half of its columns a consumer's chunk has.
#[inline]
pub fn halves<C: Config>(group: u32) -> [u32; 2] {
    if C::Block::N == 64 { [0, group] } else { [group, 0] }
}

/// The whole consumer warpgroup calls each method together, converged, under the kernel's contract.
pub struct DqShare<C> {
    group: u32,
    chunks: Producer,
    /// This warpgroup reads the other's keys too, and so must release them.
    other_keys: Consumer,
    config: PhantomData<C>,
}

impl<C: Config> DqShare<C> {
    #[inline]
    pub fn new(group: u32) -> Self {
        let other_keys = Consumer::new(Layout::<C>::stationary(GROUPS - 1 - group));
        Self { group, chunks: Producer::new(Layout::<C>::shares(group)), other_keys, config: PhantomData }
    }

    /// Puts this warp's rows of a step's dS, from `first_row` of its warpgroup, where both consumers find them.
    #[inline]
    pub unsafe fn share_ds(&self, ds: &LeftOperand<C>, first_row: u32, step: u32) {
        for half in 0..C::Block::N / 64 {
            Layout::<C>::ds(self.group, half as u32, step).store_rows(first_row, ds, 4 * half);
        }
        arch::fence_async_proxy();
    }

    /// Starts the chunk that is due in the turn of a `step`. The first consumer's first one is of stale numbers, and
    /// dropped: ptxas serialises a conditional wgmma.
    #[inline]
    pub unsafe fn start_in_turn(&self, step: u32) -> InFlight<Chunk> {
        self.start(step + 1 - self.group)
    }

    /// Hands over what [`Self::start_in_turn`] has computed.
    #[inline]
    pub unsafe fn send_in_turn(&mut self, chunk: &Chunk, step: u32) {
        self.send(chunk, step + self.group > 0);
    }

    /// The turn after the tile's `last` step.
    #[inline]
    pub unsafe fn finish(&mut self, last: u32) {
        if self.group == 0 {
            let chunk = self.start(last).wait::<0>();
            self.send(&chunk, true);
        }
        self.other_keys.release_by_lane();
    }

    /// Only the parity of `step` matters.
    #[inline]
    unsafe fn start(&self, step: u32) -> InFlight<Chunk> {
        let [queries, columns] = halves::<C>(self.group);
        InFlight::start(Chunk::zero(), |chunk| {
            for writer in 0..GROUPS {
                let keys = Stationary::<C>::at(Layout::<C>::stationary(writer).stage(0)).first;
                let keys = Square::<C>::at(keys.row(columns, 0)).opaque();
                chunk.product_of_transposed(Layout::<C>::ds(writer, queries, step), keys, writer > 0);
            }
        })
    }

    /// The warp that takes the chunk has the time for the proxy fence.
    #[inline]
    unsafe fn send(&mut self, chunk: &Chunk, wanted: bool) {
        let address = self.chunks.wait_shared();
        for (j, fragment) in chunk.fragments().iter().enumerate() {
            arch::store_shared_x4(address + place_in_chunk(j), fragment.map(f32::to_bits));
        }
        self.chunks.publish_if(wanted);
    }
}
