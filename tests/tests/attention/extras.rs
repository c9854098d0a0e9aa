//! A case's tensors beside Q, K and V: offsets, ALiBi's slopes, sinks, descales, dropout's state, masks and bias.

use crate::{
    case::{Case, PerHead},
    masks::Scores,
    placed::Placed,
};
use anyhow::{Context, Result};
use ferroflash::{DType, Device, Element, inputs::OptionalInputs, raw::View, reference::Array};

/// A tensor on the host.
#[derive(Clone)]
pub struct Contents {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// In row-major order.
    pub bytes: Vec<u8>,
    pub order: Order,
}

/// How a tensor lies on the device.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    RowMajor,
    /// With the last two axes exchanged.
    Transposed,
}

impl Contents {
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Self {
        let bytes = bytemuck::cast_slice(values).to_vec();
        Self { dtype: T::DTYPE, shape: shape.to_vec(), bytes, order: Order::RowMajor }
    }

    pub fn array(&self) -> Result<Array<'_>> {
        Ok(Array::from_bytes(&self.bytes, self.dtype, &self.shape)?)
    }

    /// The last two extents, if they are exchanged on the device.
    fn transposed(&self) -> Option<[usize; 2]> {
        self.shape.last_chunk().copied().filter(|_| self.order == Order::Transposed)
    }

    /// As the device holds them.
    fn words(&self) -> Vec<f32> {
        let ([rows, columns], size) = (self.transposed().unwrap_or([1, 1]), self.dtype.bytes());
        let source = |n: usize| n - n % (rows * columns) + n % rows * columns + n / rows % columns;
        let elements = (0..self.bytes.len() / size).flat_map(|n| &self.bytes[source(n) * size..][..size]);
        bytemuck::pod_collect_to_vec(&elements.copied().collect::<Vec<_>>())
    }
}

/// A tensor on the host and on the device.
pub struct Stored {
    pub contents: Contents,
    placed: Placed<f32>,
}

impl Stored {
    pub fn new(device: &Device, contents: Contents) -> Result<Self> {
        let mut stored = Self { placed: Placed::flat(device, contents.bytes.len().div_ceil(4))?, contents };
        stored.fill(&[])?;
        Ok(stored)
    }

    /// Overwrites the first bytes.
    pub fn fill(&mut self, bytes: &[u8]) -> Result<()> {
        self.contents.bytes[..bytes.len()].copy_from_slice(bytes);
        if !self.contents.bytes.is_empty() {
            self.placed.store(&self.contents.words())?;
        }
        Ok(())
    }

    /// What the device holds of a row-major tensor, if nothing around it was written.
    pub fn load(&self) -> Result<Contents> {
        let bytes = bytemuck::cast_slice(&self.placed.load()?)[..self.contents.bytes.len()].to_vec();
        Ok(Contents { bytes, ..self.contents.clone() })
    }

    pub fn view(&self) -> Result<View> {
        let (address, Contents { dtype, shape, .. }) = (self.placed.view.address(), &self.contents);
        let mut strides = View::contiguous(address, *dtype, shape)?.strides().to_vec();
        if let (Some([rows, _]), Some(last)) = (self.contents.transposed(), strides.last_chunk_mut()) {
            *last = [1, rows as u64];
        }
        Ok(View::new(address, *dtype, shape, &strides)?)
    }
}

pub struct Extras(pub OptionalInputs<Stored>);

impl Extras {
    pub fn new(device: &Device, case: &Case) -> Result<Self> {
        Self::with_masks(device, case, &Scores::new(case, case.offsets.is_some()))
    }

    /// With the masks of other `scores` than the case's.
    pub fn with_masks(device: &Device, case: &Case, scores: &Scores) -> Result<Self> {
        let cycled = |shape: &[usize], values: &[f32]| {
            Contents::new(shape, &Vec::from_iter(values.iter().copied().cycle().take(shape.iter().product())))
        };
        // Eleven, so that neighbouring heads, groups and sequences all differ.
        const SLOPES: [f32; 11] = [0.25, 0.004, 1.0, 0.03, 0.0, 0.5, -0.01, 0.1, 0.7, 0.015, 0.06];
        let per_head = |shape, heads, values| match shape {
            PerHead::Shared => cycled(&[heads], values),
            PerHead::PerSequence => cycled(&[case.sequences().len(), heads], values),
        };
        let descale = |which: usize| {
            case.fp8.and_then(|fp8| fp8.descales[which]).map(|(values, shape)| per_head(shape, case.kv_heads, values))
        };
        let state = [case.seed, case.seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)].map(u64::cast_signed);
        let all = OptionalInputs {
            dropout: case.dropout.map(|probability| (probability, Contents::new(&[2], &state))),
            offsets: case.offsets.map(|both| both.map(|list| Contents::new(&[list.len()], list))),
            alibi_slopes: case.alibi.map(|shape| per_head(shape, case.heads, &SLOPES)),
            descales: [0, 1, 2].map(descale),
            sinks: case.sinks.map(|sinks| cycled(&[case.heads], sinks)),
            ..scores.tensors()
        };
        Ok(Self(all.try_map(|contents, _| Stored::new(device, contents.clone()))?))
    }

    pub fn store_offsets(&mut self, both: [&[i32]; 2]) -> Result<()> {
        self.0.offsets.iter_mut().flatten().zip(both).try_for_each(|(list, new)| list.fill(bytemuck::cast_slice(new)))
    }

    pub fn store_rng_state(&mut self, state: [i64; 2]) -> Result<()> {
        self.0.dropout.as_mut().context("the case has no dropout")?.1.fill(bytemuck::cast_slice(&state))
    }

    /// Draws the masks and the bias anew, in place.
    pub fn store_masks(&mut self, case: &Case) -> Result<()> {
        let mut new = Scores::new(case, case.offsets.is_some()).tensors();
        masks_of(&mut self.0).zip(masks_of(&mut new)).try_for_each(|(stored, new)| stored.fill(&new.bytes))
    }

    pub fn views(&self) -> Result<OptionalInputs<View>> {
        self.0.try_map(|stored, _| stored.view())
    }

    pub fn arrays(&self) -> Result<OptionalInputs<Array<'_>>> {
        self.0.try_map(|stored, _| stored.contents.array())
    }
}

fn masks_of<T>(all: &mut OptionalInputs<T>) -> impl Iterator<Item = &mut T> {
    let OptionalInputs { key_ranges, mask, block_mask, bias, relative_bias, .. } = all;
    let blocks = block_mask.iter_mut().flat_map(|mask| mask.tensors_mut());
    [key_ranges, mask, bias, relative_bias].into_iter().flatten().chain(blocks)
}
