//! The results of a forward pass on the host.

use super::named::Named;
use crate::failure::Result;
use crate::problem::{Layout, Shape};
use ferroflash::DType;
use ferroflash::reference::Array;

pub struct Outputs {
    pub out: Vec<u8>,
    pub lse: Vec<f32>,
    pub shape: Shape,
    pub layout: Layout,
}

impl Outputs {
    pub fn out_array(&self) -> Result<Array<'_>> {
        self.shape.stored_out(self.layout).array(&self.out, self.shape.types.out)
    }

    /// `out` and `lse`.
    pub fn into_named(self) -> [Named; 2] {
        let Self { out, lse, shape, layout } = self;
        [
            Named { name: "out", dtype: shape.types.out, shape: shape.stored_out(layout).shape, bytes: out },
            Named {
                name: "lse",
                dtype: DType::F32,
                shape: shape.stored_lse(),
                bytes: bytemuck::cast_slice(&lse).into(),
            },
        ]
    }
}
