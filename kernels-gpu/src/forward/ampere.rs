//! The forward kernel for Ampere and every later GPU, on `cp.async`, `ldmatrix` and `mma.sync`.
//!
//! A block takes one tile, and each warp its own queries, so warps share nothing but the keys and values. All of them
//! load the next block of those while they work on the current one.

use super::{epilogue::epilogue, fallback::fallback, kept, stage::Stage};
use crate::arch;
use crate::config::Config;
use crate::kernel::Family;
use crate::mask::Mask;
use crate::params::Forward;
use crate::softmax::{Output, Softmax};
use crate::tile::{Accumulator, Extent, N, Operand, Shared, Threads, any, warp};
use crate::work::{SharedRows, WorkTile};

type QueryTile<C> = Shared<<C as Config>::Element, <C as Config>::Queries, <C as Config>::HeadDim>;
type KeyStage<C> = Stage<<C as Config>::Element, <C as Config>::Keys, <C as Config>::HeadDim, <C as Config>::ValueDim>;

pub const FAMILY: Family = Family::Sm80;

/// The threads of a block.
pub const fn threads<C: Config>() -> u32 {
    32 * C::VARIANT.warps
}

/// The shared memory of a block: the queries, two stages of keys and values, and each warp's tile.
pub const fn shared_bytes<C: Config>() -> u32 {
    QueryTile::<C>::BYTES + 2 * KeyStage::<C>::BYTES + C::VARIANT.warps * WorkTile::BYTES
}

/// The stage that a block of keys goes through.
#[inline]
fn stage<C: Config>(block: u32) -> KeyStage<C> {
    Stage::nth(arch::shared_base() + QueryTile::<C>::BYTES, block % 2)
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has [`threads`] and [`shared_bytes`], and one block for each tile. `params` describes valid tensors, and
/// its schedule was made for this variant.
#[inline]
pub unsafe fn kernel<C: Config>(params: &Forward, _address: u64) {
    let Some(tile) = params.schedule.tile(arch::block_idx()) else { return };
    let count = C::VARIANT.fragments;
    let address = arch::shared_base() + shared_bytes::<C>() - (warp() + 1) * WorkTile::BYTES;
    tile.keep(address);
    let rows = |fragment: u32| SharedRows { address, first: 16 * (warp() * count as u32 + fragment) };
    let (softmax, output) = attend::<C>(params, &tile, [rows(0), rows(1)]);

    // Two bits for each fragment.
    let mut rejected = 0;
    for i in 0..count {
        let [upper, lower] = epilogue(params, &rows(i as u32).load(), &softmax[i], &output[i]);
        rejected |= (upper as u32 | (lower as u32) << 1) << (2 * i);
    }
    let mut fragment = 0;
    while any(rejected != 0) {
        fallback::<C>(params, rows(fragment), [rejected & 1 != 0, rejected & 2 != 0]);
        (fragment, rejected) = (fragment + 1, arch::opaque(rejected >> 2));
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
    let blocks = params.window.blocks(tile, params.schedule.tile_tokens, C::Keys::N as u32);
    let q = QueryTile::<C>::at(arch::shared_base());
    // Rows past the end repeat a real query, so their weights stay finite: a tf32 product mixes the rows of a lane.
    q.copy_rows(Threads::all(threads::<C>()), params.head_dim, |_, row| {
        (tile.query_address(&params.q, tile.query(row)), true)
    });
    let paged_tile = C::VARIANT.reads_pages.then_some(rows[0].address);
    let start_loading = |block| stage::<C>(block).start_loading(threads::<C>(), params, tile, paged_tile, block);
    start_loading(blocks.end - 1);
    finish_loading();

    let q = q.part::<N<32>>(rows[0].first);
    let masks = rows.map(|rows| Mask::new(&params.window, rows));
    let held =
        [0, 1].map(|i| if C::VARIANT.holds_queries && i < count { q.rows(16 * i as u32) } else { Operand::zero() });
    let queries = |i: usize, step| {
        if C::VARIANT.holds_queries { held[i].step(step) } else { q.left_operand(16 * i as u32, step) }
    };
    let (mut softmax, mut output) = ([Softmax::<C>::new(), Softmax::new()], [Output::<C>::zero(), Output::zero()]);
    for block in blocks.clone().rev() {
        if block > blocks.start {
            start_loading(block - 1);
        }
        let (Stage { k, v }, start) = (stage::<C>(block), block * C::Keys::N as u32);
        if masks[0].sees_any::<C::Keys>(&masks[count - 1], start) {
            let mut scores = [Accumulator::zero(); 2];
            warp::add_transposed_product(&mut scores, count, queries, k);
            for i in 0..count {
                output[i].correct(softmax[i].follow(&mut scores[i], start, &masks[i], score_mod, false));
            }
            // No branch from here on, so ptxas interleaves the exponentials with the products.
            let mut weights = [Operand::zero(); 2];
            for i in 0..count {
                softmax[i].weigh(&mut scores[i], score_mod, kept::<C, C::Keys>(params, rows[i], start));
                weights[i] = softmax[i].narrow(&scores[i]);
                if Output::<C>::HAS_SUMS {
                    warp::add_row_sums(&mut output[i].sums, &weights[i]);
                }
            }
            warp::add_product(output.each_mut().map(|output| &mut output.values), count, &weights, v);
        }
        finish_loading();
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
