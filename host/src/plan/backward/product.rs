//! The plain products that turn a panel into dQ, or into the columns that a sliced pass over keys has left.

use super::pass::{Common, Pass};
use super::split::Load;
use crate::Result;
use crate::plan::{kernel, schedule};
use crate::problem::{Limits, NARROW_DIM, Problem};
use crate::queue::Queue;
use ferroflash_kernels::backward::{self, Params, product};
use ferroflash_kernels::params::{Schedule, Tensor};
use ferroflash_kernels::variants::{PRODUCT_KERNELS, ProductKernel};

#[derive(Clone, Copy, Debug)]
pub(super) struct Product {
    pub kernel: &'static ProductKernel,
    /// Of all heads, with whole tiles.
    pub schedule: Schedule,
    load: Load,
}

impl Product {
    /// The one for the panels of a `pass`, if it fits the GPU. `load` is that of a pass over the same side.
    pub fn new(problem: &Problem, limits: &Limits, pass: &Pass, is_over_keys: bool, load: &Load) -> Option<Self> {
        let kernel = PRODUCT_KERNELS.iter().find(|product| {
            (product.kernel.family, product.format) == (pass.kernel.kernel.family, pass.kernel.format)
                && product.shape.is_over_keys == is_over_keys
                && product.shape.dim >= problem.sizes.head_dim.min(NARROW_DIM)
                && product.kernel.shared_bytes <= limits.shared_bytes_per_block
        })?;
        let own = if is_over_keys { schedule::transposed(problem) } else { *problem };
        let schedule = Schedule { ascends: is_over_keys.into(), ..schedule::cut(&own, kernel.shape.rows(), 0).ok()? };
        let resident = kernel::resident_ctas(&kernel.kernel, limits).into();
        Some(Self { kernel, schedule, load: Load { resident, ..*load } })
    }

    /// The time that it takes for so many (batch, head) `pairs`, if each tile is in so many `parts`.
    pub fn time(&self, pairs: u64, parts: u32) -> u64 {
        self.load.time_of(pairs * u64::from(self.schedule.pair_tiles), parts.into())
    }

    /// The scores that a multiprocessor works through in a `time`.
    pub fn scores(&self, time: u64) -> u128 {
        u128::from(time) * u128::from(self.kernel.shape.rows() as u64 * self.load.resident)
    }

    /// Queues dQ for the panel that a `pass` has filled with these `params`.
    pub fn launch_dq(&self, pass: &Pass, common: &Common, params: &Params, queue: &mut impl Queue) -> Result<()> {
        let Schedule { first_pair, pairs, run_pairs, .. } = params.schedule;
        let [first_pair, pairs, run_pairs] = [first_pair, pairs, run_pairs].map(|pairs| pairs * params.heads);
        let schedule = Schedule { first_pair, pairs, run_pairs, ..self.schedule };
        let whole = product::Params {
            streamed: common.forward.k,
            gradient: common.gradients.inputs[0],
            window: common.forward.window,
            ..of_pass(pass, params, schedule, 0)
        };
        let mut slices = (0..whole.columns).step_by(self.kernel.shape.dim);
        slices.try_for_each(|first| self.launch_from(first, &whole, 2, queue))
    }

    /// Queues the columns of its own gradient that a `pass` with these `params` has left.
    pub fn launch_rest(&self, pass: &Pass, params: &Params, queue: &mut impl Queue) -> Result<()> {
        let Schedule { first_pair, pairs, run_pairs, group, .. } = params.schedule;
        let schedule = Schedule { first_pair, pairs, run_pairs, group, ..self.schedule };
        let whole = of_pass(pass, params, schedule, usize::from(!pass.kernel.pass.computes_ds()));
        self.launch_from(backward::Pass::MOST_COLUMNS as u32, &whole, params.split.gradient_bytes(), queue)
    }

    /// Queues the columns from the `first` on, of a gradient whose numbers take so many `bytes`.
    fn launch_from(&self, first: u32, whole: &product::Params, bytes: u32, queue: &mut impl Queue) -> Result<()> {
        let from = |x: Tensor, bytes: u32| Tensor { address: x.address + u64::from(bytes * first), ..x };
        let (streamed, gradient) = (from(whole.streamed, 2), from(whole.gradient, bytes));
        let params = product::Params { streamed, gradient, columns: whole.columns - first, ..*whole };
        queue.launch(&self.kernel.kernel, params.schedule.tiles(), &params)
    }
}

/// The product for one of the gradients of a `pass`.
fn of_pass(pass: &Pass, params: &Params, schedule: Schedule, gradient: usize) -> product::Params {
    product::Params {
        panel: params.panel,
        streamed: params.streamed[gradient],
        gradient: params.gradients[gradient],
        split: params.split,
        schedule: Pass { sharing: None, ..*pass }.balanced(schedule),
        window: params.window,
        scale: params.scales[gradient],
        columns: params.dims[gradient],
        heads: params.heads,
    }
}
