//! Inputs that have broken other libraries' gradients.

use super::call::{Training, add_tables, check, check_all};
use super::judge::{compare, judge};
use crate::{
    case::{Case, Layout, Values},
    check::{Launch, each},
    edge_cases::{both_masks, common_kinds, empty, grid_limits, huge_logits, very_negative_logits},
    features::{narrow, window_arithmetic},
};
use anyhow::{Result, ensure};
use ferroflash::{
    DType, Device, Emulator, Softmax,
    half::{bf16, f16},
};
use ferroflash_tests::{Config, Suite, is_light};

pub fn add(suite: &mut Suite, config: Config) {
    if config.softmax == Softmax::Vector {
        add_tables(suite, config, [("dominant_key", dominant_key().into_iter().step_by(5).collect())]);
    }
    if !config.is_auto() {
        return;
    }
    let tables = [
        ("dominant_key", dominant_key()),
        ("logits_near_minus_120", logits_near_minus_120()),
        ("very_negative_logits", very_negative_logits()),
        ("extreme_logits", extreme_logits()),
        ("unusual_scales", unusual_scales()),
        ("more_queries_than_keys", more_queries_than_keys()),
        ("empty", empty()),
        ("window_arithmetic", window_arithmetic()),
        ("zero_strides", zero_strides()),
        ("offsets_past_2_31", offsets_past_2_31()),
    ];
    add_tables(suite, config, tables);
    suite.add("backward::huge_logits", move |device| each(&huge_logits(), |case| huge(device, config, case)));
    suite.add("backward::one_huge_key", move |device| one_huge_key(device, config));
    suite.add("backward::repeats_bit_for_bit", move |device| repeats_bit_for_bit(device, config));
    suite.add("backward::layout_changes_no_bit", move |device| layout_changes_no_bit(device, config));
    suite.add_emulator("backward::thread_order_changes_no_bit", move |_| thread_order_changes_no_bit(config));
    suite.add_gpu("backward::grid_limits", move |device| {
        check_all(
            device,
            config,
            &grid_limits().into_iter().map(|case| Case { head_dim: 8, ..case }).collect::<Vec<_>>(),
        )
    });
    suite.add_gpu("backward::long_sequences", move |device| {
        let length = if is_light() { 600 } else { 4200 };
        let kinds =
            [(DType::Bf16, 64, true), (DType::F16, 128, true), (DType::Bf16, 128, false), (DType::Bf16, 256, true)];
        let case = |(dtype, head_dim, causal)| Case { dtype, head_dim, causal, ..Case::new(length, length) };
        check_all(device, config, &kinds.map(case))
    });
}

/// In every pass, more tiles than a persistent kernel has CTAs, and of unequal lengths.
pub fn crowded(device: &Device) -> Case {
    let heads = device.limits().multiprocessors as usize / 2 + 1;
    let (queries, keys) = if is_light() { (130, 140) } else { (200, 270) };
    Case { heads, kv_heads: heads, causal: true, sinks: Some(&[0.5, 2.0]), ..narrow(queries, keys) }
}

/// The key lies in every column modulo 8. There are too many queries for the decoding kernel, whose LSE is exact.
pub fn dominant_key() -> Vec<Case> {
    let case = |column: usize, margin| Case {
        dtype: if column.is_multiple_of(2) { DType::Bf16 } else { DType::F16 },
        head_dim: if column < 2 { 128 } else { 64 },
        values: Values::Dominant { position: 19 * column, margin },
        ..Case::new(66, 140)
    };
    (0..8).flat_map(|column| [10.0, 100.0, 500.0].map(|margin| case(column, margin))).collect()
}

/// A padded score of 0 would have the probability `exp(120)`.
pub fn logits_near_minus_120() -> Vec<Case> {
    let case = Case { values: Values::Shifted { by: -120.0 }, ..Case::new(67, 75) };
    let mut cases = common_kinds(case);
    cases.push(Case { head_dim: 256, ..case });
    cases.push(Case { values: case.values, ..Case::packed(&[(5, 9), (67, 3)], [1, 1]) });
    cases
}

/// f16 cannot hold these scores, so plain attention is NaN and gives the rule no measure for what cancels in dQ and dK.
/// They must be finite. [`very_negative_logits`] holds f16 to the whole rule at the largest scores that it has.
fn huge(device: &Device, config: Config, case: &Case) -> Result<()> {
    if case.dtype == DType::Bf16 {
        return check(device, config, case).map(drop);
    }
    let training = Training::<f16>::new(device, config, case)?;
    let gradients = training.run_unjudged()?;
    training.call.verify()?;
    let comparison = compare(&training, &training.call.outputs()?, &gradients)?;
    let is_finite = comparison.dq.error.is_finite() && comparison.dk.error.is_finite();
    ensure!(is_finite && comparison.dv.passed(), "{comparison}: {case:?}");
    Ok(())
}

/// A single key has a P of 1 whatever its logit, so dV is dO. The LSE is not judged: it is the logit itself, and one
/// that cancels to a thousandth of its terms is beyond the rule's 1e-5 for any sum in f32.
fn one_huge_key(device: &Device, config: Config) -> Result<()> {
    let one = Case { values: Values::Normal { qk: 30_000.0, v: 1.0 }, ..Case::new(1, 1) };
    each(&[Case { batch: 70, ..one }, Case { seqlen_q: 70, ..one }], |case| {
        let training = Training::<bf16>::new(device, config, case)?;
        let gradients = training.run_unjudged()?;
        ensure!(case.seqlen_q > 1 || gradients.0[2] == training.dout.1, "dV is not dO: {case:?}");
        judge(&training, &training.call.outputs()?, &gradients)
    })
}

