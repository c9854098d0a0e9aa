//! What a pass accumulates for one fragment of rows.

use super::stats::RowStats;
use super::step::Fragment;
use super::{Config, Params};
use crate::arch;
use crate::mask::Window;
use crate::tensor::Tensor;
use crate::tile::{Accumulator, Element, Extent, FLUSH_INTERVAL, GlobalRows, Product};
use crate::work::{Rows, SharedRows};

/// dQ or dK before the scale, and dV. One that the pass does not compute takes no registers.
pub struct Gradients<C: Config> {
    pub first: Accumulator<C::Columns>,
    pub second: Accumulator<C::ValueColumns>,
}

impl<C: Config> Gradients<C> {
    /// The blocks in a flush interval.
    const INTERVAL: u32 = 1 << (FLUSH_INTERVAL / C::Block::N).ilog2();

    #[inline]
    pub fn zero() -> Self {
        Self { first: Accumulator::zero(), second: Accumulator::zero() }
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
        if C::PASS.computes_ds() {
            Self::second_level(params, rows, 0).take_from(&mut self.first);
        }
        if C::PASS.computes_ds() && C::PASS.computes_dv() && C::Dim::N > 128 {
            // The registers do not suffice to work on both at once.
            arch::scheduling_fence(params.zero);
        }
        if C::PASS.computes_dv() {
            Self::second_level(params, rows, 1).take_from(&mut self.second);
        }
    }

    /// The epilogue, after so many `blocks`.
    ///
    /// # Safety
    /// As [`Self::flush`].
    #[inline]
    pub unsafe fn store(mut self, params: &Params, fragment: &Fragment<C>, blocks: u32) {
        self.merge(params, fragment.mask.rows, blocks);
        let rows = &fragment.mask.rows.load();
        if params.split.is_on() {
            let part = fragment.mask.rows.part();
            let partial = |i: usize| {
                params.split.rows_of_part(rows.in_tensor(&params.gradients[i], params.columns::<C>(i)), part)
            };
            fragment.finish_part(rows, part);
            if C::PASS.computes_ds() {
                partial(0).store_f32(&self.first);
            }
            if C::PASS.computes_dv() {
                partial(1).store_f32(&self.second);
            }
            return;
        }
        let factors = fragment.finish(rows);
        if C::PASS.computes_ds() {
            self.first.scale_rows(factors.map(|factor| factor * params.scales[0]));
            store_gradient::<C::Element, _>(
                &params.window,
                rows,
                &self.first,
                &params.gradients[0],
                params.columns::<C>(0),
            );
        }
        if C::PASS.computes_dv() {
            self.second.scale_rows([params.scales[1]; 2]);
            store_gradient::<C::Element, _>(
                &params.window,
                rows,
                &self.second,
                &params.gradients[1],
                params.columns::<C>(1),
            );
        }
    }

    /// Adds what earlier flushes took.
    #[inline]
    unsafe fn merge(&mut self, params: &Params, rows: SharedRows, blocks: u32) {
        if blocks > Self::INTERVAL {
            if C::PASS.computes_ds() {
                Self::second_level(params, rows, 0).add_to(&mut self.first, [1.0; 2]);
            }
            if C::PASS.computes_dv() {
                Self::second_level(params, rows, 1).add_to(&mut self.second, [1.0; 2]);
            }
        }
    }

    /// A row that finds its own maximum is not flushed, since its dQ may still be rescaled.
    #[inline]
    unsafe fn second_level(params: &Params, rows: SharedRows, index: usize) -> GlobalRows {
        let all = params
            .split
            .rows_of_part(rows.in_tensor(&params.gradients[index], params.columns::<C>(index)), rows.part());
        if C::PASS.is_over_keys() {
            return all;
        }
        all.only_if(RowStats::of_rows(&params.stats, &rows.load()).map(|stats| stats.finds_max == 0))
    }
}

/// Rounds a finished gradient, and stores it in the first `columns` of a tensor.
///
/// # Safety
/// As [`GlobalRows::store`].
#[inline]
pub(super) unsafe fn store_gradient<E: Element, W: Extent>(
    window: &Window,
    rows: &Rows,
    gradient: &Accumulator<W>,
    tensor: &Tensor,
    columns: u32,
) {
    // A P of 0 does not cancel a NaN in a row of padding.
    let mut narrow = gradient.narrow::<E>();
    narrow.keep_rows(window.fully_masked_rows(rows).map(|is_masked| !is_masked));
    rows.in_tensor(tensor, columns).store(&narrow);
}

impl<C: Config> Product for Gradients<C> {
    #[inline]
    fn pin(&mut self) {
        if C::PASS.computes_ds() {
            self.first.pin();
        }
        if C::PASS.computes_dv() {
            self.second.pin();
        }
    }
}
