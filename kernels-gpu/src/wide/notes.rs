//! Tells the merge which splits a CTA has computed, so that it need not search the batch again.
//!
//! Where tiles are split at the ends of ranges, a CTA has at most two that need merging: one of the tile that its range
//! starts in, and one of the tile that it ends in.

use super::Params;
use crate::arch;
use crate::split::Split;
use crate::tile::uniform;
use crate::work::{Sequence, WorkTile};

pub const PER_CTA: u32 = 2;
const BYTES: u32 = 64;
/// The room for a CTA's notes.
pub const NOTE_BYTES: u64 = (PER_CTA * BYTES) as u64;

#[inline]
pub fn exist(params: &Params) -> bool {
    (params.decode.counters != 0) & (params.decode.partition.splits == 0)
}

#[inline]
fn place(params: &Params, cta: u32, note: u32) -> u64 {
    params.decode.counters + ((cta * PER_CTA + note) * BYTES) as u64
}

/// # Safety
/// The parameters have room for the notes, if they [`exist`].
#[inline]
pub unsafe fn clear(params: &Params) {
    for note in 0..PER_CTA {
        arch::store_global_x4(
            place(params, arch::block_idx(), note),
            [0; 4],
            exist(params) & (arch::thread_idx() == 0),
        );
    }
}

/// # Safety
/// As [`clear`], which came first.
#[inline]
pub unsafe fn store(params: &Params, Split { tile, index, count, first_range, pair, .. }: &Split) {
    let Sequence { batch, first_query, queries, first_key, keys, .. } = tile.sequence;
    let words = [
        [*count, *index, *first_range, *pair],
        [batch, first_query, queries, keys],
        [tile.token, tile.head, tile.heads, tile.pack_log2],
        [tile.kv_head, first_key, 0, 0],
    ];
    let (address, wanted) =
        (place(params, arch::block_idx(), (*index == 0).into()), exist(params) & (arch::thread_idx() == 0));
    for i in 0..4 {
        arch::store_global_x4(address + 16 * i as u64, words[i], wanted);
    }
}

/// Calls `merge` with the split of a `cta`'s `note`, if it has one. That lacks its blocks and its row of the cache.
///
/// # Safety
/// The warp is converged, and the kernel that wrote the notes has ended.
#[inline(always)]
pub unsafe fn visit(params: &Params, cta: u32, note: u32, merge: impl FnOnce(&Split)) {
    let words = |i: u64| arch::load_fresh_x4(place(params, cta, note) + 16 * i, true);
    let [count, index, first_range, pair] = words(0);
    if uniform(count) > 1 {
        let [[batch, first_query, queries, keys], [token, head, heads, pack_log2], [kv_head, first_key, ..]] =
            [1, 2, 3].map(words);
        let sequence = Sequence { batch, first_query, queries, cache_row: 0, first_key, keys };
        let tile = WorkTile { sequence, token, head, heads, pack_log2, kv_head };
        merge(&Split { tile, index, count, first_range, pair, ..Split::default() });
    }
}
