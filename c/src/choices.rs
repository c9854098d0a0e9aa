//! Enumerations and flags. They are plain integers, since C may pass any value.

use crate::status::{Result, invalid};

/// 0 or 1.
pub type Flag = u32;

/// A family of kernels.
pub type Arch = u32;
/// The fastest family that the device runs.
pub const FERROFLASH_ARCH_AUTO: Arch = 0;
/// Ampere's instructions.
pub const FERROFLASH_ARCH_SM80: Arch = 80;
/// Hopper's instructions.
pub const FERROFLASH_ARCH_SM90: Arch = 90;

/// Where the softmax's arithmetic runs.
pub type Softmax = u32;
/// The fastest mode that keeps the accuracy rule.
pub const FERROFLASH_SOFTMAX_AUTO: Softmax = 0;
/// All of it on the vector units.
pub const FERROFLASH_SOFTMAX_VECTOR: Softmax = 1;
/// The row sums on the tensor cores.
pub const FERROFLASH_SOFTMAX_TENSOR: Softmax = 2;
/// The row sums on the tensor cores, and on sm80 also a share of the scaling and rescaling.
pub const FERROFLASH_SOFTMAX_TENSOR_FULL: Softmax = 3;

/// The meaning of `value`, from a list of `CONSTANT => meaning`. A refusal lists the constants.
macro_rules! choose {
    ($name:expr, $value:expr, $($constant:ident => $meaning:expr),+ $(,)?) => {
        match $value {
            $($constant => Ok($meaning),)+
            other => Err($crate::status::invalid($name, other, [$(stringify!($constant)),+].join(", "))),
        }
    };
}
pub(crate) use choose;

pub(crate) fn flag(name: &str, value: Flag) -> Result<bool> {
    if value <= 1 { Ok(value == 1) } else { Err(invalid(name, value, "0 or 1")) }
}

pub(crate) fn arch(value: Arch) -> Result<ferroflash::Arch> {
    choose!("arch", value,
        FERROFLASH_ARCH_AUTO => ferroflash::Arch::Auto,
        FERROFLASH_ARCH_SM80 => ferroflash::Arch::Sm80,
        FERROFLASH_ARCH_SM90 => ferroflash::Arch::Sm90,
    )
}

pub(crate) fn softmax(value: Softmax) -> Result<ferroflash::Softmax> {
    choose!("softmax", value,
        FERROFLASH_SOFTMAX_AUTO => ferroflash::Softmax::Auto,
        FERROFLASH_SOFTMAX_VECTOR => ferroflash::Softmax::Vector,
        FERROFLASH_SOFTMAX_TENSOR => ferroflash::Softmax::Tensor,
        FERROFLASH_SOFTMAX_TENSOR_FULL => ferroflash::Softmax::TensorFull,
    )
}
