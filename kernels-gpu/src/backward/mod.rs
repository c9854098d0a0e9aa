//! The backward pass, which recomputes the probabilities block by block.
//!
//! It runs in *passes*, whose sums all have a fixed order, so it repeats bit for bit. A pass holds a
//! *stationary* tile of one side, queries or keys, and *streams* blocks of the other. Each side is a pair of tensors: Q
//! with dO, or K with V.
//!
//! ```text
//! P  = softmax(stationary[0] streamed[0]^T)         gradient[0] += dS streamed[0]      dQ or dK
//! dS = P (stationary[1] streamed[1]^T - delta)      gradient[1] += P  streamed[1]      dV
//! ```
//!
//! A pass over keys is the pass over queries transposed, so the host exchanges the sides in its schedule and window,
//! and "query" there means a row of the tile.
//!
//! The pass over queries computes S and dP a second time. A pass over keys can spare it that in two ways: it adds each
//! block's share of dQ to [`dq_sums`], or it stores dS in a [`panel`] for a plain [`product`].

pub mod ampere;
mod block;
pub mod combine;
pub mod dbias;
pub mod dq_sums;
mod gradients;
pub mod hopper;
mod note;
pub mod panel;
pub mod preprocess;
pub mod product;
mod refine;
mod side;
mod split;
pub mod stats;
mod step;

pub use dq_sums::DqSums;
pub use panel::Panel;
pub use split::Split;

use crate::bias::{Bias, BiasStage};
use crate::config::Masking;
use crate::dropout::Dropout;
use crate::mask::{CustomMask, Window};
use crate::schedule::Schedule;
use crate::score::ScoreMod;
use crate::tensor::{Tensor, TensorMap};
use crate::tile::{Element, Extent};

/// The parameters of every pass.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Of `stationary` and `streamed`, as [`Maps`](crate::params::Maps), with boxes of 64 rows and of one block.
    pub maps: [TensorMap; 4],
    pub stationary: [Tensor; 2],
    pub streamed: [Tensor; 2],
    /// If the tiles are split: the first part's partial gradients, whose rows hold f32.
    pub gradients: [Tensor; 2],
    pub split: Split,
    /// A [`stats::RowStats`] for each query, with those of one head adjacent.
    pub stats: Tensor,
    /// A word that is not 0 if some LSE is too large for a fused multiply and subtract.
    pub is_extreme: u64,
    /// It holds one head in a tile.
    pub schedule: Schedule,
    pub window: Window,
    pub score_mod: ScoreMod,
    pub dropout: Dropout,
    /// The last factor on each gradient.
    pub scales: [f32; 2],
    /// The columns of the first and of the second tensor of a side.
    pub dims: [u32; 2],
    /// The query heads that a tile of keys or its part streams; 1 for a tile of queries.
    pub heads: u32,
    /// 1 if these are all the keys of the softmax, so that the probabilities can be made to sum to 1.
    pub has_all_keys: u32,
    /// 1 if, given all the keys, the pass over queries is to recompute `dO . O` as the mean of dP under P. The later
    /// launches are then free of the stored output's rounding.
    pub refines_deltas: u32,
    /// 1 if the pass over queries runs only to refine the statistics of rows with an extreme LSE, if there are any.
    pub only_refines_extremes: u32,
    /// In a pass that adds to dQ: the waves from one tile of a head to the next, times 2^16. With 0,
    /// all tiles stream their blocks in the same direction.
    pub waves_per_tile: u32,
    /// 0, which the compilers cannot know.
    pub zero: u32,
    /// Where a pass over keys stores dS or P, if it does.
    pub panel: Panel,
    /// Where a pass that computes all gradients adds up dQ.
    pub dq_sums: DqSums,
    /// The LSE's gradient. Its address is 0 if there is none.
    pub dlse: Tensor,
    /// Only passes whose [`Masking`] has them read the fields from here on.
    pub custom: CustomMask,
    pub bias: Bias,
    /// 1 if dS is to be the gradient of the logits, which the bias has, and so lacks a softcap's slope.
    pub omits_slope: u32,
    /// In a [sliced](Pass::is_sliced) pass: the first of the launch's columns, at which `gradients` start.
    pub first_column: u32,
}

/// What a pass computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outputs {
    Dq,
    DkAndDv,
    /// At the widest heads, registers hold only one gradient.
    Dk,
    Dv,
    /// A pass over keys that also adds to dQ. Only Hopper has it, and without [options](Pass::has_options).
    All,
}

