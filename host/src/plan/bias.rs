//! How the kernels read a bias, and the launch that copies it if they cannot read it in place.

use super::map::compact;
use crate::problem::Problem;
use crate::queue::Queue;
use crate::raw::masks::{self, Broadcast};
use crate::{Error, Result};
use ferroflash_kernels::params::{self, Tensor};
use ferroflash_kernels::prepare::bias::{KERNEL, Params, THREADS};

/// The numbers in a chunk.
const CHUNK: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(super) struct Bias {
    bias: params::Bias,
    copy: Option<Params>,
    pub bytes: u64,
}

impl Bias {
    pub fn new(problem: &Problem) -> Result<Option<Self>> {
        let Some(masks::Bias { numbers, is_relative, is_f32 }) = problem.masks.bias else { return Ok(None) };
        let Broadcast { rows, step, extents: [batch, heads, queries, length], .. } = numbers;
        let (bytes, factor) = (if is_f32 { 4 } else { 2 }, if has_score_mod(problem) { 1.0 } else { problem.scale });
        let common = params::Bias { rows, is_f32: is_f32.into(), factor, ..params::Bias::default() };
        // A relative bias has a chunk from each of its entries, and from the seven places before the first.
        let (chunks, spacing, lead) =
            if is_relative { (length + CHUNK - 1, 1, CHUNK - 1) } else { (length.div_ceil(CHUNK), CHUNK, 0) };
        let bias = params::Bias {
            origin: if is_relative { (length / 2 + lead) as i32 } else { 0 },
            slope: is_relative.into(),
            last_index: ((chunks - 1) * spacing) as i32,
            step: (bytes * CHUNK / spacing) as u32,
            ..common
        };
        let Tensor { address, batch_stride, row_stride, head_stride } = rows;
        let is_aligned = (address | batch_stride | row_stride | head_stride).is_multiple_of(16);
        if !is_relative && is_aligned && step == bytes as u64 && length.is_multiple_of(CHUNK) {
            return Ok(Some(Self { bias, copy: None, bytes: 0 }));
        }
        let count = [batch, heads, queries].iter().fold(chunks as u128, |count, &extent| count * extent as u128);
        if count >= u128::from(THREADS) << 31 {
            return Err(Error::unsupported(
                "an unaligned bias whose elements number",
                count * CHUNK as u128,
                "under 2^42",
            ));
        }
        let copy = Params {
            source: rows,
            source_step: step,
            source_length: length as u32,
            spacing: spacing as u32,
            lead: lead as u32,
            target: 0,
            count: count as u64,
            extents: [heads, queries, chunks].map(|extent| extent as u32),
            is_f32: is_f32.into(),
            inner_axis: [(step, 2), (row_stride, 1), (head_stride, 0)]
                .into_iter()
                .filter(|&(stride, _)| stride > 0)
                .min()
                .map_or(2, |(_, axis)| axis),
        };
        let (chunk_bytes, extents) = ((bytes * CHUNK) as u64, [batch, heads, queries]);
        let bias = params::Bias { rows: compact(extents, chunks as u64 * chunk_bytes), ..bias };
        Ok(Some(Self { bias, copy: Some(copy), bytes: copy.count * chunk_bytes }))
    }

    /// Makes the copy, if there is one, in the room at an address.
    pub fn launch(&self, address: u64, queue: &mut impl Queue) -> Result<params::Bias> {
        let Some(copy) = self.copy else { return Ok(self.bias) };
        queue.launch(&KERNEL, copy.count.div_ceil(THREADS.into()) as u32, &Params { target: address, ..copy })?;
        Ok(params::Bias { rows: Tensor { address, ..self.bias.rows }, ..self.bias })
    }
}

/// Whether the score mod applies the scale. Otherwise the instruction that adds the bias does.
pub(super) fn has_score_mod(problem: &Problem) -> bool {
    problem.softcap > 0.0 || problem.alibi != 0
}
