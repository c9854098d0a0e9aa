//! `ferroflash`: runs, checks and times the attention kernels.

mod args;
mod bench;
mod check;
mod device;
mod failure;
mod file;
mod info;
mod merge;
mod pass;
mod problem;
mod run;
mod setup;
mod tensors;
mod terminal;
mod write;

use args::{Cli, Command};
use clap::Parser;
use failure::Failure;
use ferroflash_cust_shim as _;
use serde_json::json;
use std::process::ExitCode;
use terminal::report;

fn main() -> ExitCode {
    let (json, outcome) = match Cli::try_parse() {
        Ok(Cli { json, command: Command::Run(args) }) => (json, run::run(&args, json)),
        Ok(Cli { json, command: Command::Merge(args) }) => (json, merge::merge(&args, json)),
        Ok(Cli { json, command: Command::Write(args) }) => (json, write::write(&args, json)),
        Ok(Cli { json, command: Command::Bench(args) }) => (json, bench::bench(&args, json)),
        Ok(Cli { json, command: Command::Info(args) }) => (json, info::info(&args, json)),
        Err(error) if args::is_help(&error) => error.exit(),
        Err(error) => (std::env::args_os().any(|argument| argument == "--json"), Err(args::explain(&error))),
    };
    let (object, failure) = match outcome {
        Ok(report) => (report.object, report.failure),
        Err(failure) => (json!({}), Some(failure)),
    };
    let printed = if json { report::print_json(object, failure.as_ref()) } else { Ok(()) };
    match failure.or(printed.err()) {
        None => ExitCode::SUCCESS,
        Some(failure) => {
            report::notice(format_args!("error: {failure}"));
            ExitCode::from(if matches!(failure, Failure::BadInput(_)) { 2 } else { 1 })
        }
    }
}
