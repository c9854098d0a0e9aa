//! What is compiled, and what the host needs to know of it.

/// Defines `KERNELS` from lines of `name: algorithm, element type, role, variant;`.
macro_rules! forward_kernels {
    ($($name:ident: $algorithm:ident, $element:ident, $role:ident, $variant:expr;)*) => {
        pub static KERNELS: &[super::ForwardKernel] = &[$($name::FORWARD,)*];

        $(mod $name {
            use super::*;
            use crate::forward::$algorithm;
            use crate::params::Mapped;
            use crate::tile::{N, Storage, $element};
            use crate::variants::{Config, ForwardKernel, Role};

            const VARIANT: Variant = $variant;
            pub const FORWARD: ForwardKernel =
                ForwardKernel { kernel: KERNEL, format: $element::FORMAT, role: Role::$role, variant: VARIANT };

            struct This;

            impl Config for This {
                const VARIANT: Variant = VARIANT;
                type Element = $element;
                type HeadDim = N<{ VARIANT.head_dim }>;
                type ValueDim = N<{ VARIANT.value_dim }>;
                type Keys = N<{ VARIANT.keys }>;
                type Queries = N<{ VARIANT.queries() }>;
            }

            #[inline]
            unsafe fn run(params: &Mapped, address: u64) {
                $algorithm::kernel::<This>(&params.forward, address)
            }

            entry!($name(Mapped) = run;
                family: $algorithm::FAMILY, threads: $algorithm::threads::<This>(), min_blocks: VARIANT.blocks,
                shared_bytes: $algorithm::shared_bytes::<This>(), purpose: Role::$role.purpose());
        })*
    };
}

mod decoding;
#[cfg(feature = "experiments")]
mod experiments;
mod list;
mod passes;
mod variant;

pub use decoding::{DECODE_KERNELS, DecodeKernel};
pub use passes::{BACKWARD_KERNELS, BackwardKernel};
pub(crate) use variant::{Config, is_among};
pub use variant::{Reference, RowSum, Variant};

use crate::arch::Format;

/// The instructions that a kernel is written in, by the first GPUs that have them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Sm80 = 80,
    Sm90 = 90,
}

/// Why a kernel is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Product = 0,
    /// Only for measurements; built with the `experiments` feature.
    Experiment = 1,
    /// Compares the emulator with the GPU.
    Test = 2,
}

/// An entry point and how to launch it. It takes one parameter struct by value.
#[derive(Debug)]
pub struct Kernel {
    pub name: &'static str,
    pub family: Family,
    pub threads: u32,
    /// How many blocks must fit in a multiprocessor's registers.
    pub min_blocks: u32,
    pub shared_bytes: u32,
    pub purpose: Purpose,
    /// One thread's body on the emulator; it takes a pointer to the parameter struct.
    pub emulate: Option<unsafe fn(*const u8)>,
}

/// What asks for a forward kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The softmax mode of this name.
    Vector,
    /// The softmax mode of this name, and `auto` where that has no kernel of its own.
    Tensor,
    /// The softmax mode of this name.
    TensorFull,
    /// `auto`, where another combination is faster than `tensor`.
    Auto,
    /// `auto`, for a dense batch of long sequences without a window.
    Long,
    /// `auto`, for a dense batch of short sequences.
    Short,
    /// The ablation: it has the tiles of the `vector` kernel.
    Ablation,
    /// The tuning sweep.
    Candidate,
}

impl Role {
    const fn purpose(self) -> Purpose {
        if matches!(self, Self::Ablation | Self::Candidate) { Purpose::Experiment } else { Purpose::Product }
    }
}

/// A forward kernel.
#[derive(Debug)]
pub struct ForwardKernel {
    pub kernel: Kernel,
    pub format: Format,
    pub role: Role,
    pub variant: Variant,
}

/// The forward kernels of this build.
pub fn forward() -> impl Iterator<Item = &'static ForwardKernel> + Clone {
    let kernels = list::KERNELS.iter();
    #[cfg(feature = "experiments")]
    let kernels = kernels.chain(experiments::KERNELS);
    kernels
}

/// Every kernel of this build.
pub fn all() -> impl Iterator<Item = &'static Kernel> {
    let attention = forward().map(|forward| &forward.kernel).chain(DECODE_KERNELS.iter().map(|decode| &decode.kernel));
    let backward = BACKWARD_KERNELS.iter().map(|backward| &backward.kernel).chain(&crate::backward::rows::KERNELS);
    attention
        .chain(backward)
        .chain(&crate::append::KERNELS)
        .chain([&crate::transpose::KERNEL])
        .chain(&crate::merge::KERNELS)
}
