//! How Hopper's tensor cores add products of f16, bf16 or tf32, as Microsoft's MMA-Sim models it.
//!
//! The exact products of one instruction and the accumulator are aligned to the largest of their exponents. Each is cut
//! toward zero to 25 bits below it, they are added exactly, and the sum is cut toward zero to f32. A product's exponent
//! is the sum of its factors' exponents, a subnormal number has its type's least, and a zero has none. The terms are
//! never aligned to less than 2^-133.

use std::array::from_fn;

#[cfg(target_arch = "x86_64")]
use super::avx2;
use super::{Format, Tile};

pub(super) const FRACTION_BITS: i32 = 25;
/// Only products of bf16 or tf32 that are added to zero can all lie below it. An H200 shows it in subnormal sums.
const LEAST_ALIGNMENT: i32 = -133;

/// Stands for the exponent of a zero. With any finite number's added, it is still below every product's.
pub(super) const ZERO: i16 = -1000;
/// Stands for the exponent of an infinity or a NaN. With any other added, it is still above every product's.
pub(super) const NOT_FINITE: i16 = 2000;

/// The only NaN that the tensor cores return.
const NAN: f32 = f32::from_bits(0x7fff_ffff);

/// What 32 bits of an operand hold.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Word {
    /// Two neighbours along k.
    F16x2,
    Bf16x2,
    /// One number, whose low 13 bits are ignored.
    Tf32,
}

impl Word {
    /// The word of a 16-bit format.
    pub fn pair_of(format: Format) -> Self {
        if format == Format::F16 { Self::F16x2 } else { Self::Bf16x2 }
    }
}

/// Eight words, each decoded to two numbers. The second of a tf32 word is zero.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub(super) struct Line {
    /// The first number of each word, then the second of each.
    pub numbers: [[f32; 8]; 2],
    /// The first number's exponent in the low half and the second's in the high half.
    pub exponents: [u32; 8],
}

impl Line {
    #[inline(always)]
    pub fn decode(&mut self, word: Word, words: &[u32; 8]) {
        let pair = |format: Format, bits: u32| [format.widen(bits as u16), format.widen((bits >> 16) as u16)];
        match word {
            Word::F16x2 => self.fill(words, -14, |bits| pair(Format::F16, bits)),
            Word::Bf16x2 => self.fill(words, -126, |bits| pair(Format::Bf16, bits)),
            Word::Tf32 => self.fill(words, -126, |bits| [f32::from_bits(bits & !0x1fff), 0.0]),
        }
    }

    #[inline(always)]
    fn fill(&mut self, words: &[u32; 8], least: i32, split: impl Fn(u32) -> [f32; 2]) {
        for (i, &word) in words.iter().enumerate() {
            let [first, second] = split(word);
            (self.numbers[0][i], self.numbers[1][i]) = (first, second);
            self.exponents[i] = exponent(first, least) as u32 & 0xffff | (exponent(second, least) as u32) << 16;
        }
    }
}

/// Written with selections alone, so that loops over it vectorise.
#[inline(always)]
fn exponent(x: f32, least: i32) -> i32 {
    let magnitude = (x.to_bits() & 0x7fff_ffff) as i32;
    let finite = if magnitude == 0 { ZERO.into() } else { ((magnitude >> 23) - 127).max(least) };
    if magnitude >= 0x7f80_0000 { NOT_FINITE.into() } else { finite }
}

/// A decoded operand.
pub(crate) struct Operand<const LINES: usize>(pub(super) [Line; LINES]);

/// 16 rows, each of 8 words along k.
pub(crate) type Left = Operand<16>;
/// For each of 8 words along k, 8 columns.
pub(crate) type Right = Operand<8>;

impl<const LINES: usize> Default for Operand<LINES> {
    fn default() -> Self {
        Self([Line::default(); LINES])
    }
}

impl<const LINES: usize> Operand<LINES> {
    #[inline(always)]
    pub fn decode(&mut self, word: Word, words: &[[u32; 8]; LINES]) {
        #[cfg(target_arch = "x86_64")]
        if avx2::is_available() {
            // SAFETY: the CPU has the features.
            return unsafe { avx2::decode(word, words, &mut self.0) };
        }
        self.0.iter_mut().zip(words).for_each(|(line, words)| line.decode(word, words));
    }
}

