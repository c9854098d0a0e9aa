//! The forward pass: one main loop for each GPU generation, and the ending that they share.

pub mod ampere;
mod epilogue;
mod fallback;
pub mod hopper;
pub mod stage;

use crate::config::Config;
use crate::dropout::DropoutMask;
use crate::params::Forward;
use crate::tile::{Bf16, Element, Extent, Storage};
use crate::work::{SharedRows, WorkTile};

/// The weights that dropout keeps, of the keys from `start`.
///
/// # Safety
/// The warp is converged, the rows' tile is still kept, and the generator's state is readable.
#[inline]
unsafe fn kept<C: Config, W: Extent>(params: &Forward, rows: SharedRows, start: u32) -> DropoutMask {
    if !C::VARIANT.drops {
        return DropoutMask::ALL;
    }
    let rows = rows.load();
    params.dropout.draw::<W, false>(&rows, rows.tile.head, start)
}

/// The factor on a tile's output: dropout's on the weights that it keeps, or the values' descale.
///
/// # Safety
/// The descales are readable.
#[inline]
unsafe fn gain<C: Config>(params: &Forward, tile: &WorkTile) -> f32 {
    if C::VARIANT.drops { params.dropout.gain } else { params.value_descale::<C::Element>(tile) }
}

/// The type of the kernel's inputs, or f16 if that is e4m3.
type Wide<C> = <<C as Config>::Element as Storage>::Wide;

/// Whether the output is bf16, though that is not [`Wide`].
#[inline]
fn writes_bf16<C: Config>(params: &Forward) -> bool {
    C::IS_FP8 && params.fp8.writes_bf16 != 0
}

/// Rounds two numbers of the output into one word.
#[inline]
fn pack<C: Config>(params: &Forward, low: f32, high: f32) -> u32 {
    if writes_bf16::<C>(params) { Bf16::pack(low, high) } else { Wide::<C>::pack(low, high) }
}
