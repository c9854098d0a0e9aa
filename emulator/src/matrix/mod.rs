//! The operands and results of the tensor cores, and how a warp's lanes hold them.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod sum;

use std::array::from_fn;

pub(crate) use sum::{Left, Right, Word, multiply_add};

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
}

/// 16 x 8 accumulators, row by row: lane `l` owns pairs `l` and `32 + l`.
pub(crate) type Tile = [[f32; 8]; 16];

/// Gathers the words of a left operand from the first four registers of each lane.
#[inline(always)]
pub(crate) fn left_from_registers(lanes: &[[u32; 6]; 32]) -> [[u32; 8]; 16] {
    let mut words = [[0; 8]; 16];
    for (row, quad) in lanes.as_chunks::<4>().0.iter().enumerate() {
        for register in 0..4 {
            words[row + register % 2 * 8].as_chunks_mut::<4>().0[register / 2] = from_fn(|k| quad[k][register]);
        }
    }
    words
}

/// Gathers the words of a right operand from the last two registers of each lane.
#[inline(always)]
pub(crate) fn right_from_registers(lanes: &[[u32; 6]; 32]) -> [[u32; 8]; 8] {
    let mut words = [[0; 8]; 8];
    for (lane, registers) in lanes.iter().enumerate() {
        (words[lane % 4][lane / 4], words[4 + lane % 4][lane / 4]) = (registers[4], registers[5]);
    }
    words
}

/// The four accumulators of `lane` in a tile.
#[inline(always)]
pub(crate) fn fragment(tile: &Tile, lane: usize) -> [f32; 4] {
    let (flat, at) = (tile.as_flattened(), lane * 2);
    [flat[at], flat[at + 1], flat[64 + at], flat[65 + at]]
}

/// Sets the four accumulators of `lane`. Other lanes may not have taken their last results yet, and keep them.
#[inline(always)]
pub(crate) fn set_fragment(tile: &mut Tile, lane: usize, values: [f32; 4]) {
    let (flat, at) = (tile.as_flattened_mut(), lane * 2);
    [flat[at], flat[at + 1], flat[64 + at], flat[65 + at]] = values;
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
}
