//! Runs and checks one problem, and reports on it.

use super::gradients::Gradients;
use super::measurement::Measurement;
use crate::args::RunArgs;
use crate::check::{self, Answers};
use crate::failure::{Failure, Result};
use crate::file;
use crate::pass::Uploaded;
use crate::problem::{Shape, describe_options};
use crate::tensors::Inputs;
use crate::terminal::Progress;
use crate::terminal::report::{self, bytes, figure, notice};
use ferroflash::reference::Comparison;
use ferroflash::{Device, Options, Plan};
use serde_json::{Value, json};
use std::mem::take;

/// About a minute of emulation.
const SLOW_EMULATION_FLOPS: f64 = 2e11;

pub struct Outcome {
    shape: Shape,
    options: Options,
    plan: Plan,
    forward: Measurement,
    /// The rows that the fallback computed again. They are not counted in a call that appends.
    redone_rows: Option<usize>,
    comparison: Option<Comparison>,
    gradients: Option<Gradients>,
}

impl Outcome {
    pub fn of(args: &RunArgs, device: &Device, inputs: &Inputs, shape: Shape, options: Options) -> Result<Self> {
        let (plan, flops) = (shape.plan(device, args.layout, options)?, shape.flops(options));
        if device.is_emulator() && flops > SLOW_EMULATION_FLOPS {
            notice(format_args!("note: this is {:.0} GFLOP, and the emulator does a few a second", flops / 1e9));
        }
        let mut uploaded = Uploaded::new(device, inputs)?;
        let mut call = uploaded.call_mut(&shape, options)?;
        let load = || Ok(device.engine().preload(&shape.outline(args.layout, options)?)?);
        let forward = Measurement::of(device, |device, runs| call.time(device, runs), load)?;

        let rows = args.check_rows.map_or_else(|| check::forward::affordable_rows(&shape, options), usize::from);
        let needs_all = args.output.is_some() || !args.no_check && (shape.backward || rows >= shape.rows());
        let outputs = needs_all.then(|| call.download()).transpose()?;
        let check = || {
            let progress = Progress::new("checking rows");
            let answers = Answers::compute(inputs, &shape, options, (rows, args.sizes.seed), &progress)?;
            match &outputs {
                Some(outputs) => answers.compare(outputs, (&plan).into()),
                None => answers.compare_on_device(&call, (&plan).into()),
            }
        };
        let comparison = (!args.no_check).then(check).transpose()?;
        let backward = || Gradients::of(args, device, inputs, (&call, outputs.as_ref()), &shape, options);
        let mut gradients = shape.backward.then(backward).transpose()?;
        let mut tensors = gradients.as_mut().map(|gradients| take(&mut gradients.tensors)).unwrap_or_default();
        // Counting takes a pass of its own, whose output gets this one's memory.
        drop(call);
        let redone_rows = (!shape.appends()).then(|| uploaded.redone_rows(&shape, options)).transpose()?;
        if let Some((path, outputs)) = args.output.as_ref().zip(outputs) {
            tensors.extend(outputs.into_named().into_iter().chain(uploaded.caches(&shape)?));
            file::write(path, &tensors)?;
        }
        Ok(Self { shape, options, plan, forward, redone_rows, comparison, gradients })
    }

    pub fn failure(&self) -> Option<Failure> {
        match self.comparison.filter(|comparison| !comparison.passed()) {
            Some(comparison) => Some(Failure::Failed(format!("the check failed on {comparison}"))),
            None => self.gradients.as_ref()?.failure(),
        }
    }

    /// That of the last pass, which the report is about.
    fn measurement(&self) -> Measurement {
        self.gradients.as_ref().map_or(self.forward, |gradients| gradients.measurement)
    }

    fn workspace_bytes(&self) -> usize {
        self.gradients.as_ref().map_or(self.plan.workspace_bytes(), |gradients| gradients.plan.workspace_bytes())
    }

    /// The count of operations knows only the window, so it would overstate the rate under other masks.
    fn tflops(&self) -> Option<f64> {
        let rate = || report::tflops(self.shape.flops(self.options), self.measurement().milliseconds);
        (!self.shape.extras.masks.hide()).then(rate)
    }

