//! The queries, keys and values that a row meets. Nothing else in the reference knows of caches, rotary embedding or
//! descales.

use super::sequence::{Placed, Sequence};
use super::{Array, Reference};
use crate::DType;
use crate::raw::Lists;

/// Room for one query, key or value.
pub(super) struct Vector(Vec<f32>, Vec<f64>);

impl Vector {
    pub fn new(dim: usize) -> Self {
        Self(vec![0.0; dim], vec![0.0; dim])
    }

    pub fn load(&mut self, array: &Array, index: [usize; 3]) -> &mut [f64] {
        array.load(index, &mut self.0);
        self.1.iter_mut().zip(&self.0).for_each(|(wide, &narrow)| *wide = narrow.into());
        &mut self.1
    }
}

#[derive(Clone, Copy)]
pub(super) struct Vectors<'a> {
    pub call: &'a Reference<'a>,
    pub lists: &'a Lists,
}

impl Vectors<'_> {
    pub fn query<'v>(&self, Placed { row, sequence, keys, .. }: &Placed, room: &'v mut Vector) -> &'v [f64] {
        let (query, options) = (room.load(&self.call.inputs.q, [row.batch, row.query, row.head]), &self.call.options);
        if !keys.is_empty() {
            let sizes = &self.lists.sizes;
            self.descale([0; 2], query, sequence, row.head / (sizes.heads / sizes.kv_heads), false);
            let is_masked = options.has_window();
            self.rotate(
                query,
                self.first_new(sequence) + if is_masked { row.query - sequence.queries.start } else { 0 },
            );
        }
        query
    }

    /// One head's key at a position of a sequence.
    pub fn key<'v>(&self, sequence: &Sequence, position: usize, head: usize, room: &'v mut Vector) -> &'v [f64] {
        let (key, slot) = (self.load(0, sequence, position, head, room), sequence.keys.start + position);
        let is_new = slot >= self.first_new(sequence);
        if is_new {
            self.rotate(key, slot);
        }
        self.descale([1; 2], key, sequence, head, is_new);
        key
    }

    pub fn value<'v>(&self, sequence: &Sequence, position: usize, head: usize, room: &'v mut Vector) -> &'v [f64] {
        let value = self.load(1, sequence, position, head, room);
        self.descale([2; 2], value, sequence, head, sequence.keys.start + position >= self.first_new(sequence));
        value
    }

    /// A row's `qv`, if the call has one.
    pub fn qv(&self, Placed { row, .. }: &Placed, room: &mut Vector) -> Option<Vec<f64>> {
        self.call.inputs.optional.qv.map(|qv| room.load(&qv, row.index()).to_vec())
    }

    /// A value as `qv` meets it, which is with the keys' descale.
    pub fn latent<'v>(&self, sequence: &Sequence, position: usize, head: usize, room: &'v mut Vector) -> &'v [f64] {
        let latent = self.load(1, sequence, position, head, room);
        self.descale([2, 1], latent, sequence, head, sequence.keys.start + position >= self.first_new(sequence));
        latent
    }

    /// Applies the second of two descales, of Q, K or V. A vector that `is_new` to an e4m3 cache is quantised by the first.
    fn descale(&self, which: [usize; 2], vector: &mut [f64], sequence: &Sequence, kv_head: usize, is_new: bool) {
        if self.lists.sizes.kv_dtype != DType::E4m3 {
            return;
        }
        let descales = &self.call.inputs.optional.descales;
        let [stored, read] =
            which.map(|which| descales[which].map_or(1.0, |list| list.number([sequence.index, kv_head])));
        for x in vector {
            *x = f64::from(read) * if is_new { DType::E4m3.round((*x as f32 / stored).into()) } else { *x };
        }
    }

    /// From the keys if `which` is 0, and from the values if it is 1.
    fn load<'v>(
        &self,
        which: usize,
        sequence: &Sequence,
        position: usize,
        head: usize,
        room: &'v mut Vector,
    ) -> &'v mut [f64] {
        let (inputs, position) = (&self.call.inputs, sequence.keys.start + position);
        if let Some(new) = position.checked_sub(self.first_new(sequence)) {
            let token = self.lists.appended(sequence.index).start + new;
            return room.load([&inputs.k, &inputs.v][which], [sequence.index, token, head]);
        }
        let [row_or_page, row] = self.lists.slot(sequence.index, position);
        room.load(inputs.attended()[which].1, [row_or_page, row, head])
    }

    /// The slot of a sequence's first appended key.
    fn first_new(&self, sequence: &Sequence) -> usize {
        sequence.keys.end - self.lists.appended(sequence.index).len()
    }

    /// Applies rotary embedding, if there is any, and rounds the result as a cache would hold it.
    fn rotate(&self, vector: &mut [f64], position: usize) {
        let Some((rotary, [_, dim])) = self.call.inputs.optional.rotary.zip(self.lists.sizes.rotary) else { return };
        let [cos, sin] =
            [rotary.cos, rotary.sin].map(|table| Vector::new(dim / 2).load(&table, [0, 0, position]).to_vec());
        let round = |x: f64| self.lists.sizes.dtype.round(x);
        for t in 0..dim / 2 {
            let (i, j) = if rotary.interleaved { (2 * t, 2 * t + 1) } else { (t, t + dim / 2) };
            let (x, y) = (vector[i], vector[j]);
            (vector[i], vector[j]) = (round(x * cos[t] - y * sin[t]), round(y * cos[t] + x * sin[t]));
        }
    }
}

/// Eight independent sums, so that the loop vectorises.
pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

pub(super) fn add_scaled(sum: &mut [f64], weight: f64, value: &[f64]) {
    sum.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
}
