//! Tiles of 16 rows in a warp's registers, in the tensor cores' layout.
//!
//! A tile is a list of 16x8 *fragments*. Of each, lane `4g + t` holds columns `2t` and `2t + 1` of rows `g` and `g + 8`;
//! the methods here call those rows 0 and 1.

use super::{Element, Storage, lane};
use crate::arch;
use core::marker::PhantomData;

/// A number of rows or columns, as a type, so that a product of mismatched tiles does not compile.
pub trait Extent: Copy {
    const N: usize;
    /// One `T` for every 8 columns.
    type PerFragment<T: Copy>: Copy + AsRef<[T]> + AsMut<[T]>;

    fn repeat<T: Copy>(value: T) -> Self::PerFragment<T>;
}

/// The extent `COUNT`.
#[derive(Clone, Copy)]
pub struct N<const COUNT: usize>;

/// Half of an extent, for a part of a tile in shared memory.
#[derive(Clone, Copy)]
pub struct Half<W>(W);

impl<W: Extent> Extent for Half<W> {
    const N: usize = W::N / 2;
    type PerFragment<T: Copy> = W::PerFragment<T>;

    #[inline]
    fn repeat<T: Copy>(value: T) -> Self::PerFragment<T> {
        W::repeat(value)
    }
}

macro_rules! extents {
    ($($count:literal)*) => {$(
        impl Extent for N<$count> {
            const N: usize = $count;
            type PerFragment<T: Copy> = [T; $count / 8];

            #[inline]
            fn repeat<T: Copy>(value: T) -> Self::PerFragment<T> {
                [value; $count / 8]
            }
        }
    )*};
}
extents!(8 16 32 48 64 80 96 112 128 144 160 176 192 256 512);

/// The first column of a fragment that this lane holds.
#[inline]
pub fn column() -> u32 {
    arch::opaque(lane()) % 4 * 2
}

/// Combines the values of the four lanes that hold one row; each gets the result.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn across_row(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let pair = combine(value, f32::from_bits(arch::shuffle_xor(value.to_bits(), 1)));
    combine(pair, f32::from_bits(arch::shuffle_xor(pair.to_bits(), 2)))
}

/// 16 rows by `W` columns of f32.
#[derive(Clone, Copy)]
pub struct Accumulator<W: Extent>(W::PerFragment<[f32; 4]>);

impl<W: Extent> Accumulator<W> {
    #[inline]
    pub fn zero() -> Self {
        Self(W::repeat([0.0; 4]))
    }

    #[inline]
    pub fn fragments(&self) -> &[[f32; 4]] {
        self.0.as_ref()
    }

    #[inline]
    pub fn fragments_mut(&mut self) -> &mut [[f32; 4]] {
        self.0.as_mut()
    }

    /// Replaces each entry by `f(entry, row, offset)`; its column is `offset + column()`.
    #[inline]
    pub fn update(&mut self, mut f: impl FnMut(f32, usize, usize) -> f32) {
        for j in 0..W::N / 8 {
            for i in 0..4 {
                let entry = &mut self.fragments_mut()[j][i];
                *entry = f(*entry, i / 2, 8 * j + i % 2);
            }
        }
    }

    /// The entry that [`Self::update`] passes with this `row` and `offset`.
    #[inline]
    pub fn entry_mut(&mut self, row: usize, offset: usize) -> &mut f32 {
        &mut self.fragments_mut()[offset / 8][2 * row + offset % 2]
    }

    /// The `index`th run of `P` columns.
    #[inline]
    pub fn part<P: Extent>(&self, index: usize) -> Accumulator<P> {
        let mut part = Accumulator::zero();
        part.update(|_, row, offset| self.fragments()[(index * P::N + offset) / 8][2 * row + offset % 2]);
        part
    }

    /// Combines this lane's entries of each row, in two chains a row so that the instructions overlap.
    #[inline]
    pub fn reduce(&self, combine: impl Fn(f32, f32) -> f32) -> [f32; 2] {
        let mut chains = self.fragments()[0];
        for j in 1..W::N / 8 {
            for i in 0..4 {
                chains[i] = combine(chains[i], self.fragments()[j][i]);
            }
        }
        [combine(chains[0], chains[1]), combine(chains[2], chains[3])]
    }

    #[inline]
    pub fn scale_rows(&mut self, factors: [f32; 2]) {
        self.update(|entry, row, _| entry * factors[row]);
    }

