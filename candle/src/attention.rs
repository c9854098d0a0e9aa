//! The operator that every function applies.

use crate::view::invalid;
use candle_core::{CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, StorageRef, Tensor};
use ferroflash::raw::{Forward, View};
use ferroflash::{Cache, Options};

/// Everything about a call but `q`, `k` and `v`.
pub struct Attention {
    pub batch: Batch,
    pub alibi_slopes: Option<Tensor>,
    pub options: Options,
}

/// Where the sequences lie.
pub enum Batch {
    Dense,
    Packed { seqlens_q: Tensor, seqlens_k: Tensor },
    Paged { seqlens_q: Tensor, lengths: Tensor, block_table: Tensor, key_ranges: Option<Tensor> },
}

/// candle writes a causal mask as a window that is open to the left and ends at the query.
pub fn window(left: Option<usize>, right: Option<usize>) -> Options {
    if right == Some(0) { Options::new().causal(true).window(left, None) } else { Options::new().window(left, right) }
}

/// The shape of `q`, with the last extent of `v`.
fn out_layout(q: &Layout, v: &Layout) -> Layout {
    let outer = &q.dims()[..q.dims().len().saturating_sub(1)];
    Layout::contiguous(outer.iter().chain(v.dims().last()).copied().collect::<Vec<_>>())
}

impl Attention {
    pub fn apply(self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let home = q.device().location();
        for (name, tensor) in [("k", k), ("v", v)].into_iter().chain(self.lists()) {
            let location = tensor.device().location();
            if location != home {
                let (value, accepted) = (format_args!("{location:?}"), format_args!("q's, {home:?}"));
                return Err(invalid(format_args!("the device of {name}"), value, accepted));
            }
        }
        q.apply_op3(k, v, self)
    }

    /// The other tensors, by name, each locked against writing.
    pub fn lock_lists(&self) -> Vec<(&'static str, (StorageRef<'_>, &Layout))> {
        self.lists().map(|(name, tensor)| (name, tensor.storage_and_layout())).collect()
    }

    /// Takes the views of [`Self::lock_lists`] in their order.
    pub fn call(&self, [q, k, v, out]: [View; 4], lists: &[View]) -> Forward {
        let slopes = self.alibi_slopes.as_ref().and(lists.last().copied());
        let call = Forward::new(q, k, v, out).alibi_slopes(slopes).options(self.options);
        match self.batch {
            Batch::Dense => call,
            Batch::Packed { .. } => call.packed(lists[0], lists[1]),
            Batch::Paged { ref key_ranges, .. } => call
                .cache(Cache::new(lists[1]).packed(lists[0]).block_table(lists[2]))
                .key_ranges(key_ranges.as_ref().map(|_| lists[3])),
        }
    }

    fn lists(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        let lists = match &self.batch {
            Batch::Dense => vec![],
            Batch::Packed { seqlens_q, seqlens_k } => vec![("seqlens_q", seqlens_q), ("seqlens_k", seqlens_k)],
            Batch::Paged { seqlens_q, lengths, block_table, key_ranges } => {
                let lists = [("seqlens_q", seqlens_q), ("seqlens_k", lengths), ("block_table", block_table)];
                lists.into_iter().chain(key_ranges.iter().map(|ranges| ("mm_prefix_ranges", ranges))).collect()
            }
        };
        lists.into_iter().chain(self.alibi_slopes.iter().map(|slopes| ("alibi_slopes", slopes)))
    }
}

impl CustomOp3 for Attention {
    fn name(&self) -> &'static str {
        "ferroflash"
    }

    fn cpu_fwd(
        &self,
        q: &CpuStorage,
        q_layout: &Layout,
        k: &CpuStorage,
        k_layout: &Layout,
        v: &CpuStorage,
        v_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let out = out_layout(q_layout, v_layout);
        Ok((crate::cpu::forward(self, [(q, q_layout), (k, k_layout), (v, v_layout)], &out)?, out.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        q: &CudaStorage,
        q_layout: &Layout,
        k: &CudaStorage,
        k_layout: &Layout,
        v: &CudaStorage,
        v_layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let out = out_layout(q_layout, v_layout);
        Ok((crate::cuda::forward(self, [(q, q_layout), (k, k_layout), (v, v_layout)], &out)?, out.shape().clone()))
    }

    #[cfg(not(feature = "cuda"))]
    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        Err(invalid("the device of q", "a GPU", "the CPU, since ferroflash-candle's `cuda` feature is off"))
    }
}
