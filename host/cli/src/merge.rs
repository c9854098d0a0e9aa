//! `ferroflash merge`.

use crate::args::MergeArgs;
use crate::device;
use crate::failure::{Result, refuse};
use crate::file;
use crate::problem::Layout;
use crate::tensors::Named;
use crate::terminal::report::{self, Report};
use ferroflash::{DType, Partial, Tensor, raw::Merge};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::json;
use std::path::Path;

/// What `run` also writes after appending.
const APPENDED: [&str; 4] = ["k_cache", "v_cache", "k_descale", "v_descale"];

pub fn merge(args: &MergeArgs, json: bool) -> Result<Report> {
    let count = args.parts.len();
    if count > Merge::MAX_PARTS {
        refuse!("there are {count} parts; expected 1 to {} in one merge", Merge::MAX_PARTS);
    }
    file::require_writable(&args.output)?;
    let maps = args.parts.iter().map(|path| file::map_as("the part", path)).collect::<Result<Vec<_>>>()?;
    let files = args.parts.iter().zip(&maps).map(|(path, map)| parse(path, map, args.layout));
    let files = files.collect::<Result<Vec<_>>>()?;
    let [first, first_lse] = &files[0];
    let (stored, shape) = (first.dtype(), first.shape());
    for (path, [out, _]) in args.parts.iter().zip(&files) {
        let (path, other, extents) = (path.display(), out.dtype(), out.shape());
        if (other, extents) != (stored, shape) {
            refuse!("`out` in {path} is {other} {extents:?}; expected {stored} {shape:?}, like the first part's");
        }
    }

    let device = args.device.device.open()?;
    device::require_room(&device, ((count + 1) * (first.data().len() + first_lse.data().len())) as f64)?;
    let dtype = if stored == Dtype::F16 { DType::F16 } else { DType::Bf16 };
    let upload = |dtype, tensor: &TensorView| Tensor::from_bytes(&device, dtype, tensor.shape(), tensor.data());
    let tensors = files.iter().map(|[out, lse]| Ok((upload(dtype, out)?, upload(DType::F32, lse)?)));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    let axis = args.layout.length_axis();
    let parts = tensors.iter().map(|(out, lse)| Ok(Partial::new(out.view().swap_axes(1, axis)?, lse)));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let mut out = Tensor::zeros(&device, dtype, shape)?;
    let mut lse = Tensor::zeros(&device, DType::F32, first_lse.shape())?;
    device.merge_into(parts, out.view_mut().swap_axes(1, axis)?, Some(lse.view_mut()))?;
    file::write(&args.output, &[Named::of("out", &out)?, Named::of("lse", &lse)?])?;

    if !json {
        let (name, path) = (device.name(), args.output.display());
        report::print(format_args!("device   {name}\nparts    {count}\nwrote    {dtype} {shape:?} to {path}"))?;
    }
    let device = device::describe(&device);
    let object = json!({ "device": device, "parts": count, "dtype": dtype.to_string(), "shape": shape });
    Ok(Report { object, failure: None })
}

/// The `out` and `lse` of a file, whose types and shapes suit each other.
fn parse<'a>(path: &Path, bytes: &'a [u8], layout: Layout) -> Result<[TensorView<'a>; 2]> {
    let (file, path) = (file::deserialize(path, bytes)?, path.display());
    let count = file.names().into_iter().filter(|name| !APPENDED.contains(name)).count();
    let (Ok(out), Ok(lse), 2) = (file.tensor("out"), file.tensor("lse"), count) else {
        let mut names = file.names();
        names.sort_unstable();
        refuse!("{path} has the tensors {names:?}; expected out and lse, as `run --output` writes them");
    };
    if !matches!(out.dtype(), Dtype::F16 | Dtype::BF16) {
        refuse!("`out` in {path} has type {}; expected F16 or BF16", out.dtype());
    }
    let wanted = match (out.shape(), layout) {
        (&[batch, length, heads, _], Layout::Bshd) | (&[batch, heads, length, _], Layout::Bhsd) => {
            vec![batch, heads, length]
        }
        (&[tokens, heads, _], Layout::Bshd) => vec![heads, tokens],
        (shape, _) => refuse!("`out` in {path} has shape {shape:?}; expected four axes, or three with --layout bshd"),
    };
    let (dtype, shape) = (lse.dtype(), lse.shape());
    if dtype != Dtype::F32 || shape != wanted {
        refuse!("`lse` in {path} is {dtype} {shape:?}; expected F32 {wanted:?}, to match `out` under this --layout");
    }
    Ok([out, lse])
}
