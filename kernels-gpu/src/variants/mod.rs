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
            use crate::config::Config;
            use crate::variants::{ForwardKernel, Role};

            const VARIANT: Variant = $variant;
            const _: () = VARIANT.check($algorithm::FAMILY, $element::FORMAT);
            pub const FORWARD: ForwardKernel =
                ForwardKernel { kernel: KERNEL, format: $element::FORMAT, role: Role::$role, variant: VARIANT };

            struct This;

            impl Config for This {
                const VARIANT: Variant = VARIANT;
                const IS_HOPPER: bool = matches!($algorithm::FAMILY, crate::kernel::Family::Sm90);
                type Element = $element;
                type HeadDim = N<{ VARIANT.head_dim }>;
                type ValueDim = N<{ VARIANT.value_dim }>;
                type Keys = N<{ VARIANT.keys }>;
                type FallbackKeys = N<{ VARIANT.fallback_keys($algorithm::FAMILY) }>;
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
mod products;
mod wide;

pub use crate::config::{Masking, MaxPolicy, Room, RowSum, Variant};
pub use crate::kernel::{Family, Kernel, Purpose};
pub use decoding::{DECODE_KERNELS, DecodeKernel};
pub use passes::{BACKWARD_KERNELS, BackwardKernel};
pub use products::{PRODUCT_KERNELS, ProductKernel};
pub use wide::{WIDE_KERNELS, WideKernel};

use crate::arch::Format;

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
    /// `auto`, for a dense batch without a window, where tiles of 192 rows save time.
    Long,
    /// `auto`, for a dense batch of short sequences.
    Short,
    /// `auto`, for tiles of few keys.
    FewKeys,
    /// `auto`, for few tiles of many keys.
    Split,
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
    let backward =
        BACKWARD_KERNELS.iter().map(|backward| &backward.kernel).chain(&crate::backward::preprocess::KERNELS);
    attention
        .chain(WIDE_KERNELS.iter().map(|wide| &wide.kernel))
        .chain(&crate::wide::combine::KERNELS)
        .chain(backward)
        .chain(PRODUCT_KERNELS.iter().map(|product| &product.kernel))
        .chain(&crate::backward::combine::KERNELS)
        .chain(&crate::backward::dq_sums::KERNELS)
        .chain(&crate::backward::dbias::KERNELS)
        .chain(crate::prepare::KERNELS)
        .chain(&crate::append::KERNELS)
        .chain(&crate::append::slots::KERNELS)
        .chain([&crate::transpose::KERNEL])
        .chain(&crate::merge::KERNELS)
}
