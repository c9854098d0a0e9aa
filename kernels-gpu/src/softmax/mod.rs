//! The online softmax of one fragment's 16 rows.
//!
//! For each block of keys a kernel calls [`Softmax::update_max`] and applies the result to its [`Output`], takes
//! [`Softmax::probabilities`], lets the softmax [`Softmax::accept`] them, and adds P V to the output. A kernel that
//! [speculates](Speculation) leaves out the first step for most blocks. P is not normalised until the epilogue.
//!
//! Variants differ in how the row max follows the scores ([`max`]), and in where the rows of P are summed ([`RowSum`]).

mod max;
mod online;
mod output;
mod result;
mod second_level;
mod tensorized;

pub use max::{Moves, Speculation};
pub use online::{MaxAndSum, OnlineSoftmax};
pub use output::{Output, Rescale};
pub use result::RowResult;
pub use second_level::SecondLevel;

use crate::arch;
use crate::config::{Config, MaxPolicy, RowSum, is_among};
use crate::mask::KeyRange;
use crate::score::ScoreMod;
use crate::tile::{Accumulator, Extent, Operand, across_row, any, column};
use core::f32::consts::LN_2;
use core::hint::select_unpredictable;
use core::marker::PhantomData;
use core::ops::Range;
use max::Offset;

pub type Scores<C> = Accumulator<<C as Config>::Keys>;

/// One block's P, rounded for the product with the values.
pub struct Probabilities<C: Config> {
    operand: Operand<C::Element, C::Keys>,
    unrounded: Scores<C>,
    /// This lane's share of each row's sum, where the vector units add P.
    sums: [f32; 2],
}

pub struct Softmax<C> {
    max: [f32; 2],
    /// The [`Offset::shift`] of each row max.
    shift: [f32; 2],
    /// The row sums, as far as the tensor cores do not hold them: see [`Self::sums`].
    sum: [f32; 2],
    /// From scores to logits in powers of two.
    scale: f32,
    /// The same in powers of e. The backward pass rounds a huge logit as this does the LSE.
    natural_scale: f32,
    config: PhantomData<C>,
}

impl<C: Config> Softmax<C> {
    pub const SPECULATES: bool = matches!(C::VARIANT.max, MaxPolicy::Speculative);
    /// A masked score. An infinity times a zero of an MMA's other operand would be NaN.
    pub const MASKED: f32 = if C::VARIANT.tensor_scale > 0 { -1e30 } else { f32::NEG_INFINITY };
    const FRAGMENTS: usize = C::Keys::N / 8;
    /// Those that [`Self::start_probabilities`] takes.
    const EARLY_FRAGMENTS: usize = C::VARIANT.early_fragments;

    #[inline]
    pub fn new(score_mod: &ScoreMod) -> Self {
        let (max, scale) = ([max::unset::<C>(); 2], score_mod.scale_log2);
        Self { max, shift: [0.0; 2], sum: [0.0; 2], scale, natural_scale: score_mod.scale, config: PhantomData }
    }

