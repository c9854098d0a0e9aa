//! The command line's grammar.

use crate::backward::BackwardArgs;
use crate::cache::{AppendArgs, CacheArgs};
use crate::device::DeviceChoice;
use crate::failure::Failure;
use crate::features::{FeatureArgs, SplitArgs};
use crate::shape::Layout;
use clap::error::ErrorKind;
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use ferroflash::{Arch, DType, Softmax};
use serde::Deserialize;
use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

pub const DTYPES: [DType; 3] = [DType::F16, DType::Bf16, DType::E4m3];
pub const ARCHS: [Arch; 3] = [Arch::Auto, Arch::Sm80, Arch::Sm90];
pub const SOFTMAXES: [Softmax; 4] = [Softmax::Auto, Softmax::Vector, Softmax::Tensor, Softmax::TensorFull];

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
    Merge(crate::merge::MergeArgs),
    /// Time attention on a grid of shapes
    Bench(Box<BenchArgs>),
    /// Describe the device and the kernels that it runs
    Info(DeviceArgs),
}

#[derive(Args)]
pub struct DeviceArgs {
    /// auto, cuda, cuda:N or emulator
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
}

/// The sizes that `run` and `bench` take alike.
#[derive(Args)]
#[command(next_help_heading = "Shape")]
pub struct SizeArgs {
    /// Query lengths, run one after another [run: 1024; bench: 1024,4096,16384, or 256 on the emulator]
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    pub seqlen: Vec<usize>,
    /// Key length [default: the query length]; with --cache-seqlens, the slots of a sequence
    #[arg(long, value_name = "N")]
    pub seqlen_k: Option<usize>,
    /// Sequences [run: 1; bench: 16384 / length, or 1 on the emulator]
    #[arg(long, value_name = "N")]
    pub batch: Option<usize>,
    /// Query heads [run: 16; bench: 2048 / head dim; 2 on the emulator]
    #[arg(long, value_name = "N")]
    pub heads: Option<usize>,
    /// Key and value heads, a divisor of --heads [default: --heads]
    #[arg(long, value_name = "N")]
    pub kv_heads: Option<usize>,
    /// Head dim of the values [default: --head-dim]
    #[arg(long, value_name = "N")]
    pub value_dim: Option<usize>,
    /// Chooses the generated inputs and the sampled rows
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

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
    /// Read q, k, v and any offsets, cache lists, descales, slopes, sinks and dout from a safetensors file, whose shapes and types win
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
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
    /// Head dim of the queries and keys [default: 128]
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

#[derive(Args)]
#[command(allow_negative_numbers = true)]
#[command(group(ArgGroup::new("study").args(["ablation", "tune", "errors", "decode"]).conflicts_with("config")))]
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
        "value_dim", "head_dim", "dtype", "kv_dtype", "FeatureArgs", "CacheArgs", "SplitArgs",
    ])]
    pub grid: Vec<String>,
    /// Time these groups of built-in cases in place of the grid
    #[arg(long, value_name = "GROUP,..", value_delimiter = ',', help_heading = None)]
    #[arg(conflicts_with_all = [
        "study", "grid", "mask", "causal", "seqlen", "seqlen_k", "batch", "heads", "kv_heads", "value_dim", "head_dim",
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
        "softmax", "mask", "causal", "seqlen", "seqlen_k", "batch", "heads", "kv_heads", "value_dim", "head_dim",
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

/// The choice that prints as `text`.
fn choose<T: Copy + Display>(text: &str, choices: &[T]) -> Result<T, String> {
    let names: Vec<_> = choices.iter().map(T::to_string).collect();
    let index = names.iter().position(|name| name == text);
    index.map(|index| choices[index]).ok_or_else(|| format!("supported: {}", names.join(", ")))
}

fn dtype(text: &str) -> Result<DType, String> {
    choose(text, &DTYPES)
}

fn out_dtype(text: &str) -> Result<DType, String> {
    choose(text, &[DType::F16, DType::Bf16])
}

fn arch(text: &str) -> Result<Arch, String> {
    choose(text, &ARCHS)
}

fn softmax(text: &str) -> Result<Softmax, String> {
    choose(text, &SOFTMAXES)
}

fn config(text: &str) -> Result<(Arch, Softmax), String> {
    let (family, mode) = text.split_once(':').ok_or("expected ARCH:SOFTMAX, such as sm90:vector")?;
    Ok((arch(family)?, softmax(mode)?))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("expected 0 or more seconds")
}

/// Whether the parser stopped to show the help or the version.
pub fn is_help(error: &clap::Error) -> bool {
    !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
}

pub fn explain(error: &clap::Error) -> Failure {
    Failure::BadInput(error.to_string().trim_start_matches("error: ").trim_end().to_owned())
}
