//! The forward kernel for Ampere and every later GPU, on `cp.async`, `ldmatrix` and `mma.sync`.
//!
//! A CTA takes one tile, and each warp its own queries, so warps share nothing but the keys and values. All of them
//! load the next block of those while they work on the current one.

use super::fallback::{Suspects, fallback};
use super::{BiasTile, bias_bytes, block_at, entry_at, is_biased, key_blocks, mask, to_logits, visit};
use super::{epilogue::epilogue, output_rows, stage::Stage, to_scores, with_dropout};
use crate::arch;
use crate::config::Config;
use crate::kernel::Family;
use crate::mask::KeyBlocks;
use crate::params::Forward;
use crate::softmax::{Moves, Output, SecondLevel, Softmax};
use crate::tile::{Accumulator, Extent, N, Operand, Shared, Threads, any, uniform, warp};
use crate::work::{SharedRows, WorkTile};

type QueryTile<C> = Shared<<C as Config>::Element, <C as Config>::Queries, <C as Config>::HeadDim>;
type KeyStage<C> = Stage<<C as Config>::Element, <C as Config>::Keys, <C as Config>::HeadDim, <C as Config>::ValueDim>;

pub const FAMILY: Family = Family::Sm80;

/// The threads of a CTA.
pub const fn threads<C: Config>() -> u32 {
    32 * C::VARIANT.warps
}

/// Where the stages of keys and values end.
const fn stages_end<C: Config>() -> u32 {
    QueryTile::<C>::BYTES + 2 * KeyStage::<C>::BYTES
}

/// The shared memory of a CTA: the queries, two stages of keys and values, the bias, the second level, and each warp's
/// tile.
pub const fn shared_bytes<C: Config>() -> u32 {
    stages_end::<C>() + bias_bytes::<C>() + SecondLevel::<C>::BYTES + C::VARIANT.warps * WorkTile::BYTES
}

/// The stage that a block of keys goes through.
#[inline]
fn stage<C: Config>(block: u32) -> KeyStage<C> {
    Stage::nth(arch::shared_base() + QueryTile::<C>::BYTES, block % 2)
}

