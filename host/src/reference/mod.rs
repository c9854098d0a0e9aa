//! Attention in `f64` on the CPU, and the rule that a result must meet against it. It shares no code with the kernels.
//!
//! ```
//! use ferroflash::reference::{Array, Reference};
//! use ferroflash::{Softmax, half::bf16};
//!
//! // One query and two equal keys: the output is the mean of the values.
//! let [q, k, v, out] = [&[1.0][..], &[0.0, 0.0], &[1.0, 3.0], &[2.0]]
//!     .map(|values| values.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>());
//! let array = |data| Array::new::<bf16>(data, &[1, <[bf16]>::len(data), 1, 1]);
//!
//! let expected = Reference::new(array(&q)?, array(&k)?, array(&v)?).compute()?;
//! assert!(expected.compare(array(&out)?, Some(&[2f32.ln()]), Softmax::Vector)?.passed());
//! # Ok::<(), ferroflash::Error>(())
//! ```

mod array;
mod backward;
mod compare;
mod compute;
mod dropout;
mod masks;
#[cfg(test)]
mod option_tests;
mod score_mod;
mod sequence;
#[cfg(test)]
mod tests;
mod tf32;
mod vectors;

pub use array::Array;
pub use backward::{ExpectedGradients, Gradient, GradientComparison, GradientRow, Upstream};
pub use compare::{Check, Comparison, Rule};

use crate::error::{Result, require};
use crate::inputs::{Inputs, OptionalInputs, setters};
use crate::raw::Lists;
use crate::sizes::Sizes;
use crate::{Options, Rotary};
use rand::{SeedableRng, rngs::SmallRng, seq::index};

/// One query of one head, by its index in the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    /// The sequence in the batch. Always 0 in a packed batch.
    pub batch: usize,
    /// The query head.
    pub head: usize,
    /// The position in the sequence; in a packed batch, among all tokens.
    pub query: usize,
}

impl Row {
    /// In the order of the LSE, whose shape is (batch, heads, queries).
    fn nth(n: usize, [_, heads, queries]: [usize; 3]) -> Self {
        Self { batch: n / queries / heads, head: n / queries % heads, query: n % queries }
    }

    /// The inverse of [`Self::nth`].
    fn place(self, [_, heads, queries]: [usize; 3]) -> usize {
        (self.batch * heads + self.head) * queries + self.query
    }

    /// Its index in an array.
    fn index(self) -> [usize; 3] {
        [self.batch, self.query, self.head]
    }
}

enum Selection {
    All,
    Sample { count: usize, seed: u64 },
    Chosen(Vec<Row>),
}

