//! The softmax that needs no guard: it keeps each row's running maximum and subtracts before it scales, which is exact
//! for logits of any size. It serves where the softmax's speed does not matter.

use super::RowResult;
use crate::arch::{self, Format};
use crate::dropout::DropoutMask;
use crate::score::ScoreMod;
use crate::tile::{Accumulator, Element, Extent, Operand, across_row};
use core::f32::consts::{LN_2, LOG2_E};

/// One row's largest score, and the sum of its weights, over some keys.
#[derive(Clone, Copy)]
pub struct MaxAndSum {
    pub peak: f32,
    pub sum: f32,
}

/// A factor on the weights that meet the values, small enough that no sum of finite values overflows. f16 has neither
/// the range for that nor the need.
const fn headroom<E: Element>() -> f32 {
    if matches!(E::FORMAT, Format::Bf16) { 1.0 / (1u32 << 31) as f32 } else { 1.0 }
}

impl MaxAndSum {
    pub const EMPTY: Self = Self { peak: f32::MIN, sum: 0.0 };

    /// The weight of a score, or the factor on all that was tallied under it as the peak.
    #[inline]
    pub fn weight(self, score: f32, score_mod: &ScoreMod) -> f32 {
        arch::exp2((score - self.peak) * score_mod.scale * LOG2_E)
    }

    /// Raises the peak to at least `peak`, and returns the factor on the weighted values so far.
    #[inline]
    pub fn raise(&mut self, peak: f32, score_mod: &ScoreMod) -> f32 {
        let before = self.peak;
        self.peak = arch::max(before, peak);
        let rescale = self.weight(before, score_mod);
        self.sum *= rescale;
        rescale
    }

    #[inline]
    pub fn total<E: Element>(self, score_mod: &ScoreMod) -> RowResult {
        let lse = arch::fma(self.peak, score_mod.scale, arch::log2(self.sum) * LN_2);
        RowResult { normaliser: arch::reciprocal(self.sum * headroom::<E>()), lse, is_valid: true }
    }
}

/// The softmax of one fragment's rows. Each lane sums its own columns.
pub struct OnlineSoftmax([MaxAndSum; 2]);

impl OnlineSoftmax {
    #[inline]
    pub fn new() -> Self {
        Self([MaxAndSum::EMPTY; 2])
    }

    /// Turns masked scores into weights, and corrects the weighted `values` so far.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn weigh<E: Element, Keys: Extent, W: Extent>(
        &mut self,
        mut scores: Accumulator<Keys>,
        values: &mut Accumulator<W>,
        score_mod: &ScoreMod,
        kept: DropoutMask,
    ) -> Operand<E, Keys> {
        let peaks = scores.reduce(arch::max);
        values.scale_rows([0, 1].map(|row| self.0[row].raise(across_row(peaks[row], arch::max), score_mod)));
        scores.update(|score, row, _| self.0[row].weight(score, score_mod));
        let sums = scores.reduce(|a, b| a + b);
        for row in 0..2 {
            self.0[row].sum += sums[row];
        }
        kept.apply(&mut scores, headroom::<E>());
        scores.narrow()
    }

    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn maxes_and_sums(&self) -> [MaxAndSum; 2] {
        self.0.map(|tally| MaxAndSum { sum: across_row(tally.sum, |a, b| a + b), ..tally })
    }
}
