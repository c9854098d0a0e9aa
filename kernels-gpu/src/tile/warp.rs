//! Products that one warp computes with `ldmatrix` and `mma.sync`, on 16-bit operands.
//!
//! A warp holds one or more fragments of 16 rows, and each load from shared memory serves all of them.

use super::{Accumulator, Extent, N, Operand, Shared, Storage};
use crate::arch;

/// Adds `a * b^T` to `d[i]` for each of `count` fragments; `a(i, step)` gives 16 columns of fragment `i`.
///
/// # Safety
/// The warp is converged, and nothing is writing `b`.
#[inline]
pub unsafe fn add_transposed_product<E: Storage, K: Extent, W: Extent>(
    d: &mut [Accumulator<W>; 2],
    count: usize,
    a: impl Fn(usize, usize) -> [u32; 4],
    b: Shared<E, W, K>,
) {
    for step in 0..K::N / 16 {
        let a = [0, 1].map(|i| if i < count { a(i, step) } else { [0; 4] });
        for pair in 0..W::N / 16 {
            let b = b.transposed_operand(pair, step);
            for i in 0..count {
                add_pair::<E, W>(&mut d[i], pair, a[i], b);
            }
        }
    }
}

/// Adds `a[i] * b` to `d[i]` for each of `count` fragments.
///
/// # Safety
/// The warp is converged, and nothing is writing `b`.
#[inline]
pub unsafe fn add_product<E: Storage, K: Extent, W: Extent>(
    d: [&mut Accumulator<W>; 2],
    count: usize,
    a: &[Operand<E, K>; 2],
    b: Shared<E, K, W>,
) {
    for step in 0..K::N / 16 {
        for pair in 0..W::N / 16 {
            let b = b.right_operand(step, pair);
            for i in 0..count {
                add_pair::<E, W>(d[i], pair, a[i].step(step), b);
            }
        }
    }
}

/// 8 columns of a right operand of up to 32 rows: two words for each 16 rows.
pub type RightFragment = [[u32; 2]; 2];

/// A right operand of `K` rows, 16 or 32, for a product that is taken fragment by fragment.
pub trait RightOperand<E: Storage, K: Extent> {
    /// Calls `visit(j, fragment)` for each fragment.
    ///
    /// # Safety
    /// The warp is converged, and nothing is writing the operand.
    unsafe fn for_each(&self, visit: impl FnMut(usize, RightFragment));
}

impl<E: Storage, K: Extent, W: Extent> RightOperand<E, K> for Shared<E, K, W> {
    #[inline(always)]
    unsafe fn for_each(&self, mut visit: impl FnMut(usize, RightFragment)) {
        for pair in 0..W::N / 16 {
            let b = [0, 1].map(|step| if step < K::N / 16 { self.right_operand(step, pair) } else { [0; 4] });
            for half in 0..2 {
                visit(2 * pair + half, b.map(|b| [b[2 * half], b[2 * half + 1]]));
            }
        }
    }
}

/// `d + a * b` for one fragment.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn add_fragment<E: Storage, K: Extent>(d: [f32; 4], a: &Operand<E, K>, b: RightFragment) -> [f32; 4] {
    (0..K::N / 16).fold(d, |d, step| arch::mma(E::FORMAT, a.step(step), b[step], d))
}

/// Adds the sum of each row of `a` to the first of this lane's two columns of `d`, which leaves the other's register free.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn add_row_sums<E: Storage, K: Extent>(d: &mut Accumulator<N<8>>, a: &Operand<E, K>) {
    let mut sums = [0.0; 4];
    for step in 0..K::N / 16 {
        sums = arch::mma(E::FORMAT, a.step(step), [E::ONES; 2], sums);
    }
    for i in [0, 2] {
        d.fragments_mut()[0][i] += sums[i];
    }
}

/// Adds a product of 16x16 tiles to the `pair`th 16 columns of `d`.
#[inline]
unsafe fn add_pair<E: Storage, W: Extent>(d: &mut Accumulator<W>, pair: usize, a: [u32; 4], b: [u32; 4]) {
    for half in 0..2 {
        let d = &mut d.fragments_mut()[2 * pair + half];
        *d = arch::mma(E::FORMAT, a, [b[2 * half], b[2 * half + 1]], *d);
    }
}
