//! The loading warps. Each function is all that one warp does, and needs that warp converged, the layout
//! initialised and the maps at `address`.

use super::Staging;
use super::layout::{KeyTile, Layout, QueryTile, TransposedTile, ValueTile};
use crate::arch;
use crate::boxes::Boxes;
use crate::config::Config;
use crate::forward::{Wide, block_at};
use crate::kernel::Family;
use crate::params::{Forward, Maps};
use crate::schedule::queue::{Job, Receiver};
use crate::tile::{Extent, Half, Producer, RowAddresses, any, lane, uniform};
use crate::work::WorkTile;
use core::mem::offset_of;

/// Loads the keys.
#[inline]
pub unsafe fn keys<C: Config>(params: &Forward, address: u64, layout: &Layout<C>) {
    let (mut jobs, mut stages) = (Receiver::new(layout.jobs()), Producer::new(layout.keys()));
    while jobs.has_job(0) {
        let job = jobs.job();
        for block in job.blocks.iter() {
            let boxes = Boxes::of::<C::Keys>(params, &job.tile, block_at::<C>(params, block));
            let stage = stages.acquire();
            job.request_next_at(block);
            boxes.copy(address + offset_of!(Maps, k) as u64, stage, KeyTile::<C>::at);
        }
        jobs.advance();
    }
}

/// Loads the values. Rows past a sequence's end must become zeros, since a P of zero would not cancel a NaN.
#[inline]
pub unsafe fn values<C: Config>(params: &Forward, address: u64, layout: &Layout<C>) {
    let (mut jobs, mut stages) = (Receiver::new(layout.jobs()), Producer::new(layout.values()));
    let (map, mut fixup) = (address + offset_of!(Maps, v) as u64, layout.fixup());
    while jobs.has_job(0) {
        let Job { tile, blocks } = jobs.job();
        let (first_key, keys) = (tile.sequence.first_key, uniform(tile.sequence.keys));
        // Past the tensor's own end, TMA writes zeros.
        let is_followed = any((first_key + keys != params.schedule.seqlen_k) | (keys == 0));
        for block in blocks.iter() {
            let block = block_at::<C>(params, block);
            let boxes = Boxes::of::<C::Keys>(params, &tile, block);
            let (stage, rows) = (stages.acquire(), keys - block * C::Keys::N as u32);
            let copy = |stage| boxes.copy(map, stage, ValueTile::<C>::at);
            if is_followed && rows < C::Keys::N as u32 {
                fixup.fill(stage, copy, || ValueTile::<C>::at(stage.address).clear_from(rows));
            } else {
                copy(stage);
            }
        }
        jobs.advance();
    }
}

/// Gathers half of each block of the keys or of the values, as the `warp`th of four. Sharing a block shortens the time
/// from a stage's release until it is full again.
#[inline]
pub unsafe fn gathered<C: Config>(params: &Forward, layout: &Layout<C>, warp: u32) {
    let (which, widens, first) = (warp % 2, params.fp8.widens != 0, warp / 2 * Half::<C::Keys>::N as u32);
    let mut jobs = Receiver::new(layout.jobs());
    let mut stages = Producer::new(if which == 0 { layout.keys() } else { layout.values() });
    while jobs.has_job(0) {
        for block in jobs.job().blocks.iter() {
            let (job, (tensor, columns)) = (jobs.job(), params.cached(which));
            let start = block_at::<C>(params, block) * C::Keys::N as u32 + first;
            let address = |_, row| job.tile.key_address_or_zero(&params.schedule.cache, &tensor, start + row);
            let rows = RowAddresses::new::<Half<C::Keys>>(arch::opaque(lane()), address);
            let stage = stages.acquire();
            if warp == 0 {
                job.request_next_at(block);
            }
            let tile = KeyTile::<C>::at(stage.address).cast::<Wide<C>>().part::<Half<C::Keys>>(first);
            tile.start_gathering(&rows, columns, widens);
            arch::cp_async_commit();
            arch::cp_async_wait::<0>();
            if widens {
                tile.widen(Family::Sm90, params.zero);
            }
            arch::fence_async_proxy();
            stage.publish();
        }
        jobs.advance();
    }
}

