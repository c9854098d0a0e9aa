//! The sums of [`super::sum`] with AVX2, in 32 bits where they fit. The results have the same bits.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Tile;
use super::sum::{FRACTION_BITS, Left, Line, NOT_FINITE, Right, Word, ZERO, add_row};

/// While the largest exponent is between these, no product or sum overflows f32, and whatever underflows is cut away.
const LEAST: i32 = -100;
const MOST: i32 = 120;

#[inline(always)]
pub(super) fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

#[target_feature(enable = "avx2,f16c")]
pub(super) fn decode(word: Word, words: &[[u32; 8]], lines: &mut [Line]) {
    let pairs = lines.iter_mut().zip(words);
    match word {
        Word::F16x2 => pairs.for_each(|(line, &words)| *line = decode_f16(cast(words))),
        Word::Bf16x2 => pairs.for_each(|(line, &words)| *line = decode_bf16(cast(words))),
        Word::Tf32 => pairs.for_each(|(line, words)| line.decode(word, words)),
    }
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn decode_f16(words: __m256i) -> Line {
    let order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(words, cast([order; 2])));
    let [first, second]: [__m128i; 2] = cast(sorted);
    Line { numbers: cast([_mm256_cvtph_ps(first), _mm256_cvtph_ps(second)]), exponents: cast(exponents::<10>(words)) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn decode_bf16(words: __m256i) -> Line {
    let numbers = [_mm256_slli_epi32::<16>(words), _mm256_and_si256(words, _mm256_set1_epi32(!0xffff))];
    Line { numbers: cast(numbers), exponents: cast(exponents::<7>(words)) }
}

/// The exponents of sixteen 16-bit numbers with `FRACTION` bits of fraction.
#[inline]
#[target_feature(enable = "avx2")]
fn exponents<const FRACTION: i32>(numbers: __m256i) -> __m256i {
    let all = _mm256_set1_epi16;
    let magnitude = _mm256_and_si256(numbers, all(0x7fff));
    let field = _mm256_srli_epi16::<FRACTION>(magnitude);
    let normal = _mm256_sub_epi16(_mm256_max_epi16(field, all(1)), all(0x3fff >> FRACTION));
    let finite = _mm256_blendv_epi8(normal, all(ZERO), _mm256_cmpeq_epi16(magnitude, all(0)));
    _mm256_blendv_epi8(finite, all(NOT_FINITE), _mm256_cmpeq_epi16(field, all(0x7fff >> FRACTION)))
}

/// Adds to the rows whose sums fit in 32 bits, and returns a mask of the others.
#[target_feature(enable = "avx2")]
pub(super) fn add_usual_rows(left: &Left, right: &Right, sums: &mut Tile) -> u16 {
    // A pass of its own keeps the long chain to each row's exponent from holding up that row's products.
    let mut largest = [_mm256_setzero_si256(); 16];
    for row in 0..16 {
        largest[row] = largest_exponents(&left.0[row], right, cast(sums[row]));
    }
    let mut others = 0;
    for row in 0..16 {
        match add_row_in_32_bits(&left.0[row], right, cast(sums[row]), largest[row]) {
            Some(result) => sums[row] = cast(result),
            None => others |= 1 << row,
        }
    }
    others
}

/// The portable code, compiled for AVX2.
#[target_feature(enable = "avx2")]
pub(super) fn add_rows(rows: u16, left: &Left, right: &Right, sums: &mut Tile) {
    for row in (0..16).filter(|row| rows >> row & 1 != 0) {
        add_row(&left.0[row], right, &mut sums[row]);
    }
}

/// Where all terms are zero, this gives `LEAST`. Below that and above `MOST`, it tells only that they are passed.
#[inline]
#[target_feature(enable = "avx2")]
fn largest_exponents(row: &Line, right: &Right, sums: __m256i) -> __m256i {
    let all = _mm256_set1_epi32;
    let mut pairs = _mm256_set1_epi16(ZERO);
    for (&a, line) in row.exponents.iter().zip(&right.0) {
        pairs = _mm256_max_epi16(pairs, _mm256_add_epi16(all(a as i32), cast(line.exponents)));
    }
    let products = _mm256_srai_epi32::<16>(_mm256_max_epi16(pairs, _mm256_slli_epi32::<16>(pairs)));
    let doubled = _mm256_slli_epi32::<1>(sums);
    let addend = _mm256_sub_epi32(_mm256_srli_epi32::<24>(doubled), all(127));
    let only_zeros =
        _mm256_and_si256(_mm256_cmpeq_epi32(doubled, all(0)), _mm256_cmpgt_epi32(all(i32::from(ZERO) / 2), products));
    _mm256_blendv_epi8(_mm256_max_epi32(products, addend), all(LEAST), only_zeros)
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_row_in_32_bits(row: &Line, right: &Right, sums: __m256, largest: __m256i) -> Option<__m256> {
    let all = _mm256_set1_epi32;
    let any_negative = |a, b| _mm256_movemask_ps(cast(_mm256_or_si256(a, b))) != 0;
    if any_negative(_mm256_sub_epi32(largest, all(LEAST)), _mm256_sub_epi32(all(MOST), largest)) {
        return None;
    }
    let scale: __m256 = cast(_mm256_slli_epi32::<23>(_mm256_sub_epi32(all(127 + FRACTION_BITS), largest)));
    let unit: __m256 = cast(_mm256_slli_epi32::<23>(_mm256_add_epi32(all(127 - FRACTION_BITS), largest)));
    let cut = |term| _mm256_cvttps_epi32(_mm256_mul_ps(term, scale));

    // Each product is under 2^27 units, so only the accumulator can make the total overflow.
    let mut products = all(0);
    for (k, line) in right.0.iter().enumerate() {
        for (a, &b) in row.numbers.iter().zip(&line.numbers) {
            products = _mm256_add_epi32(products, cut(_mm256_mul_ps(_mm256_set1_ps(a[k]), cast(b))));
        }
    }
    let addend = cut(sums);
    let total = _mm256_add_epi32(products, addend);
    if _mm256_movemask_ps(cast(_mm256_and_si256(_mm256_xor_si256(total, products), _mm256_xor_si256(total, addend))))
        != 0
    {
        return None;
    }

    // With the 25th significant bit cleared, rounding to nearest rounds down.
    let magnitude = _mm256_abs_epi32(total);
    let rounded = _mm256_cvtepi32_ps(_mm256_andnot_si256(_mm256_srli_epi32::<24>(magnitude), magnitude));
    Some(_mm256_or_ps(_mm256_mul_ps(rounded, unit), cast(_mm256_and_si256(total, all(i32::MIN)))))
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::super::sum;
    use super::*;

    /// Bits that share their high part, so that the exponents are close or far apart, and sometimes zeros.
    fn numbers(rng: &mut StdRng) -> impl FnMut() -> u32 + use<> {
        let (base, varying) = (rng.random::<u32>(), (1u32 << rng.random_range(6..16)) - 1);
        let (varying, zeros) = (varying | rng.random::<u32>() & 0x8000, [0.0, 0.3, 0.95][rng.random_range(0..3)]);
        let mut rng = StdRng::from_rng(rng);
        move || if rng.random_bool(zeros) { 0 } else { (base ^ rng.random::<u32>() & varying) & 0xffff }
    }

    #[test]
    fn the_fastest_and_the_portable_sums_have_the_same_bits() {
        let rng = &mut StdRng::seed_from_u64(0);
        for word in [Word::F16x2, Word::Bf16x2, Word::Tf32].into_iter().cycle().take(6000) {
            let (mut a, mut b, mut c) = (numbers(rng), numbers(rng), numbers(rng));
            let (a, b) = (from_fn(|_| from_fn(|_| a() | a() << 16)), from_fn(|_| from_fn(|_| b() | b() << 16)));
            let mut fast: Tile = from_fn(|_| from_fn(|_| f32::from_bits(c() * 0x1_0001)));
            let mut portable = fast;
            // The second round has accumulators of the products' size.
            for _ in 0..2 {
                let (mut left, mut right) = (Left::default(), Right::default());
                left.decode(word, &a);
                right.decode(word, &b);
                sum::multiply_add(&left, &right, &mut fast);
                left.0.iter_mut().zip(&a).chain(right.0.iter_mut().zip(&b)).for_each(|(line, x)| line.decode(word, x));
                left.0.iter().zip(&mut portable).for_each(|(row, sums)| add_row(row, &right, sums));
                assert_eq!(cast::<_, [u32; 128]>(fast), cast::<_, [u32; 128]>(portable), "{word:?}");
            }
        }
    }
}
