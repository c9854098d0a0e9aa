//! The signatures of the first release, which programs written against it rely on. They have only to compile.

#![allow(clippy::type_complexity, reason = "the types are what is tested")]

use candle_core::{Result, Tensor};
use ferroflash_candle::*;

const _: fn(&Tensor, &Tensor, &Tensor, f32, bool) -> Result<Tensor> = flash_attn;
const _: fn(&Tensor, &Tensor, &Tensor, f32, Option<usize>, Option<usize>) -> Result<Tensor> = flash_attn_windowed;
const _: fn(&Tensor, &Tensor, &Tensor, &Tensor, f32, bool) -> Result<Tensor> = flash_attn_alibi;
const _: fn(&Tensor, &Tensor, &Tensor, &Tensor, f32, Option<usize>, Option<usize>) -> Result<Tensor> =
    flash_attn_alibi_windowed;
const _: fn(&Tensor, &Tensor, &Tensor, Option<&Tensor>, f32, Option<usize>, Option<usize>, f32) -> Result<Tensor> =
    flash_attn_alibi_windowed_softcap;
const _: fn(&Tensor, &Tensor, &Tensor, &Tensor, &Tensor, usize, usize, f32, bool) -> Result<Tensor> = flash_attn_varlen;
const _: fn(
    &Tensor,
    &Tensor,
    &Tensor,
    &Tensor,
    &Tensor,
    usize,
    usize,
    f32,
    Option<usize>,
    Option<usize>,
) -> Result<Tensor> = flash_attn_varlen_windowed;
const _: fn(&Tensor, &Tensor, &Tensor, &Tensor, &Tensor, &Tensor, usize, usize, f32, bool) -> Result<Tensor> =
    flash_attn_varlen_alibi;
const _: fn(
    &Tensor,
    &Tensor,
    &Tensor,
    &Tensor,
    &Tensor,
    &Tensor,
    usize,
    usize,
    f32,
    Option<usize>,
    Option<usize>,
) -> Result<Tensor> = flash_attn_varlen_alibi_windowed;
const _: fn(
    &Tensor,
    &Tensor,
    &Tensor,
    Option<&Tensor>,
    &Tensor,
    &Tensor,
    usize,
    usize,
    f32,
    Option<usize>,
    Option<usize>,
    f32,
) -> Result<Tensor> = flash_attn_varlen_alibi_windowed_softcap;
const _: fn(
    &Tensor,
    &Tensor,
    &Tensor,
    &Tensor,
    &Tensor,
    &Tensor,
    Option<&Tensor>,
    usize,
    usize,
    f32,
    Option<usize>,
    Option<usize>,
    usize,
    Option<f32>,
) -> Result<Tensor> = flash_attn_varlen_paged_windowed;
