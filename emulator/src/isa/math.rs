//! Scalar arithmetic. The approximate instructions stay within PTX's error bounds, but do not give the GPU's bits.

use float8::F8E4M3;
use half::{bf16, f16};
use std::sync::LazyLock;

use super::Format;

/// The only NaN that the GPU's arithmetic returns.
const NAN: f32 = f32::from_bits(0x7fff_ffff);
const NAN_16: u16 = 0x7fff;

/// Makes a subnormal number zero.
#[inline(always)]
fn flush(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0f32.copysign(x) } else { x }
}

/// `fma.rn.f32`.
#[inline]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    // `mul_add` is a library call unless the build targets FMA. In f64 the product is exact, and rounding twice can
    // only go wrong where the first rounding lands midway between two f32s, or among their subnormals.
    let sum = f64::from(a) * f64::from(b) + f64::from(c);
    let doubtful = sum.to_bits() & 0x1fff_ffff == 0x1000_0000 || (sum as f32).abs() <= f32::MIN_POSITIVE;
    if doubtful { a.mul_add(b, c) } else { sum as f32 }
}

/// `max.f32`: a NaN loses, and +0 beats -0.
#[inline]
pub fn max(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() { max_nan(a.max(b), f32::NEG_INFINITY) } else { max_nan(a, b) }
}

/// `max.NaN.f32`: a NaN wins.
#[inline]
pub fn max_nan(a: f32, b: f32) -> f32 {
    // The two selections differ only between zeros, where `and` prefers the positive one.
    let (first, second) = (if a > b { a } else { b }, if b > a { b } else { a });
    if a.is_nan() || b.is_nan() { NAN } else { f32::from_bits(first.to_bits() & second.to_bits()) }
}

/// `min.NaN.f32`: a NaN wins.
#[inline]
pub fn min_nan(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() { NAN } else { -max_nan(-a, -b) }
}

/// `max.u16x2`.
#[inline]
pub fn max_u16x2(a: u32, b: u32) -> u32 {
    (a & 0xffff).max(b & 0xffff) | (a & !0xffff).max(b & !0xffff)
}

/// `ex2.approx.ftz.f32`.
#[inline]
pub fn exp2(x: f32) -> f32 {
    // Adding this rounds to an integer, which then sits in the low bits.
    const ROUND: f64 = (3u64 << 51) as f64;
    // ln(2)^k / k!, highest first: within 6e-9 of 2^f for |f| <= 1/2.
    const SERIES: [f64; 8] = {
        let (mut terms, mut k) = ([1.0; 8], 1);
        while k < 8 {
            terms[7 - k] = terms[8 - k] * std::f64::consts::LN_2 / k as f64;
            k += 1;
        }
        terms
    };
    let x = f64::from(x.clamp(-200.0, 200.0));
    let rounded = x + ROUND;
    let fraction = x - (rounded - ROUND);
    let power = f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52);
    flush((SERIES[1..].iter().fold(SERIES[0], |sum, term| sum * fraction + term) * power) as f32)
}

/// `lg2.approx.ftz.f32`.
#[inline]
pub fn log2(x: f32) -> f32 {
    flush(x).log2()
}

/// `rcp.approx.ftz.f32`.
#[inline]
pub fn reciprocal(x: f32) -> f32 {
    flush(1.0 / flush(x))
}

/// `tanh.approx.f32`, rounded to 17 bits so that it errs about as much as Hopper's.
#[inline]
pub fn tanh(x: f32) -> f32 {
    if x.is_nan() { x } else { f32::from_bits((x.tanh().to_bits() + 0x40) & !0x7f) }
}

#[inline(always)]
fn pack(low: f32, high: f32, round: impl Fn(f32) -> u16) -> u32 {
    let half = |x: f32| u32::from(if x.is_nan() { NAN_16 } else { round(x) });
    half(low) | half(high) << 16
}

/// `cvt.rn.f16x2.f32`.
#[inline]
pub fn pack_f16(low: f32, high: f32) -> u32 {
    pack(low, high, |x| f16::from_f32(x).to_bits())
}

/// `cvt.rn.bf16x2.f32`.
#[inline]
pub fn pack_bf16(low: f32, high: f32) -> u32 {
    pack(low, high, |x| bf16::from_f32(x).to_bits())
}

/// `cvt.rn.relu.f16x2.f32`.
#[inline]
pub fn pack_relu_f16(low: f32, high: f32) -> u32 {
    pack_f16(max_nan(low, 0.0), max_nan(high, 0.0))
}

