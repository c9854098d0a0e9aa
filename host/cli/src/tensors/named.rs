//! A tensor on its way into a file.

use crate::failure::Result;
use crate::problem::Table;
use ferroflash::{DType, Tensor};

/// A tensor of floats on the host, in its stored shape.
#[derive(PartialEq)]
pub struct Named {
    pub name: &'static str,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Named {
    pub fn of(name: &'static str, tensor: &Tensor) -> Result<Self> {
        Ok(Self { name, dtype: tensor.dtype(), shape: tensor.shape().into(), bytes: tensor.to_bytes()? })
    }

    pub fn of_table(name: &'static str, Table { shape, values }: &Table) -> Self {
        Self { name, dtype: DType::F32, shape: shape.clone(), bytes: bytemuck::cast_slice(values).into() }
    }
}
