//! Holds a case's result to the accuracy rule.

use crate::{case::Case, extras::Extras};
use anyhow::{Result, ensure};
use ferroflash::{
    Element, Options, Plan,
    inputs::Inputs,
    reference::{Array, Reference},
};

/// The reference samples rows to stay near this many multiplications, but takes at least `FEWEST_ROWS`.
pub const REFERENCE_BUDGET: usize = 1 << 26;
pub const FEWEST_ROWS: usize = 64;

/// The output and the LSE, in row-major order.
pub type Outputs<T> = (Vec<T>, Vec<f32>);

/// The elements of Q, K and V in row-major order.
pub type Values<'a, Q, KV = Q> = (&'a [Q], [&'a [KV]; 2]);

/// The reference for a case whose Q, K and V hold `inputs`.
pub fn reference<'a>(
    case: &Case,
    extras: &'a Extras,
    (q, [k, v]): Values<'a, impl Element, impl Element>,
) -> Result<Reference<'a>> {
    let shapes = case.shapes();
    let [of_q, of_k, of_v, _] = shapes.each_ref().map(|shape| case.axes(shape));
    let inputs = Inputs::new(Array::new(q, of_q)?, Array::new(k, of_k)?, Array::new(v, of_v)?, extras.arrays()?);
    Ok(Reference::from_inputs(inputs))
}

pub fn judge<T: Element>(
    case: &Case,
    extras: &Extras,
    inputs: Values<impl Element, impl Element>,
    plan: &Plan,
    options: Options,
    (out, lse): &Outputs<T>,
) -> Result<()> {
    let shape @ [.., heads, dim] = case.shapes()[3];
    let longest = case.sequences().iter().map(|[_, keys]| keys.len()).max().unwrap_or(0);
    let rows = (REFERENCE_BUDGET / (longest * case.head_dim).max(1)).max(FEWEST_ROWS);
    let expected = reference(case, extras, inputs)?.options(options).sample(rows, case.seed).compute()?;
    let comparison = expected.compare(Array::new(out, case.axes(&shape))?, case.lse.then_some(&lse[..]), plan)?;
    ensure!(comparison.passed(), "{}: {comparison}", plan.kernel());

    // These hold for the rows that the reference skipped too, and the last is stricter than the rule.
    ensure!(out.iter().all(|x| x.to_f32().is_finite()), "out has a NaN or an infinity");
    ensure!(lse.iter().all(|&x| x < f32::INFINITY), "lse has a NaN or +inf");
    let sees_keys = case.sees_keys();
    for (token, row) in out.chunks(heads * dim).enumerate().filter(|&(token, _)| !sees_keys[token]) {
        ensure!(row.iter().all(|x| x.to_f32() == 0.0), "token {token} sees no key, but its output is not 0");
    }
    Ok(())
}
