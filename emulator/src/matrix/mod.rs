//! The arithmetic of the tensor cores.
//!
//! A product of two f16, bf16 or tf32 values is exact in f32, so no fused multiply-add is needed, and every CPU gives
//! the same bits.

/// The format of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// 8 bits, of which 3 are the fraction. Only wgmma takes it.
    E4m3,
}

impl Format {
    /// A 16-bit number. Written without branches on the value, so that loops over it vectorise.
    #[inline(always)]
    pub(crate) fn widen(self, bits: u16) -> f32 {
        let bits = u32::from(bits);
        match self {
            Self::Bf16 => f32::from_bits(bits << 16),
            _ => {
                let (sign, magnitude) = ((bits & 0x8000) << 16, bits & 0x7fff);
                let rebias = if magnitude >= 0x7c00 { 224 } else { 112 };
                let normal = (magnitude << 13) + (rebias << 23);
                let subnormal = (magnitude as i32 as f32 * (1.0 / 16_777_216.0)).to_bits();
                f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { normal })
            }
        }
    }

    #[inline(always)]
    pub(crate) fn widen_all(self, bits: [u16; 8]) -> [f32; 8] {
        match self {
            Self::Bf16 => std::array::from_fn(|i| Self::Bf16.widen(bits[i])),
            _ => std::array::from_fn(|i| Self::F16.widen(bits[i])),
        }
    }
}

/// An 8-column panel of the right operand, one row for each k.
pub(crate) type Panel = [[f32; 8]; 16];

/// A 16 x 8 tile of a product, row by row: lane `l` owns pairs `l` and `32 + l`.
pub(crate) type Tile = [[f32; 8]; 16];

/// A 16 x 16 left operand, row by row.
pub(crate) type Left = [[f32; 16]; 16];

/// Gathers a left operand from the first four registers of each lane.
#[inline(always)]
pub(crate) fn left_from_registers(format: Format, lanes: &[[u32; 6]; 32]) -> Left {
    let mut left = Left::default();
    for (row, quad) in lanes.as_chunks::<4>().0.iter().enumerate() {
        for register in 0..4 {
            let bits = std::array::from_fn(|k| (quad[k / 2][register] >> (k % 2 * 16)) as u16);
            left[row + register % 2 * 8].as_chunks_mut().0[register / 2] = format.widen_all(bits);
        }
    }
    left
}

/// The four accumulators of `lane` in a tile.
#[inline(always)]
pub(crate) fn fragment(tile: &Tile, lane: usize) -> [f32; 4] {
    let (flat, at) = (tile.as_flattened(), lane * 2);
    [flat[at], flat[at + 1], flat[64 + at], flat[65 + at]]
}

/// `out = left * right`, summed in order of k.
pub(crate) fn multiply(left: &Left, right: &Panel, out: &mut Tile) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the CPU has AVX.
        return unsafe { multiply_avx(left, right, out) };
    }
    multiply_portable(left, right, out);
}

fn multiply_portable(left: &Left, right: &Panel, out: &mut Tile) {
    for (row, out) in left.iter().zip(out) {
        *out = row.iter().zip(right).fold([0.0; 8], |sum, (a, b)| std::array::from_fn(|n| sum[n] + a * b[n]));
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn multiply_avx(left: &Left, right: &Panel, out: &mut Tile) {
    use std::arch::x86_64::*;
    for (rows, out) in left.as_chunks::<8>().0.iter().zip(out.as_chunks_mut::<8>().0) {
        let mut sums = [_mm256_setzero_ps(); 8];
        for (k, b) in right.iter().enumerate() {
            // SAFETY: `b` is eight floats.
            let b = unsafe { _mm256_loadu_ps(b.as_ptr()) };
            for (sum, row) in sums.iter_mut().zip(rows) {
                *sum = _mm256_add_ps(*sum, _mm256_mul_ps(_mm256_set1_ps(row[k]), b));
            }
        }
        for (out, sum) in out.iter_mut().zip(sums) {
            // SAFETY: `out` is eight floats.
            unsafe { _mm256_storeu_ps(out.as_mut_ptr(), sum) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (Format::F16.widen(bits), half::f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{bits:#x}");
        }
    }

    #[test]
    fn the_portable_product_has_the_same_bits() {
        let value = |i: usize| Format::F16.widen((i * 7919 % 0x5000) as u16 | (i as u16 & 4) << 13);
        let left = std::array::from_fn(|m| std::array::from_fn(|k| value(16 * m + k)));
        let right = std::array::from_fn(|k| std::array::from_fn(|n| value(300 + 8 * k + n)));
        let (mut fast, mut portable) = (Tile::default(), Tile::default());
        multiply(&left, &right, &mut fast);
        multiply_portable(&left, &right, &mut portable);
        assert_eq!(fast, portable);
    }
}