/// The compile-time choices of a pass.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub outputs: Outputs,
    /// Whether it serves dropout, score mods, refined deltas and panels. They take registers from the widest blocks.
    pub has_options: bool,
    pub masking: Masking,
    /// The widest head and value dims.
    pub dim: usize,
    pub value_dim: usize,
    /// Rows in a streamed block.
    pub block: usize,
    /// Consumer warps, and their fragments of 16 rows.
    pub warps: u32,
    pub fragments: usize,
    /// The stages for streamed blocks, and on Hopper for each warpgroup's stationary rows.
    pub stages: u32,
    pub stationary_stages: u32,
    /// The pairs of a block's fragments whose row statistics are loaded ahead. Each takes four registers.
    pub preloads: usize,
}

impl Pass {
    /// The most columns of a gradient that a warp's registers hold.
    pub const MOST_COLUMNS: usize = 256;

    /// Whether it takes a launch for each [`Self::MOST_COLUMNS`] of its gradient. Each computes all of P and dS,
    /// unless the first fills a [`Panel`], from which a [`product`] takes the other columns.
    pub const fn is_sliced(&self) -> bool {
        self.dim > Self::MOST_COLUMNS
    }

    /// The columns of each gradient in one launch.
    pub const fn columns(&self) -> [usize; 2] {
        if self.is_sliced() { [Self::MOST_COLUMNS; 2] } else { [self.dim, self.value_dim] }
    }

    /// Hopper's consumer warpgroups.
    const fn groups(&self) -> u32 {
        self.warps / 4
    }

    /// Rows in a tile.
    pub const fn rows(&self) -> usize {
        16 * self.fragments * self.warps as usize
    }

    pub const fn is_over_keys(&self) -> bool {
        !matches!(self.outputs, Outputs::Dq)
    }

    /// Whether it computes `gradient[0]`, for which it needs `stationary[1]` too.
    pub const fn computes_ds(&self) -> bool {
        !matches!(self.outputs, Outputs::Dv)
    }

    /// Whether it computes `gradient[1]`.
    pub const fn computes_dv(&self) -> bool {
        matches!(self.outputs, Outputs::DkAndDv | Outputs::Dv | Outputs::All)
    }

    /// Whether it adds to [`DqSums`].
    pub const fn adds_dq(&self) -> bool {
        matches!(self.outputs, Outputs::All)
    }

    /// The shared memory for its fragments' [notes](note).
    const fn note_bytes(&self) -> u32 {
        if self.has_options { note::Note::bytes(self.rows(), self.masking) } else { 0 }
    }

    /// Whether it can store dS in a [`Panel`].
    pub const fn can_store_ds(&self) -> bool {
        self.has_options && matches!(self.outputs, Outputs::DkAndDv | Outputs::Dk)
    }

    /// Whether it can store dS in a [`Panel`], or P if it has no dS.
    pub const fn can_fill_panel(&self) -> bool {
        self.can_store_ds() || self.is_sliced() && !self.computes_ds()
    }
}

/// A [`Pass`] and an element type, as types.
pub(crate) trait Config {
    const PASS: Pass;
    const IS_CUSTOM: bool = Self::PASS.masking.is_custom();
    const HAS_BIAS: bool = Self::PASS.masking.has_bias();
    type Element: Element;
    type Dim: Extent;
    type ValueDim: Extent;
    /// Those of [`Pass::columns`].
    type Columns: Extent;
    type ValueColumns: Extent;
    type Block: Extent;
    type Rows: Extent;
}

impl Params {
    /// The columns that this launch computes of a gradient, or more if those are all that it can.
    #[inline]
    fn columns<C: Config>(&self, gradient: usize) -> u32 {
        self.dims[gradient] - self.first_column::<C>()
    }

    #[inline]
    fn first_column<C: Config>(&self) -> u32 {
        if C::PASS.is_sliced() { self.first_column } else { 0 }
    }
}

/// A fragment's stage for the bias, in a pass that has one.
type BiasTile<C> = BiasStage<<C as Config>::Element, <C as Config>::Block>;

/// The shared memory of all fragments' stages for the bias.
const fn bias_bytes<C: Config>() -> u32 {
    if C::HAS_BIAS { BiasTile::<C>::bytes(C::PASS.rows()) } else { 0 }
}
