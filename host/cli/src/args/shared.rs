//! The groups of flags that several commands take.

use super::values::{Window, probability, window};
use crate::device::DeviceChoice;
use crate::problem::Extents;
use clap::{Args, value_parser};
use ferroflash::Options;

const LIMIT: i64 = Extents::LIMIT as i64;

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
    /// MLA: the values are the first --value-dim columns of the keys, and a file has no v [--value-dim: all but 64]
    #[arg(long)]
    pub mla: bool,
    /// Chooses the generated inputs and the sampled rows
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

#[derive(Args)]
#[command(next_help_heading = "Features")]
pub struct FeatureArgs {
    /// The keys that a query sees on each side of its own; -1 is open
    #[arg(long, value_name = "LEFT,RIGHT", allow_hyphen_values = true, value_parser = window)]
    pub window: Option<Window>,
    /// Turn each scaled score s into C * tanh(s / C); 0 is off
    #[arg(long, value_name = "C", allow_hyphen_values = true)]
    pub softcap: Option<f32>,
    /// One packed batch of sequences with these query lengths
    #[arg(long, value_name = "N,..", value_delimiter = ',', conflicts_with_all = ["seqlen", "seqlen_k", "batch", "input"])]
    pub packed: Vec<usize>,
    /// Their key lengths [default: --packed]
    #[arg(long, value_name = "N,..", value_delimiter = ',', requires = "packed")]
    #[arg(conflicts_with_all = ["seqlen", "seqlen_k", "batch", "input"])]
    pub packed_k: Vec<usize>,
    /// ALiBi, with one slope or one for each head [without a value: 2^(-8 (head + 1) / heads)]
    #[arg(long, visible_alias = "alibi", value_name = "X,..", value_delimiter = ',', num_args = 0..=1)]
    pub alibi_slopes: Option<Vec<f32>>,
    /// Attention sinks, with one logit or one for each head [without a value: drawn from N(0, 1)]
    #[arg(long, value_name = "X,..", value_delimiter = ',', num_args = 0..=1)]
    pub sinks: Option<Vec<f32>>,
    /// Drop each probability with this chance, by a mask that --seed chooses; 0 is off
    #[arg(long, value_name = "P", allow_hyphen_values = true, value_parser = probability)]
    pub dropout_p: Option<f32>,
}

impl FeatureArgs {
    /// The default options, with the window and the softcap.
    pub fn options(&self) -> Options {
        let (left, right) = self.window.unwrap_or_default();
        Options::new().window(left, right).softcap(self.softcap)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Splitting")]
pub struct SplitArgs {
    /// Divide each query's keys into at most this many splits, 1 to 128 [default: as balances the device]
    #[arg(long, value_name = "N")]
    pub splits: Option<usize>,
    /// Make a sequence's bits independent of the rest of the batch
    #[arg(long)]
    pub batch_invariant: bool,
    /// Promise that no sequence of a packed batch over a cache has more queries
    #[arg(long, value_name = "N")]
    pub max_seqlen_q: Option<usize>,
    /// Leave this many multiprocessors free
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub sm_margin: usize,
}

impl SplitArgs {
    pub fn apply(&self, options: Options) -> Options {
        let options = options.splits(self.splits).batch_invariant(self.batch_invariant);
        options.max_seqlen_q(self.max_seqlen_q).sm_margin(self.sm_margin)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Cache")]
#[group(conflicts_with = "input")]
pub struct CacheArgs {
    /// The keys in the cache: one length for all sequences, or one for each. --seqlen then defaults to 1
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = value_parser!(i32).range(0..LIMIT))]
    #[arg(conflicts_with = "packed_k")]
    pub cache_seqlens: Vec<i32>,
    /// Keep the keys in shuffled pages of this many
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..LIMIT))]
    #[arg(conflicts_with_all = ["cache_leftpad", "cache_batch_idx"])]
    pub page_size: Option<u32>,
    /// Each sequence's first slot [without a value: a third of its length]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = value_parser!(i32).range(0..LIMIT))]
    #[arg(num_args = 0..=1, requires = "cache_seqlens", conflicts_with = "packed_k")]
    pub cache_leftpad: Option<Vec<i32>>,
    /// Each sequence's row of the cache [without a value: shuffled]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = value_parser!(i32).range(0..LIMIT))]
    #[arg(num_args = 0..=1, requires = "cache_seqlens", conflicts_with = "packed_k")]
    pub cache_batch_idx: Option<Vec<i32>>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Cache")]
pub struct AppendArgs {
    /// First append a key and a value for each query
    #[arg(long, requires = "cache_seqlens", conflicts_with_all = ["input", "packed_k"])]
    pub append: bool,
    /// Rotate this many columns of the queries and the new keys: an even number
    #[arg(long, value_name = "R", requires = "append", conflicts_with_all = ["input", "packed_k"])]
    pub rotary_dim: Option<usize>,
    /// Pair neighbouring columns, and not the two halves
    #[arg(long)]
    pub rotary_interleaved: bool,
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Training")]
pub struct BackwardArgs {
    /// Time and check the backward pass, after a forward one
    #[arg(long)]
    pub backward: bool,
    /// Gradients that repeat bit for bit, as they always do; `run` proves it with a second pass
    #[arg(long, requires = "backward")]
    pub deterministic: bool,
}
