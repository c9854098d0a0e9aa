//! A strict CPU model of NVIDIA GPU threads, shared memory, barriers, tensor cores and TMA.
//!
//! [`launch()`] runs a closure once for each GPU thread, and the closure calls the instructions in [`isa`]. What a GPU
//! would leave undefined comes back as a [`Fault`].
//!
//! This crate is an implementation detail of `ferroflash` and makes no promise of stability.
//!
//! ```
//! use ferroflash_emulator::{FaultKind, Launch, isa, launch};
//!
//! // Two warps write the same bytes with no barrier between them.
//! let kernel = || isa::store_shared_x4(isa::shared_base(), [isa::thread_idx(); 4]);
//! // SAFETY: the launch has no global memory.
//! let outcome = unsafe { launch(&Launch { threads: 64, shared_bytes: 16, ..Launch::default() }, &kernel) };
//! assert_eq!(outcome.unwrap_err().kind, FaultKind::Race);
//! ```

mod block;
mod e4m3;
mod fault;
pub mod isa;
mod launch;
mod matrix;
mod order;
mod progress;
mod scheduler;
mod shared;
mod stack;
mod tensor_map;

pub use fault::{Fault, FaultKind};
pub use launch::{Launch, Region, launch};
pub use tensor_map::TensorMapSpec;
