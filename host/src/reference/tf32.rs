//! What a row may lose where the tensor cores scale its scores and its output in tf32. docs/softmax.md derives it.

use super::ExpectedRow;
use super::compute::{Logits, Pass};
use super::vectors::Vector;
use std::f64::consts::LOG2_E;
use std::ops::Range;

/// The relative error of cutting a number to tf32.
const CUT: f64 = 1.0 / 1024.0;
/// That of a logit: its score is cut, and the scale is rounded to nearest.
const LOGIT_ERROR: f64 = (1.0 + CUT) * (1.0 + CUT / 2.0) - 1.0;
/// The output is rescaled between blocks of keys, whose length is a multiple of this.
const BLOCK: usize = 32;
/// In powers of two. The fallback computes a row again, without tf32, if its largest logit is outside.
const WITHOUT_FALLBACK: Range<f64> = -193.0..145.0;

/// What is added to the bounds of the accuracy rule for one row.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Allowance {
    pub out: Vec<f64>,
    pub lse: f64,
}

/// One row's sums over its keys, from the last to the first, as the kernels go.
struct Sums {
    /// The exact output so far.
    partial: Vec<f64>,
    /// The most that the output's numerator can have moved.
    drift: Vec<f64>,
    /// The most and the least that the probabilities can add up to.
    most: f64,
    least: f64,
}

impl Sums {
    fn add(&mut self, is_cut: bool, logit: f64, value: &[f64], exact: &ExpectedRow) {
        let error = LOGIT_ERROR * logit.abs();
        let [low, probability, high] = [-error, 0.0, error].map(|error| (logit + error - exact.lse).exp());
        (self.least, self.most) = (self.least + low, self.most + high);
        let cut = if is_cut { CUT } else { 0.0 };
        for (((partial, drift), value), out) in self.partial.iter_mut().zip(&mut self.drift).zip(value).zip(&exact.out)
        {
            *partial += probability * value;
            *drift += (high - probability) * (value - out).abs() + cut * partial.abs();
        }
    }
}

/// Gives each of `rows` its allowance.
pub(super) fn allow(pass: &Pass, logits: &[Logits], rows: &mut [ExpectedRow]) {
    let dim = pass.sizes.value_dim;
    let new = |(logits, row): (&Logits, &ExpectedRow)| {
        let sink = logits.sink.map_or(0.0, |sink| (sink - row.lse).exp());
        Sums { partial: vec![0.0; dim], drift: vec![0.0; dim], most: sink, least: sink }
    };
    let (mut sums, mut vector) = (logits.iter().zip(&*rows).map(new).collect::<Vec<_>>(), Vector::new(dim));
    for position in pass.positions().rev() {
        let value = pass.value(position, &mut vector);
        for ((sums, logits), row) in sums.iter_mut().zip(logits).zip(&*rows) {
            if let Some([logit, _]) = logits.at(position) {
                // Blocks to the left of a row's window may still run, for its neighbours.
                let is_cut = position > 0 && (position.is_multiple_of(BLOCK) || position == logits.first);
                sums.add(is_cut, logit, value, row);
            }
        }
    }
    for ((Sums { drift, most, least, .. }, logits), row) in sums.into_iter().zip(logits).zip(rows) {
        let row_max = logits.keys.iter().map(|[exact, _]| *exact).fold(f64::NEG_INFINITY, f64::max) * LOG2_E;
        row.tf32 = Some(if WITHOUT_FALLBACK.contains(&row_max) {
            Allowance { out: drift.iter().map(|drift| drift / least).collect(), lse: most.ln().max(-least.ln()) }
        } else {
            Allowance { out: vec![0.0; dim], lse: 0.0 }
        });
    }
}
