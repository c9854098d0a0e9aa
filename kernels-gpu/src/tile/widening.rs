//! A warp's products of a 16-bit operand with an e4m3 tile, which is widened in registers.
//!
//! `ldmatrix` moves pairs of bytes, so a lane gets other columns than `mma.sync` expects. A sum over the columns does
//! not mind their order; where they are the result's, [`adjacent`] finds them.

use super::{Accumulator, E4m3, Element, Extent, Operand, Shared, Storage, column};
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

/// Calls `take(j, fragment)` for each fragment of `a * b`. Of each 16 columns, the even ones go to one fragment and the
/// odd ones to the next.
///
/// # Safety
/// As [`add_transposed_product`].
#[inline]
pub unsafe fn product<E: Element, K: Extent, W: Extent>(
    family: Family,
    a: &Operand<E, K>,
    b: Shared<impl Storage, K, W>,
    mut take: impl FnMut(usize, [f32; 4]),
) {
    for quartet in 0..W::N / 32 {
        let mut d = [[0.0; 4]; 4];
        for step in 0..K::N / 16 {
            // A word holds two columns of one row, then of the next.
            let b = b.right_operand(step, quartet).map(|word| E4m3::widen::<E>(arch::permute(word, 0, 0x3120), family));
            for (pair, odd) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let d = &mut d[2 * pair + odd];
                *d = arch::mma(E::FORMAT, a.step(step), [b[2 * pair][odd], b[2 * pair + 1][odd]], *d);
            }
        }
        (0..4).for_each(|j| take(4 * quartet + j, d[j]));
    }
}

/// This lane's `j`th two adjacent entries in one row of a result of [`product`], and the column of the first.
#[inline]
pub fn adjacent<W: Extent>(d: &Accumulator<W>, row: usize, j: usize) -> ([f32; 2], u32) {
    let entries = [0, 1].map(|odd| d.fragments()[j / 2 * 2 + odd][2 * row + j % 2]);
    (entries, (j / 2 * 16 + j % 2 * 2) as u32 + 2 * column())
}
