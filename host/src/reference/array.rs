//! Tensors in host memory.

use crate::raw::{Shaped, View};
use crate::{DType, Element, Result};

/// A borrowed array on the host, with the axes that [`raw::Forward`](crate::raw::Forward) gives its argument.
#[derive(Clone, Copy, Debug)]
pub struct Array<'a> {
    bytes: &'a [u8],
    pub(super) view: View,
}

impl<'a> Array<'a> {
    /// Elements in row-major order.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(data), T::DTYPE, shape)
    }

    /// Little-endian elements in row-major order. They need not be aligned.
    pub fn from_bytes(bytes: &'a [u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        let view = View::contiguous(0, dtype, shape)?;
        view.expect_data(bytes)?;
        Ok(Self { bytes, view })
    }

    /// Exchanges two axes, neither of them the last. `swap_axes(1, 2)` takes data in (batch, heads, length, dim) order.
    pub fn swap_axes(self, a: usize, b: usize) -> Result<Self> {
        let last = self.view.shape().len().saturating_sub(1);
        crate::error::require!(a < last && b < last, "the pair of axes", "({a}, {b})", "two axes under {last}");
        Ok(Self { view: self.view.swap_axes(a, b)?, ..self })
    }

    /// The first so many columns, as MLA's values are of its keys.
    pub fn first_columns(self, columns: usize) -> Result<Self> {
        Ok(Self { view: self.view.narrow(self.view.shape().len().saturating_sub(1), 0..columns)?, ..self })
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.view.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.view.dtype()
    }

    pub(super) fn expect_shape(&self, name: &str, wanted: &[usize]) -> Result<()> {
        let shape = self.view.shape();
        crate::error::require!(shape == wanted, "the shape of {name}", "{shape:?}", "{wanted:?}");
        Ok(())
    }

    /// All elements in row-major order. Their type is `T`.
    pub(super) fn elements<T: Element>(&self) -> Vec<T> {
        self.view.offsets().map(|offset| self.element(offset)).collect()
    }

    /// The element so many after the first in memory.
    pub(super) fn element<T: Element>(&self, offset: usize) -> T {
        bytemuck::pod_read_unaligned(&self.bytes[offset * size_of::<T>()..][..size_of::<T>()])
    }

    /// Where the element at `index` is. The array has the last of those axes, and those of extent 1 are broadcast.
    pub(super) fn offset(&self, index: &[usize]) -> usize {
        let axes = self.view.shape().iter().zip(self.view.strides()).rev();
        index
            .iter()
            .rev()
            .zip(axes)
            .map(|(i, (&extent, &stride))| if extent == 1 { 0 } else { i * stride as usize })
            .sum()
    }

    /// The element at an [`Self::offset`]'s index.
    pub(super) fn number<const N: usize>(&self, index: [usize; N]) -> f32 {
        let (dtype, mut number) = (self.view.dtype(), [0.0]);
        dtype.widen(&self.bytes[self.offset(&index) * dtype.bytes()..], &mut number);
        number[0]
    }

    /// Widens the vector at (batch, position, head) into `into`, which has its length. A packed array has no batch.
    pub(crate) fn load(&self, index: [usize; 3], into: &mut [f32]) {
        let dtype = self.view.dtype();
        let strides = self.view.strides().iter().rev().skip(1);
        let first: usize = index.iter().rev().zip(strides).map(|(index, &stride)| index * stride as usize).sum();
        dtype.widen(&self.bytes[first * dtype.bytes()..], into);
    }
}

impl Shaped for Array<'_> {
    fn extents(&self) -> &[usize] {
        self.shape()
    }
}
