//! How contenders are timed and checked.

use super::backward::BackwardArena;
use super::cells::{Cell, LAYOUT};
use crate::args::BenchArgs;
use crate::check::Answers;
use crate::device;
use crate::failure::{Failure, Result};
use crate::pass::{Call, Uploaded};
use crate::problem::{Shape, Types};
use crate::tensors::Inputs;
use crate::terminal::Progress;
use crate::terminal::report::{self, Report};
use ferroflash::reference::{Comparison, Expected, Row};
use ferroflash::{Device, Options, Softmax};
use serde_json::{Value, json};
use std::fmt;
use std::time::Duration;

const CHECKED_ROWS: usize = 32;

/// Milliseconds, or why there is no time.
pub type Time = Result<f64, String>;

/// The outputs and the right answers that all contenders of one cell share.
pub struct Arena<'a> {
    device: &'a Device,
    cell: &'a Cell,
    call: Call<'a>,
    answers: Answers,
}

impl<'a> Arena<'a> {
    /// `sample` is the number of rows to check, and the seed that picks them.
    pub fn new(
        device: &'a Device,
        cell: &'a Cell,
        (inputs, uploaded): (&Inputs, &'a Uploaded),
        sample: (usize, u64),
    ) -> Result<Self> {
        // Answers for this mode serve every mode.
        let options = cell.options().softmax(Softmax::TensorFull);
        let answers = Answers::compute(inputs, &cell.shape, options, sample, &Progress::hidden())?;
        let answers =
            answers.without(|row| cell.logits.is_some_and(|logits| logits.sees_nan(&cell.shape, options, row)));
        Ok(Self { device, cell, call: uploaded.call(&cell.shape, options)?, answers })
    }

    /// The median time of `runs` launches after a rest, and the verdict on what those launches wrote.
    pub fn run(&mut self, options: Options, runs: usize, rest: Duration) -> Result<(f64, Comparison)> {
        let plan = self.cell.plan(self.device, options)?;
        self.call.set_options(options);
        self.answers.rows().try_for_each(|row| self.call.spoil_row(row))?;
        self.device.synchronize()?;
        std::thread::sleep(rest);
        let milliseconds = self.call.time(self.device, runs)?;
        if let Some(logits) = self.cell.logits.filter(|logits| logits.has_nan()) {
            logits.check_nans(&self.call.download()?, self.cell.options())?;
        }
        Ok((milliseconds, self.answers.compare_on_device(&self.call, (&plan).into())?))
    }

    /// The rows that it checks.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.answers.rows()
    }

    /// How far the last launch is from other answers.
    pub fn distance(&self, other: &Expected) -> Result<Comparison> {
        Ok(other.compare_rows(|row, into| self.call.read_row(row, into).map(Some), Softmax::Auto)?)
    }

    fn warm_up(&mut self, options: Options) -> Result<()> {
        self.call.set_options(options);
        self.call.time(self.device, 1).map(drop)
    }
}

/// The method, and the inputs that all cells of one type share.
pub struct Method<'a> {
    pub device: &'a Device,
    shapes: Vec<Shape>,
    inputs: Option<(Inputs, Uploaded)>,
    runs: usize,
    rest: Duration,
    seed: u64,
}

impl<'a> Method<'a> {
    /// Refuses `cells` if one does not fit in memory.
    pub fn new<'c>(args: &BenchArgs, device: &'a Device, cells: impl Iterator<Item = &'c Cell>) -> Result<Self> {
        let shapes: Vec<_> = cells.map(|cell| cell.shape.clone()).collect();
        shapes.iter().try_for_each(|shape| device::require_room(device, shape.bytes()))?;
        let (runs, rest) = runs_and_rest(args, device);
        Ok(Self { device, shapes, inputs: None, runs, rest, seed: args.sizes.seed })
    }

    pub fn inputs(&mut self, types: Types) -> Result<&(Inputs, Uploaded)> {
        let kept = self.inputs.take().filter(|(inputs, _)| inputs.has_types(types));
        let generate = || {
            let shapes: Vec<_> = self.shapes.iter().filter(|shape| shape.types == types).cloned().collect();
            let inputs = Inputs::generate(types, LAYOUT, &shapes, self.seed);
            Uploaded::new(self.device, &inputs).map(|uploaded| (inputs, uploaded))
        };
        let inputs = kept.map_or_else(generate, Ok)?;
        Ok(self.inputs.insert(inputs))
    }

    /// Each contender's median time, but only if its timed launches gave the right answer.
    pub fn time(&mut self, cell: &Cell, contenders: &[Options]) -> Vec<Time> {
        if contenders.is_empty() {
            return Vec::new();
        }
        self.try_time(cell, contenders).unwrap_or_else(|failure| vec![Err(failure.to_string()); contenders.len()])
    }

    /// Fails if the cell's inputs or answers cannot be made.
    fn try_time(&mut self, cell: &Cell, contenders: &[Options]) -> Result<Vec<Time>> {
        let Self { device, runs, rest, seed, .. } = *self;
        let normal = self.inputs(cell.shape.types)?;
        let changed = cell.logits.map(|logits| logits.apply(&cell.shape, &normal.0)).transpose()?;
        let changed =
            changed.map(|inputs| Uploaded::new(device, &inputs).map(|uploaded| (inputs, uploaded))).transpose()?;
        let both @ (inputs, uploaded) = changed.as_ref().unwrap_or(normal);
        let each = |time: &mut dyn FnMut(Options) -> Result<f64>| {
            Ok(contenders.iter().map(|&options| time(options).map_err(|failure| failure.to_string())).collect())
        };
        if cell.shape.backward {
            let mut arena = BackwardArena::new(device, cell, both, (CHECKED_ROWS, seed));
            return each(&mut |options| arena.time(options, runs, rest));
        }
        let mut arena = Arena::new(device, cell, (inputs, uploaded), (CHECKED_ROWS, seed))?;
        each(&mut |options| {
            if !device.is_emulator() {
                arena.warm_up(options)?;
            }
            let (milliseconds, comparison) = arena.run(options, runs, rest)?;
            if comparison.passed() { Ok(milliseconds) } else { Err(Failure::Failed(format!("wrong on {comparison}"))) }
        })
    }

    pub fn report(&self, cells: Vec<Value>, failures: usize) -> Report {
        let mut report = conclude(self.device, cells, failures);
        report::extend(&mut report.object, json!({ "launches": self.runs, "rest_seconds": self.rest.as_secs_f64() }));
        report
    }
}

pub fn runs_and_rest(args: &BenchArgs, device: &Device) -> (usize, Duration) {
    let (runs, rest) = if device.is_emulator() { (1, Duration::ZERO) } else { (11, Duration::from_millis(250)) };
    (args.runs.map_or(runs, usize::from), args.rest.unwrap_or(rest))
}

impl fmt::Display for Method<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pass = if self.shapes.iter().any(|shape| shape.backward) { "backward pass, " } else { "" };
        write!(f, "{}: {pass}median of {} after {} s of rest", self.device.name(), self.runs, self.rest.as_secs_f64())
    }
}

pub fn conclude(device: &Device, cells: Vec<Value>, failures: usize) -> Report {
    Report {
        failure: (failures > 0).then(|| Failure::Failed(format!("{failures} of {} cells failed", cells.len()))),
        object: json!({ "device": device::describe(device), "cells": cells }),
    }
}
