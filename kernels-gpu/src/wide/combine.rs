//! Merges the partial results that a wide kernel has stored for its splits.
//!
//! Each of that kernel's CTAs has [`SLICES`] here, which find the same splits. For each of those they merge an equal
//! share of the tile's output over all its splits, in their order.

use super::Params;
use super::jobs::{Partials, splits};
use crate::arch;
use crate::decode::Partial;
use crate::divisor::divide;
use crate::kernel::{Family, Kernel, Purpose};
use crate::split::Split;
use crate::tile::{Bf16, E4m3, Element, F16, uniform};

pub const SLICES: u32 = 4;
const THREADS: u32 = 256;
/// The partial results that a lane loads at a time.
const BATCH: u32 = 4;

macro_rules! combine_kernels {
    ($($name:ident: $family:ident, $element:ident;)*) => {
        /// For sm80 and then for sm90: that for f16, and that for bf16.
        pub static KERNELS: [Kernel; 4] = [$($name::KERNEL,)*];

        $(mod $name {
            use super::*;

            entry!($name(Params) = kernel::<$element, { matches!(Family::$family, Family::Sm90) }>;
                family: Family::$family, threads: THREADS, min_blocks: if matches!(Family::$family, Family::Sm90) { SLICES } else { 2 }, shared_bytes: 0, purpose: Purpose::Product);
        })*
    };
}

combine_kernels! {
    sm80_merge_splits_f16: Sm80, F16;
    sm80_merge_splits_bf16: Sm80, Bf16;
    sm90_merge_splits_f16: Sm90, F16;
    sm90_merge_splits_bf16: Sm90, Bf16;
}

/// # Safety
/// It follows the kernel that has the same parameters, and may overlap that only if it `STARTS_EARLY`.
#[inline]
unsafe fn kernel<E: Element, const STARTS_EARLY: bool>(params: &Params, _: u64) {
    // That kernel lets this one start only after its own wait, so the lists are complete.
    let has_lists = params.forward().custom.lists.exist();
    let mut splits = splits(params, arch::block_idx() / SLICES, params.block_keys.max(1), has_lists);
    if STARTS_EARLY {
        arch::wait_for_previous_grid();
        arch::allow_next_grid();
    }
    while let Some(split) = splits.next() {
        if uniform(split.count) > 1 {
            merge_share::<E>(params, &split);
        }
    }
}

#[inline]
unsafe fn merge_share<E: Element>(params: &Params, split @ Split { tile, .. }: &Split) {
    let (forward, count, score_mod) = (params.forward(), uniform(split.count), &params.score_mod(tile, true));
    // So many lanes share four columns of a row, each with some of the splits.
    let lanes_log2 = (32 - ((count - 1) / BATCH).leading_zeros()).min(5);
    let (lanes, per_row) = (1 << lanes_log2, forward.value_dim / 4);
    let heads = tile.heads.min(1 << tile.pack_log2);
    let all = (tile.sequence.queries - tile.token).min(forward.schedule.tile_tokens) * heads * per_row;
    let share = divide(all + count * SLICES - 1, count * SLICES).0;
    let start = (split.index * SLICES + arch::block_idx() % SLICES) * share;
    let (mut first, end, lane) = (uniform(start), uniform(all.min(start + share)), arch::thread_idx() & (lanes - 1));
    while first < end {
        let own = first + (arch::thread_idx() >> lanes_log2);
        let (row, quad) = divide(own.min(end - 1), per_row);
        let (token, head) = divide(row, heads);
        let query = tile.query(token << tile.pack_log2 | head);
        let address = Partials::of(params, split, 0).of_query(params, tile, query);
        let load = |turn: u32| {
            let index = turn << lanes_log2 | lane;
            let from = address + index.min(count - 1) as u64 * params.decode.split_stride;
            let partial = Partial::load(from, 4 * quad, forward.value_dim);
            if index < count { partial } else { Partial::EMPTY }
        };
        let mut merged = Partial::merge::<{ BATCH as usize }>((count + lanes - 1) >> lanes_log2, score_mod, load);
        let mut bit = 1;
        while bit < lanes {
            (merged, bit) = (merged.merge_lanes(bit, score_mod), 2 * bit);
        }
        if (own < end) & (lane == 0) {
            merged.epilogue::<E, E4m3>(forward, score_mod, params.hides_at_will(), (tile, query, 4 * quad));
        }
        arch::sync_warp();
        first += THREADS >> lanes_log2;
    }
}
