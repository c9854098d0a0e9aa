//! The list of the backward pass's kernels. Of those that suit a call, the first is the fastest.

use super::{Kernel, Masking};
use crate::arch::Format;
use crate::backward::Outputs::{All, Dk, DkAndDv, Dq, Dv};
use crate::backward::Pass;

/// One pass of the backward pass.
#[derive(Debug)]
pub struct BackwardKernel {
    pub kernel: Kernel,
    pub format: Format,
    pub pass: Pass,
}

/// Defines `BACKWARD_KERNELS` from lines of `name: algorithm, element type, purpose, pass;`.
macro_rules! backward_kernels {
    ($($(#[$meta:meta])* $name:ident: $algorithm:ident, $element:ident, $purpose:ident, $pass:expr;)*) => {
        pub static BACKWARD_KERNELS: &[BackwardKernel] = &[$($(#[$meta])* $name::BACKWARD,)*];

        $($(#[$meta])* mod $name {
            use super::*;
            use crate::backward::{Config, Params, $algorithm};
            use crate::tile::{N, Storage, $element};

            const PASS: Pass = $pass;
            pub const BACKWARD: BackwardKernel = BackwardKernel { kernel: KERNEL, format: $element::FORMAT, pass: PASS };

            struct This;

            impl Config for This {
                const PASS: Pass = PASS;
                type Element = $element;
                type Dim = N<{ PASS.dim }>;
                type ValueDim = N<{ PASS.value_dim }>;
                type Columns = N<{ PASS.columns()[0] }>;
                type ValueColumns = N<{ PASS.columns()[1] }>;
                type Block = N<{ PASS.block }>;
                type Rows = N<{ PASS.rows() }>;
            }

            entry!($name(Params) = $algorithm::kernel::<This>;
                family: $algorithm::FAMILY, threads: $algorithm::threads::<This>(), min_blocks: $algorithm::BLOCKS,
                shared_bytes: $algorithm::shared_bytes::<This>(), purpose: crate::variants::Purpose::$purpose);
        })*
    };
}

const HOPPER_64_DQ: Pass = Pass {
    outputs: Dq,
    has_options: false,
    masking: Masking::Window,
    dim: 64,
    value_dim: 64,
    block: 128,
    warps: 8,
    fragments: 1,
    stages: 4,
    stationary_stages: 2,
    preloads: 0,
};
const HOPPER_64_DKV: Pass = Pass { outputs: DkAndDv, ..HOPPER_64_DQ };
const HOPPER_64_DQ_OPTIONS: Pass = Pass { has_options: true, ..HOPPER_64_DQ };
const HOPPER_64_DKV_OPTIONS: Pass = Pass { outputs: DkAndDv, block: 128, ..HOPPER_64_DQ_OPTIONS };
const HOPPER_128_DQ: Pass =
    Pass { dim: 128, value_dim: 128, block: 96, stages: 3, stationary_stages: 1, ..HOPPER_64_DQ };
const HOPPER_128_DKV: Pass = Pass { outputs: DkAndDv, block: 80, ..HOPPER_128_DQ };
const HOPPER_128_DQ_OPTIONS: Pass = Pass { has_options: true, ..HOPPER_128_DQ };
const HOPPER_128_DKV_OPTIONS: Pass = Pass { outputs: DkAndDv, block: 64, stages: 4, ..HOPPER_128_DQ_OPTIONS };
const HOPPER_96_DQ: Pass = Pass { dim: 96, value_dim: 96, ..HOPPER_128_DQ_OPTIONS };
const HOPPER_96_DKV: Pass = Pass { outputs: DkAndDv, block: 80, ..HOPPER_96_DQ };
const HOPPER_64_ALL: Pass = Pass { outputs: All, stages: 3, stationary_stages: 1, preloads: 3, ..HOPPER_64_DQ };
const HOPPER_96_ALL: Pass = Pass { dim: 96, value_dim: 96, block: 64, preloads: 0, ..HOPPER_64_ALL };
const HOPPER_128_ALL: Pass = Pass { dim: 128, value_dim: 128, ..HOPPER_96_ALL };
const HOPPER_192_128_DQ: Pass = Pass { dim: 192, block: 64, ..HOPPER_128_DQ_OPTIONS };
const HOPPER_192_128_DK: Pass = Pass { outputs: Dk, ..HOPPER_192_128_DQ };
const HOPPER_192_128_DV: Pass = Pass { outputs: Dv, block: 80, ..HOPPER_192_128_DQ };
const HOPPER_256_DQ: Pass = Pass { dim: 256, value_dim: 256, block: 48, stages: 2, ..HOPPER_128_DQ_OPTIONS };
const HOPPER_256_DK: Pass = Pass { outputs: Dk, ..HOPPER_256_DQ };
const HOPPER_256_DV: Pass = Pass { outputs: Dv, stages: 3, ..HOPPER_256_DQ };
/// A tile's two tensors leave room for one warpgroup's rows.
const HOPPER_512_DQ: Pass = general(Pass { dim: 512, value_dim: 512, warps: 4, stages: 3, ..HOPPER_256_DQ }, 16);
const HOPPER_512_DK: Pass = Pass { outputs: Dk, ..HOPPER_512_DQ };
const HOPPER_512_DV: Pass = Pass { outputs: Dv, warps: 8, ..HOPPER_512_DQ };

const AMPERE_64_DQ: Pass =
    Pass { has_options: true, block: 64, warps: 4, fragments: 2, stages: 2, stationary_stages: 1, ..HOPPER_64_DQ };
const AMPERE_64_DKV: Pass = Pass { outputs: DkAndDv, block: 32, ..AMPERE_64_DQ };
const AMPERE_128_DQ: Pass = Pass { dim: 128, value_dim: 128, block: 32, ..AMPERE_64_DQ };
const AMPERE_128_DKV: Pass = Pass { outputs: DkAndDv, block: 64, fragments: 1, ..AMPERE_128_DQ };
const AMPERE_96_DQ: Pass = Pass { dim: 96, value_dim: 96, ..AMPERE_128_DQ };
const AMPERE_96_DKV: Pass = Pass { dim: 96, value_dim: 96, ..AMPERE_128_DKV };
const AMPERE_192_128_DQ: Pass = Pass { dim: 192, fragments: 1, ..AMPERE_128_DQ };
const AMPERE_192_128_DKV: Pass = Pass { outputs: DkAndDv, ..AMPERE_192_128_DQ };
const AMPERE_256_DQ: Pass = Pass { dim: 256, value_dim: 256, block: 16, fragments: 1, ..AMPERE_64_DQ };
const AMPERE_256_DK: Pass = Pass { outputs: Dk, ..AMPERE_256_DQ };
const AMPERE_256_DV: Pass = Pass { outputs: Dv, block: 32, ..AMPERE_256_DQ };
/// They fit the least shared memory of any GPU.
const AMPERE_512_DQ: Pass = Pass { warps: 2, stages: 1, ..HOPPER_512_DQ };
const AMPERE_512_DK: Pass = Pass { outputs: Dk, ..AMPERE_512_DQ };
const AMPERE_512_DV: Pass = Pass { outputs: Dv, warps: 4, ..AMPERE_512_DQ };

const fn masked(pass: Pass) -> Pass {
    Pass { masking: Masking::Custom, ..pass }
}

/// With every option, and blocks of so many rows.
const fn general(pass: Pass, block: usize) -> Pass {
    Pass { masking: Masking::Bias, has_options: true, stationary_stages: 1, block, ..pass }
}

backward_kernels! {
    sm90_bf16_d64_dq: hopper, Bf16, Product, HOPPER_64_DQ;
    sm90_bf16_d64_dkv: hopper, Bf16, Product, HOPPER_64_DKV;
    sm90_bf16_d64_dkv_options: hopper, Bf16, Product, HOPPER_64_DKV_OPTIONS;
    sm90_bf16_d64_dq_options: hopper, Bf16, Product, HOPPER_64_DQ_OPTIONS;
    sm90_bf16_d64_dqkv: hopper, Bf16, Product, HOPPER_64_ALL;
    sm90_bf16_d96_dq: hopper, Bf16, Product, HOPPER_96_DQ;
    sm90_bf16_d96_dkv: hopper, Bf16, Product, HOPPER_96_DKV;
    sm90_bf16_d96_dqkv: hopper, Bf16, Product, HOPPER_96_ALL;
    sm90_bf16_d128_dq: hopper, Bf16, Product, HOPPER_128_DQ;
    sm90_bf16_d128_dkv: hopper, Bf16, Product, HOPPER_128_DKV;
    sm90_bf16_d128_dkv_options: hopper, Bf16, Product, HOPPER_128_DKV_OPTIONS;
    sm90_bf16_d128_dq_options: hopper, Bf16, Product, HOPPER_128_DQ_OPTIONS;
    sm90_bf16_d128_dqkv: hopper, Bf16, Product, HOPPER_128_ALL;
    sm90_bf16_d192_128_dq: hopper, Bf16, Product, HOPPER_192_128_DQ;
    sm90_bf16_d192_128_dk: hopper, Bf16, Product, HOPPER_192_128_DK;
    sm90_bf16_d192_128_dv: hopper, Bf16, Product, HOPPER_192_128_DV;
    sm90_bf16_d256_dq: hopper, Bf16, Product, HOPPER_256_DQ;
    sm90_bf16_d256_dk: hopper, Bf16, Product, HOPPER_256_DK;
    sm90_bf16_d256_dv: hopper, Bf16, Product, HOPPER_256_DV;

    sm90_f16_d64_dq: hopper, F16, Product, HOPPER_64_DQ;
    sm90_f16_d64_dkv: hopper, F16, Product, HOPPER_64_DKV;
    sm90_f16_d64_dkv_options: hopper, F16, Product, HOPPER_64_DKV_OPTIONS;
    sm90_f16_d64_dq_options: hopper, F16, Product, HOPPER_64_DQ_OPTIONS;
    sm90_f16_d64_dqkv: hopper, F16, Product, HOPPER_64_ALL;
    sm90_f16_d96_dq: hopper, F16, Product, HOPPER_96_DQ;
    sm90_f16_d96_dkv: hopper, F16, Product, HOPPER_96_DKV;
    sm90_f16_d96_dqkv: hopper, F16, Product, HOPPER_96_ALL;
    sm90_f16_d128_dq: hopper, F16, Product, HOPPER_128_DQ;
    sm90_f16_d128_dkv: hopper, F16, Product, HOPPER_128_DKV;
    sm90_f16_d128_dkv_options: hopper, F16, Product, HOPPER_128_DKV_OPTIONS;
    sm90_f16_d128_dq_options: hopper, F16, Product, HOPPER_128_DQ_OPTIONS;
    sm90_f16_d128_dqkv: hopper, F16, Product, HOPPER_128_ALL;
    sm90_f16_d192_128_dq: hopper, F16, Product, HOPPER_192_128_DQ;
    sm90_f16_d192_128_dk: hopper, F16, Product, HOPPER_192_128_DK;
    sm90_f16_d192_128_dv: hopper, F16, Product, HOPPER_192_128_DV;
    sm90_f16_d256_dq: hopper, F16, Product, HOPPER_256_DQ;
    sm90_f16_d256_dk: hopper, F16, Product, HOPPER_256_DK;
    sm90_f16_d256_dv: hopper, F16, Product, HOPPER_256_DV;

    sm80_bf16_d64_dq: ampere, Bf16, Product, AMPERE_64_DQ;
    sm80_bf16_d64_dkv: ampere, Bf16, Product, AMPERE_64_DKV;
    sm80_bf16_d96_dq: ampere, Bf16, Product, AMPERE_96_DQ;
    sm80_bf16_d96_dkv: ampere, Bf16, Product, AMPERE_96_DKV;
    sm80_bf16_d128_dq: ampere, Bf16, Product, AMPERE_128_DQ;
    sm80_bf16_d128_dkv: ampere, Bf16, Product, AMPERE_128_DKV;
    sm80_bf16_d192_128_dq: ampere, Bf16, Product, AMPERE_192_128_DQ;
    sm80_bf16_d192_128_dkv: ampere, Bf16, Product, AMPERE_192_128_DKV;
    sm80_bf16_d256_dq: ampere, Bf16, Product, AMPERE_256_DQ;
    sm80_bf16_d256_dk: ampere, Bf16, Product, AMPERE_256_DK;
    sm80_bf16_d256_dv: ampere, Bf16, Product, AMPERE_256_DV;

    sm80_f16_d64_dq: ampere, F16, Product, AMPERE_64_DQ;
    sm80_f16_d64_dkv: ampere, F16, Product, AMPERE_64_DKV;
    sm80_f16_d96_dq: ampere, F16, Product, AMPERE_96_DQ;
    sm80_f16_d96_dkv: ampere, F16, Product, AMPERE_96_DKV;
    sm80_f16_d128_dq: ampere, F16, Product, AMPERE_128_DQ;
    sm80_f16_d128_dkv: ampere, F16, Product, AMPERE_128_DKV;
    sm80_f16_d192_128_dq: ampere, F16, Product, AMPERE_192_128_DQ;
    sm80_f16_d192_128_dkv: ampere, F16, Product, AMPERE_192_128_DKV;
    sm80_f16_d256_dq: ampere, F16, Product, AMPERE_256_DQ;
    sm80_f16_d256_dk: ampere, F16, Product, AMPERE_256_DK;
    sm80_f16_d256_dv: ampere, F16, Product, AMPERE_256_DV;

    sm90_bf16_d512_dq: hopper, Bf16, Product, HOPPER_512_DQ;
    sm90_bf16_d512_dk: hopper, Bf16, Product, HOPPER_512_DK;
    sm90_bf16_d512_dv: hopper, Bf16, Product, HOPPER_512_DV;
    sm80_bf16_d512_dq: ampere, Bf16, Product, AMPERE_512_DQ;
    sm80_bf16_d512_dk: ampere, Bf16, Product, AMPERE_512_DK;
    sm80_bf16_d512_dv: ampere, Bf16, Product, AMPERE_512_DV;
    sm90_f16_d512_dq: hopper, F16, Product, HOPPER_512_DQ;
    sm90_f16_d512_dk: hopper, F16, Product, HOPPER_512_DK;
    sm90_f16_d512_dv: hopper, F16, Product, HOPPER_512_DV;
    sm80_f16_d512_dq: ampere, F16, Product, AMPERE_512_DQ;
    sm80_f16_d512_dk: ampere, F16, Product, AMPERE_512_DK;
    sm80_f16_d512_dv: ampere, F16, Product, AMPERE_512_DV;

    sm90_bf16_d64_dq_masked: hopper, Bf16, Product, masked(HOPPER_64_DQ);
    sm90_bf16_d64_dkv_masked: hopper, Bf16, Product, masked(HOPPER_64_DKV);
    sm90_bf16_d128_dq_masked: hopper, Bf16, Product, masked(HOPPER_128_DQ);
    sm90_bf16_d128_dkv_masked: hopper, Bf16, Product, masked(Pass { block: 64, stages: 4, ..HOPPER_128_DKV });
    sm90_bf16_d64_dq_general: hopper, Bf16, Product, general(Pass { stages: 3, ..HOPPER_64_DQ }, 128);
    sm90_bf16_d64_dkv_general: hopper, Bf16, Product, general(Pass { stages: 3, ..HOPPER_64_DKV }, 96);
    sm90_bf16_d128_dq_general: hopper, Bf16, Product, general(HOPPER_128_DQ, 64);
    sm90_bf16_d128_dkv_general: hopper, Bf16, Product, general(HOPPER_128_DKV, 64);
    sm90_bf16_d256_dq_general: hopper, Bf16, Product, general(HOPPER_256_DQ, 32);
    sm90_bf16_d256_dk_general: hopper, Bf16, Product, general(HOPPER_256_DK, 32);
    sm90_bf16_d256_dv_general: hopper, Bf16, Product, general(HOPPER_256_DV, 32);
    sm80_bf16_d64_dq_general: ampere, Bf16, Product, general(AMPERE_64_DQ, 32);
    sm80_bf16_d64_dkv_general: ampere, Bf16, Product, general(Pass { fragments: 1, ..AMPERE_64_DKV }, 64);
    sm80_bf16_d128_dq_general: ampere, Bf16, Product, general(Pass { fragments: 1, ..AMPERE_128_DQ }, 32);
    sm80_bf16_d128_dkv_general: ampere, Bf16, Product, general(AMPERE_128_DKV, 32);
    sm80_bf16_d256_dq_general: ampere, Bf16, Product, general(AMPERE_256_DQ, 16);
    sm80_bf16_d256_dk_general: ampere, Bf16, Product, general(AMPERE_256_DK, 16);
    sm80_bf16_d256_dv_general: ampere, Bf16, Product, general(AMPERE_256_DV, 16);

    sm90_f16_d64_dq_masked: hopper, F16, Product, masked(HOPPER_64_DQ);
    sm90_f16_d64_dkv_masked: hopper, F16, Product, masked(HOPPER_64_DKV);
    sm90_f16_d128_dq_masked: hopper, F16, Product, masked(HOPPER_128_DQ);
    sm90_f16_d128_dkv_masked: hopper, F16, Product, masked(Pass { block: 64, stages: 4, ..HOPPER_128_DKV });
    sm90_f16_d64_dq_general: hopper, F16, Product, general(Pass { stages: 3, ..HOPPER_64_DQ }, 128);
    sm90_f16_d64_dkv_general: hopper, F16, Product, general(Pass { stages: 3, ..HOPPER_64_DKV }, 96);
    sm90_f16_d128_dq_general: hopper, F16, Product, general(HOPPER_128_DQ, 64);
    sm90_f16_d128_dkv_general: hopper, F16, Product, general(HOPPER_128_DKV, 64);
    sm90_f16_d256_dq_general: hopper, F16, Product, general(HOPPER_256_DQ, 32);
    sm90_f16_d256_dk_general: hopper, F16, Product, general(HOPPER_256_DK, 32);
    sm90_f16_d256_dv_general: hopper, F16, Product, general(HOPPER_256_DV, 32);
    sm80_f16_d64_dq_general: ampere, F16, Product, general(AMPERE_64_DQ, 32);
    sm80_f16_d64_dkv_general: ampere, F16, Product, general(Pass { fragments: 1, ..AMPERE_64_DKV }, 64);
    sm80_f16_d128_dq_general: ampere, F16, Product, general(Pass { fragments: 1, ..AMPERE_128_DQ }, 32);
    sm80_f16_d128_dkv_general: ampere, F16, Product, general(AMPERE_128_DKV, 32);
    sm80_f16_d256_dq_general: ampere, F16, Product, general(AMPERE_256_DQ, 16);
    sm80_f16_d256_dk_general: ampere, F16, Product, general(AMPERE_256_DK, 16);
    sm80_f16_d256_dv_general: ampere, F16, Product, general(AMPERE_256_DV, 16);

    #[cfg(feature = "experiments")]
    sm90_d128_dkv_b64: hopper, Bf16, Experiment, Pass { block: 64, stages: 4, ..HOPPER_128_DKV };
    #[cfg(feature = "experiments")]
    sm90_d256_dk_b32: hopper, Bf16, Experiment, Pass { block: 32, stages: 3, ..HOPPER_256_DK };
}
