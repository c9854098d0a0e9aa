//! Dropout, from the counter-based generator Philox-2x32 (Salmon et al., 2011).
//!
//! Whether an entry of P is kept depends on the seed, the offset, the sequence, the head, the query and the key, and on
//! nothing else. One call of the generator serves the eight entries that a lane holds of a square of 16 queries by 16
//! keys. Each gets 7 bits, which it compares with a threshold. The call rounds that threshold up or down at random, so
//! that the chance of each entry still has 16 bits.

use crate::arch;
use crate::tile::{Extent, Operand, Storage, lane};
use crate::work::Rows;
use core::hint::select_unpredictable;

/// The generator's authors know of no statistical flaw from 6 rounds on.
const ROUNDS: u32 = 7;
/// The state after so many rounds decides which way a call rounds its threshold.
const DITHER_ROUNDS: u32 = 3;
const EACH_BYTE: u32 = 0x0101_0101;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    /// The address of the 64-bit seed and offset, or 0 for no dropout.
    state: u64,
    /// In each byte, 128 less the threshold when that is rounded down.
    complements: u32,
    /// The chance of rounding up, times 2^32.
    fraction: u32,
    /// The factor on the entries that are kept.
    pub keep_scale: f32,
}

impl Dropout {
    pub const OFF: Self = Self { state: 0, complements: 0, fraction: 0, keep_scale: 1.0 };

    /// Drops with a `probability` from 0 to under 1.
    pub fn new(probability: f32, state: u64) -> Self {
        let threshold = (probability * 65536.0 + 0.5) as u32;
        let complements = (128 - (threshold >> 9)) * EACH_BYTE;
        Self { state, complements, fraction: threshold << 23, keep_scale: 1.0 / (1.0 - probability) }
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.state != 0
    }

    /// Where the mask of some rows of a query `head` comes from.
    ///
    /// # Safety
    /// The rows' tile holds one head, and the state is readable.
    #[inline]
    pub(crate) unsafe fn source(&self, rows: &Rows, head: u32) -> Source {
        let [seed_low, seed_high, offset_low, offset_high] =
            [0, 4, 8, 12].map(|byte| arch::load_global(self.state + byte));
        let [a, b] = philox([offset_low, offset_high], seed_low, 0..ROUNDS);
        let key = philox([a ^ rows.tile.sequence.batch, b], seed_high, 0..ROUNDS)[0];
        Source { key: key.wrapping_add(head), row: rows.tile.token + rows.first }
    }

    /// The mask for the columns from `start`, a multiple of 16. The rows are queries and the columns keys, or the other
    /// way round if `is_transposed`.
    #[inline]
    pub(crate) fn mask(&self, Source { key, row }: Source, start: u32, is_transposed: bool) -> DropoutMask {
        let ([first_query, first_key], lane) =
            (if is_transposed { [start, row] } else { [row, start] }, arch::opaque(lane()));
        DropoutMask {
            dropout: *self,
            key,
            counter: [first_query / 2 + lane / 4, first_key / 4 + lane % 4],
            is_transposed,
        }
    }
}

/// The generator's key for one head of one sequence, and a fragment's first row. The next head has the next key.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub key: u32,
    pub row: u32,
}

/// Which entries of a fragment's rows are kept. They are drawn as they are used, by the whole warp, converged.
#[derive(Clone, Copy)]
pub(crate) struct DropoutMask {
    dropout: Dropout,
    key: u32,
    /// That of the first square.
    counter: [u32; 2],
    is_transposed: bool,
}

impl DropoutMask {
    /// Zeroes the entries of P that are dropped. The rows are queries.
    ///
    /// # Safety
    /// See the type.
    #[inline]
    pub unsafe fn apply<E: Storage, W: Extent>(&self, p: &mut Operand<E, W>) {
        for square in 0..W::N / 16 {
            let flags = self.draw(square);
            for (half, row) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                p.pairs_mut()[2 * square + half][row] &= arch::permute(flags[row], 0, 0xaa88 + 0x1111 * half as u32);
            }
        }
    }

    /// Calls `f(row, offset, kept)` for each entry, as [`Accumulator::update`](crate::tile::Accumulator::update) names them. `kept` is all ones or 0.
    ///
    /// # Safety
    /// See the type.
    #[inline]
    pub unsafe fn for_each<W: Extent>(&self, mut f: impl FnMut(usize, usize, u32)) {
        for square in 0..W::N / 16 {
            let flags = self.draw(square);
            for (half, row, odd) in (0..8).map(|index| (index / 4, index / 2 % 2, index % 2)) {
                let (word, byte) = if self.is_transposed { (half, 2 * odd + row) } else { (row, 2 * odd + half) };
                f(row, 16 * square + 8 * half + odd, arch::permute(flags[word], 0, 0x8888 + 0x1111 * byte as u32));
            }
        }
    }

    /// The highest bit of a byte says that an entry is kept. The word tells the square's two halves of queries apart,
    /// the byte's parity its halves of keys, and the half of the word a lane's two adjacent columns.
    #[inline]
    unsafe fn draw(&self, square: usize) -> [u32; 2] {
        let [queries, keys] = if self.is_transposed { [square as u32, 0] } else { [0, square as u32] };
        let early = philox([self.counter[0] + 8 * queries, self.counter[1] + 4 * keys], self.key, 0..DITHER_ROUNDS);
        let Dropout { complements, fraction, .. } = self.dropout;
        let complements = select_unpredictable(early[0] < fraction, complements.wrapping_sub(EACH_BYTE), complements);
        let flags = philox(early, self.key, DITHER_ROUNDS..ROUNDS).map(|word| (word & (127 * EACH_BYTE)) + complements);
        if self.is_transposed { flags.map(|word| arch::movmatrix(word)) } else { flags }
    }
}

/// Zeroes an entry unless it is `kept`.
#[inline]
pub(crate) fn zero_unless(entry: &mut f32, kept: u32) {
    *entry = f32::from_bits(entry.to_bits() & kept);
}

/// Makes an entry negative unless it is `kept`.
#[inline]
pub(crate) fn negate_unless(entry: &mut f32, kept: u32) {
    *entry = f32::from_bits(arch::or_unless(entry.to_bits(), 1 << 31, kept));
}

#[inline]
fn philox(mut counter: [u32; 2], key: u32, rounds: core::ops::Range<u32>) -> [u32; 2] {
    for round in rounds {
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
        assert_eq!(philox([0, 0], 0, 0..10), [0xff1d_ae59, 0x6cd1_0df2]);
        assert_eq!(philox([0x243f_6a88, 0x85a3_08d3], 0x1319_8a2e, 0..10), [0xdd7c_e038, 0xf62a_4c12]);
    }
}
