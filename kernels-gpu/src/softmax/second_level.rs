//! A second level of accumulation, for long sums.
//!
//! The tensor cores cut off what a product has below the last bits of its accumulator: they keep 14 bits in e4m3, and
//! about 25 otherwise. A long sum so drifts low, and at last stops growing. After each *flush interval* the output is
//! therefore added to a second sum in bf16, and goes on with what that rounding left out (Kahan's summation). In e4m3,
//! which flushes often, the second sum is in shared memory. Otherwise the output tensor, or a split's room, holds it.

use super::{Output, Softmax};
use crate::arch;
use crate::config::Config;
use crate::mask::KeyBlocks;
use crate::tile::{Accumulator, Bf16, Element, Extent, FLUSH_INTERVAL, GlobalRows, Storage, across_row, any, column};
use core::marker::PhantomData;

/// The most keys in a flush interval of e4m3.
const FP8_INTERVAL: usize = 1024;
/// Of a pair of bf16.
const SIGNS: u32 = 0x8000_8000;

/// One thread's part of one fragment's second level. Shared memory holds the row maxes of the last flush.
pub struct SecondLevel<C> {
    address: u32,
    /// Counted through all fragments of the tile.
    thread: u32,
    zero: u32,
    config: PhantomData<C>,
}

impl<C: Config> SecondLevel<C> {
    /// Whether the row sums are in an accumulator of wgmma, and so must be flushed too.
    pub(super) const TAKES_SUMS: bool = Output::<C>::HAS_SUMS && C::IS_HOPPER;
    const THREADS: u32 = 2 * C::VARIANT.queries() as u32;
    /// In shared memory, a thread moves two fragments at a time.
    const PAIRS: usize = if C::IS_FP8 { C::ValueDim::N / 16 } else { 0 };
    const BLOCKS: u32 = (if C::IS_FP8 { FP8_INTERVAL } else { FLUSH_INTERVAL } / C::Keys::N) as u32;
    pub const BYTES: u32 = (16 * Self::PAIRS as u32 + 2) * Self::THREADS;

    /// A thread's part of the [`Self::BYTES`] of shared memory at `address`. An opaque `zero` keeps its addresses
    /// out of the main loop's registers.
    #[inline]
    pub fn at(address: u32, thread: u32, zero: u32) -> Self {
        Self { address, thread: thread + zero, zero, config: PhantomData }
    }

    /// Whether a block is the first that is visited of its interval. The output is flushed before that block's P V,
    /// unless it is the tile's first.
    #[inline]
    pub fn is_due(block: u32) -> bool {
        (block + 1).is_multiple_of(Self::BLOCKS)
    }

    /// The first block after this one that [is due](Self::is_due), or -1.
    #[inline]
    pub fn next_due(block: u32) -> i32 {
        (block / Self::BLOCKS * Self::BLOCKS) as i32 - 1
    }

    /// Whether a tile has flushed once it has visited `block`.
    #[inline]
    pub fn has_flushed(blocks: KeyBlocks, block: u32) -> bool {
        blocks.first() / Self::BLOCKS != block / Self::BLOCKS
    }

    /// Takes nearly all of `output`, and gives its row sums to `softmax`.
    ///
    /// # Safety
    /// The warp is converged, `rows` are where it keeps the second sum, and it `has_flushed` this tile before or not.
    #[inline]
    pub unsafe fn flush(&self, output: &mut Output<C>, softmax: &mut Softmax<C>, rows: GlobalRows, has_flushed: bool) {
        let factors = if has_flushed { self.factors(softmax) } else { [0.0; 2] };
        self.store_maxes(softmax);
        if C::IS_FP8 {
            self.flush_to_shared(&mut output.values, factors, has_flushed);
        } else {
            if has_flushed {
                rows.add_to(&mut output.values, factors);
            }
            rows.take_from(&mut output.values);
        }
        if Self::TAKES_SUMS {
            // Two of a row's four lanes keep its sum.
            softmax.add_to_sums([0, 1].map(|row| 0.5 * output.sum(row)));
            output.sums = Accumulator::zero();
        }
    }

