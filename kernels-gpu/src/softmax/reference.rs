//! How the reference moves.

use super::{Output, Rescale, Softmax, tensorized};
use crate::arch::{self, Format};
use crate::config::{Config, Reference};
use crate::mask::Mask;
use crate::score::ScoreMod;
use crate::tile::{Accumulator, Operand, Storage, across_row, any};

/// The reference of a row that has seen no key. It is finite, so that a masked score's weight is 0 and not NaN, and the
/// guard rejects a row whose logits are all below it.
pub const UNSET: f32 = -16384.0;
/// A reference falls by more than this or not at all. Small falls gain little range, and make it rise again soon after.
const LEAST_FALL: f32 = 2.0;

impl<C: Config> Softmax<C> {
    /// How far a reference is set below the largest logit, which leaves a narrow type's range to the smaller weights.
    const LIFT: f32 = match (C::Element::FORMAT, C::VARIANT.reference) {
        (Format::F16, Reference::Group) => 15.0,
        (Format::E4m3, Reference::Exact) => 8.0,
        (Format::E4m3, _) => 5.0,
        _ => 0.0,
    };
    /// How far a logit may exceed a lazy reference before it moves. f16 holds weights of up to 2^16, and e4m3 to 2^8.8.
    const SLACK: f32 = if C::IS_FP8 { 8.8 } else { 8.0 };
    /// Above this a trailing reference moves.
    const LARGEST_WEIGHT: f32 = if C::IS_FP8 { 448.0 } else { 32768.0 };
    /// A reference falls until its row's sum is 2 to this power.
    const DEPTH: f32 = if Self::TRAILS { 14.0 } else { 16.0 };
    /// A masked score. An infinity times a zero of an MMA's other operand would be NaN.
    const HIDDEN: f32 = if C::VARIANT.tensor_scale > 0 { -1e30 } else { f32::NEG_INFINITY };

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
        score_mod: &ScoreMod,
        may_fall: bool,
    ) -> Rescale {
        // Once the sums are large no row can fall, and the block needs no look at its maximum.
        let may_fall = may_fall && any(self.falls_to(0, self.floor(0)) | self.falls_to(1, self.floor(1)));
        let is_special = mask.is_partial::<C::Keys>(start) | score_mod.is_active();
        if is_special {
            score_mod.apply::<_, false>(scores, mask.rows, start);
            mask.apply(scores, start, Self::HIDDEN);
        } else if Self::MAY_OVERFLOW && !may_fall {
            return Rescale::NONE;
        }
        let peak = scores.reduce(arch::max).map(|score| score * score_mod.scale_log2);
        let mut rescale = Rescale::NONE;
        if (is_special || !Self::TRAILS)
            && let Some(reference) = self.moved_reference(peak, mask)
        {
            rescale = rescale.times(self.move_to(reference));
        }
        if may_fall {
            let lowest = [0, 1].map(|row| arch::max(self.floor(row), across_row(peak[row], arch::max) - Self::LIFT));
            let falls = [0, 1].map(|row| self.falls_to(row, lowest[row]));
            if any(falls[0] | falls[1]) {
                let reference = [0, 1].map(|row| if falls[row] { lowest[row] } else { self.reference[row] });
                rescale = rescale.times(self.move_to(reference));
            }
        }
        rescale
    }

    /// Lets a trailing reference follow weights that would overflow f16, and adds that to the `rescale`.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn trail(&mut self, weights: &mut Accumulator<C::Keys>, rescale: Rescale) -> Rescale {
        let overflows = weights.reduce(larger).map(|peak| peak > Self::LARGEST_WEIGHT);
        if !Self::TRAILS || C::IS_FP8 || !any(overflows[0] | overflows[1]) {
            return rescale;
        }
        rescale.times(self.rise(weights))
    }

    /// As [`Self::narrow`]. In e4m3 a trailing reference follows here instead, and corrects `output`: a look at the rounded weights
    /// takes fewer instructions.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn narrow_and_trail(
        &mut self,
        mut weights: Accumulator<C::Keys>,
        output: &mut Output<C>,
    ) -> Operand<C::Element, C::Keys> {
        // With an early return, ptxas copies every word.
        let mut rounded = weights.narrow();
        if Self::TRAILS && C::IS_FP8 && any(rounded.is_saturated()) {
            output.correct(Rescale::NONE.times(self.rise(&mut weights)));
            rounded = weights.narrow();
        }
        self.tally(&rounded);
        rounded
    }

    /// Moves the reference of each row whose weights overflow their type, scales them down, and returns the factors.
    #[inline]
    unsafe fn rise(&mut self, weights: &mut Accumulator<C::Keys>) -> [f32; 2] {
        let peak = weights.reduce(larger);
        let factors = self.move_to([0, 1].map(|row| {
            // Beyond 2^100 the factor could vanish. This product then overflows, and the guard rejects the row.
            let peak = across_row(peak[row], larger);
            let rise = arch::log2(peak * (1 << 28) as f32) - (28.0 + Self::LIFT);
            self.reference[row] + if peak > Self::LARGEST_WEIGHT { rise } else { 0.0 }
        }));
        weights.scale_rows(factors);
        factors
    }

    /// Returns the factors on all that was weighted before.
    #[inline]
    fn move_to(&mut self, reference: [f32; 2]) -> [f32; 2] {
        let rescale = [0, 1].map(|row| arch::exp2(self.references()[row] - reference[row]));
        self.sum = [0, 1].map(|row| self.sum[row] * rescale[row]);
        self.reference = reference;
        rescale
    }

    /// The reference under which the row's sum so far, or at least the weight of a maximum, is `2^DEPTH`. Falling to it keeps
    /// one large logit from flushing the weights of all later keys to zero in e4m3.
    #[inline]
    unsafe fn floor(&self, row: usize) -> f32 {
        let sum = arch::log2(across_row(self.sum[row], |a, b| a + b));
        self.reference[row] + (arch::max(sum, Self::LIFT) - Self::DEPTH)
    }

    #[inline]
    fn falls_to(&self, row: usize, reference: f32) -> bool {
        reference < self.reference[row] - LEAST_FALL
    }

    /// A group's rows share one register.
    #[inline]
    pub(super) fn references(&self) -> [f32; 2] {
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
}

/// Weights order as integers, of which Hopper compares three at once.
#[inline]
fn larger(a: f32, b: f32) -> f32 {
    f32::from_bits(a.to_bits().max(b.to_bits()))
}
