//! The forward pass: one main loop for each GPU generation, and the steps that they share.

pub mod ampere;
mod epilogue;
mod fallback;
pub mod hopper;
pub mod stage;

use crate::arch::{self, Format};
use crate::bias::BiasStage;
use crate::config::Config;
use crate::kernel::Family;
use crate::mask::{Entry, KeyBlocks, Mask, Visit};
use crate::params::Forward;
use crate::score::{Alibi, ScoreMod, Tanh};
use crate::softmax::{Scores, Softmax};
use crate::tile::{Bf16, E4m3, Element, Extent, GlobalRows, Operand, Storage, uniform};
use crate::work::{Rows, SharedRows, WorkTile};

/// A fragment's stage for the bias, in a kernel that has one.
type BiasTile<C> = BiasStage<Wide<C>, <C as Config>::Keys>;

/// The shared memory of all fragments' stages for the bias.
const fn bias_bytes<C: Config>() -> u32 {
    if C::HAS_BIAS { BiasTile::<C>::bytes(C::VARIANT.queries()) } else { 0 }
}

/// Whether the call has a bias.
#[inline]
fn is_biased<C: Config>(params: &Forward) -> bool {
    C::HAS_BIAS && params.bias.exists()
}

/// # Safety
/// As [`Mask::new`].
#[inline]
unsafe fn mask<C: Config>(params: &Forward, rows: SharedRows) -> Mask<'_> {
    Mask::new(&params.window, C::IS_CUSTOM.then_some(&params.custom), rows)
}

/// The blocks of keys that a tile visits.
///
/// # Safety
/// Its list, if it has one, has been written.
#[inline]
unsafe fn key_blocks<C: Config>(params: &Forward, tile: &WorkTile) -> KeyBlocks {
    if C::IS_CUSTOM {
        return params.custom.lists.places(params.custom.lists.number(tile, tile.head));
    }
    params.window.blocks(tile, params.schedule.tile_tokens, C::Keys::N as u32)
}

/// The block that one of [`key_blocks`] stands for.
///
/// # Safety
/// As [`key_blocks`], and the warp is converged.
#[inline]
unsafe fn block_at<C: Config>(params: &Forward, place: u32) -> u32 {
    if C::IS_CUSTOM { params.custom.lists.block(place) } else { place }
}

/// The same block as a list names it.
///
/// # Safety
/// As [`key_blocks`].
#[inline]
unsafe fn entry_at<C: Config>(params: &Forward, place: u32) -> Entry {
    if C::IS_CUSTOM { params.custom.lists.entry(place) } else { Entry(place) }
}

/// What a fragment's mask makes of an [`entry_at`].
///
/// # Safety
/// As [`Mask::visit`].
#[inline(always)]
unsafe fn visit<C: Config>(mask: &Mask, entry: Entry) -> Visit {
    if C::IS_CUSTOM { mask.visit::<C::Keys>(entry) } else { Visit::at(entry.0 * C::Keys::N as u32) }
}

/// The backward pass takes the LSE as it is, beside a tanh of its own. In f16 it would notice the hardware's error.
const fn tanh<C: Config>() -> Tanh {
    if C::IS_HOPPER && !matches!(C::Element::FORMAT, Format::F16) { Tanh::Hardware } else { Tanh::Quick }
}

/// In a kernel with a bias, turns the dot products with a block of keys into logits.
///
/// # Safety
/// As [`to_scores`] and [`BiasStage::add`].
#[inline(always)]
unsafe fn to_logits<C: Config>(
    dots: &mut Scores<C>,
    params: &Forward,
    stage: BiasTile<C>,
    rows: SharedRows,
    start: u32,
) {
    if C::HAS_BIAS {
        params.score_mod.apply(dots, rows, start, tanh::<C>());
    }
    if is_biased::<C>(params) {
        stage.add(dots, &params.bias, rows, None::<fn(&Rows) -> u32>, start);
    }
}

/// Turns the dot products with a block of keys, or what [`to_logits`] has made of them, into masked scores. A full
/// block without a score mod costs one branch. The `alibi` is looked up here unless it is given.
///
/// # Safety
/// The warp is converged, the mask's tile is still in shared memory, and the slopes are readable.
#[inline]
unsafe fn to_scores<C: Config>(
    dots: &mut Scores<C>,
    visit: Visit,
    mask: &Mask,
    score_mod: &ScoreMod,
    alibi: Option<Alibi>,
) {
    if C::HAS_BIAS {
        mask.apply(dots, visit, Softmax::<C>::MASKED);
    } else if mask.is_partial::<C::Keys>(visit) | score_mod.is_active() {
        score_mod.apply_with(dots, visit.start, tanh::<C>(), || alibi.unwrap_or_else(|| score_mod.alibi(mask.rows)));
        if C::IS_HOPPER {
            mask.apply_by_bits(dots, visit, Softmax::<C>::MASKED);
        } else {
            mask.apply(dots, visit, Softmax::<C>::MASKED);
        }
    }
}

/// The P of the keys from `start` after dropout, in a kernel that has it. Entries that it removes count in the row sums
/// all the same.
///
/// # Safety
/// The warp is converged, the rows' tile is still in shared memory, and the generator's state is readable.
#[inline]
unsafe fn with_dropout<C: Config, E: Storage, W: Extent>(
    params: &Forward,
    rows: SharedRows,
    start: u32,
    mut p: Operand<E, W>,
) -> Operand<E, W> {
    if C::VARIANT.drops && (!C::IS_CUSTOM || params.dropout.is_on()) {
        let rows = rows.load();
        let source = params.dropout.source(&rows, rows.tile.head);
        params.dropout.mask(source, start, false).apply(&mut p);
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
/// The rows' tile is still in shared memory.
#[inline]
unsafe fn output_scale<C: Config>(params: &Forward, rows: SharedRows) -> f32 {
    match (C::VARIANT.drops, C::IS_SCALED) {
        (true, _) => params.dropout.keep_scale,
        (_, true) => rows.descales()[1],
        _ => 1.0,
    }
}

/// A tile's score mod, with its descales.
///
/// # Safety
/// The warp is converged, and the rows' tile is still in shared memory.
#[inline]
unsafe fn score_mod<C: Config>(params: &Forward, rows: SharedRows) -> ScoreMod {
    if !C::IS_SCALED {
        return params.score_mod;
    }
    params.score_mod.descaled(f32::from_bits(uniform(rows.descales()[0].to_bits())))
}

/// As [`Storage::load_wide`], for the 8 numbers from a `column` of a key's or a value's `row`.
///
/// # Safety
/// Likewise.
#[inline]
unsafe fn load_cached<C: Config>(params: &Forward, row: u64, column: u32, active: bool) -> [u32; 4] {
    if !(C::VARIANT.gathers && params.fp8.widens != 0) {
        return C::Element::load_wide(row + (C::Element::BYTES * column) as u64, active);
    }
    let words = arch::load_global_x2(row + column as u64, active);
    let [[a, b], [c, d]] = words.map(|word| E4m3::widen::<Wide<C>>(word, Family::Sm90));
    [a, b, c, d]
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
