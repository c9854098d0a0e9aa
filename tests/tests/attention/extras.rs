//! A case's small tensors: offsets, ALiBi's slopes, sinks, descales and dropout's state.

use crate::{
    case::{Case, PerHead},
    placed::Placed,
};
use anyhow::{Context, Result};
use ferroflash::{DType, Device, inputs::OptionalInputs, raw::View, reference::Array};

/// A tensor of 32-bit words, on the host and on the device.
struct Words {
    dtype: DType,
    shape: Vec<usize>,
    words: Vec<f32>,
    placed: Placed<f32>,
}

impl Words {
    fn new(device: &Device, dtype: DType, shape: &[usize], words: &[f32]) -> Result<Self> {
        let mut placed = Placed::flat(device, words.len())?;
        if !words.is_empty() {
            placed.store(words)?;
        }
        Ok(Self { dtype, shape: shape.to_vec(), words: words.to_vec(), placed })
    }

    fn view(&self) -> Result<View> {
        Ok(View::contiguous(self.placed.view.address(), self.dtype, &self.shape)?)
    }

    fn array(&self) -> Result<Array<'_>> {
        Ok(Array::from_bytes(bytemuck::cast_slice(&self.words), self.dtype, &self.shape)?)
    }
}

pub struct Extras(OptionalInputs<Words>);

impl Extras {
    pub fn new(device: &Device, case: &Case) -> Result<Self> {
        let offsets = |both: [&[i32]; 2]| -> Result<_> {
            let [q, k] = both.map(|list| Words::new(device, DType::I32, &[list.len()], bytemuck::cast_slice(list)));
            Ok([q?, k?])
        };
        let cycled = |shape: &[usize], values: &[f32]| {
            let words: Vec<_> = values.iter().copied().cycle().take(shape.iter().product()).collect();
            Words::new(device, DType::F32, shape, &words)
        };
        // Eleven, so that neighbouring heads, groups and sequences all differ.
        const SLOPES: [f32; 11] = [0.25, 0.004, 1.0, 0.03, 0.0, 0.5, -0.01, 0.1, 0.7, 0.015, 0.06];
        let per_head = |shape, heads, values| match shape {
            PerHead::Shared => cycled(&[heads], values),
            PerHead::PerSequence => cycled(&[case.sequences().len(), heads], values),
        };
        let descale = |which: usize| {
            let descales = case.fp8.and_then(|fp8| fp8.descales[which]);
            descales.map(|(values, shape)| per_head(shape, case.kv_heads, values)).transpose()
        };
        let state = [case.seed, case.seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)];
        let state = || Words::new(device, DType::I64, &[2], bytemuck::cast_slice(&state));
        Ok(Self(OptionalInputs {
            dropout: case.dropout.map(|probability| state().map(|state| (probability, state))).transpose()?,
            offsets: case.offsets.map(offsets).transpose()?,
            alibi_slopes: case.alibi.map(|shape| per_head(shape, case.heads, &SLOPES)).transpose()?,
            descales: [descale(0)?, descale(1)?, descale(2)?],
            sinks: case.sinks.map(|sinks| cycled(&[case.heads], sinks)).transpose()?,
            ..OptionalInputs::NONE
        }))
    }

    pub fn store_offsets(&mut self, both: [&[i32]; 2]) -> Result<()> {
        for (tensor, offsets) in self.0.offsets.iter_mut().flatten().zip(both) {
            tensor.words = tensor.placed.store(bytemuck::cast_slice(offsets))?;
        }
        Ok(())
    }

    pub fn store_rng_state(&mut self, state: [i64; 2]) -> Result<()> {
        let (_, tensor) = self.0.dropout.as_mut().context("the case has no dropout")?;
        tensor.words = tensor.placed.store(bytemuck::cast_slice(&state))?;
        Ok(())
    }

    pub fn views(&self) -> Result<OptionalInputs<View>> {
        self.0.try_map(|words, _| words.view())
    }

    pub fn arrays(&self) -> Result<OptionalInputs<Array<'_>>> {
        self.0.try_map(|words, _| words.array())
    }
}
