//! Where everything is in a pass's shared memory.

use super::reduce::REDUCERS;
use crate::arch;
use crate::backward::{Config, bias_bytes, dq_sums, side::Side, stats::BlockStats};
use crate::schedule::queue;
use crate::tile::{Extent, FixupBarrier, N, Pipeline, Shared, Warpgroup};
use core::marker::PhantomData;

pub type Stationary<C> = Side<C, N<64>>;
pub type Streamed<C> = Side<C, <C as Config>::Block>;
/// 64 keys by 64 queries of dS, or by 64 columns of K.
pub type Square<C> = Shared<<C as Config>::Element, N<64>, N<64>>;

/// The pipelines of a CTA: the streamed blocks, each warpgroup's stationary rows, and the tiles to work on. A pass
/// that adds to dQ also has room for dS, and a pipeline for each warpgroup's shares of dQ.
pub struct Layout<C>(PhantomData<C>);

impl<C: Config> Layout<C> {
    const ADDS_DQ: u32 = C::PASS.adds_dq() as u32;
    /// Whether the pass has no room to pad each stage's row statistics.
    const KEEPS_STATS_APART: bool = C::PASS.adds_dq() || C::PASS.is_sliced();
    const STREAMED_STAGE: u32 = Streamed::<C>::BYTES
        + if C::PASS.is_over_keys() && !Self::KEEPS_STATS_APART { BlockStats::bytes::<C::Block>() } else { 0 };
    pub const STATIONARY_STAGE: u32 = Stationary::<C>::STATIONARY_BYTES;
    const DS_SQUARES: u32 = if C::Block::N == 64 { 4 } else { 7 };

    const STATIONARY: u32 = C::PASS.stages * Self::STREAMED_STAGE;
    const DS: u32 = Self::STATIONARY + C::PASS.groups() * C::PASS.stationary_stages * Self::STATIONARY_STAGE;
    const SHARES: u32 = Self::DS + Self::ADDS_DQ * Self::DS_SQUARES * Square::<C>::BYTES;
    const STATS: u32 = Self::SHARES + Self::ADDS_DQ * C::PASS.groups() * dq_sums::CHUNK_BYTES;
    /// The stages for the bias, and then the notes.
    pub const FRAGMENTS: u32 =
        Self::STATS + Self::KEEPS_STATS_APART as u32 * C::PASS.stages * BlockStats::least_bytes::<C::Block>();
    const JOBS: u32 = Self::FRAGMENTS + bias_bytes::<C>() + C::PASS.note_bytes();
    const STREAMED_BARRIERS: u32 = Self::JOBS + queue::SLOTS * queue::SLOT_BYTES;
    const STATIONARY_BARRIERS: u32 = Self::STREAMED_BARRIERS + Pipeline::barrier_bytes(C::PASS.stages);
    const JOB_BARRIERS: u32 =
        Self::STATIONARY_BARRIERS + C::PASS.groups() * Pipeline::barrier_bytes(C::PASS.stationary_stages);
    const SHARE_BARRIERS: u32 = Self::JOB_BARRIERS + Pipeline::barrier_bytes(queue::SLOTS);
    const FIXUP: u32 = Self::SHARE_BARRIERS + Self::ADDS_DQ * C::PASS.groups() * Pipeline::barrier_bytes(2);
    pub const BYTES: u32 = Self::FIXUP + FixupBarrier::BYTES;

    /// Sets up the barriers.
    ///
    /// # Safety
    /// Every thread calls it first, and then the CTA synchronises.
    #[inline]
    pub unsafe fn init() {
        // In a pass over keys, a separate warp loads the row statistics.
        let (stats, threads) = (C::PASS.is_over_keys() as u32, C::PASS.groups() * Warpgroup::THREADS);
        if arch::thread_idx() == 0 {
            Self::streamed().init(1 + 32 * stats, threads);
            for group in 0..C::PASS.groups() {
                Self::stationary(group).init(1, if C::PASS.adds_dq() { threads } else { Warpgroup::THREADS });
                if C::PASS.adds_dq() {
                    Self::shares(group).init(Warpgroup::THREADS, 32);
                }
            }
            Self::jobs().init(1, threads + 32 * (2 + stats + Self::ADDS_DQ * REDUCERS));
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
        if !Self::KEEPS_STATS_APART {
            return BlockStats(stage + Streamed::<C>::BYTES);
        }
        let index = (stage - arch::shared_base()) / Self::STREAMED_STAGE;
        BlockStats(arch::shared_base() + Self::STATS + index * BlockStats::least_bytes::<C::Block>())
    }

    /// The dS of one warpgroup's keys and the `half`th 64 queries, at a `step` of the tile. Steps alternate between two
    /// places, except for the one square that only its writer reads, and before it writes again.
    #[inline]
    pub fn ds(writer: u32, half: u32, step: u32) -> Square<C> {
        let index = ((C::PASS.groups() * half + writer) * 2 + step % 2).min(Self::DS_SQUARES - 1);
        Shared::at(arch::shared_base() + Self::DS + index * Square::<C>::BYTES)
    }

    /// A warpgroup's shares of dQ. Its two stages are the same memory, and each has a warp of its own that empties it.
    #[inline]
    pub fn shares(group: u32) -> Pipeline {
        let barriers = Self::SHARE_BARRIERS + group * Pipeline::barrier_bytes(2);
        Pipeline::at(Self::SHARES + group * dq_sums::CHUNK_BYTES, 0, 2, barriers)
    }
}
