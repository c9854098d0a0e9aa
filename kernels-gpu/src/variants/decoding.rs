//! The list of decoding kernels.

use super::{Family, Kernel, Masking};
use crate::arch::Format;

/// A decoding kernel.
#[derive(Debug)]
pub struct DecodeKernel {
    pub kernel: Kernel,
    /// Of the queries and the output.
    pub format: Format,
    /// Of the keys and values.
    pub cached: Format,
    /// The widest queries, keys and values.
    pub dim: usize,
    /// Keys in a block.
    pub keys: usize,
    /// `Window`, or `Bias`.
    pub masking: Masking,
}

/// Defines `DECODE_KERNELS` from lines of `name: family, type of the queries, type of the cache, dim, keys in a block,
/// keys in a step, masking, warps if not 4;`.
macro_rules! decode_kernels {
    ($($name:ident: $family:ident, $element:ident, $cached:ident, $dim:literal, $keys:literal, $step:literal, $masking:ident $(, $warps:literal)?;)*) => {
        /// Narrowest first.
        pub static DECODE_KERNELS: &[DecodeKernel] = &[$($name::DECODE,)*];

        $(mod $name {
            use super::*;
            use crate::decode;
            use crate::tile::{self, N, Storage};

            pub const DECODE: DecodeKernel = DecodeKernel {
                kernel: KERNEL, format: tile::$element::FORMAT, cached: tile::$cached::FORMAT, dim: $dim, keys: $keys,
                masking: Masking::$masking,
            };

            struct This;

            impl decode::Config for This {
                const FAMILY: Family = Family::$family;
                const WARPS: u32 = [$($warps,)? 4][0];
                const IS_CUSTOM: bool = Masking::$masking.is_custom();
                type Element = tile::$element;
                type Cached = tile::$cached;
                type Dim = N<$dim>;
                type Keys = N<$keys>;
                type Step = N<$step>;
            }

            entry!($name(decode::Params) = decode::kernel::<This>;
                family: Family::$family, threads: <This as decode::Config>::THREADS,
                min_blocks: 8 / <This as decode::Config>::WARPS,
                shared_bytes: decode::shared_bytes::<This>(), purpose: crate::variants::Purpose::Product);
        })*
    };
}

