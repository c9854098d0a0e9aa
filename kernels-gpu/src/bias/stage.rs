//! One fragment's bias for one block, in shared memory.
//!
//! Each warp copies its own with `cp.async`, one block ahead, so the stage needs no barrier but the warp's. It is a list
//! of *pieces* of 512 bytes, which one instruction copies: 8 queries by 64 bytes, or 16 queries by 32 bytes. The 16
//! bytes of each lane are swizzled within their row, so that a column of them covers all banks.

use super::Bias;
use crate::arch;
use crate::tile::{Accumulator, Element, Extent, column, lane};
use crate::work::{Rows, SharedRows};
use core::marker::PhantomData;

const PIECE_BYTES: u32 = 512;

/// The offset of the `index`th 16 bytes of a row, in a piece of 8 rows.
#[inline]
fn in_wide_piece(row: u32, index: u32) -> u32 {
    64 * row + 16 * (index ^ ((row & 2) | (row / 4)))
}

/// The same in a piece of 16 rows.
#[inline]
fn in_narrow_piece(row: u32, index: u32) -> u32 {
    32 * row + 16 * (index ^ (row / 4 % 2))
}

/// The stage of 16 rows by `W` columns. A block of 16 columns is too small to gain from one, and reads global memory.
///
/// Every method needs a converged warp, a bias that exists and covers the sequence, and the rows' tile still in shared
/// memory. `streamed_head` is as in [`Bias::add`].
#[derive(Clone, Copy)]
pub(crate) struct BiasStage<E, W> {
    address: u32,
    shape: PhantomData<(E, W)>,
}

impl<E: Element, W: Extent> BiasStage<E, W> {
    const IS_USED: bool = W::N > 16;

    /// The room for the stages of so many `rows`.
    pub const fn bytes(rows: usize) -> u32 {
        if Self::IS_USED { (4 * rows * W::N) as u32 } else { 0 }
    }

    /// That of the fragment from `first_row`, among the stages at an address that is a multiple of 128.
    #[inline]
    pub fn of(stages: u32, first_row: u32) -> Self {
        Self { address: stages + first_row * Self::bytes(1), shape: PhantomData }
    }

    /// A bias in 16 bits takes half the stage. `is_second` is 0 or 1.
    #[inline]
    pub fn second_half_if(self, is_second: u32) -> Self {
        Self { address: self.address + is_second * Self::bytes(8), ..self }
    }

    /// Starts copying the bias of the columns from `start`. The caller commits the copies.
    ///
    /// # Safety
    /// See the type. No earlier copy is under way.
    #[inline]
    pub unsafe fn request(self, bias: &Bias, rows: &Rows, streamed_head: Option<u32>, start: u32) {
        let cached = |to, from, valid| arch::cp_async_cached(to, from, valid);
        if !Self::IS_USED {
            return;
        }
        // Queries share a row if its stride is 0. A pass over keys may lack the registers for both kinds of copy.
        if bias.rows.row_stride == 0 || streamed_head.is_some() && W::N <= 64 {
            self.copy_with(cached, bias, rows, streamed_head, start)
        } else {
            self.copy_with(|to, from, valid| arch::cp_async(to, from, valid), bias, rows, streamed_head, start)
        }
    }

