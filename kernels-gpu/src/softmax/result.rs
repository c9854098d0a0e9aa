//! What the epilogue needs of a row's softmax.

use crate::arch;
use crate::score::ScoreMod;
use crate::work::{Query, Rows};
use core::f32::consts::{LN_2, LOG2_E};

/// The end of one row's softmax.
#[derive(Clone, Copy)]
pub struct RowResult {
    /// One over the row sum.
    pub normaliser: f32,
    pub lse: f32,
    /// False if the fallback must look at the row.
    pub is_valid: bool,
}

impl RowResult {
    /// A row that sees no key.
    pub const FULLY_MASKED: Self = Self { normaliser: 0.0, lse: f32::NEG_INFINITY, is_valid: true };

    /// [`Self::FULLY_MASKED`] if the row `is_masked`. It selects, so that the lanes stay converged.
    #[inline]
    pub fn unless_masked(self, is_masked: bool) -> Self {
        let select = |masked, own| core::hint::select_unpredictable(is_masked, masked, own);
        let (normaliser, lse) =
            (select(Self::FULLY_MASKED.normaliser, self.normaliser), select(Self::FULLY_MASKED.lse, self.lse));
        Self { normaliser, lse, is_valid: self.is_valid | is_masked }
    }

    /// Lets each row's sink join its softmax.
    ///
    /// # Safety
    /// The sinks of the rows' heads are readable.
    #[inline]
    pub unsafe fn add_sinks(results: &mut [Self; 2], score_mod: &ScoreMod, rows: &Rows) {
        if score_mod.has_sinks() {
            *results = [0, 1].map(|row| results[row].with_sink(score_mod, rows.mine()[row]));
        }
    }

    /// Lets one row's sink, if it has one, join its softmax.
    ///
    /// # Safety
    /// As [`Self::add_sinks`].
    #[inline]
    pub unsafe fn with_sink(self, score_mod: &ScoreMod, query: Query) -> Self {
        if !score_mod.has_sinks() {
            return self;
        }
        let logits = [self.lse, score_mod.sink(query.head)].map(|logit| arch::min_nan(logit, f32::MAX));
        let top = arch::max(arch::max(logits[0], logits[1]), f32::MIN);
        let [keys, sink] = logits.map(|logit| arch::exp2((logit - top) * LOG2_E));
        // The sum is 0 if both logits are -inf, and otherwise at least 1.
        let normaliser = self.normaliser * (keys * arch::reciprocal(arch::max_nan(keys + sink, 1.0)));
        Self { normaliser, lse: arch::fma(arch::log2(keys + sink), LN_2, top), ..self }
    }
}
