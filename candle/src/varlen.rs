//! The functions for sequences of different lengths, laid end to end.

#![expect(clippy::too_many_arguments, reason = "the signatures are candle-flash-attn's")]

use crate::attention::{Attention, Batch, window};
use crate::prefix;
use crate::view::invalid;
use candle_core::{DType, Result, Tensor};

/// Attention over tensors of shape (tokens, heads, dim). The [crate]'s page explains the arguments.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let right = causal.then_some(0);
    flash_attn_varlen_windowed(q, k, v, seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, None, right)
}

/// [`flash_attn_varlen`] with a sliding window.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        None,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen`] with ALiBi.
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed(
        q,
        k,
        v,
        alibi_slopes,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn_varlen`] with ALiBi and a sliding window.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen`] with every option.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    // The kernels find each sequence from the offsets, and need no bounds.
    _ = (max_seqlen_q, max_seqlen_k);
    let batch =
        Batch::Packed { seqlens_q: offsets("seqlens_q", seqlens_q)?, seqlens_k: offsets("seqlens_k", seqlens_k)? };
    let options = window(window_size_left, window_size_right).scale(softmax_scale).softcap(softcap);
    Attention { batch, alibi_slopes: alibi_slopes.cloned(), options }.apply(q, k, v)
}

/// Attention of packed queries over a paged cache, in which `k` and `v` are (pages, `page_block_size`, heads, dim).
///
/// `block_table` is a u32 or i32 (batch, most pages) that lists each sequence's pages, and pages may have any size. A
/// small `max_seqlen_q` saves a launch. `mm_prefix_ranges` is a contiguous i32 or u32 (batch, ranges, 2) of starts
/// and ends: a query whose position lies in one of these ranges sees all of that range, whatever the window.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    // The kernels read each sequence's length, and need no bound.
    _ = max_seqlen_k;
    if !matches!(*k.dims(), [_, page_size, _, _] if page_size == page_block_size) {
        let accepted = format_args!("the second of k's four extents, {:?}", k.dims());
        return Err(invalid("page_block_size", page_block_size, accepted));
    }
    let (seqlens_q, seqlens_k) = (offsets("seqlens_q", seqlens_q)?, offsets("seqlens_k", seqlens_k)?);
    if seqlens_k.dims() != seqlens_q.dims() {
        let (shape, accepted) = (seqlens_k.dims(), seqlens_q.dims());
        return Err(invalid("the shape of seqlens_k", format_args!("{shape:?}"), format_args!("{accepted:?}")));
    }
    let (lengths, bounds) = (lengths(&seqlens_k)?, [window_size_left, window_size_right]);
    let widened =
        |ranges| prefix::key_ranges(ranges, q.dims().first().map_or(0, |&n| n), [&seqlens_q, &lengths], bounds);
    let key_ranges = mm_prefix_ranges.map(widened).transpose()?.flatten();
    let options = if key_ranges.is_some() { window(None, None) } else { window(window_size_left, window_size_right) };
    let options = options.scale(softmax_scale).softcap(softcap);
    let batch = Batch::Paged { seqlens_q, lengths, block_table: block_table.clone(), key_ranges };
    Attention { batch, alibi_slopes: None, options: options.max_seqlen_q(max_seqlen_q) }.apply(q, k, v)
}

fn offsets(name: &str, list: &Tensor) -> Result<Tensor> {
    match (list.dtype(), list.dims()) {
        (DType::U32, [(1..)]) => Ok(list.clone()),
        (dtype, shape) => Err(invalid(name, format_args!("{} {shape:?}", dtype.as_str()), "u32 [batch + 1]")),
    }
}

/// The differences of the offsets, computed on their device. A falling pair gives a sequence without keys.
fn lengths(offsets: &Tensor) -> Result<Tensor> {
    let batch = offsets.elem_count() - 1;
    let (starts, ends) = (offsets.narrow(0, 0, batch)?, offsets.narrow(0, 1, batch)?);
    if batch == 0 {
        // CUDA refuses an empty launch.
        Ok(starts)
    } else if offsets.device().is_cpu() {
        // Here an overflow can panic. On a GPU it wraps to a negative i32, which counts as 0.
        ends.maximum(&starts)?.sub(&starts)
    } else {
        ends.sub(&starts)
    }
}
