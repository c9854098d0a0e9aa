//! `ferroflash bench`.

mod backward;
mod cases;
mod cells;
mod data;
mod decode;
mod grid;
mod logits;
mod method;
mod studies;

use crate::args::BenchArgs;
use crate::failure::{Result, refuse};
use crate::terminal::report::Report;

pub fn bench(args: &BenchArgs, json: bool) -> Result<Report> {
    let study = &args.study;
    let dependent = [
        ("--input", study.input.len(), study.ablation || study.errors, "--ablation or --errors"),
        ("--match", args.matches.len(), !args.cases.is_empty(), "--cases"),
        ("--kernel", study.kernel.len(), study.tune, "--tune"),
        ("--deal", study.deal.len(), study.tune, "--tune"),
        ("--tail", study.tail.len(), study.tune, "--tune"),
    ];
    if let Some((flag, .., needed)) = dependent.iter().find(|(_, given, allowed, _)| *given > 0 && !allowed) {
        refuse!("{flag} needs {needed}");
    }
    let device = &args.device.device.open()?;
    if study.ablation {
        studies::ablation(args, device, json)
    } else if study.tune && args.backward.backward {
        studies::tune_backward(args, device, json)
    } else if study.tune {
        studies::tune(args, device, json)
    } else if study.errors {
        studies::errors(args, device, json)
    } else if study.decode {
        decode::decode(args, device, json)
    } else {
        grid::grid(args, device, json)
    }
}
