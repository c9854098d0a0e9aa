//! Where everything is in a pass's shared memory.

use super::GROUPS;
use crate::arch;
use crate::backward::{Config, side::Side, stats::BlockStats};
use crate::schedule::queue;
use crate::tile::{FixupBarrier, N, Pipeline, Warpgroup};
use core::marker::PhantomData;

pub type Stationary<C> = Side<C, N<64>>;
pub type Streamed<C> = Side<C, <C as Config>::Block>;

/// The pipelines of a CTA: the streamed blocks, each warpgroup's stationary rows, and the tiles to work on.
pub struct Layout<C>(PhantomData<C>);

impl<C: Config> Layout<C> {
    const STREAMED_STAGE: u32 =
        Streamed::<C>::BYTES + if C::PASS.is_over_keys() { BlockStats::bytes::<C::Block>() } else { 0 };
    pub const STATIONARY_STAGE: u32 = Stationary::<C>::STATIONARY_BYTES;

    const STATIONARY: u32 = C::PASS.stages * Self::STREAMED_STAGE;
    const JOBS: u32 = Self::STATIONARY + GROUPS * C::PASS.stationary_stages * Self::STATIONARY_STAGE;
    const STREAMED_BARRIERS: u32 = Self::JOBS + queue::SLOTS * queue::SLOT_BYTES;
    const STATIONARY_BARRIERS: u32 = Self::STREAMED_BARRIERS + Pipeline::barrier_bytes(C::PASS.stages);
    const JOB_BARRIERS: u32 = Self::STATIONARY_BARRIERS + GROUPS * Pipeline::barrier_bytes(C::PASS.stationary_stages);
    const FIXUP: u32 = Self::JOB_BARRIERS + Pipeline::barrier_bytes(queue::SLOTS);
    pub const BYTES: u32 = Self::FIXUP + FixupBarrier::BYTES;

    /// Sets up the barriers.
    ///
    /// # Safety
    /// Every thread calls it first, and then the CTA synchronises.
    #[inline]
    pub unsafe fn init() {
        // In a pass over keys, a separate warp loads the row statistics.
        let (stats, threads) = (C::PASS.is_over_keys() as u32, GROUPS * Warpgroup::THREADS);
        if arch::thread_idx() == 0 {
            Self::streamed().init(1 + 32 * stats, threads);
            for group in 0..GROUPS {
                Self::stationary(group).init(1, Warpgroup::THREADS);
            }
            Self::jobs().init(1, threads + 32 * (2 + stats));
            Self::fixup().init();
        }
        arch::fence_async_proxy();
    }

    #[inline]
    pub fn streamed() -> Pipeline {
        Pipeline::at(0, Self::STREAMED_STAGE, C::PASS.stages, Self::STREAMED_BARRIERS)
    }

    #[inline]
    pub fn stationary(group: u32) -> Pipeline {
        let stages = C::PASS.stationary_stages;
        let barriers = Self::STATIONARY_BARRIERS + group * Pipeline::barrier_bytes(stages);
        Pipeline::at(
            Self::STATIONARY + group * stages * Self::STATIONARY_STAGE,
            Self::STATIONARY_STAGE,
            stages,
            barriers,
        )
    }

    #[inline]
    pub fn jobs() -> Pipeline {
        Pipeline::at(Self::JOBS, queue::SLOT_BYTES, queue::SLOTS, Self::JOB_BARRIERS)
    }

    #[inline]
    pub fn fixup() -> FixupBarrier {
        FixupBarrier::new(arch::shared_base() + Self::FIXUP)
    }

    /// The row statistics in a stage of streamed queries.
    #[inline]
    pub fn block_stats(stage: u32) -> BlockStats {
        BlockStats(stage + Streamed::<C>::BYTES)
    }
}
