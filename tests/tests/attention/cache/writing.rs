//! Writing by slot. Every check compares both caches, whole, bit for bit.

use crate::{
    case::{Layout, rounded},
    check::bytes,
    placed::Placed,
};
use anyhow::{Result, ensure};
use ferroflash::{
    Arch, Device, Element, NewTokens, Tensor,
    float8::F8E4M3,
    half::{bf16, f16},
    random,
    raw::View,
};
use ferroflash_tests::{Config, Suite};

/// Of 3 pages of 5. Only the first four name a slot.
const SLOTS: [i64; 10] = [14, 0, 7, 5, -1, 15, -2, i32::MAX as i64, i32::MIN as i64, (1 << 32) + 3];
const DESCALES: [f32; 3] = [0.003, 0.5, 7.0];

pub fn add(suite: &mut Suite, config: Config) {
    if config.is_auto() && config.arch == Arch::Sm80 {
        suite.add("cache::writes_by_slot", |device| {
            writes::<bf16, bf16>(device, &[576], true)?;
            writes::<f16, f16>(device, &[72, 8], false)?;
            writes::<bf16, F8E4M3>(device, &[128, 48], false)?;
            writes::<f16, F8E4M3>(device, &[576], true)
        });
    }
}

fn writes<T: Element, KV: Element>(device: &Device, dims: &[usize], is_i64: bool) -> Result<()> {
    let (tokens, heads, quantises) = (SLOTS.len() - usize::from(!is_i64), DESCALES.len(), T::DTYPE != KV::DTYPE);
    let slots = match is_i64 {
        true => Tensor::from_slice(device, &[tokens], &SLOTS)?,
        false => Tensor::from_slice(device, &[tokens], &SLOTS.map(|slot| slot as i32)[..tokens])?,
    };
    let descales = Tensor::from_slice(device, &[heads], &DESCALES)?;
    let mut parts = Vec::new();
    for (&dim, layout) in dims.iter().zip([Layout::HeadsFirst, Layout::Padded]) {
        let (mut new, values) =
            (Placed::new(device, [1, tokens, heads, dim], Layout::Padded)?, random::normal(tokens * heads * dim, 1));
        let values: Vec<T> = new.store(&rounded(&values))?;
        let cache = Placed::<KV>::new(device, [3, 5, heads, dim], layout)?;
        let mut expected = cache.load()?;
        for (&slot, token) in SLOTS[..4].iter().zip(values.chunks(heads * dim)) {
            for (column, x) in token.iter().enumerate() {
                let descale = if quantises { DESCALES[column / dim] } else { 1.0 };
                expected[slot as usize * heads * dim + column] = KV::from_f32(x.to_f32() / descale);
            }
        }
        parts.push((
            View::new(new.view.address(), T::DTYPE, &new.view.shape()[1..], &new.view.strides()[1..])?,
            cache,
            expected,
            new,
        ));
    }
    let mut new =
        parts[1..].iter().fold(NewTokens::new(slots.view().as_raw(), parts[0].0), |new, part| new.values(part.0));
    if quantises {
        new = new.k_descale(descales.view().as_raw());
        new = parts[1..].iter().fold(new, |new, _| new.v_descale(descales.view().as_raw()));
    }
    // SAFETY: the tensors outlive the work on the device's own stream.
    unsafe {
        device.engine().write_cache(&new, parts[0].1.view, parts.get(1).map(|part| part.1.view), device.stream())
    }?;
    for (index, (_, cache, expected, _)) in parts.iter().enumerate() {
        ensure!(bytes(&cache.load()?) == bytes(expected), "cache {index} of dims {dims:?} is wrong");
    }
    Ok(())
}
