//! One row of the table of errors: a configuration's results over some problems.

use crate::terminal::report::percent;
use ferroflash::reference::Comparison;
use serde_json::{Value, json};

pub const HEADINGS: [&str; 9] = [
    "max error",
    "RMSE",
    "plain max",
    "plain RMSE",
    "LSE error",
    "unquantised max",
    "unquantised RMSE",
    "redone",
    "of bound",
];

#[derive(Default)]
pub struct Tally {
    /// With f64 on the inputs that the kernel got.
    pub comparisons: Vec<Comparison>,
    /// With f64 on the inputs before they were quantised, if they were.
    pub unquantised: Vec<Comparison>,
    pub redone: usize,
    pub rows: usize,
    pub failure: Option<String>,
}

fn largest(parts: &[Comparison], of: impl Fn(&Comparison) -> f64) -> f64 {
    parts.iter().map(|part| of(part).abs()).max_by(f64::total_cmp).unwrap_or(f64::NAN)
}

fn pooled(parts: &[Comparison], rmse: impl Fn(&Comparison) -> f64) -> f64 {
    let squares: f64 = parts.iter().map(|part| rmse(part).powi(2) * part.rows as f64).sum();
    (squares / parts.iter().map(|part| part.rows).sum::<usize>().max(1) as f64).sqrt()
}

impl Tally {
    fn figures(&self) -> [f64; 7] {
        let parts = &self.comparisons;
        [
            largest(parts, |part| part.largest_error),
            pooled(parts, |part| part.out.rmse),
            largest(parts, |part| part.plain_error),
            pooled(parts, |part| part.plain_rmse),
            largest(parts, |part| part.lse.map_or(0.0, |lse| lse.error)),
            self.redone as f64 / self.rows.max(1) as f64,
            largest(parts, |part| if part.out.error == 0.0 { 0.0 } else { part.out.error / part.out.bound }),
        ]
    }

    /// The largest error and the RMSE.
    fn unquantised_figures(&self) -> Option<[f64; 2]> {
        let parts = &self.unquantised;
        (!parts.is_empty()).then(|| [largest(parts, |part| part.largest_error), pooled(parts, |part| part.out.rmse)])
    }

    /// In the order of the headings.
    pub fn to_text(&self) -> Vec<String> {
        let ([errors @ .., redone, of_bound], text) = (self.figures(), |error| format!("{error:.1e}"));
        let unquantised = self.unquantised_figures().map_or(["-"; 2].map(String::from), |errors| errors.map(text));
        let verdict = if self.failure.is_some() { "FAILED".into() } else { format!("{of_bound:.2}") };
        errors.map(text).into_iter().chain(unquantised).chain([percent(redone), verdict]).collect()
    }

    pub fn to_json(&self) -> Value {
        let [error, rmse, plain_error, plain_rmse, lse_error, redone, of_bound] = self.figures();
        json!({
            "status": if self.failure.is_some() { "failed" } else { "ok" }, "reason": self.failure, "error": error,
            "rmse": rmse, "plain": { "error": plain_error, "rmse": plain_rmse }, "lse_error": lse_error,
            "unquantised": self.unquantised_figures().map(|[error, rmse]| json!({ "error": error, "rmse": rmse })),
            "redone": redone, "of_bound": of_bound,
        })
    }
}
