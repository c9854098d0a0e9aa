//! The one form that kernels take block masks and boolean masks in.

use crate::arch;
use crate::tensor::Tensor;

/// The scores of each head, cut into square *cells*, with an i32 for each: [`Self::HIDDEN`], [`Self::FULL`], or the
/// number of a *pattern*, which has a bit for each of the cell's scores.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct BlockMap {
    /// A row has the cells of the same queries. Its address is 0 if there is no map.
    pub cells: Tensor,
    /// The address of the patterns. Key `j` of a row is bit `j % 32` of its word `j / 32`.
    pub bits: u64,
    /// Of a cell's side: 6 or 7.
    pub side_log2: u32,
    /// The cells of a row; at least 1.
    pub width: u32,
    /// The rows of a pattern. The last one stands for any further ones.
    pub pattern_rows: u32,
}

impl BlockMap {
    pub const HIDDEN: i32 = -2;
    pub const FULL: i32 = -1;

    #[inline]
    pub(crate) fn exists(&self) -> bool {
        self.cells.address != 0
    }

    /// The address of a cell. Those past the end of a row count as its last.
    #[inline]
    pub(crate) fn cell(&self, batch: u32, head: u32, row: u32, column: u32) -> u64 {
        self.cells.row(batch, row, head) + 4 * column.min(self.width - 1) as u64
    }

    /// The address of the word of a pattern that holds a query's bit for a key.
    #[inline]
    pub(crate) fn word(&self, pattern: u32, query: u32, key: u32) -> u64 {
        let within = |token: u32| token & ((1 << self.side_log2) - 1);
        let row = pattern as u64 * self.pattern_rows as u64 + within(query).min(self.pattern_rows - 1) as u64;
        self.bits + (row << (self.side_log2 - 3)) + (within(key) / 32 * 4) as u64
    }

    /// A bit for each of the 32 keys from `start`, a multiple of 32; zeros unless the query `exists`.
    ///
    /// # Safety
    /// If it exists, the map has its row, and the patterns that the cells name.
    #[inline]
    pub(super) unsafe fn keys_seen(&self, [batch, head, query]: [u32; 3], start: u32, exists: bool) -> u32 {
        let cell = self.cell(batch, head, query >> self.side_log2, start >> self.side_log2);
        let pattern = arch::load_global_or(cell, exists, Self::HIDDEN as u32) as i32;
        let uniform = core::hint::select_unpredictable(pattern == Self::FULL, u32::MAX, 0);
        arch::load_global_or(self.word(pattern.max(0) as u32, query, start), pattern >= 0, uniform)
    }
}