    /// Lets the row maxes follow a block's masked scores, and subtracts from them what the exponentials will not.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn update_max(&mut self, scores: &mut Scores<C>, exists: [bool; 2], moves: Moves) -> Rescale {
        let Moves { may_fall, is_tentative } = moves;
        let (largest, old, scale) = (scores.reduce(arch::max), self.maxes(), self.scale);
        let fused = |max: [f32; 2]| max.map(|max| Offset::fused::<C>(max, scale).shift);
        let is_rare =
            |max: [f32; 2]| max::needs_base::<C>(max[0], scale) | max::needs_base::<C>(max[1], scale) | may_fall;
        let Some(new) = max::raised::<C>(old, largest, scale, exists, is_tentative, is_rare(old)) else {
            self.shift = fused(old);
            return Rescale::NONE;
        };
        // An exact row max moves in every block, and gets the same result in fewer steps, where there are
        // registers for a second way.
        let is_exact = matches!(C::VARIANT.max, MaxPolicy::Exact);
        if is_exact && C::IS_HOPPER && !arch::vote_any(is_rare(old) | is_rare(new)) {
            self.shift = fused(new);
            let factors = [0, 1].map(|row| arch::exp2(self.shift[row] - fused(old)[row]));
            return Rescale::NONE.times(self.rescale_to(new, factors));
        }
        let mut rescale = Rescale::NONE.times(self.move_to(new));
        if may_fall && let Some(max) = max::lowered::<C>(self.max, largest, self.sums(), self.scale) {
            rescale = rescale.times(self.move_to(max));
        }
        self.subtract_bases(scores);
        rescale
    }

    /// As [`Self::update_max`] for a tile's first block, which has nothing to rescale. Not for a group maximum.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn start(&mut self, scores: &mut Scores<C>) {
        self.max = max::running(self.max, scores.reduce(arch::max));
        self.subtract_bases(scores);
    }

    /// Follows a move of the row maxes with their offsets, and subtracts those that the exponentials will not.
    #[inline(always)]
    unsafe fn subtract_bases(&mut self, scores: &mut Scores<C>) {
        self.shift = self.offsets(self.maxes()).map(|offset| offset.shift);
        if self.has_base() {
            // Worked out again, the bases hold no registers outside this branch.
            let offsets = self.offsets(self.maxes().map(|max| f32::from_bits(arch::opaque(max.to_bits()))));
            scores.update(|score, row, _| score - offsets[row].base);
        }
    }

    /// Whether some row's max is unset or so large that the next block needs [`Self::update_max`] too.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn has_base(&self) -> bool {
        let [upper, lower] = self.maxes().map(|max| max::needs_base::<C>(max, self.scale));
        !max::is_grouped::<C>() && any(upper | lower)
    }

    /// Whether [`Self::update_max`] could lower a row max, which it does only in e4m3.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn can_fall(&self) -> bool {
        C::IS_FP8 && max::can_fall::<C>(self.sums())
    }

    /// The P of a block.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn probabilities(&self, scores: Scores<C>) -> Probabilities<C> {
        let started = self.start_probabilities(scores);
        self.finish_probabilities(started)
    }

    /// The part of [`Self::probabilities`] for which there are registers while the last block's P is still in use.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn start_probabilities(&self, mut scores: Scores<C>) -> Scores<C> {
        self.exponentiate(&mut scores, 0..Self::EARLY_FRAGMENTS);
        scores.fragments_mut()[..Self::EARLY_FRAGMENTS].as_flattened_mut().iter_mut().for_each(arch::pin);
        scores
    }

    /// The rest of [`Self::probabilities`].
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn finish_probabilities(&self, mut started: Scores<C>) -> Probabilities<C> {
        self.exponentiate(&mut started, Self::EARLY_FRAGMENTS..Self::FRAGMENTS);
        let operand = started.narrow();
        let sums = match C::VARIANT.row_sum {
            RowSum::Vector => started.reduce(|a, b| a + b),
            RowSum::Rounded => operand.widen().reduce(|a, b| a + b),
            RowSum::Product | RowSum::Widened => [0.0; 2],
        };
        Probabilities { operand, unrounded: started, sums }
    }

    /// Counts a block's P as final, and returns it as the left operand of P V.
    #[inline]
    pub fn accept(&mut self, p: Probabilities<C>) -> Operand<C::Element, C::Keys> {
        if !Output::<C>::HAS_SUMS {
            self.add_to_sums(p.sums);
        }
        p.operand
    }

    /// This lane's row maxes. A group's rows share one register.
    #[inline]
    pub fn maxes(&self) -> [f32; 2] {
        [self.max[0], self.max[!max::is_grouped::<C>() as usize]]
    }

    /// Raises the row maxes to those of a split. Nothing has been summed yet.
    #[inline]
    pub fn include(&mut self, maxes: [f32; 2]) {
        self.max = [0, 1].map(|row| arch::max(self.max[row], maxes[row]));
    }

    /// What turns sums under `old` row maxes into sums under the present ones.
    #[inline]
    pub fn factors_from(&self, old: [f32; 2]) -> [f32; 2] {
        self.factors(old, self.maxes())
    }

    /// Ends the softmax. A row is not valid if its P is finite and its output is not. `keys` looks up what the window
    /// lets the rows see; under a custom mask, only its sum of 0 tells that a row is fully masked.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn finish(&self, output: &Output<C>, keys: impl FnOnce() -> [KeyRange; 2]) -> [RowResult; 2] {
        // An infinity or a NaN survives these steps. Huge finite values may overflow in them, which only costs time.
        let mut checksum = [0.0; 2];
        for fragment in output.values.fragments() {
            checksum = [0, 1].map(|row| arch::fma(fragment[2 * row], fragment[2 * row + 1], checksum[row]));
        }
        let (maxes, offsets) = (self.maxes(), self.offsets(self.maxes()));
        let mut sums = [0, 1].map(|row| output.sum(row));
        if !Output::<C>::HAS_SUMS {
            sums = [across_row(self.sums()[0], |a, b| a + b), across_row(self.sums()[1], |a, b| a + b)];
        }
        let base_scale = if C::IS_FP8 { self.scale * LN_2 } else { self.natural_scale };
        let mut results = [0, 1].map(|row| RowResult {
            normaliser: arch::reciprocal(sums[row]),
            lse: arch::fma(offsets[row].base, base_scale, (arch::log2(sums[row]) - offsets[row].shift) * LN_2),
            is_valid: true,
        });
        let is_usual = (checksum[0] + checksum[1]).is_finite() & (sums[0] > 0.0) & (sums[1] > 0.0);
        if max::is_grouped::<C>() || arch::vote_any(!is_usual) {
            let keys = keys();
            for row in 0..2 {
                let (sum, is_finite) = (sums[row], across_row(checksum[row], |a, b| a + b).is_finite());
                let is_masked = keys[row].is_empty() | C::IS_CUSTOM & (sum == 0.0);
                results[row].is_valid = max::is_accurate::<C>(maxes[row], sum, keys[row]);
                results[row] = results[row].unless_masked(is_masked);
                results[row].is_valid &= is_finite | sum.is_nan() & !is_masked;
            }
        }
        results
    }

    #[inline]
    unsafe fn exponentiate(&self, scores: &mut Scores<C>, fragments: Range<usize>) {
        for j in fragments {
            let fragment = &mut scores.fragments_mut()[j];
            let exponents = if is_among(C::VARIANT.tensor_scale, j) {
                tensorized::scale_and_add(*fragment, self.scale, self.shift)
            } else {
                core::array::from_fn(|i| arch::fma(fragment[i], self.scale, self.shift[i / 2]))
            };
            *fragment = exponents.map(arch::exp2);
        }
    }

    #[inline]
    fn add_to_sums(&mut self, sums: [f32; 2]) {
        self.set_sums([0, 1].map(|row| self.sums()[row] + sums[row]));
    }

    /// This lane's share of each row sum. Where only flushes add to them, a lane keeps one row's, which saves a register.
    #[inline]
    fn sums(&self) -> [f32; 2] {
        if !SecondLevel::<C>::TAKES_SUMS {
            return self.sum;
        }
        [0, 2].map(|parity| select_unpredictable(column() & 2 == parity, self.sum[0], 0.0))
    }

    #[inline]
    fn set_sums(&mut self, sums: [f32; 2]) {
        let own = || select_unpredictable(column() & 2 == 0, sums[0], sums[1]);
        self.sum = if SecondLevel::<C>::TAKES_SUMS { [own(), 0.0] } else { sums };
    }

    /// Replaces the row maxes, and returns the factors on the output so far.
    #[inline]
    fn move_to(&mut self, max: [f32; 2]) -> [f32; 2] {
        self.rescale_to(max, self.factors(self.maxes(), max))
    }

    /// As [`Self::move_to`], given the factors.
    #[inline]
    fn rescale_to(&mut self, max: [f32; 2], factors: [f32; 2]) -> [f32; 2] {
        self.set_sums([0, 1].map(|row| self.sums()[row] * factors[row]));
        self.max = max;
        factors
    }

    /// What turns sums under the `old` row maxes into sums under the `new` ones.
    #[inline]
    fn factors(&self, old: [f32; 2], new: [f32; 2]) -> [f32; 2] {
        let (old, new) = (self.offsets(old), self.offsets(new));
        [0, 1].map(|row| old[row].factor_to(new[row], self.scale))
    }

    #[inline]
    fn offsets(&self, max: [f32; 2]) -> [Offset; 2] {
        max.map(|max| Offset::of::<C>(max, self.scale))
    }
}
