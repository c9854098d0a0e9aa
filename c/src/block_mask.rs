//! Block masks, and making one of a boolean mask.

use crate::engine::{Engine, borrow};
use crate::pointers::checked;
use crate::status::{Result, Status, guarded, invalid};
use crate::tensor::{FERROFLASH_I32, Tensor, pair};
use ferroflash::raw::{Stream, View};
use std::ffi::c_void;

/// Lists of the visible blocks of scores, in i32 tensors. It never grows. One that is all zeros is absent.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct BlockMask {
    /// The side of a block: 64 or 128.
    pub block_size: u64,
    /// (batch, heads, rows of blocks), of which any may be 1: the length of each row's list.
    pub counts: Tensor,
    /// The same, then the room of a list: each entry's column of blocks.
    pub indices: Tensor,
    /// With `bits`, and as `indices`: each entry's pattern, or -1 for a full block. Without it all are full.
    pub patterns: Tensor,
    /// (patterns, block_size or 1, block_size / 32): query i sees key j of a block if [i][j / 32] has bit j % 32.
    pub bits: Tensor,
}

impl BlockMask {
    pub(crate) fn optional(&self) -> Result<Option<ferroflash::BlockMask<View>>> {
        let lists = pair([("block_mask.counts", &self.counts), ("block_mask.indices", &self.indices)])?;
        let partial = pair([("block_mask.patterns", &self.patterns), ("block_mask.bits", &self.bits)])?;
        let Some([counts, indices]) = lists else {
            let is_absent = self.block_size == 0 && partial.is_none();
            return if is_absent { Ok(None) } else { Err(invalid("block_mask.counts", "absent", "a tensor")) };
        };
        let mask = ferroflash::BlockMask::new(self.block_size as usize, counts, indices);
        Ok(Some(partial.map_or(mask, |[patterns, bits]| mask.partial(patterns, bits))))
    }
}

/// # Safety
/// Each pointer is null or points to a value of its type.
unsafe fn read(mask: *const Tensor, into: *const BlockMask) -> Result<(View, ferroflash::BlockMask<View>)> {
    // SAFETY: they are not null, so the caller vouches for them.
    let (mask, into) = unsafe { (checked("mask", mask)?.read(), checked("block_mask", into)?.read()) };
    Ok((mask.required("mask")?, into.optional()?.ok_or_else(|| invalid("block_mask", "absent", "four tensors"))?))
}

/// Describes the block mask that `ferroflash_block_mask_build` makes of a boolean `mask`. It sets every field, with
/// null for each tensor's `data`. Allocate the tensors, and fill those in.
///
/// # Safety
/// `block_mask` is writable. No tensor is touched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_block_mask_describe(
    mask: *const Tensor,
    block_size: u64,
    block_mask: *mut BlockMask,
) -> Status {
    // SAFETY: the caller vouches for the pointers that are not null.
    guarded(|| unsafe {
        let mask = checked("mask", mask)?.read().required("mask")?;
        let shapes = ferroflash::BlockMask::shapes_for(mask.shape(), block_size as usize)?;
        let [counts, indices, patterns, bits] = shapes.map(|shape| Tensor::unallocated(FERROFLASH_I32, &shape));
        checked("block_mask", block_mask)?.write(BlockMask { block_size, counts, indices, patterns, bits });
        Ok(())
    })
}

/// Checks the arguments of `ferroflash_block_mask_build` and loads its kernels.
///
/// # Safety
/// As `ferroflash_forward_preload`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_block_mask_preload(
    engine: *const Engine,
    mask: *const Tensor,
    block_mask: *const BlockMask,
) -> Status {
    // SAFETY: the caller vouches for the pointers that are not null.
    guarded(|| unsafe {
        let (mask, into) = read(mask, block_mask)?;
        Ok(borrow(engine)?.preload_block_mask(mask, &into)?)
    })
}

/// Queues the work that fills a block mask from a boolean one. It needs no workspace.
///
/// # Safety
/// As `ferroflash_forward`, where the block mask's tensors are the outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_block_mask_build(
    engine: *const Engine,
    mask: *const Tensor,
    block_mask: *const BlockMask,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller vouches for the pointers that are not null, the memory and the stream.
    guarded(|| unsafe {
        let (mask, into) = read(mask, block_mask)?;
        Ok(borrow(engine)?.build_block_mask(mask, &into, Stream::from_raw(stream))?)
    })
}
