//! Tiles in shared memory.
//!
//! A tile is a list of *panels*. A panel is row-major with rows of 128 bytes, in which the 16-byte chunks
//! are permuted by the row's number (the 128-byte swizzle), so that one chunk of 8 successive rows covers all banks.
//! TMA writes this layout and wgmma reads it.

use super::{Extent, Operand, Storage, lane};
use crate::arch;
use core::marker::PhantomData;

const ROW_BYTES: u32 = 128;

/// The byte offset of the `chunk`th 16 bytes of a row, in a tile of `rows` rows.
const fn swizzled(rows: u32, row: u32, chunk: u32) -> u32 {
    (chunk / 8 * rows + row) * ROW_BYTES + ((chunk % 8) ^ (row % 8)) * 16
}

/// The threads that share a copy, and this one's place among them.
#[derive(Clone, Copy)]
pub struct Threads {
    pub count: u32,
    pub index: u32,
}

impl Threads {
    /// A whole CTA of `count` threads.
    #[inline]
    pub fn all(count: u32) -> Self {
        Self { count, index: arch::thread_idx() }
    }
}

/// `R` rows by `C` columns of `E`, at a multiple of 1024 bytes.
#[derive(Clone, Copy)]
pub struct Shared<E, R, C> {
    address: u32,
    /// The distance between panels, which for a part of a tile is that of the whole.
    panel_bytes: u32,
    shape: PhantomData<(E, R, C)>,
}

impl<E: Storage, R: Extent, C: Extent> Shared<E, R, C> {
    pub const PANEL_COLUMNS: u32 = ROW_BYTES / E::BYTES;
    pub const PANELS: u32 = (C::N as u32).div_ceil(Self::PANEL_COLUMNS);
    pub const PANEL_BYTES: u32 = R::N as u32 * ROW_BYTES;
    pub const BYTES: u32 = Self::PANELS * Self::PANEL_BYTES;

    #[inline]
    pub fn at(address: u32) -> Self {
        Self { address, panel_bytes: Self::PANEL_BYTES, shape: PhantomData }
    }

    /// A tile that has `spare` more rows, a multiple of 8, after each panel.
    #[inline]
    pub fn with_spare_rows(address: u32, spare: u32) -> Self {
        Self { address, panel_bytes: Self::PANEL_BYTES + spare * ROW_BYTES, shape: PhantomData }
    }

    /// The same tile, for generic code that knows `E` to be `Same`.
    #[inline]
    pub fn cast<Same>(self) -> Shared<Same, R, C> {
        Shared { address: self.address, panel_bytes: self.panel_bytes, shape: PhantomData }
    }

    /// Some rows from `first`, a multiple of 8, on.
    #[inline]
    pub fn part<Part: Extent>(self, first: u32) -> Shared<E, Part, C> {
        Shared { address: self.row(0, first), panel_bytes: self.panel_bytes, shape: PhantomData }
    }

    /// Some columns from `first`, which starts a panel, on.
    #[inline]
    pub fn columns<Part: Extent>(self, first: u32) -> Shared<E, R, Part> {
        Shared { address: self.row(first / Self::PANEL_COLUMNS, 0), panel_bytes: self.panel_bytes, shape: PhantomData }
    }

    /// The address of a row's `chunk`th 16 bytes in a panel.
    #[inline]
    pub(super) fn chunk(self, panel: u32, row: u32, chunk: u32) -> u32 {
        self.row(panel, 0) + swizzled(0, row, chunk)
    }

    /// The same tile, but with descriptors that are computed where they are used: see [`arch::opaque`].
    #[inline]
    pub fn opaque(self) -> Self {
        Self { address: arch::opaque(self.address), ..self }
    }

    /// Where a TMA box that starts at this row of a panel goes.
    #[inline]
    pub fn row(self, panel: u32, row: u32) -> u32 {
        self.address + panel * self.panel_bytes + row * ROW_BYTES
    }

