//! Where everything is in the Hopper kernel's shared memory.

use super::staging::{self, OutputTile};
use super::threads;
use crate::arch;
use crate::config::{Config, Room, RowSum};
use crate::forward::{BiasTile, bias_bytes};
use crate::schedule::queue;
use crate::softmax::SecondLevel;
use crate::tile::{Extent, FixupBarrier, GlobalRows, N, Pipeline, Shared, Warpgroup};
use core::marker::PhantomData;

pub type QueryTile<C> = Shared<<C as Config>::Element, N<64>, <C as Config>::HeadDim>;
pub type KeyTile<C> = Shared<<C as Config>::Element, <C as Config>::Keys, <C as Config>::HeadDim>;
pub type ValueTile<C> = Shared<<C as Config>::Element, <C as Config>::Keys, <C as Config>::ValueDim>;
/// A stage of values in e4m3.
pub type TransposedTile<C> = Shared<<C as Config>::Element, <C as Config>::ValueDim, <C as Config>::Keys>;

/// The panel of ones after each stage of values, for a widened product.
type OnesPanel<C> = Shared<<C as Config>::Element, <C as Config>::Keys, N<64>>;
/// The ones for a product of their own, or after each panel of transposed values.
type OnesTile<C> = Shared<<C as Config>::Element, N<8>, N<64>>;

/// The shared memory that a CTA can have.
pub const MOST_BYTES: u32 = 227 * 1024;

/// The pipelines of a CTA: keys, values, each warpgroup's queries and output, and the tiles to work on. Also the bias
/// and the [`SecondLevel`].
pub struct Layout<C> {
    base: u32,
    config: PhantomData<C>,
}

impl<C: Config> Layout<C> {
    const STAGES: u32 = C::VARIANT.stages;
    const QUERY_STAGES: u32 = C::VARIANT.query_stages;

    const IS_WIDENED: bool = matches!(C::VARIANT.row_sum, RowSum::Widened);
    const HAS_ONES_TILE: bool = matches!(C::VARIANT.row_sum, RowSum::Product);
    /// A widened product reads only the first columns of its ones, so the others serve as scratch.
    const SHARES_SCRATCH: bool = Self::IS_WIDENED && !C::IS_FP8 && Self::SCRATCH_BYTES <= OnesPanel::<C>::BYTES;
    const VALUE_STAGE: u32 = if C::IS_FP8 {
        TransposedTile::<C>::BYTES + Self::IS_WIDENED as u32 * TransposedTile::<C>::PANELS * OnesTile::<C>::BYTES
    } else {
        ValueTile::<C>::BYTES + Self::IS_WIDENED as u32 * OnesPanel::<C>::BYTES
    };

    const VALUES: u32 = Self::STAGES * KeyTile::<C>::BYTES;
    const QUERIES: u32 = Self::VALUES + Self::STAGES * Self::VALUE_STAGE;
    const COMMON_ROOM: u32 = Self::QUERIES + C::VARIANT.groups() * Self::QUERY_STAGES * QueryTile::<C>::BYTES;
    const HAS_COMMON_ROOM: bool = matches!(C::VARIANT.room, Some(Room::Common));
    const ONES: u32 = Self::COMMON_ROOM + Self::HAS_COMMON_ROOM as u32 * OutputTile::<C, N<64>>::BYTES;
    const SCRATCH: u32 = Self::ONES + Self::HAS_ONES_TILE as u32 * OnesTile::<C>::BYTES;
    const SCRATCH_BYTES: u32 = C::VARIANT.warps * GlobalRows::SCRATCH_BYTES;
    /// The queue and the barriers take less than the last term.
    const HAS_SCRATCH: bool = !Self::SHARES_SCRATCH
        && Self::SCRATCH + Self::SCRATCH_BYTES + bias_bytes::<C>() + SecondLevel::<C>::BYTES + 640 <= MOST_BYTES;
    const BIAS: u32 = Self::SCRATCH + Self::HAS_SCRATCH as u32 * Self::SCRATCH_BYTES;
    const SECOND_LEVEL: u32 = Self::BIAS + bias_bytes::<C>();
    const JOBS: u32 = Self::SECOND_LEVEL + SecondLevel::<C>::BYTES;
    const OUTPUTS: u32 = Self::JOBS + queue::SLOTS * queue::SLOT_BYTES;
    const OUTPUT_PIPELINES: u32 = if C::VARIANT.room.is_some() { C::VARIANT.groups() } else { 0 };
    const OUTPUT_PIPELINE: u32 = staging::STAGE_BYTES + Pipeline::barrier_bytes(1);
    const KEY_BARRIERS: u32 = Self::OUTPUTS + Self::OUTPUT_PIPELINES * Self::OUTPUT_PIPELINE;
    const VALUE_BARRIERS: u32 = Self::KEY_BARRIERS + Pipeline::barrier_bytes(Self::STAGES);
    const QUERY_BARRIERS: u32 = Self::VALUE_BARRIERS + Pipeline::barrier_bytes(Self::STAGES);
    const JOB_BARRIERS: u32 = Self::QUERY_BARRIERS + C::VARIANT.groups() * Pipeline::barrier_bytes(Self::QUERY_STAGES);
    const FIXUP: u32 = Self::JOB_BARRIERS + Pipeline::barrier_bytes(queue::SLOTS);
    pub const BYTES: u32 = Self::FIXUP + FixupBarrier::BYTES;

