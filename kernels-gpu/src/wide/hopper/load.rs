//! The four loading warps. Two share each part of a block, and the first also tells the other warpgroups their jobs.
//!
//! TMA copies a block where it can. Otherwise each warp gathers half of its rows. A block that ends its sequence
//! is always gathered, since the rows past the end must be zeros.

use super::layout::{ExtraColumns, Half, Layout, Whole, store_job};
use crate::arch;
use crate::boxes::Boxes;
use crate::kernel::Family;
use crate::params::TensorMap;
use crate::tile::{Consumer, EmptyStage, Extent, Producer, Shared, uniform};
use crate::wide::jobs::{self, Job};
use crate::wide::keys::{Lookup, from_column, start_of};
use crate::wide::{Config, Params};
use crate::work::{SharedRows, WorkTile};
use core::mem::offset_of;

/// What one warp loads of each block.
#[derive(Clone, Copy)]
struct Share {
    part: u32,
    first_row: u32,
}

impl Share {
    #[inline]
    fn of<C: Config>(warp: u32) -> Self {
        Self { part: warp % 2, first_row: warp / 2 * C::HalfKeys::N as u32 }
    }

    #[inline]
    fn rows<C: Config, W: Extent>(self, tile: Shared<C::Element, C::Keys, W>) -> Shared<C::Element, C::HalfKeys, W> {
        tile.part(self.first_row)
    }

    #[inline]
    fn has_extra<C: Config>(self) -> bool {
        C::SHAPE.is_mla && self.part == 1
    }
}

/// # Safety
/// The warp is converged, under the kernel's contract, and the parameters are at `address`.
#[inline]
pub unsafe fn run<C: Config>(params: &Params, address: u64, warp: u32) {
    let [mut slots, mut stages] = [Layout::<C>::jobs(), Layout::<C>::part(warp % 2)].map(Producer::new);
    jobs::for_each::<C>(
        params,
        #[inline(always)]
        |job| {
            announce(warp, &mut slots, Some(&job));
            load::<C>(params, address, &job, warp, &mut stages);
        },
    );
    announce(warp, &mut slots, None);
    arch::cp_async_commit();
    arch::cp_async_wait::<0>();
}

/// The address of the next stage, once a wgmma may read it.
///
/// # Safety
/// As [`Consumer::wait`].
#[inline(always)]
pub unsafe fn wait_for_keys(params: &Params, stages: &Consumer) -> u32 {
    let stage = stages.wait();
    if params.gathers_all() {
        arch::fence_async_proxy();
    }
    stage
}

#[inline(always)]
unsafe fn announce(warp: u32, slots: &mut Producer, job: Option<&Job>) {
    if warp == 0 {
        let slot = slots.acquire();
        store_job(slot.address, job);
        slot.publish();
    }
}

#[inline(always)]
unsafe fn load<C: Config>(params: &Params, address: u64, job: &Job, warp: u32, stages: &mut Producer) {
    let (tile, keys, last) = (Layout::<C>::own_copy(warp), uniform(job.tile.sequence.keys), job.blocks.first());
    job.tile.store_for_warp(tile.address, 0);
    // With stages to spare, a block of e4m3 is widened while the next is on its way.
    let (overlaps, mut before) =
        (C::SHAPE.stages > 2 && params.forward().fp8.widens != 0, EmptyStage { address: 0, barrier: 0 });
    let mut ahead = Lookup::default();
    for place in job.blocks.last()..last + 1 {
        // The zero keeps what follows from the share from holding registers between blocks.
        let (share, start) =
            (Share::of::<C>(warp + uniform(WorkTile::opaque_zero(tile.address))), start_of::<C>(params, place));
        if (params.forward().box_keys != 0) & (start + C::Keys::N as u32 <= keys) {
            copy::<C>(params, address, (tile, start), share, stages);
            continue;
        }
        let look_up = |start: u32| Lookup::of::<C::HalfKeys>(params, tile, start + share.first_row);
        let lookup = if params.gathers_all() & (place != job.blocks.last()) { ahead } else { look_up(start) };
        ahead = look_up(start_of::<C>(params, last.min(place + 1)));
        let stage = start_gathering::<C>(params, (tile, start, lookup), share, stages);
        if params.gathers_all() & (params.forward().fp8.widens == 0) {
            stage.publish_copies();
            continue;
        }
        arch::cp_async_commit();
        if overlaps & (place != job.blocks.last()) {
            arch::cp_async_wait::<1>();
            finish_gathering::<C>(params, share, before);
        }
        if !overlaps | (place == last) {
            arch::cp_async_wait::<0>();
            finish_gathering::<C>(params, share, stage);
        }
        before = stage;
    }
}

