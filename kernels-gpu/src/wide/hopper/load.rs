//! The four loading warps. Each gathers one part of every other block, and the first also tells the other warpgroups
//! their jobs.

use super::layout::{ExtraColumns, Half, Layout, Whole, store_job};
use crate::arch;
use crate::kernel::Family;
use crate::tile::{Extent, Producer, RowAddresses, Shared};
use crate::wide::jobs::{self, Job};
use crate::wide::keys::{from_column, rows_of, start_of};
use crate::wide::{Config, Params};
use crate::work::SharedRows;

/// # Safety
/// The warp is converged, under the kernel's contract.
#[inline]
pub unsafe fn run<C: Config>(params: &Params, warp: u32) {
    let part = warp % 2;
    let [mut slots, mut stages] = [Layout::<C>::jobs(), Layout::<C>::part(part)].map(Producer::new);
    jobs::for_each::<C>(
        params,
        #[inline(always)]
        |job| {
            announce(warp, &mut slots, Some(&job));
            let rows = Layout::<C>::own_copy(warp);
            job.tile.store_for_warp(rows.address, 0);
            for place in job.blocks.last()..job.blocks.first() + 1 {
                if stages.turn() == warp / 2 {
                    gather::<C>(params, rows, (start_of::<C>(params, place), part), &mut stages);
                } else {
                    stages.skip();
                }
            }
        },
    );
    announce(warp, &mut slots, None);
}

#[inline(always)]
unsafe fn announce(warp: u32, slots: &mut Producer, job: Option<&Job>) {
    if warp == 0 {
        let slot = slots.acquire();
        store_job(slot.address, job);
        slot.publish();
    }
}

/// Fills the next stage with a `part` of the block from `start`.
#[inline(always)]
unsafe fn gather<C: Config>(params: &Params, tile: SharedRows, (start, part): (u32, u32), stages: &mut Producer) {
    let (forward, has_extra) = (params.forward(), C::SHAPE.is_mla && part == 1);
    let (tensor, columns) = match C::SHAPE.is_mla {
        true => from_column(params, forward.cached(1), part * C::Columns::N as u32),
        false => forward.cached(part),
    };
    let rows = rows_of::<C>(params, tile, &tensor, start);
    let extra_rows = if has_extra { rows_of::<C>(params, tile, &forward.k, start) } else { rows };
    let stage = stages.acquire();
    let extra = ExtraColumns::<C>::at(stage.address + Half::<C>::BYTES);
    if has_extra {
        extra.start_gathering(&extra_rows, forward.head_dim, forward.fp8.widens != 0);
    }
    if C::SHAPE.is_mla {
        fill::<C, _>(params, Half::<C>::at(stage.address), &rows, columns);
    } else {
        fill::<C, _>(params, Whole::<C>::at(stage.address), &rows, columns);
    }
    if has_extra && forward.fp8.widens != 0 {
        extra.widen(Family::Sm90, params.forward().zero);
    }
    arch::fence_async_proxy();
    stage.publish();
}

/// Gathers a tile, and waits for all of the warp's copies.
#[inline(always)]
unsafe fn fill<C: Config, W: Extent>(
    params: &Params,
    tile: Shared<C::Element, C::Keys, W>,
    rows: &RowAddresses,
    columns: u32,
) {
    let widens = params.forward().fp8.widens != 0;
    tile.start_gathering(rows, columns, widens);
    arch::cp_async_commit();
    arch::cp_async_wait::<0>();
    if widens {
        tile.widen(Family::Sm90, params.forward().zero);
    }
}
