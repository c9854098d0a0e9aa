//! Element types.

use float8::F8E4M3;
use half::{bf16, f16};
use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision: the type of the LSE, slopes, sinks, descales and perhaps a bias, not of queries, keys or values.
    F32,
    /// The type of offsets, lengths and page numbers.
    I32,
    /// The type of dropout's seed and offset.
    I64,
    /// FP8 with 3 fraction bits, up to 448 and without infinities: PyTorch's `float8_e4m3fn`. See [`fp8`](crate::fp8).
    E4m3,
    /// The type of a boolean mask: one byte, which is true unless it is 0. Its [`Element`] is `u8`.
    Bool,
}

impl DType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::E4m3 | Self::Bool => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// The largest relative error of rounding to this type: the `u` of the accuracy rule. 0 for integers.
    pub fn unit_roundoff(self) -> f64 {
        match self {
            Self::E4m3 => 0.5f64.powi(4),
            Self::F16 => 0.5f64.powi(11),
            Self::Bf16 => 0.5f64.powi(8),
            Self::F32 => 0.5f64.powi(24),
            Self::I32 | Self::I64 | Self::Bool => 0.0,
        }
    }

    /// `value`, rounded to nearest. The narrow types are reached through f32, as in a kernel, and e4m3 saturates.
    pub fn round(self, value: f64) -> f64 {
        match self {
            // `from_f64` drops low bits, and so takes some values near a tie for one.
            Self::F16 => f16::from_f32(value as f32).to_f64(),
            Self::Bf16 => bf16::from_f32(value as f32).to_f64(),
            Self::E4m3 => F8E4M3::from_f32(value as f32).to_f64(),
            Self::F32 => f64::from(value as f32),
            Self::I32 => f64::from(value.round_ties_even() as i32),
            Self::I64 => value.round_ties_even(),
            Self::Bool => f64::from(value != 0.0),
        }
    }

    /// The type of the output that the safe interface makes for queries of this type. Not a stable interface.
    #[doc(hidden)]
    pub fn output(self) -> Self {
        if self == Self::E4m3 { Self::Bf16 } else { self }
    }

    /// The elements stored in `bytes`, as [`Element::to_f32`] gives them.
    pub(crate) fn widen(self, bytes: &[u8], into: &mut [f32]) {
        fn each<T: Element>(bytes: &[u8], into: &mut [f32]) {
            for (value, element) in into.iter_mut().zip(bytes.chunks_exact(size_of::<T>())) {
                *value = bytemuck::pod_read_unaligned::<T>(element).to_f32();
            }
        }
        match self {
            Self::E4m3 => each::<F8E4M3>(bytes, into),
            Self::F16 => each::<f16>(bytes, into),
            Self::Bf16 => each::<bf16>(bytes, into),
            Self::F32 => each::<f32>(bytes, into),
            Self::I32 => each::<i32>(bytes, into),
            Self::I64 => each::<i64>(bytes, into),
            Self::Bool => each::<u8>(bytes, into),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::E4m3 => "e4m3",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::Bool => "bool",
        })
    }
}

/// The Rust type of a [`DType`].
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The tag of this type.
    const DTYPE: DType;
    /// Rounds to nearest.
    fn from_f32(value: f32) -> Self;
    /// Exact, but for integers beyond 2^24.
    fn to_f32(self) -> f32;
}

mod sealed {
    pub trait Sealed {}
}

/// A table is several times faster than the conversion.
static E4M3_VALUES: [f32; 256] = {
    let (mut values, mut bits) = ([0.0; 256], 0);
    while bits < 256 {
        values[bits] = F8E4M3::to_f32(&F8E4M3::from_bits(bits as u8));
        bits += 1;
    }
    values
};

macro_rules! element {
    ($type:ty, $dtype:ident, $narrow:expr, $widen:expr) => {
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            #[inline]
            fn from_f32(value: f32) -> Self {
                $narrow(value)
            }
            #[inline]
            fn to_f32(self) -> f32 {
                $widen(self)
            }
        }
    };
}
element!(F8E4M3, E4m3, F8E4M3::from_f32, |value: F8E4M3| E4M3_VALUES[usize::from(value.to_bits())]);
element!(f16, F16, f16::from_f32, f16::to_f32);
element!(bf16, Bf16, bf16::from_f32, bf16::to_f32);
element!(f32, F32, f32::from, f32::from);
element!(i32, I32, |value: f32| value.round_ties_even() as i32, |value| value as f32);
element!(i64, I64, |value: f32| value.round_ties_even() as i64, |value| value as f32);
element!(u8, Bool, |value: f32| u8::from(value != 0.0), |value: u8| f32::from(value != 0));

#[cfg(test)]
mod tests {
    use super::DType;

    #[test]
    fn a_value_just_above_a_tie_rounds_up() {
        for dtype in [DType::F16, DType::Bf16] {
            let u = dtype.unit_roundoff();
            assert_eq!(dtype.round(1.0 + u + f64::from(f32::EPSILON)), 1.0 + 2.0 * u);
        }
    }
}
