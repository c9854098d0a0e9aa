//! The instruction set: one function for each PTX instruction.
//!
//! Shared addresses are `u32` and global ones `u64`. Collective instructions take all 32 lanes of a warp. Except for
//! scalar arithmetic, each function panics when called outside a launch.

mod atomic;
mod barrier;
mod bulk;
mod cp_async;
mod grid;
mod math;
mod mbarrier;
mod memory;
mod mma;
mod thread;
mod tma;
mod wgmma;

pub use crate::matrix::Format;
pub use {
    atomic::*, barrier::*, bulk::*, cp_async::*, grid::*, math::*, mbarrier::*, memory::*, mma::*, thread::*, tma::*,
    wgmma::*,
};
