//! From the dot products of queries and keys to logits: the scale, softcap and ALiBi, and the sinks beside them.

use super::Total;
use crate::arch;
use crate::schedule::{KeptRows, Query, Rows};
use crate::tile::{Accumulator, Extent, column};
use core::f32::consts::{LN_2, LOG2_E};

/// A logit is `unit` times a *score*. `unit` is positive, so the largest score has the largest logit. In the usual case
/// a score is the dot product itself: scaling then fuses with the softmax's subtraction, and nothing here runs.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Scoring {
    slopes: u64,
    slopes_batch_stride: u64,
    sinks: u64,
    pub(crate) unit: f32,
    /// `unit`, for logits in powers of two.
    pub(crate) unit_log2: f32,
    /// The first step from a dot product to a score.
    factor: f32,
    softcap: f32,
    /// Whether scores differ from dot products.
    alters: u32,
}

impl Scoring {
    /// Any finite `scale`, and a `softcap` that is positive or 0 for none. The addresses are of one f32 for each query
    /// head, or 0 for none; the slopes' stride counts elements.
    pub fn new(scale: f32, softcap: f32, slopes: u64, slopes_batch_stride: u64, sinks: u64) -> Self {
        let unscaled =
            Self { slopes, slopes_batch_stride, sinks, unit: 1.0, unit_log2: LOG2_E, factor: 1.0, softcap, alters: 0 };
        unscaled.descaled(if softcap > 0.0 { (scale / softcap).clamp(f32::MIN, f32::MAX) } else { scale })
    }

    /// The scoring of dot products that are still to be multiplied by `descale`.
    #[inline]
    pub(crate) fn descaled(&self, descale: f32) -> Self {
        let (scale, is_plain) = (self.factor * descale * self.unit, (self.softcap == 0.0) & (self.slopes == 0));
        // A tiny unit would give weight to scores that are masked by a finite number.
        let is_fused = is_plain & (scale.abs() >= 1e-20);
        let (unit, factor) = if is_fused { (scale.abs(), 1f32.copysign(scale)) } else { (1.0, scale) };
        Self { unit, unit_log2: unit * LOG2_E, factor, alters: (!is_plain | (factor != 1.0)) as u32, ..*self }
    }

    #[inline]
    pub(crate) fn has_sinks(&self) -> bool {
        self.sinks != 0
    }

    #[inline]
    pub(crate) fn is_capped(&self) -> bool {
        self.softcap > 0.0
    }

    #[inline]
    pub(crate) fn alters(&self) -> bool {
        self.alters != 0
    }

    /// Whether only [`Self::apply`] with `PRECISE` is accurate enough: the softcap multiplies the quick tanh's error.
    #[inline]
    pub(crate) fn needs_precision(&self) -> bool {
        self.softcap > 512.0
    }

    /// Turns the dot products with the keys from `start` into scores.
    ///
    /// # Safety
    /// The rows' tile is still kept, and their slopes are readable.
    #[inline]
    pub(crate) unsafe fn apply<W: Extent, const PRECISE: bool>(
        &self,
        dots: &mut Accumulator<W>,
        rows: KeptRows,
        start: u32,
    ) {
        if !self.alters() {
            return;
        }
        dots.scale_rows([self.factor; 2]);
        if self.softcap > 0.0 {
            dots.update(|x, _, _| if PRECISE { self.softcap * precise_tanh(x) } else { quick_tanh(x, self.softcap) });
        }
        if self.slopes != 0 {
            let rows = rows.load();
            self.add_bias(dots, &rows, rows.mine().map(|query| query.head), start);
        }
    }

    /// As [`Self::apply`] with the `head` of the rows, and multiplies `gradients` by the softcap's slope. ALiBi is symmetric,
    /// so the rows may be keys.
    ///
    /// # Safety
    /// As [`Self::apply`].
    #[inline]
    pub(crate) unsafe fn differentiate<W: Extent>(
        &self,
        dots: &mut Accumulator<W>,
        gradients: &mut Accumulator<W>,
        rows: KeptRows,
        head: impl Fn(&Rows) -> u32,
        start: u32,
    ) {
        dots.scale_rows([self.factor; 2]);
        if self.softcap > 0.0 {
            // Two sweeps, with a branch between them, take fewer registers than one.
            dots.update(|x, _, _| precise_tanh(x));
        }
        if self.softcap != 0.0 {
            dots.update(|tanh, row, offset| {
                *gradients.entry_mut(row, offset) *= 1.0 - tanh * tanh;
                self.softcap * tanh
            });
        }
        if self.slopes != 0 {
            let rows = rows.load();
            self.add_bias(dots, &rows, [head(&rows); 2], start);
        }
    }

    #[inline]
    unsafe fn add_bias<W: Extent>(&self, scores: &mut Accumulator<W>, rows: &Rows, heads: [u32; 2], start: u32) {
        let slopes = self.slopes + 4 * rows.tile.sequence.batch as u64 * self.slopes_batch_stride;
        let slopes = heads.map(|head| per_head(slopes, head));
        let distances = rows.mine().map(|query| (rows.tile.position(query.token) - (start + column()) as i32) as f32);
        scores.update(|x, row, offset| arch::fma(-slopes[row], (distances[row] - offset as f32).abs(), x));
    }

    /// The probability of a head's sink in a row with this LSE.
    ///
    /// # Safety
    /// The sinks are readable.
    #[inline]
    pub(crate) unsafe fn sink_probability(&self, head: u32, lse: f32) -> f32 {
        if self.sinks == 0 { 0.0 } else { arch::exp2((per_head(self.sinks, head) - lse).min(0.0) * LOG2_E) }
    }

    /// Lets each row's sink join its softmax.
    ///
    /// # Safety
    /// The sinks of the rows' heads are readable.
    #[inline]
    pub(crate) unsafe fn add_sinks(&self, totals: &mut [Total; 2], rows: &Rows) {
        if self.sinks == 0 {
            return;
        }
        *totals = [0, 1].map(|row| self.with_sink(totals[row], rows.mine()[row]));
    }

    /// Lets one row's sink, if it has one, join its softmax.
    ///
    /// # Safety
    /// As [`Self::add_sinks`].
    #[inline]
    pub(crate) unsafe fn with_sink(&self, total: Total, query: Query) -> Total {
        if self.sinks == 0 {
            return total;
        }
        let logits = [total.lse, per_head(self.sinks, query.head)].map(|logit| arch::min_nan(logit, f32::MAX));
        let top = arch::max(arch::max(logits[0], logits[1]), f32::MIN);
        let [keys, sink] = logits.map(|logit| arch::exp2((logit - top) * LOG2_E));
        // The sum is 0 if both logits are -inf, and otherwise at least 1.
        let normaliser = total.normaliser * (keys * arch::reciprocal(arch::max_nan(keys + sink, 1.0)));
        Total { normaliser, lse: arch::fma(arch::log2(keys + sink), LN_2, top), ..total }
    }
}

#[inline]
unsafe fn per_head(list: u64, head: u32) -> f32 {
    f32::from_bits(arch::load_global(list + 4 * head as u64))
}

/// `cap * tanh(x)`, within `3e-7 * cap`, and in one register. The hardware's tanh has 11 bits, too few for a logit of 50.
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