/// `sums += left * right`.
pub(crate) fn multiply_add(left: &Left, right: &Right, sums: &mut Tile) {
    #[cfg(target_arch = "x86_64")]
    if avx2::is_available() {
        // SAFETY: the CPU has the features.
        return unsafe {
            let others = avx2::add_usual_rows(left, right, sums);
            if others != 0 {
                avx2::add_rows(others, left, right, sums);
            }
        };
    }
    left.0.iter().zip(sums).for_each(|(row, sums)| add_row(row, right, sums));
}

/// `sums += row * right`, for any numbers. Every step is exact in f64, and infinities and NaNs pass through them.
#[inline(always)]
pub(super) fn add_row(row: &Line, right: &Right, sums: &mut [f32; 8]) {
    let mut largest: [i32; 8] = from_fn(|n| exponent(sums[n], -126));
    for (a, line) in row.exponents.into_iter().zip(&right.0) {
        for (largest, b) in largest.iter_mut().zip(line.exponents) {
            let first = i32::from(a as i16) + i32::from(b as i16);
            *largest = first.max((a as i32 >> 16) + (b as i32 >> 16)).max(*largest);
        }
    }
    // The upper limit changes only the exponent that stands for what is not finite.
    let unit: [i32; 8] = from_fn(|n| largest[n].clamp(LEAST_ALIGNMENT, 256) - FRACTION_BITS);
    let scale: [f64; 8] = from_fn(|n| power(-unit[n]));
    let mut total: [f64; 8] = from_fn(|n| 0.0 + (f64::from(sums[n]) * scale[n]).trunc());
    for (k, line) in right.0.iter().enumerate() {
        for (a, b) in row.numbers.iter().zip(&line.numbers) {
            for n in 0..8 {
                total[n] += (f64::from(a[k]) * f64::from(b[n]) * scale[n]).trunc();
            }
        }
    }
    for n in 0..8 {
        sums[n] = cut_to_f32(total[n] * power(unit[n]));
    }
}

