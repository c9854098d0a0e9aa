//! The flags of `run`.

use super::shared::{AppendArgs, BackwardArgs, CacheArgs, DeviceArgs, FeatureArgs, SizeArgs, SplitArgs};
use super::values::{arch, dtype, out_dtype, softmax};
use crate::problem::Layout;
use clap::Args;
use ferroflash::{Arch, DType, Softmax};
use std::num::NonZeroUsize;
use std::path::PathBuf;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct RunArgs {
    #[command(flatten)]
    pub device: DeviceArgs,
    /// Kernel family: auto, sm80 or sm90
    #[arg(long, default_value = "auto", value_parser = arch)]
    pub arch: Arch,
    /// Softmax mode: auto, vector, tensor or tensor-full
    #[arg(long, default_value = "auto", value_parser = softmax)]
    pub softmax: Softmax,
    /// Hide later keys; the last query sees the last key
    #[arg(long)]
    pub causal: bool,
    /// The factor on the scores [default: 1 / sqrt(head dim)]
    #[arg(long, allow_hyphen_values = true)]
    pub scale: Option<f32>,
    /// Read q, k, v and any qv, offsets, cache lists, indices, descales, slopes, sinks, masks, bias and dout from a safetensors file, whose shapes and types win
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// The side of the blocks in the file's block mask: 64 or 128 [default: that of its block_bits]
    #[arg(long, value_name = "N", requires = "input")]
    pub block_size: Option<usize>,
    /// Write out and lse, and any gradients or caches after appending, to a safetensors file
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// The order of the axes of q, k, v, out and their gradients
    #[arg(long, default_value = "bshd")]
    pub layout: Layout,
    /// Skip the check against the reference
    #[arg(long)]
    pub no_check: bool,
    /// Check this many rows [default: all when that is cheap]
    #[arg(long, value_name = "N", conflicts_with = "no_check")]
    pub check_rows: Option<NonZeroUsize>,
    #[command(flatten)]
    pub sizes: SizeArgs,
    /// Head dim of the queries and keys [default: 128, or 576 with --mla]
    #[arg(long, value_name = "N")]
    pub head_dim: Option<usize>,
    /// f16, bf16 or e4m3, which quantises a file [default: bf16]
    #[arg(long, value_parser = dtype)]
    pub dtype: Option<DType>,
    /// Type of the keys and values: e4m3, which quantises a file's, or the queries' [default: --dtype]
    #[arg(long, value_name = "DTYPE", value_parser = dtype)]
    pub kv_dtype: Option<DType>,
    /// Type of the output of e4m3 queries: f16 or bf16 [default: bf16]
    #[arg(long, value_name = "DTYPE", value_parser = out_dtype)]
    pub out_dtype: Option<DType>,
    #[command(flatten)]
    pub features: FeatureArgs,
    #[command(flatten)]
    pub cache: CacheArgs,
    #[command(flatten)]
    pub append: AppendArgs,
    #[command(flatten)]
    pub split: SplitArgs,
    #[command(flatten)]
    pub backward: BackwardArgs,
}
