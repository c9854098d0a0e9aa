//! The element types of an input file.

use super::{cache, extras};
use crate::failure::{Result, refuse};
use crate::problem::{Operand, Types};
use ferroflash::DType;
use safetensors::{Dtype, SafeTensors};
use std::path::Display;

/// The type of a tensor of floats.
pub fn of(dtype: Dtype) -> Option<DType> {
    match dtype {
        Dtype::F16 => Some(DType::F16),
        Dtype::BF16 => Some(DType::Bf16),
        Dtype::F32 => Some(DType::F32),
        Dtype::F8_E4M3 => Some(DType::E4m3),
        _ => None,
    }
}

/// The types to run a file in. Its own win, except that f32 is rounded, and that `asked` may quantise any.
pub fn choose(file: &SafeTensors, path: &Display, asked: Types) -> Result<Types> {
    let (mut wide, qkv) = (None, Operand::QKV.map(Operand::name));
    for name in Operand::ALL.iter().map(|operand| operand.name()).chain(cache::ROTARY) {
        let Ok(stored) = file.tensor(name).map(|tensor| tensor.dtype()) else { continue };
        match (of(stored), qkv.contains(&name)) {
            (Some(DType::F32), _) | (Some(DType::E4m3), true) => {}
            (None, true) => refuse!("`{name}` in {path} has type {stored}; expected F16, BF16, F32 or F8_E4M3"),
            (None | Some(DType::E4m3), _) => refuse!("`{name}` in {path} has type {stored}; expected F16, BF16 or F32"),
            (Some(own), _) => {
                let first = *wide.get_or_insert(own);
                if own != first {
                    refuse!("`{name}` in {path} is {own}; expected {first}, like the tensors before it");
                }
            }
        }
    }
    let is_e4m3 = |name| file.tensor(name).is_ok_and(|tensor| tensor.dtype() == Dtype::F8_E4M3);
    if let Some((name, like)) = [("k", "q"), ("v", "k"), ("k", "v")]
        .into_iter()
        .find(|&(a, b)| file.tensor(a).is_ok() && !is_e4m3(a) && is_e4m3(b))
    {
        refuse!("`{name}` in {path} is not F8_E4M3; expected that, like `{like}`");
    }
    let mut descales = extras::DESCALES.into_iter().zip(qkv);
    if let Some((descale, name)) = descales.find(|&(descale, name)| file.tensor(descale).is_ok() && !is_e4m3(name)) {
        refuse!("{path} has `{descale}`, but `{name}` is not F8_E4M3; expected a descale only for that type");
    }
    let q = if is_e4m3("q") || asked.q == DType::E4m3 { DType::E4m3 } else { wide.unwrap_or(asked.q) };
    Types::new(q, (is_e4m3("k") || asked.has_e4m3()).then_some(DType::E4m3))
}
