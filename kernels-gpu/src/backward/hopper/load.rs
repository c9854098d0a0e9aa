//! The three loading warps. Each function is all that one warp does, and needs that warp converged, the layout
//! initialised and `params` at `address`.

use super::layout::{Layout, Stationary, Streamed};
use super::order::Direction;
use crate::arch;
use crate::backward::block::block_at;
use crate::backward::stats::{self, BlockStats, Field, RowStats};
use crate::backward::step::has_extreme_rows;
use crate::backward::{Config, Params};
use crate::schedule::queue::Receiver;
use crate::tensor::TensorMap;
use crate::tile::{EmptyStage, Extent, Producer, any, lane, uniform};
use crate::work::WorkTile;

/// The columns of a box.
const PANEL_COLUMNS: u32 = 64;

/// The address of map `index`, and the coordinates of one panel of a box.
#[inline]
fn locate(address: u64, index: u32, panel: u32, [head, token, batch]: [u32; 3]) -> (u64, [i32; 5]) {
    (
        address + (index * size_of::<TensorMap>() as u32) as u64,
        [panel * PANEL_COLUMNS, head, token, batch, 0].map(|x| x as i32),
    )
}

#[inline]
fn streamed_corner<C: Config>(params: &Params, tile: &WorkTile, head: u32, block: u32) -> [u32; 3] {
    [tile.kv_head * params.heads + head, tile.sequence.first_key + block * C::Block::N as u32, tile.sequence.cache_row]
}

/// Loads the streamed blocks. Rows past a sequence's end must become zeros, since a P of zero would not cancel a NaN.
#[inline]
pub unsafe fn streamed<C: Config>(params: &Params, address: u64) {
    let (mut jobs, mut stages) = (Receiver::new(Layout::<C>::jobs()), Producer::new(Layout::<C>::streamed()));
    let mut fixup = Layout::<C>::fixup();
    while jobs.has_job(0) {
        let job = jobs.job();
        let (first, length) = (job.tile.sequence.first_key, uniform(job.tile.sequence.keys));
        // Past the tensor's own end, TMA writes zeros.
        let is_followed = any((first + length != params.schedule.seqlen_k) | (length == 0));
        let direction = Direction::of::<C>(params, &job);
        for block in job.blocks.iter() {
            for head in 0..params.heads {
                // Otherwise what follows from the block would hold registers through its heads.
                let downward = arch::opaque(block);
                let block = block_at::<C>(params, direction.block::<C>(downward));
                let (stage, rows) = (stages.acquire(), length - block * C::Block::N as u32);
                job.request_next_in_heads(downward, head, params.heads);
                let (to, side) = (stage.address, Streamed::<C>::at(stage.address));
                let copy = |stage: EmptyStage| {
                    if arch::elect_one() {
                        stage.expect(Streamed::<C>::BYTES);
                        for i in 0..Streamed::<C>::PANELS {
                            let (tensor, panel) = Streamed::<C>::owner(i);
                            let (map, at) = locate(
                                address,
                                2 + tensor,
                                panel,
                                streamed_corner::<C>(params, &job.tile, head, block),
                            );
                            arch::tma_load(to + i * Streamed::<C>::PANEL_BYTES, map, at, stage.barrier);
                        }
                    }
                };
                if is_followed && rows < C::Block::N as u32 {
                    fixup.fill(stage, copy, || {
                        side.first.clear_from(rows);
                        side.second.clear_from(rows);
                    });
                } else {
                    copy(stage);
                }
            }
        }
        jobs.advance();
    }
}

