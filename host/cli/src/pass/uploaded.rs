//! A problem's large inputs on a device.

use super::forward::{Call, Views, attention};
use crate::failure::Result;
use crate::problem::{Layout, Operand, Operands, Shape};
use crate::tensors::{Inputs, Named};
use ferroflash::{Device, Options, Tensor, lab};

pub struct Uploaded {
    layout: Layout,
    tensors: Operands<Tensor>,
}

impl Uploaded {
    pub fn new(device: &Device, inputs: &Inputs) -> Result<Self> {
        let tensors = Operands::try_from_fn(|operand| {
            let elements = &inputs.tensors[operand];
            Ok(Tensor::from_bytes(device, elements.dtype(), &[elements.len()], elements.bytes())?)
        })?;
        Ok(Self { layout: inputs.layout, tensors })
    }

    fn views(&self, shape: &Shape) -> Result<Views<'_>> {
        let stored = shape.stored(self.layout);
        let views = Operands::try_from_fn(|operand| stored[operand].view(self.tensors[operand].view()))?;
        shape.attended(&views, |k, dim| k.narrow(k.shape().len() - 1, 0..dim))
    }

    /// Runs a pass of its own, and counts the rows that the fallback computed again.
    pub fn redone_rows(&self, shape: &Shape, options: Options) -> Result<usize> {
        let device = self.tensors.q.device();
        let extras = shape.extras.upload(device)?;
        Ok(lab::redone_rows(device, attention(self.views(shape)?, &extras, options))?)
    }

    /// For a shape that appends nothing.
    pub fn call(&self, shape: &Shape, options: Options) -> Result<Call<'_>> {
        Call::new(&self.tensors.dout, self.views(shape)?, None, shape, self.layout, options)
    }

    /// For any shape. The lengths stay as they are, so every launch appends to the same slots.
    pub fn call_mut(&mut self, shape: &Shape, options: Options) -> Result<Call<'_>> {
        if !shape.appends() {
            return self.call(shape, options);
        }
        let (stored, Operands { q, k, v, k_new, v_new, dout, qv }) = (shape.stored(self.layout), &mut self.tensors);
        let caches = [stored.k.view(k.view_mut())?, stored.v.view(v.view_mut())?];
        let views = [stored.q.view(q.view())?, stored.k_new.view(k_new.view())?, stored.v_new.view(v_new.view())?];
        let qv = shape.mla.map(|_| stored.qv.view(qv.view())).transpose()?;
        Call::new(dout, (views, qv), Some(caches), shape, self.layout, options)
    }

    /// Downloads `k` and `v`, if the shape appends to them. Their descales come too.
    pub fn caches(&self, shape: &Shape) -> Result<Vec<Named>> {
        let (stored, caches) = (shape.stored(self.layout), [(Operand::K, "k_cache"), (Operand::V, "v_cache")]);
        let named = |(cache, name): (Operand, _)| {
            Ok(Named { shape: stored[cache].shape.clone(), ..Named::of(name, &self.tensors[cache])? })
        };
        let descales = ["k_descale", "v_descale"].into_iter().zip(&shape.extras.descales[1..]);
        let descales = descales.filter_map(|(name, table)| Some(Ok(Named::of_table(name, table.as_ref()?))));
        if shape.appends() { caches.into_iter().map(named).chain(descales).collect() } else { Ok(Vec::new()) }
    }
}
