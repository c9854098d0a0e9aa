//! The textbook formula: all scores, their softmax, the weighted sum.

use super::score_mod::{Normaliser, ScoreMod};
use super::sequence::{Placed, span};
use super::vectors::{Vector, Vectors, add_scaled, dot};
use super::{ExpectedRow, Reference, Row, tf32};
use crate::raw::Lists;
use crate::sizes::Sizes;
use crate::{DType, Result, Softmax};
use rayon::prelude::*;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

/// Rows that share one pass over their keys and values.
pub(super) const BLOCK: usize = 16;
/// A pass takes fewer rows rather than hold more scores than this.
const SCORES: usize = 1 << 22;

/// A call that is ready to compute, and the count of its progress.
pub(super) struct Forward<'a> {
    vectors: Vectors<'a>,
    pub score_mod: ScoreMod<'a>,
    done: AtomicU64,
    total: u64,
}

impl<'a> Forward<'a> {
    /// `total` is the number of rows that the progress will reach.
    pub fn new(call: &'a Reference, lists: &'a Lists, total: usize) -> Result<Self> {
        let score_mod = ScoreMod::of(call, &lists.sizes)?;
        Ok(Self { vectors: Vectors { call, lists }, score_mod, done: AtomicU64::new(0), total: total as u64 })
    }

    pub fn sizes(&self) -> &Sizes {
        &self.vectors.lists.sizes
    }

    pub fn advance(&self, rows: usize) {
        (self.vectors.call.progress)(self.done.fetch_add(rows as u64, Ordering::Relaxed) + rows as u64, self.total);
    }

    pub fn rows(&self, rows: &[Row]) -> Vec<ExpectedRow> {
        let (vectors @ Vectors { call, lists }, sizes) = (self.vectors, self.sizes());
        let placed: Vec<_> = rows.iter().map(|&row| Placed::new(row, lists, &call.options)).collect();
        let kv_head = |placed: &Placed| placed.row.head / (sizes.heads / sizes.kv_heads);
        let share_keys = |a: &Placed, b: &Placed| {
            let meet = a.keys.start <= b.keys.end && b.keys.start <= a.keys.end;
            a.sequence == b.sequence && kv_head(a) == kv_head(b) && meet
        };
        let block_len =
            |run: &[Placed]| (SCORES / run.iter().map(|row| row.keys.len()).fold(1, usize::max)).clamp(1, BLOCK);
        let blocks: Vec<_> = placed.chunk_by(share_keys).flat_map(|run| run.chunks(block_len(run))).collect();
        let compute = |block: &[Placed]| {
            let pass = Pass { vectors, sizes, score_mod: &self.score_mod, block, kv_head: kv_head(&block[0]) };
            let logits = pass.logits();
            let mut results = pass.multiply_values(&logits);
            if call.options.softmax == Softmax::TensorFull {
                tf32::allow(&pass, &logits, &mut results);
            }
            self.advance(block.len());
            results
        };
        blocks.into_par_iter().flat_map_iter(compute).collect()
    }
}

/// One row's logits.
pub(super) struct Logits {
    /// The position of the first key that it sees.
    pub first: usize,
    /// Each is exact, then plain.
    pub keys: Vec<[f64; 2]>,
    pub sink: Option<f64>,
    /// In e4m3, about the largest partial sum of any of its scaled dot products.
    reach: f64,
}

impl Logits {
    /// That of the key at `position`, if the row sees it.
    pub fn at(&self, position: usize) -> Option<[f64; 2]> {
        self.keys.get(position.checked_sub(self.first)?).copied().filter(Self::is_visible)
    }

    pub fn is_visible([exact, _]: &[f64; 2]) -> bool {
        *exact != f64::NEG_INFINITY
    }

    /// The sink is not a score, so it is never rounded.
    fn normalisers(&self) -> [Normaliser; 2] {
        [0, 1].map(|kind| Normaliser::of(self.keys.iter().map(|logits| logits[kind]).chain(self.sink)))
    }
}

