//! The setters that the three builders share, with their documentation.

/// Writes a setter for each field of [`OptionalInputs`](super::OptionalInputs), in a builder with a field `inputs`.
///
/// | Argument | Meaning |
/// |---|---|
/// | `held` | The interface's kind of tensor |
/// | `required` | The type of a parameter that must be given |
/// | `optional`, `rotary` | The types of those that `raw` and `reference` also take as an `Option` |
/// | `wrap` | What makes an `Option` of such a parameter, once it is converted |
///
/// The parameters' types are part of each interface, so they cannot be made alike without breaking its callers.
macro_rules! setters {
    (held: $held:ty, required: $required:ty, optional: $optional:ty, rotary: $rotary:ty, wrap: $wrap:path $(,)?) => {
        /// Takes sequences of different lengths, laid end to end. Every tensor loses its batch axis: `q`, `k`, `v` and
        /// `out` are (tokens, heads, dim), and the LSE is (heads, tokens).
        ///
        /// Each list is a contiguous i32 (batch + 1), and sequence `b` has the tokens from its entry `b` up to its
        /// entry `b + 1`. A query outside all sequences sees no key. Only the kernel reads the offsets: it clamps them
        /// into the tensors and takes a falling pair as empty, so bad ones cause no access out of bounds.
        pub fn packed(mut self, cu_seqlens_q: $required, cu_seqlens_k: $required) -> Self {
            self.inputs.optional.offsets = Some([cu_seqlens_q.into(), cu_seqlens_k.into()]);
            self
        }

        /// Makes `k` and `v` a KV cache or, in a call that appends them, describes the caches that they go into.
        pub fn cache(mut self, cache: $crate::Cache<$held>) -> Self {
            self.inputs.optional.cache = Some(cache);
            self
        }

        /// Rotates the appended keys and the queries; `q` itself is not written. It needs a call that appends.
        pub fn rotary(mut self, rotary: $rotary) -> Self {
            self.inputs.optional.rotary = $wrap(rotary.into());
            self
        }

        /// Adds `-slope * |i + seqlen_k - seqlen_q - j|` to the score of query `i` and key `j`, after the scale and the
        /// cap. The slopes are f32 (heads) or (batch, heads), with a head stride of 1.
        pub fn alibi_slopes(mut self, slopes: $optional) -> Self {
            self.inputs.optional.alibi_slopes = $wrap(slopes.into());
            self
        }

        /// Gives each head one more logit, which joins the softmax's denominator and the LSE as it is, and has no
        /// value: a contiguous f32 (heads).
        pub fn sinks(mut self, sinks: $optional) -> Self {
            self.inputs.optional.sinks = $wrap(sinks.into());
            self
        }

        /// Multiplies an e4m3 `q` by these factors: f32 (batch, kv_heads) or (kv_heads), with any strides. The default
        /// is 1.
        pub fn q_descale(mut self, descale: $optional) -> Self {
            self.inputs.optional.descales[0] = $wrap(descale.into());
            self
        }

        /// As [`Self::q_descale`], for e4m3 keys. Those that the call appends are divided by it, and saturate.
        pub fn k_descale(mut self, descale: $optional) -> Self {
            self.inputs.optional.descales[1] = $wrap(descale.into());
            self
        }

        /// As [`Self::q_descale`], for e4m3 values. Those that the call appends are divided by it, and saturate.
        pub fn v_descale(mut self, descale: $optional) -> Self {
            self.inputs.optional.descales[2] = $wrap(descale.into());
            self
        }

        /// Zeroes each probability with this `probability`, rounded to a multiple of 2^-16, and divides the others by
        /// `1 - probability`. The LSE is that without dropout.
        ///
        /// `rng_state` is a contiguous i64 (2), the seed and the offset. The kernel reads it, so a graph that changes
        /// it draws a new mask on each replay. The backward pass needs the same values. It takes the `auto` or `vector`
        /// softmax.
        pub fn dropout(mut self, probability: f32, rng_state: $required) -> Self {
            self.inputs.optional.dropout = Some((probability, rng_state.into()));
            self
        }
    };
}
pub(crate) use setters;
