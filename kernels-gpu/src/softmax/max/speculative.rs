//! Speculation: most blocks of keys take their exponentials under the row max that they find, and keep their scores.
//!
//! Looking at P afterwards takes a half or a quarter of the instructions of a maximum, and the exponentials wait for
//! nothing. If P has reached the [conditional](super::conditional) policy's limit, the warp updates its row maxes by
//! that policy and takes the exponentials again. A *checked* block updates them first. Both ways give the same bits, so
//! which blocks are checked changes only the speed.

use super::conditional::limit;
use crate::arch::Format;
use crate::config::{Config, RowSum};
use crate::softmax::Probabilities;
use crate::tile::Storage;

/// A second try costs about as much as several checks. Each rise of a row max counts for this many blocks, and what is
/// counted beyond one rise is checked. In e4m3 rises are common, and a check is a larger part of a block.
const fn blocks_per_rise<C: Config>() -> i32 {
    if C::IS_FP8 { 3 } else { 12 }
}
const MOST_RISES: i32 = 3;

/// Which of a tile's blocks a warp checks. Blocks are visited in falling order.
pub struct Speculation {
    /// The next block that is checked, or -1.
    next_check: i32,
    /// The block at which the rises so far are forgotten.
    horizon: i32,
}

impl Speculation {
    /// After a tile's first `block`, which is always checked. It counts as a rise, since an early rise foretells more.
    #[inline]
    pub fn new<C: Config>(block: u32, next_check: i32) -> Self {
        Self { next_check, horizon: block as i32 - blocks_per_rise::<C>() }
    }

    #[inline]
    pub fn checks(&self, block: u32) -> bool {
        block as i32 <= self.next_check
    }

    /// Looks ahead from a block that was checked or tried twice. `required` is the next one that must be checked.
    #[inline]
    pub fn plan<C: Config>(&mut self, block: u32, has_risen: bool, required: i32) {
        let block = block as i32;
        let per_rise = blocks_per_rise::<C>();
        let extended = (self.horizon.min(block) - per_rise).max(block - MOST_RISES * per_rise);
        self.horizon = if has_risen { extended } else { self.horizon };
        self.next_check = if self.horizon < block - per_rise { block } else { required };
    }

    /// Whether this lane's P may need a row max to rise, or holds a NaN.
    #[inline]
    pub fn fails<C: Config>(p: &Probabilities<C>) -> bool {
        // Instructions on pairs of 16 bits would do for f16, but ptxas then copies all of P for wgmma.
        let larger = |a: f32, b: f32| f32::from_bits(a.to_bits().max(b.to_bits()));
        let reaches_limit = |[upper, lower]: [f32; 2]| larger(upper, lower).to_bits() >= limit::<C>().to_bits();
        match (C::VARIANT.row_sum, C::Element::FORMAT) {
            (RowSum::Rounded, _) => reaches_limit(p.sums),
            // P is not negative, so it orders as integers, of which Hopper compares three at once.
            (_, Format::F16) => reaches_limit(p.unrounded.reduce(larger)),
            // The exponent's top bit is set from 2 on.
            (_, Format::Bf16) => p.operand.or_words(|word| word) & 0x4000_4000 != 0,
            // Only 448 and the NaN carry into the sign.
            (_, Format::E4m3) => p.operand.or_words(|word| word.wrapping_add(0x0202_0202)) & 0x8080_8080 != 0,
        }
    }
}
