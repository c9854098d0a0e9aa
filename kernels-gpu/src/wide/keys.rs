//! Where a block's keys and values are.

use super::{Config, Params};
use crate::arch;
use crate::divisor::Divisor;
use crate::tensor::Tensor;
use crate::tile::{Accumulator, Extent, RowAddresses, column, lane};
use crate::work::{SharedRows, Slot, WorkTile};
use core::hint::select_unpredictable;

/// For each query, an i32 list of the slots that hold its keys. A number that names no slot stands for no key. A tile
/// then holds one token, and its sequence has a key for each place in the list.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Indices {
    /// Its address is 0 if there are none.
    pub lists: Tensor,
    pub page_size: Divisor,
    /// The slots of all pages.
    pub slots: u32,
}

impl Indices {
    #[inline]
    pub(super) fn exist(&self) -> bool {
        self.lists.address != 0
    }

    /// A list's entry, or `u32::MAX` past its end.
    #[inline]
    unsafe fn entry(&self, tile: &WorkTile, place: u32) -> u32 {
        arch::load_global_or(self.place(tile, place), place < tile.sequence.keys, u32::MAX)
    }

    #[inline]
    fn place(&self, tile: &WorkTile, place: u32) -> u64 {
        self.lists.row(tile.sequence.batch, tile.token, 0) + 4 * place as u64
    }
}

/// This lane's entries of a block of [`Indices`].
pub struct Entries([u32; 4]);

impl Entries {
    /// # Safety
    /// The lists, if there are any, are readable.
    #[inline]
    pub unsafe fn load<W: Extent>(indices: &Indices, tile: impl FnOnce() -> WorkTile, start: u32) -> Self {
        let mut entries = [0; 4];
        if indices.exist() {
            let tile = &tile();
            for i in 0..W::N.div_ceil(32) {
                entries[i] = indices.entry(tile, start + 32 * i as u32 + lane() % W::N as u32);
            }
        }
        Self(entries)
    }

    /// Hides the scores of the entries that name no slot.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn apply<W: Extent>(&self, indices: &Indices, scores: &mut Accumulator<W>) {
        if !indices.exist() {
            return;
        }
        let mut hidden = [0; 4];
        for i in 0..W::N.div_ceil(32) {
            hidden[i] = arch::ballot(self.0[i] >= indices.slots);
        }
        if hidden[0] | hidden[1] | hidden[2] | hidden[3] != 0 {
            let hidden = hidden.map(|bits| bits >> column());
            scores.update(|score, _, offset| {
                select_unpredictable(hidden[offset / 32] & 1 << (offset % 32) != 0, f32::NEG_INFINITY, score)
            });
        }
    }
}

/// The first key of the block at a `place` among a job's.
///
/// # Safety
/// The warp is converged, and the tile's list, if it has one, has been written.
#[inline]
pub unsafe fn start_of<C: Config>(params: &Params, place: u32) -> u32 {
    C::Keys::N as u32 * if C::SHAPE.is_general { params.forward().custom.lists.block(place) } else { place }
}

/// What the block table or the [`Indices`] say of this lane's rows among up to 64 keys.
///
/// A load queues behind the copies that are under way, so it pays to look a block up before the one before is copied.
#[derive(Clone, Copy, Default)]
pub struct Lookup([u32; 2]);

impl Lookup {
    /// That of `R` keys from `start`. It does not wait for the loads.
    ///
    /// # Safety
    /// The tile of the `rows` is still in shared memory, and `params` describes the tensors that it is in.
    #[inline(always)]
    pub unsafe fn of<R: Extent>(params: &Params, rows: SharedRows, start: u32) -> Self {
        let (tile, cache, mut words) = (&rows.load().tile, &params.forward().schedule.cache, [0; 2]);
        for i in 0..R::N.div_ceil(32) {
            let key = start + (32 * i as u32 + rows.opaque_lane()) % R::N as u32;
            let (address, exists) = match params.indices.exist() {
                true => (params.indices.place(tile, key), key < tile.sequence.keys),
                false => (cache.page_entry(&tile.sequence, key), cache.is_paged()),
            };
            words[i] = arch::load_global_or(address, exists, u32::MAX);
        }
        Self(words)
    }

    /// Those keys' rows in a `tensor`.
    ///
    /// # Safety
    /// As [`Self::of`].
    #[inline(always)]
    pub unsafe fn rows<R: Extent>(
        self,
        params: &Params,
        rows: SharedRows,
        tensor: &Tensor,
        start: u32,
    ) -> RowAddresses {
        let (WorkTile { sequence, kv_head, .. }, cache) = (&rows.load().tile, &params.forward().schedule.cache);
        let Indices { page_size, slots, .. } = &params.indices;
        RowAddresses::new::<R>(rows.opaque_lane(), |i, row| {
            let (word, key) = (self.0[i], start + row);
            let (slot, exists) = if params.indices.exist() {
                let page = page_size.divide(word.min(*slots));
                (Slot { page, row: word.min(*slots) - page * page_size.value }, word < *slots)
            } else if cache.is_paged() {
                (cache.slot_in(word, sequence, key), key < sequence.keys)
            } else {
                (Slot { page: sequence.cache_row, row: sequence.first_key + key }, key < sequence.keys)
            };
            select_unpredictable(exists, slot.address(tensor, *kv_head), 0)
        })
    }
}

/// The columns of a key's or a value's `tensor` from the `first` on.
#[inline]
pub fn from_column(params: &Params, (tensor, columns): (Tensor, u32), first: u32) -> (Tensor, u32) {
    let skipped = (2 - params.forward().fp8.widens) * first;
    (Tensor { address: tensor.address + skipped as u64, ..tensor }, columns.saturating_sub(first))
}
