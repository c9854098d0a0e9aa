use super::*;
use crate::{Element, Softmax, random};
use half::{bf16, f16};
use std::sync::atomic::{AtomicU64, Ordering};

fn array<T: Element>(data: &[T], shape: [usize; 4]) -> Array<'_> {
    Array::new(data, &shape).unwrap()
}

fn column<T: Element>(data: &[T]) -> Array<'_> {
    array(data, [1, data.len(), 1, 1])
}

/// One head of dim 1, so that the default scale is 1.
fn scalar<T: Element>(q: &[f32], k: &[f32], v: &[f32], options: Options) -> Expected {
    let [q, k, v] = [q, k, v].map(|values| values.iter().copied().map(T::from_f32).collect::<Vec<_>>());
    Reference::new(column(&q), column(&k), column(&v)).options(options).compute().unwrap()
}

fn outputs(expected: &Expected) -> Vec<f64> {
    expected.rows().iter().flat_map(|row| row.out.clone()).collect()
}

#[test]
fn two_keys_give_the_logistic_function() {
    let expected = scalar::<bf16>(&[1.0], &[0.0, 1.0], &[0.0, 1.0], Options::new());
    let row = &expected.rows()[0];
    assert!((row.out[0] - 0.731_058_578_630_005).abs() < 1e-14);
    assert!((row.lse - 1.313_261_687_518_223).abs() < 1e-14);
    assert_eq!(row.plain[0], 187.0 / 256.0);
}

#[test]
fn the_scale_may_be_zero_or_negative() {
    let out = |scale: f32| outputs(&scalar::<f16>(&[1.0], &[0.0, 1.0], &[0.0, 1.0], Options::new().scale(scale)))[0];
    assert_eq!(out(0.0), 0.5);
    assert!((out(-1.0) - 0.268_941_421_369_995).abs() < 1e-14);
}

#[test]
fn the_default_scale_and_the_dot_product_cover_every_dim() {
    let q: Vec<f32> = (1..=9).map(|x| x as f32).collect();
    let reference = Reference::new(array(&q, [1, 1, 1, 9]), array(&q, [1, 1, 1, 9]), column(&[7f32]));
    assert!((reference.compute().unwrap().rows()[0].lse - 285.0 / 3.0).abs() < 1e-5);
}

#[test]
fn the_causal_mask_is_anchored_bottom_right() {
    let causal = Options::new().causal(true);
    assert_eq!(outputs(&scalar::<f16>(&[0.0; 2], &[0.0; 3], &[3.0, 6.0, 12.0], causal)), [4.5, 7.0]);
    let fully_masked = scalar::<f16>(&[0.0; 3], &[0.0; 2], &[3.0, 6.0], causal);
    assert_eq!(outputs(&fully_masked), [0.0, 3.0, 4.5]);
    assert_eq!(fully_masked.rows().iter().map(|row| row.lse).collect::<Vec<_>>(), [f64::NEG_INFINITY, 0.0, 2f64.ln()]);
}

#[test]
fn query_heads_share_key_heads_in_runs() {
    let (q, k, v) = ([0f32; 8], [0f32; 4], [1f32, 2.0, 3.0, 4.0]);
    let reference = Reference::new(array(&q, [2, 1, 4, 1]), array(&k, [2, 1, 2, 1]), array(&v, [2, 1, 2, 1]));
    assert_eq!(outputs(&reference.compute().unwrap()), [1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0, 4.0]);
}

#[test]
fn swapped_axes_read_heads_before_positions() {
    let (zeros, v) = ([0f32; 4], [1f32, 3.0, 10.0, 30.0]);
    let (zeros, v) = (array(&zeros, [1, 2, 2, 1]), array(&v, [1, 2, 2, 1]).swap_axes(1, 2).unwrap());
    assert_eq!(outputs(&Reference::new(zeros, zeros, v).compute().unwrap()), [2.0, 2.0, 20.0, 20.0]);
}

