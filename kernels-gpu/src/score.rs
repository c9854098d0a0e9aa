//! From the dot products of queries and keys to logits: the scale, softcap and ALiBi, and the sinks beside them.

use crate::arch;
use crate::tile::{Accumulator, Extent, column};
use crate::work::{Rows, SharedRows};
use core::f32::consts::LOG2_E;

/// The softcap multiplies the errors of [`quick_tanh`] and [`arch::tanh`].
const LARGEST_QUICK_CAP: f32 = 512.0;
const LARGEST_HARDWARE_CAP: f32 = 64.0;

/// How a kernel takes the softcap's tanh. Each gives way to the precise one if the cap is too large for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tanh {
    Precise,
    /// An exponential and a reciprocal.
    Quick,
    /// One instruction, whose accuracy is known only on Hopper.
    Hardware,
}

/// A logit is `scale` times a *score*. `scale` is positive, so the largest score has the largest logit. In the usual
/// case a score is the dot product itself: scaling then fuses with the softmax's subtraction, and nothing here runs.
/// It fuses under ALiBi too.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ScoreMod {
    slopes: u64,
    slopes_batch_stride: u64,
    sinks: u64,
    pub(crate) scale: f32,
    /// `scale`, for logits in powers of two.
    pub(crate) scale_log2: f32,
    /// The first step from a dot product to a score.
    factor: f32,
    softcap: f32,
    is_active: u32,
}

/// What ALiBi needs to know of this lane's two rows.
#[derive(Clone, Copy, Default)]
pub(crate) struct Alibi {
    /// In scores for each key.
    slopes: [f32; 2],
    /// Counted from this lane's first column.
    positions: [i32; 2],
}

impl Alibi {
    /// Adds the bias to the scores of the keys from `start`.
    #[inline]
    fn add_to<W: Extent>(self, scores: &mut Accumulator<W>, start: u32) {
        let distances = self.positions.map(|position| (position - start as i32) as f32);
        scores.update(|x, row, offset| arch::fma(-self.slopes[row], arch::abs(distances[row] - offset as f32), x));
    }
}

impl ScoreMod {
    /// Any finite `scale`, and a `softcap` that is positive or 0 for none. The addresses are of one f32 for each query
    /// head, or 0 for none; the slopes' stride counts elements.
    pub fn new(scale: f32, softcap: f32, slopes: u64, slopes_batch_stride: u64, sinks: u64) -> Self {
        let unscaled = Self {
            slopes,
            slopes_batch_stride,
            sinks,
            scale: 1.0,
            scale_log2: LOG2_E,
            factor: 1.0,
            softcap,
            is_active: 0,
        };
        unscaled.descaled(if softcap > 0.0 { (scale / softcap).clamp(f32::MIN, f32::MAX) } else { scale })
    }

    /// The score mod of dot products that are still to be multiplied by `descale`.
    #[inline]
    pub(crate) fn descaled(&self, descale: f32) -> Self {
        let (scale, has_slopes) = (self.factor * descale * self.scale, self.slopes != 0);
        // A tiny scale would give a P above 0 to scores that are masked by a finite number. Slopes are divided by it.
        let is_moderate = if has_slopes { (1e-6..=1e6).contains(&scale.abs()) } else { scale.abs() >= 1e-20 };
        let (is_fused, is_scale_only) = ((self.softcap == 0.0) & is_moderate, (self.softcap == 0.0) & !has_slopes);
        let (scale, factor) = if is_fused { (scale.abs(), 1f32.copysign(scale)) } else { (1.0, scale) };
        Self {
            scale,
            scale_log2: (scale * LOG2_E).min(f32::MAX),
            factor,
            is_active: (!is_scale_only | (factor != 1.0)) as u32,
            ..*self
        }
    }

    /// The same, with the logits themselves as its scores.
    #[inline]
    pub fn unfused(&self) -> Self {
        Self { scale: 1.0, scale_log2: LOG2_E, factor: self.factor * self.scale, is_active: 1, ..*self }
    }

    #[inline]
    pub(crate) fn has_sinks(&self) -> bool {
        self.sinks != 0
    }

    #[inline]
    pub(crate) fn is_capped(&self) -> bool {
        self.softcap > 0.0
    }

