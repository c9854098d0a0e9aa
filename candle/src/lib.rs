//! Ferroflash's attention for [candle](https://crates.io/crates/candle-core), behind the functions of
//! `candle-flash-attn`. CUDA tensors need the `cuda` feature; CPU tensors run, slowly, on Ferroflash's emulator.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//!
//! let device = Device::cuda_if_available(0)?;
//! let x = Tensor::ones((1, 10, 2, 64), DType::BF16, &device)?; // batch, length, heads, dim
//! let out = ferroflash_candle::flash_attn(&x, &x, &x, 0.125, true)?;
//! assert_eq!(out.dims(), x.dims());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! | Argument | Meaning |
//! |---|---|
//! | `q`, `k`, `v` | all f16 or all bf16; `k` and `v` may have a divisor of `q`'s heads |
//! | `softmax_scale` | the factor on `q · k` |
//! | `causal` | query i sees the keys up to p = i + seqlen_k - seqlen_q |
//! | `window_size_left`, `window_size_right` | it sees so many keys before and after p; `None` is all |
//! | `softcap` | a scaled score s becomes `softcap * tanh(s / softcap)`; 0 is off |
//! | `alibi_slopes` | f32 (heads) or (batch, heads); key j's score falls by the slope times its distance from p |
//! | `seqlens_q`, `seqlens_k` | u32 (batch + 1): the running totals of the sequences' lengths, from 0 |
//! | `max_seqlen_q`, `max_seqlen_k` | upper bounds on those lengths; the result is right whatever they are |
//!
//! The result is shaped as `q`, with the last extent of `v`.

#![warn(missing_docs)]

mod attention;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod dense;
mod prefix;
mod varlen;
mod view;

pub use dense::*;
pub use varlen::*;
