//! The types of inputs.

use crate::arch::{self, Format};
use crate::kernel::Family;

/// What tiles and tensors hold: an [`Element`], or [`E4m3`].
pub trait Storage: Copy {
    const FORMAT: Format;
    const BYTES: u32;
    /// A word of ones.
    const ONES: u32;
    /// A 16-bit type that holds all its numbers.
    type Wide: Element;

    /// Rounds `entry(0)`, `entry(1)` and so on into one word.
    fn round(entry: impl Fn(usize) -> f32) -> u32;

    /// One number of a word.
    fn entry(word: u32, index: usize) -> f32;

    /// Eight adjacent numbers from global memory where `active` holds, and zeros elsewhere.
    ///
    /// # Safety
    /// Where `active` holds, they are readable and aligned to their size.
    unsafe fn load_wide(address: u64, active: bool) -> [u32; 4];
}

/// A 16-bit float, handled in pairs.
pub trait Element: Storage {
    /// Rounds two numbers into one word.
    fn pack(low: f32, high: f32) -> u32;

    /// As [`Self::pack`], but negative numbers become 0.
    fn pack_relu(low: f32, high: f32) -> u32;

    /// The two numbers of a word.
    fn unpack(pair: u32) -> [f32; 2];

    /// All ones in each half of a word that is an infinity or a NaN.
    #[inline]
    fn non_finite_halves(pair: u32) -> u32 {
        let is_f16 = matches!(Self::FORMAT, Format::F16);
        let (exponents, ones) = if is_f16 { (0x7c00_7c00, 0x0400_0400) } else { (0x7f80_7f80, 0x0080_0080) };
        (((pair & exponents) + ones) >> 15 & 0x0001_0001) * 0xffff
    }
}

macro_rules! element {
    ($name:ident, ones: $ones:literal, pack: $pack:expr, pack_relu: $pack_relu:expr, unpack: $unpack:expr) => {
        #[derive(Clone, Copy)]
        pub struct $name;

        impl Element for $name {
            #[inline]
            fn pack(low: f32, high: f32) -> u32 {
                $pack(low, high)
            }

            #[inline]
            fn pack_relu(low: f32, high: f32) -> u32 {
                $pack_relu(low, high)
            }

            #[inline]
            fn unpack(pair: u32) -> [f32; 2] {
                $unpack(pair)
            }
        }

        impl Storage for $name {
            const FORMAT: Format = Format::$name;
            const BYTES: u32 = 2;
            const ONES: u32 = $ones;
            type Wide = Self;

            #[inline]
            fn round(entry: impl Fn(usize) -> f32) -> u32 {
                Self::pack(entry(0), entry(1))
            }

            #[inline]
            fn entry(word: u32, index: usize) -> f32 {
                Self::unpack(word)[index]
            }

            #[inline]
            unsafe fn load_wide(address: u64, active: bool) -> [u32; 4] {
                arch::load_global_x4(address, active)
            }
        }
    };
}
element!(F16, ones: 0x3c00_3c00, pack: arch::pack_f16, pack_relu: arch::pack_relu_f16,
    unpack: |pair: u32| [arch::widen_f16(pair as u16), arch::widen_f16((pair >> 16) as u16)]);
element!(Bf16, ones: 0x3f80_3f80, pack: arch::pack_bf16, pack_relu: arch::pack_relu_bf16,
    unpack: |pair: u32| [f32::from_bits(pair << 16), f32::from_bits(pair & 0xffff_0000)]);

/// The 8-bit float with 3 fraction bits, from 2^-9 to 448, and no infinity. Its [`Storage`] methods need sm_89.
#[derive(Clone, Copy)]
pub struct E4m3;

impl Storage for E4m3 {
    const FORMAT: Format = Format::E4m3;
    const BYTES: u32 = 1;
    const ONES: u32 = 0x3838_3838;
    type Wide = F16;

    #[inline]
    fn round(entry: impl Fn(usize) -> f32) -> u32 {
        arch::pack_e4m3(core::array::from_fn(entry))
    }

    #[inline]
    fn entry(word: u32, index: usize) -> f32 {
        F16::entry(Self::widen::<F16>(word, Family::Sm90)[index / 2], index % 2)
    }

    #[inline]
    unsafe fn load_wide(address: u64, active: bool) -> [u32; 4] {
        let [[a, b], [c, d]] = arch::load_global_x2(address, active).map(|word| Self::widen::<F16>(word, Family::Sm90));
        [a, b, c, d]
    }
}

impl E4m3 {
    /// The four numbers of a word as two pairs of `E`, exactly, with the instructions of `family`.
    #[inline]
    pub fn widen<E: Element>(word: u32, family: Family) -> [u32; 2] {
        let pairs = match family {
            Family::Sm90 => [word as u16, (word >> 16) as u16].map(arch::widen_e4m3),
            Family::Sm80 => [0x1404, 0x3424].map(|picks| Self::high_bytes_to_f16(arch::permute(word, 0, picks))),
        };
        pairs.map(|pair| if E::FORMAT == Format::F16 { pair } else { E::round(|index| F16::entry(pair, index)) })
    }

    /// One bit further right, exponent and fraction are those of an f16 that is 256 times too small.
    #[inline]
    fn high_bytes_to_f16(halves: u32) -> u32 {
        let magnitudes = (halves >> 1) & 0x3f80_3f80;
        // Only a NaN's seven ones carry into the exponent's top bit.
        let nans = (magnitudes + 0x0080_0080) & 0x4000_4000;
        arch::multiply_f16(halves & 0x8000_8000 | magnitudes | nans, 0x5c00_5c00)
    }

    /// As [`Storage::round`], on any GPU.
    #[inline]
    pub fn round_slowly(entry: impl Fn(usize) -> f32) -> u32 {
        let byte = |x: f32| {
            let magnitude = x.abs().min(448.0);
            // Next to 2^14, an f32 has the spacing of e4m3's subnormals.
            let subnormal = (magnitude + 16384.0).to_bits() & 0xf;
            let bits = magnitude.to_bits();
            let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
            let rounded = if magnitude < 1.0 / 64.0 { subnormal } else { normal };
            if x.is_nan() { 0x7f } else { x.to_bits() >> 31 << 7 | rounded }
        };
        (0..4).fold(0, |word, index| word | byte(entry(index)) << (8 * index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_families_widen_every_e4m3_alike() {
        let numbers =
            |pairs: [u32; 2]| pairs.map(Bf16::unpack).map(|pair| pair.map(|x| (!x.is_nan()).then_some(x.to_bits())));
        for word in (0..256).flat_map(|byte| {
            [0, 8, 16, 24].map(|shift| 0x7f01_fe80u32.rotate_left(byte) & !(255 << shift) | byte << shift)
        }) {
            assert_eq!(
                numbers(E4m3::widen::<Bf16>(word, Family::Sm80)),
                numbers(E4m3::widen::<Bf16>(word, Family::Sm90))
            );
        }
    }

    #[test]
    fn slow_rounding_gives_the_instruction_s_bits() {
        for top in 0..=0xffff {
            let entry = |index: usize| f32::from_bits(top << 16 | [0, 1, 0x8000, 0xffff][index]);
            assert_eq!(E4m3::round_slowly(entry), E4m3::round(entry), "{top:#x}");
        }
    }
}
