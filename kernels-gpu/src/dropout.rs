//! Dropout, from the counter-based generator Philox-2x32-10 (Salmon et al., 2011).
//!
//! Whether an entry of P is kept depends on the seed, the offset, the sequence, the head, the query and the key, and on
//! nothing else. One call of the generator gives 16 bits to each entry of two queries by two keys. Whichever way the
//! fragments lie, two lanes hold those four entries, so they take half of the calls each.

use crate::arch;
use crate::tile::{Accumulator, Extent, column, lane};
use crate::work::Rows;
use core::hint::select_unpredictable;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Dropout {
    /// The address of the 64-bit seed and offset, or 0 for no dropout.
    state: u64,
    /// An entry whose 16 bits are less is dropped.
    threshold: u32,
    /// The factor on the entries that are kept.
    pub(crate) keep_scale: f32,
}

/// One bit for each entry of an accumulator of up to 128 columns.
#[derive(Clone, Copy)]
pub(crate) struct DropoutMask(u64);

impl Dropout {
    /// Drops with a `probability` from 0 to under 1.
    pub fn new(probability: f32, state: u64) -> Self {
        Self { state, threshold: (probability * 65536.0 + 0.5) as u32, keep_scale: 1.0 / (1.0 - probability) }
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.state != 0
    }

    /// The dropout mask for a query `head`, and the columns from `start`, which is even. The rows are queries and the
    /// columns keys, or the other way round if `TRANSPOSED`.
    ///
    /// # Safety
    /// The warp is converged, the rows' tile holds one head, and the state is readable.
    #[inline]
    pub(crate) unsafe fn draw<W: Extent, const TRANSPOSED: bool>(
        &self,
        rows: &Rows,
        head: u32,
        start: u32,
    ) -> DropoutMask {
        let [seed_low, seed_high, offset_low, offset_high] =
            [0, 4, 8, 12].map(|byte| arch::load_global(self.state + byte));
        let [a, b] = philox([offset_low, offset_high], seed_low);
        let key = philox([a ^ rows.tile.sequence.batch, b ^ head], seed_high)[0];
        // Of the two lanes, the one with even tokens draws for both rows 0, and the other for both rows 1.
        let row = arch::opaque(lane()) / 4;
        let own = (rows.tile.token + rows.first + row + row % 2 * 8) / 2;
        // A real loop, which keeps the code small and takes few registers.
        let (mut j, mut drawn) = (arch::opaque(W::N as u32 / 8), 0u64);
        while j > 0 {
            j -= 2;
            let [low, high] = [j, j + 1].map(|j| {
                let pair = (start + 8 * j + column()) / 2;
                // The word is the query's, and its half the key's.
                let [even, odd] = philox(if TRANSPOSED { [pair, own] } else { [own, pair] }, key);
                let [a, b, c, d] =
                    [even & 0xffff, even >> 16, odd & 0xffff, odd >> 16].map(|draw| (draw >= self.threshold) as u32);
                if TRANSPOSED { a | c << 1 | b << 2 | d << 3 } else { a | b << 1 | c << 2 | d << 3 }
            });
            drawn = drawn << 8 | (high << 4 | low) as u64;
        }
        let [low, high] = [drawn as u32, (drawn >> 32) as u32].map(|drawn| {
            const EVEN_TOKEN: u32 = 0x3333_3333;
            let other = arch::shuffle_xor(drawn, 4);
            let [row_0, row_1] = select_unpredictable(row % 2 == 1, [other >> 2, drawn], [drawn, other << 2]);
            row_0 & EVEN_TOKEN | row_1 & !EVEN_TOKEN
        });
        DropoutMask((high as u64) << 32 | low as u64)
    }
}

impl DropoutMask {
    pub const ALL: Self = Self(u64::MAX);

    /// Zeroes the entries that are dropped, and multiplies the others by `keep_scale`.
    #[inline]
    pub fn apply<W: Extent>(self, entries: &mut Accumulator<W>, keep_scale: f32) {
        let bit = |row: usize, offset: usize| offset / 8 * 4 + 2 * row + offset % 2;
        entries.update(
            |entry, row, offset| if self.0 >> (bit(row, offset) % 64) & 1 != 0 { entry * keep_scale } else { 0.0 },
        );
    }
}

#[inline]
fn philox(mut counter: [u32; 2], key: u32) -> [u32; 2] {
    for round in 0..10u32 {
        let product = counter[0] as u64 * 0xd256_d193;
        counter =
            [(product >> 32) as u32 ^ key.wrapping_add(round.wrapping_mul(0x9e37_79b9)) ^ counter[1], product as u32];
    }
    counter
}

#[cfg(test)]
mod tests {
    use super::philox;

    #[test]
    fn gives_the_published_answers() {
        assert_eq!(philox([0, 0], 0), [0xff1d_ae59, 0x6cd1_0df2]);
        assert_eq!(philox([0x243f_6a88, 0x85a3_08d3], 0x1319_8a2e), [0xdd7c_e038, 0xf62a_4c12]);
    }
}
