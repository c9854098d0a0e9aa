//! What a pass accumulates for one fragment of rows.

use super::stats::RowStats;
use super::step::Fragment;
use super::{Config, Params};
use crate::tile::{Accumulator, Extent, FLUSH_INTERVAL, GlobalRows, Product};
use crate::work::SharedRows;
use core::ops::Range;

/// dQ or dK before the scale, and dV. One that the pass does not compute takes no registers.
pub struct Gradients<C: Config>(pub [Accumulator<C::Dim>; 2]);

impl<C: Config> Gradients<C> {
    /// The blocks in a flush interval.
    const INTERVAL: u32 = 1 << (FLUSH_INTERVAL / C::Block::N).ilog2();

    #[inline]
    pub fn zero() -> Self {
        Self([Accumulator::zero(); 2])
    }

    /// Whether the gradients must be flushed once they hold so many blocks, which is not 0.
    #[inline]
    pub fn is_due(blocks: u32) -> bool {
        blocks.is_multiple_of(Self::INTERVAL)
    }

    /// Moves nearly all of the sums, of so many `blocks`, to the gradient tensors, which hold them in bf16 until
    /// [`Self::store`]. The accumulators go on with what that rounding left out, and so lose no more of each term than
    /// in a short sum.
    ///
    /// # Safety
    /// As the methods of [`Fragment`]. It is called whenever it [is due](Self::is_due) and more blocks follow.
    #[inline]
    pub unsafe fn flush(&mut self, params: &Params, fragment: &Fragment<C>, blocks: u32) {
        let rows = fragment.mask.rows;
        self.merge(params, rows, blocks);
        for i in Self::computed() {
            Self::second_level(params, rows, i).take_from(&mut self.0[i]);
        }
    }

    /// The epilogue, after so many `blocks`.
    ///
    /// # Safety
    /// As [`Self::flush`].
    #[inline]
    pub unsafe fn store(mut self, params: &Params, fragment: &Fragment<C>, blocks: u32) {
        self.merge(params, fragment.mask.rows, blocks);
        let rows = fragment.mask.rows.load();
        let factors = fragment.finish(&rows);
        // A P of 0 does not cancel a NaN in a row of padding.
        let is_masked = params.window.fully_masked_rows(&rows);
        self.0[0].scale_rows(factors.map(|factor| factor * params.scale));
        for i in Self::computed() {
            let mut narrow = self.0[i].narrow::<C::Element>();
            for pair in narrow.pairs_mut() {
                *pair = [0, 1].map(|row| if is_masked[row] { 0 } else { pair[row] });
            }
            rows.in_tensor(&params.gradients[i], params.dims[i]).store(&narrow);
        }
    }

    /// Adds what earlier flushes took.
    #[inline]
    unsafe fn merge(&mut self, params: &Params, rows: SharedRows, blocks: u32) {
        if blocks > Self::INTERVAL {
            for i in Self::computed() {
                Self::second_level(params, rows, i).add_to(&mut self.0[i], [1.0; 2]);
            }
        }
    }

    /// A row that finds its own maximum is not flushed, since its dQ may still be rescaled.
    #[inline]
    unsafe fn second_level(params: &Params, rows: SharedRows, index: usize) -> GlobalRows {
        let all = rows.in_tensor(&params.gradients[index], params.dims[index]);
        if C::PASS.is_over_keys() {
            return all;
        }
        all.only_if(RowStats::of_rows(&params.stats, &rows.load()).map(|stats| stats.finds_max == 0))
    }

    #[inline]
    fn computed() -> Range<usize> {
        !C::PASS.computes_ds() as usize..1 + C::PASS.computes_dv() as usize
    }
}

impl<C: Config> Product for Gradients<C> {
    #[inline]
    fn pin(&mut self) {
        Self::computed().for_each(|i| self.0[i].pin());
    }
}
