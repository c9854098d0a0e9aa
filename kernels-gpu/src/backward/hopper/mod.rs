//! A pass for Hopper: a persistent CTA, in which one warpgroup loads and one or two consumers each take 64 rows. If
//! the pass adds to dQ, a further warpgroup sends the consumers' shares of that to global memory.

mod consumer;
mod dq_share;
mod layout;
mod load;
mod order;
mod reduce;

use super::{Config, Params, split, step::is_idle};
use crate::arch;
use crate::kernel::Family;
use crate::schedule::{TileScheduler, queue};
use crate::tile::{Extent, Warpgroup, warp};
use layout::Layout;

pub const FAMILY: Family = Family::Sm90;
pub const BLOCKS: u32 = 1;
/// The consumers of a pass that adds to dQ.
const GROUPS: u32 = 2;

/// The threads of a CTA.
pub(crate) const fn threads<C: Config>() -> u32 {
    Warpgroup::THREADS + 32 * C::PASS.warps + if C::PASS.adds_dq() { 32 * reduce::REDUCERS } else { 0 }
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
    if is_idle::<C>(params) {
        return;
    }
    let warp = warp();
    Layout::<C>::init();
    arch::sync_threads();
    // The widest heads have the narrowest blocks, and so registers to spare.
    let (is_wide, groups) = (C::Dim::N > 128, C::PASS.groups());
    if warp < 4 {
        match groups {
            1 => (),
            _ if is_wide => arch::release_registers::<40>(),
            _ => arch::release_registers::<24>(),
        }
        let scheduler = if C::PASS.adds_dq() { TileScheduler::in_order() } else { TileScheduler::new() };
        match warp {
            0 => load::streamed::<C>(params, address),
            1 => load::stationary::<C>(params, address),
            2 => load::stats::<C>(params),
            _ => queue::run_scheduler(scheduler, (&params.schedule, C::IS_CUSTOM), Layout::<C>::jobs(), |tile| {
                split::job::<C>(params, tile).map(|(job, part)| (job, [part, 0]))
            }),
        }
    } else if C::PASS.adds_dq() && warp >= 4 + C::PASS.warps {
        arch::release_registers::<24>();
        reduce::run::<C>(params, warp % reduce::REDUCERS);
    } else {
        match groups {
            1 => (),
            _ if is_wide || C::PASS.adds_dq() => arch::claim_registers::<232>(),
            _ => arch::claim_registers::<240>(),
        }
        let group = Warpgroup::join(warp / 4 - 1, groups, groups > 1);
        consumer::ConsumerWarpgroup::<C>::new(params, group, (warp - 4) * 16).run();
    }
}
