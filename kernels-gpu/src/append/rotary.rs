//! Rotary embedding. A pair of columns `(x, y)` becomes `(x cos - y sin, y cos + x sin)`.

use crate::arch;
use crate::tensor::Tensor;
use crate::tile::Element;

/// The tables of rotary embedding: `dim / 2` numbers for each position.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Rotary {
    pub cos: Tensor,
    pub sin: Tensor,
    /// At least 1.
    pub positions: u32,
    /// The columns that rotate: an even number, or 0 for no embedding.
    pub dim: u32,
    /// Whether column `2t` pairs with `2t + 1`, or else `t` with `t + dim / 2`.
    pub is_interleaved: u32,
    /// 1 if each query has a position of its own, or 0 if all take the first new key's.
    pub query_step: u32,
    /// 1 if the tables hold f32, and 0 if the inputs' type.
    pub is_f32: u32,
}

/// What rotates 8 adjacent columns of every head of a token.
#[derive(Default)]
pub struct Angles {
    first: u32,
    cos: [f32; 8],
    /// With the sign that each column's partner gets.
    sin: [f32; 8],
}

impl Rotary {
    /// A column's place in the tables, its partner, and whether it is its pair's first. One that does not rotate counts
    /// as the last that does.
    #[inline]
    fn pair_of(&self, column: u32) -> (u32, u32, bool) {
        let (column, half) = (column.min(self.dim - 1), self.dim / 2);
        match (self.is_interleaved != 0, column < half) {
            (true, _) => (column / 2, column ^ 1, column.is_multiple_of(2)),
            (false, true) => (column, column + half, true),
            (false, false) => (column - half, column - half, false),
        }
    }
}

impl Angles {
    /// Those of the columns from `first`. A position past the tables takes their last row.
    ///
    /// # Safety
    /// The tables exist, and are readable.
    #[inline]
    pub unsafe fn of<E: Element>(rotary: &Rotary, position: u32, first: u32) -> Self {
        let number = |table: &Tensor, place: u32| {
            let row = table.row(0, position.min(rotary.positions - 1), 0);
            match rotary.is_f32 {
                0 => E::unpack(arch::load_global_u16(row + 2 * place as u64))[0],
                _ => f32::from_bits(arch::load_global(row + 4 * place as u64)),
            }
        };
        let mut angles = Self { first, ..Self::default() };
        for i in 0..8 {
            let (place, _, is_first) = rotary.pair_of(first + i as u32);
            angles.cos[i] = number(&rotary.cos, place);
            angles.sin[i] = number(&rotary.sin, place) * if is_first { -1.0 } else { 1.0 };
        }
        angles
    }

    /// Rotates `words`, which are these columns of the vector at `row`.
    ///
    /// # Safety
    /// The vector is readable.
    #[inline]
    pub unsafe fn rotate<E: Element>(&self, rotary: &Rotary, words: [u32; 4], row: u64) -> [u32; 4] {
        core::array::from_fn(|word| {
            let [low, high] = [2 * word, 2 * word + 1].map(|i| {
                let partner = arch::load_global_u16(row + 2 * rotary.pair_of(self.first + i as u32).1 as u64);
                arch::fma(E::unpack(words[word])[i % 2], self.cos[i], E::unpack(partner)[0] * self.sin[i])
            });
            if self.first + 2 * (word as u32) < rotary.dim { E::pack(low, high) } else { words[word] }
        })
    }
}
