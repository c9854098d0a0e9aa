//! Storing a warp's output by TMA, through shared memory that its tile is done with: the stage of its queries or, in
//! e4m3, the second level.
//!
//! A warp's own stores wait for each other, and for the way to L2. TMA's run while the warp starts its next tile.

use crate::arch;
use crate::config::Config;
use crate::forward::Wide;
use crate::mask::KeyBlocks;
use crate::params::Maps;
use crate::tile::{N, Operand, Shared};
use crate::work::Rows;
use core::mem::offset_of;

/// `R` rows of the output.
type OutputTile<C, R> = Shared<Wide<C>, R, <C as Config>::ValueDim>;

/// Where one warp's output goes.
#[derive(Clone, Copy)]
pub struct Staging<C: Config> {
    tile: OutputTile<C, N<16>>,
    map: u64,
}

impl<C: Config> Staging<C> {
    /// Through the rows of a `stage` of queries that are the warp's own, from `first_row`. The maps are at `address`.
    #[inline]
    pub fn in_stage(stage: u32, first_row: u32, address: u64) -> Self {
        Self::new(OutputTile::<C, N<64>>::at(stage).part(first_row % 64), address)
    }

    /// Through a `room` of the warp's own.
    #[inline]
    pub fn in_room(room: u32, address: u64) -> Self {
        Self::new(Shared::at(room), address)
    }

    #[inline]
    fn new(tile: OutputTile<C, N<16>>, address: u64) -> Self {
        Self { tile, map: address + offset_of!(Maps, out) as u64 }
    }

    /// Whether a tile that visits these `blocks` may use it. Tiles of one block would wait for their queries' stage.
    #[inline]
    pub fn suits(blocks: KeyBlocks) -> bool {
        blocks.count() > 1
    }

    /// Starts storing the `numbers` of these rows.
    ///
    /// # Safety
    /// The warp is converged, it [suits](Self::suits) the tile, and all the rows exist. Nothing else uses their
    /// shared memory until [`Self::wait_for_reads`], or of the output until [`Self::wait`].
    #[inline]
    pub unsafe fn store(self, rows: &Rows, numbers: &Operand<Wide<C>, C::ValueDim>) {
        arch::sync_warp();
        self.tile.store_rows(0, numbers, 0);
        arch::fence_async_proxy();
        arch::sync_warp();
        let (sequence, query) = (&rows.tile.sequence, rows.query(0));
        if arch::elect_one() {
            for panel in 0..OutputTile::<C, N<16>>::PANELS {
                let column = panel * OutputTile::<C, N<16>>::PANEL_COLUMNS;
                let at = [column, query.head, sequence.first_query + query.token, sequence.batch, 0];
                arch::tma_store(self.map, at.map(|x| x as i32), self.tile.row(panel, 0));
            }
            arch::bulk_commit();
        }
    }

    /// Waits until the warp's stores have read shared memory.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn wait_for_reads() {
        arch::bulk_wait_for_reads();
        arch::sync_warp();
    }

    /// Waits until they have written the output too.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn wait() {
        arch::bulk_wait();
        arch::sync_warp();
    }
}
