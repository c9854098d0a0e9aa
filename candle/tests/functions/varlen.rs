//! The functions for packed batches.

use crate::unfused::{SCALE, SLOPES, Scores, noise, shifted};
use candle_core::{DType, Device, Result, Tensor};
use ferroflash_candle::*;

crate::tests!(
    varlen,
    varlen_windowed,
    varlen_alibi,
    varlen_alibi_windowed,
    varlen_softcap,
    paged,
    prefix_ranges,
    falling_offsets
);

/// A chunk of a prompt, a decode and a short prompt.
const QUERIES: [u32; 4] = [0, 35, 36, 41];
const KEYS: [u32; 4] = [0, 40, 87, 92];
const MAX_Q: usize = 35;
const MAX_K: usize = 47;

/// `q`, `k`, `v`, and the offsets of the queries and the keys.
fn inputs(dtype: DType, device: &Device) -> Result<[Tensor; 5]> {
    let keys = |seed| noise((92, 2, 64), dtype, seed, device);
    Ok([noise((41, 4, 64), dtype, 0, device)?, keys(1)?, keys(2)?, shifted(&QUERIES, device)?, shifted(&KEYS, device)?])
}

fn part(tensor: &Tensor, offsets: [u32; 4], b: usize) -> Result<Tensor> {
    tensor.narrow(0, offsets[b] as usize, (offsets[b + 1] - offsets[b]) as usize)
}

fn check(scores: Scores, [q, k, v]: [&Tensor; 3], out: Tensor) -> Result<()> {
    assert_eq!(out.dims(), q.dims());
    (0..3).try_for_each(|b| {
        scores.check([part(q, QUERIES, b)?, part(k, KEYS, b)?, part(v, KEYS, b)?], part(&out, QUERIES, b)?)
    })
}

fn varlen(device: &Device) -> Result<()> {
    let [q, k, v, queries, keys] = &inputs(DType::BF16, device)?;
    check(Scores::CAUSAL, [q, k, v], flash_attn_varlen(q, k, v, queries, keys, MAX_Q, MAX_K, SCALE, true)?)?;
    // Bounds that are too small do no harm.
    check(Scores::default(), [q, k, v], flash_attn_varlen(q, k, v, queries, keys, 1, 1, SCALE, false)?)
}

fn varlen_windowed(device: &Device) -> Result<()> {
    let [q, k, v, queries, keys] = &inputs(DType::F16, device)?;
    let scores @ Scores { left, right, .. } = Scores::WINDOW;
    check(scores, [q, k, v], flash_attn_varlen_windowed(q, k, v, queries, keys, MAX_Q, MAX_K, SCALE, left, right)?)
}

fn varlen_alibi(device: &Device) -> Result<()> {
    let ([q, k, v, queries, keys], slopes) = (&inputs(DType::BF16, device)?, &shifted(&SLOPES, device)?);
    let out = flash_attn_varlen_alibi(q, k, v, slopes, queries, keys, MAX_Q, MAX_K, SCALE, true)?;
    check(Scores::CAUSAL.alibi(), [q, k, v], out)
}

fn varlen_alibi_windowed(device: &Device) -> Result<()> {
    let ([q, k, v, queries, keys], slopes) = (&inputs(DType::F16, device)?, &shifted(&SLOPES, device)?);
    let scores @ Scores { left, right, .. } = Scores::WINDOW.alibi();
    let out = flash_attn_varlen_alibi_windowed(q, k, v, slopes, queries, keys, MAX_Q, MAX_K, SCALE, left, right)?;
    check(scores, [q, k, v], out)
}

fn varlen_softcap(device: &Device) -> Result<()> {
    let [q, k, v, queries, keys] = &inputs(DType::BF16, device)?;
    let (scores @ Scores { left, right, .. }, function) =
        (Scores::WINDOW.softcap(2.0), flash_attn_varlen_alibi_windowed_softcap);
    check(scores, [q, k, v], function(q, k, v, None, queries, keys, MAX_Q, MAX_K, SCALE, left, right, 2.0)?)
}

