//! The backward half of `run --backward`.

use super::measurement::Measurement;
use crate::args::RunArgs;
use crate::check::{self, GradientAnswers};
use crate::failure::{Failure, Result};
use crate::pass::{BackwardCall, Call};
use crate::problem::Shape;
use crate::tensors::{Inputs, Named, Outputs};
use crate::terminal::Progress;
use ferroflash::reference::{Check, GradientComparison};
use ferroflash::{BackwardPlan, Device, Options};

pub struct Gradients {
    pub plan: BackwardPlan,
    pub measurement: Measurement,
    pub comparison: Option<GradientComparison>,
    /// The rows checked of each gradient, unless that is all.
    pub sample: Option<usize>,
    /// With `--deterministic`, whether a second pass gave the same bits.
    pub repeats: Option<bool>,
    /// For `--output`.
    pub tensors: Vec<Named>,
}

impl Gradients {
    /// `outputs` are those of `forward`, and must be there for a check.
    pub fn of(
        args: &RunArgs,
        device: &Device,
        inputs: &Inputs,
        (forward, outputs): (&Call, Option<&Outputs>),
        shape: &Shape,
        options: Options,
    ) -> Result<Self> {
        let outline = shape.backward_outline(args.layout, options)?;
        let plan = device.engine().plan_backward(&outline)?;
        let mut call = BackwardCall::new(forward, options)?;
        let load = || Ok(device.engine().preload_backward(&outline)?);
        let measurement = Measurement::of(device, |device, runs| call.time(device, runs), load)?;

        let rows = args.check_rows.map_or_else(|| check::backward::affordable_rows(shape, options), usize::from);
        let compare = |outputs| {
            let progress = Progress::new("checking gradients");
            GradientAnswers::compute(inputs, outputs, options, (rows, args.sizes.seed), &progress)?
                .compare_on_device(&call)
        };
        let comparison = outputs.filter(|_| !args.no_check).map(compare).transpose()?;

        let is_repeated = args.backward.deterministic;
        let tensors = if args.output.is_some() || is_repeated { call.download()? } else { Vec::new() };
        drop(call);
        let repeat = || -> Result<bool> {
            let _progress = Progress::new("repeating the backward pass");
            let mut again = BackwardCall::new(forward, options)?;
            again.time(device, 1)?;
            Ok(again.download()? == tensors)
        };
        let repeats = is_repeated.then(repeat).transpose()?;
        let sample = (rows < check::backward::most_rows(shape)).then_some(rows);
        Ok(Self { plan, measurement, comparison, sample, repeats, tensors })
    }

    pub fn failure(&self) -> Option<Failure> {
        let wrong = self.comparison.as_ref().filter(|comparison| !comparison.passed());
        let differs = (self.repeats == Some(false)).then(|| "two backward passes gave different bits".into());
        wrong.map(|comparison| format!("the check failed on {comparison}")).or(differs).map(Failure::Failed)
    }

    /// What follows the forward pass's check in the report.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(comparison) = &self.comparison {
            lines.extend(check::backward::parts(comparison).map(|(name, Check { error, bound, rmse, .. })| {
                format!("{name:8} error {error:.2e} (bound {bound:.2e}, RMSE {rmse:.2e})")
            }));
            let verdict = if comparison.passed() { "passed" } else { "FAILED" };
            let extent = self.sample.map_or("all".into(), |rows| format!("a sample of {rows}"));
            lines.push(format!("check    {verdict} on {extent} rows of each gradient, against f64"));
        }
        let bits = self.repeats.map(|repeats| if repeats { "the same" } else { "DIFFERENT" });
        lines.extend(bits.map(|bits| format!("repeat   a second backward pass gave {bits} bits")));
        lines
    }
}
