//! The arithmetic between a pass's products: from dot products to P, and on to dS.

use super::refine::RowSums;
use super::stats::{BlockStats, Field, RowStats};
use super::{Config, Params};
use crate::arch;
use crate::dropout::DropoutMask;
use crate::mask::Mask;
use crate::tile::{Accumulator, Extent, N, Operand, uniform};
use crate::work::{Rows, SharedRows};
use core::hint::select_unpredictable;
use core::marker::PhantomData;

pub type Scores<C> = Accumulator<<C as Config>::Block>;
pub type LeftOperand<C> = Operand<<C as Config>::Element, <C as Config>::Block>;

/// A streamed block.
#[derive(Clone, Copy)]
pub struct Block {
    /// Its first token.
    pub start: u32,
    /// Which of the streamed heads it is from.
    pub head: u32,
    pub stats: BlockStats,
}

/// Whether P follows from dot products by one fused operation and an exponential.
///
/// # Safety
/// The warp is converged, and the row statistics have been written.
#[inline]
pub unsafe fn is_fused(params: &Params) -> bool {
    !has_extreme_rows(params) & !params.score_mod.is_active() & !params.dropout.is_on()
}

/// # Safety
/// As [`is_fused`].
#[inline]
pub(super) unsafe fn has_extreme_rows(params: &Params) -> bool {
    uniform(arch::load_global(params.is_extreme)) != 0
}

/// One fragment of a tile's rows. Every method needs a converged warp and the tile still in shared memory, under the
/// kernel's contract.
pub struct Fragment<'a, C> {
    params: &'a Params,
    pub mask: Mask,
    is_fused: bool,
    /// If the rows are queries: their shifts, deltas and sums.
    shifts: [f32; 2],
    deltas: [f32; 2],
    sums: RowSums,
    config: PhantomData<C>,
}

impl<'a, C: Config> Fragment<'a, C> {
    const IS_OVER_KEYS: bool = C::PASS.is_over_keys();

    #[inline]
    pub unsafe fn new(params: &'a Params, rows: SharedRows, is_fused: bool) -> Self {
        let stats = Self::stationary_stats(params, &rows.load());
        let (shifts, deltas) = (stats.map(|row_stats| row_stats.shift), stats.map(|row_stats| row_stats.delta));
        Self {
            params,
            mask: Mask::new(&params.window, rows),
            is_fused,
            shifts,
            deltas,
            sums: RowSums::default(),
            config: PhantomData,
        }
    }

    #[inline]
    unsafe fn stationary_stats(params: &Params, rows: &Rows) -> [RowStats; 2] {
        if Self::IS_OVER_KEYS { Default::default() } else { RowStats::of_rows(&params.stats, rows) }
    }

    /// The part of [`Self::differentiate`] that can run while the second product is under way.
    #[inline]
    pub unsafe fn begin(&self, dots: &mut Scores<C>, block: Block) {
        if self.is_fused {
            self.mask.apply(dots, block.start, f32::NEG_INFINITY);
            let scale = self.params.score_mod.scale_log2;
            self.update(dots, block, Field::Shift, |score, shift| arch::exp2(arch::fma(score, scale, shift)));
        }
    }

    /// Given what [`Self::begin`] left and dP, returns dS, and P after dropout. It may rescale the `first` of the
    /// tile's gradients so far.
    #[inline(always)]
    pub unsafe fn differentiate(
        &mut self,
        mut p: Scores<C>,
        mut dp: Scores<C>,
        block: Block,
        first: &mut Accumulator<C::Dim>,
    ) -> [LeftOperand<C>; 2] {
        let refines = !Self::IS_OVER_KEYS && self.params.refines_deltas != 0;
        if self.is_fused {
            self.subtract_deltas(&mut dp, block);
            return [self.compute_ds(dp, p, refines), p.narrow()];
        }
        let (dropout, mut dropout_mask) = (&self.params.dropout, DropoutMask::ALL);
        if dropout.is_on() {
            let rows = &self.mask.rows.load();
            dropout_mask = if Self::IS_OVER_KEYS {
                dropout.draw::<C::Block, true>(rows, self.head(rows, block), block.start)
            } else {
                dropout.draw::<C::Block, false>(rows, self.head(rows, block), block.start)
            };
            dropout_mask.apply(&mut dp, dropout.keep_scale);
        }
        self.subtract_deltas(&mut dp, block);
        let is_capped = self.params.score_mod.is_capped();
        if refines && is_capped {
            self.sum_residuals_first(&p, &dp, block);
        }
        self.to_scores(&mut p, &mut dp, block);
        if !Self::IS_OVER_KEYS && has_extreme_rows(self.params) {
            first.scale_rows(self.sums.raise_bases(self.params, &self.mask.rows.load(), p.reduce(arch::max)));
        }
        self.to_probabilities(&mut p, block);
        let ds = self.compute_ds(dp, p, refines && !is_capped);
        if C::PASS.computes_dv() && dropout.is_on() {
            dropout_mask.apply(&mut p, dropout.keep_scale);
        }
        [ds, p.narrow()]
    }

