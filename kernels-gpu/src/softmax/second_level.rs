//! A second level of accumulation, for e4m3.
//!
//! wgmma keeps 14 bits of an 8-bit product's sum and cuts off the rest. A sum of `n` like terms so loses `n / 45000` of
//! itself, and at last stops growing. After each *stretch* of keys, the accumulators are therefore added to a sum in
//! shared memory, and go on with what its rounding left out (Kahan's summation). That sum is in bf16, which halves both its room
//! and the instructions; it is off by about one rounding, however many stretches there are.

use super::{Output, Softmax};
use crate::arch;
use crate::config::Config;
use crate::tile::{Accumulator, Bf16, Element, Extent, Storage, column};
use core::marker::PhantomData;
use core::ops::Range;

/// The most keys in a stretch.
const STRETCH: usize = 1024;
/// Of a pair of bf16.
const SIGNS: u32 = 0x8000_8000;

/// One thread's part of the reserve: weighted values in bf16, and the references under which they were weighted.
pub struct SecondLevel<C> {
    address: u32,
    thread: u32,
    config: PhantomData<C>,
}

impl<C: Config> SecondLevel<C> {
    const THREADS: u32 = 32 * C::VARIANT.warps;
    /// A thread moves two fragments at a time.
    const PAIRS: usize = C::ValueDim::N / 16;
    const BLOCKS: u32 = (STRETCH / C::Keys::N) as u32;
    pub const BYTES: u32 = if C::IS_FP8 { (16 * Self::PAIRS as u32 + 2) * Self::THREADS } else { 0 };

    /// The part of the reserve at `address` that belongs to one of the attending threads.
    #[inline]
    pub fn at(address: u32, thread: u32) -> Self {
        Self { address, thread, config: PhantomData }
    }

    /// Whether a block is the first that is visited of its stretch.
    #[inline]
    pub fn is_due(block: u32) -> bool {
        C::IS_FP8 && (block + 1).is_multiple_of(Self::BLOCKS)
    }

    /// The lowest block of a block's stretch.
    #[inline]
    pub fn stretch_of(block: u32) -> u32 {
        if C::IS_FP8 { block / Self::BLOCKS * Self::BLOCKS } else { 0 }
    }

    /// Whether visiting these blocks, of which there are some, leaves something in the reserve.
    #[inline]
    pub fn is_used(blocks: Range<u32>) -> bool {
        C::IS_FP8 && blocks.start / Self::BLOCKS != (blocks.end - 1) / Self::BLOCKS
    }

    /// Takes nearly all of `output`, and gives its sums to `softmax`.
    ///
    /// # Safety
    /// The warp is converged, and has settled this tile before if the reserve `is_used`.
    #[inline]
    pub unsafe fn settle(&self, output: &mut Output<C>, softmax: &mut Softmax<C>, is_used: bool) {
        let factors = if is_used { self.factors(softmax) } else { [0.0; 2] }.map(|factor| Bf16::pack(factor, factor));
        for pair in 0..Self::PAIRS {
            let held = arch::load_shared_x4_if(self.values(pair), is_used);
            let sums = core::array::from_fn(|word| {
                let (entries, factor) = (Self::entries(&mut output.values, pair, word), factors[word % 2]);
                let addend = Bf16::pack(entries[0], entries[1]);
                let sum = arch::fma_bf16(held[word], factor, addend);
                let added = arch::fma_bf16(held[word], factor ^ SIGNS, sum);
                let rest = arch::fma_bf16(added, Bf16::ONES ^ SIGNS, addend);
                // The low half changes the high one by less than its own last place, so it needs no clearing.
                entries.copy_from_slice(&[rest << 16, rest].map(f32::from_bits));
                sum
            });
            arch::store_shared_x4(self.values(pair), sums);
        }
        arch::sync_warp();
        arch::store_shared_x2(self.references(), softmax.reference.map(f32::to_bits), column() == 0);
        arch::sync_warp();
        if Output::<C>::HAS_SUMS {
            softmax.sum = [0, 1].map(|row| arch::fma(output.sum(row), 0.25, softmax.sum[row]));
            output.sums = Accumulator::zero();
        }
    }

    /// Gives the weighted values back.
    ///
    /// # Safety
    /// The warp has settled this tile.
    #[inline]
    pub unsafe fn repay(&self, output: &mut Output<C>, softmax: &Softmax<C>) {
        let factors = self.factors(softmax);
        for pair in 0..Self::PAIRS {
            let held = arch::load_shared_x4(self.values(pair));
            for word in 0..4 {
                let entries = Self::entries(&mut output.values, pair, word);
                (0..2).for_each(|i| entries[i] = arch::fma(Bf16::unpack(held[word])[i], factors[word % 2], entries[i]));
            }
        }
    }

    /// What follows the references' moves since the last settlement.
    #[inline]
    unsafe fn factors(&self, softmax: &Softmax<C>) -> [f32; 2] {
        let then = arch::load_shared_x2(self.references()).map(f32::from_bits);
        [0, 1].map(|row| arch::exp2(then[row] - softmax.reference[row]))
    }

    /// The two entries that one of a pair's four words stands for.
    #[inline]
    fn entries(values: &mut Accumulator<C::ValueDim>, pair: usize, word: usize) -> &mut [f32] {
        &mut values.fragments_mut()[2 * pair + word / 2][word % 2 * 2..][..2]
    }

    #[inline]
    fn values(&self, pair: usize) -> u32 {
        self.address + 16 * (pair as u32 * Self::THREADS + self.thread)
    }

    /// Four lanes share them.
    #[inline]
    fn references(&self) -> u32 {
        self.address + 16 * Self::PAIRS as u32 * Self::THREADS + self.thread / 4 * 8
    }
}
