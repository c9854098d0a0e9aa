//! A pass for Ampere and every later GPU. A CTA takes one tile, and all its warps load the next streamed block while
//! they work on the current one.

use super::gradients::Gradients;
use super::stats::{BlockStats, RowStats};
use super::step::{Block, Fragment, LeftOperand, is_fused};
use super::{Config, Params};
use crate::arch;
use crate::kernel::Family;
use crate::mask::KeyBlocks;
use crate::tile::{Accumulator, Extent, N, Operand, Shared, Threads, uniform, warp};
use crate::work::{SharedRows, WorkTile};

type StationaryTile<C> = Shared<<C as Config>::Element, <C as Config>::Rows, <C as Config>::Dim>;
type StreamedTile<C> = Shared<<C as Config>::Element, <C as Config>::Block, <C as Config>::Dim>;

pub const FAMILY: Family = Family::Sm80;
pub const BLOCKS: u32 = 2;

/// The threads of a CTA.
pub(crate) const fn threads<C: Config>() -> u32 {
    32 * C::PASS.warps
}

const fn stage_bytes<C: Config>() -> u32 {
    2 * StreamedTile::<C>::BYTES + if C::PASS.is_over_keys() { BlockStats::bytes::<C::Block>() } else { 0 }
}

/// The shared memory of a CTA: its stationary rows, two stages, and each warp's tile.
pub(crate) const fn shared_bytes<C: Config>() -> u32 {
    C::PASS.stationary_tensors() * StationaryTile::<C>::BYTES + 2 * stage_bytes::<C>() + C::PASS.warps * WorkTile::BYTES
}

#[inline]
fn stationary_tile<C: Config>(index: u32) -> StationaryTile<C> {
    Shared::at(arch::shared_base() + index * StationaryTile::<C>::BYTES)
}