    fn gigabytes_per_second(&self) -> Option<f64> {
        let bytes = self.shape.visible_cache_bytes(self.options).filter(|_| !self.shape.extras.masks.hide())?;
        Some(report::gigabytes_per_second(bytes, self.forward.milliseconds))
    }

    pub fn to_json(&self) -> Value {
        let Measurement { milliseconds, launches, memory } = self.measurement();
        let mut object = json!({
            "milliseconds": milliseconds,
            "launches": launches,
            "redone_rows": self.redone_rows,
            "tflops": self.tflops(),
            "gigabytes_per_second": self.gigabytes_per_second(),
            "memory": {
                "tensor_bytes": self.shape.bytes() as u64,
                "workspace_bytes": self.workspace_bytes(),
                "measured_load_bytes": memory.map(|(load, _)| load),
                "measured_call_bytes": memory.map(|(_, call)| call),
            },
            "check": self.comparison.map(|comparison| check::forward::to_json(&comparison, &self.shape)),
        });
        report::extend(&mut object, self.shape.to_json(self.options));
        report::extend(&mut object, report::plan_json(&self.plan));
        if let Some(Gradients { plan, comparison, sample, repeats, .. }) = &self.gradients {
            report::extend(&mut object, report::backward_plan_json(plan));
            report::extend(
                &mut object,
                json!({ "forward_milliseconds": self.forward.milliseconds, "repeats": repeats }),
            );
            if let Some(comparison) = comparison {
                let passed = self.comparison.is_some_and(|forward| forward.passed()) && comparison.passed();
                report::extend(&mut object["check"], json!({ "passed": passed, "gradient_sample": sample }));
                report::extend(&mut object["check"], check::backward::to_json(comparison));
            }
        }
        object
    }

    pub fn to_text(&self) -> String {
        let (Self { shape, plan, .. }, Measurement { milliseconds, launches, memory }) = (self, self.measurement());
        let (queries, keys) = plan.tile();
        let median = if launches > 1 { format!(" (median of {launches})") } else { String::new() };
        let bandwidth = self.gigabytes_per_second().map_or(String::new(), |rate| format!(", {} GB/s", figure(rate)));
        let (tensors, workspace) = (bytes(shape.bytes()), bytes(self.workspace_bytes() as f64));
        let mut lines = vec![
            [vec![format!("\nproblem  {shape}")], describe_options(self.options)].concat().join(", "),
            format!(
                "kernel   {} ({}, {} softmax, tile {queries} x {keys})",
                plan.kernel(),
                plan.arch(),
                plan.softmax()
            ),
        ];
        let (time, speed) =
            (figure(milliseconds), self.tflops().map_or(String::new(), |rate| format!(", {} TFLOP/s", figure(rate))));
        lines.extend(match &self.gradients {
            None => vec![
                format!("time     {time} ms{median}{speed}{bandwidth}"),
                format!("memory   {workspace} of workspace beyond {tensors} of inputs, output and LSE"),
            ],
            Some(gradients) => vec![
                format!("forward  {} ms", figure(self.forward.milliseconds)),
                format!("backward {}", report::backward_kernel_names(&gradients.plan)),
                format!("time     {time} ms{median}{speed} in the backward pass"),
                format!("memory   {workspace} of workspace beyond {tensors} of inputs, output, LSE and gradients"),
            ],
        });
        if let Some((load, call)) = memory {
            let (load, call) = (bytes(load as f64), bytes(call as f64));
            lines.push(format!("         free memory fell by {call} in the call, and {load} when the kernel loaded"));
        }
        lines.extend(self.redone_rows.map(|rows| format!("redone   {rows} of {} rows, by the fallback", shape.rows())));
        match self.comparison {
            None => lines.push("check    skipped".into()),
            Some(comparison) => {
                let verdict = if comparison.passed() { "passed" } else { "FAILED" };
                let (rows, total) = (comparison.rows, shape.rows());
                let extent = if rows == total { "all".into() } else { format!("a sample of {rows} of the") };
                lines.push(format!("out      {}", comparison.out));
                lines.extend(comparison.lse.map(|lse| format!("lse      {lse}")));
                lines.push(format!("check    {verdict} on {extent} {total} rows, against f64"));
            }
        }
        lines.extend(self.gradients.iter().flat_map(Gradients::lines));
        lines.join("\n")
    }
}
