//! A block of keys and values in shared memory, which all threads fill with `cp.async`.

use crate::arch;
use crate::params::Forward;
use crate::tensor::Tensor;
use crate::tile::{Extent, Shared, Storage, Threads};
use crate::work::{Slot, WorkTile};

/// The most rows of a block that one thread copies from.
const MOST_PASSES: usize = 8;

/// `Keys` keys of `D` columns, then their values of `DV`.
pub struct Stage<E, Keys, D, DV> {
    pub k: Shared<E, Keys, D>,
    pub v: Shared<E, Keys, DV>,
}

impl<E: Storage, Keys: Extent, D: Extent, DV: Extent> Stage<E, Keys, D, DV> {
    pub const BYTES: u32 = Shared::<E, Keys, D>::BYTES + Shared::<E, Keys, DV>::BYTES;

    /// Stage `index` of those from `first` on.
    #[inline]
    pub fn nth(first: u32, index: u32) -> Self {
        let address = first + index * Self::BYTES;
        Self { k: Shared::at(address), v: Shared::at(address + Shared::<E, Keys, D>::BYTES) }
    }

    /// Starts copying one of a tile's blocks. Rows past the sequence's end become zeros: a P of zero would not
    /// cancel a NaN.
    ///
    /// # Safety
    /// As [`Shared::copy_rows`], and `params` describes the tensors that the tile is in. If they are paged, the tile is
    /// at `tile_address` in shared memory, with extra words of zero.
    #[inline]
    pub unsafe fn start_loading(
        &self,
        threads: u32,
        params: &Forward,
        tile: &WorkTile,
        tile_address: Option<u32>,
        block: u32,
    ) {
        let start = block * Keys::N as u32;
        if let Some(tile_address) = tile_address
            && params.schedule.cache.is_paged()
        {
            return self.start_loading_pages(threads, params, tile_address, start);
        }
        let (sequence, threads) = (&tile.sequence, Threads::all(threads));
        let first = |tensor: &Tensor| tensor.row(sequence.cache_row, sequence.first_key + start, tile.kv_head);
        let rows = sequence.keys.saturating_sub(start);
        self.k.copy_strided(threads, params.head_dim, first(&params.k), params.k.row_stride, rows);
        self.v.copy_strided(threads, params.value_dim, first(&params.v), params.v.row_stride, rows);
    }

    #[inline]
    unsafe fn start_loading_pages(&self, threads: u32, params: &Forward, tile_address: u32, start: u32) {
        // Loading the tile and an opaque zero here keeps what is computed from them out of the main loop's registers.
        let (tile, zero) = (WorkTile::load(tile_address).0, WorkTile::opaque_zero(tile_address));
        let (apart, threads) = (threads / 8, Threads { count: threads, index: arch::thread_idx() + zero });
        // All pages are looked up before the first copy, so that the reads overlap.
        let mut slots = [Slot::default(); MOST_PASSES];
        for pass in 0..Keys::N / apart as usize {
            let key = start + threads.index / 8 + pass as u32 * apart;
            slots[pass] = params.schedule.cache.slot_in_page(&tile.sequence, key);
        }
        let rows = tile.sequence.keys.saturating_sub(start);
        let source = |tensor: &Tensor, pass: usize, row: u32| (slots[pass].address(tensor, tile.kv_head), row < rows);
        self.k.copy_rows(threads, params.head_dim, |pass, row| source(&params.k, pass, row));
        self.v.copy_rows(threads, params.value_dim, |pass, row| source(&params.v, pass, row));
    }
}
