//! The slow path, for rows that the softmax's guard rejects.
//!
//! One warp computes them again straight from global memory, so it needs nothing from any kernel's pipeline. It
//! widens e4m3 to f16.

use super::{Wide, epilogue::store_lse, gain, kept, pack};
use crate::arch;
use crate::config::Config;
use crate::mask::Mask;
use crate::params::Forward;
use crate::softmax::{OnlineSoftmax, RowResult};
use crate::tile::{Accumulator, N, Operand, Storage, any, column, lane};
use crate::work::{Rows, SharedRows};

/// Keys in one step.
type Step = N<16>;
/// The output columns of one pass over the keys, in the order that [`add_values`] describes.
type Columns = Accumulator<N<64>>;

/// Computes and stores this lane's `rejected` rows.
///
/// # Safety
/// The warp is converged, `params` describes the tensors that the rows are in, and rejected rows exist.
#[inline]
pub unsafe fn fallback<C: Config>(params: &Forward, kept: SharedRows, rejected: [bool; 2]) {
    if !any(rejected[0] | rejected[1]) {
        return;
    }
    let count = rejected[0] as u32 + rejected[1] as u32;
    arch::atomic_add(params.redone, count, (params.redone != 0) & (column() == 0));
    let (mask, rows) = (Mask::new(&params.window, kept), &kept.load());
    let mut first_column = 0;
    while first_column < params.value_dim {
        let (values, totals) = attend::<C>(params, rows, &mask, first_column);
        let (queries, gain) = (rows.mine(), gain::<C>(params, &rows.tile));
        for row in 0..2 {
            let out = rows.tile.query_address(&params.out, queries[row]);
            for half in 0..2 {
                let entry = |j: usize| values.fragments()[j][2 * row + half] * (totals[row].normaliser * gain);
                let words = core::array::from_fn(|i| pack::<C>(params, entry(2 * i), entry(2 * i + 1)));
                let words = if params.window.key_ranges(rows)[row].is_empty() { [0; 4] } else { words };
                let at = first_column + 8 * (column() + half as u32);
                arch::store_global_x4(out + 2 * at as u64, words, rejected[row] & (at < params.value_dim));
            }
            store_lse(params, rows, queries[row], totals[row].lse, rejected[row]);
        }
        first_column += 64;
    }
}

/// The weighted values in 64 columns, and the totals.
#[inline]
unsafe fn attend<C: Config>(
    params: &Forward,
    rows: &Rows,
    mask: &Mask,
    first_column: u32,
) -> (Columns, [RowResult; 2]) {
    let (mut values, mut softmax) = (Columns::zero(), OnlineSoftmax::new());
    let score_mod = &params.score_mod_of::<C::Element>(&rows.tile);
    let mut start = mask.union.first as u32 & !15;
    while start as i32 <= mask.union.last {
        let mut scores = dot_products::<C::Element>(params, rows, start);
        score_mod.apply::<_, true>(&mut scores, mask.rows, start);
        mask.apply(&mut scores, start, f32::NEG_INFINITY);
        let weights =
            softmax.weigh::<Wide<C>, _, _>(scores, &mut values, score_mod, kept::<C, Step>(params, mask.rows, start));
        add_values::<C::Element>(params, rows, start, first_column, &weights, &mut values);
        start += 16;
    }
    let (maxes_and_sums, key_ranges) = (softmax.maxes_and_sums(), params.window.key_ranges(rows));
    let mut totals = [0, 1].map(|row| maxes_and_sums[row].total::<Wide<C>>(score_mod).unless_masked(key_ranges[row]));
    RowResult::add_sinks(&mut totals, score_mod, rows);
    (values, totals)
}

/// The dot products with 16 keys. Each lane loads 8 adjacent columns of both operands: their order does not matter.
#[inline]
unsafe fn dot_products<E: Storage>(params: &Forward, rows: &Rows, start: u32) -> Accumulator<Step> {
    let tile = &rows.tile;
    let queries = rows.mine().map(|query| tile.query_address(&params.q, query));
    let mut scores = Accumulator::zero();
    let mut first_column = 0;
    while first_column < params.head_dim {
        let at = first_column + 4 * column();
        let load = |row: u64, exists: bool| E::load_wide(row + (E::BYTES * at) as u64, exists & (at < params.head_dim));
        let (upper, lower) = (load(queries[0], true), load(queries[1], true));
        for j in 0..2 {
            let key = start + 8 * j as u32 + lane() / 4;
            let k = load(tile.key_address(&params.schedule.cache, &params.k, key), key < tile.sequence.keys);
            for i in [0, 2] {
                let d = &mut scores.fragments_mut()[j];
                *d = arch::mma(E::Wide::FORMAT, [upper[i], lower[i], upper[i + 1], lower[i + 1]], [k[i], k[i + 1]], *d);
            }
        }
        first_column += 32;
    }
    scores
}

/// Adds the weighted values of 16 keys. Each lane loads 8 adjacent columns, so column `n` of fragment `j` is the
/// output's column `8n + j`.
#[inline]
unsafe fn add_values<E: Storage>(
    params: &Forward,
    rows: &Rows,
    start: u32,
    first_column: u32,
    weights: &Operand<E::Wide, Step>,
    values: &mut Columns,
) {
    let (tile, at) = (&rows.tile, first_column + lane() / 4 * 8);
    let v = [0, 1, 8, 9].map(|offset| {
        let key = start + column() + offset;
        let address = tile.key_address(&params.schedule.cache, &params.v, key) + (E::BYTES * at) as u64;
        E::load_wide(address, (key < tile.sequence.keys) & (at < params.value_dim))
    });
    for j in 0..8 {
        let element = |key: usize| v[key][j / 2] >> (16 * (j % 2)) & 0xffff;
        let b = [element(0) | element(1) << 16, element(2) | element(3) << 16];
        values.fragments_mut()[j] = arch::mma(E::Wide::FORMAT, weights.step(0), b, values.fragments()[j]);
    }
}
