//! The sizes of a problem, before any tensor exists.

use crate::args::SizeArgs;
use crate::backward;
use crate::cache::KvCache;
use crate::device;
use crate::elements::SEEDED_DESCALE;
use crate::extras::{Extras, Table};
use crate::failure::Result;
use crate::features;
use crate::report;
use crate::stored::Stored;
use crate::types::Types;
use ferroflash::inputs::Inputs;
use ferroflash::raw::{Forward, View};
use ferroflash::reference::Row;
use ferroflash::{DType, Device, Options, Plan};
use serde_json::{Value, json};
use std::fmt;

/// The made-up address of a call that is only planned.
pub const ALIGNED: u64 = 256;

/// The order in which a tensor's axes are stored.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Layout {
    /// (batch, length, heads, dim)
    Bshd,
    /// (batch, heads, length, dim), as in PyTorch
    Bhsd,
}

impl Layout {
    /// The stored axis that counts positions. Exchanging it with axis 1 converts to and from attention's order.
    pub fn length_axis(self) -> usize {
        match self {
            Self::Bshd => 1,
            Self::Bhsd => 2,
        }
    }

    pub fn reorder(self, mut extents: [usize; 4]) -> [usize; 4] {
        extents.swap(1, self.length_axis());
        extents
    }

    /// Where a row starts in a tensor of (batch, length, heads, dim).
    pub fn locate(self, extents: [usize; 4], Row { batch, head, query }: Row) -> usize {
        let ([_, outer, inner, dim], [_, i, j, _]) = (self.reorder(extents), self.reorder([batch, query, head, 0]));
        ((batch * outer + i) * inner + j) * dim
    }
}

/// The extents of q, k and v, each as (batch, length, heads, dim). [`Shape::plan`] checks that they agree.
/// A packed batch has the extents of one long sequence, and a cache those of its rows or pages.
#[derive(Clone, Copy)]
pub struct Shape {
    pub types: Types,
    pub inputs: [[usize; 4]; 3],
    pub extras: &'static Extras,
    /// Whether a backward pass follows the forward one.
    pub backward: bool,
}

impl Shape {
    /// A shape without offsets, cache, slopes or sinks.
    pub fn dense(types: impl Into<Types>, inputs: [[usize; 4]; 3]) -> Self {
        Self { types: types.into(), inputs, extras: Extras::NONE, backward: false }
    }

    /// The shape whose q is `default`, except where `sizes` says otherwise.
    pub fn new(types: Types, default: [usize; 4], sizes: &SizeArgs) -> Self {
        let [batch, seqlen, heads, dim] = default;
        let (batch, heads) = (sizes.batch.unwrap_or(batch), sizes.heads.unwrap_or(heads));
        let keys = |dim| [batch, sizes.seqlen_k.unwrap_or(seqlen), sizes.kv_heads.unwrap_or(heads), dim];
        Self::dense(types, [[batch, seqlen, heads, dim], keys(dim), keys(sizes.value_dim.unwrap_or(dim))])
    }

    /// With the descales of seeded inputs.
    pub fn seeded(self) -> Result<Self> {
        if !self.types.has_e4m3() {
            return Ok(self);
        }
        device::require_host_room(12.0 * self.inputs[1][2] as f64)?;
        let descale = |dtype| (dtype == DType::E4m3).then(|| Table::list(vec![SEEDED_DESCALE; self.inputs[1][2]]));
        let descales = [self.types.q, self.types.kv, self.types.kv].map(descale);
        Ok(Self { extras: Extras { descales, ..self.extras.clone() }.keep(), ..self })
    }

    /// Whether the queries are packed.
    pub fn is_packed(&self) -> bool {
        self.extras.query_offsets().is_some()
    }