#[inline]
fn stage<C: Config>(step: u32) -> ([StreamedTile<C>; 2], BlockStats) {
    let first =
        arch::shared_base() + C::PASS.stationary_tensors() * StationaryTile::<C>::BYTES + step % 2 * stage_bytes::<C>();
    let at = |index: u32| first + index * StreamedTile::<C>::BYTES;
    ([Shared::at(at(0)), Shared::at(at(1))], BlockStats(at(2)))
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has [`threads`] and [`shared_bytes`], and one CTA for each tile. `params` describes valid tensors and row
/// statistics, and its schedule was made for this pass.
#[inline]
pub(crate) unsafe fn kernel<C: Config>(params: &Params, _address: u64) {
    let Some(tile) = params.schedule.tile(arch::block_idx()) else { return };
    let (count, size) = (C::PASS.fragments, C::Block::N as u32);
    let blocks = params.window.blocks(&tile, params.schedule.tile_tokens, size);
    let address = arch::shared_base() + shared_bytes::<C>() - (warp() + 1) * WorkTile::BYTES;
    tile.store_for_warp(address);
    for i in 0..C::PASS.stationary_tensors() as usize {
        let source = |_, row| (tile.query_address(&params.stationary[i], tile.query(row)), true);
        stationary_tile::<C>(i as u32).copy_rows(Threads::all(threads::<C>()), params.dims[i], source);
    }
    start_loading::<C>(params, address, 0, (0, blocks.first()));
    finish_loading::<C>(address, 0, fetch_stats::<C>(params, address, (0, blocks.first())));

    let (first_row, is_fused) = (16 * count as u32 * warp(), is_fused(params));
    let rows = |i: usize| SharedRows { address, first: first_row + 16 * i.min(count - 1) as u32 };
    let mut fragments = [0, 1].map(|i| Fragment::<C>::new(params, rows(i), is_fused));
    let mut gradients = [Gradients::<C>::zero(), Gradients::zero()];
    let blocks = KeyBlocks::from_words(blocks.words().map(|word| uniform(word)));
    let (mut step, mut head, mut block) = (0, 0, blocks.first());
    while head < params.heads {
        let next = blocks.after_in_heads((head, block));
        if next.0 < params.heads {
            start_loading::<C>(params, address, step + 1, next);
        }
        let ((streamed, stats), start) = (stage::<C>(step), block * size);
        let fetch = || fetch_stats::<C>(params, address, (next.0.min(params.heads - 1), next.1));
        let may_skip = C::Rows::N > C::Block::N;
        let row_stats = if !may_skip || fragments[0].mask.sees_any::<C::Block>(&fragments[count - 1].mask, start) {
            let operands =
                left_operands(&mut fragments, &mut gradients, first_row, streamed, Block { start, head, stats });
            // Here the load has free registers, and the products hide its latency.
            let row_stats = fetch();
            accumulate(&mut gradients, &operands, streamed);
            row_stats
        } else {
            fetch()
        };
        (step, (head, block)) = (step + 1, next);
        finish_loading::<C>(address, step, row_stats);
        if Gradients::<C>::is_due(step) && head < params.heads {
            (0..count).for_each(|i| gradients[i].flush(params, &fragments[i], step));
        }
    }
    let [upper, lower] = gradients;
    upper.store(params, &fragments[0], step);
    if count == 2 {
        lower.store(params, &fragments[1], step);
    }
}

/// For each gradient and each fragment, the left operand of its product.
#[inline]
unsafe fn left_operands<C: Config>(
    fragments: &mut [Fragment<C>; 2],
    gradients: &mut [Gradients<C>; 2],
    first_row: u32,
    streamed: [StreamedTile<C>; 2],
    block: Block,
) -> [[LeftOperand<C>; 2]; 2] {
    let count = C::PASS.fragments;
    let product = |index: usize| {
        let (stationary, mut product) =
            (stationary_tile::<C>(index as u32).part::<N<32>>(first_row), [Accumulator::zero(); 2]);
        warp::add_transposed_product(
            &mut product,
            count,
            |i, step| stationary.left_operand(16 * i as u32, step),
            streamed[index],
        );
        product
    };
    let (mut p, dp) = (product(0), if C::PASS.computes_ds() { product(1) } else { [Accumulator::zero(); 2] });
    let mut operands = [[Operand::zero(); 2]; 2];
    for i in 0..count {
        fragments[i].begin(&mut p[i], block);
        [operands[0][i], operands[1][i]] = fragments[i].differentiate(p[i], dp[i], block, &mut gradients[i].0[0]);
    }
    operands
}

#[inline]
unsafe fn accumulate<C: Config>(
    gradients: &mut [Gradients<C>; 2],
    operands: &[[LeftOperand<C>; 2]; 2],
    streamed: [StreamedTile<C>; 2],
) {
    for (index, is_computed) in [(0, C::PASS.computes_ds()), (1, C::PASS.computes_dv())] {
        if is_computed {
            let sums = gradients.each_mut().map(|gradients| &mut gradients.0[index]);
            warp::add_product(sums, C::PASS.fragments, &operands[index], streamed[index]);
        }
    }
}

/// Starts copying a block of a head, with zeros past the sequence's end.
#[inline]
unsafe fn start_loading<C: Config>(params: &Params, tile_address: u32, step: u32, (head, block): (u32, u32)) {
    // Loading the tile and an opaque zero here keeps what is computed from them out of the main loop's registers.
    let (tile @ WorkTile { sequence, .. }, zero) =
        (WorkTile::load(tile_address).0, WorkTile::opaque_zero(tile_address));
    let threads = Threads { count: threads::<C>(), index: arch::thread_idx() + zero };
    let (head, start) = (tile.kv_head * params.heads + head, block * C::Block::N as u32);
    for i in 0..2 {
        let (tensor, rows) = (&params.streamed[i], sequence.keys.saturating_sub(start));
        let first = tensor.row(sequence.cache_row, sequence.first_key + start, head);
        stage::<C>(step).0[i].copy_strided(threads, params.dims[i], first, tensor.row_stride, rows);
    }
}

/// The row statistics that this thread loads for a block.
#[inline]
unsafe fn fetch_stats<C: Config>(params: &Params, tile_address: u32, (head, block): (u32, u32)) -> RowStats {
    if !C::PASS.is_over_keys() {
        return RowStats::default();
    }
    let (tile, zero, size) = (WorkTile::load(tile_address).0, WorkTile::opaque_zero(tile_address), C::Block::N as u32);
    RowStats::of_streamed(
        &params.stats,
        &tile,
        tile.kv_head * params.heads + head,
        block * size + (arch::thread_idx() + zero) % size,
        0,
    )
}

/// After this the stage of `step` is complete, and no warp still reads the other one.
#[inline]
unsafe fn finish_loading<C: Config>(tile_address: u32, step: u32, row_stats: RowStats) {
    if C::PASS.is_over_keys() {
        let zero = WorkTile::opaque_zero(tile_address);
        stage::<C>(step).1.store::<C::Block>(arch::thread_idx() + zero, 0, row_stats);
    }
    arch::cp_async_commit();
    arch::cp_async_wait::<0>();
    arch::sync_threads();
}