    /// Whether scores differ from dot products.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active != 0
    }

    /// Turns the dot products with the keys from `start` into scores.
    ///
    /// # Safety
    /// The rows' tile is still in shared memory, and their slopes are readable.
    #[inline(always)]
    pub(crate) unsafe fn apply<W: Extent>(&self, dots: &mut Accumulator<W>, rows: SharedRows, start: u32, tanh: Tanh) {
        self.apply_with(dots, start, tanh, || self.alibi(rows));
    }

    /// As [`Self::apply`], for a kernel that may have looked up [`Self::alibi`] once for its tile.
    #[inline(always)]
    pub(crate) fn apply_with<W: Extent>(
        &self,
        dots: &mut Accumulator<W>,
        start: u32,
        tanh: Tanh,
        alibi: impl FnOnce() -> Alibi,
    ) {
        if !self.is_active() {
            return;
        }
        // As an opaque integer, the factor leaves no comparison for a main loop to carry.
        if arch::opaque(self.factor.to_bits()) != 1f32.to_bits() {
            dots.scale_rows([self.factor; 2]);
        }
        let needs_precision = match tanh {
            // Compared as an integer, the softcap stays in a uniform register.
            Tanh::Precise => self.softcap.to_bits() as i32 > 0,
            Tanh::Quick => self.softcap > LARGEST_QUICK_CAP,
            Tanh::Hardware => self.softcap > LARGEST_HARDWARE_CAP,
        };
        // The fences keep ptxas from working on more scores at once than a main loop has registers for.
        if needs_precision {
            for fragment in dots.fragments_mut() {
                *fragment = fragment.map(|x| self.softcap * precise_tanh(x));
                if tanh != Tanh::Precise {
                    arch::scheduling_fence(self.is_active - 1);
                }
            }
        } else if tanh == Tanh::Hardware && self.is_capped() {
            dots.update(|x, _, _| self.softcap * arch::tanh(x));
        } else if tanh == Tanh::Quick && self.is_capped() {
            for (j, fragment) in dots.fragments_mut().iter_mut().enumerate() {
                *fragment = fragment.map(|x| quick_tanh(x, self.softcap));
                if j == 7 && W::N > 64 {
                    arch::scheduling_fence(self.is_active - 1);
                }
            }
        }
        if self.slopes != 0 {
            alibi().add_to(dots, start);
        }
    }

    /// That of these rows, if there are slopes.
    ///
    /// # Safety
    /// As [`Self::apply`].
    #[inline(always)]
    pub(crate) unsafe fn alibi(&self, rows: SharedRows) -> Alibi {
        if self.slopes == 0 {
            return Alibi::default();
        }
        let rows = rows.load();
        self.alibi_of(&rows, rows.mine().map(|query| query.head))
    }

    /// As [`Self::apply`] with the `head` of the rows, and multiplies `gradients` by the softcap's slope, unless its
    /// `weight` is 0 and not 1. ALiBi is symmetric, so the rows may be keys.
    ///
    /// # Safety
    /// As [`Self::apply`].
    #[inline]
    pub(crate) unsafe fn differentiate<W: Extent>(
        &self,
        dots: &mut Accumulator<W>,
        (gradients, weight): (&mut Accumulator<W>, f32),
        rows: SharedRows,
        head: impl Fn(&Rows) -> u32,
        start: u32,
    ) {
        dots.scale_rows([self.factor; 2]);
        // As an opaque integer, the softcap leaves no comparisons for the main loop to carry.
        let softcap = arch::opaque(self.softcap.to_bits());
        if softcap != 0 {
            // Two sweeps, with a branch between them, take fewer registers than one.
            if softcap > LARGEST_QUICK_CAP.to_bits() {
                dots.update(|x, _, _| precise_tanh(x));
            } else {
                dots.update(|x, _, _| quick_tanh(x, 1.0));
            }
            dots.update(|tanh, row, offset| {
                *gradients.entry_mut(row, offset) *= 1.0 - weight * tanh * tanh;
                self.softcap * tanh
            });
        }
        if self.slopes != 0 {
            let rows = rows.load();
            self.alibi_of(&rows, [head(&rows); 2]).add_to(dots, start);
        }
    }

    #[inline]
    unsafe fn alibi_of(&self, rows: &Rows, heads: [u32; 2]) -> Alibi {
        let slopes = self.slopes + 4 * rows.tile.sequence.batch as u64 * self.slopes_batch_stride;
        let slopes = heads.map(|head| per_head(slopes, head) * arch::reciprocal(self.scale));
        Alibi { slopes, positions: rows.mine().map(|query| rows.tile.sequence.position(query.token) - column() as i32) }
    }

    /// The logit of a head's sink.
    ///
    /// # Safety
    /// There are sinks, and they are readable.
    #[inline]
    pub(crate) unsafe fn sink(&self, head: u32) -> f32 {
        per_head(self.sinks, head)
    }
}

#[inline]
unsafe fn per_head(list: u64, head: u32) -> f32 {
    f32::from_bits(arch::load_global(list + 4 * head as u64))
}

/// `cap * tanh(x)`, within `3e-7 * cap`, and in one register.
#[inline]
fn quick_tanh(x: f32, cap: f32) -> f32 {
    arch::fma(arch::reciprocal(0.5 + arch::exp2(arch::fma(x, 2.0 * LOG2_E, -1.0))), -cap, cap)
}

/// Within 4e-6 of itself.
#[inline]
fn precise_tanh(x: f32) -> f32 {
    let square = x * x;
    let near_zero = arch::fma(x * square, arch::fma(square, 2.0 / 15.0, -1.0 / 3.0), x);
    core::hint::select_unpredictable(square < 1.0 / 64.0, near_zero, quick_tanh(x, 1.0))
}
