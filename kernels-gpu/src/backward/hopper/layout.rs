//! Where everything is in a pass's shared memory.

use super::GROUPS;
use crate::arch;
use crate::backward::{Config, notes::BlockNotes};
use crate::schedule::queue;
use crate::tile::{Inspection, N, Ring, Shared, Warpgroup};
use core::marker::PhantomData;

pub type OwnTile<C> = Shared<<C as Config>::Element, N<64>, <C as Config>::Dim>;
pub type StreamedTile<C> = Shared<<C as Config>::Element, <C as Config>::Block, <C as Config>::Dim>;

/// The rings of a block: the streamed blocks, each warpgroup's own rows, and the tiles to work on.
pub struct Layout<C>(PhantomData<C>);

impl<C: Config> Layout<C> {
    const STREAMED_STAGE: u32 =
        2 * StreamedTile::<C>::BYTES + if C::PASS.owns_keys() { BlockNotes::bytes::<C::Block>() } else { 0 };
    pub const OWN_STAGE: u32 = C::PASS.own_tensors() * OwnTile::<C>::BYTES;

    const OWN: u32 = C::PASS.stages * Self::STREAMED_STAGE;
    const JOBS: u32 = Self::OWN + GROUPS * C::PASS.own_stages * Self::OWN_STAGE;
    const STREAMED_BARRIERS: u32 = Self::JOBS + queue::SLOTS * queue::SLOT_BYTES;
    const OWN_BARRIERS: u32 = Self::STREAMED_BARRIERS + Ring::barrier_bytes(C::PASS.stages);
    const JOB_BARRIERS: u32 = Self::OWN_BARRIERS + GROUPS * Ring::barrier_bytes(C::PASS.own_stages);
    const INSPECTION: u32 = Self::JOB_BARRIERS + Ring::barrier_bytes(queue::SLOTS);
    pub const BYTES: u32 = Self::INSPECTION + Inspection::BYTES;

    /// Sets up the barriers.
    ///
    /// # Safety
    /// Every thread calls it first, and then the block synchronises.
    #[inline]
    pub unsafe fn init() {
        // Where there are notes, a warp of its own loads them.
        let (notes, threads) = (C::PASS.owns_keys() as u32, GROUPS * Warpgroup::THREADS);
        if arch::thread_idx() == 0 {
            Self::streamed().init(1 + 32 * notes, threads);
            for group in 0..GROUPS {
                Self::own(group).init(1, 4);
            }
            Self::jobs().init(1, threads + 32 * (2 + notes));
            Self::inspection().init();
        }
        arch::fence_async_proxy();
    }

    #[inline]
    pub fn streamed() -> Ring {
        Ring::at(0, Self::STREAMED_STAGE, C::PASS.stages, Self::STREAMED_BARRIERS)
    }

    #[inline]
    pub fn own(group: u32) -> Ring {
        let stages = C::PASS.own_stages;
        let barriers = Self::OWN_BARRIERS + group * Ring::barrier_bytes(stages);
        Ring::at(Self::OWN + group * stages * Self::OWN_STAGE, Self::OWN_STAGE, stages, barriers)
    }

    #[inline]
    pub fn jobs() -> Ring {
        Ring::at(Self::JOBS, queue::SLOT_BYTES, queue::SLOTS, Self::JOB_BARRIERS)
    }

    #[inline]
    pub fn inspection() -> Inspection {
        Inspection::new(arch::shared_base() + Self::INSPECTION)
    }

    #[inline]
    pub fn streamed_tiles(stage: u32) -> ([StreamedTile<C>; 2], BlockNotes) {
        let at = |index: u32| stage + index * StreamedTile::<C>::BYTES;
        ([Shared::at(at(0)), Shared::at(at(1))], BlockNotes(at(2)))
    }

    #[inline]
    pub fn own_tiles(stage: u32) -> [OwnTile<C>; 2] {
        [Shared::at(stage), Shared::at(stage + OwnTile::<C>::BYTES)]
    }
}
