//! Checks the types and the shapes of a call's tensors against each other.

use super::View;
use crate::error::{Error, Result, require};
use crate::inputs::{DESCALE_NAMES, Inputs, OptionalInputs};
use crate::sizes::{Shape, Sizes};
use crate::{Cache, DType, Rotary};

impl Inputs<View> {
    /// Those on which the tensors agree, or the first disagreement.
    pub(crate) fn sizes(&self) -> Result<Sizes> {
        let optional = &self.optional;
        let is_clear = optional.cache.is_none() || optional.offsets.is_none();
        require!(is_clear, "cu_seqlens_k", "given beside a cache", "one of them; `Cache::packed` packs the queries");
        let (dtype, packed, [(k_name, k), (v_name, v)]) =
            (self.q.dtype(), optional.query_offsets().is_some(), self.attended());
        let [outer, seqlen_q, heads, head_dim] = extents("q", &self.q, packed)?;
        let [rows_or_pages, keys_in_each, kv_heads, _] = extents(k_name, k, optional.offsets.is_some())?;
        let [.., value_dim] = extents(v_name, v, optional.offsets.is_some())?;
        let batch = optional.query_offsets().map_or(Ok(outer), sequences)?;
        let kv_extents =
            [if optional.cache.is_some() || optional.indices.is_some() { rows_or_pages } else { outer }, keys_in_each];
        let (seqlen_k, appended, rotary) = (keys_in_each, 0, None);
        let kv_dtype = if k.dtype() == DType::E4m3 { DType::E4m3 } else { dtype };
        let mut sizes = Sizes {
            dtype,
            kv_dtype,
            packed,
            batch,
            seqlen_q,
            seqlen_k,
            heads,
            kv_heads,
            head_dim,
            value_dim,
            kv_extents,
            appended,
            rotary,
            has_qv: optional.qv.is_some(),
            has_indices: optional.indices.is_some(),
        };

        let attended =
            |dim| Shape { extents: [kv_extents[0], kv_extents[1], kv_heads, dim], packed: optional.offsets.is_some() };
        expect(k_name, k, kv_dtype, &attended(head_dim))?;
        expect(v_name, v, kv_dtype, &attended(value_dim))?;
        require!(heads % kv_heads == 0, "the number of heads of {k_name}", "{kv_heads}", "a divisor of q's {heads}");
        if let Some([_, keys]) = &optional.offsets {
            expect("cu_seqlens_k", keys, DType::I32, &[batch + 1])?;
        }
        if let Some(cache) = &optional.cache {
            require!(dtype != DType::E4m3, "the type of q", "e4m3 over a cache", "f16 or bf16; the cache may be e4m3");
            sizes.seqlen_k = sizes.capacity(cache)?;
        }
        if let Some(qv) = &optional.qv {
            expect("qv", qv, dtype, &sizes.out())?;
        }
        if let Some(indices) = &optional.indices {
            sizes.seqlen_k = sizes.places(indices, optional)?;
        }
        if self.targets.is_some() {
            require!(optional.cache.is_some(), "cache_seqlens", "missing", "the lengths at which to append");
            sizes.appended = if packed { seqlen_q } else { extents("k", &self.k, false)?[1] };
            expect("k", &self.k, dtype, &sizes.shape([batch, sizes.appended, kv_heads, head_dim]))?;
            expect("v", &self.v, dtype, &sizes.shape([batch, sizes.appended, kv_heads, value_dim]))?;
        }
        if let Some(rotary) = &optional.rotary {
            require!(self.targets.is_some(), "rotary embedding", "given alone", "it only in a call that appends keys");
            sizes.rotary = Some(sizes.rotary_extents(rotary)?);
        }
        if let Some(slopes) = &optional.alibi_slopes {
            sizes.per_head("alibi_slopes", slopes, heads)?;
        }
        for ((name, descale), scaled) in DESCALE_NAMES.iter().zip(&optional.descales).zip([dtype, kv_dtype, kv_dtype]) {
            if let Some(descale) = descale {
                require!(scaled == DType::E4m3, "{name}", "given for a tensor of {scaled}", "it only for one of e4m3");
                sizes.per_head(name, descale, kv_heads)?;
            }
        }
        if let Some(sinks) = &optional.sinks {
            expect("sinks", sinks, DType::F32, &[heads])?;
        }
        if let Some((probability, state)) = &optional.dropout {
            require!((0.0..1.0).contains(probability), "dropout_p", "{probability}", "a probability from 0 to under 1");
            require!(optional.cache.is_none(), "dropout", "given beside a cache", "only one of them");
            require!(
                *probability == 0.0 || kv_dtype != DType::E4m3,
                "dropout_p",
                "{probability} with e4m3",
                "0, or f16 or bf16"
            );
            expect("rng_state", state, DType::I64, &[2])?;
        }
        super::masks::check_shapes(optional, &sizes).map(|()| sizes)
    }
}

impl Sizes {
    /// Checks a list of one f32 for each of `heads`, or for each sequence and each of them.
    fn per_head(&self, name: &str, list: &View, heads: usize) -> Result<()> {
        let (batch, shape) = (self.batch, list.shape());
        let fits = shape == [heads] || shape == [batch, heads];
        require!(fits, "the shape of {name}", "{shape:?}", "[{heads}] or [{batch}, {heads}]");
        expect(name, list, DType::F32, shape)
    }

    /// Refuses what has no backward pass.
    pub fn expect_differentiable(&self) -> Result<()> {
        require!(self.kv_dtype != DType::E4m3, "the type of k", "e4m3 in a backward pass", "f16 or bf16");
        require!(!self.has_qv, "qv", "given to a backward pass", "whole queries and keys");
        require!(!self.has_indices, "indices", "given to a backward pass", "a mask");
        Ok(())
    }

