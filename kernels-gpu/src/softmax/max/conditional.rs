//! Conditional rescaling: a row max stays as it is until P would outgrow its type, so most blocks need neither shuffles
//! nor a rescale.

use super::lift;
use crate::arch::{self, Format};
use crate::config::Config;
use crate::tile::{Storage, across_row};

/// The largest P that a row keeps.
#[inline]
pub const fn limit<C: Config>() -> f32 {
    match C::Element::FORMAT {
        Format::Bf16 => 2.0,
        Format::F16 => 32768.0,
        Format::E4m3 => 448.0,
    }
}

/// The exponent above which the row max rises. Every P beyond it reaches [`limit`], in e4m3 by rounding, although the fused
/// exponent may be 2^-5 less than this test takes it to be.
#[inline]
const fn threshold<C: Config>() -> f32 {
    match C::Element::FORMAT {
        Format::Bf16 => 1.05,
        Format::F16 => 15.05,
        Format::E4m3 => 8.8,
    }
}

/// Each row decides for itself, so its bits do not depend on its neighbours.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn raised<C: Config>(
    max: [f32; 2],
    largest: [f32; 2],
    scale: f32,
    is_tentative: [bool; 2],
    insists: bool,
) -> Option<[f32; 2]> {
    let margin = is_tentative.map(|is_tentative| if is_tentative { 0.0 } else { threshold::<C>() - lift::<C>() });
    let rises = |row: usize, largest: f32| (largest - max[row]) * scale > margin[row];
    arch::vote_any(insists | rises(0, largest[0]) | rises(1, largest[1])).then(|| {
        let largest = largest.map(|largest| across_row(largest, arch::max));
        [0, 1].map(|row| if rises(row, largest[row]) { largest[row] } else { max[row] })
    })
}
