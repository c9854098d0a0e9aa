//! Each option against values worked out by hand. With one dim the scale is 1, and `q = 1` makes the keys the scores.

use super::*;
use crate::{Element, Softmax};
use std::f64::consts::LN_2;

const FULLY_MASKED: f64 = f64::NEG_INFINITY;
const LN_2_F32: f32 = std::f32::consts::LN_2;

fn array<'a, T: Element>(data: &'a [T], shape: &[usize]) -> Array<'a> {
    Array::new(data, shape).unwrap()
}

fn list<T: Element>(data: &[T]) -> Array<'_> {
    array(data, &[data.len()])
}

fn dense<'a>(q: &'a [f32], k: &'a [f32], v: &'a [f32]) -> Reference<'a> {
    let [q, k, v] = [q, k, v].map(|data| array(data, &[1, data.len(), 1, 1]));
    Reference::new(q, k, v)
}

fn packed<'a>(q: &'a [f32], k: &'a [f32], v: &'a [f32], offsets: [&'a [i32]; 2]) -> Reference<'a> {
    let [q, k, v] = [q, k, v].map(|data| array(data, &[data.len(), 1, 1]));
    Reference::new(q, k, v).packed(list(offsets[0]), list(offsets[1]))
}

/// Asserts each row's output and LSE.
#[track_caller]
fn gives(reference: Reference, wanted: &[(f64, f64)]) {
    let expected = reference.compute().unwrap();
    let actual: Vec<_> = expected.rows().iter().map(|row| (row.out[0], row.lse)).collect();
    let near = |a: f64, b: f64| a == b || (a - b).abs() < 1e-6;
    let agree = actual.iter().zip(wanted).all(|(a, b)| near(a.0, b.0) && near(a.1, b.1));
    assert!(agree && actual.len() == wanted.len(), "{actual:?}");
    assert!(expected.rows().iter().all(|row| (row.plain[0] - row.out[0]).abs() < 1e-5));
}

#[test]
fn a_window_follows_the_diagonal_and_causal_overrides_its_right() {
    let reference = |options| dense(&[0.0; 2], &[0.0; 4], &[1.0, 2.0, 4.0, 9.0]).options(options);
    gives(reference(Options::new().window(1, 1)), &[(5.0, 3f64.ln()), (6.5, LN_2)]);
    gives(reference(Options::new().window(1, 1).causal(true)), &[(3.0, LN_2), (6.5, LN_2)]);
    gives(reference(Options::new().window(0, None)), &[(6.5, LN_2), (9.0, 0.0)]);
}

#[test]
fn a_window_of_any_size_follows_the_formula() {
    let reference = |options| dense(&[0.0; 4], &[0.0; 2], &[2.0, 4.0]).options(options);
    gives(reference(Options::new().window(0, usize::MAX)), &[(3.0, LN_2), (3.0, LN_2), (3.0, LN_2), (4.0, 0.0)]);
    gives(
        reference(Options::new().window(usize::MAX, 1)),
        &[(0.0, FULLY_MASKED), (2.0, 0.0), (3.0, LN_2), (3.0, LN_2)],
    );
}

#[test]
fn the_cap_comes_after_the_scale_and_before_alibi() {
    // tanh(ln 2) is 3/5.
    let capped = Options::new().scale(4.0).softcap(2.0);
    let reference = || dense(&[1.0], &[LN_2_F32 / 2.0, 0.0], &[1.0, 0.0]).options(capped);
    gives(reference(), &[(0.768_524_783, 1.463_282_467)]);
    gives(reference().alibi_slopes(list(&[1.2f32])), &[(0.5, LN_2)]);
}

#[test]
fn alibi_falls_off_on_both_sides_and_may_differ_by_sequence() {
    let reference = dense(&[0.0; 2], &[0.0; 3], &[7.0, 14.0, 0.0]).alibi_slopes(list(&[LN_2_F32]));
    gives(reference, &[(8.75, LN_2), (5.0, 1.75f64.ln())]);
    let reference = packed(&[0.0; 2], &[0.0; 4], &[6.0, 0.0, 6.0, 0.0], [&[0, 1, 2], &[0, 2, 4]]);
    gives(reference.alibi_slopes(array(&[0.0, LN_2_F32], &[2, 1])), &[(3.0, LN_2), (2.0, 1.5f64.ln())]);
}

#[test]
fn a_sink_is_unscaled_has_no_value_and_is_a_fully_masked_rows_lse() {
    let options = Options::new().causal(true).scale(5.0).softcap(0.1);
    let reference = |sink| dense(&[0.0; 2], &[0.0], &[6.0]).options(options).sinks(list::<f32>(sink));
    gives(reference(&[LN_2_F32]), &[(0.0, LN_2), (2.0, 3f64.ln())]);
    gives(reference(&[f32::NEG_INFINITY]), &[(0.0, FULLY_MASKED), (6.0, 0.0)]);
}

#[test]
fn a_sink_keeps_its_share_of_the_tf32_allowance() {
    let options = Options::new().softmax(Softmax::TensorFull);
    let expected = dense(&[1.0], &[8.0], &[1.0]).options(options).sinks(list(&[8f32])).compute().unwrap();
    let half_error = 8.0 * 1.5 / 1024.0 / 2.0;
    assert!((expected.rows()[0].tf32.as_ref().unwrap().lse / half_error - 1.0).abs() < 0.01);
}

#[test]
fn packed_sequences_see_only_their_own_keys() {
    const NAN: f32 = f32::NAN;
    let reference = packed(&[0.0; 6], &[NAN, 0.0, 0.0, 0.0], &[NAN, 2.0, 4.0, 8.0], [&[1, 1, 3, 5], &[0, 1, 3, 4]]);
    let fully_masked = (0.0, FULLY_MASKED);
    gives(
        reference.options(Options::new().causal(true)),
        &[fully_masked, (2.0, 0.0), (3.0, LN_2), fully_masked, (8.0, 0.0), fully_masked],
    );
}

#[test]
fn a_packed_result_is_compared_without_a_batch_axis() {
    let expected = packed(&[0.0; 2], &[0.0; 2], &[3.0, 5.0], [&[0, 1, 2]; 2]).compute().unwrap();
    let passes = |out: [f32; 2]| expected.compare(array(&out, &[2, 1, 1]), Some(&[0.0; 2]), Softmax::Vector).unwrap();
    assert!(passes([3.0, 5.0]).passed() && !passes([4.0, 4.0]).passed());
}

#[test]
fn bad_offsets_are_named() {
    for (offsets, words) in [([0, 2, 1], "k[2] is 1"), ([0, 1, 3], "k[2] is 3"), ([-1, 0, 1], "k[0] is -1")] {
        let error = packed(&[0.0; 2], &[0.0; 2], &[0.0; 2], [&[0, 1, 2], &offsets]).compute().unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}