    /// Gives back what the flushes took of the output and of its row sums.
    ///
    /// # Safety
    /// As [`Self::flush`], which the warp has called for this tile.
    #[inline]
    pub unsafe fn merge(&self, output: &mut Output<C>, softmax: &mut Softmax<C>, rows: GlobalRows) {
        if Self::TAKES_SUMS {
            let sums = softmax.sums().map(|share| across_row(share, |a, b| a + b));
            output.sums.update(|sum, row, _| sum + sums[row]);
            softmax.set_sums([0.0; 2]);
        }
        let factors = self.factors(softmax);
        if !C::IS_FP8 {
            return rows.add_to(&mut output.values, factors);
        }
        self.add_from_shared(&mut output.values, factors);
    }

    #[inline]
    unsafe fn add_from_shared(&self, values: &mut Accumulator<C::ValueDim>, factors: [f32; 2]) {
        for pair in 0..Self::PAIRS {
            let held = arch::load_shared_x4(self.values(pair));
            for word in 0..4 {
                let entries = Self::entries(values, pair, word);
                (0..2).for_each(|i| entries[i] = arch::fma(Bf16::unpack(held[word])[i], factors[word % 2], entries[i]));
            }
        }
    }

    /// Arithmetic in pairs of bf16 halves the instructions, and is off by about one rounding however often it runs.
    #[inline]
    unsafe fn flush_to_shared(&self, values: &mut Accumulator<C::ValueDim>, factors: [f32; 2], has_flushed: bool) {
        // The row sums get the exact factors. What rounding takes from them would add up over many flushes.
        let rounded = factors.map(|factor| Bf16::pack(factor, factor));
        let missed = [0, 1].map(|row| factors[row] - Bf16::unpack(rounded[row])[0]);
        if any((missed[0] != 0.0) | (missed[1] != 0.0)) {
            self.add_from_shared(values, missed);
        }
        for pair in 0..Self::PAIRS {
            let held = arch::load_shared_x4_if(self.values(pair), has_flushed);
            let sums = core::array::from_fn(|word| {
                let (entries, factor) = (Self::entries(values, pair, word), rounded[word % 2]);
                let addend = Bf16::pack(entries[0], entries[1]);
                let sum = arch::fma_bf16(held[word], factor, addend);
                let added = arch::fma_bf16(held[word], factor ^ SIGNS, sum);
                let rest = arch::fma_bf16(added, Bf16::ONES ^ SIGNS, addend);
                // The low half changes the high one by less than its own last place, so it needs no clearing.
                entries.copy_from_slice(&[rest << 16, rest].map(f32::from_bits));
                sum
            });
            arch::store_shared_x4(self.values(pair), sums);
            // ptxas would start more loads than there are registers for.
            if pair % 8 == 7 && pair + 1 < Self::PAIRS {
                arch::scheduling_fence(self.zero);
            }
        }
    }

    #[inline]
    unsafe fn store_maxes(&self, softmax: &Softmax<C>) {
        arch::sync_warp();
        arch::store_shared_x2(self.maxes(), softmax.maxes().map(f32::to_bits), column() == 0);
        arch::sync_warp();
    }

    /// What follows the row maxes' moves since the last flush.
    #[inline]
    unsafe fn factors(&self, softmax: &Softmax<C>) -> [f32; 2] {
        softmax.factors_from(arch::load_shared_x2(self.maxes()).map(f32::from_bits))
    }

    /// The two entries that one of a pair's four words stands for.
    #[inline]
    fn entries(values: &mut Accumulator<C::ValueDim>, pair: usize, word: usize) -> &mut [f32] {
        &mut values.fragments_mut()[2 * pair + word / 2][word % 2 * 2..][..2]
    }

    #[inline]
    fn values(&self, pair: usize) -> u32 {
        self.room() + 16 * (32 * pair as u32 + self.thread % 32)
    }

    /// In e4m3: where the warp's second sum is. It is as large as the warp's output, and free after [`Self::merge`].
    #[inline]
    pub fn room(&self) -> u32 {
        self.address + self.thread / 32 * (16 * 32 * Self::PAIRS as u32)
    }

    /// Four lanes share them.
    #[inline]
    fn maxes(&self) -> u32 {
        self.address + 16 * Self::PAIRS as u32 * Self::THREADS + self.thread / 4 * 8
    }
}