/// Has TMA fill the next stage with a part of the block from `start`. One of the part's warps does it for both.
#[inline(always)]
unsafe fn copy<C: Config>(
    params: &Params,
    address: u64,
    (tile, start): (SharedRows, u32),
    share: Share,
    stages: &mut Producer,
) {
    if share.first_row != 0 {
        return stages.acquire().publish();
    }
    let [k, v] = [0, 1].map(|i| address + (offset_of!(Params, maps) + i * size_of::<TensorMap>()) as u64);
    let tile = tile.load().tile;
    let (boxes, stage) = (Boxes::of::<C::Keys>(params.forward(), &tile, start / C::Keys::N as u32), stages.acquire());
    stage.expect(Layout::<C>::part_bytes(share.part) / 32);
    if C::SHAPE.is_mla {
        boxes.copy_columns(v, share.part * C::Columns::N as u32, Half::<C>::at(stage.address), stage.barrier);
    } else {
        boxes.copy_columns(if share.part == 0 { k } else { v }, 0, Whole::<C>::at(stage.address), stage.barrier);
    }
    if share.has_extra::<C>() {
        boxes.copy_columns(k, 0, extra_columns::<C>(stage), stage.barrier);
    }
}

/// Starts filling the next stage with a `share` of the block from `start`.
#[inline(always)]
unsafe fn start_gathering<C: Config>(
    params: &Params,
    (tile, start, lookup): (SharedRows, u32, Lookup),
    share: Share,
    stages: &mut Producer,
) -> EmptyStage {
    let (forward, start) = (params.forward(), start + share.first_row);
    let (tensor, columns) = match C::SHAPE.is_mla {
        true => from_column(params, forward.cached(1), share.part * C::Columns::N as u32),
        false => forward.cached(share.part),
    };
    let rows = lookup.rows::<C::HalfKeys>(params, tile, &tensor, start);
    let extra_rows =
        if share.has_extra::<C>() { lookup.rows::<C::HalfKeys>(params, tile, &forward.k, start) } else { rows };
    let (stage, widens) = (stages.acquire(), forward.fp8.widens != 0);
    if share.has_extra::<C>() {
        share.rows::<C, _>(extra_columns::<C>(stage)).start_gathering(&extra_rows, forward.head_dim, widens);
    }
    if C::SHAPE.is_mla {
        share.rows::<C, _>(Half::<C>::at(stage.address)).start_gathering(&rows, columns, widens);
    } else {
        share.rows::<C, _>(Whole::<C>::at(stage.address)).start_gathering(&rows, columns, widens);
    }
    stage
}

/// Hands over a stage whose copies have been waited for.
#[inline(always)]
unsafe fn finish_gathering<C: Config>(params: &Params, share: Share, stage: EmptyStage) {
    let zero = params.forward().zero;
    if params.forward().fp8.widens != 0 {
        if C::SHAPE.is_mla {
            share.rows::<C, _>(Half::<C>::at(stage.address)).widen(Family::Sm90, zero);
        } else {
            share.rows::<C, _>(Whole::<C>::at(stage.address)).widen(Family::Sm90, zero);
        }
        if share.has_extra::<C>() {
            share.rows::<C, _>(extra_columns::<C>(stage)).widen(Family::Sm90, zero);
        }
    } else {
        arch::fence_async_proxy();
    }
    stage.publish();
}

#[inline]
fn extra_columns<C: Config>(stage: EmptyStage) -> ExtraColumns<C> {
    ExtraColumns::<C>::at(stage.address + Half::<C>::BYTES)
}
