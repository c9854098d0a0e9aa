//! The numbers of one input, on the host.

use ferroflash::float8::F8E4M3;
use ferroflash::{DType, Element, random};
use half::{bf16, f16};
use rayon::prelude::*;

/// The descale of seeded e4m3 inputs. It puts 448 at 5.6 deviations, as quantising a large tensor would.
pub const SEEDED_DESCALE: f32 = 1.0 / 80.0;

#[derive(Clone)]
pub enum Elements {
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
    E4m3(Vec<F8E4M3>),
}

/// Evaluates `$body` with the vector of whichever type.
macro_rules! with_values {
    ($elements:expr, $values:ident => $body:expr) => {
        match $elements {
            Elements::F16($values) => $body,
            Elements::Bf16($values) => $body,
            Elements::E4m3($values) => $body,
        }
    };
}
pub(crate) use with_values;

impl Elements {
    /// Draws from N(0, 1). Those in e4m3 are the bf16 ones, quantised by [`SEEDED_DESCALE`].
    pub fn normal(dtype: DType, len: usize, seed: u64) -> Self {
        match dtype {
            DType::F16 => Self::F16(random::normal(len, seed)),
            DType::E4m3 => {
                let quantise = |bits| F8E4M3::from_f32(bf16::from_bits(bits).to_f32() / SEEDED_DESCALE);
                let (table, draws) = (Vec::from_iter((0..=u16::MAX).map(quantise)), random::normal::<bf16>(len, seed));
                Self::E4m3(draws.into_par_iter().map(|draw| table[usize::from(draw.to_bits())]).collect())
            }
            _ => Self::Bf16(random::normal(len, seed)),
        }
    }

    pub fn rounded(dtype: DType, values: impl ParallelIterator<Item = f32>) -> Self {
        match dtype {
            DType::F16 => Self::F16(values.map(f16::from_f32).collect()),
            DType::E4m3 => Self::E4m3(values.map(F8E4M3::from_f32).collect()),
            _ => Self::Bf16(values.map(bf16::from_f32).collect()),
        }
    }

    pub fn from_bytes(dtype: DType, bytes: &[u8]) -> Self {
        match dtype {
            DType::F16 => Self::F16(bytemuck::pod_collect_to_vec(bytes)),
            DType::E4m3 => Self::E4m3(bytemuck::pod_collect_to_vec(bytes)),
            _ => Self::Bf16(bytemuck::pod_collect_to_vec(bytes)),
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::F16(_) => DType::F16,
            Self::Bf16(_) => DType::Bf16,
            Self::E4m3(_) => DType::E4m3,
        }
    }

    pub fn len(&self) -> usize {
        with_values!(self, values => values.len())
    }

    pub fn bytes(&self) -> &[u8] {
        with_values!(self, values => bytemuck::cast_slice(values))
    }

    pub fn widened(&self) -> impl IndexedParallelIterator<Item = f32> + Clone {
        (0..self.len()).into_par_iter().map(move |index| with_values!(self, values => Element::to_f32(values[index])))
    }
}

/// The first finite value that rounding to `dtype` would make infinite.
pub fn overflowing(dtype: DType, values: impl ParallelIterator<Item = f32>) -> Option<f32> {
    values.find_first(|&x| x.is_finite() && !dtype.round(x.into()).is_finite())
}
