//! Lines, tables, figures and JSON.

use crate::failure::{Failure, Result};
use ferroflash::{BackwardPlan, Plan};
use serde_json::{Value, json};
use std::fmt::Display;
use std::io::{ErrorKind, Write};

/// The outcome of a command that got as far as having results.
pub struct Report {
    /// What `--json` prints.
    pub object: Value,
    pub failure: Option<Failure>,
}

/// Writes a line to stdout. A reader that has seen enough, such as `head`, is no failure.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Failed(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn print_json(mut object: Value, failure: Option<&Failure>) -> Result<()> {
    if let Some(failure) = failure {
        object["error"] = failure.to_string().into();
    }
    print(object)
}

/// Writes a line to stderr, if that is possible: there is nowhere to report that it is not.
pub fn notice(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Adds the members of one JSON object to another.
pub fn extend(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

pub fn plan_json(plan: &Plan) -> Value {
    json!({
        "kernel": plan.kernel(), "arch": plan.arch().to_string(), "softmax": plan.softmax().to_string(),
        "tile": plan.tile(), "shared_bytes": plan.shared_bytes(),
    })
}

pub fn backward_kernel_names(plan: &BackwardPlan) -> String {
    plan.kernels().collect::<Vec<_>>().join(" + ")
}

pub fn backward_plan_json(plan: &BackwardPlan) -> Value {
    json!({ "backward_kernels": plan.kernels().collect::<Vec<_>>() })
}

pub fn tflops(flops: f64, milliseconds: f64) -> f64 {
    if flops == 0.0 { 0.0 } else { flops / milliseconds / 1e9 }
}

pub fn gigabytes_per_second(bytes: f64, milliseconds: f64) -> f64 {
    if bytes == 0.0 { 0.0 } else { bytes / milliseconds / 1e6 }
}

/// A number with at least three significant digits, so that the emulator's speeds do not print as 0.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    format!("{value:.0$}", decimals as usize)
}

pub fn bytes(count: f64) -> String {
    let units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)].map(|(name, power)| (name, 2f64.powi(power)));
    match units.into_iter().find(|&(_, size)| count >= size) {
        Some((name, size)) => format!("{} {name}", figure(count / size)),
        None => format!("{count} bytes"),
    }
}

pub fn percent(share: f64) -> String {
    format!("{}%", figure(100.0 * share))
}

/// Prints an empty line and then equally long rows, the first `labels` columns flush left and the others flush right.
pub fn table(rows: &[Vec<String>], labels: usize) -> Result<()> {
    let pad = |(column, text): (usize, &String)| {
        let width = rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        if column < labels { format!("{text:<width$}") } else { format!("{text:>width$}") }
    };
    print("")?;
    rows.iter().try_for_each(|row| print(row.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ")))
}
