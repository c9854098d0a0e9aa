//! The flags of `write`.

use super::shared::DeviceArgs;
use clap::Args;
use std::path::PathBuf;

#[derive(Args)]
pub struct WriteArgs {
    /// A safetensors file with slot_mapping, the tokens k_new and v_new, the caches k and v, and any descales
    #[arg(value_name = "FILE")]
    pub input: PathBuf,
    /// Write k_cache, v_cache and their descales to a safetensors file
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    #[command(flatten)]
    pub device: DeviceArgs,
}