/// f32 holds these LSEs too coarsely for P, or only just well enough.
pub fn extreme_logits() -> Vec<Case> {
    let large = Values::Normal { qk: 30_000.0, v: 1.0 };
    let mut cases = vec![
        Case { scale: Some(3e8), heads: 2, kv_heads: 2, ..Case::new(8, 8) },
        Case { values: large, ..Case::new(1, 1) },
        Case { values: large, ..Case::new(70, 20) },
        Case { values: large, causal: true, head_dim: 256, ..Case::new(70, 300) },
        Case { values: large, heads: 2, sinks: Some(&[1e9, 0.0]), dropout: Some(0.2), ..narrow(70, 300) },
        Case { values: large, ..narrow(2, 600) },
        // Only the last rows of the second tile see that key.
        Case { values: Values::Dominant { position: 230, margin: 100_000.0 }, causal: true, ..narrow(250, 250) },
    ];
    for by in [1157.0, 5000.0, -8000.0, 40_000.0, 100_000.0] {
        cases.push(Case { values: Values::Shifted { by }, ..narrow(70, 300) });
        cases.push(Case { values: Values::Dominant { position: 9, margin: by.abs() }, ..narrow(70, 300) });
    }
    // In f16, plain attention holds dot products up to 65504.
    let dominant =
        |margin| Case { dtype: DType::F16, values: Values::Dominant { position: 9, margin }, ..narrow(70, 300) };
    cases.extend([1157.0, 5600.0, 7000.0].map(dominant));
    cases
}

pub fn unusual_scales() -> Vec<Case> {
    let case = Case { values: Values::Normal { qk: 0.5, v: 1.0 }, causal: true, ..narrow(70, 65) };
    [0.0, -0.0, -0.3, 1e-30, 1e-42, 10.0].map(|scale| Case { scale: Some(scale), ..case }).into()
}

/// Whole tiles of queries see no key.
pub fn more_queries_than_keys() -> Vec<Case> {
    let cases = [narrow(76, 1), Case { batch: 2, ..narrow(300, 33) }, Case::new(146, 1), Case::new(257, 128)];
    cases.map(|case| Case { causal: true, ..case }).into()
}

/// `case` with one of Q, K, V, the output and their gradients laid out as `layout`.
fn with_layout(mut case: Case, operand: usize, layout: Layout) -> Case {
    [&mut case.layouts, &mut case.gradient_layouts][operand / 4][operand % 4] = layout;
    case
}

pub fn zero_strides() -> Vec<Case> {
    let case = Case { batch: 2, heads: 2, kv_heads: 2, ..narrow(20, 30) };
    let cases = |axis| [axis, 7].map(|operand| with_layout(case, operand, Layout::Repeated(axis)));
    (0..3).flat_map(cases).chain(both_masks(with_layout(case, 7, Layout::OneVector))).collect()
}

/// One tensor at a time spans more than 2^31 elements.
fn offsets_past_2_31() -> Vec<Case> {
    let case = Case { batch: 3, heads: 2, kv_heads: 2, ..narrow(3, 4) };
    let far = [(case, 0, (1 << 30) + 8), (narrow(140, 140), 1, 1 << 24), (Case { batch: 1, ..case }, 2, (1 << 31) + 8)];
    let cases = (0..8)
        .flat_map(|operand| far.map(|(case, axis, stride)| with_layout(case, operand, Layout::Far { axis, stride })));
    cases.step_by(if is_light() { 7 } else { 1 }).collect()
}

/// The second run also starts from the workspace that the first one left.
fn repeats_bit_for_bit(device: &Device, config: Config) -> Result<()> {
    let mut training = Training::<bf16>::new(device, config, &crowded(device))?;
    let first = training.run()?;
    training.reset()?;
    ensure!(training.run()? == first, "two runs differ");
    Ok(())
}

fn layout_changes_no_bit(device: &Device, config: Config) -> Result<()> {
    let case = Case { batch: 2, heads: 4, kv_heads: 2, causal: true, ..narrow(20, 40) };
    let compact = check(device, config, &case)?;
    for layout in [Layout::HeadsFirst, Layout::LengthFirst, Layout::Padded] {
        let case = Case { layouts: [layout; 4], gradient_layouts: [layout; 4], ..case };
        ensure!(check(device, config, &case)? == compact, "{layout:?} differs");
    }
    Ok(())
}

fn thread_order_changes_no_bit(config: Config) -> Result<()> {
    let lengths = [(130, 140), (0, 3), (5, 70)];
    let case =
        Case { heads: 2, head_dim: 64, dropout: Some(0.1), ..Case::packed(&lengths, [0, 3]).with_every_option() };
    let run = |seed| check(&Emulator::new().seed(seed).into(), config, &case);
    let first = run(1)?;
    for seed in 2..5 {
        ensure!(run(seed)? == first, "the emulator's seeds 1 and {seed} differ");
    }
    Ok(())
}
