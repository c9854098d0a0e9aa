//! Queries, keys, values and `dout` on the host.

use crate::call::Uploaded;
use crate::elements::{Elements, overflowing};
use crate::failure::{Result, refuse};
use crate::shape::{Layout, Shape};
use crate::types::Types;
use ferroflash::reference::{Array, Reference};
use ferroflash::{DType, Device, Options, Tensor};
use rayon::prelude::*;

/// The numbers of [`Shape::stored`]. A problem uses the start of each, so one set serves every shape that fits.
pub struct Inputs {
    pub layout: Layout,
    pub tensors: [Elements; 6],
}

impl Inputs {
    /// Draws from N(0, 1), enough for each of the shapes. Those with e4m3 must be [`Shape::seeded`].
    pub fn generate(types: Types, layout: Layout, shapes: &[Shape], seed: u64) -> Self {
        let tensors = std::array::from_fn(|index| {
            let len = shapes.iter().map(|shape| shape.stored(layout)[index].elements()).max().unwrap_or(0);
            Elements::normal(types.stored()[index], len, seed.wrapping_mul(3).wrapping_add(index as u64))
        });
        Self { layout, tensors }
    }

    pub fn has_types(&self, types: Types) -> bool {
        self.tensors.each_ref().map(Elements::dtype) == types.stored()
    }

    /// These 16-bit inputs with `change(tensor, index, value)` applied, rounded to a 16-bit `dtype`.
    pub fn map(&self, dtype: DType, change: impl Fn(usize, usize, f32) -> f32 + Sync) -> Result<Self> {
        let change = &change;
        let changed =
            |tensor: usize| self.tensors[tensor].widened().enumerate().map(move |(i, x)| change(tensor, i, x));
        if let Some(x) = (0..self.tensors.len()).find_map(|tensor| overflowing(dtype, changed(tensor))) {
            refuse!("an input holds {x:e}, which overflows {dtype}; expected a --dtype with that range");
        }
        let tensors = std::array::from_fn(|tensor| Elements::rounded(dtype, changed(tensor)));
        Ok(Self { layout: self.layout, tensors })
    }

    pub fn upload(&self, device: &Device) -> Result<Uploaded> {
        let upload = |tensor: &Elements| Tensor::from_bytes(device, tensor.dtype(), &[tensor.len()], tensor.bytes());
        let [q, k, v, k_new, v_new, dout] = self.tensors.each_ref().map(upload);
        Ok(Uploaded { layout: self.layout, tensors: [q?, k?, v?, k_new?, v_new?, dout?] })
    }

    pub fn reference<'a>(&'a self, shape: &'a Shape, options: Options) -> Result<Reference<'a>> {
        let (stored, tensors) = (shape.stored(self.layout), &self.tensors);
        let [q, k, v, k_new, v_new] =
            std::array::from_fn(|index| stored[index].array(tensors[index].bytes(), tensors[index].dtype()));
        let (q, optional) = (q?, shape.extras.convert(Array::from_bytes)?);
        let over = |k, v| Reference::from_inputs(ferroflash::inputs::Inputs::new(q, k, v, optional)).options(options);
        Ok(if shape.appends() { over(k_new?, v_new?).append_to(k?, v?) } else { over(k?, v?) })
    }

    pub fn dout(&self, shape: &Shape) -> Result<Array<'_>> {
        let [.., dout] = &self.tensors;
        shape.stored_out(self.layout).array(dout.bytes(), dout.dtype())
    }

    /// Refuses a cache's lengths, pages and rows if they are out of range. The kernels would force them into it.
    pub fn check_lists(&self, shape: &Shape) -> Result<()> {
        let Some(cache) = shape.cache() else { return Ok(()) };
        self.reference(shape, Options::new())?.rows([]).compute()?;
        cache.require_own_slots(shape.inputs[1][1])
    }
}
