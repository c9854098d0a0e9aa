//! Where a tensor's elements lie.

use crate::DType;
use crate::error::{Error, Result, require};
use std::ops::Range;

const MAX_RANK: usize = 4;

/// An address, a type, a shape and strides. It owns and borrows nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    address: u64,
    dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [u64; MAX_RANK],
    span: u64,
}

impl View {
    /// A view of up to four axes, with strides in elements. On the emulator `address` is a host address.
    pub fn new(address: u64, dtype: DType, shape: &[usize], strides: &[u64]) -> Result<Self> {
        let rank = shape.len();
        require!(rank <= MAX_RANK, "the shape", "{shape:?}", "at most {MAX_RANK} axes");
        require!(strides.len() == rank, "the list of strides", "{strides:?}", "one for each axis of {shape:?}");
        let span =
            span(dtype, shape, strides).filter(|&span| address.checked_add(span).is_some()).ok_or_else(|| {
                let value = format_args!("{shape:?} with strides {strides:?}");
                Error::invalid("the shape", value, "a tensor that fits in the address space")
            })?;
        let mut view = Self { address, dtype, rank, shape: [0; MAX_RANK], strides: [0; MAX_RANK], span };
        view.shape[..rank].copy_from_slice(shape);
        view.strides[..rank].copy_from_slice(strides);
        Ok(view)
    }

    /// A view in row-major order without gaps.
    pub fn contiguous(address: u64, dtype: DType, shape: &[usize]) -> Result<Self> {
        let after = |axis: usize| shape.iter().skip(axis + 1).fold(1u64, |n, &extent| n.saturating_mul(extent as u64));
        let strides: [u64; MAX_RANK] = std::array::from_fn(after);
        Self::new(address, dtype, shape, &strides[..shape.len().min(MAX_RANK)])
    }

    /// Exchanges two axes. `swap_axes(1, 2)` presents (batch, heads, length, dim) in the order that attention takes.
    pub fn swap_axes(mut self, a: usize, b: usize) -> Result<Self> {
        self.extent(a.max(b))?;
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        Ok(self)
    }

    /// Keeps only `range` of an axis.
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Result<Self> {
        let extent = self.extent(axis)?;
        require!(range.start <= range.end && range.end <= extent, "the range", "{range:?}", "a part of 0..{extent}");
        self.shape[axis] = range.len();
        if !self.is_empty() {
            self.address += range.start as u64 * self.strides[axis] * self.dtype.bytes() as u64;
        }
        Self::new(self.address, self.dtype, self.shape(), self.strides())
    }

    /// The address of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The distance in elements between neighbours along each axis.
    pub fn strides(&self) -> &[u64] {
        &self.strides[..self.rank]
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// The bytes from the start of the first element to the end of the last.
    pub fn span_bytes(&self) -> u64 {
        self.span
    }

    /// Where each element is, counted in elements from the first, in row-major order.
    pub(crate) fn offsets(self) -> impl Iterator<Item = usize> {
        (0..self.shape().iter().product()).map(move |index: usize| {
            let axes = self.shape().iter().zip(self.strides()).rev();
            axes.fold((index, 0), |(rest, sum), (extent, &stride)| {
                (rest / extent, sum + rest % extent * stride as usize)
            })
            .1
        })
    }

    /// Checks that `data` has the size of this contiguous view.
    pub(crate) fn expect_data(&self, data: &[u8]) -> Result<()> {
        let (given, needed, dtype, shape) = (data.len() as u64, self.span, self.dtype, self.shape());
        require!(given == needed, "the size of the data", "{given} bytes", "{needed}, for {dtype} of shape {shape:?}");
        Ok(())
    }

    fn extent(&self, axis: usize) -> Result<usize> {
        let rank = self.rank;
        require!(axis < rank, "the axis", "{axis}", "a number under {rank}");
        Ok(self.shape[axis])
    }
}

fn span(dtype: DType, shape: &[usize], strides: &[u64]) -> Option<u64> {
    if shape.contains(&0) {
        return Some(0);
    }
    let mut axes = shape.iter().zip(strides);
    let elements =
        axes.try_fold(1u64, |sum, (&extent, stride)| sum.checked_add(stride.checked_mul(extent as u64 - 1)?));
    elements?.checked_mul(dtype.bytes() as u64)
}
