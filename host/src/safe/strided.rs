//! Borrowed views that stay inside their tensor.

use super::{Device, Tensor};
use crate::error::{Result, require};
use crate::raw::View;
use std::ops::{Deref, Range};

/// A view of a borrowed [`Tensor`] that cannot reach outside it: a [`TensorRef`] or a [`TensorMut`].
#[derive(Clone, Copy, Debug)]
pub struct Strided<Borrow> {
    tensor: Borrow,
    raw: View,
}

/// A view to read from.
pub type TensorRef<'a> = Strided<&'a Tensor>;
/// A view to write to.
pub type TensorMut<'a> = Strided<&'a mut Tensor>;

impl<Borrow: Deref<Target = Tensor>> Strided<Borrow> {
    /// Exchanges two axes. `swap_axes(1, 2)` presents (batch, heads, length, dim) in the order that attention takes.
    pub fn swap_axes(self, a: usize, b: usize) -> Result<Self> {
        Ok(Self { raw: self.raw.swap_axes(a, b)?, ..self })
    }

    /// Keeps only `range` of an axis.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        Ok(Self { raw: self.raw.narrow(axis, range)?, ..self })
    }

    /// Any other view of the same tensor. `offset` counts elements from the tensor's start, and so do the strides.
    pub fn strided(self, offset: usize, shape: &[usize], strides: &[u64]) -> Result<Self> {
        let (whole, len) = (self.tensor.as_raw(), self.tensor.len());
        require!(offset <= len, "the view's offset", "{offset}", "at most the tensor's {len} elements");
        let skipped = (offset * whole.dtype().bytes()) as u64;
        let raw = View::new(whole.address() + skipped, whole.dtype(), shape, strides)?;
        require!(
            raw.span_bytes() <= whole.span_bytes() - skipped,
            "the view",
            "{shape:?} with strides {strides:?} at offset {offset}",
            "one that stays within the tensor's {len} elements"
        );
        Ok(Self { raw, ..self })
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.raw.shape()
    }

    /// Its description for the [`raw`](crate::raw) API.
    pub fn as_raw(&self) -> View {
        self.raw
    }

    /// As `as_raw`, for a call on `device` in which this view is the argument `name`.
    pub(crate) fn on(&self, device: &Device, name: &str) -> Result<View> {
        let (owner, user) = (self.tensor.device().name(), device.name());
        let shared = self.tensor.device().shares_memory_with(device);
        require!(shared, "{name}", "on another device ({owner})", "a tensor made on this one ({user}) or on its clone");
        Ok(self.raw)
    }
}

impl TensorMut<'_> {
    pub(super) fn shared(&self) -> TensorRef<'_> {
        Strided { tensor: self.tensor, raw: self.raw }
    }

    /// The same view for a shorter time, so that it can serve several calls.
    pub fn reborrow(&mut self) -> TensorMut<'_> {
        Strided { tensor: self.tensor, raw: self.raw }
    }
}

impl<'a> From<&'a Tensor> for TensorRef<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { raw: tensor.as_raw(), tensor }
    }
}

impl<'a> From<&'a mut Tensor> for TensorMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        Self { raw: tensor.as_raw(), tensor }
    }
}
