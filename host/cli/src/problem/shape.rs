//! The sizes of a problem, before any tensor exists.

use super::cache::KvCache;
use super::extents::Extents;
use super::extras::Extras;
use super::layout::{Layout, Stored};
use super::operands::{Operand, Operands};
use super::types::Types;
use crate::failure::Result;
use std::sync::Arc;

/// [`Shape::plan`] checks that the extents agree.
#[derive(Clone)]
pub struct Shape {
    pub types: Types,
    pub q: Extents,
    pub k: Extents,
    pub v: Extents,
    /// Shared between clones, since a cache's lists can be long.
    pub extras: Arc<Extras>,
    /// Whether a backward pass follows the forward one.
    pub backward: bool,
    pub mla: Option<Mla>,
}

/// How keys contain their values.
#[derive(Clone, Copy)]
pub enum Mla {
    /// The values are the first columns of `k`, and are not stored apart.
    ValuesInKeys,
    /// There is a `qv` of these extents.
    Qv(Extents),
}

impl Shape {
    /// A shape without offsets, cache, slopes or sinks.
    pub fn dense(types: impl Into<Types>, extents: [impl Into<Extents>; 3]) -> Self {
        let [q, k, v] = extents.map(Into::into);
        Self { types: types.into(), q, k, v, extras: Arc::default(), backward: false, mla: None }
    }

    pub fn extras_mut(&mut self) -> &mut Extras {
        Arc::make_mut(&mut self.extras)
    }

    pub fn with_types(&self, types: Types) -> Self {
        Self { types, ..self.clone() }
    }

    /// Whether the queries are packed.
    pub fn is_packed(&self) -> bool {
        self.extras.query_offsets().is_some()
    }

    pub fn cache(&self) -> Option<&KvCache> {
        self.extras.cache.as_ref()
    }

    pub fn appends(&self) -> bool {
        self.cache().is_some_and(|cache| cache.new.is_some())
    }

    pub fn has_values_in_keys(&self) -> bool {
        matches!(self.mla, Some(Mla::ValuesInKeys))
    }

    /// The terms of a dot product.
    pub fn score_dim(&self) -> usize {
        self.q.dim + self.extents().qv.dim
    }

    /// The number of sequences.
    pub fn batch(&self) -> usize {
        self.extras.query_offsets().map_or(self.q.batch, |offsets| offsets.len() - 1)
    }

    /// The numbers of queries and of keys of each sequence.
    pub fn sequences(&self) -> impl Iterator<Item = (usize, usize)> {
        let length = |offsets: &[i32], index: usize| (offsets[index + 1] - offsets[index]) as usize;
        (0..self.batch()).map(move |index| {
            let queries = self.extras.query_offsets().map_or(self.q.length, |offsets| length(offsets, index));
            match (&self.extras.offsets, self.cache()) {
                (Some([_, offsets]), _) => (queries, length(offsets, index)),
                (_, Some(cache)) => (queries, cache.keys(index)),
                _ => (queries, self.extras.masks.places().unwrap_or(self.k.length)),
            }
        })
    }

    /// The length of `k`; in a cache, that of the longest sequence, and with `indices` that of a list.
    pub fn seqlen_k(&self) -> usize {
        let uncached = self.extras.masks.places().unwrap_or(self.k.length);
        self.cache().map_or(uncached, |_| self.sequences().map(|(_, keys)| keys).max().unwrap_or(0))
    }

    /// Those of the LSE's extents that it really has: a packed batch has no batch axis.
    pub fn stored_lse(&self) -> Vec<usize> {
        self.lse()[usize::from(self.is_packed())..].to_vec()
    }

    pub fn stored_out(&self, layout: Layout) -> Stored {
        Stored::new(self.out(), self.is_packed(), layout)
    }

    /// The inputs that it lacks are empty.
    pub fn extents(&self) -> Operands<Extents> {
        let [k_new, v_new] = self.cache().and_then(|cache| cache.new).unwrap_or_default();
        let dout = if self.backward { self.out() } else { Extents::default() };
        let (v, qv) = match self.mla {
            None => (self.v, Extents::default()),
            Some(Mla::ValuesInKeys) => Default::default(),
            Some(Mla::Qv(qv)) => (self.v, qv),
        };
        Operands { q: self.q, k: self.k, v, k_new, v_new, dout, qv }
    }

    pub fn stored(&self, layout: Layout) -> Operands<Stored> {
        let extents = self.extents();
        Operands::from_fn(|operand| {
            let packed = if matches!(operand, Operand::K | Operand::V) {
                self.extras.offsets.is_some()
            } else {
                self.is_packed()
            };
            Stored::new(extents[operand], packed, layout)
        })
    }

    /// Q, K, V and any `qv` as a call takes them. `first_columns` makes the values of the keys that contain them.
    pub fn attended<T: Copy>(
        &self,
        Operands { q, k, v, qv, .. }: &Operands<T>,
        first_columns: impl Fn(T, usize) -> ferroflash::Result<T>,
    ) -> Result<([T; 3], Option<T>)> {
        let v = if self.has_values_in_keys() { first_columns(*k, self.v.dim)? } else { *v };
        Ok(([*q, *k, v], matches!(self.mla, Some(Mla::Qv(_))).then_some(*qv)))
    }

    pub fn out(&self) -> Extents {
        Extents { dim: self.v.dim, ..self.q }
    }

    pub fn lse(&self) -> [usize; 3] {
        [self.q.batch, self.q.heads, self.q.length]
    }

    pub fn rows(&self) -> usize {
        self.q.rows()
    }
}
