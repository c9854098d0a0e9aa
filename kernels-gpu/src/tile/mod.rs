//! Typed tiles in registers and shared memory, and the pipelines that fill them.

mod element;
mod fragment;
mod gather;
mod global;
mod pipeline;
mod shared;
pub mod warp;
mod warpgroup;
pub mod widening;

pub use element::{Bf16, E4m3, Element, F16, Storage};
pub use fragment::{Accumulator, Extent, Half, N, Operand, across_row, column, joined_order, transpose_square};
pub use gather::RowAddresses;
pub use global::{FLUSH_INTERVAL, GlobalRows};
pub use pipeline::{Consumer, EmptyStage, FixupBarrier, Pipeline, Producer};
pub use shared::{Shared, Threads};
pub use warpgroup::{InFlight, InHalves, Product, Right, Transposed, Warpgroup};

use crate::arch;

/// The thread's place in its warp.
#[inline]
pub fn lane() -> u32 {
    arch::thread_idx() % 32
}

/// The warp's place in its CTA.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn warp() -> u32 {
    uniform(arch::thread_idx() / 32)
}

/// Lane 0's value. The shuffle tells ptxas that all lanes agree, so what follows from it lives in uniform registers.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn uniform(value: u32) -> u32 {
    arch::shuffle(value, 0)
}

/// Whether `vote` holds in any lane.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn any(vote: bool) -> bool {
    arch::ballot(vote) != 0
}
