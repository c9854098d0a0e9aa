//! The launch that transposes e4m3 values into the workspace.

use super::schedule;
use crate::Result;
use crate::problem::Problem;
use crate::queue::Queue;
use crate::sizes::Sizes;
use ferroflash_kernels::params::{Schedule, Slots, Tensor};
use ferroflash_kernels::transpose::{KERNEL, Params};

/// Rows that start on a line of the cache are the fastest for TMA.
const ALIGNMENT: u64 = 128;

#[derive(Clone, Copy, Debug)]
pub(super) struct Transpose {
    pub slots: Slots,
    /// Slots, columns, heads and keys.
    pub shape: [usize; 4],
    schedule: Schedule,
}

impl Transpose {
    pub fn new(problem: &Problem, block_keys: usize) -> Result<Self> {
        let offsets = problem.offsets.map(|[_, keys]| [keys; 2]);
        let sizes = Sizes { seqlen_q: problem.sizes.seqlen_k, heads: problem.sizes.kv_heads, ..problem.sizes };
        let by_keys = Problem { sizes, offsets, ..*problem };
        let schedule = schedule::cut(&by_keys, block_keys, 0)?;
        let (slots, count) = Slots::new(problem.sizes.batch, problem.sizes.seqlen_k, offsets.is_some(), block_keys);
        // The heads of a token lie side by side, and so go together.
        let schedule = Schedule { last_group_pairs: schedule.pairs, ..schedule };
        Ok(Self { slots, shape: [count, problem.sizes.value_dim, problem.sizes.kv_heads, block_keys], schedule })
    }

    pub fn workspace_bytes(&self) -> u64 {
        self.shape.iter().fold(1, |bytes: u64, &extent| bytes.saturating_mul(extent as u64)).saturating_add(ALIGNMENT)
    }

    /// Returns the transposed values, whose address is 0 if there are none.
    pub fn launch(&self, problem: &Problem, workspace: u64, queue: &mut impl Queue) -> Result<Tensor> {
        let [slots, columns, _, keys] = self.shape.map(|extent| extent as u64);
        let address = if slots == 0 { 0 } else { workspace.next_multiple_of(ALIGNMENT) };
        let transposed =
            Tensor { address, row_stride: keys, batch_stride: columns * keys, head_stride: slots * columns * keys };
        let params =
            Params { schedule: self.schedule, v: problem.v, transposed, slots: self.slots, value_dim: columns as u32 };
        queue.launch(&KERNEL, self.schedule.tiles(), &params).map(|()| transposed)
    }
}
