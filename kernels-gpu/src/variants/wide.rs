//! The list of wide kernels.

use super::{Family, Kernel};
use crate::arch::Format;
use crate::wide::Shape;

/// A wide kernel. It takes keys and values of the queries' type, or of e4m3.
#[derive(Debug)]
pub struct WideKernel {
    pub kernel: Kernel,
    pub format: Format,
    pub shape: Shape,
}

/// Defines `WIDE_KERNELS` from lines of `name: algorithm, element type, shape;`.
macro_rules! wide_kernels {
    ($($name:ident: $algorithm:ident, $element:ident, $shape:expr;)*) => {
        /// Of those that suit a call, the first is the fastest.
        pub static WIDE_KERNELS: &[WideKernel] = &[$($name::WIDE,)*];

        $(mod $name {
            use super::*;
            use crate::tile::{N, Storage, $element};
            use crate::wide::{Config, Params, $algorithm};

            const SHAPE: Shape = $shape;
            pub const WIDE: WideKernel = WideKernel { kernel: KERNEL, format: $element::FORMAT, shape: SHAPE };

            struct This;

            impl Config for This {
                const SHAPE: Shape = SHAPE;
                type Element = $element;
                type Dim = N<{ SHAPE.dim }>;
                type Columns = N<{ SHAPE.columns() }>;
                type Keys = N<{ SHAPE.keys }>;
                type HalfKeys = N<{ SHAPE.keys / 2 }>;
                type Rows = N<{ SHAPE.rows() }>;
            }

            entry!($name(Params) = $algorithm::kernel::<This>;
                family: SHAPE.family, threads: $algorithm::threads::<This>(), min_blocks: $algorithm::BLOCKS,
                shared_bytes: $algorithm::shared_bytes::<This>(), purpose: crate::variants::Purpose::Product);
        })*
    };
}

const HOPPER_64: Shape =
    Shape { family: Family::Sm90, dim: 64, is_mla: false, keys: 128, stages: 4, is_general: false };
const HOPPER_128: Shape = Shape { dim: 128, stages: 3, ..HOPPER_64 };
const HOPPER_256: Shape = Shape { dim: 256, keys: 64, stages: 2, ..HOPPER_64 };
const HOPPER_512: Shape = Shape { dim: 512, keys: 32, ..HOPPER_256 };
const HOPPER_MLA: Shape = Shape { is_mla: true, keys: 64, ..HOPPER_512 };

const AMPERE_512: Shape = general(Shape { family: Family::Sm80, keys: 16, ..HOPPER_512 });
const AMPERE_MLA: Shape = Shape { is_mla: true, ..AMPERE_512 };

const fn general(shape: Shape) -> Shape {
    Shape { is_general: true, ..shape }
}

wide_kernels! {
    sm90_wide_bf16_d64: hopper, Bf16, HOPPER_64;
    sm90_wide_bf16_d128: hopper, Bf16, HOPPER_128;
    sm90_wide_bf16_d256: hopper, Bf16, HOPPER_256;
    sm90_wide_bf16_d512: hopper, Bf16, HOPPER_512;
    sm90_wide_bf16_mla: hopper, Bf16, HOPPER_MLA;
    sm90_wide_bf16_d512_general: hopper, Bf16, general(HOPPER_512);
    sm90_wide_bf16_mla_general: hopper, Bf16, general(Shape { keys: 32, stages: 4, ..HOPPER_MLA });
    sm80_wide_bf16_d512: ampere, Bf16, AMPERE_512;
    sm80_wide_bf16_mla: ampere, Bf16, AMPERE_MLA;

    sm90_wide_f16_d64: hopper, F16, HOPPER_64;
    sm90_wide_f16_d128: hopper, F16, HOPPER_128;
    sm90_wide_f16_d256: hopper, F16, HOPPER_256;
    sm90_wide_f16_d512: hopper, F16, HOPPER_512;
    sm90_wide_f16_mla: hopper, F16, HOPPER_MLA;
    sm90_wide_f16_d512_general: hopper, F16, general(HOPPER_512);
    sm90_wide_f16_mla_general: hopper, F16, general(Shape { keys: 32, stages: 4, ..HOPPER_MLA });
    sm80_wide_f16_d512: ampere, F16, AMPERE_512;
    sm80_wide_f16_mla: ampere, F16, AMPERE_MLA;
}
