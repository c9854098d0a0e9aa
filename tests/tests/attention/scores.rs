//! Scores as sharp as trained models have, and far sharper. The result must be right, and only a group maximum may need
//! the fallback for them.

use crate::{
    case::{Case, Fp8, PerHead, Values, with_types},
    check::{Call, Launch, bytes, each, trace},
    kernels::on_special_loops,
};
use anyhow::{Context, Result, ensure};
use ferroflash::{Arch, DType, Device, Element, Overrides, Softmax};
use ferroflash_tests::{Config, Suite};

/// Too many for the decoding kernel, which has no fallback.
pub const QUERIES: usize = 66;
/// The kernels start from the last key.
const KEYS: usize = 600;

/// A case, and the rows that a group maximum leaves to the fallback, where that is certain.
type Trial = (Case, Option<usize>);

pub fn add(suite: &mut Suite, config: Config) {
    let with = |values| Case { values, ..Case::new(QUERIES, KEYS) };
    let dominant = move |position, margin| with(Values::Dominant { position, margin });
    let deviation = move |deviation: f32| with(Values::Normal { qk: deviation.sqrt(), v: 1.0 });
    let (none, all) = (Some(0), Some(QUERIES));
    let tables: [(&str, Vec<Trial>); 11] = [
        ("first_key_far_above", vec![(dominant(0, 60.0), none), (dominant(0, 120.0), all), (dominant(0, 1000.0), all)]),
        (
            "other_keys_far_above",
            vec![(dominant(KEYS / 2, 55.0), none), (dominant(KEYS / 2, 300.0), all), (dominant(KEYS - 1, 300.0), all)],
        ),
        (
            "wide_deviations",
            vec![(deviation(8.0), None), (Case { causal: true, seqlen_q: 300, ..deviation(40.0) }, None)],
        ),
        ("one_low_key_in_the_first_block", vec![(Case { seqlen_k: 257, ..dominant(256, -150.0) }, none)]),
        ("steady_slopes", vec![(with(Values::Ramp { step: -0.3 }), none), (with(Values::Ramp { step: 0.3 }), all)]),
        ("neighbours_200_apart", vec![(with(Values::Lagging { gap: 200.0 }), Some(QUERIES / 2))]),
        ("common_offsets", [8000.0, -8000.0].map(|by| (with(Values::Shifted { by }), all)).into()),
        (
            "logits_too_large_to_fuse",
            vec![
                (dominant(KEYS - 1, 30_000.0), all),
                (with(Values::Constant { q: 60_000.0, k: -60_000.0, v: None }), all),
                (Case { scale: Some(3e8), ..Case::new(QUERIES, KEYS) }, all),
                // The row max passes the size from which it is subtracted before scaling.
                (Case { scale: Some(40.0), ..with(Values::Ramp { step: -2.0 }) }, None),
                (Case { scale: Some(1.0), ..dominant(KEYS / 2, 50_000.0) }, all),
                (Case { softcap: Some(1e4), ..deviation(8.0) }, None),
            ],
        ),
        // The cap multiplies the error of the tanh, of which a larger cap takes a better one.
        (
            "caps_in_use",
            [50.0, 64.0, 512.0].map(|cap| (Case { softcap: Some(cap), ..deviation(cap / 3.0) }, None)).into(),
        ),
        (
            "rises_under_score_mods",
            vec![
                (Case { softcap: Some(60.0), ..dominant(KEYS / 2, 200.0) }, None),
                (Case { alibi: Some(PerHead::Shared), seqlen_q: 400, ..Case::new(QUERIES, KEYS) }, None),
            ],
        ),
        (
            "ordinary_rows",
            // Under the mask, some rows see no key in their first block, and some see none at all.
            vec![(Case::new(QUERIES, KEYS), none), (Case { causal: true, ..Case::new(230, 200) }, none)],
        ),
    ];
    for (name, trials) in tables {
        suite.add(&format!("scores::{name}"), move |device| {
            each(&in_each_type(config, &trials), |trial| run(device, config, trial))
        });
    }
    if !has_group_max(config) {
        suite.add("scores::neighbours_change_no_bit", move |device| {
            let (sharp, causal) = (deviation(3.0), Case { causal: true, softcap: Some(50.0), ..deviation(3.0) });
            each(&in_each_type(config, &[sharp, sharp, causal].map(|case| (case, None))), |(case, _)| {
                with_types!(case, neighbours(device, config, case))
            })
        });
    }
}

pub fn has_group_max(config: Config) -> bool {
    (config.arch, config.softmax) == (Arch::Sm80, Softmax::TensorFull)
}

/// `case` in bf16 and f16, and in e4m3 if there is a kernel. `turn` chooses the kernels, and the head dims unless they are wide.
pub fn types(config: Config, case: Case, turn: usize) -> Vec<Case> {
    let case = Case { overrides: Overrides { counts_redone: true, ..case.overrides }, ..case };
    let dim = |skip: usize| if case.head_dim > 256 { case.head_dim } else { [128, 64, 256][(turn + skip) % 3] };
    let mut cases = vec![Case { head_dim: dim(0), ..case }, Case { head_dim: dim(1), dtype: DType::F16, ..case }];
    if config.arch == Arch::Sm90 && config.softmax != Softmax::TensorFull {
        cases.push(Case { head_dim: dim(2), fp8: Some(Fp8::UNSCALED), ..case });
    }
    if config.arch == Arch::Sm90 && config.is_auto() && case.splits.is_none() {
        cases.extend(on_special_loops(case, turn));
    }
    cases
}

fn in_each_type(config: Config, trials: &[Trial]) -> Vec<Trial> {
    let each = |(turn, &(case, redone)): (usize, &Trial)| {
        types(config, case, turn).into_iter().map(move |case| (case, redone))
    };
    trials.iter().enumerate().flat_map(each).collect()
}

fn run(device: &Device, config: Config, (case, under_a_group): &Trial) -> Result<()> {
    fn redone<Q: Element, KV: Element, T: Element>(device: &Device, config: Config, case: &Case) -> Result<usize> {
        let call = Call::<T, Q, KV>::new(device, config, case)?;
        call.run()?;
        call.redone_rows()
    }
    trace(case);
    let redone = with_types!(case, redone(device, config, case)).with_context(|| format!("{case:?}"))?;
    let expected = if has_group_max(config) { under_a_group.unwrap_or(redone) } else { 0 };
    ensure!(redone == expected, "{redone} rows were redone, and not {expected}: {case:?}");
    Ok(())
}

/// Sharp neighbours make a warp try blocks twice and check others, which the rows between them must not notice.
fn neighbours<Q: Element, KV: Element, T: Element>(device: &Device, config: Config, case: &Case) -> Result<()> {
    let case = &Case { seqlen_k: 1300, ..*case };
    let mut call = Call::<T, Q, KV>::new(device, config, case)?;
    let calm = call.run_unjudged()?;
    let [mut q, k, v] = case.numbers();
    q.chunks_mut(case.head_dim).skip(1).step_by(2).flatten().for_each(|x| *x *= 30.0);
    call.store([q, k, v])?;
    let sharp = call.run_unjudged()?;
    call.judge(&sharp)?;
    for row in (0..QUERIES).step_by(2) {
        let [a, b] =
            [&calm, &sharp].map(|(out, lse)| (bytes(&out[row * case.head_dim..][..case.head_dim]), lse[row].to_bits()));
        ensure!(a == b, "row {row} has changed: {case:?}");
    }
    Ok(())
}
