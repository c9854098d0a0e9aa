//! A block of keys or values as TMA boxes: one for each panel, or in a paged cache for each panel of each part of a
//! page.
//!
//! Every function needs a converged warp, and the tensors and maps that the parameters describe.

use crate::arch;
use crate::params::Forward;
use crate::tile::{EmptyStage, Extent, Shared, Storage, lane};
use crate::work::{Slot, WorkTile};

/// Where the boxes of one block of keys or values are. Each lane looks up one, before there is a stage to wait for.
pub struct Boxes<'a> {
    params: &'a Forward,
    tile: &'a WorkTile,
    start: u32,
    own: Slot,
}

impl<'a> Boxes<'a> {
    #[inline]
    pub unsafe fn of<R: Extent>(params: &'a Forward, tile: &'a WorkTile, block: u32) -> Self {
        let start = block * R::N as u32;
        Self { params, tile, start, own: Self::look_up(params, tile, start) }
    }

    #[inline]
    unsafe fn look_up(params: &Forward, tile: &WorkTile, first: u32) -> Slot {
        params.schedule.cache.slot(&tile.sequence, first + lane() * params.box_keys)
    }

    /// Starts copying the block into `stage`.
    #[inline]
    pub unsafe fn copy<E: Storage, R: Extent, W: Extent>(
        &self,
        map: u64,
        stage: EmptyStage,
        tile_at: impl Fn(u32) -> Shared<E, R, W>,
    ) {
        if arch::elect_one() {
            stage.expect(Shared::<E, R, W>::BYTES);
        }
        self.copy_columns(map, 0, tile_at(stage.address), stage.barrier);
    }

    /// Starts copying the columns from the `first`. The `barrier` expects their bytes.
    #[inline]
    pub unsafe fn copy_columns<E: Storage, R: Extent, W: Extent>(
        &self,
        map: u64,
        first: u32,
        to: Shared<E, R, W>,
        barrier: u32,
    ) {
        self.for_each::<E, R, W>(first, |at, panel, row| arch::tma_load(to.row(panel, row), map, at, barrier));
    }

    /// Brings the block into L2.
    #[inline]
    pub unsafe fn prefetch<E: Storage, R: Extent, W: Extent>(&self, map: u64) {
        self.for_each::<E, R, W>(0, |at, _, _| arch::tma_prefetch(map, at));
    }

    /// Calls `visit(coordinates, panel, first row)` in one lane.
    #[inline]
    unsafe fn for_each<E: Storage, R: Extent, W: Extent>(&self, first: u32, visit: impl Fn([i32; 5], u32, u32)) {
        let (panels, columns) = (Shared::<E, R, W>::PANELS, Shared::<E, R, W>::PANEL_COLUMNS);
        let (mut own, mut row, mut holder) = (self.own, 0, 0);
        while row < R::N as u32 {
            if holder == 32 {
                (own, holder) = (Self::look_up(self.params, self.tile, self.start + row), 0);
            }
            let [token, page] = [own.row, own.page].map(|coordinate| arch::shuffle(coordinate, holder));
            if arch::elect_one() {
                for panel in 0..panels {
                    visit([first + panel * columns, self.tile.kv_head, token, page, 0].map(|x| x as i32), panel, row);
                }
            }
            (row, holder) = (row + self.params.box_keys, holder + 1);
        }
    }
}
