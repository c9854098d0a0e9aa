//! A pass for Ampere and every later GPU. A CTA takes one tile, and all its warps load the next streamed block while
//! they work on the current one. With one stage they load it afterwards.

use super::block::{Block, Listed, block_at};
use super::gradients::Gradients;
use super::side::Side;
use super::stats::{BlockStats, Field, RowStats};
use super::step::{Fragment, LeftOperand, Scores, has_extreme_rows, is_idle};
use super::{Config, Params, bias_bytes, split};
use crate::arch;
use crate::kernel::Family;
use crate::mask::KeyBlocks;
use crate::schedule::queue::Job;
use crate::tile::{Accumulator, Extent, N, Operand, Shared, Threads, uniform, warp};
use crate::work::{SharedRows, WorkTile};

type Stationary<C> = Side<C, <C as Config>::Rows>;
type Streamed<C> = Side<C, <C as Config>::Block>;

pub const FAMILY: Family = Family::Sm80;
pub const BLOCKS: u32 = 2;

/// The threads of a CTA.
pub(crate) const fn threads<C: Config>() -> u32 {
    32 * C::PASS.warps
}

const fn stage_bytes<C: Config>() -> u32 {
    Streamed::<C>::BYTES + if C::PASS.is_over_keys() { BlockStats::bytes::<C::Block>() } else { 0 }
}

const fn stages_end<C: Config>() -> u32 {
    Stationary::<C>::STATIONARY_BYTES + C::PASS.stages * stage_bytes::<C>()
}

/// The shared memory of a CTA: its stationary rows, its stages, its fragments' bias and notes, and each warp's tile.
pub(crate) const fn shared_bytes<C: Config>() -> u32 {
    stages_end::<C>() + bias_bytes::<C>() + C::PASS.note_bytes() + C::PASS.warps * WorkTile::BYTES
}

