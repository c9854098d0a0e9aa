//! The cache of an input file.

use super::extras::{integers, named};
use super::floats;
use crate::failure::{Result, refuse};
use crate::problem::{KvCache, RotaryTables, Table};
use ferroflash::DType;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::path::Display;

pub const LISTS: [&str; 4] = ["cache_seqlens", "block_table", "cache_batch_idx", "cache_leftpad"];
pub const ROTARY: [&str; 2] = ["rotary_cos", "rotary_sin"];

/// The cache, if there is one, but for its offsets and new tokens. The rotary tables get `dtype` unless both are f32.
pub fn read(file: &SafeTensors, path: &Display, dtype: DType) -> Result<Option<KvCache>> {
    let [seqlens, block_table, batch_idx, leftpad] = LISTS.map(|name| named(file, path, name).map(list).transpose());
    let Some(seqlens) = seqlens? else { return Ok(None) };
    let are_f32 = ROTARY.iter().all(|name| file.tensor(name).is_ok_and(|tensor| tensor.dtype() == Dtype::F32));
    let dtype = if are_f32 { DType::F32 } else { dtype };
    let [cos, sin] = ROTARY.map(|name| -> Result<_> {
        let Ok(tensor) = file.tensor(name) else { return Ok(None) };
        let values =
            if are_f32 { tensor.data().into() } else { floats::load(name, &tensor, dtype, false)?.bytes().into() };
        Ok(Some(Table { shape: tensor.shape().into(), values }))
    });
    let rotary = cos?.zip(sin?).map(|(cos, sin)| RotaryTables { dtype, tables: [cos, sin], interleaved: false });
    let (block_table, batch_idx, leftpad) = (block_table?, batch_idx?, leftpad?);
    Ok(Some(KvCache { block_table, batch_idx, leftpad, rotary, ..KvCache::new(seqlens, None) }))
}

fn list((name, tensor): (String, TensorView)) -> Result<Table<i32>> {
    let narrow = |wide: i64| match wide.try_into() {
        Ok(number) => Ok(number),
        Err(_) => refuse!("{name} holds {wide}; expected numbers that fit in 32 bits"),
    };
    let values = integers(&name, &tensor)?.into_iter().map(narrow).collect::<Result<_>>()?;
    Ok(Table { shape: tensor.shape().into(), values })
}
