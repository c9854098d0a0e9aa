//! A tensor, as C describes it.

use crate::choices::choose;
use crate::status::{Result, invalid};
use ferroflash::{DType, raw::View};
use std::ffi::c_void;

/// The type of a tensor's elements.
pub type Dtype = u32;
/// IEEE half precision.
pub const FERROFLASH_F16: Dtype = 1;
/// bfloat16.
pub const FERROFLASH_BF16: Dtype = 2;
/// `float`.
pub const FERROFLASH_F32: Dtype = 3;
/// `int32_t`.
pub const FERROFLASH_I32: Dtype = 4;
/// `int64_t`.
pub const FERROFLASH_I64: Dtype = 5;
/// FP8 with 3 fraction bits and no infinities: `__nv_fp8_e4m3`.
pub const FERROFLASH_E4M3: Dtype = 6;
/// One byte, which is true unless it is 0.
pub const FERROFLASH_BOOL: Dtype = 7;

/// Where a tensor's elements lie. It owns nothing, and never grows. One that is all zeros is absent.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tensor {
    /// The first element: a device address, or on the emulator a host address.
    pub data: *mut c_void,
    pub dtype: Dtype,
    /// The number of axes, 1 to 4. Only so many extents and strides are read.
    pub rank: u32,
    pub shape: [i64; 4],
    /// 0 or 1. Without it the tensor is row-major and has no gaps.
    pub has_strides: u64,
    /// In elements. They need `has_strides`.
    pub strides: [i64; 4],
}

impl Tensor {
    /// A contiguous one of up to four axes, with a null address.
    pub(crate) fn unallocated(dtype: Dtype, extents: &[usize]) -> Self {
        let shape = std::array::from_fn(|axis| extents.get(axis).map_or(0, |&extent| extent as i64));
        Self { data: std::ptr::null_mut(), dtype, rank: extents.len() as u32, shape, has_strides: 0, strides: [0; 4] }
    }

    pub(crate) fn optional(&self, name: &str) -> Result<Option<View>> {
        let Self { data, dtype, rank, shape, has_strides, strides } = *self;
        if data.is_null() && (dtype, rank, shape, has_strides, strides) == Default::default() {
            return Ok(None);
        }
        let dtype = choose!(format_args!("{name}.dtype"), dtype,
            FERROFLASH_F16 => DType::F16,
            FERROFLASH_BF16 => DType::Bf16,
            FERROFLASH_F32 => DType::F32,
            FERROFLASH_I32 => DType::I32,
            FERROFLASH_I64 => DType::I64,
            FERROFLASH_E4M3 => DType::E4m3,
            FERROFLASH_BOOL => DType::Bool,
        )?;
        let rank = rank as usize;
        if !(1..=shape.len()).contains(&rank) {
            return Err(invalid(format_args!("{name}.rank"), rank, "1 to 4"));
        }
        for (field, numbers) in [("shape", &shape[..rank]), ("strides", &strides[..rank])] {
            if numbers.iter().any(|&number| number < 0) {
                return Err(invalid(format_args!("{name}.{field}"), format_args!("{numbers:?}"), "no negative number"));
            }
        }
        let (shape, strides) = (&shape.map(|n| n as usize)[..rank], &strides.map(|n| n as u64)[..rank]);
        let view = match has_strides {
            0 if strides.iter().all(|&stride| stride == 0) => View::contiguous(data as u64, dtype, shape),
            0 => {
                return Err(invalid(
                    format_args!("{name}.strides"),
                    format_args!("{strides:?}"),
                    "zeros without has_strides",
                ));
            }
            1 => View::new(data as u64, dtype, shape, strides),
            _ => return Err(invalid(format_args!("{name}.has_strides"), has_strides, "0 or 1")),
        };
        view.map(Some).map_err(|_| {
            let value = format_args!("{shape:?} with strides {strides:?}");
            invalid(format_args!("{name}.shape"), value, "a tensor that fits in the address space")
        })
    }

    pub(crate) fn required(&self, name: &str) -> Result<View> {
        self.optional(name)?.ok_or_else(|| invalid(name, "absent", "a tensor"))
    }
}

/// Two tensors that come together or not at all.
pub(crate) fn pair([(first, a), (second, b)]: [(&str, &Tensor); 2]) -> Result<Option<[View; 2]>> {
    match (a.optional(first)?, b.optional(second)?) {
        (Some(a), Some(b)) => Ok(Some([a, b])),
        (None, None) => Ok(None),
        (Some(_), None) => Err(invalid(second, "absent", format_args!("it beside {first}"))),
        (None, Some(_)) => Err(invalid(first, "absent", format_args!("it beside {second}"))),
    }
}
