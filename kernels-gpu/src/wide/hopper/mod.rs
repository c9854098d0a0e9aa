//! The kernel for Hopper. Each warpgroup has one job, and hands its results to the next through shared memory.
//!
//! ```text
//! loading warps ── keys ──▶ scores: Q K^T, softmax ── P ──▶ values: P V, for up to 256 columns each
//!       └──────────────────────── values ───────────────────────▲
//! ```

mod layout;
mod load;
mod scores;
mod values;

use super::{Config, Params};
use crate::arch;
use crate::tile::{Warpgroup, warp};
use layout::Layout;

pub const BLOCKS: u32 = 1;

/// The threads of a CTA.
pub(crate) const fn threads<C: Config>() -> u32 {
    (2 + C::SHAPE.column_groups()) * Warpgroup::THREADS
}

/// The shared memory of a CTA.
pub(crate) const fn shared_bytes<C: Config>() -> u32 {
    Layout::<C>::BYTES
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has [`threads`] and [`shared_bytes`]. `params` describes valid tensors and room for the partial results
/// and the second level, and its schedule was made for this shape.
#[inline]
pub(crate) unsafe fn kernel<C: Config>(params: &Params, address: u64) {
    let (warp, has_two_groups) = (warp(), C::SHAPE.column_groups() > 1);
    Layout::<C>::init();
    arch::sync_threads();
    arch::wait_for_previous_grid();
    arch::allow_next_grid();
    // A multiprocessor has 512 registers for each thread of a warpgroup.
    if warp < 4 {
        if has_two_groups {
            arch::release_registers::<80>()
        } else {
            arch::release_registers::<104>()
        }
        load::run::<C>(params, address, warp);
    } else if warp < 8 {
        if has_two_groups {
            arch::release_registers::<80>()
        } else {
            arch::claim_registers::<200>()
        }
        scores::run::<C>(params, warp % 4);
    } else {
        if has_two_groups {
            arch::claim_registers::<176>()
        } else {
            arch::claim_registers::<200>()
        }
        values::run::<C>(params, warp / 4 - 2, warp % 4);
    }
}