/// Loads e4m3 values, which are [transposed](crate::transpose) and padded already.
#[inline]
pub unsafe fn transposed_values<C: Config>(params: &Forward, address: u64, layout: &Layout<C>) {
    let (mut jobs, mut stages) = (Receiver::new(layout.jobs()), Producer::new(layout.values()));
    while jobs.has_job(0) {
        let Job { tile, blocks } = jobs.job();
        for block in blocks.iter() {
            let stage = stages.acquire();
            if arch::elect_one() {
                stage.expect(TransposedTile::<C>::BYTES);
                for_each_transposed::<C>(params, &tile, block, |at, panel| {
                    let to = Layout::<C>::transposed(stage.address).row(panel, 0);
                    arch::tma_load(to, address + offset_of!(Maps, v) as u64, at, stage.barrier)
                });
            }
        }
        jobs.advance();
    }
}

/// Calls `visit(coordinates, panel)` for the boxes of a block of transposed values.
#[inline]
fn for_each_transposed<C: Config>(params: &Forward, tile: &WorkTile, block: u32, visit: impl Fn([i32; 5], u32)) {
    let slot = params.fp8.slots.first(&tile.sequence, C::Keys::N as u32) + block;
    for panel in 0..TransposedTile::<C>::PANELS {
        visit([panel * TransposedTile::<C>::PANEL_COLUMNS, tile.kv_head, 0, slot, 0].map(|x| x as i32), panel);
    }
}

/// Loads the queries, and stores the output that the consumers [leave](Staging) to it.
#[inline]
pub unsafe fn queries_and_output<C: Config>(address: u64, layout: &Layout<C>) {
    let (mut jobs, mut staging) = (Receiver::new(layout.jobs()), Staging::<C>::new());
    let mut pipelines = [0, 1, 2].map(|group| Producer::new(layout.queries(group)));
    // A tile's queries come before the last tile's output.
    let mut ahead = 0;
    loop {
        let more = jobs.has_job(ahead);
        if more {
            queries::<C>(address, &jobs.job_ahead(ahead).tile, &mut pipelines);
        }
        if ahead == 1 {
            if Staging::<C>::takes(jobs.job().blocks) {
                staging.store(jobs.tile_address(), address);
            }
            jobs.advance();
        }
        if !more {
            return arch::bulk_wait();
        }
        ahead = arch::opaque(1);
    }
}

/// Loads each warpgroup's queries into its pipeline.
#[inline]
unsafe fn queries<C: Config>(address: u64, tile: &WorkTile, pipelines: &mut [Producer; 3]) {
    for group in 0..C::VARIANT.groups() {
        let stage = pipelines[group as usize].acquire();
        if arch::elect_one() {
            stage.expect(QueryTile::<C>::BYTES);
            for panel in 0..QueryTile::<C>::PANELS {
                let (to, at) = (QueryTile::<C>::at(stage.address).row(panel, 0), query_box::<C>(tile, group, panel));
                arch::tma_load(to, address + offset_of!(Maps, q) as u64, at, stage.barrier);
            }
        }
    }
}

/// The coordinates of one panel of a warpgroup's queries.
#[inline]
fn query_box<C: Config>(tile: &WorkTile, group: u32, panel: u32) -> [i32; 5] {
    let token = tile.sequence.first_query + tile.token + ((64 * group) >> tile.pack_log2);
    [panel * QueryTile::<C>::PANEL_COLUMNS, tile.head, token, tile.sequence.batch, 0].map(|x| x as i32)
}

/// Brings a job's queries, and its first block of keys and values, into L2, unless the stages reach far enough ahead.
#[inline]
pub unsafe fn prefetch<C: Config>(params: &Forward, address: u64, Job { tile, blocks }: &Job) {
    if C::VARIANT.blocks == 2 || C::VARIANT.query_stages == 2 && params.schedule.counter == 0 {
        return;
    }
    if arch::elect_one() {
        for i in 0..C::VARIANT.groups() * QueryTile::<C>::PANELS {
            let at = query_box::<C>(tile, i / QueryTile::<C>::PANELS, i % QueryTile::<C>::PANELS);
            arch::tma_prefetch(address + offset_of!(Maps, q) as u64, at);
        }
    }
    if C::VARIANT.gathers {
        return;
    }
    let boxes = Boxes::of::<C::Keys>(params, tile, block_at::<C>(params, blocks.first()));
    boxes.prefetch::<C::Element, C::Keys, C::HeadDim>(address + offset_of!(Maps, k) as u64);
    let values = address + offset_of!(Maps, v) as u64;
    if !C::IS_FP8 {
        boxes.prefetch::<C::Element, C::Keys, C::ValueDim>(values);
    } else if arch::elect_one() {
        for_each_transposed::<C>(params, tile, blocks.first(), |at, _| arch::tma_prefetch(values, at));
    }
}
