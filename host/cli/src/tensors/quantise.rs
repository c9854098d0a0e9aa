//! Makes a problem's inputs e4m3, with descales that suit their numbers.

use super::elements::Elements;
use super::inputs::Inputs;
use crate::failure::Result;
use crate::problem::{Extents, Layout, Operand, Shape, Table, Types};
use ferroflash::DType;
use ferroflash::fp8::{self, Scope};
use ferroflash::reference::Row;

/// Quantises q, k or v, which `bytes` holds as `dtype`. Returns it and its descales.
pub fn tensor(
    shape: &Shape,
    layout: Layout,
    operand: Operand,
    bytes: &[u8],
    dtype: DType,
) -> Result<(Elements, Table)> {
    let scope = match &shape.extras.offsets {
        Some([queries, keys]) => Scope::Packed(if operand == Operand::Q { queries } else { keys }),
        None if shape.cache().is_some() => Scope::Whole,
        None => Scope::Sequence,
    };
    let extents @ Extents { length, heads, dim, .. } = shape.extents()[operand];
    let quantised = fp8::quantize(shape.stored(layout)[operand].array(bytes, dtype)?, shape.k.heads, scope)?;
    let mut values = quantised.values.clone();
    for (place, vector) in quantised.values.chunks(dim).enumerate() {
        let row = Row { batch: place / heads / length, head: place % heads, query: place / heads % length };
        values[layout.locate(extents, row)..][..dim].copy_from_slice(vector);
    }
    Ok((Elements::E4m3(values), Table { shape: quantised.descale_shape, values: quantised.descale }))
}

/// A 16-bit problem, with those of its inputs quantised that are e4m3 in `types`.
pub fn problem(shape: &Shape, inputs: &Inputs, types: Types) -> Result<(Shape, Inputs)> {
    let (mut quantised, mut tensors) = (shape.with_types(types), inputs.tensors.clone());
    for operand in Operand::QKV.into_iter().filter(|&operand| types.stored()[operand] == DType::E4m3) {
        let wide = &inputs.tensors[operand];
        let (values, descale) = tensor(shape, inputs.layout, operand, wide.bytes(), wide.dtype())?;
        (tensors[operand], quantised.extras_mut().descales[operand as usize]) = (values, Some(descale));
    }
    Ok((quantised, Inputs { layout: inputs.layout, tensors }))
}
