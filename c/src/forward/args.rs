//! The arguments of a forward pass, and their translation.

use crate::block_mask::BlockMask;
use crate::choices::{Arch, Flag, Softmax, arch, flag, softmax};
use crate::pointers::Growing;
use crate::status::{Result, invalid};
use crate::tensor::{Tensor, pair};
use ferroflash::raw::{Forward, View};
use ferroflash::{Cache, Options, Rotary};

/// The arguments of a forward pass, with or without a KV cache. Zero it, then set `size` and what you need.
#[derive(Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct ForwardArgs {
    /// `sizeof(ferroflash_forward_args)`.
    pub size: usize,
    /// Needed: (batch, seqlen_q, heads, head_dim).
    pub q: Tensor,
    /// Needed: (batch, seqlen_k, kv_heads, head_dim).
    pub k: Tensor,
    /// Needed: (batch, seqlen_k, kv_heads, value_dim).
    pub v: Tensor,
    /// Needed, and written: (batch, seqlen_q, heads, value_dim).
    pub out: Tensor,
    /// Written: a contiguous f32 (batch, heads, seqlen_q).
    pub lse: Tensor,
    /// i32 (batch + 1) offsets of packed queries. `q`, `out` and `lse` lose their batch axis.
    pub cu_seqlens_q: Tensor,
    /// The same for `k` and `v`. Without a cache give both lists or neither; with one, never this.
    pub cu_seqlens_k: Tensor,
    /// f32 (heads) or (batch, heads).
    pub alibi_slopes: Tensor,
    /// f32 (heads): one more logit in each softmax, with no value.
    pub sinks: Tensor,
    /// f32 (batch, kv_heads) or (kv_heads), with any strides: the factors on an e4m3 `q`. The default is 1.
    pub q_descale: Tensor,
    /// Likewise for e4m3 keys and values. Those that the call appends are divided by them.
    pub k_descale: Tensor,
    pub v_descale: Tensor,
    /// i64 (2): dropout's seed and offset.
    pub rng_state: Tensor,
    /// i32 (batch): the slots in use before the call. It makes `k` and `v` a cache (rows, capacity, kv_heads, dim).
    pub cache_seqlens: Tensor,
    /// i32 (batch, most pages). It makes the cache (pages, page size, kv_heads, dim).
    pub block_table: Tensor,
    /// i32 (batch): each sequence's row of a contiguous cache.
    pub cache_batch_idx: Tensor,
    /// i32 (batch): each sequence's first slot in a contiguous cache.
    pub cache_leftpad: Tensor,
    /// With `v_cache`, the cache to append to and then attend to. `k` and `v` are then the new tokens.
    pub k_cache: Tensor,
    pub v_cache: Tensor,
    /// With `rotary_sin`, (positions, rotated columns / 2) in f32 or the type of `q`: rotates the appended keys and the queries.
    pub rotary_cos: Tensor,
    pub rotary_sin: Tensor,
    /// Pairs the columns (2t, 2t + 1), and not (t, t + rotated columns / 2).
    pub rotary_interleaved: Flag,
    /// Query i sees the keys up to i + seqlen_k - seqlen_q.
    pub causal: Flag,
    /// Without it the scale is 1 / sqrt(head_dim).
    pub has_scale: Flag,
    /// Any finite factor on the scores. It needs `has_scale`.
    pub scale: f32,
    /// A scaled score s becomes softcap * tanh(s / softcap). 0 is off.
    pub softcap: f32,
    /// Without it the window is open on both sides.
    pub has_window: Flag,
    /// The keys that query i sees before key i + seqlen_k - seqlen_q, or -1 for all. It needs `has_window`.
    pub window_left: i64,
    /// Likewise after that key. `causal` makes it 0.
    pub window_right: i64,
    /// The chance that a probability is zeroed. It needs `rng_state`.
    pub dropout_p: f32,
    pub arch: Arch,
    pub softmax: Softmax,
    /// The most splits of a query's keys (split-KV), up to 128. 0 balances them over the device.
    pub splits: u32,
    /// A sequence's bits do not depend on the rest of the batch.
    pub batch_invariant: Flag,
    /// A promise about packed queries over a cache, which can save a launch. 0 is none.
    pub max_seqlen_q: u32,
    /// Multiprocessors to leave free for the kernels of other streams.
    pub sm_margin: u64,
    /// i32 (batch or 1, seqlen_q or 1, 2): a query sees the keys from its first number up to, but not including, its second.
    pub key_ranges: Tensor,
    /// bool (batch, heads, seqlen_q, seqlen_k), of which any may be 1: false hides a score.
    pub mask: Tensor,
    /// In place of `mask`: hides all but the listed blocks.
    pub block_mask: BlockMask,
    /// Added to the scores. It has a shape that `mask` could have, and is f32 or of the type of `q`.
    pub bias: Tensor,
    /// In place of `bias`, (heads or 1, 2 r + 1): entry r + d is added for a key that is d after the query's position.
    pub relative_bias: Tensor,
    /// For MLA, of the shape of `out`: the part of the queries that meets the values. `q` and `k` have the other columns.
    /// Or leave it out, and make `v` a view of the first columns of `k`.
    pub qv: Tensor,
    /// i32 (batch, seqlen_q, places): the slots that each query sees, or -1. It makes `k` and `v` (pages, page size,
    /// kv_heads, dim), and takes the place of a cache's lists and of every mask.
    pub indices: Tensor,
}

