//! A call's tensors, by the names that the Python interface gives them.

use crate::arguments::{Serving, Settings};
use crate::error::{OverlapError, exception};
use ferroflash::inputs::{Inputs, OptionalInputs};
use ferroflash::raw::{Backward, Forward, View};
use ferroflash::{BlockMask, Cache, NewTokens, Rotary};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

pub struct Tensors(pub Vec<(PyBackedStr, View)>);

impl Tensors {
    pub fn forward(&self, settings: &Settings) -> PyResult<Forward> {
        let mut inputs = self.inputs(["k", "v"])?;
        inputs.optional.offsets = self.pair(["cu_seqlens_q", "cu_seqlens_k"])?;
        if settings.dropout_p > 0.0 {
            inputs.optional.dropout = Some((settings.dropout_p, self.need("rng_state")?));
        }
        Ok(Forward::from_inputs(inputs, self.need("out")?).lse(self.get("lse")).options(settings.options))
    }

    pub fn backward(&self, settings: &Settings) -> PyResult<Backward> {
        let [dout, dq, dk, dv] = ["dout", "dq", "dk", "dv"].map(|name| self.need(name));
        Ok(Backward::new(self.forward(settings)?, dout?, dq?, dk?, dv?)
            .dlse(self.get("dlse"))
            .dsinks(self.get("dsinks"))
            .dbias(
                self.broadcast("dbias", if self.get("bias").is_some() { self.need("q")?.shape().len() } else { 2 })?,
            ))
    }

    pub fn cached(&self, settings: &Settings, serving: &Serving) -> PyResult<Forward> {
        let appends = self.pair(["k", "v"])?.is_some();
        let mut inputs = self.inputs(if appends { ["k", "v"] } else { ["k_cache", "v_cache"] })?;
        if settings.dropout_p != 0.0 {
            return Err(PyValueError::new_err(format!("dropout_p is {}; expected 0 with a cache", settings.dropout_p)));
        }
        inputs.optional.cache = self.cache()?;
        (inputs.optional.qv, inputs.optional.indices) = (self.get("qv"), self.get("indices"));
        inputs.optional.rotary = self.pair(["rotary_cos", "rotary_sin"])?.map(|[cos, sin]| {
            if serving.is_interleaved { Rotary::interleaved(cos, sin) } else { Rotary::halves(cos, sin) }
        });
        let Serving { splits, batch_invariant, max_seqlen_q, .. } = *serving;
        let options = settings.options.splits(splits).batch_invariant(batch_invariant).max_seqlen_q(max_seqlen_q);
        let call = Forward::from_inputs(inputs, self.need("out")?).lse(self.get("lse")).options(options);
        Ok(if appends { call.append_to(self.need("k_cache")?, self.need("v_cache")?) } else { call })
    }

    /// Indices take the place of a cache's lists.
    fn cache(&self) -> PyResult<Option<Cache<View>>> {
        type With = fn(Cache<View>, View) -> Cache<View>;
        let lists: [(&str, With); 4] = [
            ("cu_seqlens_q", Cache::packed),
            ("block_table", Cache::block_table),
            ("cache_batch_idx", Cache::batch_idx),
            ("cache_leftpad", Cache::leftpad),
        ];
        if self.get("indices").is_some() {
            let mut others = lists.map(|(name, _)| name).into_iter().chain(["cache_seqlens", "k"]);
            let refusal = |name| PyValueError::new_err(format!("{name} is given beside indices; expected None"));
            return others.find(|name| self.get(name).is_some()).map_or(Ok(None), |name| Err(refusal(name)));
        }
        let add = |cache, (name, with): (&str, With)| self.get(name).map_or(cache, |list| with(cache, list));
        Ok(Some(lists.into_iter().fold(Cache::new(self.need("cache_seqlens")?), add)))
    }

    /// Tokens to write by their slots, and the caches.
    pub fn writing(&self) -> PyResult<(NewTokens<View>, View, Option<View>)> {
        let k = self.need("k")?;
        let mut new = NewTokens::new(self.need("slot_mapping")?, k);
        new = self.get("v").map_or(new, |v| new.values(v));
        new = self.descale("k_descale", &k)?.map_or(new, |descale| new.k_descale(descale));
        new = self.descale("v_descale", &k)?.map_or(new, |descale| new.v_descale(descale));
        Ok((new, self.need("k_cache")?, self.get("v_cache")))
    }

