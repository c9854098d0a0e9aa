//! The launch that appends to the cache and rotates the queries.

use super::schedule;
use crate::problem::{self, Problem};
use crate::queue::Queue;
use crate::{DType, Error, Result};
use ferroflash_kernels::append::{Caches, KERNELS, Params, Rotary};
use ferroflash_kernels::params::Tensor;

#[derive(Clone, Copy, Debug)]
pub(super) struct Append {
    new: problem::Append,
    /// The CTAs for each sequence, or for a whole packed batch.
    tokens: usize,
    grid: u32,
    pub workspace_bytes: u64,
}

impl Append {
    pub fn new(problem: &Problem) -> Result<Option<Self>> {
        let sizes = &problem.sizes;
        let Some(new) = problem.append else { return Ok(None) };
        let batch = if problem.offsets.is_some() { 1 } else { sizes.batch };
        let queries = if new.rotary.is_some() { sizes.seqlen_q } else { 0 };
        let tokens = sizes.appended.max(queries);
        if batch * tokens >= 1 << 31 {
            return Err(Error::unsupported("batch * appended tokens", batch * tokens, "under 2^31"));
        }
        let workspace_bytes = ((batch * queries) as u64).saturating_mul((2 * sizes.heads * sizes.head_dim) as u64);
        Ok(Some(Self { new, tokens, grid: (batch * tokens) as u32, workspace_bytes }))
    }

    /// Returns the queries to attend with.
    pub fn launch(&self, problem: &Problem, workspace: u64, queue: &mut impl Queue) -> Result<Tensor> {
        let Problem { sizes, options, .. } = problem;
        let (q, head_stride) = (problem.q, 2 * sizes.head_dim as u64);
        let row_stride = head_stride * sizes.heads as u64;
        let is_batched = problem.offsets.is_none() && sizes.batch > 1 && self.new.rotary.is_some();
        let batch_stride = if is_batched { row_stride * sizes.seqlen_q as u64 } else { 0 };
        let rotated = Tensor { address: workspace, batch_stride, row_stride, head_stride };
        let rotary = |rotary: problem::Rotary| Rotary {
            cos: rotary.cos,
            sin: rotary.sin,
            positions: rotary.positions as u32,
            dim: rotary.dim as u32,
            is_interleaved: rotary.interleaved.into(),
            is_f32: rotary.is_f32.into(),
            query_step: options.has_window().into(),
        };
        let params = Params {
            schedule: schedule::cut(problem, 1 << 16, 0)?,
            sources: [q, self.new.k, self.new.v],
            rotated,
            caches: Caches {
                tensors: [problem.k, problem.v],
                descales: [problem.descales[1], problem.descales[2]],
                dims: [sizes.head_dim, if self.new.has_values_in_keys { 0 } else { sizes.value_dim }]
                    .map(|dim| dim as u32),
                heads: sizes.kv_heads as u32,
                quantises: (sizes.kv_dtype == DType::E4m3).into(),
            },
            rotary: self.new.rotary.map(rotary).unwrap_or_default(),
            tokens: self.tokens as u32,
        };
        queue.launch(&KERNELS[usize::from(sizes.dtype == DType::Bf16)], self.grid, &params)?;
        Ok(if self.new.rotary.is_some() { rotated } else { q })
    }
}
