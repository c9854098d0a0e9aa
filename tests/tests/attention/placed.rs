//! A strided tensor on a device, surrounded by NaNs: a stray read spoils the result, and a stray write is seen.

use crate::case::{Layout, Shape};
use anyhow::{Result, ensure};
use ferroflash::{Device, Element, Tensor, raw::View};
use std::{marker::PhantomData, ops::Range};

pub struct Placed<T> {
    tensor: Tensor,
    pub view: View,
    /// The length of the last axis.
    dim: usize,
    /// The only parts of `tensor` that are filled and checked, so that a view which spans gigabytes is cheap.
    windows: Vec<Range<usize>>,
    /// For each vector in row-major order, its window and its offset there.
    vectors: Vec<(usize, usize)>,
    element: PhantomData<T>,
}

impl<T: Element> Placed<T> {
    /// The elements in 16 bytes, or more.
    const PADDING: usize = if size_of::<T>() == 1 { 16 } else { 8 };
    /// Elements of NaN before and after each vector, where no other vector lies. It keeps 16-byte alignment, and no more.
    const MARGIN: usize = 4096 + Self::PADDING;

    /// A tensor of NaNs.
    pub fn new(device: &Device, shape: Shape, layout: Layout) -> Result<Self> {
        let ([batch, length, heads, dim], strides) = (shape, layout.strides(shape, Self::PADDING));
        let start =
            |n: usize| n / heads / length * strides[0] + n / heads % length * strides[1] + n % heads * strides[2];
        let count = if dim == 0 { 0 } else { batch * length * heads };
        let starts: Vec<usize> = (0..count).map(|n| Self::MARGIN + start(n)).collect();

        let mut sorted = starts.clone();
        sorted.sort_unstable();
        let (mut windows, mut window) = (Vec::new(), 0..2 * Self::MARGIN);
        for start in sorted {
            if start - Self::MARGIN > window.end {
                windows.push(window.clone());
                window.start = start - Self::MARGIN;
            }
            window.end = start + dim + Self::MARGIN;
        }
        let tensor = Tensor::zeros(device, T::DTYPE, &[window.end])?;
        windows.push(window);

        let locate = |start| {
            let window = windows.partition_point(|window| window.end <= start);
            (window, start - windows[window].start)
        };
        let vectors = starts.into_iter().map(locate).collect();
        let view = tensor.view().strided(Self::MARGIN, &shape, &strides.map(|stride| stride as u64))?.as_raw();
        let mut placed = Self { tensor, view, dim, windows, vectors, element: PhantomData };
        placed.clear()?;
        Ok(placed)
    }

    /// `len` NaNs in a row.
    pub fn flat(device: &Device, len: usize) -> Result<Self> {
        Self::new(device, [1, 1, 1, len], Layout::Compact)
    }

    /// Makes every element NaN.
    pub fn clear(&mut self) -> Result<()> {
        self.upload(&self.nans())
    }

    /// Stores row-major `values`, and returns what the view then holds: under a stride of 0, the last value wins.
    pub fn store(&mut self, values: &[T]) -> Result<Vec<T>> {
        let mut contents = self.nans();
        for (&(window, offset), vector) in self.vectors.iter().zip(values.chunks(self.dim.max(1))) {
            contents[window][offset..][..self.dim].copy_from_slice(vector);
        }
        self.upload(&contents)?;
        Ok(self.gather(&contents))
    }

    /// The elements in row-major order. It is an error if anything around them was written.
    pub fn load(&self) -> Result<Vec<T>> {
        let mut contents = self.nans();
        for (window, content) in self.windows.iter().zip(&mut contents) {
            self.tensor.read(window.start, content)?;
        }
        let (values, nan) = (self.gather(&contents), T::from_f32(f32::NAN));
        for &(window, offset) in &self.vectors {
            contents[window][offset..][..self.dim].fill(nan);
        }
        for (window, content) in self.windows.iter().zip(contents) {
            let stray = content.iter().position(|value| bytemuck::bytes_of(value) != bytemuck::bytes_of(&nan));
            let stray = stray.map(|at| (window.start + at) as isize - Self::MARGIN as isize);
            ensure!(stray.is_none(), "written outside the view, {} elements from its start", stray.unwrap_or(0));
        }
        Ok(values)
    }

    fn nans(&self) -> Vec<Vec<T>> {
        self.windows.iter().map(|window| vec![T::from_f32(f32::NAN); window.len()]).collect()
    }

    fn gather(&self, contents: &[Vec<T>]) -> Vec<T> {
        let vectors = self.vectors.iter().map(|&(window, offset)| &contents[window][offset..][..self.dim]);
        vectors.collect::<Vec<_>>().concat()
    }

    fn upload(&mut self, contents: &[Vec<T>]) -> Result<()> {
        for (window, content) in self.windows.iter().zip(contents) {
            self.tensor.write(window.start, content)?;
        }
        Ok(())
    }
}
