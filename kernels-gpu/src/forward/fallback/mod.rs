//! The fallback, for a row whose output is not finite although its P is, or that a group maximum has made inaccurate.
//!
//! If the row sees a NaN or an infinity among the values, its result is right as it is. Otherwise it has met one behind
//! the mask, where a P of 0 does not cancel it, or values so large that their sum overflowed. One warp then computes it
//! again straight from global memory, which needs nothing from any kernel's pipeline.

mod non_finite;
mod products;

use super::{Wide, epilogue::store_lse, is_biased, mask, output_scale, pack, score_mod, with_dropout};
use crate::arch;
use crate::config::{Config, MaxPolicy};
use crate::mask::{Mask, Visit};
use crate::params::Forward;
use crate::score::Tanh;
use crate::softmax::{OnlineSoftmax, RowResult};
use crate::tile::{Extent, any, column};
use crate::work::SharedRows;
use products::{Columns, Keys, LoadedValues, Output};

/// The rows that the epilogue has stored but that may be wrong: two bits for each of this lane's fragments.
#[derive(Clone, Copy)]
pub struct Suspects(u32);

impl Suspects {
    pub const NONE: Self = Self(0);

    #[inline]
    pub fn new(rows: [bool; 2]) -> Self {
        Self(rows[0] as u32 | (rows[1] as u32) << 1)
    }

    /// These, and those of the `index`th fragment.
    #[inline]
    pub fn with_fragment(self, index: usize, suspects: Self) -> Self {
        Self(self.0 | suspects.0 << (2 * index))
    }

    #[inline]
    pub fn without_first_fragment(self) -> Self {
        Self(arch::opaque(self.0 >> 2))
    }

    /// Whether this lane has any.
    #[inline]
    pub fn exist(self) -> bool {
        self.0 != 0
    }
}

/// Recomputes, where needed, the `suspects` of the first fragment.
///
/// # Safety
/// The warp is converged and has stored the rows, and `params` describes the tensors that they are in.
#[inline]
pub unsafe fn fallback<C: Config>(params: &Forward, shared_rows: SharedRows, suspects: Suspects) {
    let mut wanted = [suspects.0 & 1 != 0, suspects.0 & 2 != 0];
    if !any(wanted[0] | wanted[1]) {
        return;
    }
    arch::sync_warp();
    let (mask, rows) = (mask::<C>(params, shared_rows), &shared_rows.load());
    let mut columns = [0, params.value_dim - 1];
    if !matches!(C::VARIANT.max, MaxPolicy::Group) {
        columns = non_finite::columns_of_output::<C>(params, rows, wanted);
        wanted = non_finite::unexplained_rows::<C>(params, rows, &mask, columns[0], wanted);
    }
    arch::atomic_add(params.redone, wanted[0] as u32 + wanted[1] as u32, (params.redone != 0) & (column() == 0));
    let mut first_column = columns[0] / Columns::N as u32 * Columns::N as u32;
    while any((first_column <= columns[1]) & (wanted[0] | wanted[1])) {
        let (output, results) = attend::<C>(params, &mask, first_column);
        store::<C>(params, shared_rows, (&output, results), first_column, wanted);
        first_column += Columns::N as u32;
    }
}

/// The output in some columns, before it is normalised.
#[inline]
unsafe fn attend<C: Config>(params: &Forward, mask: &Mask, first_column: u32) -> (Output, [RowResult; 2]) {
    let (mut output, mut softmax) = (Output::zero(), OnlineSoftmax::new());
    let score_mod = &score_mod::<C>(params, mask.rows);
    let mut block = mask.union.first as u32 / Keys::<C>::N as u32;
    while (block * Keys::<C>::N as u32) as i32 <= mask.union.last {
        let visit @ Visit { start, .. } = mask.visit_from::<Keys<C>>(block * Keys::<C>::N as u32, true);
        if !(C::IS_CUSTOM && visit.is_hidden::<Keys<C>>()) {
            // Addresses that were worked out once would hold registers throughout, which some kernels lack.
            arch::sync_warp();
            let (rows, lane, mask) = (&mask.rows.load(), mask.rows.opaque_lane(), &mask.reloaded());
            let mut scores = products::dot_products::<C>(params, rows, lane, start);
            score_mod.apply(&mut scores, mask.rows, start, Tanh::Precise);
            if is_biased::<C>(params) {
                params.bias.add::<Wide<C>, _>(&mut scores, rows, None, start);
            }
            mask.apply(&mut scores, visit, f32::NEG_INFINITY);
            let (p, factors) = softmax.update::<Wide<C>, _>(scores, score_mod);
            let p = (with_dropout::<C, _, _>(params, mask.rows, start, p), factors);
            let values = if Keys::<C>::N == 16 {
                // There are no registers to start these loads during the softmax.
                arch::scheduling_fence(params.zero);
                LoadedValues::load::<C>(params, &mask.rows.load(), mask.rows.opaque_lane(), start, first_column)
            } else {
                LoadedValues::load::<C>(params, rows, lane, start, first_column)
            };
            mask.add_product(&mut output, p, &values, visit, (true, if Keys::<C>::N == 16 { params.zero } else { 0 }));
        }
        block += 1;
    }
    let rows = &mask.rows.load();
    let (stats, is_outside) = (softmax.maxes_and_sums(), params.window.fully_masked_rows(rows));
    let is_masked = |row: usize| is_outside[row] | C::IS_CUSTOM & (stats[row].sum == 0.0);
    let mut results = [0, 1].map(|row| stats[row].result::<Wide<C>>(score_mod).unless_masked(is_masked(row)));
    RowResult::add_sinks(&mut results, score_mod, rows);
    (output, results)
}

#[inline]
unsafe fn store<C: Config>(
    params: &Forward,
    shared_rows: SharedRows,
    (output, results): (&Output, [RowResult; 2]),
    first_column: u32,
    wanted: [bool; 2],
) {
    let rows = &shared_rows.load();
    let (queries, scale) = (rows.mine(), output_scale::<C>(params, shared_rows));
    for row in 0..2 {
        let out = rows.tile.query_address(&params.out, queries[row]);
        for half in 0..2 {
            let entry = |j: usize| output.fragments()[j][2 * row + half] * (results[row].normaliser * scale);
            let words = core::array::from_fn(|i| pack::<C>(params, entry(2 * i), entry(2 * i + 1)));
            let words = if params.window.fully_masked_rows(rows)[row] { [0; 4] } else { words };
            let at = first_column + 8 * (column() + half as u32);
            arch::store_global_x4(out + 2 * at as u64, words, wanted[row] & (at < params.value_dim));
        }
        store_lse(params, rows, queries[row], results[row].lse, wanted[row]);
    }
}
