//! The queue by which one warp of a persistent CTA runs the tile scheduler and tells the others what to work on.

use super::{Schedule, TileScheduler};
use crate::arch;
use crate::mask::KeyBlocks;
use crate::tile::{Consumer, Pipeline, Producer, Warpgroup, uniform};
use crate::work::WorkTile;

/// The consumers hold two slots between tiles, while the scheduler fills a third.
pub const SLOTS: u32 = 4;
pub const SLOT_BYTES: u32 = WorkTile::BYTES;

/// A tile and the blocks of keys that it visits, at least one.
pub struct Job {
    pub tile: WorkTile,
    pub blocks: KeyBlocks,
}

/// The next tile is fetched when this many blocks are left to load: early enough for its first loads to reach L2, and
/// late enough to balance the CTAs.
const FETCH_AHEAD: u32 = 2;
const REQUEST_BARRIER: u32 = Warpgroup::FIRST_FREE_BARRIER;

impl Job {
    /// Asks for the next job if `block` is the one for it.
    ///
    /// # Safety
    /// One converged warp calls it once for each of the job's blocks.
    #[inline]
    pub unsafe fn request_next_at(&self, block: u32) {
        if block == self.blocks.before_last(FETCH_AHEAD) {
            arch::barrier_arrive(REQUEST_BARRIER, 64);
        }
    }

    /// As [`Self::request_next_at`], for a tile that visits each block in so many `heads`.
    ///
    /// # Safety
    /// One converged warp calls it once for each head of each block.
    #[inline]
    pub unsafe fn request_next_in_heads(&self, block: u32, head: u32, heads: u32) {
        let left = (block - self.blocks.last() + 1) * heads - head;
        if left == (self.blocks.count() * heads).min(FETCH_AHEAD + 1) {
            arch::barrier_arrive(REQUEST_BARRIER, 64);
        }
    }
}

/// The main loop of the tile scheduler's warp. `plan` gives a tile's job and its [notes](WorkTile::store), or None if
/// there is nothing to do.
///
/// # Safety
/// The warp is converged, the pipeline is initialised, and the schedule's counter and lists are valid.
#[inline]
pub unsafe fn run_scheduler(
    mut scheduler: TileScheduler,
    (schedule, is_custom): (&Schedule, bool),
    pipeline: Pipeline,
    mut plan: impl FnMut(WorkTile) -> Option<(Job, [u32; 2])>,
) {
    let mut slots = Producer::new(pipeline);
    while let Some(tile) = scheduler.next(schedule, is_custom) {
        let Some((Job { tile, blocks }, notes)) = plan(tile) else { continue };
        let slot = slots.acquire();
        if arch::elect_one() {
            tile.store(slot.address, blocks.words(), notes);
            slot.publish();
        }
        arch::barrier_sync(REQUEST_BARRIER, 64);
    }
    let slot = slots.acquire();
    if arch::elect_one() {
        arch::store_shared_x4(slot.address, [0; 4]);
        slot.publish();
    }
}

/// A warp's end of the queue. Its methods need a converged warp and an initialised pipeline.
///
/// A warp has *seen* a job once [`Self::has_job`] has waited for it, in this warp or in one that it has since waited for.
pub struct Receiver(Consumer);

impl Receiver {
    #[inline]
    pub fn new(pipeline: Pipeline) -> Self {
        Self(Consumer::new(pipeline))
    }

    /// Whether there is a job `ahead` places after the current one.
    ///
    /// # Safety
    /// See the type. `ahead` is 0, or 1 if there is a current job.
    #[inline]
    pub unsafe fn has_job(&self, ahead: u32) -> bool {
        uniform(arch::load_shared_x4(self.0.wait_ahead(ahead))[1]) != 0
    }

    /// Whether there is a next job, without waiting for it again.
    ///
    /// # Safety
    /// See the type. The warp has seen that job, or that there is none.
    #[inline]
    pub unsafe fn had_next_job(&self) -> bool {
        uniform(arch::load_shared_x4(self.0.stage_ahead(1))[1]) != 0
    }

    /// The current job.
    ///
    /// # Safety
    /// See the type. The warp has seen the current job.
    #[inline]
    pub unsafe fn job(&self) -> Job {
        self.job_ahead(0)
    }

    /// The job `ahead` places after the current one.
    ///
    /// # Safety
    /// See the type. The warp has seen it.
    #[inline]
    pub unsafe fn job_ahead(&self, ahead: u32) -> Job {
        let (tile, words) = WorkTile::load(self.0.stage_ahead(ahead));
        Job { tile, blocks: KeyBlocks::from_words(words.map(|word| uniform(word))) }
    }

    /// Where the next job's tile is.
    ///
    /// # Safety
    /// See the type. The warp has seen that job.
    #[inline]
    pub unsafe fn next_tile_address(&self) -> u32 {
        self.0.stage_ahead(1)
    }

    /// Where the current job's tile stays until [`Self::advance`].
    ///
    /// # Safety
    /// See the type. The warp has seen the current job.
    #[inline]
    pub unsafe fn tile_address(&self) -> u32 {
        self.0.stage()
    }

    /// Moves on to the next job.
    ///
    /// # Safety
    /// See the type. There is a current job.
    #[inline]
    pub unsafe fn advance(&mut self) {
        self.0.release_by_lane();
    }
}
