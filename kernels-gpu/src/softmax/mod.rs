//! The online softmax of one fragment's 16 rows, over blocks of keys visited from the last to the first.
//!
//! A key's *weight* is `2^(logit - reference)`, with logits in powers of two. Any reference gives the same quotient of
//! weighted values and weights, as long as nothing overflows or vanishes; the guard in [`Softmax::finish`] checks that.
//! The modes differ in how the reference follows the maximum ([`Reference`]) and where weights are summed ([`RowSum`]).
//!
//! For each block a kernel calls [`Softmax::follow`], [`Softmax::weigh`] and [`Softmax::narrow`], applies the
//! correction to its [`Weighted`], and adds the block's product to it.

mod exp2;
mod reserve;
mod running;
mod scoring;
mod tensorized;
mod weighted;

pub use reserve::Reserve;
pub use running::{Running, Tally};
pub use scoring::Scoring;
pub use weighted::{Correction, Weighted};

use crate::arch::{self, Format};
use crate::dropout::Kept;
use crate::mask::{Mask, Span};
use crate::tile::{Accumulator, Extent, Operand, Storage, across_row, any};
use crate::variants::{Config, Reference, RowSum, is_among};
use core::f32::consts::LN_2;
use core::marker::PhantomData;

/// The reference of a row that has seen no key. It is finite, so that a masked score's weight is 0 and not NaN, and the
/// guard rejects a row whose logits are all below it.
const UNSET: f32 = -16384.0;
/// The reference is a rounded product and the logit a fused one. Below this size they cancel to within 2^-12.
const LARGEST_REFERENCE: f32 = 8192.0;
const LARGEST_SUM: f32 = (1u128 << 64) as f32;

pub struct Softmax<C> {
    reference: [f32; 2],
    /// This lane's share of each row's sum of weights, as far as the tensor cores do not hold it.
    sum: [f32; 2],
    config: PhantomData<C>,
}

/// The end of one row's softmax.
#[derive(Clone, Copy)]
pub struct Total {
    /// One over the sum of the weights.
    pub normaliser: f32,
    pub lse: f32,
    /// False if the guard rejects the row, which must then be computed again.
    pub is_sound: bool,
}

impl Total {
    /// A row that sees no key.
    pub const BLIND: Self = Self { normaliser: 0.0, lse: f32::NEG_INFINITY, is_sound: true };

    /// [`Self::BLIND`] if there are no `keys`. It selects, so that the lanes stay converged.
    #[inline]
    pub fn unless_blind(self, keys: Span) -> Self {
        let select = |blind, own| core::hint::select_unpredictable(keys.is_empty(), blind, own);
        let (normaliser, lse) = (select(Self::BLIND.normaliser, self.normaliser), select(Self::BLIND.lse, self.lse));
        Self { normaliser, lse, is_sound: self.is_sound | keys.is_empty() }
    }
}

impl<C: Config> Softmax<C> {
    const IS_GROUPED: bool = matches!(C::VARIANT.reference, Reference::Group);
    pub const TRAILS: bool = matches!(C::VARIANT.reference, Reference::Trailing);
    /// Whether most blocks are weighed without a look at their maximum.
    const MAY_OVERFLOW: bool = matches!(C::VARIANT.reference, Reference::Frozen | Reference::Trailing);
    /// How far a reference is set below the largest logit, which leaves a narrow type's range to the smaller weights.
    const LIFT: f32 = match (C::Element::FORMAT, C::VARIANT.reference) {
        (Format::F16, Reference::Group) => 15.0,
        (Format::E4m3, Reference::Exact) => 8.0,
        (Format::E4m3, _) => 6.0,
        _ => 0.0,
    };
    /// How far a logit may exceed a lazy reference before it moves. f16 holds weights of up to 2^16, and e4m3 to 2^8.8.
    const SLACK: f32 = if C::IS_FP8 { 8.8 } else { 8.0 };
    /// A masked score. An infinity times a zero of an MMA's other operand would be NaN.
    const HIDDEN: f32 = if C::VARIANT.tensor_scale > 0 { -1e30 } else { f32::NEG_INFINITY };