    pub fn cache(&self) -> Option<&'static KvCache> {
        self.extras.cache.as_ref()
    }

    pub fn appends(&self) -> bool {
        self.cache().is_some_and(|cache| cache.new.is_some())
    }

    /// The number of sequences.
    pub fn batch(&self) -> usize {
        self.extras.query_offsets().map_or(self.inputs[0][0], |offsets| offsets.len() - 1)
    }

    /// The numbers of queries and of keys of each sequence.
    pub fn sequences(&self) -> impl Iterator<Item = (usize, usize)> {
        let length = |offsets: &[i32], index: usize| (offsets[index + 1] - offsets[index]) as usize;
        (0..self.batch()).map(move |index| {
            let queries = self.extras.query_offsets().map_or(self.inputs[0][1], |offsets| length(offsets, index));
            match (&self.extras.offsets, self.cache()) {
                (Some([_, offsets]), _) => (queries, length(offsets, index)),
                (_, Some(cache)) => (queries, cache.keys(index)),
                _ => (queries, self.inputs[1][1]),
            }
        })
    }

    /// The length of `k`; in a cache, that of the longest sequence.
    pub fn seqlen_k(&self) -> usize {
        self.cache().map_or(self.inputs[1][1], |_| self.sequences().map(|(_, keys)| keys).max().unwrap_or(0))
    }

    /// Those of the LSE's extents that it really has: a packed batch has no batch axis.
    pub fn stored_lse(&self) -> Vec<usize> {
        self.lse()[usize::from(self.is_packed())..].to_vec()
    }

    pub fn stored_out(&self, layout: Layout) -> Stored {
        Stored::new(self.out(), self.is_packed(), layout)
    }

    /// q, k and v, then the keys and the values to append, and `dout`. Those that it lacks are empty.
    pub fn stored(&self, layout: Layout) -> [Stored; 6] {
        let ([q, k, v], [k_new, v_new]) = (self.inputs, self.cache().and_then(|cache| cache.new).unwrap_or_default());
        let (queries, keys) = (self.is_packed(), self.extras.offsets.is_some());
        let dout = if self.backward { self.out() } else { [0; 4] };
        [(q, queries), (k, keys), (v, keys), (k_new, queries), (v_new, queries), (dout, queries)]
            .map(|(extents, packed)| Stored::new(extents, packed, layout))
    }

    pub fn out(&self) -> [usize; 4] {
        let [[batch, seqlen, heads, _], _, [.., value_dim]] = self.inputs;
        [batch, seqlen, heads, value_dim]
    }

    pub fn lse(&self) -> [usize; 3] {
        let [batch, seqlen, heads, _] = self.out();
        [batch, heads, seqlen]
    }

    pub fn rows(&self) -> usize {
        self.lse().iter().product()
    }

    /// The size of the inputs, the output, the LSE and any gradients together.
    pub fn bytes(&self) -> f64 {
        let count = |extents: &[usize]| extents.iter().map(|&extent| extent as f64).product::<f64>();
        let stored = self.stored(Layout::Bshd).map(|stored| count(&stored.shape)).into_iter().zip(self.types.stored());
        let gradients = self.inputs.iter().filter(|_| self.backward).map(|extents| (count(extents), self.types.q));
        let results = [(count(&self.out()), self.types.out), (count(&self.lse()), DType::F32)];
        stored.chain(gradients).chain(results).map(|(count, dtype)| count * dtype.bytes() as f64).sum()
    }

    /// The query-key pairs that the mask leaves, over all sequences and heads. As is usual, a plain causal mask's
    /// diagonal counts half, and so a causal square is half a full one.
    pub fn visible_pairs(&self, options: Options) -> f64 {
        let [[batch, queries, heads, _], [_, keys, ..], _] = self.inputs;
        let diagonal = if options.causal && options.window.0.is_none() { 0.5 } else { 0.0 };
        let of_sequence = |queries, keys| {
            let of_row = |query| (options.visible_keys(query, queries, keys).len() as f64 - diagonal).max(0.0);
            (0..queries).map(of_row).fold(0.0, |sum, pairs| sum + pairs)
        };
        let of_head = if self.is_packed() || self.cache().is_some() {
            self.sequences().fold(0.0, |sum, (queries, keys)| sum + of_sequence(queries, keys))
        } else if batch == 0 {
            0.0
        } else {
            batch as f64 * of_sequence(queries, keys)
        };
        heads as f64 * of_head
    }

    /// The usual count: two multiplications over the visible pairs, or for a backward pass five.
    pub fn flops(&self, options: Options) -> f64 {
        let factor = if self.backward { 2.5 } else { 1.0 };
        factor * 2.0 * self.visible_pairs(options) * (self.inputs[0][3] + self.inputs[2][3]) as f64
    }

    /// The size of the cached keys and values that some query sees.
    pub fn visible_cache_bytes(&self, options: Options) -> Option<f64> {
        self.cache()?;
        let seen = self.sequences().filter(|&(queries, _)| queries > 0).map(|(queries, keys)| {
            let [first, last] = [0, queries - 1].map(|query| options.visible_keys(query, queries, keys));
            (first.start..last.end).len()
        });
        let [_, [.., kv_heads, head_dim], [.., value_dim]] = self.inputs;
        Some(seen.sum::<usize>() as f64 * (kv_heads * (head_dim + value_dim) * self.types.kv.bytes()) as f64)
    }

    /// A call with these shapes at a made-up address: fit to plan and preload, never to run.
    pub fn outline(&self, layout: Layout, options: Options) -> Result<Forward> {
        let (stored, dtypes) = (self.stored(layout), self.types.stored());
        let [q, k, v, k_new, v_new] = std::array::from_fn(|index| stored[index].at(ALIGNED, dtypes[index]));
        let (q, k, v, out) = (q?, k?, v?, self.stored_out(layout).at(ALIGNED, self.types.out)?);
        let optional = self.extras.convert(|_, dtype, shape| View::contiguous(ALIGNED, dtype, shape))?;
        let over = |k, v| Forward::from_inputs(Inputs::new(q, k, v, optional), out);
        let call = if self.appends() { over(k_new?, v_new?).append_to(k, v) } else { over(k, v) };
        Ok(call.lse(View::contiguous(ALIGNED, DType::F32, &self.stored_lse())?).options(options))
    }

    /// The forward pass's plan. A backward pass must have one too.
    pub fn plan(&self, device: &Device, layout: Layout, options: Options) -> Result<Plan> {
        let forward = if self.backward { backward::forward_options(options) } else { options };
        let plan = device.engine().plan(&self.outline(layout, forward)?)?;
        backward::plan(self, device, layout, options).map(|_| plan)
    }

    pub fn to_json(self, options: Options) -> Value {
        let [[_, seqlen, heads, head_dim], _, [_, slots, kv_heads, value_dim]] = self.inputs;
        let mut object = json!({
            "batch": self.batch(), "seqlen": seqlen, "seqlen_k": self.seqlen_k(),
            "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "value_dim": value_dim,
            "causal": options.causal, "window": features::window_bounds(options), "softcap": options.softcap,
            "packed": self.is_packed(), "alibi": self.extras.alibi_slopes.is_some(), "sinks": self.extras.sinks.is_some(),
            "cache": self.cache().map(|cache| cache.to_json(slots)), "splits": options.splits,
            "batch_invariant": options.batch_invariant, "max_seqlen_q": options.max_seqlen_q,
            "dropout_p": self.extras.dropout.map(|dropout| dropout.probability), "backward": self.backward,
        });
        report::extend(&mut object, self.types.to_json());
        object
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [[_, queries, heads, dim], _, [_, slots, kv_heads, value_dim]] = self.inputs;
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
        if let Some(cache) = self.cache() {
            write!(f, ", {}", cache.describe(slots))?;
        }
        if let Some(dropout) = self.extras.dropout {
            write!(f, ", dropout {}", dropout.probability)?;
        }
        let tables =
            [(&self.extras.alibi_slopes, ", ALiBi"), (&self.extras.sinks, ", sinks"), (&self.extras.dlse, ", dlse")];
        tables.iter().filter(|(table, _)| table.is_some()).try_for_each(|(_, name)| f.write_str(name))
    }
}
