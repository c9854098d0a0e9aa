//! A problem's masks and bias.

use ferroflash::inputs::OptionalInputs;
use ferroflash::{BlockMask, DType};

/// A tensor on the host, as the library takes it.
#[derive(Clone)]
pub struct Bytes {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Default)]
pub struct Masks {
    pub key_ranges: Option<Bytes>,
    pub mask: Option<Bytes>,
    pub block_mask: Option<BlockMask<Bytes>>,
    /// The slots that each query sees.
    pub indices: Option<Bytes>,
    pub bias: Option<Bytes>,
    pub relative_bias: Option<Bytes>,
    /// The shape of the bias in its file, which may lack leading axes.
    pub stored_bias: Vec<usize>,
}

impl Masks {
    /// Whether they may hide scores.
    pub fn hide(&self) -> bool {
        self.key_ranges.is_some() || self.mask.is_some() || self.block_mask.is_some() || self.indices.is_some()
    }

    /// The length of a query's list of slots.
    pub fn places(&self) -> Option<usize> {
        self.indices.as_ref()?.shape.last().copied()
    }

    pub fn any_bias(&self) -> Option<&Bytes> {
        self.bias.as_ref().or(self.relative_bias.as_ref())
    }

    /// Of those that the problem has.
    pub fn names(&self) -> Vec<&'static str> {
        let Self { key_ranges, mask, block_mask, bias, relative_bias, .. } = self;
        let given =
            [key_ranges.is_some(), mask.is_some(), block_mask.is_some(), bias.is_some(), relative_bias.is_some()];
        let names = ["key_ranges", "mask", "block_mask", "bias", "relative_bias"].into_iter().zip(given);
        names
            .chain([("indices", self.indices.is_some())])
            .filter_map(|(name, is_given)| is_given.then_some(name))
            .collect()
    }

    /// As [`Extras::convert`](super::Extras::convert).
    pub fn convert<'a, T>(
        &'a self,
        convert: impl Fn(&'a [u8], DType, &[usize]) -> ferroflash::Result<T>,
    ) -> ferroflash::Result<OptionalInputs<T>> {
        let converted = |tensor: &'a Bytes| convert(&tensor.bytes, tensor.dtype, &tensor.shape);
        let optional = |tensor: &'a Option<Bytes>| tensor.as_ref().map(converted).transpose();
        Ok(OptionalInputs {
            key_ranges: optional(&self.key_ranges)?,
            mask: optional(&self.mask)?,
            block_mask: self.block_mask.as_ref().map(|mask| mask.try_map(|tensor, _| converted(tensor))).transpose()?,
            indices: optional(&self.indices)?,
            bias: optional(&self.bias)?,
            relative_bias: optional(&self.relative_bias)?,
            ..OptionalInputs::NONE
        })
    }
}
