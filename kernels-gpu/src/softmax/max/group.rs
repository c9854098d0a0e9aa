//! FlashAttention-T's maximum, which a fragment's 16 rows share so that one product can rescale them all.
//!
//! It is kept as a whole number of powers of two, less the lift. Each rescale is then by a power of two, which tf32 holds
//! exactly.

use super::lift;
use crate::arch::{self, Format};
use crate::config::Config;
use crate::mask::KeyRange;
use crate::tile::{Storage, any};

/// A row whose logits are all below it is not [accurate](is_accurate).
pub const UNSET: f32 = -16384.0;
/// Scores are cut to tf32 before the maximum is subtracted, so the error grows with them.
const LARGEST: f32 = 128.0;

/// Rows that do not exist have no say.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn raised<C: Config>(max: f32, largest: [f32; 2], scale: f32, exists: [bool; 2]) -> Option<[f32; 2]> {
    let [upper, lower] = [0, 1].map(|row| if exists[row] { largest[row] * scale } else { UNSET });
    let largest = warp_maximum(arch::max(upper, lower));
    any(largest > max + lift::<C>()).then(|| [whole_above(largest) - lift::<C>(); 2])
}

/// A row far below its group has a subnormal P. Above the smallest sum, that loses at most 2^-11 of it.
#[inline]
pub fn is_accurate<C: Config>(max: f32, sum: f32, keys: KeyRange) -> bool {
    let smallest_p = if matches!(C::Element::FORMAT, Format::F16) { 1u128 << 14 } else { 1 << 64 };
    let smallest_sum = (keys.last - keys.first + 1) as f32 * (1.0 / smallest_p as f32);
    (sum > smallest_sum) & (sum < (1u128 << 64) as f32) & (max.abs() < LARGEST)
}

/// The warp's largest `value`, from its bits: as integers, negative floats are in reverse order.
#[inline]
unsafe fn warp_maximum(value: f32) -> f32 {
    let (largest, smallest) = (arch::redux_max(value.to_bits() as i32), arch::redux_min(value.to_bits() as i32));
    f32::from_bits(if largest >= 0 { largest } else { smallest } as u32)
}

/// A whole number from `x` to `x + 1`, for `x` below 2^22.
#[inline]
fn whole_above(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to a whole number.
    const ROUNDER: f32 = 12_582_912.0;
    (x + 0.5 + ROUNDER) - ROUNDER
}