#[test]
fn a_sample_is_part_of_the_whole_and_reports_progress() {
    let data = random::normal::<bf16>(2 * 40 * 3 * 8, 0);
    let x = array(&data, [2, 40, 3, 8]);
    let reference = || Reference::new(x, x, x).options(Options::new().causal(true));
    let done = AtomicU64::new(0);
    let progress = |rows, _| _ = done.fetch_max(rows, Ordering::Relaxed);
    let all = reference().compute().unwrap();
    let some = reference().sample(50, 1).progress(&progress).compute().unwrap();
    assert_eq!((some.rows().len(), done.into_inner()), (50, 50));
    assert!(some.rows().iter().all(|row| all.rows().contains(row)));
    assert!(some.rows().is_sorted_by(|a, b| a.row < b.row));
    assert_eq!((some.rows().first(), some.rows().last()), (all.rows().first(), all.rows().last()));
    assert!(reference().rows([Row { batch: 0, head: 3, query: 0 }]).compute().unwrap_err().is_bad_input());
}

#[test]
fn the_output_bound_follows_the_rule() {
    let expected = scalar::<bf16>(&[1.0], &[0.0, 1.0], &[0.0, 1.0], Options::new());
    let exact = 0.731_058_578_630_005;
    let bound = 2.0 * (exact - 187.0 / 256.0) + exact / 256.0 + 1e-5;
    let check = |out: f64| expected.compare(column(&[out as f32]), None, Softmax::Vector).unwrap().out;
    assert!((check(exact).bound - bound).abs() < 1e-12);
    assert!((check(exact + 0.5).rmse - 0.5).abs() < 1e-6);
    assert!(check(exact + 0.99 * bound).passed());
    assert!(!check(exact - 1.01 * bound).passed());
}

#[test]
fn one_nan_or_infinity_fails_wherever_it_is() {
    let expected = scalar::<f16>(&[0.0; 3], &[0.0], &[1.0], Options::new());
    for (query, bad) in [(0, f32::NAN), (1, f32::NAN), (2, f32::NAN), (1, f32::INFINITY)] {
        let (mut out, mut lse) = ([1.0; 3], [0.0; 3]);
        (out[query], lse[query]) = (bad, bad);
        let verdict = expected.compare(column(&out), Some(&lse), Softmax::Vector).unwrap();
        assert!(!verdict.out.passed() && !verdict.lse.unwrap().passed());
        assert_eq!(verdict.out.worst.unwrap().query, query);
    }
}

#[test]
fn the_lse_gets_slack_only_from_rounded_sums_and_fully_masked_rows_get_none() {
    let expected = scalar::<bf16>(&[0.0; 2], &[0.0], &[1.0], Options::new().causal(true));
    let passes = |lse: [f32; 2], mode| expected.compare(column(&[0f32, 1.0]), Some(&lse), mode).unwrap().passed();
    assert!(passes([f32::NEG_INFINITY, 9e-4], Softmax::Vector));
    assert!(!passes([f32::NEG_INFINITY, 3e-3], Softmax::Vector));
    assert!(passes([f32::NEG_INFINITY, 3e-3], Softmax::Tensor));
    assert!(!passes([f32::MIN, 0.0], Softmax::Tensor));
}

#[test]
fn the_tf32_allowance_is_what_opposite_errors_in_the_logits_cost() {
    let allowance = |logit: f32| {
        let expected = scalar::<f16>(&[1.0], &[logit; 2], &[0.0, 1.0], Options::new().softmax(Softmax::TensorFull));
        expected.rows()[0].tf32.clone().unwrap()
    };
    let error = 8.0 * 1.5 / 1024.0;
    let moved = 1.0 / (1.0 + f64::exp(-2.0 * error)) - 0.5;
    assert!((moved..1.03 * moved).contains(&allowance(8.0).out[0]));
    assert!((error..1.01 * error).contains(&allowance(8.0).lse));
    assert_eq!((allowance(200.0).out[0], allowance(-200.0).lse), (0.0, 0.0));
}

#[test]
fn an_overflow_of_plain_attention_does_not_loosen_the_bound() {
    let expected = scalar::<f16>(&[1024.0], &[1024.0], &[1.0], Options::new());
    let passes = |out: f32| expected.compare(column(&[out]), None, Softmax::Vector).unwrap().passed();
    assert!(passes(1.0) && !passes(1.01));
}
