//! The online softmax of one fragment's 16 rows, over blocks of keys visited from the last to the first.
//!
//! A key's *weight* is `2^(logit - reference)`, with logits in powers of two. Any reference gives the same quotient of
//! weighted values and weights, as long as nothing overflows or vanishes; the guard in [`Softmax::finish`] checks that.
//! The modes differ in how the reference follows the maximum ([`Reference`]) and where weights are summed ([`RowSum`]).
//!
//! For each block a kernel calls [`Softmax::follow`], [`Softmax::weigh`] and [`Softmax::narrow`], applies the
//! correction to its [`Output`], and adds the block's product to it. A trailing reference also needs [`Softmax::trail`], and
//! [`Softmax::narrow_and_trail`] in place of `narrow`.

mod exp2;
mod online;
mod output;
mod reference;
mod result;
mod second_level;
mod tensorized;

pub use online::{MaxAndSum, OnlineSoftmax};
pub use output::{Output, Rescale};
pub use result::RowResult;
pub use second_level::SecondLevel;

use crate::arch::{self, Format};
use crate::config::{Config, Reference, RowSum, is_among};
use crate::dropout::DropoutMask;
use crate::mask::KeyRange;
use crate::score::ScoreMod;
use crate::tile::{Accumulator, Extent, Operand, Storage, across_row};
use core::f32::consts::LN_2;
use core::marker::PhantomData;

/// The reference is a rounded product and the logit a fused one. Below this size they cancel to within 2^-12.
const LARGEST_REFERENCE: f32 = 8192.0;
const LARGEST_SUM: f32 = (1u128 << 64) as f32;

pub struct Softmax<C> {
    reference: [f32; 2],
    /// This lane's share of each row's sum of weights, as far as the tensor cores do not hold it.
    sum: [f32; 2],
    config: PhantomData<C>,
}

impl<C: Config> Softmax<C> {
    const IS_GROUPED: bool = matches!(C::VARIANT.reference, Reference::Group);
    pub const TRAILS: bool = matches!(C::VARIANT.reference, Reference::Trailing);
    /// Whether most blocks are weighed without a look at their maximum.
    const MAY_OVERFLOW: bool = matches!(C::VARIANT.reference, Reference::Frozen | Reference::Trailing);

    #[inline]
    pub fn new() -> Self {
        Self { reference: [reference::UNSET; 2], sum: [0.0; 2], config: PhantomData }
    }

    /// Turns scores into weights, of which those that are not `kept` count only in the sum.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn weigh(&mut self, scores: &mut Accumulator<C::Keys>, score_mod: &ScoreMod, kept: DropoutMask) {
        for j in 0..C::Keys::N / 8 {
            let (fragment, shift) = (&mut scores.fragments_mut()[j], self.references().map(|reference| -reference));
            let exponents = if is_among(C::VARIANT.tensor_scale, j) {
                tensorized::scale_and_add(*fragment, score_mod.scale_log2, shift)
            } else {
                core::array::from_fn(|i| arch::fma(fragment[i], score_mod.scale_log2, shift[i / 2]))
            };
            let by_cubic = is_among(C::VARIANT.polynomial, j);
            *fragment = exponents.map(|x| if by_cubic { exp2::cubic(x, Self::MAY_OVERFLOW) } else { arch::exp2(x) });
        }
        if matches!(C::VARIANT.row_sum, RowSum::Vector) {
            let sum = scores.reduce(|a, b| a + b);
            self.sum = [0, 1].map(|row| self.sum[row] + sum[row]);
        }
        kept.apply(scores, 1.0);
    }

    /// Rounds the weights for the product with the values.
    #[inline]
    pub fn narrow(&mut self, weights: &Accumulator<C::Keys>) -> Operand<C::Element, C::Keys> {
        let rounded = weights.narrow();
        self.tally(&rounded);
        rounded
    }

    /// Adds rounded weights to the sums, if the vector units do that.
    #[inline]
    fn tally(&mut self, rounded: &Operand<C::Element, C::Keys>) {
        if matches!(C::VARIANT.row_sum, RowSum::Rounded) {
            let sum = rounded.widen().reduce(|a, b| a + b);
            self.sum = [0, 1].map(|row| self.sum[row] + sum[row]);
        }
    }

    /// Ends the softmax, and guards it: a sound row has a sum that neither vanished nor overflowed, and finite values.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn finish(&self, output: &Output<C>, key_ranges: [KeyRange; 2]) -> [RowResult; 2] {
        // An infinity or a NaN survives the addition. A sum of huge finite values may overflow, at the cost of a redo.
        let checksum = output.values.reduce(|a, b| a + b);
        let largest_reference = if Self::IS_GROUPED { tensorized::LARGEST_REFERENCE } else { LARGEST_REFERENCE };
        let mut totals = [RowResult::FULLY_MASKED; 2];
        for row in 0..2 {
            let (reference, keys) = (self.references()[row], key_ranges[row]);
            let own = || across_row(self.sum[row], |a, b| a + b);
            let sum = match (Output::<C>::HAS_SUMS, C::IS_FP8) {
                (true, true) => output.sum(row) + own(),
                (true, false) => output.sum(row),
                (false, _) => own(),
            };
            let in_range =
                (sum > Self::smallest_sum(keys)) & (sum < LARGEST_SUM) & (reference.abs() < largest_reference);
            let is_finite = across_row(checksum[row], |a, b| a + b).is_finite();
            let total = RowResult {
                normaliser: arch::reciprocal(sum),
                lse: (reference + arch::log2(sum)) * LN_2,
                is_valid: in_range,
            };
            totals[row] = total.unless_masked(keys);
            totals[row].is_valid &= is_finite;
        }
        totals
    }

    /// A row's own reference has a weight of about 1. Under a group's, the row's weights may be subnormal: above this
    /// sum, their rounding loses at most 2^-11 of it.
    #[inline]
    fn smallest_sum(keys: KeyRange) -> f32 {
        let smallest_weight = if matches!(C::Element::FORMAT, Format::F16) { 1u128 << 14 } else { 1 << 64 };
        if Self::IS_GROUPED { (keys.last - keys.first + 1) as f32 * (1.0 / smallest_weight as f32) } else { 0.5 }
    }
}
