//! The row max: what a row's scores are measured from, so that their exponentials fit P's type.
//!
//! Any value gives the same output as long as nothing overflows or vanishes, so it need not be the true maximum. A
//! [`MaxPolicy`] says when it rises. Each has a file here, and the functions below are all that the softmax asks of it.

mod conditional;
mod exact;
mod fall;
mod group;
mod speculative;

pub use exact::raised as running;
pub use fall::{can_fall, lowered};
pub use speculative::Speculation;

use crate::arch::{self, Format};
use crate::config::{Config, MaxPolicy, RowSum};
use crate::mask::KeyRange;
use crate::tile::Storage;
use core::hint::select_unpredictable;

/// How row maxes may move in a block, beyond what their policy asks. Only e4m3, whose P has little range, needs it.
#[derive(Clone, Copy)]
pub struct Moves {
    pub may_fall: bool,
    /// Which of this lane's row maxes come from so few keys that any larger score replaces them. They would otherwise
    /// rise in some later block, which a kernel that speculates must then try twice.
    pub is_tentative: [bool; 2],
}

impl Moves {
    pub const USUAL: Self = Self { may_fall: false, is_tentative: [false; 2] };
}

/// The exponent of a key's P is `(score - base) * scale + shift`, in powers of two.
///
/// Mostly `base` is 0, and one fused instruction gives the exponent. But `shift` is rounded, so a large row max becomes
/// the `base`, which is subtracted exactly.
#[derive(Clone, Copy)]
pub struct Offset {
    pub base: f32,
    pub shift: f32,
}

impl Offset {
    /// That of a row max, for scores whose `scale` gives powers of two.
    #[inline]
    pub fn of<C: Config>(max: f32, scale: f32) -> Self {
        let (fused, has_base) = (Self::fused::<C>(max, scale), needs_base::<C>(max, scale));
        let (base, shift) =
            (select_unpredictable(has_base, max, 0.0), select_unpredictable(has_base, lift::<C>(), fused.shift));
        Self { base, shift }
    }

    /// As [`Self::of`], for a row max that [needs no base](needs_base).
    #[inline]
    pub fn fused<C: Config>(max: f32, scale: f32) -> Self {
        Self { base: 0.0, shift: if is_grouped::<C>() { -max } else { arch::fma(max, -scale, lift::<C>()) } }
    }

    /// The factor on all that was summed under this offset, when it gives way to `new`.
    #[inline]
    pub fn factor_to(self, new: Self, scale: f32) -> f32 {
        arch::exp2(arch::fma(self.base - new.base, scale, new.shift - self.shift))
    }
}

/// Whether a row max is unset, or too large for a fused instruction.
#[inline]
pub fn needs_base<C: Config>(max: f32, scale: f32) -> bool {
    // A sum of the rounded P cancels the shift's rounding. An unrounded one needs the largest P to round to 1.
    let limit = if matches!(C::VARIANT.row_sum, RowSum::Vector) { 1 << 13 } else { 1 << 19 };
    !is_grouped::<C>() && Offset::fused::<C>(max, scale).shift.abs() >= limit as f32
}

#[inline]
pub const fn is_grouped<C: Config>() -> bool {
    matches!(C::VARIANT.max, MaxPolicy::Group)
}

/// The exponent of P at a new row max. Above 0, it leaves more of a narrow type's range to the smaller entries.
/// Far below, it lets bf16 go long without a rise, and still holds values down to 2^-78.
#[inline]
pub const fn lift<C: Config>() -> f32 {
    match (C::Element::FORMAT, C::VARIANT.max) {
        (Format::F16, MaxPolicy::Group) => 15.0,
        (Format::E4m3, MaxPolicy::Exact) => 8.0,
        (Format::E4m3, _) => 5.0,
        (Format::Bf16, MaxPolicy::Conditional | MaxPolicy::Speculative) => -48.0,
        _ => 0.0,
    }
}

/// The row max of a row that has seen no key. It is finite, so that a masked score's P is 0 and not NaN.
#[inline]
pub const fn unset<C: Config>() -> f32 {
    if is_grouped::<C>() { group::UNSET } else { f32::MIN }
}

/// The row maxes after a block in which this lane's largest scores are `largest`; `None` if the whole warp keeps its own,
/// and no lane `insists`.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn raised<C: Config>(
    max: [f32; 2],
    largest: [f32; 2],
    scale: f32,
    exists: [bool; 2],
    is_tentative: [bool; 2],
    insists: bool,
) -> Option<[f32; 2]> {
    match C::VARIANT.max {
        MaxPolicy::Exact => Some(exact::raised(max, largest)),
        MaxPolicy::Conditional | MaxPolicy::Speculative => {
            conditional::raised::<C>(max, largest, scale, is_tentative, insists)
        }
        MaxPolicy::Group => group::raised::<C>(max[0], largest, scale, exists),
    }
}

/// Whether a row's result is accurate, given its last row max and its sum. One that is not goes to the fallback.
#[inline]
pub fn is_accurate<C: Config>(max: f32, sum: f32, keys: KeyRange) -> bool {
    !is_grouped::<C>() || group::is_accurate::<C>(max, sum, keys)
}