#[inline(always)]
fn power(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Rounds toward zero, except that 2^128 and above become infinite. A zero has no sign.
#[inline(always)]
fn cut_to_f32(x: f64) -> f32 {
    let near = x as f32;
    let too_far = (f64::from(near).abs() > x.abs()) & (x.abs() < power(128));
    if x.is_nan() { NAN } else { 0.0 + f32::from_bits(near.to_bits() - u32::from(too_far)) }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    fn operand<const LINES: usize>(word: Word, words: &[[u32; 8]; LINES]) -> Operand<LINES> {
        let mut operand = Operand::default();
        operand.decode(word, words);
        operand
    }

    /// `addend` plus these products of bf16 numbers, which every element of a tile must give.
    fn dot(products: &[(f32, f32)], addend: f32) -> f32 {
        let bits = |x: f32| u32::from(bf16::from_f32(x).to_bits());
        let term = |k: usize| products.get(k).map_or([0; 2], |&(a, b)| [bits(a), bits(b)]);
        let words = |side: usize| -> [u32; 8] { from_fn(|k| term(2 * k)[side] | term(2 * k + 1)[side] << 16) };
        let left = operand(Word::Bf16x2, &[words(0); 16]);
        let right = operand(Word::Bf16x2, &words(1).map(|word| [word; 8]));
        let (mut tile, mut row) = ([[addend; 8]; 16], [addend; 8]);
        multiply_add(&left, &right, &mut tile);
        add_row(&left.0[0], &right, &mut row);
        assert!(tile.as_flattened().iter().all(|x| x.to_bits() == row[0].to_bits()));
        row[0]
    }

    fn two(exponent: i32) -> f32 {
        power(exponent) as f32
    }

    #[test]
    fn a_sum_of_ones_stops_growing_at_two_to_the_26() {
        let sums = [0.0, two(25), two(26)].map(|sum| dot(&[(1.0, 1.0); 16], sum));
        assert_eq!(sums, [16.0, two(25) + 16.0, two(26)]);
    }

    #[test]
    fn terms_and_sums_are_cut_toward_zero() {
        assert_eq!(dot(&[(-1.0, two(-26)); 16], 1.0), 1.0);
        assert_eq!(dot(&[(-1.0, two(-25))], 1.0), 1f32.next_down());
        assert_eq!(dot(&[(-3.0, two(-25))], -1.0), -1.0);
    }

    #[test]
    fn a_products_exponent_is_not_normalised() {
        let sum = |a: f32, b: f32| dot(&[(a, b), (-a, b), (1.0, two(-25))], 0.0);
        assert_eq!([sum(1.5, 1.5), sum(2.25, 1.0)], [two(-25), 0.0]);
    }

    #[test]
    fn a_subnormal_has_the_least_exponent_and_a_zero_none() {
        let sum = |a: f32| dot(&[(a, two(126)), (1.0, two(-26))], 0.0);
        assert_eq!([sum(two(-130)), sum(0.0)], [two(-4), two(-26)]);
    }

    #[test]
    fn the_largest_significands_do_not_wrap() {
        let most = 2.0 - two(-7);
        assert_eq!(dot(&[(most, most); 16], 1.5), 16.0 * most * most + 1.5);
    }

    #[test]
    fn products_may_lie_outside_the_range_of_f32() {
        let (huge, tiny) = (two(100), two(-76));
        assert_eq!(dot(&[(huge, huge), (huge, -huge)], 1.0), 0.0);
        assert_eq!(dot(&[(huge, -huge)], 1.0), f32::NEG_INFINITY);
        assert_eq!([103, 104].map(|exponent| dot(&[(1.0, two(exponent))], f32::MAX)), [f32::MAX, f32::INFINITY]);
        assert_eq!([15, 16].map(|count| dot(&vec![(tiny, tiny); count], 0.0)), [two(-149), two(-148)]);
    }

    #[test]
    fn tiny_products_are_aligned_to_the_least_exponent() {
        let sum = |exponent: i32| dot(&[(two(-70), two(-70)), (-two(-80), two(exponent + 80))], 0.0);
        assert_eq!([sum(-158), sum(-159)], [two(-140).next_down(), two(-140)]);
    }

    #[test]
    fn infinities_and_nans_follow_ieee() {
        let (infinity, nan) = (f32::INFINITY, NAN.to_bits());
        assert_eq!(dot(&[(infinity, -two(-133)), (two(127), two(127))], 1.0), -infinity);
        assert_eq!(dot(&[(1.0, 1.0)], -infinity), -infinity);
        assert_eq!(dot(&[(0.0, infinity)], 1.0).to_bits(), nan);
        assert_eq!(dot(&[(1.0, infinity)], -infinity).to_bits(), nan);
        assert_eq!([dot(&[(f32::NAN, 0.0)], 1.0), dot(&[], f32::NAN)].map(f32::to_bits), [nan; 2]);
    }

    /// An H100 loses 6.6e-3 of a row sum over 2^20 keys, and 2.5e-2 over 2^22.
    #[test]
    fn a_long_sum_drifts_low_as_on_an_h100() {
        let weight = |i: usize| f16::from_f32((-4.0 * (i as f64 * 0.618_033_988_75).fract() as f32).exp2());
        let pair = |i: usize| u32::from(weight(2 * i).to_bits()) | u32::from(weight(2 * i + 1).to_bits()) << 16;
        let rows = operand::<256>(Word::F16x2, &from_fn(|row| from_fn(|k| pair(8 * row + k))));
        let ones = operand(Word::F16x2, &[[0x3c00_3c00; 8]; 8]);
        let round: f64 = (0..4096).map(|i| weight(i).to_f64()).sum();
        for (keys, measured) in [(1 << 20, 6.6e-3), (1 << 22, 2.5e-2)] {
            let mut sums = [0.0; 8];
            rows.0.iter().cycle().take(keys / 16).for_each(|row| add_row(row, &ones, &mut sums));
            let loss = 1.0 - f64::from(sums[0]) / (round * (keys / 4096) as f64);
            assert!((loss / measured - 1.0).abs() < 0.15, "{loss:e} over {keys} keys");
        }
    }
}
