//! P V under a mask, for decoding and the fallback.
//!
//! A P of 0 does not cancel a NaN or an infinity. So where a block hides keys, such values are left out of the product,
//! and a second product finds the rows that see them.

use super::{Mask, Visit};
use crate::arch::{self, Format};
use crate::tile::warp::{RightFragment, RightOperand, add_fragment};
use crate::tile::{Accumulator, Element, Extent, Operand};
use core::hint::select_unpredictable;

impl Mask<'_> {
    /// Scales the rows of `output` by `factors`, and adds P V for the keys of a `visit`. A sum that `is_long` is taken
    /// on the vector units, which do not drift as the tensor cores do. `zero` is for [`arch::scheduling_fence`].
    ///
    /// # Safety
    /// As [`Self::apply`] and [`RightOperand::for_each`].
    #[inline(always)]
    pub unsafe fn add_product<E: Element, K: Extent, W: Extent>(
        &self,
        output: &mut Accumulator<W>,
        (p, factors): (Operand<E, K>, [f32; 2]),
        values: &impl RightOperand<E, K>,
        visit: Visit,
        (is_long, zero): (bool, u32),
    ) {
        output.scale_rows(factors);
        if !(is_long | self.hides_keys::<K>(visit, 0)) {
            let fragments = output.fragments_mut();
            values.for_each(|j, v| fragments[j] = add_fragment(fragments[j], &p, v));
        }
        // As an `else`, each way would get registers of its own for the output.
        let hides_keys = self.hides_keys::<K>(visit, zero);
        if is_long | hides_keys {
            let exempt = if hides_keys { 0 } else { u32::MAX };
            let finite = |pair| pair & (exempt | !E::non_finite_halves(pair));
            values.for_each(|j, v| {
                add::<K, _>(output, j, add_fragment([0.0; 4], &p, v.map(|pairs| pairs.map(finite))), zero)
            });
        }
        if hides_keys {
            let mut visible = Accumulator::<K>::zero();
            visible.update(|_, _, _| 1.0);
            self.apply(&mut visible, visit, 0.0);
            let non_finite = |pair| E::ONES & E::non_finite_halves(pair);
            let to_nan = |count: f32| select_unpredictable(count > 0.0, f32::NAN, 0.0);
            let visible = visible.narrow::<E>();
            let count = |v: RightFragment| add_fragment([0.0; 4], &visible, v.map(|pairs| pairs.map(non_finite)));
            values.for_each(|j, v| add::<K, _>(output, j, count(v).map(to_nan), zero));
        }
    }
}

/// Adds to fragment `j` on the vector units, within the registers that the output has.
#[inline]
unsafe fn add<K: Extent, W: Extent>(output: &mut Accumulator<W>, j: usize, addend: [f32; 4], zero: u32) {
    let fragment = &mut output.fragments_mut()[j];
    *fragment = core::array::from_fn(|i| fragment[i] + addend[i]);
    if W::N > 64 {
        // Adding a product of zeros keeps the sum in the registers of an MMA, and the fence few products under way.
        *fragment = arch::mma(Format::F16, [zero; 4], [zero; 2], *fragment);
        if (j + 1).is_multiple_of(512 / W::N) {
            arch::scheduling_fence(zero);
        }
    } else if K::N == 16 && j == 3 {
        // Only kernels with few registers take so few keys at a time.
        arch::scheduling_fence(zero);
    }
}
