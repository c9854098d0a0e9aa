//! A *panel*: the dS, or the P, of some heads of a dense batch, in 16 bits.
//!
//! It is cut into *squares* of 16 keys by 16 queries, each laid out as a warp's registers hold it. A *row* has the
//! squares of the same keys. It leaves out those that the mask hides wholly, so a causal panel takes half the room.

use crate::arch;
use crate::divisor::divide;
use crate::mask::Window;
use crate::tile::{Extent, Operand, Storage, lane};

pub const SQUARE_BYTES: u32 = 512;

/// Where a panel is, and its shape.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Panel {
    /// 0 if nothing is stored.
    address: u64,
    /// Its first head's [number](Self::head_number).
    first_head: u32,
    /// So many query heads of each sequence go together, before the next ones of any. Only passes with a bias can have
    /// fewer than all.
    heads: u32,
    sequences: u32,
    /// The squares of a head.
    head_squares: u32,
    /// The rows of a head, and the squares that a row would have without a mask.
    rows: u32,
    columns: u32,
    /// Row `r` has the squares from `r + first` up to `r + end`, as far as they exist.
    first: i32,
    end: i32,
}

/// One row of a panel.
#[derive(Clone, Copy)]
pub(super) struct PanelRow {
    /// Its first square's place in the panel.
    pub place: u32,
    /// It has `count` squares from the `first` on.
    pub first: u32,
    pub count: u32,
}

impl Panel {
    /// The longest sequences that a panel can describe.
    pub const LONGEST: usize = 1 << 19;

    /// The shape of a panel for sequences of at most [`Self::LONGEST`] queries and keys, under the queries' `window`.
    pub fn new(queries: u32, keys: u32, heads: u32, window: Window) -> Self {
        let (rows, columns, offset) = (keys.div_ceil(16), queries.div_ceil(16), i64::from(queries) - i64::from(keys));
        let [first, end] = [offset - i64::from(window.right), offset + 31 + i64::from(window.left)]
            .map(|query| query.div_euclid(16).clamp(-i64::from(rows), columns.into()) as i32);
        let panel = Self { heads, rows, columns, first, end, ..Self::default() };
        Self { head_squares: panel.squares_before(rows), ..panel }
    }

    /// The same shape, for a batch of so many `sequences` whose heads go together in runs of so many.
    pub fn in_runs(self, heads: u32, sequences: u32) -> Self {
        Self { heads, sequences, ..self }
    }

    /// The same panel, if it holds one head's rows only from this one on.
    pub fn starting_at_row(self, row: u32) -> Self {
        Self {
            address: self.address.wrapping_sub(u64::from(self.squares_before(row)) * u64::from(SQUARE_BYTES)),
            ..self
        }
    }

    /// The room that so many rows take at most.
    pub fn most_bytes(&self, rows: u32) -> u64 {
        u64::from(rows) * u64::from(((self.end - self.first) as u32).min(self.columns)) * u64::from(SQUARE_BYTES)
    }

    /// A panel of this shape, whose first head has this number among those of the whole batch.
    pub fn at(self, address: u64, first_head: u32) -> Self {
        Self { address, first_head, ..self }
    }