    /// Checks a call's `indices`, and returns the places in a list, or 0 if there are no slots to name.
    fn places(&self, indices: &View, optional: &OptionalInputs<View>) -> Result<usize> {
        let others = [
            ("cu_seqlens_q", optional.query_offsets().is_some()),
            ("cache_seqlens", optional.cache.is_some()),
            ("alibi_slopes", optional.alibi_slopes.is_some()),
            ("key_ranges", optional.key_ranges.is_some()),
            ("mask", optional.mask.is_some()),
            ("block_mask", optional.block_mask.is_some()),
            ("bias", optional.any_bias().is_some()),
        ];
        for (name, is_given) in others {
            require!(!is_given, "{name}", "given beside indices", "only one of them");
        }
        let (shape, Self { batch, seqlen_q, kv_extents: [pages, page_size], .. }) = (indices.shape(), *self);
        let fits = matches!(*shape, [own, queries, ..0x4000_0000] if [own, queries] == [batch, seqlen_q]);
        require!(fits, "the shape of indices", "{shape:?}", "{batch}, {seqlen_q}, then the places in a list");
        expect("indices", indices, DType::I32, shape)?;
        require!(
            pages * page_size < 1 << 31,
            "the number of slots",
            "{pages} * {page_size}",
            "under 2^31 with indices"
        );
        Ok(if pages * page_size == 0 { 0 } else { shape[2] })
    }

    /// Checks a cache's lists, and returns the slots of one sequence.
    fn capacity(&self, cache: &Cache<View>) -> Result<usize> {
        let (batch, [rows_or_pages, keys_in_each]) = (self.batch, self.kv_extents);
        expect("cache_seqlens", &cache.seqlens, DType::I32, &[batch])?;
        for (name, list) in [("cache_batch_idx", &cache.batch_idx), ("cache_leftpad", &cache.leftpad)] {
            if let Some(list) = list {
                require!(cache.block_table.is_none(), "{name}", "given beside block_table", "a contiguous cache");
                expect(name, list, DType::I32, &[batch])?;
            }
        }
        let Some(table) = &cache.block_table else {
            let is_enough = cache.batch_idx.is_some() || rows_or_pages >= batch;
            require!(is_enough, "the number of rows of the cache", "{rows_or_pages}", "at least the batch's {batch}");
            return Ok(if rows_or_pages == 0 { 0 } else { keys_in_each });
        };
        let shape = table.shape();
        require!(shape.len() == 2, "the shape of block_table", "{shape:?}", "two axes: batch, pages");
        expect("block_table", table, DType::I32, &[batch, shape[1]])?;
        let capacity = shape[1].saturating_mul(keys_in_each);
        require!(capacity < 1 << 30, "the width of block_table times the page size", "{capacity}", "under 2^30");
        Ok(if rows_or_pages == 0 { 0 } else { capacity })
    }

    fn rotary_extents(&self, Rotary { cos, sin, .. }: &Rotary<View>) -> Result<[usize; 2]> {
        let (shape, half) = (cos.shape(), self.head_dim / 2);
        let fits = matches!(*shape, [1..0x4000_0000, pairs] if (1..=half).contains(&pairs));
        require!(fits, "the shape of rotary_cos", "{shape:?}", "1 or more positions, then 1 to {half} pairs");
        let (own, of_q) = (cos.dtype(), self.dtype);
        require!(own == of_q || own == DType::F32, "the type of rotary_cos", "{own}", "{of_q} or f32");
        expect("rotary_sin", sin, own, shape)?;
        Ok([shape[0], 2 * shape[1]])
    }
}

pub(crate) fn expect(name: &str, view: &View, dtype: DType, shape: &[usize]) -> Result<()> {
    let (actual_dtype, actual_shape) = (view.dtype(), view.shape());
    require!(actual_dtype == dtype, "the type of {name}", "{actual_dtype}", "{dtype}");
    require!(actual_shape == shape, "the shape of {name}", "{actual_shape:?}", "{shape:?}, to match the other tensors");
    Ok(())
}

/// Batch, length, heads and dim.
fn extents(name: &str, view: &View, packed: bool) -> Result<[usize; 4]> {
    let shape = view.shape();
    let refuse = |accepted| Error::invalid(format_args!("the shape of {name}"), format_args!("{shape:?}"), accepted);
    let extents = match *shape {
        [tokens, heads, dim] if packed => [1, tokens, heads, dim],
        _ if packed => return Err(refuse("three axes in a packed batch: tokens, heads, dim")),
        _ => shape.try_into().map_err(|_| refuse("four axes: batch, length, heads, dim; or three, with offsets"))?,
    };
    match extents {
        [_, _, 0, _] | [_, _, _, 0] => Err(refuse("at least one head, and a head dim above 0")),
        _ if extents.iter().any(|&extent| extent >= 1 << 30) => Err(refuse("extents under 2^30")),
        _ => Ok(extents),
    }
}

/// The number of sequences that the queries' offsets describe.
fn sequences(offsets: &View) -> Result<usize> {
    let shape = offsets.shape();
    let is_list = matches!(*shape, [1..=0x4000_0000]);
    require!(is_list, "the shape of cu_seqlens_q", "{shape:?}", "one axis of batch + 1 offsets, 1 to 2^30");
    expect("cu_seqlens_q", offsets, DType::I32, shape)?;
    Ok(shape[0] - 1)
}