    /// Rounds to `E`.
    #[inline]
    pub fn narrow<E: Storage>(&self) -> Operand<E, W> {
        let (mut operand, joined) = (Operand::zero(), Operand::<E, W>::JOINED);
        for j in 0..W::N / 8 / joined {
            operand.pairs_mut()[j] =
                [0, 1].map(|row| E::round(|i| self.fragments()[joined * j + i / 2][2 * row + i % 2]));
        }
        operand
    }

    /// Rounds to `E`, with 0 for each negative entry.
    #[inline]
    pub fn narrow_relu<E: Element>(&self) -> Operand<E, W> {
        let mut operand = Operand::zero();
        for j in 0..W::N / 8 {
            let [a, b, c, d] = self.fragments()[j];
            operand.pairs_mut()[j] = [E::pack_relu(a, b), E::pack_relu(c, d)];
        }
        operand
    }
}

/// 16 rows by `W` columns of `E`: the left operand of a product.
///
/// In 8 bits a word joins a lane's entries of two fragments, and half of the words are unused. The tensor cores take a
/// word's entries for adjacent columns, so a narrowed [`Accumulator`] needs a right operand in [`joined_order`].
#[derive(Clone, Copy)]
pub struct Operand<E: Storage, W: Extent>(W::PerFragment<[u32; 2]>, PhantomData<E>);

/// Which of 16 columns stands at a `place` of an 8-bit [`Operand`] that was narrowed.
#[inline]
pub const fn joined_order(place: usize) -> usize {
    place % 4 / 2 * 8 + place / 4 * 2 + place % 2
}

impl<E: Storage, W: Extent> Operand<E, W> {
    /// The fragments in a word.
    const JOINED: usize = 2 / E::BYTES as usize;
    /// The instructions of a product, which take 32 bytes of each row.
    pub const STEPS: usize = W::N / 16 / Self::JOINED;

    #[inline]
    pub fn zero() -> Self {
        Self(W::repeat([0; 2]), PhantomData)
    }

    /// The same bits.
    #[inline]
    pub fn cast<T: Storage>(self) -> Operand<T, W> {
        Operand(self.0, PhantomData)
    }

    /// The inverse of [`Self::step`].
    #[inline]
    pub fn from_steps(step: impl Fn(usize) -> [u32; 4]) -> Self {
        let mut operand = Self::zero();
        for index in 0..Self::STEPS {
            let [a, b, c, d] = step(index);
            operand.pairs_mut()[2 * index] = [a, b];
            operand.pairs_mut()[2 * index + 1] = [c, d];
        }
        operand
    }

    /// Of each fragment, the word for row 0 and the word for row 1.
    #[inline]
    pub fn pairs(&self) -> &[[u32; 2]] {
        self.0.as_ref()
    }

    #[inline]
    pub fn pairs_mut(&mut self) -> &mut [[u32; 2]] {
        self.0.as_mut()
    }

    /// The same numbers in f32.
    #[inline]
    pub fn widen(&self) -> Accumulator<W> {
        let mut wide = Accumulator::zero();
        wide.update(|_, row, offset| {
            let j = offset / 8;
            E::entry(self.pairs()[j / Self::JOINED][row], j % Self::JOINED * 2 + offset % 2)
        });
        wide
    }

    /// Replaces this lane's rows by zeros, unless they are `kept`.
    #[inline]
    pub fn keep_rows(&mut self, kept: [bool; 2]) {
        for pair in self.pairs_mut() {
            *pair = [0, 1].map(|row| if kept[row] { pair[row] } else { 0 });
        }
    }

    /// The bitwise or of `f(word)` over this lane's words.
    #[inline]
    pub fn or_words(&self, f: impl Fn(u32) -> u32) -> u32 {
        let mut chains = [0; 2];
        for j in 0..2 * Self::STEPS {
            chains[j % 2] |= f(self.pairs()[j][0]) | f(self.pairs()[j][1]);
        }
        chains[0] | chains[1]
    }

    /// The `step`th 32 bytes of the rows, as one instruction takes them.
    #[inline]
    pub fn step(&self, step: usize) -> [u32; 4] {
        let (left, right) = (self.pairs()[2 * step], self.pairs()[2 * step + 1]);
        [left[0], left[1], right[0], right[1]]
    }
}

/// Transposes the 16x16 square of 16-bit numbers that one [step](Operand::step) of an operand holds.
///
/// # Safety
/// The warp is converged.
#[inline]
pub unsafe fn transpose_square([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    [a, c, b, d].map(|pair| arch::movmatrix(pair))
}
