//! The backward pass, which recomputes the probabilities block by block.
//!
//! It runs in *passes* that each own their output, so it needs no atomics and repeats bit for bit. A pass holds a tile
//! of one side, queries or keys, and streams blocks of the other. Each side is a pair of tensors: Q with dO, or K with V.
//!
//! ```text
//! P  = softmax(own[0] streamed[0]^T)         gradient[0] += dS streamed[0]      dQ or dK
//! dS = P (own[1] streamed[1]^T - delta)      gradient[1] += P  streamed[1]      dV
//! ```
//!
//! A pass over keys is the pass over queries transposed, so the host exchanges the sides in its schedule and band, and
//! "query" there means a row of the tile.

pub mod ampere;
mod gradients;
pub mod hopper;
pub mod notes;
mod refine;
pub mod rows;
mod step;

use crate::params::{Band, Dropout, Schedule, Scoring, Tensor, TensorMap};
use crate::tile::{Element, Extent};

/// The parameters of every pass.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Of `own` and `streamed`, as [`Maps`](crate::params::Maps), with boxes of 64 rows and of one block.
    pub maps: [TensorMap; 4],
    pub own: [Tensor; 2],
    pub streamed: [Tensor; 2],
    pub gradients: [Tensor; 2],
    /// A [`notes::Note`] for each query, with those of one head adjacent.
    pub notes: Tensor,
    /// A word that is not 0 if some LSE is too large for a fused multiply and subtract.
    pub is_extreme: u64,
    /// It holds one head in a tile.
    pub schedule: Schedule,
    pub band: Band,
    pub scoring: Scoring,
    pub dropout: Dropout,
    pub scale: f32,
    /// The columns of the first and of the second tensor of a side.
    pub dims: [u32; 2],
    /// The query heads that a tile of keys streams, one after another; 1 for a tile of queries.
    pub heads: u32,
    /// 1 if these are all the keys of the softmax, so that the probabilities can be made to sum to 1.
    pub has_all_keys: u32,
    /// 1 if, given all the keys, the pass over queries is to take `dO . O` anew as the mean of dP under P. The later
    /// launches are then free of the stored output's rounding.
    pub refines_deltas: u32,
    /// The LSE's gradient. Its address is 0 if there is none.
    pub dlse: Tensor,
}

/// What a pass computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Makes {
    Dq,
    DkAndDv,
    /// At the widest heads, registers hold only one gradient.
    Dk,
    Dv,
}

/// The compile-time choices of a pass.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub makes: Makes,
    /// The widest head and value dims.
    pub dim: usize,
    /// Rows in a streamed block.
    pub block: usize,
    /// Warps that multiply, and their fragments of 16 rows.
    pub warps: u32,
    pub fragments: usize,
    /// Hopper's stages for streamed blocks, and for each warpgroup's own rows.
    pub stages: u32,
    pub own_stages: u32,
}

impl Pass {
    /// Rows in a tile.
    pub const fn rows(&self) -> usize {
        16 * self.fragments * self.warps as usize
    }

    pub const fn owns_keys(&self) -> bool {
        !matches!(self.makes, Makes::Dq)
    }

    /// Whether it makes `gradient[0]`, for which it needs `own[1]` too.
    const fn differentiates(&self) -> bool {
        !matches!(self.makes, Makes::Dv)
    }

    /// Whether it makes `gradient[1]`.
    const fn weighs(&self) -> bool {
        matches!(self.makes, Makes::DkAndDv | Makes::Dv)
    }

    /// How many of the own side's tensors it needs.
    const fn own_tensors(&self) -> u32 {
        1 + self.differentiates() as u32
    }
}

/// A [`Pass`] and an element type, as types.
pub(crate) trait Config {
    const PASS: Pass;
    type Element: Element;
    type Dim: Extent;
    type Block: Extent;
    type Rows: Extent;
}
