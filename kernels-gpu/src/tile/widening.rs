//! A warp's products of a 16-bit operand with an e4m3 tile, which is widened in registers.
//!
//! `ldmatrix` moves pairs of bytes, so a lane gets other columns than `mma.sync` expects. A sum over the columns does
//! not mind their order; where they are the result's, [`adjacent`] finds them.

use super::warp::{RightFragment, RightOperand};
use super::{Accumulator, E4m3, Element, Extent, Shared, Storage, column};
use crate::arch;
use crate::kernel::Family;

/// Adds `a * b^T` to `d`; `a(step)` is a [`Shared::left_operand_by_quads`].
///
/// # Safety
/// The warp is converged, and nothing is writing `b`, which holds e4m3.
#[inline]
pub unsafe fn add_transposed_product<E: Element, K: Extent, W: Extent>(
    family: Family,
    d: &mut Accumulator<W>,
    a: impl Fn(usize) -> [u32; 4],
    b: Shared<impl Storage, W, K>,
) {
    for steps in 0..K::N / 32 {
        let a = [0, 1].map(|step| a(2 * steps + step));
        for pair in 0..W::N / 16 {
            let b = b.transposed_operand(pair, steps);
            for (step, half) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let d = &mut d.fragments_mut()[2 * pair + half];
                *d = arch::mma(E::FORMAT, a[step], E4m3::widen::<E>(b[2 * half + step], family), *d);
            }
        }
    }
}

/// A tile of e4m3 as a right operand. Of each 16 columns, the even ones go to one fragment of the product and the odd
/// ones to the next.
pub struct Widened<S, K, W>(pub Shared<S, K, W>, pub Family);

impl<E: Element, S: Storage, K: Extent, W: Extent> RightOperand<E, K> for Widened<S, K, W> {
    #[inline(always)]
    unsafe fn for_each(&self, mut visit: impl FnMut(usize, RightFragment)) {
        for quartet in 0..W::N / 32 {
            let b = [0, 1].map(|step| if step < K::N / 16 { self.0.right_operand(step, quartet) } else { [0; 4] });
            // A word holds two columns of one row, then of the next.
            let b = b.map(|words| words.map(|word| E4m3::widen::<E>(arch::permute(word, 0, 0x3120), self.1)));
            for (pair, odd) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                visit(4 * quartet + 2 * pair + odd, b.map(|b| [b[2 * pair][odd], b[2 * pair + 1][odd]]));
            }
        }
    }
}

/// This lane's `j`th two adjacent entries in one row of a product with [`Widened`], and the column of the first.
#[inline]
pub fn adjacent<W: Extent>(d: &Accumulator<W>, row: usize, j: usize) -> ([f32; 2], u32) {
    let entries = [0, 1].map(|odd| d.fragments()[j / 2 * 2 + odd][2 * row + j % 2]);
    (entries, (j / 2 * 16 + j % 2 * 2) as u32 + 2 * column())
}
