//! The offsets, descales, slopes, sinks and `dlse` of an input file.

use crate::failure::{Result, refuse};
use crate::problem::{Extras, KvCache, Table};
use crate::terminal::report::notice;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::path::Display;

pub const NAMES: [&str; 5] = ["cu_seqlens_q", "cu_seqlens_k", "alibi_slopes", "sinks", "dlse"];
pub const DESCALES: [&str; 3] = ["q_descale", "k_descale", "v_descale"];

/// A tensor that the file has, and what messages call it.
pub fn named<'a>(file: &SafeTensors<'a>, path: &Display, name: &str) -> Option<(String, TensorView<'a>)> {
    file.tensor(name).ok().map(|tensor| (format!("`{name}` in {path}"), tensor))
}

/// `tokens` are the lengths of q and k. A cache gets the offsets of the queries.
pub fn read(file: &SafeTensors, path: &Display, tokens: [usize; 2], cache: Option<KvCache>) -> Result<Extras> {
    let [q, k, alibi_slopes, sinks, dlse] = NAMES.map(|name| named(file, path, name));
    let (q, k) = (q.map(|q| offsets(q, tokens[0])).transpose()?, k.map(|k| offsets(k, tokens[1])).transpose()?);
    let [q_descale, k_descale, v_descale] = DESCALES.map(|name| named(file, path, name).map(descale).transpose());
    Ok(Extras {
        offsets: q.clone().zip(k).map(Into::into),
        cache: cache.map(|cache| KvCache { query_offsets: q, ..cache }),
        descales: [q_descale?, k_descale?, v_descale?],
        alibi_slopes: alibi_slopes.map(table).transpose()?,
        sinks: sinks.map(table).transpose()?,
        dlse: dlse.map(table).transpose()?,
        ..Extras::default()
    })
}

pub fn integers(name: &str, tensor: &TensorView) -> Result<Vec<i64>> {
    match tensor.dtype() {
        Dtype::I32 => Ok(bytemuck::pod_collect_to_vec::<_, i32>(tensor.data()).into_iter().map(i64::from).collect()),
        Dtype::I64 => Ok(bytemuck::pod_collect_to_vec(tensor.data())),
        other => refuse!("{name} has type {other}; expected I32 or I64"),
    }
}

fn offsets((name, tensor): (String, TensorView), tokens: usize) -> Result<Vec<i32>> {
    let wide = integers(&name, &tensor)?;
    let (&[_], Some(&first), Some(&last)) = (tensor.shape(), wide.first(), wide.last()) else {
        refuse!("{name} has shape {:?}; expected one axis of batch + 1 offsets", tensor.shape());
    };
    if first != 0 {
        refuse!("{name} starts at {first}; expected 0, and then the running sum of the lengths");
    }
    if let Some((index, pair)) = (1..).zip(wide.windows(2)).find(|(_, pair)| pair[1] < pair[0]) {
        refuse!(
            "{name} falls from {} to {} at index {index}; expected the running sum of the lengths",
            pair[0],
            pair[1]
        );
    }
    if last as u64 > tokens as u64 || last > i32::MAX.into() {
        refuse!("{name} ends at {last}; expected at most the tensor's {tokens} tokens, and under 2^30");
    }
    if (last as usize) < tokens {
        notice(format_args!("note: {name} ends at {last} of {tokens} tokens; the rest belong to no sequence"));
    }
    Ok(wide.into_iter().map(|offset| offset as i32).collect())
}

fn descale((name, tensor): (String, TensorView)) -> Result<Table> {
    let table = table((name.clone(), tensor))?;
    match table.values.iter().find(|&&value| value <= 0.0) {
        Some(value) => refuse!("{name} holds {value}; expected numbers above 0"),
        None => Ok(table),
    }
}

fn table((name, tensor): (String, TensorView)) -> Result<Table> {
    if tensor.dtype() != Dtype::F32 {
        refuse!("{name} has type {}; expected F32", tensor.dtype());
    }
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(tensor.data());
    if let Some(value) = values.iter().find(|value| !value.is_finite()) {
        refuse!("{name} holds {value}; expected finite numbers");
    }
    Ok(Table { shape: tensor.shape().into(), values })
}
