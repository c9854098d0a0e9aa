//! How the contenders of a backward pass are timed and checked.

use super::cells::Cell;
use crate::check::{Answers, GradientAnswers};
use crate::failure::{Failure, Result};
use crate::pass::{BackwardCall, Uploaded};
use crate::problem::forward_options;
use crate::tensors::Inputs;
use crate::terminal::Progress;
use ferroflash::{Device, Options};
use std::time::{Duration, Instant};

/// What all contenders of one cell share.
pub struct BackwardArena<'a> {
    device: &'a Device,
    cell: &'a Cell,
    inputs: &'a Inputs,
    uploaded: &'a Uploaded,
    /// The number of rows to check, and the seed that picks them.
    sample: (usize, u64),
    /// The answers that follow from the forward pass with these options, which has passed its own check.
    answers: Option<(Options, GradientAnswers)>,
}

impl<'a> BackwardArena<'a> {
    pub fn new(
        device: &'a Device,
        cell: &'a Cell,
        (inputs, uploaded): &'a (Inputs, Uploaded),
        sample: (usize, u64),
    ) -> Self {
        Self { device, cell, inputs, uploaded, sample, answers: None }
    }

    /// The median time of `runs` passes, if what they wrote is right. The answers are worked out during the rest.
    pub fn time(&mut self, options: Options, runs: usize, rest: Duration) -> Result<f64> {
        let Self { device, cell: Cell { shape, .. }, inputs, uploaded, sample, .. } = *self;
        let (plain, hidden) = (forward_options(options), Progress::hidden());
        let mut forward = uploaded.call(shape, plain)?;
        forward.time(device, 1)?;
        if !device.is_emulator() {
            BackwardCall::new(&forward, options)?.time(device, 1)?;
        }
        let resting = Instant::now();

        let mut call = BackwardCall::new(&forward, options)?;
        let answers = match self.answers.take() {
            Some((known, answers)) if known == plain => answers,
            _ => {
                let (outputs, rule) = (forward.download()?, (&self.cell.plan(device, plain)?).into());
                let comparison = Answers::compute(inputs, shape, plain, sample, &hidden)?.compare(&outputs, rule)?;
                if !comparison.passed() {
                    return Err(Failure::Failed(format!("the forward pass is wrong on {comparison}")));
                }
                GradientAnswers::compute(inputs, &outputs, plain, sample, &hidden)?
            }
        };
        let (_, answers) = self.answers.insert((plain, answers));
        device.synchronize()?;
        std::thread::sleep(rest.saturating_sub(resting.elapsed()));

        let milliseconds = call.time(device, runs)?;
        let comparison = answers.compare_on_device(&call)?;
        if comparison.passed() { Ok(milliseconds) } else { Err(Failure::Failed(format!("wrong on {comparison}"))) }
    }
}
