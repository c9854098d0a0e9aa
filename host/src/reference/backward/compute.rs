//! The textbook formulas, one query and one key at a time.
//!
//! ```text
//! dS = P (dO . V - delta)      dQ = scale sum(dS K)      dK = scale sum(dS Q)      dV = sum(P dO)
//! ```

use super::stats::{self, RowStats};
use super::{ExpectedGradients, GradientRow, Upstream};
use crate::Result;
use crate::raw::Lists;
use crate::reference::compute::{BLOCK, Forward, Logits};
use crate::reference::sequence::{Placed, Sequence, span};
use crate::reference::vectors::{Vector, add_scaled, dot};
use crate::reference::{Array, Reference, Row};
use rayon::prelude::*;
use std::ops::Range;

pub fn gradients(
    call: &Reference,
    upstream: &Upstream,
    lists: &Lists,
    [queries, keys, sinks, biases]: [&[Row]; 4],
) -> Result<ExpectedGradients> {
    let (sizes, shape, is_trusting) = (lists.sizes, lists.sizes.rows(), upstream.trusted.is_some());
    let keys: Vec<_> = keys.iter().map(|&row| (row, Sequence::of_key(row, lists))).collect();
    let key_blocks = blocks(&keys, |a, b| (a.0.head, &a.1) == (b.0.head, &b.1));

    let mut is_needed = vec![false; shape.iter().product()];
    let seeing = key_blocks.iter().flat_map(|block| seeing(call, lists, block).map(|placed| placed.row));
    let own = if is_trusting { &[] } else { queries };
    let of_sinks = sinks.iter().flat_map(|sink| of_head(sink.head, shape));
    let of_biases = biases.iter().flat_map(|&row| sharing(call, row, shape));
    seeing
        .chain(of_sinks)
        .chain(of_biases)
        .chain(own.iter().copied())
        .for_each(|row| is_needed[row.place(shape)] = true);
    let needed: Vec<_> = (0..is_needed.len()).filter(|&n| is_needed[n]).map(|n| Row::nth(n, shape)).collect();
    let computed = if is_trusting { queries.len() } else { needed.len() };
    let forward = Forward::new(call, lists, computed + queries.len() + keys.len())?;
    let stats =
        stats::trusted(&forward, upstream, &needed).unwrap_or_else(|| stats::computed(&forward, upstream, &needed));
    let lses = stats.iter().map(|row_stats| row_stats.normalisers[0].lse().abs()).filter(|lse| lse.is_finite());
    let doubt = 1e-3 + 1e-5 * lses.fold(0.0, f64::max) + sizes.dtype.unit_roundoff();
    let mut pass = Pass { call, upstream, lists, forward: &forward, stats: vec![RowStats::default(); is_needed.len()] };
    needed.iter().zip(stats).for_each(|(row, row_stats)| pass.stats[row.place(shape)] = row_stats);

    let own_stats = if is_trusting {
        stats::computed(&forward, upstream, queries)
    } else {
        queries.iter().map(|&row| *pass.row_stats(row)).collect()
    };
    let queries: Vec<_> = queries.iter().map(|&row| Placed::new(row, lists, &call.options)).zip(own_stats).collect();
    let query_blocks = blocks(&queries, |(a, _), (b, _)| (a.row.head, &a.sequence) == (b.row.head, &b.sequence));
    let dq = query_blocks.into_par_iter().flat_map_iter(|block| pass.queries(block)).collect();
    let (dk, dv) = key_blocks.into_par_iter().flat_map_iter(|block| pass.keys(block)).unzip();
    let dsinks = sinks.par_iter().map(|&row| pass.sink(row)).collect();
    let (dbias, bias) = (biases.par_iter().map(|&row| pass.bias(row)).collect(), call.inputs.optional.any_bias());
    let bias_shape = bias.map_or(Vec::new(), |(_, bias)| bias.shape().to_vec());
    Ok(ExpectedGradients {
        sizes,
        bias_shape,
        rows: [dq, dk, dv, dsinks, dbias],
        doubt: if is_trusting { doubt } else { 0.0 },
    })
}

/// Runs of rows that are `alike`, short enough to keep every thread busy.
fn blocks<T>(rows: &[T], alike: impl FnMut(&T, &T) -> bool) -> Vec<&[T]> {
    let len = (rows.len() / (2 * rayon::current_num_threads())).clamp(1, BLOCK);
    rows.chunk_by(alike).flat_map(|run| run.chunks(len)).collect()
}

/// A query with its output's gradient, or a key with its value.
type Side = [Vec<f64>; 2];