    #[inline]
    pub fn new() -> Self {
        Self { reference: [UNSET; 2], sum: [0.0; 2], config: PhantomData }
    }

    /// Turns the dot products with the block of keys from `start` into masked scores, and lets the reference follow.
    /// If it `may_fall`, it goes down to [`Self::floor`] unless the block holds larger logits.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn follow(
        &mut self,
        scores: &mut Accumulator<C::Keys>,
        start: u32,
        mask: &Mask,
        scoring: &Scoring,
        may_fall: bool,
    ) -> Correction {
        // Once the sums are large no row can fall, and the block needs no look at its maximum.
        let may_fall = may_fall && any((self.floor(0) < self.reference[0]) | (self.floor(1) < self.reference[1]));
        let is_special = mask.is_edge::<C::Keys>(start) | scoring.alters();
        if is_special {
            scoring.apply::<_, false>(scores, mask.rows, start);
            mask.apply(scores, start, Self::HIDDEN);
        } else if Self::MAY_OVERFLOW && !may_fall {
            return Correction::NONE;
        }
        let peak = scores.reduce(arch::max).map(|score| score * scoring.unit_log2);
        let mut correction = Correction::NONE;
        if (is_special || !Self::TRAILS)
            && let Some(reference) = self.moved_reference(peak, mask)
        {
            correction = correction.times(self.move_to(reference));
        }
        if may_fall {
            let lowest = [0, 1].map(|row| arch::max(self.floor(row), across_row(peak[row], arch::max) - Self::LIFT));
            correction = correction.times(self.move_to([0, 1].map(|row| self.reference[row].min(lowest[row]))));
        }
        correction
    }

    /// Lets a trailing reference follow weights that would overflow their type, and adds that to the `correction`.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn trail(&mut self, weights: &mut Accumulator<C::Keys>, correction: Correction) -> Correction {
        if !Self::TRAILS {
            return correction;
        }
        // Weights order as integers, of which Hopper compares three at once.
        let larger = |a: f32, b: f32| f32::from_bits(a.to_bits().max(b.to_bits()));
        let (peak, largest) = (weights.reduce(larger), if C::IS_FP8 { 448.0 } else { 32768.0 });
        if !any((peak[0] > largest) | (peak[1] > largest)) {
            return correction;
        }
        let factors = self.move_to([0, 1].map(|row| {
            // Beyond 2^100 the factor could vanish. This product then overflows, and the guard rejects the row.
            let peak = across_row(peak[row], larger);
            let rise = arch::log2(peak * (1 << 28) as f32) - (28.0 + Self::LIFT);
            self.reference[row] + if peak > largest { rise } else { 0.0 }
        }));
        weights.scale_rows(factors);
        correction.times(factors)
    }

    /// Returns the factors on all that was weighted before.
    #[inline]
    fn move_to(&mut self, reference: [f32; 2]) -> [f32; 2] {
        let correction = [0, 1].map(|row| arch::exp2(self.references()[row] - reference[row]));
        self.sum = [0, 1].map(|row| self.sum[row] * correction[row]);
        self.reference = reference;
        correction
    }

    /// The reference at which a logit 2^8 below the row's sum so far gets the weight of a maximum; or the present one, if
    /// that is lower. Falling to it keeps one large logit from flushing the weights of all later keys to zero in e4m3.
    #[inline]
    unsafe fn floor(&self, row: usize) -> f32 {
        let above = arch::log2(across_row(self.sum[row], |a, b| a + b)) - Self::LIFT;
        self.reference[row] + (arch::max(above, 0.0) - 8.0).min(0.0)
    }

    /// A group's rows share one register.
    #[inline]
    fn references(&self) -> [f32; 2] {
        [self.reference[0], self.reference[!Self::IS_GROUPED as usize]]
    }

    /// The new references, given the largest logits that this lane holds; `None` if none moves in the whole warp.
    #[inline]
    unsafe fn moved_reference(&self, peak: [f32; 2], mask: &Mask) -> Option<[f32; 2]> {
        let old = self.references();
        // A trailing reference looks here too seldom for it to matter whether a row exists.
        let peak_or_unset = [0, 1].map(|row| if Self::TRAILS || mask.exists[row] { peak[row] } else { UNSET });
        match C::VARIANT.reference {
            Reference::Exact => {
                Some([0, 1].map(|row| arch::max(old[row], across_row(peak[row], arch::max) - Self::LIFT)))
            }
            Reference::Lazy | Reference::Frozen | Reference::Trailing => {
                // Each row decides for itself, so its bits do not depend on its neighbours.
                let moves = |row: usize, peak: f32| peak > old[row] + Self::SLACK;
                any(moves(0, peak_or_unset[0]) | moves(1, peak_or_unset[1])).then(|| {
                    let peak = peak.map(|peak| across_row(peak, arch::max));
                    [0, 1].map(|row| if moves(row, peak[row]) { peak[row] - Self::LIFT } else { old[row] })
                })
            }
            Reference::Group => {
                let peak = tensorized::group_maximum(arch::max(peak_or_unset[0], peak_or_unset[1]));
                // A whole number makes the correction a power of two, which tf32 holds exactly.
                any(peak > old[0] + Self::LIFT).then(|| [tensorized::whole_above(peak) - Self::LIFT; 2])
            }
        }
    }

    /// Turns scores into weights, of which those that are not `kept` count only in the sum.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn weigh(&mut self, scores: &mut Accumulator<C::Keys>, scoring: &Scoring, kept: Kept) {
        for j in 0..C::Keys::N / 8 {
            let (fragment, shift) = (&mut scores.fragments_mut()[j], self.references().map(|reference| -reference));
            let exponents = if is_among(C::VARIANT.tensor_scale, j) {
                tensorized::scale_and_add(*fragment, scoring.unit_log2, shift)
            } else {
                core::array::from_fn(|i| arch::fma(fragment[i], scoring.unit_log2, shift[i / 2]))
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
        if matches!(C::VARIANT.row_sum, RowSum::Rounded) {
            let sum = rounded.widen().reduce(|a, b| a + b);
            self.sum = [0, 1].map(|row| self.sum[row] + sum[row]);
        }
        rounded
    }

    /// Ends the softmax, and guards it: a sound row has a sum that neither vanished nor overflowed, and finite values.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn finish(&self, weighted: &Weighted<C>, spans: [Span; 2]) -> [Total; 2] {
        // An infinity or a NaN survives the addition. A sum of huge finite values may overflow, at the cost of a redo.
        let checksum = weighted.values.reduce(|a, b| a + b);
        let largest_reference = if Self::IS_GROUPED { tensorized::LARGEST_REFERENCE } else { LARGEST_REFERENCE };
        let mut totals = [Total::BLIND; 2];
        for row in 0..2 {
            let (reference, keys) = (self.references()[row], spans[row]);
            let own = || across_row(self.sum[row], |a, b| a + b);
            let sum = match (Weighted::<C>::HAS_SUMS, C::IS_FP8) {
                (true, true) => weighted.sum(row) + own(),
                (true, false) => weighted.sum(row),
                (false, _) => own(),
            };
            let in_range =
                (sum > Self::smallest_sum(keys)) & (sum < LARGEST_SUM) & (reference.abs() < largest_reference);
            let is_finite = across_row(checksum[row], |a, b| a + b).is_finite();
            let total = Total {
                normaliser: arch::reciprocal(sum),
                lse: (reference + arch::log2(sum)) * LN_2,
                is_sound: in_range,
            };
            totals[row] = total.unless_blind(keys);
            totals[row].is_sound &= is_finite;
        }
        totals
    }

    /// A row's own reference has a weight of about 1. Under a group's, the row's weights may be subnormal: above this
    /// sum, their rounding loses at most 2^-11 of it.
    #[inline]
    fn smallest_sum(keys: Span) -> f32 {
        let smallest_weight = if matches!(C::Element::FORMAT, Format::F16) { 1u128 << 14 } else { 1 << 64 };
        if Self::IS_GROUPED { (keys.last - keys.first + 1) as f32 * (1.0 / smallest_weight as f32) } else { 0.5 }
    }
}
