//! What the pass over queries learns of each row, with which it refines the row statistics for the later launches.
//!
//! The forward pass leaves two roundings in them. The LSE may come from a rounded P, which is too coarse for the
//! gradient of a dominant key; the sum of P corrects that. And `dO . O` has the stored output's rounding. The mean of
//! dP under P is the same number in exact arithmetic, without that rounding.

use super::Params;
use super::stats::RowStats;
use crate::arch;
use crate::tile::{Accumulator, Extent, across_row, column};
use crate::work::{Query, Rows};
use core::f32::consts::LOG2_E;
use core::hint::select_unpredictable;
use core::mem::offset_of;

/// This lane's share of the sums over the keys of its two rows.
#[derive(Default)]
pub struct RowSums {
    p: [f32; 2],
    /// Of `P (dP - delta)`.
    residuals: [f32; 2],
}

impl RowSums {
    #[inline]
    pub fn add_probabilities<W: Extent>(&mut self, p: &Accumulator<W>) {
        let sums = p.reduce(|a, b| a + b);
        self.p = [0, 1].map(|row| self.p[row] + sums[row]);
    }

    /// Takes P and `dP - delta`. It is needed only where [`Params::refines_deltas`].
    #[inline]
    pub fn add_residuals<W: Extent>(&mut self, mut p: Accumulator<W>, mut gradients: Accumulator<W>) {
        p.update(|p, row, offset| {
            self.residuals[row] = arch::fma(p, *gradients.entry_mut(row, offset), self.residuals[row]);
            p
        });
    }

    /// Stores the sums as those of one part of a split tile.
    ///
    /// # Safety
    /// The pass is split, and has room for the part's sums.
    #[inline]
    pub unsafe fn store_part(&self, params: &Params, rows: &Rows, part: u32) {
        for (row, query) in rows.mine().into_iter().enumerate() {
            let words = [self.p[row], self.residuals[row]].map(f32::to_bits);
            arch::store_global_x2(part_address(params, rows, query, part), words, query.exists);
        }
    }

    /// Adds what [`Self::store_part`] has stored from the same lane.
    ///
    /// # Safety
    /// An earlier kernel has stored that part.
    #[inline]
    pub unsafe fn add_part(&mut self, params: &Params, rows: &Rows, part: u32) {
        for (row, query) in rows.mine().into_iter().enumerate() {
            let [p, residual] = arch::load_global_x2(part_address(params, rows, query, part), query.exists);
            self.p[row] += f32::from_bits(p);
            self.residuals[row] += f32::from_bits(residual);
        }
    }

    /// Raises the base of each row that [finds its maximum](RowStats::finds_max) to this lane's `largest` scores.
    /// Returns the factors on the row's dQ so far.
    ///
    /// # Safety
    /// The warp is converged, and nothing else is using the rows' statistics.
    #[inline]
    pub unsafe fn raise_bases(&mut self, params: &Params, rows: &Rows, largest: [f32; 2]) -> [f32; 2] {
        let stats = RowStats::of_rows(&params.stats, rows);
        [0, 1].map(|row| {
            let (old, finds_max) = (stats[row].base, stats[row].finds_max != 0);
            let new = arch::max(old, arch::fma(across_row(largest[row], arch::max), params.score_mod.scale, 0.0));
            // Each of the row's lanes stores it, and reads back its own.
            let address = rows.tile.query_address(&params.stats, rows.mine()[row]) + offset_of!(RowStats, base) as u64;
            arch::store_global(address, new.to_bits(), finds_max);
            let factor = select_unpredictable(finds_max, arch::exp2((old - new) * LOG2_E), 1.0);
            (self.p[row], self.residuals[row]) = (self.p[row] * factor, self.residuals[row] * factor);
            factor
        })
    }

    /// Rewrites the row statistics, given the shifts and deltas that were used. Returns the factors that make each
    /// row's sum 1.
    ///
    /// # Safety
    /// The warp is converged, the sums are over all keys, and nothing else is using the rows' statistics.
    #[inline]
    pub unsafe fn refine_stats(&self, params: &Params, rows: &Rows, [shifts, deltas]: [[f32; 2]; 2]) -> [f32; 2] {
        let mut factors = [1.0; 2];
        for row in 0..2 {
            let query = rows.mine()[row];
            let address = rows.tile.query_address(&params.stats, query);
            let store = |field: usize, x: f32, wanted| arch::store_global(address + field as u64, x.to_bits(), wanted);
            let only_extremes = params.only_refines_extremes != 0;
            let row_stats = RowStats::load(address, query.exists & (params.score_mod.has_sinks() | only_extremes));
            let wanted = query.exists & (column() == 0) & (!only_extremes | (row_stats.base != 0.0));
            let sum = across_row(self.p[row], |a, b| a + b) + row_stats.sink_probability(&params.score_mod, query.head);
            let sum = if sum > 1e-30 { sum } else { 1.0 };
            let excess = arch::log2(sum);
            store(offset_of!(RowStats, shift), shifts[row] - excess, wanted);
            factors[row] = arch::reciprocal(sum);
            if params.refines_deltas != 0 {
                let mean =
                    across_row(arch::fma(self.p[row], deltas[row], self.residuals[row]), |a, b| a + b) * factors[row];
                // A fully masked row may be padding, whose dO may be NaN.
                let has_keys = !params.window.is_fully_masked(&rows.tile, query.token);
                store(offset_of!(RowStats, delta), mean - dlse(params, rows, query), wanted & has_keys);
            }
        }
        factors
    }
}

#[inline]
fn part_address(params: &Params, rows: &Rows, query: Query, part: u32) -> u64 {
    rows.tile.query_address(&params.split.sums, query) + params.split.offset(part) + 4 * column() as u64
}

/// The gradient of a query's LSE, or 0.
#[inline]
unsafe fn dlse(params: &Params, rows: &Rows, query: Query) -> f32 {
    let exists = query.exists & (params.dlse.address != 0);
    // The flag is a word that can always be read.
    let address = select_unpredictable(exists, rows.tile.query_address(&params.dlse, query), params.is_extreme);
    select_unpredictable(exists, f32::from_bits(arch::load_global(address)), 0.0)
}