struct Pass<'a> {
    call: &'a Reference<'a>,
    upstream: &'a Upstream<'a>,
    lists: &'a Lists,
    forward: &'a Forward<'a>,
    /// In the LSE's order. Only those that are needed are filled in.
    stats: Vec<RowStats>,
}

impl Pass<'_> {
    /// dQ for queries of one sequence and head.
    fn queries(&self, block: &[(Placed, RowStats)]) -> Vec<GradientRow> {
        let (sizes, Placed { row, sequence, .. }) = (&self.lists.sizes, &block[0].0);
        let mut rooms = self.rooms();
        let own: Vec<Side> = block.iter().map(|own| self.query(own.0.row, &mut rooms).map(<[f64]>::to_vec)).collect();
        let mut dq: Vec<_> = block.iter().map(|(placed, _)| GradientRow::zero(placed.row, sizes.head_dim)).collect();
        for position in span(block.iter().map(|(placed, _)| placed)) {
            let at = Row { head: row.head / group(self.lists), query: sequence.keys.start + position, ..*row };
            let key = self.key(at, &mut rooms);
            for (((placed, row_stats), [q, dout]), dq) in block.iter().zip(&own).zip(&mut dq) {
                if let Some([ds, ..]) = self.ds_and_p(placed, row_stats, position, [q, dout], key) {
                    dq.add(ds, key[0]);
                }
            }
        }
        self.forward.advance(block.len());
        dq.into_iter().map(|dq| self.finish(dq, self.forward.score_mod.scale)).collect()
    }

    /// dK and dV for keys of one sequence and head.
    fn keys(&self, block: &[(Row, Sequence)]) -> Vec<(GradientRow, GradientRow)> {
        let (sizes, mut rooms) = (&self.lists.sizes, self.rooms());
        let own: Vec<Side> = block.iter().map(|own| self.key(own.0, &mut rooms).map(<[f64]>::to_vec)).collect();
        let zeros = |row| (GradientRow::zero(row, sizes.head_dim), GradientRow::zero(row, sizes.value_dim));
        let mut sums: Vec<_> = block.iter().map(|&(row, _)| zeros(row)).collect();
        for placed in seeing(self.call, self.lists, block) {
            let query = self.query(placed.row, &mut rooms);
            for ([k, v], (dk, dv)) in own.iter().zip(&mut sums) {
                let position = dk.row.query - placed.sequence.keys.start;
                if let Some([ds, p, _]) = self.ds_and_p(&placed, self.row_stats(placed.row), position, query, [k, v]) {
                    dk.add(ds, query[0]);
                    dv.add(p, query[1]);
                }
            }
        }
        self.forward.advance(block.len());
        sums.into_iter().map(|(dk, dv)| (self.finish(dk, self.forward.score_mod.scale), self.finish(dv, 1.0))).collect()
    }

    /// A sink is a logit whose value is 0.
    fn sink(&self, row: Row) -> GradientRow {
        let mut sum = GradientRow::zero(row, 1);
        if let Some(sink) = self.forward.score_mod.sink(row.head) {
            for RowStats { normalisers, deltas } in
                of_head(row.head, self.lists.sizes.rows()).map(|row| self.row_stats(row))
            {
                let [exact, plain] = normalisers.map(|normaliser| normaliser.probability(sink));
                sum.add([-exact * deltas[0], self.round(-self.round(plain) * deltas[1])], &[1.0]);
            }
        }
        self.finish(sum, 1.0)
    }

    /// One row of the gradient of the bias.
    fn bias(&self, row: Row) -> GradientRow {
        let ([_, _, _, width], masks) = (bias_shape(self.call).unwrap_or_default(), &self.forward.score_mod.masks);
        let (mut sum, mut rooms) = (GradientRow::zero(row, width), [self.rooms(), self.rooms()]);
        for row in sharing(self.call, row, self.lists.sizes.rows()) {
            let ([of_query, of_key], placed) = (&mut rooms, Placed::new(row, self.lists, &self.call.options));
            let query = self.query(row, of_query);
            for position in placed.keys.clone() {
                let key = self.key(Row { head: row.head / group(self.lists), query: position, ..row }, of_key);
                let terms = self.ds_and_p(&placed, self.row_stats(row), position, query, key);
                if let Some(([.., [exact, plain]], column)) = terms.zip(masks.bias_column(&placed, position)) {
                    (sum.exact[column], sum.plain[column]) = (sum.exact[column] + exact, sum.plain[column] + plain);
                }
            }
        }
        self.finish(sum, 1.0)
    }

    /// If the row sees the key: the gradient of their scaled product, the probability after dropout, and the gradient of
    /// the logit. Each is exact, then plain.
    fn ds_and_p(
        &self,
        placed: &Placed,
        RowStats { normalisers, deltas }: &RowStats,
        position: usize,
        [q, dout]: [&[f64]; 2],
        [k, v]: [&[f64]; 2],
    ) -> Option<[[f64; 2]; 3]> {
        let (score_mod, round) = (&self.forward.score_mod, |x| self.round(x));
        let (logits, derivative) =
            placed.keys.contains(&position).then(|| score_mod.logit(dot(q, k), placed, position))?;
        let (p, dropout_factor) = (
            [0, 1].map(|kind| normalisers[kind].probability(logits[kind])),
            score_mod.dropout_factor(placed, position),
        );
        let dp = dropout_factor * dot(dout, v);
        let of_logit = [p[0] * (dp - deltas[0]), round(p[1]) * (round(dp) - deltas[1])];
        let terms = [of_logit.map(|ds| ds * derivative), p.map(|p| dropout_factor * p), of_logit];
        Logits::is_visible(&logits).then(|| terms.map(|[exact, plain]| [exact, round(plain)]))
    }

    fn query<'v>(&self, row: Row, rooms: &'v mut [Vector; 2]) -> [&'v [f64]; 2] {
        load([&self.call.inputs.q, &self.upstream.dout], row, rooms)
    }

    fn key<'v>(&self, row: Row, rooms: &'v mut [Vector; 2]) -> [&'v [f64]; 2] {
        load([&self.call.inputs.k, &self.call.inputs.v], row, rooms)
    }

    fn rooms(&self) -> [Vector; 2] {
        [self.lists.sizes.head_dim, self.lists.sizes.value_dim].map(Vector::new)
    }

    fn row_stats(&self, row: Row) -> &RowStats {
        &self.stats[row.place(self.lists.sizes.rows())]
    }

    fn round(&self, x: f64) -> f64 {
        self.lists.sizes.dtype.round(x)
    }

    fn finish(&self, mut sum: GradientRow, factor: f64) -> GradientRow {
        sum.exact.iter_mut().for_each(|x| *x *= factor);
        sum.plain.iter_mut().for_each(|x| *x = self.round(*x * factor));
        sum
    }
}

