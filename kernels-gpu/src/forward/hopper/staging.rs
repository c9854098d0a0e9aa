//! Storing the output by TMA.
//!
//! A tile's end is a chain of latencies, through which the tensor cores idle. So a consumer warp only leaves its rows in
//! a [`Room`] of shared memory. The warp that loads the queries stores them while the consumer starts its next tile.
//!
//! Each warpgroup has a pipeline of one stage for this, which tells where each of its warps has left its rows.

use super::Layout;
use crate::arch;
use crate::config::{Config, Room};
use crate::forward::{Wide, epilogue::Numbers};
use crate::mask::KeyBlocks;
use crate::params::Maps;
use crate::tile::{N, Shared, lane, uniform};
use crate::work::SharedRows;
use core::marker::PhantomData;
use core::mem::offset_of;

/// A stage holds the address of each warp's rows, or 0 if the warp has stored them itself.
pub const STAGE_BYTES: u32 = 16;

/// `R` rows of the output.
pub type OutputTile<C, R> = Shared<Wide<C>, R, <C as Config>::ValueDim>;

/// One warp's end of the pipelines. Every method needs a converged warp and an initialised layout.
pub struct Staging<C> {
    /// The tiles that have gone through.
    count: u32,
    config: PhantomData<C>,
}

impl<C: Config> Staging<C> {
    #[inline]
    pub fn new() -> Self {
        Self { count: 0, config: PhantomData }
    }

    /// Whether a tile that visits these `blocks` goes through the pipelines. After a tile of one block, the next
    /// queries could not wait for its store.
    #[inline]
    pub fn takes(blocks: KeyBlocks) -> bool {
        C::VARIANT.room.is_some() && blocks.count() > 1
    }

    /// Waits until TMA has read what was last left in the room of the warp whose rows start at `first_row`.
    #[inline]
    pub unsafe fn wait_for_room(&self, first_row: u32) {
        let group = first_row / 64;
        match C::VARIANT.room {
            Some(Room::Common) => Layout::<C>::outputs(1 - group).wait_until_empty(self.count + group),
            _ => Layout::<C>::outputs(group).wait_until_empty(self.count),
        };
    }

    /// Leaves a warp's `numbers` in its `room`, or tells that it has stored them itself.
    ///
    /// # Safety
    /// Each consumer warp calls it once for each tile that this [takes](Self::takes). If it leaves numbers, all of
    /// its rows exist, and it has not written them to the output tensor and will not read them there.
    #[inline]
    pub unsafe fn leave(&mut self, numbers: &Numbers<C>, room: Option<u32>, first_row: u32) {
        self.wait_for_room(first_row);
        let stage = Layout::<C>::outputs(first_row / 64).empty_stage(self.count);
        if let Some(room) = room {
            arch::sync_warp();
            Self::rows_in(room).store_rows(0, numbers, 0);
        }
        arch::store_shared(stage.address + first_row % 64 / 4, room.unwrap_or(0), lane() == 0);
        stage.publish();
        self.count += 1;
    }

    /// Stores what the consumers leave of a tile, and frees their rooms.
    ///
    /// # Safety
    /// One warp calls it once for each tile that this [takes](Self::takes). The tile is at `tile_address`, and the
    /// maps are at `address`.
    #[inline]
    pub unsafe fn store(&mut self, tile_address: u32, address: u64) {
        let mut first = 0;
        while first < C::VARIANT.queries() as u32 {
            let pipeline = Layout::<C>::outputs(first / 64);
            let stage = pipeline.wait_until_full(self.count);
            arch::fence_async_proxy();
            loop {
                let room = uniform(arch::load_shared(stage + first % 64 / 4));
                let rows = SharedRows { address: tile_address, first }.load();
                let (sequence, query) = (&rows.tile.sequence, rows.query(0));
                if room != 0 && arch::elect_one() {
                    for panel in 0..OutputTile::<C, N<16>>::PANELS {
                        let column = panel * OutputTile::<C, N<16>>::PANEL_COLUMNS;
                        let at = [column, query.head, sequence.first_query + query.token, sequence.batch, 0];
                        let map = address + offset_of!(Maps, out) as u64;
                        arch::tma_store(map, at.map(|x| x as i32), Self::rows_in(room).row(panel, 0));
                    }
                    arch::bulk_commit();
                }
                first = arch::opaque(first + 16);
                if first.is_multiple_of(64) {
                    break;
                }
            }
            arch::bulk_wait_for_reads();
            arch::sync_warp();
            pipeline.release_if(self.count, true);
        }
        self.count += 1;
    }

    #[inline]
    fn rows_in(room: u32) -> OutputTile<C, N<16>> {
        match C::VARIANT.room {
            Some(Room::Queries) => OutputTile::<C, N<64>>::at(room).part(0),
            _ => Shared::at(room),
        }
    }
}
