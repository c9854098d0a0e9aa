//! The running maximum of the textbook online softmax.

use crate::arch;
use crate::tile::across_row;

/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn raised(max: [f32; 2], largest: [f32; 2]) -> [f32; 2] {
    [0, 1].map(|row| arch::max(max[row], across_row(largest[row], arch::max)))
}