    /// Starts filling the tile with `cp.async`. `source(pass, row)` gives a row's address and whether it exists; it is
    /// called for rows `threads.count / 8` apart, in order. Missing rows, and columns from `columns` on, become zeros.
    ///
    /// # Safety
    /// All `threads` call it, and nothing else uses the tile until the copies are waited for. Rows
    /// that exist are readable and aligned to 16 bytes.
    #[inline]
    pub unsafe fn copy_rows(self, threads: Threads, columns: u32, mut source: impl FnMut(usize, u32) -> (u64, bool)) {
        let (first, chunk) = (threads.index / 8, threads.index % 8);
        let to = self.address + swizzled(R::N as u32, first, chunk);
        for pass in 0..R::N as u32 / (threads.count / 8) {
            let skipped = pass * (threads.count / 8);
            let (from, exists) = source(pass as usize, first + skipped);
            for panel in 0..Self::PANELS {
                let column = panel * Self::PANEL_COLUMNS + 16 / E::BYTES * chunk;
                let to = to + panel * self.panel_bytes + skipped * ROW_BYTES;
                arch::cp_async(
                    to,
                    from + (16 * chunk) as u64 + (panel * ROW_BYTES) as u64,
                    exists & (column < columns),
                );
            }
        }
    }

    /// As [`Self::copy_rows`], from `rows` rows that lie `stride` bytes apart.
    ///
    /// # Safety
    /// As [`Self::copy_rows`].
    #[inline]
    pub unsafe fn copy_strided(self, threads: Threads, columns: u32, first: u64, stride: u64, rows: u32) {
        let mut next = first + (threads.index / 8) as u64 * stride;
        self.copy_rows(threads, columns, |_, row| {
            let address = next;
            next += (threads.count / 8) as u64 * stride;
            (address, row < rows)
        });
    }

    /// The address that a lane gives to `ldmatrix` for 16 rows from `first` by the `step`th 32 bytes. The
    /// swizzle comes after the tile's address, so that a loop over stages keeps one register for it and not four.
    #[inline]
    fn square(self, first: u32, step: usize, row: u32, chunk: u32) -> u32 {
        let own = (self.address + swizzled(R::N as u32, row, chunk)) ^ (step as u32 % 4 * 32);
        own + step as u32 / 4 * self.panel_bytes + first * ROW_BYTES
    }

    /// The 16 rows from `first`, a multiple of 16, by the `step`th 32 bytes, as the left operand of a product.
    ///
    /// # Safety
    /// The warp is converged, and nothing is writing those rows.
    #[inline]
    pub unsafe fn left_operand(self, first: u32, step: usize) -> [u32; 4] {
        arch::ldmatrix(self.square(first, step, lane() % 16, lane() / 16))
    }

    /// The `step`th 16 rows by the `pair`th 32 bytes, as the right operands of two products.
    ///
    /// # Safety
    /// As [`Self::left_operand`].
    #[inline]
    pub unsafe fn right_operand(self, step: usize, pair: usize) -> [u32; 4] {
        arch::ldmatrix_transposed(self.square(16 * step as u32, pair, lane() % 16, lane() / 16))
    }

    /// As [`Self::right_operand`], of the transposed tile.
    ///
    /// # Safety
    /// As [`Self::left_operand`].
    #[inline]
    pub unsafe fn transposed_operand(self, pair: usize, step: usize) -> [u32; 4] {
        arch::ldmatrix(self.square(16 * pair as u32, step, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2))
    }

    /// As [`Self::left_operand`], but each lane gets 8 adjacent bytes of its rows, in place of twice 4.
    ///
    /// # Safety
    /// Nothing is writing those rows.
    #[inline]
    pub unsafe fn left_operand_by_quads(self, first: u32, step: usize) -> [u32; 4] {
        let own = |row: u32| self.square(first + row, step, lane() / 4, lane() % 4 / 2) + lane() % 2 * 8;
        let [[a, c], [b, d]] = [0, 8].map(|row| arch::load_shared_x2(own(row)));
        [a, b, c, d]
    }

