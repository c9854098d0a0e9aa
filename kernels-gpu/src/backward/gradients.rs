//! What a pass accumulates for one fragment of rows.

use super::step::Fragment;
use super::{Config, Params};
use crate::tile::{Accumulator, Product};

/// dQ or dK before the scale, and dV. One that the pass does not make takes no registers.
pub struct Gradients<C: Config>(pub [Accumulator<C::Dim>; 2]);

impl<C: Config> Gradients<C> {
    const MADE: [bool; 2] = [C::PASS.computes_ds(), C::PASS.computes_dv()];

    #[inline]
    pub fn zero() -> Self {
        Self([Accumulator::zero(); 2])
    }

    /// # Safety
    /// As the methods of [`Fragment`].
    #[inline]
    pub unsafe fn store(mut self, params: &Params, fragment: &Fragment<C>) {
        let rows = fragment.mask.rows.load();
        let (factors, queries) = (fragment.finish(&rows), rows.mine());
        // Weights of 0 do not cancel a NaN in a row of padding.
        let is_masked = params.window.key_ranges(&rows).map(|key_range| key_range.is_empty());
        self.0[0].scale_rows(factors.map(|factor| factor * params.scale));
        for i in 0..2 {
            if Self::MADE[i] {
                let addresses = queries.map(|query| rows.tile.query_address(&params.gradients[i], query));
                let mut narrow = self.0[i].narrow::<C::Element>();
                for pair in narrow.pairs_mut() {
                    *pair = [0, 1].map(|row| if is_masked[row] { 0 } else { pair[row] });
                }
                narrow.store(addresses, queries.map(|query| query.exists), params.dims[i]);
            }
        }
    }
}

impl<C: Config> Product for Gradients<C> {
    #[inline]
    fn pin(&mut self) {
        for i in 0..2 {
            if Self::MADE[i] {
                self.0[i].pin();
            }
        }
    }
}
