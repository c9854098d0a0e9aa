//! Reads a tensor of floats in the type that it runs in.

use crate::failure::{Result, refuse};
use crate::tensors::{Elements, overflowing};
use crate::terminal::report::notice;
use ferroflash::DType;
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

/// A tensor of `dtype`, or one of f32 to round to it.
pub fn load(name: &str, tensor: &TensorView, dtype: DType, is_cache: bool) -> Result<Elements> {
    let values = if tensor.dtype() == Dtype::F32 {
        let wide = || tensor.data().par_chunks_exact(size_of::<f32>()).map(bytemuck::pod_read_unaligned::<f32>);
        if let Some(value) = overflowing(dtype, wide()) {
            refuse!("`{name}` holds {value:e}, which overflows {dtype}; expected values within that type's range");
        }
        notice(format_args!("note: `{name}` is f32, and is rounded to {dtype}"));
        Elements::rounded(dtype, wide())
    } else {
        Elements::from_bytes(dtype, tensor.data())
    };
    note_if_not_finite(name, &values, is_cache);
    Ok(values)
}

/// A cache's unused slots may hold NaN, so that gets no notice.
pub fn note_if_not_finite(name: &str, values: &Elements, is_cache: bool) {
    if !is_cache && values.widened().any(|value| !value.is_finite()) {
        notice(format_args!("note: `{name}` holds NaN or infinity; rows that depend on it will fail the check"));
    }
}
