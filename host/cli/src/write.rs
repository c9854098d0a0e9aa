//! `ferroflash write`.

use crate::args::WriteArgs;
use crate::failure::{Result, refuse};
use crate::tensors::Named;
use crate::terminal::report::{self, Report};
use crate::{device, file};
use ferroflash::{NewTokens, Tensor};
use serde_json::json;
use std::collections::HashSet;

const SLOTS: &str = "slot_mapping";
const FLOATS: [&str; 6] = ["k_new", "k", "v_new", "v", "k_descale", "v_descale"];

pub fn write(args: &WriteArgs, json: bool) -> Result<Report> {
    file::require_writable(&args.output)?;
    let map = file::map_as("the input", &args.input)?;
    let (input, path) = (file::deserialize(&args.input, &map)?, args.input.display());
    if let Some(name) = input.names().into_iter().filter(|name| *name != SLOTS && !FLOATS.contains(name)).min() {
        refuse!("{path} has an unknown tensor `{name}`; expected only {SLOTS}, {}", FLOATS.join(", "));
    }
    let device = args.device.device.open()?;
    device::require_room(&device, map.len() as f64)?;
    let [k_new, k, v_new, v, k_descale, v_descale] = FLOATS.map(|name| -> Result<_> {
        let Ok(tensor) = input.tensor(name) else { return Ok(None) };
        let Some(dtype) = file::float_type(tensor.dtype()) else {
            refuse!("`{name}` in {path} has type {}; expected F16, BF16, F32 or F8_E4M3", tensor.dtype());
        };
        Ok(Some(Tensor::from_bytes(&device, dtype, tensor.shape(), tensor.data())?))
    });
    let (Ok(listed), Some(k_new), Some(mut k)) = (input.tensor(SLOTS), k_new?, k?) else {
        refuse!("{path} lacks a tensor; expected at least {SLOTS}, k_new and k");
    };
    let (v_new, mut v, k_descale, v_descale) = (v_new?, v?, k_descale?, v_descale?);
    let slots = file::integers(&format!("`{SLOTS}` in {path}"), &listed)?;
    let written = count_written(&slots, k.shape().iter().take(2).product())?;

    let slot_mapping = Tensor::from_slice(&device, listed.shape(), &slots)?;
    let mut new = NewTokens::new(&slot_mapping, &k_new);
    new = v_new.iter().fold(new, NewTokens::values);
    new = k_descale.iter().fold(new, NewTokens::k_descale);
    new = v_descale.iter().fold(new, NewTokens::v_descale);
    device.write_cache(&new, &mut k, v.as_mut().map(Tensor::view_mut))?;
    let results = [("k_cache", Some(k)), ("v_cache", v), ("k_descale", k_descale), ("v_descale", v_descale)];
    let results = results.iter().filter_map(|(name, tensor)| Some(Named::of(name, tensor.as_ref()?)));
    file::write(&args.output, &results.collect::<Result<Vec<_>>>()?)?;

    if !json {
        let (name, tokens, path) = (device.name(), slots.len(), args.output.display());
        report::print(format_args!("device   {name}\nwrote    {written} of {tokens} tokens to {path}"))?;
    }
    let object = json!({ "device": device::describe(&device), "tokens": slots.len(), "written": written });
    Ok(Report { object, failure: None })
}

/// Refuses the numbers that the kernel would skip, other than -1, and a slot that is named twice.
fn count_written(slots: &[i64], capacity: usize) -> Result<usize> {
    let mut written = HashSet::new();
    for (token, &slot) in slots.iter().enumerate().filter(|&(_, &slot)| slot != -1) {
        if !(0..capacity as i64).contains(&slot) || !written.insert(slot) {
            refuse!("{SLOTS}[{token}] is {slot}; expected -1, or one of the {capacity} slots that no other token has");
        }
    }
    Ok(written.len())
}
