//! A problem over a cache, as data.

use crate::case::{Case, Shape};
use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub struct Cached {
    /// Everything but the lengths. Its layouts are of Q, the two caches and the output.
    pub kind: Case,
    /// Each sequence's queries, and the keys that it has before the call.
    pub lengths: &'static [(usize, usize)],
    /// The rows of no sequence before and after packed queries. `None` is a dense batch, of equally many queries.
    pub spare: Option<[usize; 2]>,
    pub store: Store,
    pub append: Option<Append>,
    /// It needs `append`.
    pub rotary: Option<Rotation>,
    /// The least capacity of a sequence, and the fewest pages of a paged cache.
    pub least: [usize; 2],
    /// What the slots outside the sequences hold.
    pub stale: f32,
}

#[derive(Clone, Copy, Debug)]
pub enum Store {
    /// Shuffled pages of this size.
    Pages(usize),
    /// A row for each sequence, with or without row indices and left padding.
    Rows { indexed: bool, padded: bool },
}

#[derive(Clone, Copy, Debug)]
pub enum Append {
    PerQuery,
    /// For each sequence of a dense batch.
    Tokens(usize),
}

/// The rotary embedding of the first `dim` columns.
#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    pub dim: usize,
    pub interleaved: bool,
}

impl Store {
    pub const PLAIN: Self = Self::Rows { indexed: false, padded: false };
    pub const INDEXED_AND_PADDED: Self = Self::Rows { indexed: true, padded: true };
}

/// A kind of case: these heads, narrow and causal.
pub fn heads(heads: usize, kv_heads: usize) -> Case {
    Case { heads, kv_heads, head_dim: 64, causal: true, ..Case::new(0, 0) }
}

impl Cached {
    /// Packed queries over pages of 16, among NaNs. Cases state how they differ from this.
    pub fn packed(kind: Case, lengths: &[(usize, usize)]) -> Self {
        let (lengths, spare, store) = (lengths.to_vec().leak(), Some([0, 0]), Store::Pages(16));
        Self { kind, lengths, spare, store, append: None, rotary: None, least: [0, 0], stale: f32::NAN }
    }

    pub fn dense(kind: Case, queries: usize, keys: &[usize]) -> Self {
        Self { spare: None, ..Self::packed(kind, &keys.iter().map(|&keys| (queries, keys)).collect::<Vec<_>>()) }
    }

    /// This case, appending a key for each query, and rotating the first half of the columns.
    pub fn appending(self) -> Self {
        let rotary = Some(Rotation { dim: self.kind.head_dim / 2, interleaved: false });
        Self { append: Some(Append::PerQuery), rotary, ..self }
    }

    pub fn split(self, splits: impl Into<Option<usize>>) -> Self {
        Self { kind: Case { splits: splits.into(), ..self.kind }, ..self }
    }

    /// The keys that the call appends to a sequence of so many queries.
    pub fn appended(&self, queries: usize) -> usize {
        match self.append {
            None => 0,
            Some(Append::PerQuery) => queries,
            Some(Append::Tokens(tokens)) => tokens,
        }
    }

    /// The same attention without a cache: a packed batch of all the keys.
    pub fn uncached(&self) -> Case {
        let lengths: Vec<_> = self.lengths.iter().map(|&(q, k)| (q, k + self.appended(q))).collect();
        let Case { batch, seqlen_q, seqlen_k, offsets, .. } = Case::packed(&lengths, self.spare.unwrap_or_default());
        Case { batch, seqlen_q, seqlen_k, offsets, ..self.kind }
    }

    /// The shapes of Q, the new keys, the new values and the output, each with a batch axis.
    pub fn shapes(&self) -> [Shape; 4] {
        let (batch, queries) = match self.spare {
            Some(_) => (1, self.uncached().seqlen_q),
            None => (self.lengths.len(), self.lengths.first().map_or(0, |&(queries, _)| queries)),
        };
        Case { batch, seqlen_q: queries, seqlen_k: self.appended(queries), ..self.kind }.shapes()
    }

    /// The axes that a call sees of these: a packed one has no batch axis.
    pub fn axes<'a, T>(&self, all: &'a [T]) -> &'a [T] {
        &all[usize::from(self.spare.is_some())..]
    }

    /// Where a sequence with these queries has its new keys, as tokens counted through the whole batch.
    pub fn new_tokens(&self, sequence: usize, queries: &Range<usize>) -> Range<usize> {
        let count = self.appended(queries.len());
        let first = if self.spare.is_some() { queries.start } else { sequence * count };
        first..first + count
    }
}
