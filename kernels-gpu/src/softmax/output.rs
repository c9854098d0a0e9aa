//! What the tensor cores accumulate for a softmax.

use super::tensorized;
use crate::config::{Config, RowSum, is_among};
use crate::tile::{Accumulator, Extent, N, Product};

/// What each row of the output must be multiplied by, if a row max has moved. As an `Option`, its unset factors would
/// hold two registers through a whole main loop.
#[derive(Clone, Copy)]
pub struct Rescale {
    factors: [f32; 2],
    /// A word, since LLVM would keep a `bool`'s padding in local memory.
    is_needed: u32,
}

impl Rescale {
    pub const NONE: Self = Self { factors: [1.0; 2], is_needed: 0 };

    #[inline]
    pub fn times(self, factors: [f32; 2]) -> Self {
        Self { factors: [0, 1].map(|row| self.factors[row] * factors[row]), is_needed: 1 }
    }

    #[inline]
    pub fn is_needed(self) -> bool {
        self.is_needed != 0
    }
}

/// The sum of P V for 16 rows and, where the tensor cores add them, the row sums of P.
pub struct Output<C: Config> {
    pub values: Accumulator<C::ValueDim>,
    /// P times a matrix of ones, so each lane holds its rows' whole sums.
    pub sums: Accumulator<N<8>>,
}

impl<C: Config> Output<C> {
    pub const HAS_SUMS: bool = matches!(C::VARIANT.row_sum, RowSum::Product | RowSum::Widened);

    #[inline]
    pub fn zero() -> Self {
        Self { values: Accumulator::zero(), sums: Accumulator::zero() }
    }

    #[inline]
    pub fn sum(&self, row: usize) -> f32 {
        self.sums.fragments()[0][2 * row]
    }

    /// Follows a move of the row maxes.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn rescale(&mut self, rescale: Rescale) {
        if rescale.is_needed() {
            self.rescale_always(rescale);
        }
    }

    /// As [`Self::rescale`], without a branch, so that its instructions fill the gaps between a block's exponentials.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn rescale_always(&mut self, Rescale { factors, .. }: Rescale) {
        for j in 0..C::ValueDim::N / 8 {
            let fragment = &mut self.values.fragments_mut()[j];
            *fragment = if is_among(C::VARIANT.tensor_rescale, j) {
                tensorized::scale_and_add(*fragment, factors[0], [0.0; 2])
            } else {
                core::array::from_fn(|i| fragment[i] * factors[i / 2])
            };
        }
        self.sums.scale_rows(factors);
    }
}

impl<C: Config> Product for Output<C> {
    #[inline]
    fn pin(&mut self) {
        self.values.pin();
        if Self::HAS_SUMS {
            self.sums.pin();
        }
    }
}
