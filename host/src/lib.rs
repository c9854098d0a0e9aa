//! Exact attention for NVIDIA GPUs, with kernels written in Rust.
//!
//! The safe API works on owned [`Tensor`]s. The same kernels run on a GPU or, slowly, on a CPU emulator:
//!
//! ```
//! # use ferroflash_cust_shim as _;
//! use ferroflash::{Attention, Device, Options, Tensor, half::bf16, random};
//!
//! let device = Device::auto()?;
//! let shape = [1, 100, 2, 64]; // batch, length, heads, dim
//! let tensor = |seed| Tensor::from_slice(&device, &shape, &random::normal::<bf16>(100 * 2 * 64, seed));
//! let (q, k, v) = (tensor(0)?, tensor(1)?, tensor(2)?);
//!
//! let result = device.forward(&Attention::new(&q, &k, &v).options(Options::new().causal(true)))?;
//!
//! // The first query sees only the first key.
//! assert_eq!(result.out.to_vec::<bf16>()?[..64], v.to_vec::<bf16>()?[..64]);
//! # Ok::<(), ferroflash::Error>(())
//! ```
//!
//! [`raw`] runs on another library's memory and streams, [`fp8`] quantises inputs, and [`reference`](mod@reference)
//! checks a result against attention in `f64`.
//!
//! The `cust` feature adds CUDA devices to the safe API; [`raw`] reaches them without it.

#![warn(missing_docs)]

mod block_mask;
mod cache;
mod cuda;
mod dtype;
mod emulated;
mod error;
pub mod fp8;
#[doc(hidden)]
pub mod inputs;
#[doc(hidden)]
pub mod lab;
mod merge;
mod options;
mod plan;
mod problem;
mod queue;
pub mod random;
pub mod raw;
pub mod reference;
mod safe;
mod sizes;
#[doc(hidden)]
pub mod testing;
mod write;

pub use block_mask::BlockMask;
pub use cache::{Cache, Rotary};
#[doc(hidden)]
pub use cuda::driver;
pub use dtype::{DType, Element};
pub use emulated::Emulator;
pub use error::{Error, Result};
pub use float8;
pub use half;
pub use merge::Partial;
pub use options::{Arch, Options, Softmax};
pub use plan::{BackwardPlan, DqMethod, Overrides, Plan};
pub use problem::Limits;
pub use safe::{Attention, Device, Gradients, Output, Strided, Tensor, TensorMut, TensorRef, Upstream};
pub use write::NewTokens;

#[cfg(test)]
use ferroflash_cust_shim as _;
