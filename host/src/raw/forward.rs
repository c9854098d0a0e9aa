//! The arguments of a forward pass.

use super::{Inputs, View};
use crate::{Cache, Options, Rotary};

/// The arguments of a forward pass.
///
/// | tensor | shape |
/// |---|---|
/// | `q` | (batch, seqlen_q, heads, head_dim) |
/// | `k` | (batch, seqlen_k, kv_heads, head_dim) |
/// | `v` | (batch, seqlen_k, kv_heads, value_dim) |
/// | `out` | (batch, seqlen_q, heads, value_dim) |
///
/// All four are f16, or all bf16, and `kv_heads` divides `heads`. The last axis has stride 1; addresses and the other
/// strides are multiples of 16 bytes. An input may repeat its elements with a stride of 0. `head_dim` and `value_dim`
/// are any multiples of 8 up to 256.
///
/// `k` and `v` may instead be [e4m3](crate::fp8), with dims that are multiples of 16 and no dropout. On Hopper `q` may
/// then be e4m3 too, without a cache or splits, and `out` is either f16 or bf16.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Forward {
    pub(crate) inputs: Inputs<View>,
    pub(super) out: View,
    pub(super) lse: Option<View>,
    pub(super) options: Options,
}

impl Forward {
    /// A call with the default options and no LSE.
    pub fn new(q: View, k: View, v: View, out: View) -> Self {
        Self { inputs: Inputs::new(q, k, v), out, lse: None, options: Options::new() }
    }

    /// Takes sequences of different lengths, laid end to end. Every tensor loses its batch axis: `q`, `k`, `v` and
    /// `out` are (tokens, heads, dim), and the LSE is (heads, tokens).
    ///
    /// Each list is a contiguous i32 (batch + 1), and sequence `b` has the tokens from its entry `b` up to its entry
    /// `b + 1`. A query outside all sequences sees no key. Only the kernel reads the offsets: it clamps them into the
    /// tensors and takes a falling pair as empty, so bad ones cause no access out of bounds.
    pub fn packed(mut self, cu_seqlens_q: View, cu_seqlens_k: View) -> Self {
        self.inputs.offsets = Some([cu_seqlens_q, cu_seqlens_k]);
        self
    }

    /// Makes `k` and `v` a KV cache.
    pub fn cache(mut self, cache: Cache<View>) -> Self {
        self.inputs.cache = Some(cache);
        self
    }

    /// Takes `k` and `v` as new tokens: the call writes them into these caches, after each sequence's length, and then
    /// attends to the caches. It needs [`Forward::cache`], and does not change the lengths.
    ///
    /// `k` and `v` are (batch, new tokens, kv_heads, dim) or, beside packed queries, have one token for each query.
    /// Their type is that of `q`, even if the caches are e4m3.
    /// Tokens for which a sequence has no room are dropped. Two sequences must not append to the same slot.
    pub fn append_to(mut self, k_cache: View, v_cache: View) -> Self {
        self.inputs.targets = Some([k_cache, v_cache]);
        self
    }

    /// Rotates the appended keys and the queries; `q` itself is not written. It needs [`Forward::append_to`].
    pub fn rotary(mut self, rotary: impl Into<Option<Rotary<View>>>) -> Self {
        self.inputs.rotary = rotary.into();
        self
    }

    /// Adds `-slope * |i + seqlen_k - seqlen_q - j|` to the score of query `i` and key `j`, after the scale and the
    /// cap. The slopes are f32 (heads) or (batch, heads), with a head stride of 1.
    pub fn alibi_slopes(mut self, slopes: impl Into<Option<View>>) -> Self {
        self.inputs.alibi_slopes = slopes.into();
        self
    }

    /// Gives each head one more logit, which joins the softmax's denominator and the LSE as it is, and has no value:
    /// a contiguous f32 (heads).
    pub fn sinks(mut self, sinks: impl Into<Option<View>>) -> Self {
        self.inputs.sinks = sinks.into();
        self
    }

    /// Multiplies an e4m3 `q` by these factors: f32 (batch, kv_heads) or (kv_heads), with any strides. The default is
    /// 1.
    pub fn q_descale(mut self, descale: impl Into<Option<View>>) -> Self {
        self.inputs.descales[0] = descale.into();
        self
    }

    /// As [`Forward::q_descale`], for e4m3 keys. Those that the call appends are divided by it, and saturate.
    pub fn k_descale(mut self, descale: impl Into<Option<View>>) -> Self {
        self.inputs.descales[1] = descale.into();
        self
    }

    /// As [`Forward::q_descale`], for e4m3 values. Those that the call appends are divided by it, and saturate.
    pub fn v_descale(mut self, descale: impl Into<Option<View>>) -> Self {
        self.inputs.descales[2] = descale.into();
        self
    }

    /// Zeroes each probability with this `probability`, rounded to a multiple of 2^-16, and divides the others by
    /// `1 - probability`. The LSE is that without dropout.
    ///
    /// `rng_state` is a contiguous i64 (2), the seed and the offset. The kernel reads it, so a graph that changes it
    /// draws a new mask on each replay. The backward pass needs the same values. It takes the `auto` or `vector`
    /// softmax.
    pub fn dropout(mut self, probability: f32, rng_state: View) -> Self {
        self.inputs.dropout = Some((probability, rng_state));
        self
    }

    /// Also writes the natural log of each row's softmax denominator: a contiguous f32 (batch, heads, seqlen_q).
    pub fn lse(self, lse: impl Into<Option<View>>) -> Self {
        Self { lse: lse.into(), ..self }
    }

    /// Sets the options.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = View> {
        [Some(self.out), self.lse].into_iter().flatten().chain(self.inputs.targets.into_iter().flatten())
    }
}
