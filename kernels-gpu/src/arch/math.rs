//! Scalar arithmetic that `core` lacks, or would compile to something slower.

instructions! {
    /// `a * b + c`, rounded once.
    pub fn fma(a: f32, b: f32, c: f32) -> f32 { pure!("fma.rn.f32 {}, {}, {}, {};", a, b, c) }

    /// The size of `x`. Unlike `f32::abs`, ptxas folds it into the instruction that uses it.
    pub fn abs(x: f32) -> f32 { pure!("abs.f32 {}, {};", x) }

    /// The larger number; a NaN loses.
    pub fn max(a: f32, b: f32) -> f32 { pure!("max.f32 {}, {}, {};", a, b) }

    /// The larger number; a NaN wins, and comes out as `0x7fffffff`.
    pub fn max_nan(a: f32, b: f32) -> f32 { pure!("max.NaN.f32 {}, {}, {};", a, b) }

    /// The smaller number; a NaN wins, and comes out as `0x7fffffff`.
    pub fn min_nan(a: f32, b: f32) -> f32 { pure!("min.NaN.f32 {}, {}, {};", a, b) }

    /// 2 to the power `x`, to 2 ulp; subnormal results are zero.
    pub fn exp2(x: f32) -> f32 { pure!("ex2.approx.ftz.f32 {}, {};", x) }

    /// The approximate logarithm to base 2.
    pub fn log2(x: f32) -> f32 { pure!("lg2.approx.ftz.f32 {}, {};", x) }

    /// `1 / x`, to 1 ulp; subnormal numbers are zero.
    pub fn reciprocal(x: f32) -> f32 { pure!("rcp.approx.ftz.f32 {}, {};", x) }

    /// PTX promises 11 bits, too few for a logit of 50. Hopper's is within 1.2e-5 of itself.
    pub fn tanh(x: f32) -> f32 { pure!("tanh.approx.f32 {}, {};", x) }

    /// Two numbers rounded to f16, `low` in the low half.
    pub fn pack_f16(low: f32, high: f32) -> u32 { pure!("cvt.rn.f16x2.f32 {}, {}, {};", high, low) }

    /// Two numbers rounded to bf16, `low` in the low half.
    pub fn pack_bf16(low: f32, high: f32) -> u32 { pure!("cvt.rn.bf16x2.f32 {}, {}, {};", high, low) }

    /// As [`pack_f16`], but negative numbers become 0.
    pub fn pack_relu_f16(low: f32, high: f32) -> u32 { pure!("cvt.rn.relu.f16x2.f32 {}, {}, {};", high, low) }

    /// As [`pack_bf16`], but negative numbers become 0.
    pub fn pack_relu_bf16(low: f32, high: f32) -> u32 { pure!("cvt.rn.relu.bf16x2.f32 {}, {}, {};", high, low) }

    /// The f16 with these bits.
    pub fn widen_f16(bits: u16) -> f32 {
        result_of!("cvt.f32.f16 {}, {};", in(reg16) bits, options(pure, nomem, nostack))
    }

    /// The products of two pairs of f16.
    pub fn multiply_f16(a: u32, b: u32) -> u32 { pure!("mul.rn.f16x2 {}, {}, {};", a, b) }

    /// `a * b + c` for pairs of bf16, rounded once.
    pub fn fma_bf16(a: u32, b: u32, c: u32) -> u32 { pure!("fma.rn.bf16x2 {}, {}, {}, {};", a, b, c) }

    /// Four numbers rounded to e4m3, the first in the low byte. Those beyond 448 become that. Needs sm_89.
    pub fn pack_e4m3(x: [f32; 4]) -> u32 {
        pure!("{{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, {2}, {1}; \
            cvt.rn.satfinite.e4m3x2.f32 high, {4}, {3}; mov.b32 {0}, {{low, high}}; }}", x[0], x[1], x[2], x[3])
    }

    /// A pair of e4m3 as a pair of f16. Needs sm_89.
    pub fn widen_e4m3(pair: u16) -> u32 {
        result_of!("cvt.rn.f16x2.e4m3x2 {}, {};", in(reg16) pair, options(pure, nomem, nostack))
    }

    /// `a | b & !c`, as the one instruction that the compilers do not always find.
    pub fn or_unless(a: u32, b: u32, c: u32) -> u32 { pure!("lop3.b32 {}, {}, {}, {}, 0xf4;", a, b, c) }

    /// Four of the eight bytes of `low` and `high`. Each hexadecimal digit of `picks`, from 0 to 7, names one.
    /// Adding 8 to a digit gives eight copies of that byte's highest bit.
    pub fn permute(low: u32, high: u32, picks: u32) -> u32 { pure!("prmt.b32 {}, {}, {}, {};", low, high, picks) }
}
