//! `mm_prefix_ranges` as key ranges, worked out on the tensors' device.

use crate::view::invalid;
use candle_core::{CpuStorage, CustomOp1, D, DType, Layout, Result, Shape, Tensor};

/// Beyond every key.
const FAR: i64 = i32::MAX as i64;

/// The first key and the end for each of so many query `tokens`, as u32 (tokens, 2).
///
/// A query inside one of its sequence's `ranges` sees that range too. Its window and those ranges all hold the query's
/// own position, so together they are one range.
pub fn key_ranges(
    ranges: &Tensor,
    tokens: usize,
    [seqlens_q, lengths]: [&Tensor; 2],
    window: [Option<usize>; 2],
) -> Result<Option<Tensor>> {
    let (batch, device) = (lengths.elem_count(), seqlens_q.device());
    if !matches!((ranges.dtype(), ranges.dims()), (DType::I32 | DType::U32, &[own, _, 2]) if own == batch) {
        let given = format_args!("{} {:?}", ranges.dtype().as_str(), ranges.dims());
        return Err(invalid("mm_prefix_ranges", given, format_args!("i32 or u32 [{batch}, ranges, 2]")));
    }
    if !ranges.device().same_device(device) {
        return Err(invalid("the device of mm_prefix_ranges", format_args!("{:?}", ranges.device().location()), "q's"));
    }
    if ranges.elem_count() == 0 || tokens == 0 || window == [None; 2] {
        return Ok(None);
    }
    let (token, ends) = (Tensor::arange(0, tokens as u32, device)?, seqlens_q.narrow(0, 1, batch)?);
    let passed = token.unsqueeze(1)?.broadcast_ge(&ends.unsqueeze(0)?)?;
    let sequence = passed.to_dtype(DType::U32)?.sum(1)?.minimum(batch as u32 - 1)?;
    let of_token = |list: &Tensor| signed(list)?.contiguous()?.index_select(&sequence, 0);
    let position = (signed(&token)? - of_token(&ends)? + of_token(lengths)?)?.unsqueeze(1)?;

    let ranges = of_token(ranges)?;
    let [starts, ends] = [0, 1].map(|side| ranges.narrow(2, side, 1)?.squeeze(2));
    let (starts, ends) = (starts?, ends?);
    let is_inside = starts.broadcast_le(&position)?.minimum(&ends.broadcast_gt(&position)?)?;
    let own = position.broadcast_as(starts.shape())?;
    let [left, right] = window.map(|bound| bound.map_or(FAR, |keys| keys.min(FAR as usize) as i64));
    let shifted = |by: i64| position.broadcast_add(&Tensor::new(by, device)?);
    let first = is_inside.where_cond(&starts, &own)?.min_keepdim(1)?.minimum(&shifted(-left)?)?;
    let end = is_inside.where_cond(&ends, &own)?.max_keepdim(1)?.maximum(&shifted(right + 1)?)?;
    Tensor::cat(&[first, end], D::Minus1)?.clamp(0i64, FAR)?.to_dtype(DType::U32)?.contiguous().map(Some)
}

/// As i64, where a u32 from 2^31 on is negative.
fn signed(list: &Tensor) -> Result<Tensor> {
    let wide = if list.dtype() == DType::I32 { list.apply_op1_no_bwd(&Unsigned)? } else { list.clone() };
    let wide = wide.to_dtype(DType::I64)?;
    wide.gt(FAR)?.where_cond(&wide.broadcast_sub(&Tensor::new(1i64 << 32, list.device())?)?, &wide)
}

/// The same bits as u32, since candle has no CUDA kernels for i32.
struct Unsigned;

fn span(layout: &Layout) -> Result<std::ops::Range<usize>> {
    let refusal = || invalid("the layout of mm_prefix_ranges", format_args!("{layout:?}"), "a contiguous one");
    layout.contiguous_offsets().map(|(start, end)| start..end).ok_or_else(refusal)
}

impl CustomOp1 for Unsigned {
    fn name(&self) -> &'static str {
        "unsigned"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let numbers = storage.as_slice::<i32>()?[span(layout)?].iter().map(|number| number.cast_unsigned());
        Ok((CpuStorage::U32(numbers.collect()), layout.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        let (device, numbers) = (&storage.device, storage.as_cuda_slice::<i32>()?.slice(span(layout)?));
        // SAFETY: any bits are a u32, and the copy writes all of the new memory.
        let (bits, mut copy) =
            unsafe { (numbers.transmute::<u32>(numbers.len()), device.alloc::<u32>(numbers.len())?) };
        device.memcpy_dtod(
            &bits.ok_or_else(|| invalid("mm_prefix_ranges", "too short", "its shape's numbers"))?,
            &mut copy,
        )?;
        Ok((candle_core::CudaStorage::wrap_cuda_slice(copy, device.clone()), layout.shape().clone()))
    }
}
