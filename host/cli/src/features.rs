//! Windows, softcap, packed batches, ALiBi, sinks, dropout and splits: the flags that `run` and `bench` take alike.

use crate::extras::{Dropout, Extras, Table};
use crate::failure::{Result, refuse};
use crate::report::notice;
use crate::shape::Shape;
use clap::Args;
use ferroflash::{Options, random};

type Window = (Option<usize>, Option<usize>);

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

#[derive(Args)]
#[command(next_help_heading = "Splitting")]
pub struct SplitArgs {
    /// Divide each query's keys into at most this many splits, 1 to 128 [default: as balances the device]
    #[arg(long, value_name = "N")]
    pub splits: Option<usize>,
    /// Make a sequence's bits independent of the rest of the batch
    #[arg(long)]
    batch_invariant: bool,
    /// Promise that no sequence of a packed batch over a cache has more queries
    #[arg(long, value_name = "N")]
    max_seqlen_q: Option<usize>,
}

impl SplitArgs {
    pub fn apply(&self, options: Options) -> Options {
        options.splits(self.splits).batch_invariant(self.batch_invariant).max_seqlen_q(self.max_seqlen_q)
    }

    /// Refuses a promise that has no bearing on `shape`, or that it breaks.
    pub fn admit(&self, shape: &Shape) -> Result<()> {
        let Some(most) = self.max_seqlen_q else { return Ok(()) };
        let Some(offsets) = shape.cache().and_then(|cache| cache.query_offsets.as_ref()) else {
            refuse!("--max-seqlen-q needs packed queries over a cache");
        };
        match offsets.windows(2).map(|pair| (pair[1] - pair[0]) as usize).max() {
            Some(longest) if longest > most => {
                refuse!("--max-seqlen-q is {most}; expected at least the longest sequence's {longest} queries")
            }
            _ => Ok(()),
        }
    }
}

fn window(text: &str) -> Result<Window, &'static str> {
    let bound = |text: &str| if text == "-1" { Some(None) } else { text.parse().ok().map(Some) };
    let bounds = text.split_once(',').and_then(|(left, right)| bound(left).zip(bound(right)));
    bounds.ok_or("expected LEFT,RIGHT, each 0 or more, or -1 for open")
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|p| (0.0..1.0).contains(p)).ok_or("expected a probability from 0 to under 1")
}

impl FeatureArgs {
    /// The default options, with the window and the softcap.
    pub fn options(&self) -> Options {
        let (left, right) = self.window.unwrap_or_default();
        Options::new().window(left, right).softcap(self.softcap)
    }

    /// `shape` with the packed lengths, which replace its batch and lengths, and with dropout, the slopes and the
    /// sinks. Those that it already has, from a file, win.
    pub fn apply(&self, mut shape: Shape, seed: u64) -> Result<Shape> {
        let (mut extras, [_, _, heads, _]) = (Extras::clone(shape.extras), shape.inputs[0]);
        if !self.packed.is_empty() {
            let (queries, keys) = (&self.packed, if self.packed_k.is_empty() { &self.packed } else { &self.packed_k });
            if keys.len() != queries.len() {
                refuse!("--packed-k lists {} lengths; expected {}, like --packed", keys.len(), queries.len());
            }
            extras.offsets = Some([offsets("--packed", queries)?, offsets("--packed-k", keys)?]);
            for (extents, lengths) in shape.inputs.iter_mut().zip([queries, keys, keys]) {
                (extents[0], extents[1]) = (1, lengths.iter().sum());
            }
        }
        let geometric = || (1..=heads).map(|head| (-8.0 * head as f32 / heads as f32).exp2()).collect();
        per_head("--alibi-slopes", self.alibi_slopes.as_deref(), heads, geometric, &mut extras.alibi_slopes)?;
        per_head("--sinks", self.sinks.as_deref(), heads, || random::normal(heads, !seed), &mut extras.sinks)?;
        let probability = self.dropout_p.filter(|&probability| probability > 0.0);
        extras.dropout = probability.map(|probability| Dropout { probability, state: [seed, 0] });
        Ok(Shape { extras: extras.keep(), ..shape })
    }
}

fn offsets(flag: &str, lengths: &[usize]) -> Result<Vec<i32>> {
    let total: u128 = lengths.iter().map(|&length| length as u128).sum();
    if total >= 1 << 30 {
        refuse!("the lengths of {flag} add up to {total}; expected under 2^30 tokens");
    }
    let ends = lengths.iter().scan(0, |end, &length| {
        *end += length as i32;
        Some(*end)
    });
    Ok([0].into_iter().chain(ends).collect())
}

/// Fills `table` as a flag asks, unless a file has filled it.
fn per_head(
    flag: &str,
    given: Option<&[f32]>,
    heads: usize,
    default: impl FnOnce() -> Vec<f32>,
    table: &mut Option<Table>,
) -> Result<()> {
    let Some(given) = given else { return Ok(()) };
    if let Some(value) = given.iter().find(|value| !value.is_finite()) {
        refuse!("{flag} holds {value}; expected finite numbers");
    }
    if table.is_some() {
        notice(format_args!("note: the file's tensor wins over {flag}"));
        return Ok(());
    }
    if heads >= 1 << 30 {
        refuse!("{flag} is asked for {heads} heads; expected under 2^30");
    }
    let values = match *given {
        [] => default(),
        [value] => vec![value; heads],
        _ if given.len() == heads => given.to_vec(),
        _ => refuse!("{flag} lists {} values; expected one, or one for each of the {heads} heads", given.len()),
    };
    *table = Some(Table::list(values));
    Ok(())
}

/// The options that shape the scores and the work, as phrases for a report.
pub fn describe(options: Options) -> Vec<String> {
    let window = window_bounds(options).map(|[left, right]| format!("window {left},{right}"));
    let softcap = options.softcap.map(|softcap| format!("softcap {softcap}"));
    let splits = options.splits.map(|splits| format!("splits {splits}"));
    let invariant = options.batch_invariant.then(|| "batch-invariant".into());
    [options.causal.then(|| "causal".into()), window, softcap, splits, invariant].into_iter().flatten().collect()
}

/// The window as `--window` takes it, if it has a bound.
pub fn window_bounds(options: Options) -> Option<[i128; 2]> {
    let (left, right) = options.window;
    left.or(right).map(|_| [left, right].map(|bound| bound.map_or(-1, |bound| bound as i128)))
}
