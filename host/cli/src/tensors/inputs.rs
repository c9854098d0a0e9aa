//! Queries, keys, values and `dout` on the host.

use super::elements::{Elements, overflowing};
use crate::failure::{Result, refuse};
use crate::problem::{Layout, Operand, Operands, Shape, Types};
use ferroflash::inputs::OptionalInputs;
use ferroflash::reference::{Array, Reference};
use ferroflash::{DType, Options};
use rayon::prelude::*;

/// The numbers of [`Shape::stored`]. A problem uses the start of each, so one set serves every shape that fits.
pub struct Inputs {
    pub layout: Layout,
    pub tensors: Operands<Elements>,
}

impl Inputs {
    /// Draws from N(0, 1), enough for each of the shapes. Those with e4m3 must be [`seeded`](crate::setup::seeded).
    pub fn generate(types: Types, layout: Layout, shapes: &[Shape], seed: u64) -> Self {
        let tensors = Operands::from_fn(|operand| {
            let len = shapes.iter().map(|shape| shape.stored(layout)[operand].elements()).max().unwrap_or(0);
            Elements::normal(types.stored()[operand], len, seed.wrapping_mul(3).wrapping_add(operand as u64))
        });
        Self { layout, tensors }
    }

    pub fn has_types(&self, types: Types) -> bool {
        Operands::from_fn(|operand| self.tensors[operand].dtype()) == types.stored()
    }

    /// These 16-bit inputs with `change(operand, index, value)` applied, rounded to a 16-bit `dtype`.
    pub fn map(&self, dtype: DType, change: impl Fn(Operand, usize, f32) -> f32 + Sync) -> Result<Self> {
        let change = &change;
        let changed =
            |operand: Operand| self.tensors[operand].widened().enumerate().map(move |(i, x)| change(operand, i, x));
        if let Some(x) = Operand::ALL.iter().find_map(|&operand| overflowing(dtype, changed(operand))) {
            refuse!("an input holds {x:e}, which overflows {dtype}; expected a --dtype with that range");
        }
        let tensors = Operands::from_fn(|operand| Elements::rounded(dtype, changed(operand)));
        Ok(Self { layout: self.layout, tensors })
    }

    pub fn reference<'a>(&'a self, shape: &'a Shape, options: Options) -> Result<Reference<'a>> {
        let (stored, tensors) = (shape.stored(self.layout), &self.tensors);
        let array = |operand: Operand| stored[operand].array(tensors[operand].bytes(), tensors[operand].dtype());
        let arrays @ Operands { k_new, v_new, .. } = Operands::try_from_fn(array)?;
        let ([q, k, v], qv) = shape.attended(&arrays, Array::first_columns)?;
        let optional = OptionalInputs { qv, ..shape.extras.convert(Array::from_bytes)? };
        let over = |k, v| Reference::from_inputs(ferroflash::inputs::Inputs::new(q, k, v, optional)).options(options);
        Ok(if shape.appends() { over(k_new, v_new).append_to(k, v) } else { over(k, v) })
    }

    pub fn dout(&self, shape: &Shape) -> Result<Array<'_>> {
        let dout = &self.tensors.dout;
        shape.stored_out(self.layout).array(dout.bytes(), dout.dtype())
    }

    /// Refuses lengths, pages, rows, key ranges, block lists and slots that are out of range. The kernels would take them.
    pub fn check_lists(&self, shape: &Shape) -> Result<()> {
        if shape.cache().is_some() || shape.extras.masks.hide() {
            self.reference(shape, Options::new())?.rows([]).compute()?;
        }
        shape.cache().map_or(Ok(()), |cache| cache.require_own_slots(shape.k.length))
    }
}