// SAFETY: it holds only numbers and pointers, and the 32-bit fields come in pairs.
unsafe impl Growing for ForwardArgs {
    const FIRST_SIZE: usize = 1920;
}

impl ForwardArgs {
    pub(crate) fn call(&self) -> Result<Forward> {
        let (q, k, v) = (self.q.required("q")?, self.k.required("k")?, self.v.required("v")?);
        let mut call = Forward::new(q, k, v, self.out.required("out")?)
            .lse(self.lse.optional("lse")?)
            .alibi_slopes(self.alibi_slopes.optional("alibi_slopes")?)
            .sinks(self.sinks.optional("sinks")?)
            .q_descale(self.q_descale.optional("q_descale")?)
            .k_descale(self.k_descale.optional("k_descale")?)
            .v_descale(self.v_descale.optional("v_descale")?)
            .key_ranges(self.key_ranges.optional("key_ranges")?)
            .mask(self.mask.optional("mask")?)
            .bias(self.bias.optional("bias")?)
            .relative_bias(self.relative_bias.optional("relative_bias")?)
            .qv(self.qv.optional("qv")?)
            .indices(self.indices.optional("indices")?)
            .rotary(self.rotary()?)
            .options(self.options()?);
        if let Some(block_mask) = self.block_mask.optional()? {
            call = call.block_mask(block_mask);
        }
        let offsets = [("cu_seqlens_q", &self.cu_seqlens_q), ("cu_seqlens_k", &self.cu_seqlens_k)];
        if let Some(cache) = self.cache()? {
            call = call.cache(cache);
        } else if let Some([queries, keys]) = pair(offsets)? {
            call = call.packed(queries, keys);
        }
        if let Some([k_cache, v_cache]) = pair([("k_cache", &self.k_cache), ("v_cache", &self.v_cache)])? {
            call = call.append_to(k_cache, v_cache);
        }
        match self.rng_state.optional("rng_state")? {
            Some(state) => Ok(call.dropout(self.dropout_p, state)),
            None if self.dropout_p == 0.0 => Ok(call),
            None => Err(invalid("dropout_p", self.dropout_p, "0 without rng_state")),
        }
    }

