//! Dropout in both passes.

use super::call::{add_tables, check};
use crate::{
    case::{Case, Values},
    check::{Call, Launch},
    features::narrow,
};
use anyhow::{Result, ensure};
use ferroflash::{
    Attention, DType, Device, Options, Overrides, Tensor, Upstream,
    half::bf16,
    reference::{Array, Reference},
};
use ferroflash_tests::{Config, Suite};

/// The queries, the keys and the value dim of [`mask`], in two sequences of two heads.
const SIDE: usize = 64;
const SHAPE: [usize; 4] = [2, SIDE, 2, SIDE];

pub fn add(suite: &mut Suite, config: Config) {
    add_tables(suite, config, [("dropout::every_kernel", every_kernel()), ("dropout::probabilities", probabilities())]);
    suite.add("backward::dropout::mask_is_the_references", move |device| mask_is_the_references(device, config));
    suite.add("backward::dropout::draws_are_fair", move |device| draws_are_fair(device, config));
    suite.add("backward::dropout::redone_rows", move |device| redone_rows(device, config));
    suite.add("backward::dropout::of_0_changes_no_bit", move |device| {
        let [without, with] =
            [None, Some(0.0)].map(|dropout| check(device, config, &Case { dropout, ..narrow(70, 40) }));
        ensure!(without? == with?, "a probability of 0 differs from no dropout");
        Ok(())
    });
}

/// Over several tiles and blocks, and in sequences that start at odd tokens.
fn every_kernel() -> Vec<Case> {
    let packed = Case { heads: 2, ..Case::packed(&[(7, 9), (21, 37)], [1, 1]).with_every_option() };
    let kinds = [DType::Bf16, DType::F16].into_iter().flat_map(|dtype| [64, 128, 256].map(|dim| (dtype, dim)));
    let cases = |(dtype, head_dim)| {
        let dense = Case { causal: dtype == DType::F16, ..Case::new(135, 150) };
        [dense, packed].map(|case| Case { dtype, head_dim, dropout: Some(0.3), seed: head_dim as u64, ..case })
    };
    kinds.flat_map(cases).collect()
}

/// Down to none dropped, and up to none kept.
fn probabilities() -> Vec<Case> {
    [1e-6, 0.01, 0.9, 0.999_999].map(|p| Case { dropout: Some(p), batch: 2, heads: 2, ..narrow(9, 70) }).into()
}

/// In [`SHAPE`], a unit matrix for each sequence and head.
fn identities() -> Vec<bf16> {
    (0..SHAPE.iter().product()).map(|n: usize| u8::from(n / (2 * SIDE) % SIDE == n % SIDE).into()).collect()
}

/// What is kept, by (sequence, query, head, key). Under equal scores and a unit V, the output is the mask; under a unit
/// dO, dV is its transpose, and must agree.
fn mask(device: &Device, config: Config, head_dim: usize, probability: f32, state: [i64; 2]) -> Result<Vec<bool>> {
    let zeros = Tensor::zeros(device, DType::Bf16, &[2, SIDE, 2, head_dim])?;
    let (unit, state) = (Tensor::from_slice(device, &SHAPE, &identities())?, Tensor::from_slice(device, &[2], &state)?);
    let call = Attention::new(&zeros, &zeros, &unit).dropout(probability, &state);
    let call = call.options(Options::new().arch(config.arch));
    let output = device.forward(&call)?;
    let (out, dv) = (output.out.to_vec::<bf16>()?, device.backward(&call, &Upstream::new(&output, &unit))?.dv);
    let (dv, kept) = (dv.to_vec::<bf16>()?, 1.0 / (1.0 - probability) / SIDE as f32);
    for (n, out) in out.iter().map(|out| out.to_f32()).enumerate() {
        let (query, key) = (n / (2 * SIDE) % SIDE, n % SIDE);
        let dv = dv[n - query * 2 * SIDE - key + key * 2 * SIDE + query].to_f32();
        let is_near = |x: f32| (x / kept - 1.0).abs() < 0.005;
        ensure!(out == 0.0 && dv == 0.0 || is_near(out) && is_near(dv), "query {query}, key {key}: {out} and {dv}");
    }
    Ok(out.iter().map(|out| out.to_f32() != 0.0).collect())
}

/// So it is the same for both families and all tile sizes.
fn mask_is_the_references(device: &Device, config: Config) -> Result<()> {
    let (unit, state) = (identities(), [i64::MIN + 12_345, (7 << 32) + 4]);
    let array = Array::new(&unit, &SHAPE)?;
    let expected = Reference::new(array, array, array).dropout(0.4, Array::new(&state, &[2])?).compute()?;
    let mut rows: Vec<_> = expected.rows().iter().collect();
    rows.sort_by_key(|row| (row.row.batch, row.row.query, row.row.head));
    let expected: Vec<bool> = rows.iter().flat_map(|row| &row.out).map(|&x| x != 0.0).collect();
    for head_dim in [64, 128, 256] {
        ensure!(mask(device, config, head_dim, 0.4, state)? == expected, "the mask differs at head dim {head_dim}");
    }
    Ok(())
}

/// The rate is the probability. Each half of the seed and of the offset, and each index, gives independent draws.
fn draws_are_fair(device: &Device, config: Config) -> Result<()> {
    let expect_rate = |what: &str, events: Vec<bool>, p: f64| {
        let (count, all) = (events.iter().filter(|&&event| event).count() as f64, events.len() as f64);
        ensure!((count - p * all).abs() < 4.0 * (all * p * (1.0 - p)).sqrt(), "{what}: {count} of {all}, not {p}");
        Ok(())
    };
    let agreements = |a: &[bool], b: &[bool]| a.iter().zip(b).map(|(a, b)| a == b).collect();
    expect_rate("kept", mask(device, config, 8, 0.1, [0, 0])?, 0.9)?;
    let first = mask(device, config, 8, 0.5, [0, 0])?;
    for state in [[1, 0], [1 << 32, 0], [0, 1], [0, 1 << 32]] {
        expect_rate(&format!("as under {state:?}"), agreements(&first, &mask(device, config, 8, 0.5, state)?), 0.5)?;
    }
    for step in [1, 2, SIDE, 2 * SIDE, 4 * SIDE, 2 * SIDE * SIDE] {
        expect_rate(&format!("as {step} further"), agreements(&first, &first[step..]), 0.5)?;
    }
    expect_rate("kept", first, 0.5)
}

/// The fallback draws the same mask. The sums of these values overflow in the main loop.
fn redone_rows(device: &Device, config: Config) -> Result<()> {
    let (values, overrides) =
        (Values::Constant { q: 1.0, k: 0.0, v: Some(1e38) }, Overrides { counts_redone: true, ..Overrides::default() });
    let call = Call::<bf16>::new(
        device,
        config,
        &Case { values, overrides, dropout: Some(0.3), heads: 2, head_dim: 72, ..narrow(70, 150) },
    )?;
    call.run()?;
    let redone = call.redone_rows()?;
    ensure!(redone == 2 * 70, "only {redone} rows were redone");
    Ok(())
}
