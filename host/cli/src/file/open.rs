//! Maps a safetensors file, and reads its header.

use crate::failure::{Failure, Result, refuse};
use memmap2::Mmap;
use safetensors::{SafeTensorError, SafeTensors};
use std::fs::File;
use std::path::Path;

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