/// Loads the row statistics of streamed queries.
#[inline]
pub unsafe fn stats<C: Config>(params: &Params) {
    let (mut jobs, mut stages) = (Receiver::new(Layout::<C>::jobs()), Producer::new(Layout::<C>::streamed()));
    let has_extreme_rows = has_extreme_rows(params);
    while C::PASS.is_over_keys() && jobs.has_job(0) {
        let (tile_address, job) = (uniform(jobs.tile_address()), jobs.job());
        let (direction, mut step) = (Direction::of::<C>(params, &job), (0, job.blocks.first()));
        while step.1 as i32 >= job.blocks.last() as i32 {
            let (stage, tile) = (stages.acquire(), WorkTile::load(tile_address).0);
            let block = block_at::<C>(params, direction.block::<C>(step.1));
            let (head, first) = (tile.kv_head * params.heads + step.0, block * C::Block::N as u32);
            let stats = BlockStats(arch::opaque(Layout::<C>::block_stats(stage.address).0));
            let token = first + BlockStats::query_at(lane());
            let address = RowStats::of_streamed(&params.stats, &tile, head, token);
            // Two fields at a time, since the warp has few registers.
            let load = |field: Field, skip: u32| {
                let from = address + stats::BYTES * skip as u64 + 4 * field as u64;
                arch::load_global_x2(from, token + skip < tile.sequence.keys).map(f32::from_bits)
            };
            let store =
                |field, skip, number| stats.store::<C::Element, C::Block>(field, arch::opaque(lane()), skip, number);
            for skip in (0..C::Block::N as u32).step_by(32) {
                let [shift, delta] = load(Field::Shift, skip);
                store(Field::Shift, skip, shift);
                store(Field::Delta, skip, delta);
            }
            if has_extreme_rows {
                for skip in (0..C::Block::N as u32).step_by(32) {
                    store(Field::Base, skip, load(Field::Base, skip)[0]);
                }
            }
            // Each lane publishes its own stores. racecheck cannot see a warp barrier that ptxas has dropped.
            stage.publish();
            step = job.blocks.after_in_heads(step, params.heads);
        }
        jobs.advance();
    }
}

/// Loads each warpgroup's stationary rows, and brings what a tile needs first into L2 as soon as it is scheduled.
#[inline]
pub unsafe fn stationary<C: Config>(params: &Params, address: u64) {
    let mut jobs = Receiver::new(Layout::<C>::jobs());
    let mut pipelines = [0, 1].map(|group| Producer::new(Layout::<C>::stationary(group)));
    // The first tile is wanted at once, and would only queue behind its own prefetch.
    let mut is_ahead = false;
    while jobs.has_job(0) {
        let job = jobs.job();
        let (tile, first) = (job.tile, Direction::of::<C>(params, &job).block::<C>(job.blocks.first()));
        let first = block_at::<C>(params, first);
        let corner = |group: u32| [tile.head, tile.sequence.first_query + tile.token + 64 * group, tile.sequence.batch];
        if !C::PASS.is_over_keys() {
            arch::prefetch(tile.query_address(&params.stats, tile.query(4 * lane())));
        }
        if is_ahead && arch::elect_one() {
            for i in 0..Stationary::<C>::PANELS {
                let (tensor, panel) = Stationary::<C>::owner(i);
                let (map, at) = locate(address, 2 + tensor, panel, streamed_corner::<C>(params, &tile, 0, first));
                arch::tma_prefetch(map, at);
                for group in 0..if i < Stationary::<C>::STATIONARY_PANELS { C::PASS.groups() } else { 0 } {
                    let (map, at) = locate(address, tensor, panel, corner(group));
                    arch::tma_prefetch(map, at);
                }
            }
        }
        is_ahead = true;
        for group in 0..C::PASS.groups() {
            let stage = pipelines[group as usize].acquire();
            if arch::elect_one() {
                stage.expect(Layout::<C>::STATIONARY_STAGE);
                for i in 0..Stationary::<C>::STATIONARY_PANELS {
                    let (tensor, panel) = Stationary::<C>::owner(i);
                    let (map, at) = locate(address, tensor, panel, corner(group));
                    arch::tma_load(stage.address + i * Stationary::<C>::PANEL_BYTES, map, at, stage.barrier);
                }
            }
        }
        jobs.advance();
    }
}
