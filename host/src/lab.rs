//! What the ablation, the tuning sweep and the fallback's tests need to know of the kernels. Not a stable interface.

pub use crate::plan::REDONE_WORD;

use crate::raw::Workspace;
use crate::{Arch, Attention, DType, Device, Overrides, Plan, Result, Tensor};
use ferroflash_kernels::arch::Format;
use ferroflash_kernels::variants::{self, ForwardKernel, Purpose, RowSum, Variant};
pub use ferroflash_kernels::variants::{Masking, MaxPolicy, Role};

/// A forward kernel of this build.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(&'static ForwardKernel);

/// The forward kernels of this build.
pub fn kernels() -> impl Iterator<Item = Kernel> {
    variants::forward().map(Kernel)
}

/// The names of this build's backward kernels that run only when [`Overrides::kernel`] asks for one, in place of the
/// shipped pass that computes the same gradients.
pub fn backward_experiments() -> impl Iterator<Item = &'static str> {
    let kernels = variants::BACKWARD_KERNELS.iter().map(|backward| &backward.kernel);
    kernels.filter(|kernel| kernel.purpose == Purpose::Experiment).map(|kernel| kernel.name)
}

/// The type that a kernel's format stands for.
pub fn dtype(format: Format) -> DType {
    match format {
        Format::F16 => DType::F16,
        Format::Bf16 => DType::Bf16,
        Format::E4m3 => DType::E4m3,
    }
}

impl Kernel {
    /// The kernel that a plan runs, unless it only decodes.
    pub fn of(plan: &Plan) -> Option<Self> {
        plan.forward().map(Self)
    }

    /// The name that [`Overrides::kernel`] takes.
    pub fn name(self) -> &'static str {
        self.0.kernel.name
    }

    /// The family.
    pub fn arch(self) -> Arch {
        Arch::of(self.0.kernel.family)
    }

    /// The type of the inputs.
    pub fn dtype(self) -> DType {
        dtype(self.0.format)
    }

    /// What asks for it.
    pub fn role(self) -> Role {
        self.0.role
    }

    /// Its compile-time choices.
    pub fn variant(self) -> Variant {
        self.0.variant
    }

    /// Whether the two have the same tiles and ping-pong, so that their softmax is what sets them apart.
    pub fn has_tiles_of(self, other: Self) -> bool {
        let tiles = |kernel: Self| {
            let Variant {
                head_dim,
                value_dim,
                keys,
                warps,
                fragments,
                holds_queries,
                drops,
                masking,
                has_ping_pong,
                ..
            } = kernel.variant();
            let sizes = ([head_dim, value_dim, keys, fragments], warps);
            (kernel.arch(), kernel.dtype(), sizes, masking, [holds_queries, drops, has_ping_pong])
        };
        tiles(self) == tiles(other)
    }

    /// Whether scores or outputs pass through tf32.
    pub fn cuts_to_tf32(self) -> bool {
        self.0.variant.tensor_scale + self.0.variant.tensor_rescale > 0
    }

    /// Whether it keeps the ordinary accuracy rule on every input.
    pub fn keeps_rule(self) -> bool {
        let Variant { max, row_sum, .. } = self.variant();
        !self.cuts_to_tf32() && (max == MaxPolicy::Exact || row_sum != RowSum::Vector)
    }

    /// The steps of its softmax, in words.
    pub fn steps(self) -> String {
        let Variant { max, row_sum, tensor_scale, tensor_rescale, .. } = self.variant();
        let max = match max {
            MaxPolicy::Exact => "exact",
            MaxPolicy::Conditional => "conditional",
            MaxPolicy::Speculative => "speculative",
            MaxPolicy::Group => "group",
        };
        let sum = match row_sum {
            RowSum::Vector => "vector",
            RowSum::Rounded => "rounded vector",
            RowSum::Product => "MMA",
            RowSum::Widened => "widened PV",
        };
        let shares = [(tensor_scale, "MMA scale"), (tensor_rescale, "MMA rescale")];
        let shares = shares.iter().filter(|(share, _)| *share > 0).map(|(share, step)| format!(", {share}/16 {step}"));
        format!("{max} max, {sum} sum{}", shares.collect::<String>())
    }
}

/// Runs a forward pass, and returns the number of rows that the fallback computed again.
pub fn redone_rows(device: &Device, call: Attention) -> Result<usize> {
    let call = call.options(call.options.overrides(Overrides { counts_redone: true, ..call.options.overrides }));
    let (plan, sizes) = (device.plan(&call)?, call.sizes()?);
    // The decoding kernel has no fallback, and no counter.
    if plan.forward().is_none() {
        return Ok(0);
    }
    let bytes = plan.workspace_bytes();
    let out = Tensor::zeros(device, sizes.dtype.output(), &sizes.out())?;
    let counters = Tensor::zeros(device, DType::F32, &[bytes.div_ceil(size_of::<u32>())])?;
    let call = call.on(device, out.as_raw(), None)?;
    // SAFETY: planning checked that the borrowed inputs are this device's. The output and the workspace are new, and
    // reading or dropping them is ordered after the device's stream.
    unsafe { device.engine().forward(&call, Workspace::new(counters.as_raw().address(), bytes), device.stream()) }?;
    Ok(counters.to_vec::<f32>()?[REDONE_WORD].to_bits() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ablation_sets_each_tensor_kernel_of_hopper_beside_a_vector_one() {
        let plain = kernels().filter(|kernel| !kernel.variant().masking.is_custom());
        for tensor in plain.filter(|kernel| (kernel.arch(), kernel.role()) == (Arch::Sm90, Role::Tensor)) {
            let twins = kernels().filter(|kernel| kernel.role() == Role::Vector && kernel.has_tiles_of(tensor));
            assert_eq!(twins.count(), 1, "{}", tensor.name());
        }
    }
}
