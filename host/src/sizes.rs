//! The sizes on which a call's tensors agree.

use crate::DType;
use std::fmt;
use std::ops::Deref;

/// The sizes on which the inputs agree. In a packed batch the lengths count the tokens of all sequences.
///
/// Every length and count is under 2^30; only the batch and the two sequence lengths can be 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sizes {
    /// Of the queries.
    pub dtype: DType,
    /// Of the attended keys and values: the same, or e4m3.
    pub kv_dtype: DType,
    /// Whether the queries are packed.
    pub packed: bool,
    pub batch: usize,
    pub seqlen_q: usize,
    /// In a cache, the slots of one sequence. With indices, the places in a list.
    pub seqlen_k: usize,
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    /// The first two extents of the attended keys: the batch, rows or pages, and the tokens in each.
    pub kv_extents: [usize; 2],
    /// The length of the keys that are appended, or 0.
    pub appended: usize,
    /// The positions of rotary embedding, and the columns that it rotates.
    pub rotary: Option<[usize; 2]>,
    pub has_qv: bool,
    pub has_indices: bool,
}

impl Sizes {
    /// The terms of a dot product.
    pub fn score_dim(&self) -> usize {
        self.head_dim + if self.has_qv { self.value_dim } else { 0 }
    }

    pub fn out(&self) -> Shape<4> {
        self.shape([self.batch, self.seqlen_q, self.heads, self.value_dim])
    }

    pub fn lse(&self) -> Shape<3> {
        self.shape(self.rows())
    }

    /// Batch, heads and queries. A packed batch counts as one long sequence.
    pub fn rows(&self) -> [usize; 3] {
        [if self.packed { 1 } else { self.batch }, self.heads, self.seqlen_q]
    }

    pub fn shape<const N: usize>(&self, extents: [usize; N]) -> Shape<N> {
        Shape { extents, packed: self.packed }
    }
}

/// A shape that lacks its first axis, the batch, if that is packed.
pub(crate) struct Shape<const N: usize> {
    pub extents: [usize; N],
    pub packed: bool,
}

impl<const N: usize> Deref for Shape<N> {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.extents[usize::from(self.packed)..]
    }
}

impl<const N: usize> fmt::Debug for Shape<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
