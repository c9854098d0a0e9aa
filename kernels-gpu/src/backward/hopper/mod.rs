//! A pass for Hopper: a persistent CTA, in which one warpgroup loads and two consumers each take 64 rows.

mod consumer;
mod layout;
mod load;

use super::{Config, Params, split};
use crate::arch;
use crate::kernel::Family;
use crate::schedule::queue;
use crate::tile::{Extent, Warpgroup, warp};
use layout::Layout;

pub const FAMILY: Family = Family::Sm90;
pub const BLOCKS: u32 = 1;
const GROUPS: u32 = 2;

/// The threads of a CTA.
pub(crate) const fn threads<C: Config>() -> u32 {
    Warpgroup::THREADS + 32 * C::PASS.warps
}

/// The shared memory of a CTA.
pub(crate) const fn shared_bytes<C: Config>() -> u32 {
    Layout::<C>::BYTES
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has [`threads`] and [`shared_bytes`], and at most one CTA for each tile. `params` is at `address` and
/// describes valid tensors and row statistics, and its schedule and maps were made for this pass.
#[inline]
pub(crate) unsafe fn kernel<C: Config>(params: &Params, address: u64) {
    let warp = warp();
    Layout::<C>::init();
    arch::sync_threads();
    // The widest heads have the narrowest blocks, and so registers to spare.
    let is_wide = C::Dim::N > 128;
    if warp < 4 {
        if is_wide {
            arch::release_registers::<40>()
        } else {
            arch::release_registers::<24>()
        }
        match warp {
            0 => load::streamed::<C>(params, address),
            1 => load::stationary::<C>(params, address),
            2 => load::stats::<C>(params),
            _ => queue::run_scheduler(&params.schedule, Layout::<C>::jobs(), |tile| {
                split::job(params, C::PASS.is_over_keys(), C::Block::N as u32, tile)
            }),
        }
    } else {
        if is_wide {
            arch::claim_registers::<232>()
        } else {
            arch::claim_registers::<240>()
        }
        consumer::ConsumerWarpgroup::<C>::new(params, Warpgroup::join(warp / 4 - 1, GROUPS, true), (warp - 4) * 16)
            .run();
    }
}
