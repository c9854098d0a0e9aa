//! The flags of `bench`.

use super::shared::{BackwardArgs, CacheArgs, DeviceArgs, FeatureArgs, SizeArgs, SplitArgs};
use super::values::{arch, config, dtype, seconds, softmax};
use clap::{ArgGroup, Args, ValueEnum};
use ferroflash::{Arch, DType, Softmax};
use serde::Deserialize;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
#[command(group(ArgGroup::new("study").args(["ablation", "tune", "errors", "decode"]).conflicts_with_all(["config", "mla"])))]
pub struct BenchArgs {
    #[command(flatten)]
    pub device: DeviceArgs,
    /// Kernel families: auto, sm80, sm90
    #[arg(long, value_delimiter = ',', default_value = "auto", value_parser = arch)]
    pub arch: Vec<Arch>,
    /// Softmax modes: auto, vector, tensor, tensor-full
    #[arg(long, value_delimiter = ',', default_value = "auto", value_parser = softmax)]
    pub softmax: Vec<Softmax>,
    /// Chosen pairs, in place of every pair of --arch and --softmax
    #[arg(long, value_name = "ARCH:SOFTMAX,..", value_delimiter = ',', value_parser = config)]
    #[arg(conflicts_with_all = ["arch", "softmax"])]
    pub config: Vec<(Arch, Softmax)>,
    /// Masks [default: both; none with --ablation and --errors]
    #[arg(long, value_delimiter = ',')]
    pub mask: Vec<Mask>,
    /// Short for --mask causal
    #[arg(long, conflicts_with = "mask")]
    pub causal: bool,
    /// Timed launches of each cell [default: 11, or 1 on the emulator]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub runs: Option<u16>,
    /// Idle time before them [default: 0.25, or 0 on the emulator]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub rest: Option<Duration>,
    #[command(flatten)]
    pub sizes: SizeArgs,
    /// Head dims [default: those of 64,128,256 that have a kernel]
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    pub head_dim: Vec<usize>,
    /// Types: f16, bf16, e4m3 [default: bf16; f16 too for --cases scores; all with --errors]
    #[arg(long, value_delimiter = ',', value_parser = dtype)]
    pub dtype: Vec<DType>,
    /// Types of the keys and values: e4m3, or the queries' [default: --dtype]
    #[arg(long, value_name = "DTYPE", value_delimiter = ',', value_parser = dtype)]
    #[arg(conflicts_with_all = ["ablation", "tune"])]
    pub kv_dtype: Vec<DType>,
    #[command(flatten)]
    pub features: FeatureArgs,
    #[command(flatten)]
    pub cache: CacheArgs,
    #[command(flatten)]
    pub split: SplitArgs,
    #[command(flatten)]
    pub backward: BackwardArgs,
    /// One of several grids to time together, as its own shape, feature and kernel options
    #[arg(long, value_name = "OPTIONS", allow_hyphen_values = true, help_heading = None)]
    #[arg(conflicts_with_all = [
        "study", "arch", "softmax", "config", "mask", "causal", "seqlen", "seqlen_k", "batch", "heads", "kv_heads",
        "value_dim", "mla", "head_dim", "dtype", "kv_dtype", "FeatureArgs", "CacheArgs", "SplitArgs",
    ])]
    pub grid: Vec<String>,
    /// Time these groups of built-in cases in place of the grid
    #[arg(long, value_name = "GROUP,..", value_delimiter = ',', help_heading = None)]
    #[arg(conflicts_with_all = [
        "study", "grid", "mask", "causal", "seqlen", "seqlen_k", "batch", "heads", "kv_heads", "value_dim", "mla", "head_dim",
        "kv_dtype", "FeatureArgs", "CacheArgs", "SplitArgs",
    ])]
    pub cases: Vec<Group>,
    /// With --cases: only those whose names contain one of these
    #[arg(long = "match", value_name = "SUBSTRING,..", value_delimiter = ',', help_heading = None)]
    pub matches: Vec<String>,
    #[command(flatten)]
    pub study: StudyArgs,
}

/// What `bench` can do in place of timing the grid.
#[derive(Args)]
#[command(next_help_heading = "Studies")]
pub struct StudyArgs {
    /// Time each step of the softmax on and off, with the same tiles
    #[arg(long, conflicts_with_all = ["softmax", "CacheArgs", "SplitArgs", "BackwardArgs"])]
    pub ablation: bool,
    /// Time every kernel that suits each cell
    #[arg(long, conflicts_with_all = ["softmax", "SplitArgs"])]
    pub tune: bool,
    /// Measure each mode's error against f64
    #[arg(long, conflicts_with_all = ["runs", "rest", "CacheArgs", "SplitArgs", "BackwardArgs"])]
    pub errors: bool,
    /// Time decoding over contiguous and paged caches, in CUDA graphs
    #[arg(long, conflicts_with_all = [
        "softmax", "mask", "causal", "seqlen", "seqlen_k", "batch", "heads", "kv_heads", "value_dim", "mla", "head_dim",
        "dtype", "FeatureArgs", "CacheArgs", "batch_invariant", "max_seqlen_q", "BackwardArgs",
    ])]
    pub decode: bool,
    /// With --ablation or --errors: safetensors files to run too, under --mask, or else their own, or else causally
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub input: Vec<PathBuf>,
    /// With --tune: only the kernels whose names contain one of these
    #[arg(long, value_name = "SUBSTRING,..", value_delimiter = ',')]
    pub kernel: Vec<String>,
    /// With --tune: the tile scheduler, static (fixed) or dynamic (counter)
    #[arg(long, value_delimiter = ',', conflicts_with = "BackwardArgs")]
    pub deal: Vec<Deal>,
    /// With --tune: KV heads whose tiles are sorted together at the end
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(conflicts_with = "BackwardArgs")]
    pub tail: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Deal {
    Fixed,
    Counter,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Group {
    /// The shapes of well-known models
    Models,
    /// Large logits and NaNs, in all heads and in one
    Scores,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mask {
    None,
    Causal,
}