decode_kernels! {
    sm90_decode_bf16_d64: Sm90, Bf16, Bf16, 64, 128, 16, Window;
    sm90_decode_bf16_d128: Sm90, Bf16, Bf16, 128, 64, 16, Window;
    sm90_decode_bf16_d256: Sm90, Bf16, Bf16, 256, 32, 16, Window;
    sm90_decode_f16_d64: Sm90, F16, F16, 64, 128, 16, Window;
    sm90_decode_f16_d128: Sm90, F16, F16, 128, 64, 16, Window;
    sm90_decode_f16_d256: Sm90, F16, F16, 256, 32, 16, Window;
    sm90_decode_bf16_d64_8_warps: Sm90, Bf16, Bf16, 64, 256, 16, Window, 8;
    sm90_decode_bf16_d128_8_warps: Sm90, Bf16, Bf16, 128, 128, 16, Window, 8;
    sm90_decode_f16_d64_8_warps: Sm90, F16, F16, 64, 256, 16, Window, 8;
    sm90_decode_f16_d128_8_warps: Sm90, F16, F16, 128, 128, 16, Window, 8;
    sm80_decode_bf16_d64: Sm80, Bf16, Bf16, 64, 128, 16, Window;
    sm80_decode_bf16_d128: Sm80, Bf16, Bf16, 128, 64, 16, Window;
    sm80_decode_bf16_d256: Sm80, Bf16, Bf16, 256, 32, 16, Window;
    sm80_decode_f16_d64: Sm80, F16, F16, 64, 128, 16, Window;
    sm80_decode_f16_d128: Sm80, F16, F16, 128, 64, 16, Window;
    sm80_decode_f16_d256: Sm80, F16, F16, 256, 32, 16, Window;

    sm90_decode_bf16_e4m3_d64: Sm90, Bf16, E4m3, 64, 128, 32, Window;
    sm90_decode_bf16_e4m3_d128: Sm90, Bf16, E4m3, 128, 128, 32, Window;
    sm90_decode_bf16_e4m3_d256: Sm90, Bf16, E4m3, 256, 64, 16, Window;
    sm90_decode_f16_e4m3_d64: Sm90, F16, E4m3, 64, 128, 32, Window;
    sm90_decode_f16_e4m3_d128: Sm90, F16, E4m3, 128, 128, 32, Window;
    sm90_decode_f16_e4m3_d256: Sm90, F16, E4m3, 256, 64, 16, Window;
    sm80_decode_bf16_e4m3_d64: Sm80, Bf16, E4m3, 64, 128, 32, Window;
    sm80_decode_bf16_e4m3_d128: Sm80, Bf16, E4m3, 128, 128, 32, Window;
    sm80_decode_bf16_e4m3_d256: Sm80, Bf16, E4m3, 256, 64, 16, Window;
    sm80_decode_f16_e4m3_d64: Sm80, F16, E4m3, 64, 128, 32, Window;
    sm80_decode_f16_e4m3_d128: Sm80, F16, E4m3, 128, 128, 32, Window;
    sm80_decode_f16_e4m3_d256: Sm80, F16, E4m3, 256, 64, 16, Window;

    sm90_decode_bf16_d64_general: Sm90, Bf16, Bf16, 64, 128, 16, Bias;
    sm90_decode_bf16_d128_general: Sm90, Bf16, Bf16, 128, 64, 16, Bias;
    sm90_decode_bf16_d256_general: Sm90, Bf16, Bf16, 256, 32, 16, Bias;
    sm90_decode_f16_d64_general: Sm90, F16, F16, 64, 128, 16, Bias;
    sm90_decode_f16_d128_general: Sm90, F16, F16, 128, 64, 16, Bias;
    sm90_decode_f16_d256_general: Sm90, F16, F16, 256, 32, 16, Bias;
    sm80_decode_bf16_d64_general: Sm80, Bf16, Bf16, 64, 128, 16, Bias;
    sm80_decode_bf16_d128_general: Sm80, Bf16, Bf16, 128, 64, 16, Bias;
    sm80_decode_bf16_d256_general: Sm80, Bf16, Bf16, 256, 32, 16, Bias;
    sm80_decode_f16_d64_general: Sm80, F16, F16, 64, 128, 16, Bias;
    sm80_decode_f16_d128_general: Sm80, F16, F16, 128, 64, 16, Bias;
    sm80_decode_f16_d256_general: Sm80, F16, F16, 256, 32, 16, Bias;

    sm90_decode_bf16_e4m3_d64_general: Sm90, Bf16, E4m3, 64, 128, 32, Bias;
    sm90_decode_bf16_e4m3_d128_general: Sm90, Bf16, E4m3, 128, 128, 32, Bias;
    sm90_decode_bf16_e4m3_d256_general: Sm90, Bf16, E4m3, 256, 64, 16, Bias;
    sm90_decode_f16_e4m3_d64_general: Sm90, F16, E4m3, 64, 128, 32, Bias;
    sm90_decode_f16_e4m3_d128_general: Sm90, F16, E4m3, 128, 128, 32, Bias;
    sm90_decode_f16_e4m3_d256_general: Sm90, F16, E4m3, 256, 64, 16, Bias;
    sm80_decode_bf16_e4m3_d64_general: Sm80, Bf16, E4m3, 64, 128, 32, Bias;
    sm80_decode_bf16_e4m3_d128_general: Sm80, Bf16, E4m3, 128, 128, 32, Bias;
    sm80_decode_bf16_e4m3_d256_general: Sm80, Bf16, E4m3, 256, 64, 16, Bias;
    sm80_decode_f16_e4m3_d64_general: Sm80, F16, E4m3, 64, 128, 32, Bias;
    sm80_decode_f16_e4m3_d128_general: Sm80, F16, E4m3, 128, 128, 32, Bias;
    sm80_decode_f16_e4m3_d256_general: Sm80, F16, E4m3, 256, 64, 16, Bias;
}
