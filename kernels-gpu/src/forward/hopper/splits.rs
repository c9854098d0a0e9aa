//! Split-KV for a few tiles over many keys: adjacent CTAs each take a share of one tile's blocks.
//!
//! Each warp stores its partial result as its registers hold it, in a *room* of its own. The last one to finish a
//! fragment adds that fragment's rooms in their order, so the bits do not depend on timing.

use crate::arch;
use crate::config::{Config, Variant};
use crate::divisor::divide;
use crate::mask::KeyBlocks;
use crate::schedule::queue::Job;
use crate::softmax::{Output, Softmax};
use crate::tile::{Extent, GlobalRows, any, uniform};
use crate::work::{SharedRows, WorkTile};
use core::marker::PhantomData;

/// A warp moves 16 bytes for each lane at a time.
const LINE_BYTES: u64 = 512;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct TileSplits {
    /// The CTAs of each tile, at most 32.
    pub most: u32,
    /// The fewest blocks that are worth a split; at least 1.
    pub shortest: u32,
    /// [`Self::COUNTER_BYTES`] of zeros for each consumer warp of each tile.
    pub counters: u64,
    /// [`Self::room_bytes`] for each consumer warp of each CTA.
    pub rooms: u64,
}

impl TileSplits {
    pub const COUNTER_BYTES: u64 = 8;

    /// A line for each fragment of the output, and one for its row maxes and row sums.
    pub const fn room_bytes(variant: &Variant) -> u64 {
        (variant.value_dim as u64 / 8 + 1) * LINE_BYTES
    }

    /// The splits of a tile that visits these `blocks`.
    #[inline]
    pub(super) fn count(&self, blocks: KeyBlocks) -> u32 {
        divide(blocks.count(), self.shortest).0.min(self.most).max(1)
    }

    /// This CTA's share of a tile, if it has one, and which split that is.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub(super) unsafe fn job(&self, tile: WorkTile, blocks: KeyBlocks) -> Option<(Job, u32)> {
        let (split, count) = (divide(arch::block_idx(), self.most).1, self.count(blocks));
        any(split < count).then(|| (Job { tile, blocks: blocks.share(split, count) }, split))
    }

    /// Those of the fragment that has these `rows`.
    ///
    /// # Safety
    /// The tile is still in shared memory.
    #[inline]
    pub(super) unsafe fn rooms<C: Config>(&self, rows: SharedRows) -> Rooms<C> {
        let (own, lane) = (rows.part(), rows.opaque_lane());
        let first_warp = (arch::block_idx() - own) * C::VARIANT.warps + rows.first / 16;
        let tile = divide(arch::block_idx(), self.most).0;
        Rooms {
            first: self.rooms + first_warp as u64 * Self::room_bytes(&C::VARIANT),
            counter: self.counters + (tile * C::VARIANT.warps + rows.first / 16) as u64 * Self::COUNTER_BYTES,
            own,
            lane,
            config: PhantomData,
        }
    }
}

/// One fragment's room in each split. Every method needs a converged warp, under the kernel's contract.
pub struct Rooms<C> {
    first: u64,
    counter: u64,
    /// This CTA's split.
    own: u32,
    lane: u32,
    config: PhantomData<C>,
}

impl<C: Config> Rooms<C> {
    /// The line of the row maxes and row sums.
    const STATS: usize = C::ValueDim::N / 8;

    /// The warp's own room as rows of bf16, for the second level.
    #[inline]
    pub fn own_rows(&self) -> GlobalRows {
        let row = |index: u32| self.room(self.own) + (2 * C::ValueDim::N as u32 * index) as u64;
        let addresses = [row(self.lane / 4), row(self.lane / 4 + 8)];
        GlobalRows { addresses, wanted: [true; 2], columns: C::ValueDim::N as u32, lane: self.lane }
    }

    #[inline]
    pub unsafe fn store(&self, softmax: &Softmax<C>, output: &Output<C>) {
        arch::sync_warp();
        let store =
            |line, numbers: [f32; 4]| arch::store_global_x4(self.at(self.own, line), numbers.map(f32::to_bits), true);
        (0..Self::STATS).for_each(|line| store(line, output.values.fragments()[line]));
        let [upper, lower] = softmax.maxes();
        store(Self::STATS, [upper, lower, output.sum(0), output.sum(1)]);
    }

    /// Publishes what the warp has stored, and tells whether all `count` splits have done so.
    #[inline]
    pub unsafe fn is_last(&self, count: u32) -> bool {
        arch::sync_warp();
        let earlier = arch::atomic_add_u64(self.counter, 1, self.lane == 0);
        arch::sync_warp();
        uniform(earlier as u32) + 1 == count
    }

    /// A split's row maxes, once this warp [is the last](Self::is_last).
    #[inline]
    pub unsafe fn maxes(&self, split: u32) -> [f32; 2] {
        let [upper, lower, ..] = self.load(split, Self::STATS);
        [upper, lower]
    }

    /// Adds a split's output and row sums, under the row maxes of `softmax`.
    #[inline]
    pub unsafe fn add_to(&self, output: &mut Output<C>, softmax: &Softmax<C>, split: u32) {
        let [upper, lower, sums @ ..] = self.load(split, Self::STATS);
        let factors = softmax.factors_from([upper, lower]);
        output.sums.update(|sum, row, _| arch::fma(sums[row], factors[row], sum));
        for line in 0..Self::STATS {
            let (loaded, values) = (self.load(split, line), &mut output.values.fragments_mut()[line]);
            *values = core::array::from_fn(|i| arch::fma(loaded[i], factors[i / 2], values[i]));
        }
    }

    #[inline]
    unsafe fn load(&self, split: u32, line: usize) -> [f32; 4] {
        arch::load_fresh_x4(self.at(split, line), true).map(f32::from_bits)
    }

    #[inline]
    fn at(&self, split: u32, line: usize) -> u64 {
        self.room(split) + (16 * self.lane) as u64 + line as u64 * LINE_BYTES
    }

    #[inline]
    fn room(&self, split: u32) -> u64 {
        self.first + (split * C::VARIANT.warps) as u64 * TileSplits::room_bytes(&C::VARIANT)
    }
}
