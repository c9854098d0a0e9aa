//! The accuracy rule for gradients.

use super::{ExpectedGradients, Gradient};
use crate::error::{Result, require};
use crate::reference::compare::{Tally, yardstick};
use crate::reference::{Array, Check, Row};
use std::fmt;

/// The verdict on a backward pass.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct GradientComparison {
    pub dq: Check,
    pub dk: Check,
    pub dv: Check,
    /// If the sinks' gradient was given.
    pub dsinks: Option<Check>,
    /// If the gradient of the bias was given.
    pub dbias: Option<Check>,
}

impl GradientComparison {
    /// Whether every gradient meets the rule.
    pub fn passed(&self) -> bool {
        [self.dq, self.dk, self.dv].iter().chain(&self.dsinks).chain(&self.dbias).all(Check::passed)
    }
}

impl ExpectedGradients {
    /// Applies the accuracy rule to each whole gradient.
    /// With `u` as in [`Expected::compare`](crate::reference::Expected::compare):
    ///
    /// ```text
    /// max|gradient - ref| <= 3 max|plain - ref| + u max|ref| + 1e-5
    /// ```
    ///
    /// Where an LSE was [trusted](super::Upstream::trusting), the bound on its error joins that `u`.
    pub fn compare(&self, dq: Array, dk: Array, dv: Array, dsinks: Option<&[f32]>) -> Result<GradientComparison> {
        self.compare_with_bias([dq, dk, dv], dsinks, None)
    }

    /// As [`ExpectedGradients::compare`], with the gradient of the bias too. Its `u` is that of the queries.
    pub fn compare_with_bias(
        &self,
        [dq, dk, dv]: [Array; 3],
        dsinks: Option<&[f32]>,
        dbias: Option<Array>,
    ) -> Result<GradientComparison> {
        dbias.iter().try_for_each(|dbias| dbias.expect_shape("dbias", &self.bias_shape))?;
        let sizes = &self.sizes;
        let shape = |length, heads, dim| sizes.shape([sizes.batch, length, heads, dim]);
        dq.expect_shape("dq", &shape(sizes.seqlen_q, sizes.heads, sizes.head_dim))?;
        dk.expect_shape("dk", &shape(sizes.seqlen_k, sizes.kv_heads, sizes.head_dim))?;
        dv.expect_shape("dv", &shape(sizes.seqlen_k, sizes.kv_heads, sizes.value_dim))?;
        if let Some(len) = dsinks.map(<[f32]>::len) {
            require!(!self.rows(Gradient::Dsinks).is_empty(), "dsinks", "given alone", "it only in a call with sinks");
            let heads = sizes.heads;
            require!(len == heads, "the length of dsinks", "{len}", "the number of heads, {heads}");
        }
        let comparison = self.compare_rows(|gradient, row, into| {
            match (gradient, dbias) {
                (Gradient::Dsinks, _) => into.fill(dsinks.map_or(0.0, |dsinks| dsinks[row.head])),
                (Gradient::Dbias, Some(dbias)) if self.bias_shape.len() == 2 => dbias.load([0, 0, row.head], into),
                (Gradient::Dbias, Some(dbias)) => dbias.load([row.batch, row.head, row.query], into),
                (Gradient::Dbias, None) => (),
                _ => [dq, dk, dv][gradient as usize].load(row.index(), into),
            }
            Ok(())
        })?;
        Ok(GradientComparison {
            dsinks: dsinks.and(comparison.dsinks),
            dbias: dbias.and(comparison.dbias),
            ..comparison
        })
    }

    /// As [`ExpectedGradients::compare`], without the whole gradients: `fetch` fills in one row of one of them.
    pub fn compare_rows(
        &self,
        mut fetch: impl FnMut(Gradient, Row, &mut [f32]) -> Result<()>,
    ) -> Result<GradientComparison> {
        let mut check = |gradient: Gradient| -> Result<Check> {
            let rows = self.rows(gradient);
            let (plain, largest) = yardstick(rows.iter().map(|row| (row.row, &row.exact[..], &row.plain[..])));
            let relative = self.sizes.dtype.unit_roundoff() + if gradient == Gradient::Dq { 0.0 } else { self.doubt };
            let bound = 3.0 * plain.error + relative * largest + 1e-5;
            let (mut tally, mut actual) = (Tally::default(), vec![0.0; rows.first().map_or(0, |row| row.exact.len())]);
            for expected in rows {
                fetch(gradient, expected.row, &mut actual)?;
                for (&actual, &exact) in actual.iter().zip(&expected.exact) {
                    tally.add(expected.row, actual.into(), exact, bound);
                }
            }
            Ok(tally.finish())
        };
        Ok(GradientComparison {
            dq: check(Gradient::Dq)?,
            dk: check(Gradient::Dk)?,
            dv: check(Gradient::Dv)?,
            dsinks: Some(check(Gradient::Dsinks)?).filter(|dsinks| dsinks.worst.is_some()),
            dbias: Some(check(Gradient::Dbias)?).filter(|dbias| dbias.worst.is_some()),
        })
    }
}

impl fmt::Display for GradientComparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dq.describe(f, "dq ", "query")?;
        self.dk.describe(f, "; dk ", "key")?;
        self.dv.describe(f, "; dv ", "key")?;
        self.dsinks.map_or(Ok(()), |dsinks| dsinks.describe(f, "; dsinks ", "element"))?;
        self.dbias.map_or(Ok(()), |dbias| dbias.describe(f, "; dbias ", "query"))
    }
}
