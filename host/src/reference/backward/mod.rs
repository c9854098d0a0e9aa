//! The gradients of attention in `f64`.

mod compare;
mod compute;
mod stats;
#[cfg(test)]
mod tests;

pub use compare::GradientComparison;

use super::sequence::Placed;
use super::{Array, Reference, Row, Selection};
use crate::error::{Result, require};
use crate::sizes::Sizes;

/// The gradients that arrive at a forward pass's results.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Upstream<'a> {
    dout: Array<'a>,
    dlse: Option<&'a [f32]>,
    trusted: Option<(Array<'a>, &'a [f32])>,
}

impl<'a> Upstream<'a> {
    /// The gradient of the output, in its shape.
    pub fn new(dout: Array<'a>) -> Self {
        Self { dout, dlse: None, trusted: None }
    }

    /// Adds the gradient of the LSE, in its shape.
    pub fn dlse(self, dlse: &'a [f32]) -> Self {
        Self { dlse: Some(dlse), ..self }
    }

    /// Works out dK, dV and the sinks' gradient from a forward result that has been checked separately. A row of them
    /// then costs in proportion to the length, and not to its square. Their bounds allow for that LSE's own error.
    pub fn trusting(self, out: Array<'a>, lse: &'a [f32]) -> Self {
        Self { trusted: Some((out, lse)), ..self }
    }

    fn check(&self, sizes: &Sizes) -> Result<()> {
        let (out, lse) = self.trusted.unzip();
        for (name, array) in [("dout", Some(self.dout)), ("out", out)] {
            array.map_or(Ok(()), |array| array.expect_shape(name, &sizes.out()))?;
        }
        let shape = sizes.rows();
        for (name, list) in [("dlse", self.dlse), ("lse", lse)] {
            let (len, wanted) = (list.map(<[f32]>::len), shape.iter().product());
            let len = len.unwrap_or(wanted);
            require!(len == wanted, "the length of {name}", "{len}", "that of the shape {shape:?}");
        }
        Ok(())
    }
}

/// One result of a backward pass.
///
/// In a [`Row`] of `Dk` or `Dv`, the head is a KV head and the query is a key. `Dsinks` has a row of one element for
/// each head. A row of `Dbias` is one of the bias, and a relative bias has one for each of its heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Gradient {
    Dq,
    Dk,
    Dv,
    Dsinks,
    Dbias,
}

/// The right answer for one row of a gradient.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GradientRow {
    /// Which row.
    pub row: Row,
    /// Computed in `f64`.
    pub exact: Vec<f64>,
    /// With the scores, the probabilities, the output and the gradients of all of them and of the inputs each
    /// rounded to the inputs' type.
    pub plain: Vec<f64>,
}

/// The right gradients for the rows that were asked for.
#[derive(Clone, Debug)]
pub struct ExpectedGradients {
    sizes: Sizes,
    /// By [`Gradient`].
    rows: [Vec<GradientRow>; 5],
    bias_shape: Vec<usize>,
    /// The relative error that trusted LSEs may give the probabilities.
    doubt: f64,
}

impl ExpectedGradients {
    /// Those of `Dsinks` are empty if the call has no sinks, and those of `Dbias` if it has no bias or is packed.
    pub fn rows(&self, gradient: Gradient) -> &[GradientRow] {
        &self.rows[gradient as usize]
    }

    /// Only the rows that `keep` accepts. A comparison with them takes its bounds from them alone.
    #[must_use]
    pub fn subset(&self, keep: impl Fn(Gradient, &GradientRow) -> bool) -> Self {
        let kept = |gradient| self.rows(gradient).iter().filter(|row| keep(gradient, row)).cloned().collect();
        let rows = [Gradient::Dq, Gradient::Dk, Gradient::Dv, Gradient::Dsinks, Gradient::Dbias].map(kept);
        Self { rows, bias_shape: self.bias_shape.clone(), ..*self }
    }
}

impl Reference<'_> {
    /// Computes the gradients of a call without a cache, on all cores.
    ///
    /// [`Reference::sample`] applies to each gradient. With [`Reference::rows`], dK and dV get the keys that those
    /// queries line up with, the sinks their heads, and the bias their rows.
    pub fn backward(&self, upstream: Upstream) -> Result<ExpectedGradients> {
        require!(self.inputs.optional.cache.is_none(), "a cache", "given to a backward pass", "dense or packed keys");
        let lists = self.lists()?;
        let sizes = lists.sizes;
        sizes.expect_differentiable()?;
        upstream.check(&sizes)?;
        let queries = self.selection.rows(sizes.rows())?;
        let (keys, mut sinks) = if let Selection::Chosen(_) = self.selection {
            let lined_up = |&row: &Row| {
                let Placed { sequence, diagonal, .. } = Placed::new(row, &lists, &self.options);
                let query = sequence.keys.clone().nth(usize::try_from(diagonal).ok()?)?;
                Some(Row { head: row.head / (sizes.heads / sizes.kv_heads), query, ..row })
            };
            let heads = queries.iter().map(|row| Row { batch: 0, head: row.head, query: 0 });
            (distinct(queries.iter().filter_map(lined_up)), distinct(heads))
        } else {
            let keys = self.selection.rows([sizes.rows()[0], sizes.kv_heads, sizes.seqlen_k])?;
            (keys, self.selection.rows([1, sizes.heads, 1])?)
        };
        sinks.retain(|_| self.inputs.optional.sinks.is_some());
        let biases = self.bias_rows(&sizes, &queries)?;
        compute::gradients(self, &upstream, &lists, [&queries, &keys, &sinks, &biases])
    }

    /// Those of the bias's gradient. A row costs as much as all the queries that share it, so a sample has fewer.
    fn bias_rows(&self, sizes: &Sizes, queries: &[Row]) -> Result<Vec<Row>> {
        let Some([batch, heads, rows, (1..)]) = compute::bias_shape(self).filter(|_| !sizes.packed) else {
            return Ok(Vec::new());
        };
        let sharers = sizes.rows().iter().product::<usize>() / (batch * heads * rows).max(1);
        let own = |row: &Row| Row { batch: row.batch % batch, head: row.head % heads, query: row.query % rows };
        match self.selection {
            Selection::All => Selection::All.rows([batch, heads, rows]),
            Selection::Sample { count, seed } => {
                Selection::Sample { count: count.div_ceil(sharers.max(1)), seed }.rows([batch, heads, rows])
            }
            Selection::Chosen(_) => Ok(distinct(queries.iter().map(own))),
        }
    }
}

fn distinct(rows: impl Iterator<Item = Row>) -> Vec<Row> {
    rows.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
