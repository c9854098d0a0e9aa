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
        let address = self.lists.row(tile.sequence.batch, tile.token, 0) + 4 * place as u64;
        arch::load_global_or(address, place < tile.sequence.keys, u32::MAX)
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

/// The rows of a `tensor` that hold the block of keys from `start`.
///
/// # Safety
/// The tile of the `rows` is still in shared memory, and `params` describes the tensors that it is in.
#[inline(always)]
pub unsafe fn rows_of<C: Config>(params: &Params, rows: SharedRows, tensor: &Tensor, start: u32) -> RowAddresses {
    let (tile, lane) = (&rows.load().tile, rows.opaque_lane());
    let Indices { page_size, slots, .. } = &params.indices;
    if !params.indices.exist() {
        let cache = &params.forward().schedule.cache;
        return RowAddresses::new::<C::Keys>(lane, |row| tile.key_address_or_zero(cache, tensor, start + row));
    }
    RowAddresses::new::<C::Keys>(lane, |row| {
        let entry = params.indices.entry(tile, start + row);
        let own = entry.min(*slots);
        let page = page_size.divide(own);
        let address = Slot { page, row: own - page * page_size.value }.address(tensor, tile.kv_head);
        select_unpredictable(entry < *slots, address, 0)
    })
}

/// The columns of a key's or a value's `tensor` from the `first` on.
#[inline]
pub fn from_column(params: &Params, (tensor, columns): (Tensor, u32), first: u32) -> (Tensor, u32) {
    let skipped = (2 - params.forward().fp8.widens) * first;
    (Tensor { address: tensor.address + skipped as u64, ..tensor }, columns.saturating_sub(first))
}
