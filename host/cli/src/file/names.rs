//! Which tensors an input file may have, and which go together.

use super::{cache, extras, masks};
use crate::failure::{Result, refuse};
use crate::problem::Operand;
use safetensors::SafeTensors;
use std::path::Display;

/// A tensor, and one that it needs.
const NEEDS: [(&str, &str); 16] = [
    ("cu_seqlens_k", "cu_seqlens_q"),
    ("block_table", "cache_seqlens"),
    ("cache_batch_idx", "cache_seqlens"),
    ("cache_leftpad", "cache_seqlens"),
    ("k_new", "v_new"),
    ("v_new", "k_new"),
    ("k_new", "cache_seqlens"),
    ("rotary_cos", "rotary_sin"),
    ("rotary_sin", "rotary_cos"),
    ("rotary_cos", "k_new"),
    ("dlse", "dout"),
    ("block_counts", "block_indices"),
    ("block_indices", "block_counts"),
    ("block_patterns", "block_bits"),
    ("block_bits", "block_patterns"),
    ("block_bits", "block_counts"),
];

pub fn check(file: &SafeTensors, path: &Display, has_values_in_keys: bool) -> Result<()> {
    let operands = Vec::from_iter(Operand::ALL.iter().map(|operand| operand.name()));
    let known = [
        &operands[..],
        &extras::NAMES,
        &extras::DESCALES,
        &cache::LISTS,
        &cache::ROTARY,
        &masks::NAMES,
        &masks::BLOCKS,
    ]
    .concat();
    if let Some(name) = file.names().into_iter().filter(|name| !known.contains(name)).min() {
        refuse!("{path} has an unknown tensor `{name}`; expected only {}", known.join(", "));
    }
    let has = |name| file.tensor(name).is_ok();
    if let Some(name) = ["q", "k"].into_iter().chain((!has_values_in_keys).then_some("v")).find(|name| !has(name)) {
        refuse!("{path} has no tensor `{name}`; expected q, k and v, or with --mla q and k");
    }
    if has_values_in_keys && has("v") {
        refuse!("{path} has `v`; expected none with --mla, where the values are columns of `k`");
    }
    if let Some((name, needed)) = NEEDS.iter().find(|(name, needed)| has(name) && !has(needed)) {
        refuse!("{path} has `{name}` but no tensor `{needed}`, which it needs");
    }
    match ["cu_seqlens_q", "cu_seqlens_k", "cache_seqlens"].map(has) {
        [_, true, true] => refuse!("{path} has both `cu_seqlens_k` and `cache_seqlens`; expected one of them"),
        [true, false, false] => {
            refuse!("{path} has `cu_seqlens_q` but no tensor `cu_seqlens_k`; expected that or `cache_seqlens`")
        }
        _ => Ok(()),
    }
}