/// The work on a few rows that read the keys and values of one sequence and head.
pub(super) struct Pass<'a> {
    vectors: Vectors<'a>,
    pub sizes: &'a Sizes,
    score_mod: &'a ScoreMod<'a>,
    block: &'a [Placed],
    kv_head: usize,
}

impl Pass<'_> {
    /// The keys that any of the rows sees.
    pub fn positions(&self) -> Range<usize> {
        span(self.block.iter())
    }

    pub fn value<'v>(&self, position: usize, room: &'v mut Vector) -> &'v [f64] {
        self.vectors.value(&self.block[0].sequence, position, self.kv_head, room)
    }

    fn logits(&self) -> Vec<Logits> {
        let mut vector = Vector::new(self.sizes.head_dim);
        let start = |placed @ Placed { row, keys, .. }: &Placed| {
            let query = self.vectors.query(placed, &mut vector).to_vec();
            (
                query,
                Logits {
                    first: keys.start,
                    keys: Vec::with_capacity(keys.len()),
                    sink: self.score_mod.sink(row.head),
                    reach: 0.0,
                },
            )
        };
        let (queries, mut logits): (Vec<_>, Vec<_>) = self.block.iter().map(start).unzip();
        let (sequence, mut room) = (&self.block[0].sequence, Vector::new(self.sizes.value_dim));
        let qvs: Vec<_> = self.block.iter().map(|placed| self.vectors.qv(placed, &mut room)).collect();
        for position in self.positions() {
            let key = self.vectors.key(sequence, position, self.kv_head, &mut vector);
            let latent = self.sizes.has_qv.then(|| self.vectors.latent(sequence, position, self.kv_head, &mut room));
            for (((placed, query), qv), logits) in self.block.iter().zip(&queries).zip(&qvs).zip(&mut logits) {
                if placed.keys.contains(&position) {
                    let product = dot(query, key) + qv.as_ref().zip(latent).map_or(0.0, |(qv, latent)| dot(qv, latent));
                    logits.keys.push(self.score_mod.logit(product, placed, position).0);
                    if self.sizes.dtype == DType::E4m3 {
                        let spread = (dot(query, query) * dot(key, key) / key.len() as f64).sqrt();
                        logits.reach = logits.reach.max(self.score_mod.scale.abs() * (product.abs() + spread));
                    }
                }
            }
        }
        logits
    }

    fn multiply_values(&self, logits: &[Logits]) -> Vec<ExpectedRow> {
        let round = |x| self.sizes.dtype.output().round(x);
        let round_probability = |x: f64, row: Normaliser| match self.sizes.dtype {
            DType::E4m3 => DType::E4m3.round(256.0 * x / row.largest_probability()) / 256.0 * row.largest_probability(),
            _ => round(x),
        };
        let zeros = || vec![0.0; self.sizes.value_dim];
        let start = |(Placed { row, .. }, logits): (&Placed, &Logits)| {
            let normalisers = logits.normalisers();
            let (lse, keys) =
                (normalisers[0].lse(), logits.keys.iter().filter(|logits| Logits::is_visible(logits)).count());
            let logit_doubt = logits.reach * self.sizes.head_dim as f64 / f64::from(1 << 14);
            ExpectedRow { row: *row, out: zeros(), plain: zeros(), lse, keys, normalisers, tf32: None, logit_doubt }
        };
        let mut results: Vec<_> = self.block.iter().zip(logits).map(start).collect();
        let mut vector = Vector::new(self.sizes.value_dim);
        for position in self.positions() {
            let value = self.value(position, &mut vector);
            for ((result, logits), placed) in results.iter_mut().zip(logits).zip(self.block) {
                if let Some([logit, plain_logit]) = logits.at(position) {
                    let ([exact, plain], dropout_factor) =
                        (result.normalisers, self.score_mod.dropout_factor(placed, position));
                    add_scaled(&mut result.out, dropout_factor * exact.probability(logit), value);
                    add_scaled(
                        &mut result.plain,
                        round_probability(dropout_factor * plain.probability(plain_logit), plain),
                        value,
                    );
                }
            }
        }
        results.iter_mut().flat_map(|result| &mut result.plain).for_each(|x| *x = round(*x));
        results
    }
}
