//! Writing new tokens to a cache by a slot for each.

use crate::engine::{Engine, borrow};
use crate::pointers::{Growing, read};
use crate::status::{Result, Status, guarded};
use crate::tensor::{Tensor, pair};
use ferroflash::NewTokens;
use ferroflash::raw::{Stream, View};
use std::ffi::c_void;

/// The arguments of a write to a cache. Zero it, then set `size` and what you need.
#[derive(Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct WriteCacheArgs {
    /// `sizeof(ferroflash_write_cache_args)`.
    pub size: usize,
    /// Needed: i32 or i64 (tokens). Slot s is row s % page size of page s / page size. A token with -1 is skipped.
    pub slot_mapping: Tensor,
    /// Needed: f16 or bf16 (tokens, kv_heads, dim).
    pub k: Tensor,
    /// Needed, and written: (pages, page size, kv_heads, dim), of the type of `k` or e4m3.
    pub k_cache: Tensor,
    /// With `v_cache`, the same for the values. MLA has none.
    pub v: Tensor,
    pub v_cache: Tensor,
    /// f32 (kv_heads), for an e4m3 cache: the tokens are divided by them. The default is 1.
    pub k_descale: Tensor,
    pub v_descale: Tensor,
}

// SAFETY: it holds only a 64-bit number and tensors.
unsafe impl Growing for WriteCacheArgs {
    const FIRST_SIZE: usize = 624;
}

/// # Safety
/// `args` is null or points to a struct of the size that it states.
unsafe fn call(args: *const WriteCacheArgs) -> Result<(NewTokens<View>, View, Option<View>)> {
    // SAFETY: the caller vouches for it.
    let args = unsafe { read("args", args) }?;
    let mut new = NewTokens::new(args.slot_mapping.required("slot_mapping")?, args.k.required("k")?);
    let values = pair([("v", &args.v), ("v_cache", &args.v_cache)])?;
    new = values.map_or(new, |[v, _]| new.values(v));
    new = args.k_descale.optional("k_descale")?.map_or(new, |descale| new.k_descale(descale));
    new = args.v_descale.optional("v_descale")?.map_or(new, |descale| new.v_descale(descale));
    Ok((new, args.k_cache.required("k_cache")?, values.map(|[_, cache]| cache)))
}

/// Checks a write and loads its kernel.
///
/// # Safety
/// As `ferroflash_forward_preload`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_write_cache_preload(engine: *const Engine, args: *const WriteCacheArgs) -> Status {
    // SAFETY: the caller vouches for the pointers that are not null.
    guarded(|| unsafe {
        let (new, k_cache, v_cache) = call(args)?;
        Ok(borrow(engine)?.preload_write_cache(&new, k_cache, v_cache)?)
    })
}

/// Queues writing tokens to their slots, of which no two are the same. It needs no workspace.
///
/// # Safety
/// As `ferroflash_forward`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_write_cache(
    engine: *const Engine,
    args: *const WriteCacheArgs,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller vouches for the pointers that are not null, the memory and the stream.
    guarded(|| unsafe {
        let (new, k_cache, v_cache) = call(args)?;
        Ok(borrow(engine)?.write_cache(&new, k_cache, v_cache, Stream::from_raw(stream))?)
    })
}