const PAGE: usize = 16;
/// Its first column is no part of the table, and neither are the entries past a sequence's end.
const TABLE: [[u32; 4]; 3] = [[9, 5, 0, 3], [9, 6, 1, 4], [9, 2, u32::MAX, 99]];

fn cache(seed: u64, device: &Device) -> Result<Tensor> {
    noise((7, PAGE, 2, 64), DType::BF16, seed, device)
}

/// The tokens of all sequences, end to end.
fn gather(cache: &Tensor) -> Result<Tensor> {
    let slots = (0..3).flat_map(|b| {
        (0..(KEYS[b + 1] - KEYS[b]) as usize).map(move |j| TABLE[b][1 + j / PAGE] * PAGE as u32 + (j % PAGE) as u32)
    });
    cache.to_device(&Device::Cpu)?.flatten_to(1)?.index_select(&Tensor::from_iter(slots, &Device::Cpu)?, 0)
}

fn prefix_ranges(device: &Device) -> Result<()> {
    const RANGES: [[[i32; 2]; 2]; 3] = [[[2, 20], [15, 38]], [[-1, -1], [3, 47]], [[-4, 3], [0, 0]]];
    let ([q, .., queries, keys], k, v) = (&inputs(DType::BF16, device)?, &cache(1, device)?, &cache(2, device)?);
    let (table, ranges) = (&Tensor::new(&TABLE, device)?.narrow(1, 1, 3)?, &Tensor::new(&RANGES, device)?);
    for scores @ Scores { left, right, .. } in [Scores::CAUSAL, Scores::WINDOW] {
        let function = flash_attn_varlen_paged_windowed;
        let out = function(q, k, v, queries, keys, table, Some(ranges), MAX_Q, MAX_K, SCALE, left, right, PAGE, None)?;
        for (b, prefixes) in RANGES.into_iter().enumerate() {
            let inputs = [part(q, QUERIES, b)?, part(&gather(k)?, KEYS, b)?, part(&gather(v)?, KEYS, b)?];
            Scores { prefixes, ..scores }.check(inputs, part(&out, QUERIES, b)?)?;
        }
    }
    Ok(())
}

pub fn paged(device: &Device) -> Result<()> {
    let ([q, .., queries, keys], k, v) = (&inputs(DType::BF16, device)?, &cache(1, device)?, &cache(2, device)?);
    let signed = TABLE.map(|row| row.map(u32::cast_signed));
    let cases = [
        (Tensor::new(&TABLE, device)?, MAX_Q, Scores::CAUSAL),
        (Tensor::new(&signed, device)?, 1, Scores::WINDOW.softcap(2.0)),
    ];
    for (table, max_q, scores @ Scores { left, right, softcap, .. }) in cases {
        let (table, function) = (&table.narrow(1, 1, 3)?, flash_attn_varlen_paged_windowed);
        let out = function(q, k, v, queries, keys, table, None, max_q, MAX_K, SCALE, left, right, PAGE, softcap)?;
        check(scores, [q, &gather(k)?, &gather(v)?], out)?;
    }
    Ok(())
}

fn falling_offsets(device: &Device) -> Result<()> {
    let ([q, .., queries, _], k) = (&inputs(DType::BF16, device)?, &cache(1, device)?);
    let (keys, table) = (&shifted(&[30u32, 20, 10, 0], device)?, &Tensor::new(&TABLE, device)?.narrow(1, 1, 3)?);
    let function = flash_attn_varlen_paged_windowed;
    let out = function(q, k, k, queries, keys, table, None, MAX_Q, MAX_K, SCALE, None, None, PAGE, None)?;
    let out = out.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
    assert_eq!(out, vec![0.0; q.elem_count()]);
    Ok(())
}