    #[inline]
    unsafe fn subtract_deltas(&self, gradients: &mut Scores<C>, block: Block) {
        if C::PASS.computes_ds() {
            self.update(gradients, block, Field::Delta, |gradient, delta| gradient - delta);
        }
    }

    /// dS, from `dP - delta` and P. It adds P to the row sums, and dS too if the products `are_residuals`.
    #[inline]
    fn compute_ds(&mut self, mut gradients: Scores<C>, mut p: Scores<C>, are_residuals: bool) -> LeftOperand<C> {
        if are_residuals {
            self.sums.add_residuals(p, gradients);
        }
        if !Self::IS_OVER_KEYS {
            self.sums.add_probabilities(&p);
        }
        gradients.update(|gradient, row, offset| gradient * *p.entry_mut(row, offset));
        gradients.narrow()
    }

    /// Sums the residuals before they are multiplied by a softcap's slope. That computes P once more, in parts that fit
    /// in the registers.
    #[inline(always)]
    unsafe fn sum_residuals_first(&mut self, dots: &Scores<C>, gradients: &Scores<C>, block: Block) {
        for index in 0..C::Block::N / 8 {
            let (mut p, start) = (dots.part::<N<8>>(index), block.start + 8 * index as u32);
            self.to_scores(&mut p, &mut Accumulator::zero(), Block { start, ..block });
            self.to_probabilities(&mut p, Block { start, ..block });
            self.sums.add_residuals(p, gradients.part(index));
        }
    }

    /// Turns dot products into masked scores, under any option.
    #[inline(always)]
    unsafe fn to_scores<W: Extent>(&self, dots: &mut Accumulator<W>, gradients: &mut Accumulator<W>, block: Block) {
        self.params.score_mod.differentiate(
            dots,
            gradients,
            self.mask.rows,
            |rows| self.head(rows, block),
            block.start,
        );
        self.mask.apply(dots, block.start, f32::NEG_INFINITY);
    }

    /// Turns scores into P, whatever their size.
    #[inline(always)]
    unsafe fn to_probabilities<W: Extent>(&self, scores: &mut Accumulator<W>, block: Block) {
        let score_mod = &self.params.score_mod;
        if has_extreme_rows(self.params) {
            // A huge logit is rounded as its base was, so the two cancel exactly. Other queries keep their bits.
            let inverse_scale = arch::reciprocal(score_mod.scale);
            self.update(scores, block, Field::Base, |score, base| {
                let excess = arch::min_nan(arch::fma(score, score_mod.scale, 0.0) - base, 1.0);
                select_unpredictable(base != 0.0, excess * inverse_scale, score)
            });
        }
        self.update(scores, block, Field::Shift, |score, shift| {
            arch::exp2(arch::fma(score, score_mod.scale_log2, shift))
        });
    }

    /// The query head of a block.
    #[inline]
    fn head(&self, rows: &Rows, block: Block) -> u32 {
        let first = if Self::IS_OVER_KEYS { rows.tile.kv_head } else { rows.tile.head };
        first * self.params.heads + block.head
    }

    /// Replaces each entry by `f(entry, x)`, where `x` is one field of its query's row statistics. In a pass over keys,
    /// `entries` must be the whole block.
    #[inline]
    unsafe fn update<W: Extent>(
        &self,
        entries: &mut Accumulator<W>,
        block: Block,
        field: Field,
        f: impl Fn(f32, f32) -> f32,
    ) {
        if !Self::IS_OVER_KEYS {
            let stationary = match field {
                Field::Shift => self.shifts,
                Field::Delta => self.deltas,
                Field::Base => {
                    Self::stationary_stats(self.params, &self.mask.rows.load()).map(|row_stats| row_stats.base)
                }
            };
            return entries.update(|entry, row, _| f(entry, stationary[row]));
        }
        for pair in 0..W::N / 16 {
            let stats = block.stats.load::<W>(field, pair);
            for i in 0..8 {
                let entry = &mut entries.fragments_mut()[2 * pair + i / 4][i % 4];
                *entry = f(*entry, stats[i / 4 * 2 + i % 2]);
            }
        }
    }

    /// Ends one part of a split tile.
    #[inline]
    pub unsafe fn finish_part(&self, rows: &Rows, part: u32) {
        if !Self::IS_OVER_KEYS {
            self.sums.store_part(self.params, rows, part);
        }
    }

    /// Ends the tile, and returns the factor on each row of its gradients.
    #[inline]
    pub unsafe fn finish(&self, rows: &Rows) -> [f32; 2] {
        if Self::IS_OVER_KEYS || self.params.has_all_keys == 0 {
            return [1.0; 2];
        }
        self.sums.refine_stats(self.params, rows, [self.shifts, self.deltas])
    }
}