    /// A caller may give any tensor for the output. Views that are interleaved without meeting count too.
    pub fn expect_output_apart(&self) -> PyResult<()> {
        let span = |view: &View| view.address()..view.address() + view.span_bytes();
        let out = span(&self.need("out")?);
        let meets = |view: &View| span(view).start.max(out.start) < span(view).end.min(out.end);
        match self.0.iter().find(|(name, view)| meets(view) && **name != *"out") {
            Some((name, _)) => Err(OverlapError::new_err(format!("out overlaps {name}"))),
            None => Ok(()),
        }
    }

    /// What all calls have, with the keys and values of these names.
    fn inputs(&self, [k, v]: [&str; 2]) -> PyResult<Inputs<View>> {
        let (keys, q) = (self.need(k)?, self.need("q")?);
        let rank = q.shape().len();
        let descale = |name| self.descale(name, &keys);
        let optional = OptionalInputs {
            alibi_slopes: self.get("alibi_slopes"),
            sinks: self.get("sinks"),
            descales: [descale("q_descale")?, descale("k_descale")?, descale("v_descale")?],
            key_ranges: self.broadcast("key_ranges", rank.saturating_sub(1))?,
            mask: self.broadcast("mask", rank)?,
            block_mask: self.block_mask(rank)?,
            bias: self.broadcast("bias", rank)?,
            relative_bias: self.broadcast("relative_bias", 2)?,
            ..OptionalInputs::NONE
        };
        Ok(Inputs::new(q, keys, self.need(v)?, optional))
    }

    /// As in PyTorch, a tensor that has fewer axes than `rank` is broadcast along the first ones.
    fn broadcast(&self, name: &str, rank: usize) -> PyResult<Option<View>> {
        let Some(view) = self.get(name).filter(|view| view.shape().len() < rank) else { return Ok(self.get(name)) };
        let (mut shape, mut strides, first) = ([1; 4], [1; 4], rank - view.shape().len());
        shape[first..rank].copy_from_slice(view.shape());
        strides[first..rank].copy_from_slice(view.strides());
        View::new(view.address(), view.dtype(), &shape[..rank], &strides[..rank]).map(Some).map_err(exception)
    }

    /// The block size follows from the words in a row of bits.
    fn block_mask(&self, rank: usize) -> PyResult<Option<BlockMask<View>>> {
        let Some(counts) = self.broadcast("block_counts", rank.saturating_sub(1))? else { return Ok(None) };
        let [indices, patterns] = ["block_indices", "block_patterns"]
            .map(|name| self.broadcast(name, rank)?.map_or_else(|| self.need(name), Ok));
        let bits = self.need("block_bits")?;
        let size = bits.shape().last().map_or(0, |words| words.saturating_mul(32));
        Ok(Some(BlockMask::new(size, counts, indices?).partial(patterns?, bits)))
    }

    /// A boolean mask, and the block mask to make of it.
    pub fn building(&self) -> PyResult<(View, BlockMask<View>)> {
        let into =
            self.block_mask(0)?.ok_or_else(|| PyTypeError::new_err("block_counts is None; expected a tensor"))?;
        Ok((self.need("mask")?, into))
    }

    /// One element serves every head of `keys`.
    fn descale(&self, name: &str, keys: &View) -> PyResult<Option<View>> {
        match (self.get(name), keys.shape()) {
            (Some(one), &[.., heads, _]) if one.shape().iter().all(|&extent| extent == 1) => {
                View::new(one.address(), one.dtype(), &[heads], &[0]).map(Some).map_err(exception)
            }
            (given, _) => Ok(given),
        }
    }

    fn get(&self, name: &str) -> Option<View> {
        self.0.iter().find(|(own, _)| **own == *name).map(|&(_, view)| view)
    }

    fn need(&self, name: &str) -> PyResult<View> {
        self.get(name).ok_or_else(|| PyTypeError::new_err(format!("{name} is None; expected a tensor")))
    }

    /// Two tensors that come together or not at all.
    fn pair(&self, names @ [first, second]: [&str; 2]) -> PyResult<Option<[View; 2]>> {
        match names.map(|name| self.get(name)) {
            [Some(a), Some(b)] => Ok(Some([a, b])),
            [None, None] => Ok(None),
            _ => Err(PyValueError::new_err(format!("one of {first} and {second} is None; expected both or neither"))),
        }
    }
}
