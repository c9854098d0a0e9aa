//! Splitting a pass's tiles, where they are too few or too uneven to fill the GPU.
//!
//! Each *part* of a tile streams some of its heads and some of its blocks, and stores a partial gradient in f32.
//! [`combine`](super::combine) then adds the parts in a fixed order.

use super::step::has_extreme_rows;
use super::{Config, Params};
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

    /// The bytes of each number that the pass stores of a gradient.
    pub fn gradient_bytes(&self) -> u32 {
        if self.is_on() { 4 } else { 2 }
    }

    /// The tile and the part that a scheduled tile stands for, if lengths are not split.
    #[inline]
    pub(super) fn along_heads(&self, tile: WorkTile) -> (WorkTile, u32) {
        let (head, part) = divide(tile.head, self.heads);
        (WorkTile { head, kv_head: tile.kv_head * self.heads + part, ..tile }, part)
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

/// The blocks of so many `rows` that a whole tile streams.
///
/// # Safety
/// If it `has_list`, that has been written.
#[inline]
pub(super) unsafe fn blocks(
    params: &Params,
    tile: &WorkTile,
    is_over_keys: bool,
    has_list: bool,
    rows: u32,
) -> KeyBlocks {
    let lists = &params.custom.lists;
    if has_list {
        return lists.places(lists.number(tile, if is_over_keys { tile.kv_head } else { tile.head }));
    }
    params.window.blocks(tile, params.schedule.tile_tokens, rows)
}

/// The work that a scheduled tile stands for, and which part it is.
///
/// # Safety
/// As [`lengths_in_use`] and [`blocks`].
#[inline]
pub(super) unsafe fn job<C: Config>(params: &Params, tile: WorkTile) -> Option<(Job, u32)> {
    let is_over_keys = C::PASS.is_over_keys();
    let blocks_of = |tile: &WorkTile| blocks(params, tile, is_over_keys, C::IS_CUSTOM, C::PASS.block as u32);
    // A window's blocks are the same in all heads.
    let of_window = (!C::IS_CUSTOM).then(|| blocks_of(&tile));
    if !params.split.is_on() {
        return Some((Job { tile, blocks: of_window.unwrap_or_else(|| blocks_of(&tile)) }, 0));
    }
    let (head, part) = divide(tile.head, params.split.parts());
    let (of_heads, of_length) = divide(part, params.split.lengths);
    // A tile streams `params.heads` heads from that many times its KV head.
    let tile = WorkTile { head, kv_head: tile.kv_head * params.split.heads + of_heads, ..tile };
    let blocks = of_window.unwrap_or_else(|| blocks_of(&tile));
    let lengths = lengths_in_use(params, is_over_keys, blocks);
    any(of_length < lengths).then(|| (Job { tile, blocks: blocks.share(of_length, lengths) }, part))
}