/// This thread's part of a fragment's second level.
///
/// # Safety
/// The rows' tile is in shared memory.
#[inline]
unsafe fn second_level<C: Config>(rows: SharedRows) -> SecondLevel<C> {
    let address = arch::shared_base() + stages_end::<C>() + bias_bytes::<C>();
    SecondLevel::at(address, 2 * rows.first + rows.opaque_lane(), 0)
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has [`threads`] and [`shared_bytes`], and one CTA for each tile. `params` describes valid tensors, and
/// its schedule was made for this variant.
#[inline]
pub unsafe fn kernel<C: Config>(params: &Forward, _address: u64) {
    let Some(tile) = params.schedule.tile_if_custom(arch::block_idx(), C::IS_CUSTOM) else { return };
    let count = C::VARIANT.fragments;
    let address = arch::shared_base() + shared_bytes::<C>() - (warp() + 1) * WorkTile::BYTES;
    tile.store_for_warp(address, 0);
    let rows = |fragment: u32| SharedRows { address, first: 16 * (warp() * count as u32 + fragment) };
    let (softmax, output) = attend::<C>(params, &tile, [rows(0), rows(1)]);

    let mut suspects = Suspects::NONE;
    for i in 0..count {
        suspects =
            suspects.with_fragment(i, epilogue(params, rows(i as u32), &softmax[i], &output[i], false, |_, _| ()));
    }
    let mut fragment = 0;
    while any(suspects.exist()) {
        fallback::<C>(params, rows(fragment), suspects);
        (fragment, suspects) = (fragment + 1, suspects.without_first_fragment());
    }
}

/// Runs the warp's fragments of queries over the tile's keys.
#[inline]
unsafe fn attend<C: Config>(
    params: &Forward,
    tile: &WorkTile,
    rows: [SharedRows; 2],
) -> ([Softmax<C>; 2], [Output<C>; 2]) {
    let (count, score_mod) = (C::VARIANT.fragments, &params.score_mod);
    let blocks = key_blocks::<C>(params, tile);
    let blocks = if C::IS_CUSTOM { KeyBlocks::from_words(blocks.words().map(|word| uniform(word))) } else { blocks };
    let q = QueryTile::<C>::at(arch::shared_base());
    // Rows past the end repeat a real query, so their P stays finite: a tf32 product mixes the rows of a lane.
    q.copy_rows(Threads::all(threads::<C>()), params.head_dim, |_, row| {
        (tile.query_address(&params.q, tile.query(row)), true)
    });
    let paged_tile = C::VARIANT.reads_pages.then_some(rows[0].address);
    let start_loading = |block| {
        // Dropout leaves no registers for the tile's addresses.
        let tile = &if C::VARIANT.drops || C::IS_CUSTOM { rows[0].load().tile } else { *tile };
        stage::<C>(block).start_loading(threads::<C>(), params, tile, paged_tile, block_at::<C>(params, block))
    };
    let bias = |i: usize| BiasTile::<C>::of(arch::shared_base() + stages_end::<C>(), rows[i].first);
    let request_bias = |block| {
        if is_biased::<C>(params) {
            let start = block_at::<C>(params, block) * C::Keys::N as u32;
            (0..count).for_each(|i| bias(i).request(&params.bias, &rows[i].load(), None, start));
        }
    };
    start_loading(blocks.first());
    request_bias(blocks.first());
    finish_loading();

    let q = q.part::<N<32>>(rows[0].first);
    let masks = rows.map(|rows| mask::<C>(params, rows));
    let held =
        [0, 1].map(|i| if C::VARIANT.holds_queries && i < count { q.rows(16 * i as u32) } else { Operand::zero() });
    let queries = |i: usize, step| {
        if C::VARIANT.holds_queries { held[i].step(step) } else { q.left_operand(16 * i as u32, step) }
    };
    let mut softmax = [Softmax::<C>::new(score_mod), Softmax::new(score_mod)];
    let mut output = [Output::<C>::zero(), Output::zero()];
    // Worked out again, they hold no registers in the main loop.
    let blocks_again = || key_blocks::<C>(params, &rows[0].load().tile);
    for block in blocks.iter() {
        if !blocks.is_last(block) {
            start_loading(blocks.after(block));
        }
        let Stage { k, v } = stage::<C>(block);
        let entry = entry_at::<C>(params, block);
        let first = visit::<C>(&masks[0], entry);
        let visits = [first, if count == 2 { visit::<C>(&masks[1], entry) } else { first }];
        let is_seen = match C::IS_CUSTOM {
            // The stage for the bias is refilled within the branch.
            true => C::HAS_BIAS || !(0..count).all(|i| visits[i].is_hidden::<C::Keys>()),
            false => masks[0].sees_any::<C::Keys>(&masks[count - 1], first.start),
        };
        if is_seen {
            let mut scores = [Accumulator::zero(); 2];
            warp::add_transposed_product(&mut scores, count, queries, k);
            for i in 0..count {
                to_logits::<C>(&mut scores[i], params, bias(i), rows[i], first.start);
            }
            if !blocks.is_last(block) {
                request_bias(blocks.after(block));
            }
            for i in 0..count {
                to_scores::<C>(&mut scores[i], visits[i], &masks[i], score_mod, None);
                output[i].rescale(softmax[i].update_max(&mut scores[i], masks[i].exists, Moves::USUAL));
            }
            // No branch from here on, so ptxas interleaves the exponentials with the products.
            let mut p = [Operand::zero(); 2];
            for i in 0..count {
                let probabilities = softmax[i].probabilities(scores[i]);
                p[i] = softmax[i].accept(probabilities);
                if Output::<C>::HAS_SUMS {
                    warp::add_row_sums(&mut output[i].sums, &p[i]);
                }
                p[i] = with_dropout::<C, _, _>(params, rows[i], first.start, p[i]);
            }
            warp::add_product(output.each_mut().map(|output| &mut output.values), count, &p, v);
        }
        finish_loading();
        if !blocks.is_last(block) && SecondLevel::<C>::is_due(blocks.after(block)) {
            let has_flushed = SecondLevel::<C>::has_flushed(blocks_again(), block);
            for i in 0..count {
                second_level(rows[i]).flush(&mut output[i], &mut softmax[i], output_rows(params, rows[i]), has_flushed);
            }
        }
    }
    if SecondLevel::<C>::has_flushed(blocks_again(), blocks.last()) {
        (0..count)
            .for_each(|i| second_level(rows[i]).merge(&mut output[i], &mut softmax[i], output_rows(params, rows[i])));
    }
    (softmax, output)
}

/// After this the loaded stage is complete, and no warp still reads the other one.
#[inline]
unsafe fn finish_loading() {
    arch::cp_async_commit();
    arch::cp_async_wait::<0>();
    arch::sync_threads();
}
