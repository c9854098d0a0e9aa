//! The textbook online softmax, for the kernels whose limit is not the softmax. It subtracts each row's
//! running maximum before it scales, which is exact for logits of any size.

use super::RowResult;
use crate::arch::{self, Format};
use crate::score::ScoreMod;
use crate::tile::{Accumulator, Element, Extent, Operand, across_row};
use core::f32::consts::{LN_2, LOG2_E};
use core::hint::select_unpredictable;

/// One row's largest score, and the sum of its P, over some keys.
#[derive(Clone, Copy)]
pub struct MaxAndSum {
    pub max: f32,
    pub sum: f32,
}

/// A factor on the P that meets the values, small enough that no sum of finite values overflows. f16 has neither the
/// range for that nor the need.
const fn headroom<E: Element>() -> f32 {
    if matches!(E::FORMAT, Format::Bf16) { 1.0 / (1u32 << 31) as f32 } else { 1.0 }
}

impl MaxAndSum {
    pub const EMPTY: Self = Self { max: f32::MIN, sum: 0.0 };

    /// The P of a score, or the factor on all that was summed under it as the maximum.
    #[inline]
    pub fn exp(self, score: f32, score_mod: &ScoreMod) -> f32 {
        arch::exp2((score - self.max) * score_mod.scale * LOG2_E)
    }

    /// Raises the maximum to at least `max`, and returns the factor on the output so far.
    #[inline]
    pub fn raise(&mut self, max: f32, score_mod: &ScoreMod) -> f32 {
        let before = self.max;
        self.max = arch::max(before, max);
        let factor = self.exp(before, score_mod);
        self.sum *= factor;
        factor
    }

    #[inline]
    pub fn result<E: Element>(self, score_mod: &ScoreMod) -> RowResult {
        let lse = arch::fma(self.max, score_mod.scale, arch::log2(self.sum) * LN_2);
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

    /// Turns a block's masked scores into its P, and returns that and the factors on the output so far.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn update<E: Element, Keys: Extent>(
        &mut self,
        scores: Accumulator<Keys>,
        score_mod: &ScoreMod,
    ) -> (Operand<E, Keys>, [f32; 2]) {
        self.update_within(0.0, scores, score_mod)
    }

    /// As [`Self::update`], but a row max stays while no logit is more than `slack` above it. Most factors are then 1.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn update_within<E: Element, Keys: Extent>(
        &mut self,
        slack: f32,
        mut scores: Accumulator<Keys>,
        score_mod: &ScoreMod,
    ) -> (Operand<E, Keys>, [f32; 2]) {
        let largest = scores.reduce(arch::max);
        let factors = [0, 1].map(|row| {
            let (largest, max) = (across_row(largest[row], arch::max), self.0[row].max);
            let stays = slack > 0.0 && (largest - max) * score_mod.scale <= slack;
            self.0[row].raise(select_unpredictable(stays, max, largest), score_mod)
        });
        scores.update(|score, row, _| self.0[row].exp(score, score_mod));
        let sums = scores.reduce(|a, b| a + b);
        for row in 0..2 {
            self.0[row].sum += sums[row];
        }
        scores.scale_rows([headroom::<E>(); 2]);
        (scores.narrow(), factors)
    }

    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn maxes_and_sums(&self) -> [MaxAndSum; 2] {
        self.0.map(|row| MaxAndSum { sum: across_row(row.sum, |a, b| a + b), ..row })
    }
}
