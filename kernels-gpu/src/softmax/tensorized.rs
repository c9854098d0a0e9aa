//! FlashAttention-T's scaling as a tf32 product, for `mma.sync`.

use crate::arch;
use crate::tile::lane;

/// `fragment * factor + addend[row]` on the tensor cores. The fragment is cut to tf32, and the factor rounded to it.
///
/// Read as a left operand, the registers hold each row's even columns in the upper half and its odd ones in the lower.
/// The right operand has `factor` at `(t, 2t)` and `(t + 4, 2t + 1)`, which returns every entry to its own lane, with
/// the middle two registers exchanged.
///
/// # Safety
/// The warp is converged, and all lanes agree on `factor`.
#[inline]
pub unsafe fn scale_and_add(fragment: [f32; 4], factor: f32, addend: [f32; 2]) -> [f32; 4] {
    let factor = f32::from_bits(factor.to_bits().wrapping_add(1 << 12));
    let right = [0, 1].map(|odd| if lane() / 4 == lane() % 4 * 2 + odd { factor } else { 0.0 });
    let [a, c, b, d] = arch::mma_tf32(fragment, right, [addend[0], addend[1], addend[0], addend[1]]);
    [a, b, c, d]
}
