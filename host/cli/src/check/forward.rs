//! Chooses the rows to check, and holds their right answers.

use crate::failure::Result;
use crate::pass::Call;
use crate::problem::Shape;
use crate::tensors::{Inputs, Outputs};
use crate::terminal::Progress;
use ferroflash::Options;
use ferroflash::reference::{Check, Comparison, Expected, Row, Rule};
use serde_json::{Value, json};

/// The query-key pairs that the reference gets through in a few seconds on one core.
pub const CHEAP_PAIRS: usize = 1 << 24;
/// What holding a row's answer costs, in the same pairs.
pub const ROW_PAIRS: usize = 128;

/// All rows if that is cheap; else a sample, which shrinks as the rows lengthen.
pub fn affordable_rows(shape: &Shape, options: Options) -> usize {
    let mean_keys = (shape.visible_pairs(options) / shape.rows().max(1) as f64) as usize;
    let cheap_rows = CHEAP_PAIRS / mean_keys.max(ROW_PAIRS);
    if shape.rows() <= cheap_rows { shape.rows() } else { (cheap_rows / 4).clamp(32, 1024) }
}

pub struct Answers {
    all: Expected,
    /// The rows of a sample that see at least half as many keys as any. A short row's output is large, and a bound
    /// that it sets would let the small outputs of long rows be anything, so these must also meet the rule alone.
    late: Option<Expected>,
}

impl Answers {
    /// Computes `rows` rows, among them the first and the last.
    pub fn compute(
        inputs: &Inputs,
        shape: &Shape,
        options: Options,
        (rows, seed): (usize, u64),
        progress: &Progress,
    ) -> Result<Self> {
        let report = progress.callback();
        let all = inputs.reference(shape, options)?.progress(&report).sample(rows, seed).compute()?;
        let most = all.rows().iter().map(|expected| expected.keys).max().unwrap_or(0);
        let late = (rows < shape.rows()).then(|| all.subset(|expected| expected.keys >= most / 2));
        let late = late.filter(|late| late.rows().len() < all.rows().len());
        Ok(Self { all, late })
    }

    /// Leaves out the rows that have no right answer.
    pub fn without(self, is_void: impl Fn(Row) -> bool) -> Self {
        let rest = |expected: Expected| expected.subset(|expected| !is_void(expected.row));
        Self { all: rest(self.all), late: self.late.map(rest).filter(|late| !late.rows().is_empty()) }
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.all.rows().iter().map(|expected| expected.row)
    }

    pub fn compare(&self, outputs: &Outputs, rule: Rule) -> Result<Comparison> {
        let out = outputs.out_array()?;
        self.judge(|expected| expected.compare(out, Some(&outputs.lse), rule))
    }

    /// Downloads only the rows that it compares.
    pub fn compare_on_device(&self, call: &Call, rule: Rule) -> Result<Comparison> {
        self.judge(|expected| expected.compare_rows(|row, into| call.read_row(row, into).map(Some), rule))
    }

    /// The verdict on all the rows, unless only the late ones show a failure.
    fn judge(&self, compare: impl Fn(&Expected) -> ferroflash::Result<Comparison>) -> Result<Comparison> {
        let (all, late) = (compare(&self.all)?, self.late.as_ref().map(compare).transpose()?);
        Ok(late.filter(|late| all.passed() && !late.passed()).unwrap_or(all))
    }
}

pub fn part_json(check: Check) -> Value {
    json!({ "error": check.error, "bound": check.bound, "rmse": check.rmse })
}

pub fn to_json(comparison: &Comparison, shape: &Shape) -> Value {
    json!({
        "passed": comparison.passed(),
        "rows": comparison.rows,
        "total_rows": shape.rows(),
        "out": part_json(comparison.out),
        "lse": comparison.lse.map(part_json),
        "plain": { "error": comparison.plain_error, "rmse": comparison.plain_rmse },
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Layout;
    use ferroflash::{DType, Softmax};
    use half::bf16;

    #[test]
    fn a_causal_sample_catches_small_wrong_outputs() {
        let (length, dim) = (1 << 20, 8);
        let shape = Shape::dense(DType::Bf16, [[1, length, 1, dim]; 3]);
        let inputs = Inputs::generate(shape.types, Layout::Bshd, std::slice::from_ref(&shape), 0);
        let options = Options::new().causal(true);
        let answers = Answers::compute(&inputs, &shape, options, (2, 0), &Progress::hidden()).unwrap();
        let outputs = |late_factor: f64| {
            let (mut out, mut lse) = (vec![bf16::ZERO; length * dim], vec![0.0; length]);
            for (expected, factor) in answers.all.rows().iter().zip([1.0, late_factor]) {
                lse[expected.row.query] = expected.lse as f32;
                let row = out[expected.row.query * dim..].iter_mut();
                row.zip(&expected.out).for_each(|(out, exact)| *out = bf16::from_f64(exact * factor));
            }
            Outputs { out: bytemuck::cast_slice(&out).to_vec(), lse, shape: shape.clone(), layout: Layout::Bshd }
        };
        assert!(answers.compare(&outputs(1.0), Softmax::Vector.into()).unwrap().passed());
        let halved = outputs(0.5);
        assert!(answers.all.compare(halved.out_array().unwrap(), None, Softmax::Vector).unwrap().passed());
        assert!(!answers.compare(&halved, Softmax::Vector.into()).unwrap().passed());
    }
}