/// A forward pass to compute in `f64`, with the shapes of [`raw::Forward`](crate::raw::Forward) and any head dim.
///
/// Where a kernel would force the numbers of a list into bounds, this refuses them. It rounds rotated queries and keys to
/// their type, adds a bias in f32, and draws the kernels' dropout mask.
#[must_use]
pub struct Reference<'a> {
    inputs: Inputs<Array<'a>>,
    options: Options,
    selection: Selection,
    progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<'a> Reference<'a> {
    /// All rows, with the default options. The arrays' type is the one that the accuracy rule is stated for.
    pub fn new(q: Array<'a>, k: Array<'a>, v: Array<'a>) -> Self {
        Self::from_inputs(Inputs::new(q, k, v, OptionalInputs::NONE))
    }

    #[doc(hidden)]
    pub fn from_inputs(inputs: Inputs<Array<'a>>) -> Self {
        Self { inputs, options: Options::new(), selection: Selection::All, progress: &|_, _| () }
    }

    setters! {
        held: Array<'a>,
        required: Array<'a>,
        optional: impl Into<Option<Array<'a>>>,
        rotary: impl Into<Option<Rotary<Array<'a>>>>,
        wrap: std::convert::identity,
    }

    /// As [`Forward::append_to`](crate::raw::Forward::append_to), with the caches as they were before the call.
    pub fn append_to(self, k_cache: Array<'a>, v_cache: Array<'a>) -> Self {
        Self { inputs: Inputs { targets: Some([k_cache, v_cache]), ..self.inputs }, ..self }
    }

    /// Sets the options. The choice of kernel has no bearing on the answers, but
    /// [`Softmax::TensorFull`](crate::Softmax::TensorFull) also has the wider bound of [`Rule`] worked out.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Computes only these rows.
    pub fn rows(self, rows: impl IntoIterator<Item = Row>) -> Self {
        Self { selection: Selection::Chosen(rows.into_iter().collect()), ..self }
    }

    /// Computes only `count` different rows: the first, the last, and others at random. All, if there are no more.
    pub fn sample(self, count: usize, seed: u64) -> Self {
        Self { selection: Selection::Sample { count, seed }, ..self }
    }

    /// Calls `progress(rows done, rows in all)` from the worker threads.
    pub fn progress(self, progress: &'a (dyn Fn(u64, u64) + Sync)) -> Self {
        Self { progress, ..self }
    }

    /// Does the work, on all cores. It costs in proportion to the keys that the rows see.
    pub fn compute(&self) -> Result<Expected> {
        let lists = self.lists()?;
        let rows = self.selection.rows(lists.sizes.rows())?;
        Ok(Expected { sizes: lists.sizes, rows: compute::Forward::new(self, &lists, rows.len())?.rows(&rows) })
    }

    fn lists(&self) -> Result<Lists> {
        let sizes = self.inputs.map(|array| array.view).sizes()?;
        Lists::read(&self.inputs, sizes, |list| Ok(list.elements()))
    }
}

impl Selection {
    fn rows(&self, shape @ [batch, heads, queries]: [usize; 3]) -> Result<Vec<Row>> {
        let (total, nth) = (batch * heads * queries, |n| Row::nth(n, shape));
        match *self {
            Self::Sample { count, seed } if count < total => {
                let mut rng = SmallRng::seed_from_u64(seed);
                let inner = index::sample(&mut rng, total.saturating_sub(2), count.saturating_sub(2));
                let picks = [total - 1, 0].into_iter().chain(inner.into_iter().map(|n| n + 1));
                let mut rows: Vec<_> = picks.take(count).map(nth).collect();
                rows.sort_unstable();
                Ok(rows)
            }
            Self::All | Self::Sample { .. } => Ok((0..total).map(nth).collect()),
            Self::Chosen(ref rows) => {
                for row in rows {
                    let inside = row.batch < batch && row.head < heads && row.query < queries;
                    require!(inside, "a chosen row", "{row:?}", "one within (batch, heads, queries) = {shape:?}");
                }
                Ok(rows.clone())
            }
        }
    }
}

/// The right answer for one row.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExpectedRow {
    /// Which row.
    pub row: Row,
    /// The output, computed in `f64`.
    pub out: Vec<f64>,
    /// The output when the scores, the probabilities and the output are each rounded to the queries' type. If that is
    /// e4m3, only the probabilities are, with the largest at 256, and the others go to bf16.
    pub plain: Vec<f64>,
    /// The natural log of the softmax's denominator.
    pub lse: f64,
    /// The number of keys that the row sees.
    pub keys: usize,
    /// Of `out` and of `plain`.
    normalisers: [score_mod::Normaliser; 2],
    tf32: Option<tf32::Allowance>,
    /// What the 14-bit sums of e4m3 products can change a logit by.
    logit_doubt: f64,
}

/// The right answers for the rows that were asked for.
#[derive(Clone, Debug)]
pub struct Expected {
    sizes: Sizes,
    rows: Vec<ExpectedRow>,
}

impl Expected {
    /// Chosen rows come in the order given, others by batch, head and query.
    pub fn rows(&self) -> &[ExpectedRow] {
        &self.rows
    }

    /// Only the rows that `keep` accepts. A comparison with them takes its bound from them alone.
    #[must_use]
    pub fn subset(&self, keep: impl Fn(&ExpectedRow) -> bool) -> Self {
        Self { sizes: self.sizes, rows: self.rows.iter().filter(|row| keep(row)).cloned().collect() }
    }
}