    /// The room that a head takes.
    pub fn head_bytes(&self) -> u64 {
        u64::from(self.head_squares) * u64::from(SQUARE_BYTES)
    }

    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.address != 0
    }

    /// A head's number among those of the whole batch. Unless heads go `in_runs`, the first run has them all.
    #[inline]
    pub(super) fn head_number(&self, batch: u32, head: u32, in_runs: bool) -> u32 {
        let (run, head) = if in_runs { divide(head, self.heads) } else { (0, head) };
        (run * self.sequences + batch) * self.heads + head
    }

    /// The place among the panel's heads of the one with this [number](Self::head_number).
    #[inline]
    pub(super) fn place_of_head(&self, number: u32) -> u32 {
        number.wrapping_sub(self.first_head)
    }

    /// Row `index` of the head with this [number](Self::head_number).
    #[inline]
    pub(super) fn row(&self, number: u32, index: u32) -> PanelRow {
        self.of_head(self.first_row(index), self.place_of_head(number))
    }

    /// Row `index` of the panel's first head.
    #[inline]
    pub(super) fn first_row(&self, index: u32) -> PanelRow {
        self.row_at(self.squares_before(index), index)
    }

    /// The same row so many `heads` further on.
    #[inline]
    pub(super) fn of_head(&self, row: PanelRow, heads: u32) -> PanelRow {
        PanelRow { place: heads.wrapping_mul(self.head_squares).wrapping_add(row.place), ..row }
    }

    /// Row `index`, given the one before.
    #[inline]
    pub(super) fn next_row(&self, before: PanelRow, index: u32) -> PanelRow {
        self.row_at(before.place + before.count, index)
    }

    /// The address of this lane's part of a row's square, and whether the row has that square.
    #[inline]
    pub(super) fn locate(&self, row: PanelRow, square: u32) -> (u64, bool) {
        let index = square.wrapping_sub(row.first);
        let place = row.place.wrapping_add(index) as i32 as i64;
        (
            self.address.wrapping_add_signed(place * SQUARE_BYTES as i64) + 16 * arch::opaque(lane()) as u64,
            index < row.count,
        )
    }

    /// Stores the dS or the P of the queries from `start`, a multiple of 16, so many `heads` after the row's own.
    ///
    /// # Safety
    /// The panel holds that head, and is writable.
    #[inline]
    pub(super) unsafe fn store<E: Storage, W: Extent>(
        &self,
        row: PanelRow,
        heads: u32,
        start: u32,
        ds: &Operand<E, W>,
    ) {
        let row = self.of_head(row, heads);
        let address = self.locate(row, start / 16).0;
        for step in 0..W::N / 16 {
            let is_held = self.locate(row, start / 16 + step as u32).1;
            arch::store_streaming_x4(address.wrapping_add(step as u64 * SQUARE_BYTES as u64), ds.step(step), is_held);
        }
    }

    #[inline]
    fn row_at(&self, place: u32, index: u32) -> PanelRow {
        let clamped = |bound: i32| (index as i32 + bound).max(0).min(self.columns as i32) as u32;
        let (first, end) = (clamped(self.first), clamped(self.end));
        PanelRow { place, first, count: if index < self.rows { end - first } else { 0 } }
    }

    /// The squares in a head's first so many `rows`.
    #[inline]
    fn squares_before(&self, rows: u32) -> u32 {
        // The sum of all numbers under `end`, each clamped to the columns.
        let sum = |end: i32| {
            let rising = end.max(0).min(self.columns as i32) as u32;
            rising * rising.wrapping_sub(1) / 2 + self.columns * (end - self.columns as i32).max(0) as u32
        };
        let over_rows = |bound: i32| sum(rows as i32 + bound) - sum(bound);
        over_rows(self.end) - over_rows(self.first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_follow_each_other_and_hold_every_visible_pair() {
        let open = Window::OPEN;
        for (queries, keys) in [(1, 1), (100, 37), (37, 100), (64, 64), (130, 129)] {
            for (left, right) in [(open, open), (open, 0), (0, 0), (17, 3), (5, open)] {
                let (panel, mut place) = (Panel::new(queries, keys, 1, Window { left, right }), 0);
                for index in 0..keys.div_ceil(16) {
                    let row = panel.row(0, index);
                    assert_eq!(row.place, place);
                    place += row.count;
                    for square in 0..queries.div_ceil(16) {
                        let is_visible = (0..256).any(|entry| {
                            let position = (16 * square + entry / 16 + keys) as i32 - queries as i32;
                            (position - left..=position + right).contains(&((16 * index + entry % 16) as i32))
                        });
                        assert_eq!(square.wrapping_sub(row.first) < row.count, is_visible);
                    }
                }
                assert_eq!(panel.head_squares, place);
            }
        }
    }
}
