//! The forward pass: one main loop for each GPU generation, and the steps that they share.

pub mod ampere;
mod epilogue;
mod fallback;
pub mod hopper;
pub mod stage;

use crate::config::Config;
use crate::mask::Mask;
use crate::params::Forward;
use crate::score::ScoreMod;
use crate::softmax::{Scores, Softmax};
use crate::tile::{Bf16, Element, Extent, GlobalRows, Operand, Storage};
use crate::work::{SharedRows, WorkTile};

/// Turns the dot products with a block of keys into masked scores. A full block without a score mod costs one branch.
///
/// # Safety
/// The warp is converged, the mask's tile is still in shared memory, and the slopes are readable.
#[inline]
unsafe fn to_scores<C: Config>(dots: &mut Scores<C>, block: u32, mask: &Mask, score_mod: &ScoreMod) {
    let start = block * C::Keys::N as u32;
    if mask.is_partial::<C::Keys>(start) | score_mod.is_active() {
        score_mod.apply::<_, false>(dots, mask.rows, start);
        mask.apply(dots, start, Softmax::<C>::MASKED);
    }
}

/// A block's P after dropout, in a kernel that has it. Entries that it removes count in the row sums all the same.
///
/// # Safety
/// The warp is converged, the rows' tile is still in shared memory, and the generator's state is readable.
#[inline]
unsafe fn with_dropout<C: Config, E: Storage, W: Extent>(
    params: &Forward,
    rows: SharedRows,
    block: u32,
    mut p: Operand<E, W>,
) -> Operand<E, W> {
    if C::VARIANT.drops {
        let rows = rows.load();
        let source = params.dropout.source(&rows, rows.tile.head);
        params.dropout.mask(source, block * W::N as u32, false).apply(&mut p);
    }
    p
}

/// This lane's rows of the output tensor.
///
/// # Safety
/// The rows' tile is still in shared memory.
#[inline]
unsafe fn output_rows(params: &Forward, rows: SharedRows) -> GlobalRows {
    rows.in_tensor(&params.out, params.value_dim)
}

/// The factor on a tile's output: dropout's keep scale, or the values' descale.
///
/// # Safety
/// The descales are readable.
#[inline]
unsafe fn output_scale<C: Config>(params: &Forward, tile: &WorkTile) -> f32 {
    if C::VARIANT.drops { params.dropout.keep_scale } else { params.value_descale::<C::Element>(tile) }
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
