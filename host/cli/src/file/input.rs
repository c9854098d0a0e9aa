//! The problem in an input file.

use super::floats::{load, note_if_not_finite};
use super::open::deserialize;
use super::{cache, extras, masks, names, types};
use crate::failure::{Result, refuse};
use crate::problem::{Extents, Extras, KvCache, Layout, Mla, Operand, Operands, Shape, Types};
use crate::tensors::{Elements, Inputs, quantise};
use crate::terminal::report::notice;
use ferroflash::DType;
use safetensors::tensor::TensorView;
use std::path::Path;

/// The queries, keys and values of a file whose names, types and ranks are in order.
pub struct InputFile<'a> {
    tensors: Operands<Option<TensorView<'a>>>,
    layout: Layout,
    pub shape: Shape,
}

impl<'a> InputFile<'a> {
    /// `asked` says what to round f32 to, and what to quantise.
    pub fn parse(
        path: &Path,
        bytes: &'a [u8],
        layout: Layout,
        asked: Types,
        block_size: Option<usize>,
        has_values_in_keys: bool,
    ) -> Result<Self> {
        let (file, path) = (deserialize(path, bytes)?, path.display());
        names::check(&file, &path, has_values_in_keys)?;
        let tensors = Operands::from_fn(|operand| file.tensor(operand.name()).ok());
        let [queries, keys] = ["cu_seqlens_q", "cu_seqlens_k"].map(|name| file.tensor(name).is_ok());

        let Operands { q, k, v, k_new, v_new, qv, .. } = Operands::try_from_fn(|operand| {
            let (name, Some(tensor)) = (operand.name(), &tensors[operand]) else { return Ok(Extents::default()) };
            let packed = if matches!(operand, Operand::K | Operand::V) { keys } else { queries };
            let stored = match (tensor.shape(), packed) {
                (&[batch, a, b, dim], false) => [batch, a, b, dim],
                (&[a, b, dim], true) => [1, a, b, dim],
                (shape, true) => {
                    refuse!("`{name}` in {path} has shape {shape:?}; expected three axes in a packed batch")
                }
                (shape, false) => refuse!(
                    "`{name}` in {path} has shape {shape:?}; expected four axes, ordered by --layout, \
                     or three with offsets of its own"
                ),
            };
            Ok(layout.reorder(stored).into())
        })?;
        let types = types::choose(&file, &path, asked)?;
        let new = tensors.k_new.is_some().then_some([k_new, v_new]);
        let cache = cache::read(&file, &path, types.out)?.map(|cache| KvCache { new, ..cache });
        let extras = extras::read(&file, &path, [q.length, k.length], cache)?;
        let extras = Extras { masks: masks::read(&file, &path, block_size)?, ..extras }.into();
        let (v, mla) = (if has_values_in_keys { k } else { v }, tensors.qv.is_some().then_some(Mla::Qv(qv)));
        let shape = Shape { types, q, k, v, extras, backward: tensors.dout.is_some(), mla };
        for (name, wanted) in [("dout", shape.stored_out(layout).shape), ("dlse", shape.stored_lse())] {
            if let Some(tensor) = file.tensor(name).ok().filter(|tensor| tensor.shape() != wanted) {
                let (given, like) = (tensor.shape(), &name[1..]);
                refuse!("`{name}` in {path} has shape {given:?}; expected {wanted:?}, like `{like}`");
            }
        }
        Ok(Self { tensors, layout, shape })
    }

    /// Reads the data for `shape`, which is the file's with any options, and gains the descales of what is quantised.
    pub fn load(&self, mut shape: Shape) -> Result<(Shape, Inputs)> {
        let tensors = Operands::try_from_fn(|operand| {
            let (name, dtype) = (operand.name(), shape.types.stored()[operand]);
            let is_cache = shape.cache().is_some() && matches!(operand, Operand::K | Operand::V);
            let Some(tensor) = &self.tensors[operand] else { return Ok(Elements::from_bytes(dtype, &[])) };
            match types::of(tensor.dtype()) {
                Some(own) if dtype == DType::E4m3 && own != dtype && self.tensors.qv.is_some() => {
                    refuse!("`{name}` is {own} beside `qv`; expected F8_E4M3 already, with one descale for `k` and `v`")
                }
                Some(own) if dtype == DType::E4m3 && own != dtype => {
                    notice(format_args!("note: `{name}` is {own}, and is quantised to e4m3"));
                    let (values, descale) = quantise::tensor(&shape, self.layout, operand, tensor.data(), own)?;
                    shape.extras_mut().descales[operand as usize] = Some(descale);
                    note_if_not_finite(name, &values, is_cache);
                    Ok(values)
                }
                _ => load(name, tensor, dtype, is_cache),
            }
        })?;
        if shape.has_values_in_keys() {
            shape.extras_mut().descales[2] = shape.extras.descales[1].clone();
        }
        Ok((shape, Inputs { layout: self.layout, tensors }))
    }
}