    fn cache(&self) -> Result<Option<Cache<View>>> {
        let mut cache = self.cache_seqlens.optional("cache_seqlens")?.map(Cache::new);
        if cache.is_some() && self.cu_seqlens_k.optional("cu_seqlens_k")?.is_some() {
            return Err(invalid("cu_seqlens_k", "given beside cache_seqlens", "only one of them"));
        }
        if let Some(offsets) = self.cu_seqlens_q.optional("cu_seqlens_q")? {
            cache = cache.map(|cache| cache.packed(offsets));
        }
        let mut add = |name, list: &Tensor, with: fn(Cache<View>, View) -> Cache<View>| -> Result<()> {
            if let Some(list) = list.optional(name)? {
                let lengths = cache.ok_or_else(|| invalid(name, "given alone", "it only beside cache_seqlens"))?;
                cache = Some(with(lengths, list));
            }
            Ok(())
        };
        add("block_table", &self.block_table, Cache::block_table)?;
        add("cache_batch_idx", &self.cache_batch_idx, Cache::batch_idx)?;
        add("cache_leftpad", &self.cache_leftpad, Cache::leftpad)?;
        Ok(cache)
    }

    fn rotary(&self) -> Result<Option<Rotary<View>>> {
        let tables = pair([("rotary_cos", &self.rotary_cos), ("rotary_sin", &self.rotary_sin)])?;
        match (tables, flag("rotary_interleaved", self.rotary_interleaved)?) {
            (Some([cos, sin]), true) => Ok(Some(Rotary::interleaved(cos, sin))),
            (Some([cos, sin]), false) => Ok(Some(Rotary::halves(cos, sin))),
            (None, true) => Err(invalid("rotary_interleaved", 1, "0 without rotary_cos and rotary_sin")),
            (None, false) => Ok(None),
        }
    }

    fn options(&self) -> Result<Options> {
        let (has_scale, has_window) = (flag("has_scale", self.has_scale)?, flag("has_window", self.has_window)?);
        if !has_scale && self.scale != 0.0 {
            return Err(invalid("scale", self.scale, "0 without has_scale"));
        }
        let bound = |name, keys: i64| match (has_window, keys) {
            (false, 0) | (true, -1) => Ok(None),
            (true, 0..) => Ok(Some(keys as usize)),
            (true, _) => Err(invalid(name, keys, "0 or more keys, or -1 for all")),
            (false, _) => Err(invalid(name, keys, "0 without has_window")),
        };
        let unless_zero = |number: u32| (number > 0).then_some(number as usize);
        Ok(Options::new()
            .causal(flag("causal", self.causal)?)
            .scale(has_scale.then_some(self.scale))
            .softcap(self.softcap)
            .window(bound("window_left", self.window_left)?, bound("window_right", self.window_right)?)
            .arch(arch(self.arch)?)
            .softmax(softmax(self.softmax)?)
            .splits(unless_zero(self.splits))
            .batch_invariant(flag("batch_invariant", self.batch_invariant)?)
            .max_seqlen_q(unless_zero(self.max_seqlen_q))
            .sm_margin(self.sm_margin as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::choices::{FERROFLASH_ARCH_SM80, FERROFLASH_SOFTMAX_TENSOR_FULL};

    /// These change no result by enough for the C program to notice.
    #[test]
    fn the_choices_of_kernel_arrive() {
        // SAFETY: any bits are a value of it.
        let mut args: ForwardArgs = unsafe { std::mem::zeroed() };
        let defaults = Options::new().softcap(0.0);
        assert_eq!(args.options().unwrap(), defaults);
        (args.arch, args.softmax) = (FERROFLASH_ARCH_SM80, FERROFLASH_SOFTMAX_TENSOR_FULL);
        (args.splits, args.batch_invariant, args.max_seqlen_q, args.sm_margin) = (3, 1, 5, 2);
        let expected = defaults.arch(ferroflash::Arch::Sm80).softmax(ferroflash::Softmax::TensorFull);
        assert_eq!(args.options().unwrap(), expected.splits(3).batch_invariant(true).max_seqlen_q(5).sm_margin(2));
    }
}
