//! The forward kernel for Hopper: a persistent, warp-specialised CTA on TMA and wgmma.
//!
//! The first warpgroup loads, with one warp for K, one for V, one for Q and the output, and one for the tile scheduler.
//! Each other warpgroup is a consumer of 64 queries. A variant that gathers has one more after those, which loads K and
//! V in its place.
//! In one that [`splits`], a CTA ends after its share of one tile.

mod bias;
mod consumer;
mod layout;
mod load;
mod splits;
mod staging;

pub use layout::Layout;
pub use splits::TileSplits;
use staging::Staging;

use crate::arch;
use crate::config::Config;
use crate::kernel::Family;
use crate::params::Forward;
use crate::schedule::TileScheduler;
use crate::schedule::queue;
use crate::tile::{Warpgroup, warp};

pub const FAMILY: Family = Family::Sm90;

/// The threads of a CTA.
pub const fn threads<C: Config>() -> u32 {
    (1 + C::VARIANT.groups() + C::VARIANT.gathers as u32) * Warpgroup::THREADS
}

/// The shared memory of a CTA.
pub const fn shared_bytes<C: Config>() -> u32 {
    assert!(Layout::<C>::BYTES <= layout::MOST_BYTES, "the variant needs too much shared memory");
    Layout::<C>::BYTES
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has [`threads`] and [`shared_bytes`], and at most one CTA for each tile or split. The maps are at
/// `address`, `params` describes valid tensors, and its schedule and maps were made for this variant.
#[inline]
pub unsafe fn kernel<C: Config>(params: &Forward, address: u64) {
    let layout = Layout::<C>::new();
    let warp = warp();
    layout.init();
    arch::sync_threads();
    // The launch overlaps the end of the one that transposes the values.
    if C::IS_FP8 {
        arch::wait_for_previous_grid();
    }

    // A multiprocessor has 512 registers for each thread of a warpgroup.
    if warp < 4 {
        match C::VARIANT.groups() {
            2 => arch::release_registers::<24>(),
            _ => arch::release_registers::<32>(),
        }
        match warp {
            0 | 1 if C::VARIANT.gathers => (),
            0 => load::keys(params, address, &layout),
            1 if C::IS_FP8 => load::transposed_values(params, address, &layout),
            1 => load::values(params, address, &layout),
            2 => load::queries_and_output(address, &layout),
            _ => schedule::<C>(params, address, &layout),
        }
    } else if C::VARIANT.gathers && warp >= 4 + C::VARIANT.warps {
        arch::release_registers::<40>();
        load::gathered(params, &layout, warp % 4);
    } else {
        match C::VARIANT.groups() {
            2 if C::VARIANT.gathers => arch::claim_registers::<224>(),
            2 if C::VARIANT.blocks == 2 => arch::claim_registers::<104>(),
            2 => arch::claim_registers::<240>(),
            _ => arch::claim_registers::<160>(),
        }
        let group = Warpgroup::join(warp / 4 - 1, C::VARIANT.groups(), C::VARIANT.has_ping_pong);
        let first_row = (warp - 4) * 16;
        let consumer = consumer::ConsumerWarpgroup::new(params, &layout, group, first_row);
        // Only a constant keeps the other loops from being compiled, and their shared steps from being called.
        if const { C::VARIANT.splits } {
            consumer.run_split();
        } else if const { C::VARIANT.blocks == 2 } {
            consumer.run_stepwise();
        } else {
            consumer.run();
        }
    }
}

/// The tile scheduler's warp.
///
/// # Safety
/// As [`kernel`]. The warp is converged, and the layout initialised.
#[inline]
unsafe fn schedule<C: Config>(params: &Forward, address: u64, layout: &Layout<C>) {
    if C::VARIANT.splits {
        let scheduler = TileScheduler::shared_by(params.splits.most);
        return queue::run_scheduler(scheduler, (&params.schedule, false), layout.jobs(), |tile| {
            params.splits.job(tile, super::key_blocks::<C>(params, &tile)).map(|(job, split)| (job, [split, 0]))
        });
    }
    // The first tile is wanted at once, and would only queue behind its own prefetch.
    let mut is_first = true;
    queue::run_scheduler(TileScheduler::without_memset(), (&params.schedule, C::IS_CUSTOM), layout.jobs(), |tile| {
        // Tiles that are as tall as a block is wide would visit as many blocks either way.
        let moves = C::VARIANT.groups() == 3;
        let tile = if moves { params.window.ragged_first(tile, params.schedule.tile_tokens) } else { tile };
        let job = queue::Job { tile, blocks: super::key_blocks::<C>(params, &tile) };
        if !core::mem::take(&mut is_first) {
            load::prefetch::<C>(params, address, &job);
        }
        Some((job, if C::IS_SCALED { params.descales_of(&tile).map(f32::to_bits) } else { [0; 2] }))
    })
}
