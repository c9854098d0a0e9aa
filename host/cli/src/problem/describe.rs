//! A problem in words and in JSON.

use super::extents::Extents;
use super::shape::Shape;
use crate::terminal::report;
use ferroflash::Options;
use serde_json::{Value, json};
use std::fmt;

impl Shape {
    pub fn to_json(&self, options: Options) -> Value {
        let Extents { length: seqlen, heads, dim: head_dim, .. } = self.q;
        let Extents { length: slots, heads: kv_heads, dim: value_dim, .. } = self.v;
        let mut object = json!({
            "batch": self.batch(), "seqlen": seqlen, "seqlen_k": self.seqlen_k(),
            "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "value_dim": value_dim,
            "causal": options.causal, "window": window_bounds(options), "softcap": options.softcap,
            "packed": self.is_packed(), "alibi": self.extras.alibi_slopes.is_some(), "sinks": self.extras.sinks.is_some(),
            "cache": self.cache().map(|cache| cache.to_json(slots)), "splits": options.splits,
            "batch_invariant": options.batch_invariant, "max_seqlen_q": options.max_seqlen_q,
            "sm_margin": options.sm_margin, "masks": self.extras.masks.names(),
            "dropout_p": self.extras.dropout.map(|dropout| dropout.probability), "backward": self.backward,
            "mla": self.mla.is_some(),
        });
        report::extend(&mut object, self.types.to_json());
        object
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Extents { length: queries, heads, dim, .. } = self.q;
        let Extents { length: slots, heads: kv_heads, dim: value_dim, .. } = self.v;
        let keys = self.seqlen_k();
        let most = if self.cache().is_some() && self.sequences().any(|(_, own)| own < keys) { "up to " } else { "" };
        let (batch, kind) = (self.batch(), if self.is_packed() { "packed batch" } else { "batch" });
        write!(f, "{}, {kind} {batch}, {queries} queries, {most}{keys} keys, {heads} heads", self.types)?;
        if kv_heads != heads {
            write!(f, " over {kv_heads}")?;
        }
        write!(f, ", head dim {dim}")?;
        if value_dim != dim {
            write!(f, ", value dim {value_dim}")?;
        }
        if self.mla.is_some() {
            f.write_str(", MLA")?;
        }
        if let Some(cache) = self.cache() {
            write!(f, ", {}", cache.describe(slots))?;
        }
        if let Some(dropout) = self.extras.dropout {
            write!(f, ", dropout {}", dropout.probability)?;
        }
        self.extras.masks.names().iter().try_for_each(|name| write!(f, ", {name}"))?;
        let tables =
            [(&self.extras.alibi_slopes, ", ALiBi"), (&self.extras.sinks, ", sinks"), (&self.extras.dlse, ", dlse")];
        tables.iter().filter(|(table, _)| table.is_some()).try_for_each(|(_, name)| f.write_str(name))
    }
}

/// The options that shape the scores and the work, as phrases for a report.
pub fn describe_options(options: Options) -> Vec<String> {
    let window = window_bounds(options).map(|[left, right]| format!("window {left},{right}"));
    let softcap = options.softcap.map(|softcap| format!("softcap {softcap}"));
    let splits = options.splits.map(|splits| format!("splits {splits}"));
    let invariant = options.batch_invariant.then(|| "batch-invariant".into());
    let margin = (options.sm_margin > 0).then(|| format!("SM margin {}", options.sm_margin));
    [options.causal.then(|| "causal".into()), window, softcap, splits, invariant, margin]
        .into_iter()
        .flatten()
        .collect()
}

/// The window as `--window` takes it, if it has a bound.
fn window_bounds(options: Options) -> Option<[i128; 2]> {
    let (left, right) = options.window;
    left.or(right).map(|_| [left, right].map(|bound| bound.map_or(-1, |bound| bound as i128)))
}
