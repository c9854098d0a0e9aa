//! Safetensors files.

mod cache;
mod extras;
mod metadata;
mod names;
mod output;
mod types;

pub use metadata::Metadata;
pub use output::{Named, require_writable, write};

use crate::cache::KvCache;
use crate::elements::{Elements, overflowing};
use crate::failure::{Failure, Result, refuse};
use crate::inputs::Inputs;
use crate::quantise;
use crate::report::notice;
use crate::shape::{Layout, Shape};
use crate::types::Types;
use ferroflash::DType;
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use std::fs::File;
use std::path::Path;

/// In the order of [`Shape::stored`].
const NAMES: [&str; 6] = ["q", "k", "v", "k_new", "v_new", "dout"];

/// Maps a file, so that its header can be judged before any of its data is read.
pub fn map(path: &Path) -> Result<Mmap> {
    map_as("--input", path)
}

/// As [`map`], for a file that messages call `role`.
pub fn map_as(role: &str, path: &Path) -> Result<Mmap> {
    let unreadable = |error| Failure::BadInput(format!("cannot read {role} {}: {error}", path.display()));
    if !path.metadata().map_err(unreadable)?.is_file() {
        refuse!("{role} {} is not a regular file; expected a safetensors file", path.display());
    }
    let file = File::open(path).map_err(unreadable)?;
    // SAFETY: the map is only read, and dropped once the tensors are copied. No other process may change the file
    // in that time.
    unsafe { Mmap::map(&file) }.map_err(unreadable)
}

/// Reads the header of the file at `path`, which holds `bytes`.
pub fn deserialize<'a>(path: &Path, bytes: &'a [u8]) -> Result<SafeTensors<'a>> {
    let path = path.display();
    match SafeTensors::deserialize(bytes) {
        Ok(file) => Ok(file),
        Err(
            SafeTensorError::HeaderTooSmall
            | SafeTensorError::InvalidHeaderLength
            | SafeTensorError::MetadataIncompleteBuffer,
        ) => refuse!("{path} is truncated or damaged: its {} bytes do not match its header", bytes.len()),
        Err(error) => refuse!("{path} is not a safetensors file: {error}"),
    }
}

/// The queries, keys and values of a file whose names, types and ranks are in order.
pub struct InputFile<'a> {
    tensors: [Option<TensorView<'a>>; 6],
    layout: Layout,
    pub shape: Shape,
}

impl<'a> InputFile<'a> {
    /// `asked` says what to round f32 to, and what to quantise.
    pub fn parse(path: &Path, bytes: &'a [u8], layout: Layout, asked: Types) -> Result<Self> {
        let (file, path) = (deserialize(path, bytes)?, path.display());
        names::check(&file, &path)?;
        let tensors = NAMES.map(|name| file.tensor(name).ok());
        let [queries, keys] = ["cu_seqlens_q", "cu_seqlens_k"].map(|name| file.tensor(name).is_ok());

        let mut extents = [[0; 4]; 6];
        for (index, packed) in [queries, keys, keys, queries, queries, queries].into_iter().enumerate() {
            let (name, Some(tensor)) = (NAMES[index], &tensors[index]) else { continue };
            extents[index] = layout.reorder(match (tensor.shape(), packed) {
                (&[batch, a, b, dim], false) => [batch, a, b, dim],
                (&[a, b, dim], true) => [1, a, b, dim],
                (shape, true) => {
                    refuse!("`{name}` in {path} has shape {shape:?}; expected three axes in a packed batch")
                }
                (shape, false) => refuse!(
                    "`{name}` in {path} has shape {shape:?}; expected four axes, ordered by --layout, \
                     or three with offsets of its own"
                ),
            });
        }
        let (types, [q, k, v, new @ .., _]) = (types::choose(&file, &path, asked)?, extents);
        let new = tensors[3].is_some().then_some(new);
        let cache = cache::read(&file, &path, types.out)?.map(|cache| KvCache { new, ..cache });
        let extras = extras::read(&file, &path, [q[1], k[1]], cache)?.keep();
        let shape = Shape { types, inputs: [q, k, v], extras, backward: tensors[5].is_some() };
        for (name, wanted) in [("dout", shape.stored_out(layout).shape), ("dlse", shape.stored_lse())] {
            if let Some(tensor) = file.tensor(name).ok().filter(|tensor| tensor.shape() != wanted) {
                let (given, like) = (tensor.shape(), &name[1..]);
                refuse!("`{name}` in {path} has shape {given:?}; expected {wanted:?}, like `{like}`");
            }
        }
        Ok(Self { tensors, layout, shape })
    }

    /// Reads the data for `shape`, which is the file's with any options, and gains the descales of what is quantised.
    pub fn load(&self, shape: Shape) -> Result<(Shape, Inputs)> {
        let mut extras = shape.extras.clone();
        let [q, k, v, k_new, v_new, dout] = std::array::from_fn(|index| -> Result<_> {
            let (name, dtype) = (NAMES[index], shape.types.stored()[index]);
            let is_cache = shape.cache().is_some() && matches!(index, 1 | 2);
            let Some(tensor) = &self.tensors[index] else { return Ok(Elements::from_bytes(dtype, &[])) };
            match types::of(tensor.dtype()) {
                Some(own) if dtype == DType::E4m3 && own != dtype => {
                    notice(format_args!("note: `{name}` is {own}, and is quantised to e4m3"));
                    let (values, descale) = quantise::tensor(&shape, self.layout, index, tensor.data(), own)?;
                    extras.descales[index] = Some(descale);
                    note_if_not_finite(name, &values, is_cache);
                    Ok(values)
                }
                _ => load(name, tensor, dtype, is_cache),
            }
        });
        let inputs = Inputs { layout: self.layout, tensors: [q?, k?, v?, k_new?, v_new?, dout?] };
        Ok((Shape { extras: extras.keep(), ..shape }, inputs))
    }
}

/// A tensor of `dtype`, or one of f32 to round to it.
fn load(name: &str, tensor: &TensorView, dtype: DType, is_cache: bool) -> Result<Elements> {
    let values = if tensor.dtype() == Dtype::F32 {
        let wide = || tensor.data().par_chunks_exact(size_of::<f32>()).map(bytemuck::pod_read_unaligned::<f32>);
        if let Some(value) = overflowing(dtype, wide()) {
            refuse!("`{name}` holds {value:e}, which overflows {dtype}; expected values within that type's range");
        }
        notice(format_args!("note: `{name}` is f32, and is rounded to {dtype}"));
        Elements::rounded(dtype, wide())
    } else {
        Elements::from_bytes(dtype, tensor.data())
    };
    note_if_not_finite(name, &values, is_cache);
    Ok(values)
}

/// A cache's unused slots may hold NaN, so that gets no notice.
fn note_if_not_finite(name: &str, values: &Elements, is_cache: bool) {
    if !is_cache && values.widened().any(|value| !value.is_finite()) {
        notice(format_args!("note: `{name}` holds NaN or infinity; rows that depend on it will fail the check"));
    }
}
