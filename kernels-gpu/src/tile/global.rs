//! A fragment's rows in global memory.

use super::{Accumulator, Bf16, Element, Extent, Operand};
use crate::arch;

/// The most terms that a 16-bit product's accumulator takes before it is flushed. The tensor cores cut each term off
/// toward zero, which over so many costs about 2^-12 of the sum.
pub const FLUSH_INTERVAL: usize = 1 << 15;

/// This lane's two rows. Lanes exchange words so that each moves 16 adjacent bytes.
///
/// Every method needs a converged warp, a width that is a multiple of 32, and wanted rows that are aligned to 16 bytes,
/// writable and used by no other warp.
#[derive(Clone, Copy)]
pub struct GlobalRows {
    pub addresses: [u64; 2],
    /// Other rows are neither read nor written.
    pub wanted: [bool; 2],
    /// Likewise the columns from this one on.
    pub columns: u32,
    /// The thread's place in its warp.
    pub lane: u32,
}

impl GlobalRows {
    pub const SCRATCH_BYTES: u32 = 1024;

    #[inline]
    pub fn only_if(self, wanted: [bool; 2]) -> Self {
        Self { wanted: [0, 1].map(|row| self.wanted[row] & wanted[row]), ..self }
    }

    /// # Safety
    /// See the type.
    #[inline]
    pub unsafe fn store<E: Element, W: Extent>(&self, numbers: &Operand<E, W>) {
        for quartet in 0..W::N / 32 {
            for row in 0..2 {
                self.store_words(quartet, row, core::array::from_fn(|j| numbers.pairs()[4 * quartet + j][row]));
            }
        }
    }

    /// As [`Self::store`] in fewer instructions, through [`Self::SCRATCH_BYTES`] of shared memory. Those are 8 swizzled
    /// rows of a panel, of which it leaves the first 32 columns alone. Needs sm_90.
    ///
    /// # Safety
    /// See the type. Only this warp uses the other columns of the `scratch`, which is aligned to its size.
    #[inline]
    pub unsafe fn store_through<E: Element, W: Extent>(&self, numbers: &Operand<E, W>, scratch: u32) {
        // Rows that are loaded together lie four apart, so that neither way has bank conflicts.
        let place = |row: u32, chunk: u32| {
            let row = row % 2 * 4 + row / 2;
            scratch + 128 * row + 16 * ((4 + chunk) ^ row)
        };
        let (to, from) = (place(self.lane % 8, self.lane / 8), place(self.lane / 4, self.lane % 4));
        for quartet in 0..W::N / 32 {
            for row in 0..2 {
                arch::sync_warp();
                arch::stmatrix(to, core::array::from_fn(|j| numbers.pairs()[4 * quartet + j][row]));
                arch::sync_warp();
                let (address, wanted) = self.place(quartet, row);
                arch::store_global_x4(address, arch::load_shared_x4(from), wanted);
            }
        }
    }

    /// Stores `sums` in bf16, and leaves in them what that rounding misses.
    ///
    /// # Safety
    /// See the type.
    #[inline]
    pub unsafe fn take_from<W: Extent>(&self, sums: &mut Accumulator<W>) {
        for quartet in 0..W::N / 32 {
            for row in 0..2 {
                let words = core::array::from_fn(|j| {
                    let entries = &mut sums.fragments_mut()[4 * quartet + j][2 * row..][..2];
                    let word = if self.wanted[row] { Bf16::pack(entries[0], entries[1]) } else { 0 };
                    (0..2).for_each(|i| entries[i] -= Bf16::unpack(word)[i]);
                    word
                });
                self.store_words(quartet, row, words);
            }
        }
    }

    /// Adds to `sums` what [`Self::take_from`] has stored, times a factor for each row.
    ///
    /// # Safety
    /// See the type.
    #[inline]
    pub unsafe fn add_to<W: Extent>(&self, sums: &mut Accumulator<W>, factors: [f32; 2]) {
        for quartet in 0..W::N / 32 {
            // The branch also keeps ptxas from starting more loads than there are registers for.
            if 32 * quartet as u32 >= self.columns {
                break;
            }
            for row in 0..2 {
                let (address, wanted) = self.place(quartet, row);
                let words = transpose_in_row(arch::load_global_x4(address, wanted), self.lane);
                for (j, i) in (0..8).map(|index| (index / 2, index % 2)) {
                    let entry = &mut sums.fragments_mut()[4 * quartet + j][2 * row + i];
                    *entry = arch::fma(Bf16::unpack(words[j])[i], factors[row], *entry);
                }
            }
        }
    }

    /// Stores `sums` in rows of f32 that have room for a multiple of 16 columns, in an order that only
    /// [`Self::load_f32`] knows.
    ///
    /// # Safety
    /// See the type.
    #[inline]
    pub unsafe fn store_f32<W: Extent>(&self, sums: &Accumulator<W>) {
        for pair in 0..W::N / 16 {
            for row in 0..2 {
                let (address, wanted) = self.place_of_f32(pair, row);
                let words = core::array::from_fn(|i| sums.fragments()[2 * pair + i / 2][2 * row + i % 2].to_bits());
                arch::store_global_x4(address, words, wanted);
            }
        }
    }

    /// What [`Self::store_f32`] has stored, and zeros where nothing is wanted.
    ///
    /// # Safety
    /// See the type.
    #[inline]
    pub unsafe fn load_f32<W: Extent>(&self) -> Accumulator<W> {
        let mut sums = Accumulator::zero();
        for pair in 0..W::N / 16 {
            for row in 0..2 {
                let (address, wanted) = self.place_of_f32(pair, row);
                for (i, word) in arch::load_global_x4(address, wanted).into_iter().enumerate() {
                    sums.fragments_mut()[2 * pair + i / 2][2 * row + i % 2] = f32::from_bits(word);
                }
            }
        }
        sums
    }

    /// This lane's 16 bytes among the f32 of a row's `pair`th two fragments, and whether they are wanted.
    #[inline]
    fn place_of_f32(&self, pair: usize, row: usize) -> (u64, bool) {
        let address = self.addresses[row] + (16 * (self.lane % 4)) as u64 + 64 * pair as u64;
        (address, self.wanted[row] & (16 * (pair as u32) < self.columns))
    }

    #[inline]
    unsafe fn store_words(&self, quartet: usize, row: usize, words: [u32; 4]) {
        let (address, wanted) = self.place(quartet, row);
        arch::store_global_x4(address, transpose_in_row(words, self.lane), wanted);
    }

    /// This lane's 16 bytes among a row's `quartet`th 32 columns, and whether they are wanted.
    #[inline]
    fn place(&self, quartet: usize, row: usize) -> (u64, bool) {
        let first = 32 * quartet as u32 + 8 * (self.lane % 4);
        (self.addresses[row] + 2 * first as u64, self.wanted[row] & (first < self.columns))
    }
}

/// Word `j` of a row's lane `t` becomes word `t` of its lane `j`.
///
/// # Safety
/// The warp is converged.
#[inline]
unsafe fn transpose_in_row(mut words: [u32; 4], lane: u32) -> [u32; 4] {
    for (low, high) in [(0, 1), (2, 3), (0, 2), (1, 3)] {
        let distance = (high - low) as u32;
        let (a, b, upper) = (words[low], words[high], lane & distance != 0);
        let received = arch::shuffle_xor(if upper { a } else { b }, distance);
        words[low] = if upper { received } else { a };
        words[high] = if upper { b } else { received };
    }
    words
}
