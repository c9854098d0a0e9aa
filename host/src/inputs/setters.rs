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

        /// For MLA: a second part of the queries, which meets the values. It has the shape of `out` and the type of `q`.
        /// A dot product is then `q . k + qv . v`, where `q` and `k` have at most 64 columns, and the default scale
        /// counts the columns of both. `k_descale` applies to all of it. There is no backward pass and no dropout.
        pub fn qv(mut self, qv: $optional) -> Self {
            self.inputs.optional.qv = $wrap(qv.into());
            self
        }

        /// Gives each query a list of the slots that hold its keys: an i32 (batch, seqlen_q, places), with a last stride
        /// of 1. `k` and `v` are then (pages, page size, kv_heads, dim), and slot `s` is row `s % page size` of page
        /// `s / page size`. An entry that names no slot, such as -1, stands for no key.
        ///
        /// The lists take the place of offsets, a cache's lists and every mask, and leave no positions for ALiBi or a bias.
        /// There is no backward pass and no dropout.
        pub fn indices(mut self, indices: $optional) -> Self {
            self.inputs.optional.indices = $wrap(indices.into());
            self
        }

        /// Lets each query see only the keys from its first number up to, but not including, its second: an i32
        /// (batch, seqlen_q, 2) with a last stride of 1, or for packed queries (tokens, 2). The other axes may be 1, and
        /// are then broadcast. Keys count from their sequence's first. The kernels take any numbers.
        ///
        /// A query sees a key only if all masks agree: this, `causal`, the window, and a boolean or a block mask.
        pub fn key_ranges(mut self, key_ranges: $optional) -> Self {
            self.inputs.optional.key_ranges = $wrap(key_ranges.into());
            self
        }

        /// Hides the scores where this is false: a bool (batch, heads, seqlen_q, seqlen_k) with any strides. Any axis may
        /// be 1, and is then broadcast. For packed queries it is (heads, tokens, keys).
        ///
        /// Over a cache and in a packed batch, keys count from their sequence's first, and the last axis may have any
        /// length. Keys past its end are hidden.
        pub fn mask(mut self, mask: $optional) -> Self {
            self.inputs.optional.mask = $wrap(mask.into());
            self
        }

        /// Hides all but the listed blocks. A call takes this or a boolean mask.
        pub fn block_mask(mut self, block_mask: $crate::BlockMask<$held>) -> Self {
            self.inputs.optional.block_mask = Some(block_mask);
            self
        }

        /// Adds this to the scores in f32, after the scale, the cap and ALiBi. It is f32 or has the type of `q`, and has a
        /// shape that [`Self::mask`] could have. A bias is read in place if its rows are contiguous, aligned to 16 bytes
        /// and a multiple of 8 long. Any other is first copied into the workspace.
        pub fn bias(mut self, bias: $optional) -> Self {
            self.inputs.optional.bias = $wrap(bias.into());
            self
        }

        /// In place of [`Self::bias`], one that depends only on the head and on `d = j - (i + seqlen_k - seqlen_q)`, for
        /// query `i` and key `j`. It is (heads or 1, 2 r + 1), and entry `r + d` is added. Greater distances than `r`
        /// take the first or the last entry.
        pub fn relative_bias(mut self, relative_bias: $optional) -> Self {
            self.inputs.optional.relative_bias = $wrap(relative_bias.into());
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
