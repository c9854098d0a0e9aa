//! The sizes of a problem, before any tensor exists.

use super::cache::KvCache;
use super::extents::Extents;
use super::extras::Extras;
use super::layout::{Layout, Stored};
use super::operands::{Operand, Operands};
use super::types::Types;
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
}

impl Shape {
    /// A shape without offsets, cache, slopes or sinks.
    pub fn dense(types: impl Into<Types>, extents: [impl Into<Extents>; 3]) -> Self {
        let [q, k, v] = extents.map(Into::into);
        Self { types: types.into(), q, k, v, extras: Arc::default(), backward: false }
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
                _ => (queries, self.k.length),
            }
        })
    }

    /// The length of `k`; in a cache, that of the longest sequence.
    pub fn seqlen_k(&self) -> usize {
        self.cache().map_or(self.k.length, |_| self.sequences().map(|(_, keys)| keys).max().unwrap_or(0))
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
        Operands { q: self.q, k: self.k, v: self.v, k_new, v_new, dout }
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
