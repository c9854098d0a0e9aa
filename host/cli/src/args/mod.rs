//! The command line's grammar.

mod bench;
mod merge;
mod run;
mod shared;
mod values;
mod write;

pub use bench::{BenchArgs, Deal, Group, Mask, StudyArgs};
pub use merge::MergeArgs;
pub use run::RunArgs;
pub use shared::{AppendArgs, BackwardArgs, CacheArgs, DeviceArgs, FeatureArgs, SizeArgs, SplitArgs};
pub use values::{ARCHS, DTYPES, SOFTMAXES};
pub use write::WriteArgs;

use crate::failure::Failure;
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

/// Exact attention for NVIDIA GPUs, and for any machine through an emulator.
#[derive(Parser)]
#[command(name = "ferroflash", version, after_help = "Exit status: 0 success, 1 failed check or device, 2 bad input.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON object on stdout
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run attention on seeded inputs or a file, and check it against an f64 reference
    Run(Box<RunArgs>),
    /// Merge results over separate sets of keys by their LSE
    Merge(MergeArgs),
    /// Write new tokens to their slots in a paged cache
    Write(WriteArgs),
    /// Time attention on a grid of shapes
    Bench(Box<BenchArgs>),
    /// Describe the device and the kernels that it runs
    Info(DeviceArgs),
}

/// Whether the parser stopped to show the help or the version.
pub fn is_help(error: &clap::Error) -> bool {
    !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
}

pub fn explain(error: &clap::Error) -> Failure {
    Failure::BadInput(error.to_string().trim_start_matches("error: ").trim_end().to_owned())
}
