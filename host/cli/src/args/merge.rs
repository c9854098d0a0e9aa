//! The flags of `merge`.

use super::shared::DeviceArgs;
use crate::problem::Layout;
use clap::Args;
use std::path::PathBuf;

#[derive(Args)]
pub struct MergeArgs {
    /// Up to 8 safetensors files with out and lse, as `run --output` writes them
    #[arg(value_name = "PART", required = true)]
    pub parts: Vec<PathBuf>,
    /// Write the merged out and lse to a safetensors file, which may be one of the parts
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// The order of the axes of out
    #[arg(long, default_value = "bshd")]
    pub layout: Layout,
    #[command(flatten)]
    pub device: DeviceArgs,
}
