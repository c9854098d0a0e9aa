//! The compile-time choices of a forward kernel.

use crate::tile::{Extent, Storage};

/// How the softmax's reference follows the largest logit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    /// It is each row's running maximum.
    Exact,
    /// It moves only when a logit exceeds it by more than 2^8, or in e4m3 by 2^3.8.
    Lazy,
    /// Lazy in the blocks on a mask's edge, which include each row's first. Other blocks do not look for a maximum at
    /// all, so the weights need bf16's range.
    Frozen,
    /// Lazy, but away from a mask's edge it looks at the weights after the exponentials, which so wait for nothing.
    /// Hopper only.
    Trailing,
    /// It is the running maximum of a fragment's 16 rows together.
    Group,
}

/// Where the weights of a row are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSum {
    /// On the vector units, before rounding. Only an exact reference keeps the accuracy rule with it.
    Vector,
    /// On the vector units, after rounding.
    Rounded,
    /// By a product of its own with a matrix of ones.
    Product,
    /// By 8 columns of ones beside the values. Needs wgmma, and in 16 bits a value dim of 64, 128 or 192.
    Widened,
}

/// The compile-time choices of a forward kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    /// The widest queries and keys; narrower ones are padded with zeros as they are loaded.
    pub head_dim: usize,
    /// The widest values.
    pub value_dim: usize,
    /// Keys in a block.
    pub keys: usize,
    /// Warps that attend.
    pub warps: u32,
    /// Fragments of 16 queries in each warp: 1 on Hopper, 1 or 2 on Ampere.
    pub fragments: usize,
    /// Whether the queries stay in registers.
    pub holds_queries: bool,
    /// Blocks that a multiprocessor's registers must hold.
    pub blocks: u32,
    /// Whether it has the registers for a paged cache.
    pub reads_pages: bool,
    /// Whether it applies dropout. The sum of the weights must then be taken before, on the vector units.
    pub drops: bool,

    /// Hopper's stages for keys, and as many for values.
    pub stages: u32,
    /// Hopper's stages for each warpgroup's queries.
    pub query_stages: u32,
    /// Whether Hopper's warpgroups take turns on the tensor cores.
    pub has_ping_pong: bool,
    /// Whether Hopper's plain blocks of keys have a loop of their own, which asks no questions. It needs a reference that looks
    /// for no maximum there, and pays where a kernel is short of issue slots.
    pub has_plain_loop: bool,

    pub reference: Reference,
    pub row_sum: RowSum,
    /// The sixteenths of the exponentials that a polynomial computes.
    pub polynomial: usize,
    /// The sixteenths of the scores that the tensor cores scale and shift.
    pub tensor_scale: usize,
    /// The sixteenths of the weighted values that the tensor cores correct. Needs a group reference.
    pub tensor_rescale: usize,
}

impl Variant {
    /// Queries in a block of threads.
    pub const fn queries(&self) -> usize {
        16 * self.fragments * self.warps as usize
    }

    /// Warpgroups that attend.
    pub const fn groups(&self) -> u32 {
        self.warps / 4
    }

    pub(crate) const fn softmax(self, reference: Reference, row_sum: RowSum) -> Self {
        Self { reference, row_sum, polynomial: 0, tensor_scale: 0, tensor_rescale: 0, ..self }
    }
}

/// Whether fragment `index` belongs to a share of so many `sixteenths`, spread evenly so that the two kinds of
/// instruction alternate.
#[inline]
pub(crate) const fn is_among(sixteenths: usize, index: usize) -> bool {
    index * sixteenths % 16 < sixteenths
}

/// A [`Variant`] and an element type, as types.
pub(crate) trait Config {
    const VARIANT: Variant;
    const IS_FP8: bool = Self::Element::BYTES == 1;
    type Element: Storage;
    type HeadDim: Extent;
    type ValueDim: Extent;
    type Keys: Extent;
    type Queries: Extent;
}