fn load<'v>(arrays: [&Array; 2], row: Row, [first, second]: &'v mut [Vector; 2]) -> [&'v [f64]; 2] {
    [first.load(arrays[0], row.index()), second.load(arrays[1], row.index())]
}

/// The queries that see any of these keys.
fn seeing(call: &Reference, lists: &Lists, block: &[(Row, Sequence)]) -> impl Iterator<Item = Placed> {
    let (Row { batch, head, .. }, ref sequence) = block[0];
    let heads = head * group(lists)..(head + 1) * group(lists);
    let rows = heads.flat_map(move |head| sequence.queries.clone().map(move |query| Row { batch, head, query }));
    let sees = |keys: &Range<usize>| block.iter().any(|(key, _)| keys.contains(&(key.query - sequence.keys.start)));
    rows.map(|row| Placed::new(row, lists, &call.options)).filter(move |placed| sees(&placed.keys))
}

/// The shape of the call's bias, or of its relative bias, as (batch, heads, queries, columns).
pub fn bias_shape(call: &Reference) -> Option<[usize; 4]> {
    match *call.inputs.optional.any_bias()?.1.shape() {
        [heads, columns] => Some([1, heads, 1, columns]),
        ref shape => shape.try_into().ok(),
    }
}

/// The queries that share a row of the bias.
fn sharing(call: &Reference, row: Row, shape: [usize; 3]) -> impl Iterator<Item = Row> {
    let own = bias_shape(call).unwrap_or_default();
    let span = [0, 1, 2].map(|axis| if own[axis] == 1 { shape[axis] } else { 1 });
    let rows = (0..span.iter().product()).map(move |n| Row::nth(n, span));
    rows.map(move |Row { batch, head, query }| Row {
        batch: row.batch + batch,
        head: row.head + head,
        query: row.query + query,
    })
}

fn of_head(head: usize, [batch, _, queries]: [usize; 3]) -> impl Iterator<Item = Row> {
    (0..batch * queries).map(move |n| Row { batch: n / queries, head, query: n % queries })
}

fn group(lists: &Lists) -> usize {
    lists.sizes.heads / lists.sizes.kv_heads
}

impl GradientRow {
    fn zero(row: Row, dim: usize) -> Self {
        Self { row, exact: vec![0.0; dim], plain: vec![0.0; dim] }
    }

    fn add(&mut self, [exact, plain]: [f64; 2], vector: &[f64]) {
        add_scaled(&mut self.exact, exact, vector);
        add_scaled(&mut self.plain, plain, vector);
    }
}
