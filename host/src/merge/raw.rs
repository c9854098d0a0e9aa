//! The merge on memory and streams that the caller owns.

use super::plan::Plan;
use crate::raw::{Engine, Stream, View, enqueue, preload};
use crate::{Result, emulated};

/// The arguments of a merge: it turns the attention of the same queries over separate sets of keys into their
/// attention over all those keys. For each row, in f32:
///
/// ```text
/// lse = ln(sum(exp(lse[i])))
/// out = sum(exp(lse[i] - lse) * out[i])
/// ```
///
/// | | each `out` | each `lse` |
/// |---|---|---|
/// | dense | (batch, seqlen_q, heads, value_dim) | (batch, heads, seqlen_q) |
/// | packed | (tokens, heads, value_dim) | (heads, tokens) |
///
/// The outputs are all f16 or all bf16, with the strides that [`Forward`](crate::raw::Forward) accepts, and
/// `value_dim` is any multiple of 8. The LSEs are f32, with any strides.
///
/// Where a part's LSE is -inf, its output is not read. A row in which all are has output 0 and LSE -inf. No finite LSE
/// overflows; one that is NaN or +inf makes its row NaN. A sink counts once for each part that was given it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Merge<'a> {
    pub(super) parts: &'a [(View, View)],
    pub(super) out: View,
    pub(super) lse: Option<View>,
}

impl<'a> Merge<'a> {
    /// The most parts of one call. Merge more in stages.
    pub const MAX_PARTS: usize = ferroflash_kernels::merge::MAX_PARTS;

    /// A call that merges `parts`, each an output and its LSE, into `out`.
    pub fn new(parts: &'a [(View, View)], out: View) -> Self {
        Self { parts, out, lse: None }
    }

    /// Also writes the merged LSE.
    pub fn lse(self, lse: impl Into<Option<View>>) -> Self {
        Self { lse: lse.into(), ..self }
    }
}

impl Engine {
    /// Checks a merge and loads its kernel, as [`Engine::preload`] does for a forward pass. It touches no tensor.
    pub fn preload_merge(&self, call: &Merge) -> Result<()> {
        let plan = Plan::new(call, self.limits())?;
        preload!(self.backend, |queue| plan.launch(queue))
    }

    /// Queues a merge on `stream`, in the context that [`Engine::forward`] would use. It needs no workspace, and once
    /// the kernel is loaded it does not allocate or synchronise.
    ///
    /// # Safety
    /// Until the work has finished:
    /// - every element of the views must be memory that this context can reach;
    /// - nothing else may write to the parts;
    /// - the outputs must be writable and used by nothing else. Each is either the very same view as a part's, which
    ///   merges in place, or overlaps nothing else in the call.
    ///
    /// `stream` must be a live stream of this context, or one of the default streams.
    pub unsafe fn merge(&self, call: &Merge, stream: Stream) -> Result<()> {
        let plan = Plan::new(call, self.limits())?;
        let read = call.parts.iter().flat_map(|&(out, lse)| [(out, false), (lse, false)]);
        let views = read.chain([(call.out, true)]).chain(call.lse.map(|lse| (lse, true)));
        // SAFETY: the caller vouches for the stream and the views.
        unsafe { enqueue!(self.backend, stream, views.map(emulated::region_of), |queue| plan.launch(queue)) }
    }
}