    /// Loads the 16 rows from `first`, a multiple of 16, into registers.
    ///
    /// # Safety
    /// As [`Self::left_operand`].
    #[inline]
    pub unsafe fn rows(self, first: u32) -> Operand<E, C> {
        Operand::from_steps(|step| self.left_operand(first, step))
    }

    /// Stores the steps of `operand` from `first_step` on as the 16 rows from `first`, a multiple of 16. Needs sm_90.
    ///
    /// # Safety
    /// The warp is converged, and nothing else is using those rows.
    #[inline]
    pub unsafe fn store_rows<W: Extent>(self, first: u32, operand: &Operand<E, W>, first_step: usize) {
        let lane = arch::opaque(lane());
        for step in 0..Operand::<E, C>::STEPS {
            arch::stmatrix(self.square(first, step, lane % 16, lane / 16), operand.step(first_step + step));
        }
    }

    /// Fills the rows from `first` on with zeros.
    ///
    /// # Safety
    /// All lanes of one warp call it, and nothing else uses the tile.
    #[inline]
    pub unsafe fn clear_from(self, first: u32) {
        let mut offset = first * ROW_BYTES + 16 * lane();
        while offset < Self::PANEL_BYTES {
            for panel in 0..Self::PANELS {
                arch::store_shared_x4(self.row(panel, 0) + offset, [0; 4]);
            }
            offset += 16 * 32;
        }
    }

    /// Fills the tile with ones.
    ///
    /// # Safety
    /// All `threads` threads of the CTA call it, and nothing else uses the tile.
    #[inline]
    pub unsafe fn fill_with_ones(self, threads: u32) {
        let mut offset = 16 * arch::thread_idx();
        while offset < Self::BYTES {
            arch::store_shared_x4(self.address + offset, [E::ONES; 4]);
            offset += 16 * threads;
        }
    }

    /// wgmma's descriptor of the `step`th 32 bytes of each row, for a product that sums over columns.
    #[inline]
    pub fn across_columns(self, step: usize) -> u64 {
        self.descriptor(16, step as u32 / 4 * self.panel_bytes + step as u32 % 4 * 32)
    }

    /// wgmma's descriptor of the `step`th 16 rows, for a product that sums over rows.
    #[inline]
    pub fn across_rows(self, step: usize) -> u64 {
        self.descriptor(self.panel_bytes, step as u32 * 16 * ROW_BYTES)
    }

    /// The offset is added last, so that all descriptors of a tile are one value plus constants.
    #[inline]
    fn descriptor(self, leading_bytes: u32, offset: u32) -> u64 {
        const SWIZZLE_128: u64 = 1 << 62;
        let low = (((self.address & 0x3ffff) >> 4) | ((leading_bytes >> 4) << 16)) + (offset >> 4);
        low as u64 | (((8 * ROW_BYTES as u64) >> 4) << 32) | SWIZZLE_128
    }
}

#[cfg(test)]
mod tests {
    use super::swizzled;

    #[test]
    fn chunks_fill_the_tile_once() {
        let mut seen = [false; 80 * 32];
        for (row, chunk) in (0..80).flat_map(|row| (0..32).map(move |chunk| (row, chunk))) {
            assert!(!core::mem::replace(&mut seen[swizzled(80, row, chunk) as usize / 16], true));
        }
    }

    #[test]
    fn a_matrix_or_a_row_of_a_panel_covers_all_banks() {
        let banks = |offset: u32| 1u8 << (offset / 16 % 8);
        for (eighth, other) in (0..4).flat_map(|eighth| (0..32).map(move |other| (8 * eighth, other))) {
            assert_eq!((0..8).fold(0, |set, i| set | banks(swizzled(64, eighth + i, other))), 0xff);
            assert_eq!((0..8).fold(0, |set, i| set | banks(swizzled(64, other, eighth + i))), 0xff);
        }
    }
}