    #[inline(always)]
    unsafe fn copy_with(
        self,
        cp_async: impl Fn(u32, u64, bool),
        bias: &Bias,
        rows: &Rows,
        streamed_head: Option<u32>,
        start: u32,
    ) {
        let lane = arch::opaque(lane());
        let to = |piece: usize, within: u32| self.address + within + piece as u32 * PIECE_BYTES;
        let wide = in_wide_piece(lane / 4, lane % 4);
        // A chunk of f32 takes two lanes.
        let (key_of_f32, half) = (4 * (lane & 2), 16 * (lane % 2) as u64);
        arch::sync_warp();
        if let Some(head) = streamed_head {
            let (sequence, key) = (rows.tile.sequence.transposed(), rows.tile.token + rows.first);
            let copy = |to: u32, token: u32, key: u32, skip: u64| {
                cp_async(to, bias.chunk(bias.row(&sequence, token, head), key) + skip, token < sequence.queries)
            };
            if bias.is_f32 != 0 {
                (0..W::N / 8).for_each(|i| copy(to(i, wide), start + 8 * i as u32 + lane / 4, key + key_of_f32, half));
            } else {
                let narrow = in_narrow_piece(lane / 2, lane % 2);
                (0..W::N / 16)
                    .for_each(|i| copy(to(i, narrow), start + 16 * i as u32 + lane / 2, key + 8 * (lane % 2), 0));
            }
        } else {
            let own = rows.mine().map(|query| bias.row(&rows.tile.sequence, query.token, query.head));
            let copy = |i: usize, keys: usize, key: u32, skip: u64| {
                cp_async(to(i, wide), bias.chunk(own[i % 2], start + (i / 2 * keys) as u32 + key) + skip, true)
            };
            if bias.is_f32 != 0 {
                (0..W::N / 8).for_each(|i| copy(i, 16, key_of_f32, half));
            } else if bias.is_dense_before(start + W::N as u32) {
                let first = own.map(|row| row.address + 2 * (start + 8 * (lane % 4)) as u64);
                (0..W::N / 16).for_each(|i| cp_async(to(i, wide), first[i % 2] + i as u64 / 2 * 64, true));
            } else {
                (0..W::N / 16).for_each(|i| copy(i, 32, 8 * (lane % 4), 0));
            }
        }
    }

    /// As [`Bias::add`], for the block that was requested.
    ///
    /// # Safety
    /// See the type. Every lane has waited for its copies, and a barrier has followed.
    #[inline(always)]
    pub unsafe fn add(
        self,
        scores: &mut Accumulator<W>,
        bias: &Bias,
        rows: SharedRows,
        streamed_head: Option<impl FnOnce(&Rows) -> u32>,
        start: u32,
    ) {
        if !Self::IS_USED {
            let rows = &rows.load();
            return bias.add::<E, W>(scores, rows, streamed_head.map(|head| head(rows)), start);
        }
        let lane = arch::opaque(lane());
        let from = |piece: usize, within: u32| self.address + within + piece as u32 * PIECE_BYTES;
        let mut add = |fragment: usize, row: usize, pair: [f32; 2]| {
            for i in 0..2 {
                let score = scores.entry_mut(row, 8 * fragment + i);
                *score = arch::fma(*score, bias.factor, pair[i]);
            }
        };
        match (streamed_head.is_some(), bias.is_f32 != 0) {
            (false, false) => {
                let within = in_wide_piece(lane % 8, lane / 8);
                for piece in 0..W::N / 16 {
                    let pairs = arch::ldmatrix(from(piece, within));
                    (0..4).for_each(|i| add(piece / 2 * 4 + i, piece % 2, E::unpack(pairs[i])));
                }
            }
            (false, true) => {
                let within = [0, 2].map(|index| in_wide_piece(lane / 4, index + lane % 4 / 2) + 8 * (lane % 2));
                for (piece, i) in (0..W::N / 4).map(|index| (index / 2, index % 2)) {
                    add(piece / 2 * 2 + i, piece % 2, arch::load_shared_x2(from(piece, within[i])).map(f32::from_bits));
                }
            }
            (true, false) => {
                let within = in_narrow_piece(lane % 8 + lane / 16 * 8, lane / 8 % 2);
                for piece in 0..W::N / 16 {
                    let pairs = arch::ldmatrix_transposed(from(piece, within));
                    (0..4).for_each(|i| add(2 * piece + i / 2, i % 2, E::unpack(pairs[i])));
                }
            }
            (true, true) => {
                let within = [0, 2].map(|index| in_wide_piece(column(), index + lane / 16) + lane / 4 % 4 * 4);
                for (piece, row) in (0..W::N / 4).map(|index| (index / 2, index % 2)) {
                    add(
                        piece,
                        row,
                        [0, 64].map(|odd| f32::from_bits(arch::load_shared(from(piece, within[row] + odd)))),
                    );
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_covers_all_banks() {
        let banks = |offset: &dyn Fn(u32) -> u32| (0..8).fold(0u8, |set, row| set | 1 << (offset(row) / 16 % 8));
        for index in 0..4 {
            assert_eq!(banks(&|row| in_wide_piece(row, index)), 0xff);
            assert_eq!(banks(&|row| in_narrow_piece(row + 8 * (index / 2), index % 2)), 0xff);
        }
    }
}
