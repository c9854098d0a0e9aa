//! Splitting a pass's tiles, where they are too few or too uneven to fill the GPU.
//!
//! Each *part* of a tile streams some of its heads and some of its blocks, and stores a partial gradient in f32.
//! [`combine`](super::combine) then adds the parts in a fixed order.

use super::Params;
use super::step::has_extreme_rows;
use crate::divisor::divide;
use crate::mask::KeyBlocks;
use crate::schedule::queue::Job;
use crate::tensor::Tensor;
use crate::tile::{GlobalRows, any};
use crate::work::WorkTile;

/// How each tile is split. The schedule has a head for each part of each of its own heads.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Split {
    /// Parts along the streamed heads. It divides their number.
    pub heads: u32,
    /// Parts along the streamed length, at most [`Self::MOST_LENGTHS`]. A tile with fewer blocks has fewer.
    pub lengths: u32,
    /// The bytes from one part's partial results to the next one's, or 0 if tiles stay whole.
    pub part_stride: u64,
    /// Where the first part of a tile of queries stores its row sums, [`Self::SUM_BYTES`] for each.
    pub sums: Tensor,
}

impl Split {
    pub const MOST_LENGTHS: u32 = 32;
    pub const SUM_BYTES: u64 = 32;

    /// The parts of a tile.
    #[inline]
    pub fn parts(&self) -> u32 {
        self.heads * self.lengths
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.part_stride != 0
    }

    /// From the first part's partial results to those of another.
    #[inline]
    pub(super) fn offset(&self, part: u32) -> u64 {
        part as u64 * self.part_stride
    }

    /// Given the first part's rows of a partial gradient, returns those of another.
    #[inline]
    pub(super) fn rows_of_part(&self, first: GlobalRows, part: u32) -> GlobalRows {
        GlobalRows { addresses: first.addresses.map(|address| address + self.offset(part)), ..first }
    }
}

/// The parts along the length that a tile of these `blocks` has. A query with an extreme LSE looks for its largest
/// logit, and so must see all its keys in one.
///
/// # Safety
/// The warp is converged, and the row statistics have been written.
#[inline]
pub(super) unsafe fn lengths_in_use(params: &Params, is_over_keys: bool, blocks: KeyBlocks) -> u32 {
    let lengths = params.split.lengths.min(blocks.count());
    if !is_over_keys && params.split.lengths > 1 && has_extreme_rows(params) { 1 } else { lengths }
}

/// The work that a scheduled tile stands for, in blocks of so many `rows`, and which part it is.
///
/// # Safety
/// As [`lengths_in_use`].
#[inline]
pub(super) unsafe fn job(params: &Params, is_over_keys: bool, rows: u32, tile: WorkTile) -> Option<(Job, u32)> {
    let blocks = params.window.blocks(&tile, params.schedule.tile_tokens, rows);
    if !params.split.is_on() {
        return Some((Job { tile, blocks }, 0));
    }
    let (head, part) = divide(tile.head, params.split.parts());
    let (of_heads, of_length) = divide(part, params.split.lengths);
    let lengths = lengths_in_use(params, is_over_keys, blocks);
    // A tile streams `params.heads` heads from that many times its KV head.
    let tile = WorkTile { head, kv_head: tile.kv_head * params.split.heads + of_heads, ..tile };
    any(of_length < lengths).then(|| (Job { tile, blocks: blocks.share(of_length, lengths) }, part))
}