    #[inline]
    pub fn new() -> Self {
        Self { base: arch::shared_base(), config: PhantomData }
    }

    /// Sets up the barriers and the ones.
    ///
    /// # Safety
    /// Every thread calls it first, and then the CTA synchronises.
    #[inline]
    pub unsafe fn init(&self) {
        let consumer_warps = C::VARIANT.warps;
        let (loading_warps, loading_lanes) = if C::VARIANT.gathers { (5, 64) } else { (3, 1) };
        // The stepwise loop releases its stages by lane.
        let releases = if C::VARIANT.blocks == 2 { 32 } else { 1 };
        if arch::thread_idx() == 0 {
            self.keys().init(loading_lanes, releases * consumer_warps);
            self.values().init(loading_lanes, releases * consumer_warps);
            for group in 0..C::VARIANT.groups() {
                self.queries(group).init(1, releases * 4);
            }
            for group in 0..Self::OUTPUT_PIPELINES {
                Self::outputs(group).init(Warpgroup::THREADS, 1);
            }
            // The loading warps follow the queue too.
            self.jobs().init(1, 32 * (consumer_warps + loading_warps));
            self.fixup().init();
        }
        for stage in 0..if Self::IS_WIDENED { Self::STAGES } else { 0 } {
            let stage = self.values().stage(stage);
            if C::IS_FP8 {
                for panel in 0..TransposedTile::<C>::PANELS {
                    OnesTile::<C>::at(Self::transposed(stage).row(panel, C::ValueDim::N as u32))
                        .fill_with_ones(threads::<C>());
                }
            } else {
                OnesPanel::<C>::at(stage + ValueTile::<C>::BYTES).fill_with_ones(threads::<C>());
            }
        }
        if Self::HAS_ONES_TILE {
            Self::ones().fill_with_ones(threads::<C>());
        }
        arch::fence_async_proxy();
    }

    #[inline]
    pub fn ones() -> OnesTile<C> {
        Shared::at(arch::shared_base() + Self::ONES)
    }

    /// The e4m3 values in a stage.
    #[inline]
    pub fn transposed(stage: u32) -> TransposedTile<C> {
        Shared::with_spare_rows(stage, 8 * Self::IS_WIDENED as u32)
    }

    /// The stage for the bias of the warp whose rows start at `first_row`.
    #[inline]
    pub fn bias(first_row: u32) -> BiasTile<C> {
        BiasTile::<C>::of(arch::shared_base() + Self::BIAS, first_row)
    }

    /// Where the warp whose rows start at `first_row` turns its output around, if the variant has room for that.
    #[inline]
    pub fn scratch(first_row: u32) -> Option<u32> {
        let first = if Self::SHARES_SCRATCH { Self::VALUES + ValueTile::<C>::BYTES } else { Self::SCRATCH };
        (C::IS_HOPPER && (Self::SHARES_SCRATCH || Self::HAS_SCRATCH))
            .then(|| arch::shared_base() + first + first_row / 16 * GlobalRows::SCRATCH_BYTES)
    }

    /// The part of [`Room::Common`] for the warp whose rows start at `first_row`.
    #[inline]
    pub fn common_room(first_row: u32) -> u32 {
        arch::shared_base() + Self::COMMON_ROOM + first_row % 64 / 16 * OutputTile::<C, N<16>>::BYTES
    }

    /// A consumer thread's part of the second level.
    #[inline]
    pub fn second_level(zero: u32) -> SecondLevel<C> {
        SecondLevel::at(arch::shared_base() + Self::SECOND_LEVEL, arch::thread_idx() - Warpgroup::THREADS, zero)
    }

    #[inline]
    pub fn keys(&self) -> Pipeline {
        Pipeline::at(0, KeyTile::<C>::BYTES, Self::STAGES, Self::KEY_BARRIERS)
    }

    #[inline]
    pub fn values(&self) -> Pipeline {
        Pipeline::at(Self::VALUES, Self::VALUE_STAGE, Self::STAGES, Self::VALUE_BARRIERS)
    }

    #[inline]
    pub fn queries(&self, group: u32) -> Pipeline {
        let first = Self::QUERIES + group * Self::QUERY_STAGES * QueryTile::<C>::BYTES;
        let barriers = Self::QUERY_BARRIERS + group * Pipeline::barrier_bytes(Self::QUERY_STAGES);
        Pipeline::at(first, QueryTile::<C>::BYTES, Self::QUERY_STAGES, barriers)
    }

    #[inline]
    pub fn outputs(group: u32) -> Pipeline {
        let stage = Self::OUTPUTS + group * Self::OUTPUT_PIPELINE;
        Pipeline::at(stage, staging::STAGE_BYTES, 1, stage + staging::STAGE_BYTES)
    }

    #[inline]
    pub fn jobs(&self) -> Pipeline {
        Pipeline::at(Self::JOBS, queue::SLOT_BYTES, queue::SLOTS, Self::JOB_BARRIERS)
    }

    #[inline]
    pub fn fixup(&self) -> FixupBarrier {
        FixupBarrier::new(self.base + Self::FIXUP)
    }
}
