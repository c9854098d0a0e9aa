//! Holds a case's gradients to the accuracy rule.

use super::call::{Gradients, Training};
use crate::judge::{FEWEST_ROWS, Outputs, REFERENCE_BUDGET, reference};
use anyhow::{Result, ensure};
use ferroflash::{
    Element,
    reference::{Array, GradientComparison, Upstream},
};

/// A large case is sampled, and trusts the forward pass's results.
pub fn compare<T: Element>(
    training: &Training<T>,
    (out, lse): &Outputs<T>,
    gradients: &Gradients<T>,
) -> Result<GradientComparison> {
    let (call, ([dq, dk, dv], dsinks)) = (&training.call, gradients);
    let (case, shapes) = (&call.case, call.case.shapes());
    let array = |values, index: usize| Array::new::<T>(values, case.axes(&shapes[index]));
    let mut reference = reference(case, &call.extras, call.values())?.options(case.options());
    let mut upstream = Upstream::new(array(&training.dout.1, 3)?);
    if case.dlse {
        upstream = upstream.dlse(&training.dlse.1);
    }
    let (sequences, dim) = (case.sequences(), case.head_dim.max(shapes[3][3]));
    let pairs: usize = sequences.iter().map(|[queries, keys]| queries.len() * keys.len() * case.heads).sum();
    if pairs * dim > REFERENCE_BUDGET {
        let lengths = sequences.iter().map(|[queries, keys]| queries.len() * case.heads / case.kv_heads + keys.len());
        let rows = REFERENCE_BUDGET / (lengths.fold(1, usize::max) * dim);
        (reference, upstream) =
            (reference.sample(rows.max(FEWEST_ROWS), case.seed), upstream.trusting(array(out, 3)?, lse));
    }
    let dsinks = case.sinks.map(|_| &dsinks[..]);
    let (gradients, dbias) = ([array(dq, 0)?, array(dk, 1)?, array(dv, 2)?], training.dbias()?);
    let dbias = dbias.as_ref().map(|dbias| dbias.array()).transpose()?;
    Ok(reference.backward(upstream)?.compare_with_bias(gradients, dsinks, dbias)?)
}

pub fn judge<T: Element>(training: &Training<T>, outputs: &Outputs<T>, gradients: &Gradients<T>) -> Result<()> {
    let (case, comparison) = (&training.call.case, compare(training, outputs, gradients)?);
    ensure!(comparison.passed(), "{comparison}");

    // These hold for the rows that the reference skipped too, and the last is stricter than the rule.
    let (sees_keys, seen) = (case.sees_keys(), case.seen_keys());
    for (index, (name, meets)) in [("dq", &sees_keys), ("dk", &seen), ("dv", &seen)].into_iter().enumerate() {
        let ([.., heads, dim], values) = (case.shapes()[index], &gradients.0[index]);
        ensure!(values.iter().all(|x| x.to_f32().is_finite()), "{name} has a NaN or an infinity");
        for (token, row) in values.chunks(heads * dim).enumerate().filter(|&(token, _)| !meets[token]) {
            ensure!(row.iter().all(|x| x.to_f32() == 0.0), "token {token} meets no other, but its {name} is not 0");
        }
    }
    Ok(())
}
