//! The list of the kernels that multiply a stored dS or P by a tensor.

use super::{Family, Kernel};
use crate::arch::Format;
use crate::backward::product::Shape;

/// A kernel that computes a gradient from a panel.
#[derive(Debug)]
pub struct ProductKernel {
    pub kernel: Kernel,
    pub format: Format,
    pub shape: Shape,
}

/// Defines `PRODUCT_KERNELS` from lines of `name: element type, shape;`.
macro_rules! product_kernels {
    ($($name:ident: $element:ident, $shape:expr;)*) => {
        pub static PRODUCT_KERNELS: &[ProductKernel] = &[$($name::PRODUCT,)*];

        $(mod $name {
            use super::*;
            use crate::backward::product::{Config, Params, kernel};
            use crate::tile::{N, Storage, $element};

            const SHAPE: Shape = $shape;
            pub const PRODUCT: ProductKernel = ProductKernel { kernel: KERNEL, format: $element::FORMAT, shape: SHAPE };

            struct This;

            impl Config for This {
                const SHAPE: Shape = SHAPE;
                type Element = $element;
                type Dim = N<{ SHAPE.dim }>;
                type Block = N<{ SHAPE.block }>;
            }

            entry!($name(Params) = kernel::<This>;
                family: SHAPE.family, threads: 32 * SHAPE.warps, min_blocks: SHAPE.blocks,
                shared_bytes: SHAPE.shared_bytes(), purpose: crate::variants::Purpose::Product);
        })*
    };
}

const HOPPER_128: Shape = Shape {
    family: Family::Sm90,
    is_over_keys: false,
    dim: 128,
    block: 64,
    warps: 8,
    fragments: 2,
    stages: 4,
    blocks: 1,
};
const HOPPER_64: Shape = Shape { dim: 64, fragments: 1, blocks: 2, ..HOPPER_128 };
const HOPPER_192: Shape = Shape { dim: 192, fragments: 1, ..HOPPER_128 };
const HOPPER_256: Shape = Shape { dim: 256, ..HOPPER_192 };

const AMPERE_128: Shape = Shape {
    family: Family::Sm80,
    is_over_keys: false,
    dim: 128,
    block: 32,
    warps: 4,
    fragments: 2,
    stages: 4,
    blocks: 2,
};
const AMPERE_64: Shape = Shape { dim: 64, blocks: 3, ..AMPERE_128 };
const AMPERE_256: Shape = Shape { dim: 256, warps: 8, fragments: 1, blocks: 1, ..AMPERE_128 };

product_kernels! {
    sm90_bf16_d64_dq_from_ds: Bf16, HOPPER_64;
    sm90_bf16_d128_dq_from_ds: Bf16, HOPPER_128;
    sm90_bf16_d192_dq_from_ds: Bf16, HOPPER_192;
    sm90_bf16_d256_dq_from_ds: Bf16, HOPPER_256;
    sm90_bf16_d512_dkv_from_panel: Bf16, Shape { is_over_keys: true, ..HOPPER_256 };
    sm90_f16_d64_dq_from_ds: F16, HOPPER_64;
    sm90_f16_d128_dq_from_ds: F16, HOPPER_128;
    sm90_f16_d192_dq_from_ds: F16, HOPPER_192;
    sm90_f16_d256_dq_from_ds: F16, HOPPER_256;
    sm90_f16_d512_dkv_from_panel: F16, Shape { is_over_keys: true, ..HOPPER_256 };

    sm80_bf16_d64_dq_from_ds: Bf16, AMPERE_64;
    sm80_bf16_d128_dq_from_ds: Bf16, AMPERE_128;
    sm80_bf16_d256_dq_from_ds: Bf16, AMPERE_256;
    sm80_bf16_d512_dkv_from_panel: Bf16, Shape { is_over_keys: true, ..AMPERE_256 };
    sm80_f16_d64_dq_from_ds: F16, AMPERE_64;
    sm80_f16_d128_dq_from_ds: F16, AMPERE_128;
    sm80_f16_d256_dq_from_ds: F16, AMPERE_256;
    sm80_f16_d512_dkv_from_panel: F16, Shape { is_over_keys: true, ..AMPERE_256 };
}
