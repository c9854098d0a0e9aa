//! Merges the partial results that a wide kernel has stored for its splits.
//!
//! Each of that kernel's CTAs has [`SLICES`] here, which read its [notes](super::notes) or else find the same splits. For each of those they merge an equal
//! share of the tile's output over all its splits, in their order.

use super::jobs::{Partials, splits};
use super::{Params, notes};
use crate::arch;
use crate::decode::Partial;
use crate::divisor::divide;
use crate::split::Split;
use crate::tile::{E4m3, Element, lane, uniform, warp};

pub const SLICES: u32 = 4;
const THREADS: u32 = 256;
/// The partial results that a lane loads at a time.
const BATCH: u32 = 4;

prompt_kernels!(sm80_merge_splits_f16, sm80_merge_splits_bf16, sm90_merge_splits_f16, sm90_merge_splits_bf16:
    kernel(Params); threads: THREADS, min_blocks: [2, SLICES]);

/// # Safety
/// It follows the kernel that has the same parameters, and may overlap that only if it `STARTS_EARLY`.
#[inline]
unsafe fn kernel<E: Element, const STARTS_EARLY: bool>(params: &Params, _: u64) {
    if STARTS_EARLY {
        arch::wait_for_previous_grid();
        arch::allow_next_grid();
    }
    let cta = arch::block_idx() / SLICES;
    if notes::exist(params) {
        let mut note = params.forward().zero;
        while note < notes::PER_CTA {
            notes::visit(params, cta, note, |split| merge_share::<E>(params, split));
            note += 1;
        }
        return;
    }
    let mut splits = splits(params, cta, params.block_keys.max(1), params.forward().custom.lists.exist());
    while let Some(split) = splits.next() {
        if uniform(split.count) > 1 {
            merge_share::<E>(params, &split);
        }
    }
}

#[inline]
unsafe fn merge_share<E: Element>(params: &Params, split @ Split { tile, .. }: &Split) {
    let (forward, count, score_mod) = (params.forward(), uniform(split.count), &params.score_mod(tile, true));
    // So many lanes share four columns of a row, each with some of the splits. Neighbouring lanes take neighbouring columns.
    let lanes_log2 = (32 - ((count - 1) / BATCH).leading_zeros()).min(3);
    let (lanes, per_row) = (1 << lanes_log2, forward.value_dim / 4);
    let heads = tile.heads.min(1 << tile.pack_log2);
    let all = (tile.sequence.queries - tile.token).min(forward.schedule.tile_tokens) * heads * per_row;
    let share = divide(all + count * SLICES - 1, count * SLICES).0;
    let start = (split.index * SLICES + arch::block_idx() % SLICES) * share;
    let (width_log2, end) = (5 - lanes_log2, uniform(all.min(start + share)));
    let (mut first, lane, place) =
        (uniform(start + (warp() << width_log2)), lane() >> width_log2, lane() & ((1 << width_log2) - 1));
    while first < end {
        let own = first + place;
        let (row, quad) = divide(own.min(end - 1), per_row);
        let (token, head) = divide(row, heads);
        let query = tile.query(token << tile.pack_log2 | head);
        let address = Partials::of(params, split, 0).of_query(params, tile, query);
        let load = |turn: u32| {
            let index = turn << lanes_log2 | lane;
            Partial::load_if(
                index < count,
                address + index as u64 * params.decode.split_stride,
                4 * quad,
                forward.value_dim,
            )
        };
        let mut merged = Partial::merge::<{ BATCH as usize }>(
            ((count + lanes - 1) >> lanes_log2).next_multiple_of(BATCH),
            score_mod,
            load,
        );
        let mut bit = 1 << width_log2;
        while bit < 32 {
            (merged, bit) = (merged.merge_lanes(bit, score_mod), 2 * bit);
        }
        if (own < end) & (lane == 0) {
            merged.epilogue::<E, E4m3>(forward, score_mod, params.hides_at_will(), (tile, query, 4 * quad));
        }
        arch::sync_warp();
        first += THREADS >> lanes_log2;
    }
}
