//! In e4m3 a row max also falls now and then, so that one large score does not flush the P of all later keys to zero.

use super::lift;
use crate::arch;
use crate::config::{Config, MaxPolicy};
use crate::tile::{across_row, any};

/// In powers of two. Smaller falls gain little range, and make the row max rise again soon after.
const LEAST_FALL: f32 = 2.0;

/// A row max falls until the row's sum so far, or at least the P of a maximum, is 2 to this power.
const fn depth<C: Config>() -> f32 {
    if matches!(C::VARIANT.max, MaxPolicy::Exact) { 16.0 } else { 14.0 }
}

/// Whether, with this lane's `sums`, some row max could fall. Once the sums are large none can.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn can_fall<C: Config>(sums: [f32; 2]) -> bool {
    // The margin is for the roundings in `lowered`.
    let limit = arch::exp2(depth::<C>() - LEAST_FALL + 0.1);
    let [upper, lower] = sums.map(|sum| across_row(sum, |a, b| a + b) < limit);
    any(upper | lower)
}

/// The row maxes, lowered as far as this lane's `sums` and the block's `largest` scores allow; `None` if none falls.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn lowered<C: Config>(max: [f32; 2], largest: [f32; 2], sums: [f32; 2], scale: f32) -> Option<[f32; 2]> {
    let lowest = [0, 1].map(|row| {
        let sum = arch::max(arch::log2(across_row(sums[row], |a, b| a + b)), lift::<C>());
        let floor = arch::fma(sum - depth::<C>(), arch::reciprocal(scale), max[row]);
        arch::max(floor, across_row(largest[row], arch::max))
    });
    let falls = [0, 1].map(|row| (max[row] - lowest[row]) * scale > LEAST_FALL);
    any(falls[0] | falls[1]).then(|| [0, 1].map(|row| if falls[row] { lowest[row] } else { max[row] }))
}