/// `cvt.rn.relu.bf16x2.f32`.
#[inline]
pub fn pack_relu_bf16(low: f32, high: f32) -> u32 {
    pack_bf16(max_nan(low, 0.0), max_nan(high, 0.0))
}

/// `lop3.b32` with the table 0xf4.
#[inline]
pub fn or_unless(a: u32, b: u32, c: u32) -> u32 {
    a | b & !c
}

/// `abs.f32`.
#[inline]
pub fn abs(x: f32) -> f32 {
    x.abs()
}

/// `cvt.f32.f16`.
#[inline]
pub fn widen_f16(bits: u16) -> f32 {
    Format::F16.widen(bits)
}

/// `mul.rn.f16x2`.
#[inline]
pub fn multiply_f16(a: u32, b: u32) -> u32 {
    let [low, high] = [0, 16].map(|shift| widen_f16((a >> shift) as u16) * widen_f16((b >> shift) as u16));
    pack_f16(low, high)
}

/// `fma.rn.bf16x2`.
pub fn fma_bf16(a: u32, b: u32, c: u32) -> u32 {
    let [low, high] = [0, 16].map(|shift| {
        let [a, b, c] = [a, b, c].map(|pair| f64::from(Format::Bf16.widen((pair >> shift) as u16)));
        // Rounding first to an odd f32 lets the second rounding see on which side of a tie the exact sum is.
        let (product, near) = (a * b, (a * b + c) as f32);
        let (large, small) = if product.abs() > c.abs() { (product, c) } else { (c, product) };
        let rest = large - f64::from(near) + small;
        if near.is_finite() && rest != 0.0 && near.to_bits() % 2 == 0 {
            if rest > 0.0 { near.next_up() } else { near.next_down() }
        } else {
            near
        }
    });
    pack_bf16(low, high)
}

/// Two `cvt.rn.satfinite.e4m3x2.f32`.
pub fn pack_e4m3(x: [f32; 4]) -> u32 {
    u32::from_le_bytes(x.map(|x| if x.is_nan() { 0x7f } else { F8E4M3::from_f32(x).to_bits() }))
}

/// `cvt.rn.f16x2.e4m3x2`.
pub fn widen_e4m3(pair: u16) -> u32 {
    static HALVES: LazyLock<[u32; 256]> =
        LazyLock::new(|| std::array::from_fn(|bits| pack_f16(F8E4M3::from_bits(bits as u8).to_f32(), 0.0)));
    let [low, high] = pair.to_le_bytes().map(|byte| HALVES[usize::from(byte)]);
    low | high << 16
}

/// `prmt.b32`, without the digits from 8 on that copy a sign.
#[inline]
pub fn permute(low: u32, high: u32, picks: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes([0, 4, 8, 12].map(|shift| {
        let byte = bytes[(picks >> shift & 7) as usize];
        if picks >> shift & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fma_rounds_once_where_f64_would_round_twice() {
        let (a, c) = (1.0 + 2f32.powi(-12), 2f32.powi(-80));
        assert_ne!((f64::from(a) * f64::from(a) + f64::from(c)) as f32, a.mul_add(a, c));
        assert_eq!(fma(a, a, c), a.mul_add(a, c));
    }

    #[test]
    fn fma_bf16_breaks_a_tie_by_the_smallest_addend() {
        let (a, tiny) = (pack_bf16(1.0625, 1.0625), 2f32.powi(-100));
        assert_eq!(fma_bf16(a, a, pack_bf16(tiny, -tiny)), pack_bf16(1.125 + 1.0 / 128.0, 1.125));
    }

    #[test]
    fn max_u16x2_compares_each_half_without_a_sign() {
        assert_eq!(max_u16x2(0x8000_0001, 0x7fff_ffff), 0x8000_ffff);
    }

    #[test]
    fn exp2_is_within_an_ulp_and_flushes() {
        for x in (-126_000..128_000).map(|i| i as f32 / 1000.0) {
            assert!(exp2(x).to_bits().abs_diff((f64::from(x).exp2() as f32).to_bits()) <= 1, "{x}");
        }
        assert_eq!([-126.5, f32::NEG_INFINITY, 0.0, 128.0].map(exp2), [0.0, 0.0, 1.0, f32::INFINITY]);
        assert!(exp2(f32::NAN).is_nan());
    }
}
