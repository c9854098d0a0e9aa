//! Writes results to a file.

use crate::failure::{Failure, Result, refuse};
use crate::tensors::Named;
use ferroflash::DType;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use std::error::Error;
use std::fs::File;
use std::path::Path;
use tempfile::NamedTempFile;

/// An empty file beside `path`, which is removed unless it is renamed.
fn temporary(path: &Path) -> std::io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    tempfile::Builder::new().prefix(".ferroflash-").make_in(folder, |path| File::create_new(path))
}

/// Refuses a path that [`write()`] could not write, before any work is spent.
pub fn require_writable(path: &Path) -> Result<()> {
    let names_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    if names_folder || path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        refuse!("--output {} is not a regular file; expected a file to make or replace", path.display());
    }
    match temporary(path) {
        Ok(_) => Ok(()),
        Err(error) => refuse!("cannot write --output {}: {error}", path.display()),
    }
}

/// Writes the tensors under a temporary name, then renames the file.
pub fn write(path: &Path, tensors: &[Named]) -> Result<()> {
    let attempt = || -> Result<(), Box<dyn Error>> {
        let mut views = Vec::new();
        for Named { name, dtype, shape, bytes } in tensors {
            let dtype = match dtype {
                DType::F16 => Dtype::F16,
                DType::Bf16 => Dtype::BF16,
                DType::E4m3 => Dtype::F8_E4M3,
                _ => Dtype::F32,
            };
            views.push((*name, TensorView::new(dtype, shape.clone(), bytes)?));
        }
        let file = temporary(path)?;
        safetensors::serialize_to_file(views, None, file.path())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    attempt().map_err(|error| Failure::Failed(format!("cannot write --output {}: {error}", path.display())))
}
