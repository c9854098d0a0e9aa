//! The arguments of a forward pass.

use super::View;
use crate::inputs::{Inputs, OptionalInputs, setters};
use crate::{Options, Rotary};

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
/// are any multiples of 8 up to 512. For MLA, `head_dim` may be up to 64 more than `value_dim` if `v` is a view of the
/// first columns of `k`, which are then loaded once.
///
/// `k` and `v` may instead be [e4m3](crate::fp8), with dims that are multiples of 16 and no dropout. On Hopper `q` may
/// then be e4m3 too, up to dim 256 and without a cache or splits, and `out` is either f16 or bf16.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Forward {
    pub(super) inputs: Inputs<View>,
    pub(super) out: View,
    pub(super) lse: Option<View>,
    pub(super) options: Options,
}

impl Forward {
    /// A call with the default options and no LSE.
    pub fn new(q: View, k: View, v: View, out: View) -> Self {
        Self::from_inputs(Inputs::new(q, k, v, OptionalInputs::NONE), out)
    }

    #[doc(hidden)]
    pub fn from_inputs(inputs: Inputs<View>, out: View) -> Self {
        Self { inputs, out, lse: None, options: Options::new() }
    }

    setters! {
        held: View,
        required: View,
        optional: impl Into<Option<View>>,
        rotary: impl Into<Option<Rotary<View>>>,
        wrap: std::convert::identity,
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
