//! Chooses the rows of the gradients to check, and holds their right answers.

use super::forward::{self, CHEAP_PAIRS, ROW_PAIRS};
use crate::failure::Result;
use crate::pass::BackwardCall;
use crate::problem::Shape;
use crate::tensors::{Inputs, Outputs};
use crate::terminal::Progress;
use ferroflash::Options;
use ferroflash::reference::{Check, ExpectedGradients, Gradient, GradientComparison, GradientRow, Row, Upstream};
use serde_json::Value;

/// What a pair costs the reference's backward pass, in pairs of its forward one.
const COST: usize = 4;

/// The rows of the gradient that has the most.
pub fn most_rows(shape: &Shape) -> usize {
    shape.rows().max(shape.k.rows())
}

/// As [`forward::affordable_rows`], for each gradient.
pub fn affordable_rows(shape: &Shape, options: Options) -> usize {
    let (pairs, most) = (shape.visible_pairs(options), most_rows(shape));
    if pairs <= (CHEAP_PAIRS / COST) as f64 && most <= CHEAP_PAIRS / ROW_PAIRS {
        return most;
    }
    let fewest = shape.rows().min(shape.k.rows());
    let longest = (pairs / fewest.max(1) as f64) as usize;
    (CHEAP_PAIRS / COST / longest.max(ROW_PAIRS)).clamp(32, 1024)
}

pub struct GradientAnswers {
    all: ExpectedGradients,
    /// The rows of a sample of up to twice the median size. The first keys of a causal mask have large gradients, and a
    /// bound that they set would let the others be anything, so these must also meet the rule alone.
    small: Option<ExpectedGradients>,
}

fn small_rows(all: &ExpectedGradients) -> ExpectedGradients {
    let size = |row: &GradientRow| row.exact.iter().fold(0f64, |most, x| most.max(x.abs()));
    let medians = [Gradient::Dq, Gradient::Dk, Gradient::Dv].map(|gradient| {
        let mut sizes: Vec<_> = all.rows(gradient).iter().map(size).collect();
        sizes.sort_unstable_by(f64::total_cmp);
        sizes.get(sizes.len() / 2).copied().unwrap_or(0.0)
    });
    all.subset(|gradient, row| medians.get(gradient as usize).is_none_or(|median| size(row) <= 2.0 * median))
}

impl GradientAnswers {
    /// Computes `rows` rows of each gradient. A sample trusts `outputs`, which need a check of their own.
    pub fn compute(
        inputs: &Inputs,
        outputs: &Outputs,
        options: Options,
        (rows, seed): (usize, u64),
        progress: &Progress,
    ) -> Result<Self> {
        let (shape, report) = (&outputs.shape, progress.callback());
        let upstream = Upstream::new(inputs.dout(shape)?);
        let upstream = shape.extras.dlse.iter().fold(upstream, |upstream, dlse| upstream.dlse(&dlse.values));
        let reference = inputs.reference(shape, options)?.progress(&report);
        if rows >= most_rows(shape) {
            return Ok(Self { all: reference.backward(upstream)?, small: None });
        }
        let all = reference.sample(rows, seed).backward(upstream.trusting(outputs.out_array()?, &outputs.lse))?;
        Ok(Self { small: Some(small_rows(&all)), all })
    }

    /// Downloads only the rows that it compares.
    pub fn compare_on_device(&self, call: &BackwardCall) -> Result<GradientComparison> {
        self.judge(|gradient, row, into| call.read_row(gradient, row, into))
    }

    /// The verdict on all the rows, unless only the small ones show a failure.
    fn judge(&self, fetch: impl Fn(Gradient, Row, &mut [f32]) -> ferroflash::Result<()>) -> Result<GradientComparison> {
        let all = self.all.compare_rows(&fetch)?;
        let small = self.small.as_ref().map(|small| small.compare_rows(&fetch)).transpose()?;
        Ok(small.filter(|small| all.passed() && !small.passed()).unwrap_or(all))
    }
}

/// The gradients' checks, by name.
pub fn parts(comparison: &GradientComparison) -> impl Iterator<Item = (&'static str, Check)> {
    let checks = [comparison.dq, comparison.dk, comparison.dv].into_iter().chain(comparison.dsinks);
    ["dq", "dk", "dv", "dsinks"].into_iter().zip(checks).chain(comparison.dbias.map(|check| ("dbias", check)))
}

pub fn to_json(comparison: &GradientComparison) -> Value {
    Value::Object(parts(comparison).map(|(name, part)| (name.into(), forward::part_json(part))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Layout;
    use ferroflash::DType;

    #[test]
    fn a_causal_sample_catches_small_wrong_gradients() {
        let shape = Shape { backward: true, ..Shape::dense(DType::Bf16, [[1, 1024, 1, 8]; 3]) };
        let inputs = Inputs::generate(shape.types, Layout::Bshd, std::slice::from_ref(&shape), 0);
        let reference = inputs.reference(&shape, Options::new().causal(true)).unwrap().sample(8, 0);
        let all = reference.backward(Upstream::new(inputs.dout(&shape).unwrap())).unwrap();
        let passes = |small, flaw: f64| {
            let fetch = |gradient, row: Row, into: &mut [f32]| {
                let exact = &all.rows(gradient).iter().find(|other| other.row == row).unwrap().exact;
                let flaw = if gradient == Gradient::Dv { flaw } else { 0.0 };
                into.iter_mut().zip(exact).for_each(|(into, exact)| *into = (exact + flaw) as f32);
                Ok(())
            };
            GradientAnswers { all: all.clone(), small }.judge(fetch).unwrap().passed()
        };
        assert!(passes(Some(small_rows(&all)), 0.0) && passes(None, 0.01));
        assert!(!passes(Some(small_rows(&all)), 0.01));
    }
}
