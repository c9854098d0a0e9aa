//! How one tensor lies in memory and in files.

use super::extents::Extents;
use crate::failure::Result;
use ferroflash::raw::View;
use ferroflash::reference::{Array, Row};
use ferroflash::{DType, Strided, Tensor};
use std::ops::Deref;

/// The order in which a tensor's axes are stored.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Layout {
    /// (batch, length, heads, dim)
    Bshd,
    /// (batch, heads, length, dim), as in PyTorch
    Bhsd,
}

impl Layout {
    /// The stored axis that counts positions. Exchanging it with axis 1 converts to and from attention's order.
    pub fn length_axis(self) -> usize {
        match self {
            Self::Bshd => 1,
            Self::Bhsd => 2,
        }
    }

    pub fn reorder(self, mut extents: [usize; 4]) -> [usize; 4] {
        extents.swap(1, self.length_axis());
        extents
    }

    /// Where a row starts in a tensor.
    pub fn locate(self, extents: Extents, Row { batch, head, query }: Row) -> usize {
        let ([_, outer, inner, dim], [_, i, j, _]) =
            (self.reorder(extents.to_array()), self.reorder([batch, query, head, 0]));
        ((batch * outer + i) * inner + j) * dim
    }
}

pub struct Stored {
    /// In the layout's order. A packed tensor has no batch axis.
    pub shape: Vec<usize>,
    /// The axes whose exchange gives attention's order.
    exchanged: (usize, usize),
}

impl Stored {
    pub fn new(extents: Extents, packed: bool, layout: Layout) -> Self {
        let missing = usize::from(packed);
        let shape = layout.reorder(extents.to_array())[missing..].to_vec();
        Self { shape, exchanged: (1 - missing, layout.length_axis() - missing) }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn at(&self, address: u64, dtype: DType) -> Result<View> {
        let (a, b) = self.exchanged;
        Ok(View::contiguous(address, dtype, &self.shape)?.swap_axes(a, b)?)
    }

    /// Takes the start of `bytes`.
    pub fn array<'a>(&self, bytes: &'a [u8], dtype: DType) -> Result<Array<'a>> {
        let (a, b) = self.exchanged;
        Ok(Array::from_bytes(&bytes[..self.elements() * dtype.bytes()], dtype, &self.shape)?.swap_axes(a, b)?)
    }

    /// Takes the start of a tensor.
    pub fn view<B: Deref<Target = Tensor>>(&self, tensor: Strided<B>) -> Result<Strided<B>> {
        let view = self.at(0, tensor.as_raw().dtype())?;
        Ok(tensor.strided(0, view.shape(), view.strides())?)
    }
}
