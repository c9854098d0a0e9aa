//! The masks and the bias of an input file.

use super::extras::{integers, named};
use super::types;
use crate::failure::{Result, refuse};
use crate::problem::{Bytes, Masks};
use ferroflash::{BlockMask, DType};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::path::Display;

pub const NAMES: [&str; 5] = ["key_ranges", "mask", "bias", "relative_bias", "indices"];
pub const BLOCKS: [&str; 4] = ["block_counts", "block_indices", "block_patterns", "block_bits"];

type Named<'a> = (String, TensorView<'a>);

/// As in PyTorch, a tensor that lacks leading axes is broadcast along them.
pub fn read(file: &SafeTensors, path: &Display, block_size: Option<usize>) -> Result<Masks> {
    let rank = if file.tensor("cu_seqlens_q").is_ok() { 3 } else { 4 };
    let get = |name, read: fn(Named) -> Result<Bytes>, rank: usize| {
        let with_rank = |Bytes { dtype, shape, bytes }| Bytes {
            dtype,
            shape: [vec![1; rank.saturating_sub(shape.len())], shape].concat(),
            bytes,
        };
        named(file, path, name).map(|tensor| read(tensor).map(with_rank)).transpose()
    };
    let lists = get("block_counts", list, rank - 1)?.zip(get("block_indices", list, rank)?);
    let partial = get("block_patterns", list, rank)?.zip(get("block_bits", bits, 3)?);
    let of_bits = partial.as_ref().map(|(_, bits)| 32 * bits.shape[bits.shape.len() - 1]);
    let block_mask = match (lists, block_size.or(of_bits)) {
        (None, Some(size)) => refuse!("--block-size is {size}; expected it only for a file with `block_counts`"),
        (None, None) => None,
        (Some(_), None) => refuse!("{path} has `block_counts` but no `block_bits`; expected --block-size, 64 or 128"),
        (Some((counts, indices)), Some(size)) => Some(
            partial
                .into_iter()
                .fold(BlockMask::new(size, counts, indices), |mask, (patterns, bits)| mask.partial(patterns, bits)),
        ),
    };
    let bias = file.tensor("bias").or(file.tensor("relative_bias"));
    Ok(Masks {
        key_ranges: get("key_ranges", list, rank - 1)?,
        mask: get("mask", booleans, rank)?,
        block_mask,
        indices: get("indices", list, 3)?,
        bias: get("bias", floats, rank)?,
        relative_bias: get("relative_bias", floats, 2)?,
        stored_bias: bias.map_or(Vec::new(), |bias| bias.shape().into()),
    })
}

fn as_it_is(dtype: DType, tensor: &TensorView) -> Result<Bytes> {
    Ok(Bytes { dtype, shape: tensor.shape().into(), bytes: tensor.data().into() })
}

fn list((name, tensor): Named) -> Result<Bytes> {
    let narrow = |number: i64| i32::try_from(number).or_else(|_| refuse!("{name} holds {number}; expected 32 bits"));
    let numbers = integers(&name, &tensor)?.into_iter().map(narrow).collect::<Result<Vec<_>>>()?;
    Ok(Bytes { dtype: DType::I32, shape: tensor.shape().into(), bytes: bytemuck::cast_slice(&numbers).into() })
}

fn bits((name, tensor): Named) -> Result<Bytes> {
    match tensor.dtype() {
        Dtype::I32 | Dtype::U32 => as_it_is(DType::I32, &tensor),
        other => refuse!("{name} has type {other}; expected I32 or U32"),
    }
}

fn booleans((name, tensor): Named) -> Result<Bytes> {
    match tensor.dtype() {
        Dtype::BOOL | Dtype::U8 => as_it_is(DType::Bool, &tensor),
        other => refuse!("{name} has type {other}; expected BOOL or U8. Numbers to add to the scores are named `bias`"),
    }
}

fn floats((name, tensor): Named) -> Result<Bytes> {
    match types::of(tensor.dtype()) {
        Some(dtype) => as_it_is(dtype, &tensor),
        None => refuse!("{name} has type {}; expected F32, or the type of q", tensor.dtype()),
    }
}