#[inline]
fn stage<C: Config>(step: u32) -> (Streamed<C>, BlockStats) {
    let first = arch::shared_base() + Stationary::<C>::STATIONARY_BYTES + step % C::PASS.stages * stage_bytes::<C>();
    (Side::at(first), BlockStats(first + Streamed::<C>::BYTES))
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has [`threads`] and [`shared_bytes`], and one CTA for each tile. `params` describes valid tensors and row
/// statistics, and its schedule was made for this pass.
#[inline]
pub(crate) unsafe fn kernel<C: Config>(params: &Params, _address: u64) {
    if is_idle::<C>(params) {
        return;
    }
    let Some(tile) = params.schedule.tile_if_custom(arch::block_idx(), C::IS_CUSTOM) else { return };
    let (count, size) = (C::PASS.fragments, C::Block::N as u32);
    let Some((Job { tile, blocks }, part)) = split::job::<C>(params, tile) else { return };
    let address = arch::shared_base() + shared_bytes::<C>() - (warp() + 1) * WorkTile::BYTES;
    tile.store_for_warp(address, part);
    let (stationary, all) = (Stationary::<C>::at(arch::shared_base()), Threads::all(threads::<C>()));
    let source = |i: usize| move |_, row| (tile.query_address(&params.stationary[i], tile.query(row)), true);
    stationary.first.copy_rows(all, params.dims[0], source(0));
    if C::PASS.computes_ds() {
        stationary.second.copy_rows(all, params.dims[1], source(1));
    }
    start_loading::<C>(params, address, 0, (0, blocks.first()));
    finish_loading::<C>(address, 0, fetch_stats::<C>(params, address, (0, blocks.first())));

    let (first_row, has_extreme_rows) = (16 * count as u32 * warp(), has_extreme_rows(params));
    let rows = |i: usize| SharedRows { address, first: first_row + 16 * i.min(count - 1) as u32 };
    let mut fragments =
        [0, 1].map(|i| Fragment::<C>::new(params, rows(i), has_extreme_rows, arch::shared_base() + stages_end::<C>()));
    let mut gradients = [Gradients::<C>::zero(), Gradients::zero()];
    let blocks = KeyBlocks::from_words(blocks.words().map(|word| uniform(word)));
    if fragments[0].is_biased() {
        (0..count).for_each(|i| fragments[i].request_bias(params.custom.lists.entry(blocks.first()), 0));
        arch::cp_async_wait::<0>();
        arch::sync_warp();
    }
    let (mut step, mut head, mut block) = (0, 0, blocks.first());
    let is_visited = |block: u32| block as i32 >= blocks.last() as i32;
    while is_visited(block) {
        let next = blocks.after_in_heads((head, block), params.heads);
        if C::PASS.stages > 1 && is_visited(next.1) {
            start_loading::<C>(params, address, step + 1, next);
        }
        let ((streamed, stats), start) = (stage::<C>(step), block.wrapping_mul(size));
        let lowest = if C::IS_CUSTOM { blocks.last() as i32 } else { 0 };
        let fetch = || fetch_stats::<C>(params, address, (next.0, (next.1 as i32).max(lowest) as u32));
        let may_skip = C::Rows::N > C::Block::N && !C::IS_CUSTOM;
        let is_far = |i: usize| fragments[i].mask.is_far_from::<C::Block>(start);
        let row_stats = if !(may_skip && is_far(0) & is_far(count - 1)) {
            let block = Block::new::<C>(block, head, stats, Listed::read::<C>(params, blocks, (head, block)));
            let operands = left_operands(&mut fragments, &mut gradients, first_row, &streamed, block);
            // Here the load has free registers, and the products hide its latency.
            let row_stats = fetch();
            accumulate(&mut gradients, &operands, &streamed, params.first_column::<C>());
            row_stats
        } else {
            fetch()
        };
        if C::PASS.stages == 1 {
            arch::sync_threads();
            if is_visited(next.1) {
                start_loading::<C>(params, address, step + 1, next);
            }
        }
        (step, (head, block)) = (step + 1, next);
        finish_loading::<C>(address, step, row_stats);
        if Gradients::<C>::is_due(step) && is_visited(block) {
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
    streamed: &Streamed<C>,
    block: Block,
) -> [[LeftOperand<C>; 2]; 2] {
    let count = C::PASS.fragments;
    let stationary = Stationary::<C>::at(arch::shared_base());
    let first = fragments[0].visit(block);
    let blocks = [first, if count == 2 { fragments[1].visit(block) } else { first }];
    let p = product::<C, _>(stationary.first.part(first_row), streamed.first);
    let dp = match C::PASS.computes_ds() {
        true => product::<C, _>(stationary.second.part(first_row), streamed.second),
        false => [Accumulator::zero(); 2],
    };
    let mut operands = [[Operand::zero(); 2]; 2];
    for i in 0..count {
        [operands[0][i], operands[1][i]] =
            fragments[i].differentiate(p[i], || dp[i], blocks[i], &mut gradients[i].first);
    }
    if fragments[0].fills_panel() {
        for i in 0..count {
            // Otherwise a row past the last key repeats that one, and the product multiplies it by zeros.
            if C::IS_CUSTOM {
                fragments[i].clear_missing_rows(&mut operands[0][i]);
            }
            fragments[i].fill_panel(&operands[0][i], &operands[1][i], first);
        }
    }
    operands
}

#[inline]
unsafe fn accumulate<C: Config>(
    gradients: &mut [Gradients<C>; 2],
    operands: &[[LeftOperand<C>; 2]; 2],
    streamed: &Streamed<C>,
    first_column: u32,
) {
    if C::PASS.computes_ds() {
        let sums = gradients.each_mut().map(|gradients| &mut gradients.first);
        warp::add_product(sums, C::PASS.fragments, &operands[0], streamed.first.columns(first_column));
    }
    if C::PASS.computes_dv() {
        let sums = gradients.each_mut().map(|gradients| &mut gradients.second);
        warp::add_product(sums, C::PASS.fragments, &operands[1], streamed.second.columns(first_column));
    }
}

/// The dot products of a warp's rows with a block.
#[inline]
unsafe fn product<C: Config, K: Extent>(
    rows: Shared<C::Element, N<32>, K>,
    streamed: Shared<C::Element, C::Block, K>,
) -> [Scores<C>; 2] {
    let mut product = [Accumulator::zero(); 2];
    warp::add_transposed_product(
        &mut product,
        C::PASS.fragments,
        |i, step| rows.left_operand(16 * i as u32, step),
        streamed,
    );
    product
}

/// Starts copying a block of a head, with zeros past the sequence's end.
#[inline]
unsafe fn start_loading<C: Config>(params: &Params, tile_address: u32, step: u32, (head, block): (u32, u32)) {
    // Loading the tile and an opaque zero here keeps what is computed from them out of the main loop's registers.
    let (tile @ WorkTile { sequence, .. }, zero) =
        (WorkTile::load(tile_address).0, WorkTile::opaque_zero(tile_address));
    let threads = Threads { count: threads::<C>(), index: arch::thread_idx() + zero };
    let (head, start) = (tile.kv_head * params.heads + head, block_at::<C>(params, block) * C::Block::N as u32);
    let (side, rows) = (stage::<C>(step).0, sequence.keys.saturating_sub(start));
    let first = |i: usize| params.streamed[i].row(sequence.cache_row, sequence.first_key + start, head);
    side.first.copy_strided(threads, params.dims[0], first(0), params.streamed[0].row_stride, rows);
    side.second.copy_strided(threads, params.dims[1], first(1), params.streamed[1].row_stride, rows);
}

/// The row statistics that this thread loads for a block.
#[inline]
unsafe fn fetch_stats<C: Config>(params: &Params, tile_address: u32, (head, block): (u32, u32)) -> RowStats {
    if !C::PASS.is_over_keys() {
        return RowStats::default();
    }
    let (tile, zero, size) = (WorkTile::load(tile_address).0, WorkTile::opaque_zero(tile_address), C::Block::N as u32);
    let token = block_at::<C>(params, block) * size + BlockStats::query_at((arch::thread_idx() + zero) % size);
    let address = RowStats::of_streamed(&params.stats, &tile, tile.kv_head * params.heads + head, token);
    RowStats::load(address, token < tile.sequence.keys)
}

/// After this the stage of `step` is complete, and no warp still reads the other one.
#[inline]
unsafe fn finish_loading<C: Config>(tile_address: u32, step: u32, row_stats: RowStats) {
    if C::PASS.is_over_keys() {
        let zero = WorkTile::opaque_zero(tile_address);
        let RowStats { shift, delta, base, .. } = row_stats;
        for (field, number) in [(Field::Shift, shift), (Field::Delta, delta), (Field::Base, base)] {
            stage::<C>(step).1.store::<C::Element, C::Block>(field, arch::thread_idx() + zero, 0, number);
        }
    }
    arch::cp_async_commit();
    arch::cp_async_wait::<0>();
    arch::sync_threads();
}
