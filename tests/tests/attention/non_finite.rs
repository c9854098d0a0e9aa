//! One NaN or infinity among the inputs spoils the rows that see it, and no others. Finite inputs spoil none.

use crate::{
    case::{Case, Values, with_types},
    check::{Call, Launch, each, trace},
    scores::{QUERIES, has_group_max, types},
};
use anyhow::{Context, Result, ensure};
use ferroflash::{Device, Element, Softmax, half::bf16};
use ferroflash_tests::{Config, Suite};

/// A case with one bad number, in the `token`th vector of Q, K or V.
#[derive(Clone, Copy, Debug)]
struct Spoiled {
    case: Case,
    tensor: usize,
    token: usize,
    number: f32,
}

pub fn add(suite: &mut Suite, config: Config) {
    let causal = Case { causal: true, ..Case::new(150, 300) };
    let window = Case { window: (Some(100), Some(5)), ..Case::new(150, 300) };
    let mut cases = vec![(causal, 70, 220), (window, 3, 120), (Case::new(QUERIES, 300), 65, 10)];
    if matches!(config.softmax, Softmax::Auto | Softmax::Vector) {
        cases.push((Case { causal: true, splits: Some(2), ..Case::new(20, 300) }, 4, 290));
        cases.push((Case { window: (Some(40), Some(0)), splits: Some(3), ..Case::new(20, 300) }, 4, 250));
    }
    if config.is_auto() {
        cases.push((Case { head_dim: 272, splits: Some(1), ..window }, 3, 120));
        cases.push((Case { head_dim: 272, causal: true, splits: Some(2), ..Case::new(20, 300) }, 4, 290));
        cases.push((Case { causal: true, splits: Some(2), ..Case::new(40, 300) }, 4, 290));
    }
    for (name, tensor, number) in [
        ("nan_in_q", 0, f32::NAN),
        ("nan_in_k", 1, f32::NAN),
        ("nan_in_v", 2, f32::NAN),
        ("infinity_in_v", 2, f32::INFINITY),
    ] {
        let mut all = Vec::new();
        for (turn, &(case, query, key)) in cases.iter().enumerate() {
            let suits = |case: &Case| case.fp8.is_none() || number.is_nan() && case.splits.is_none();
            let token = if tensor == 0 { query } else { key };
            all.extend(types(config, case, turn + tensor).into_iter().filter(suits).map(|case| Spoiled {
                case,
                tensor,
                token,
                number,
            }));
        }
        suite.add(&format!("non_finite::{name}"), move |device| {
            each(&all, |spoiled| {
                with_types!(spoiled.case, run(device, config, spoiled)).with_context(|| format!("{spoiled:?}"))
            })
        });
    }
    suite.add("non_finite::huge_values", move |device| huge_values(device, config));
}

fn run<Q: Element, KV: Element, T: Element>(device: &Device, config: Config, spoiled: &Spoiled) -> Result<()> {
    trace(spoiled);
    let Spoiled { case, tensor, token, number } = *spoiled;
    let (mut call, dim) = (Call::<T, Q, KV>::new(device, config, &case)?, case.head_dim);
    let clean = call.run_unjudged()?;
    let mut numbers = case.numbers();
    numbers[tensor][(token + 1) * dim - 3] = number;
    call.store(numbers)?;
    let (mut out, mut lse) = call.run_unjudged()?;

    let sees = |row| match tensor {
        0 => row == token,
        _ => case.options().visible_keys(row, case.seqlen_q, case.seqlen_k).contains(&token),
    };
    let unaffected = (0..case.seqlen_q).filter(|&row| !sees(row)).count();
    if case.splits.is_none() && !has_group_max(config) {
        let (redone, most) = (call.redone_rows()?, if tensor == 2 { unaffected } else { 0 });
        ensure!(redone <= most, "{redone} rows were redone; at most {most} need it");
    }
    // The other rows must be right for the clean inputs.
    for row in (0..case.seqlen_q).filter(|&row| sees(row)) {
        let columns = row * dim..(row + 1) * dim;
        ensure!(!out[columns.end - 3].to_f32().is_finite(), "row {row} sees it, but is finite");
        out[columns.clone()].copy_from_slice(&clean.0[columns]);
        lse[row] = clean.1[row];
    }
    call.store(case.numbers())?;
    call.judge(&(out, lse))
}

/// Their sum overflows f32 where a row max is far below the largest scores, but their mean does not.
fn huge_values(device: &Device, config: Config) -> Result<()> {
    let case =
        Case { values: Values::Constant { q: 1.0, k: 0.0, v: Some(3e38) }, head_dim: 64, ..Case::new(QUERIES, 400) };
    let mut call = Call::<bf16>::new(device, config, &case)?;
    let [q, mut k, v] = case.numbers();
    k[..200 * 64].fill(4.0);
    call.store([q, k, v])?;
    call.run().map(drop)
}
