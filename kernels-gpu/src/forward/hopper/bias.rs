//! A consumer warp's bias. Its stage holds two blocks in 16 bits, so it requests the next while it waits for Q K^T. In
//! f32 it holds one, and the request follows the addition.
//!
//! Every function needs a converged warp and the rows' tile in shared memory, under the kernel's contract.

use super::layout::Layout;
use crate::arch;
use crate::config::Config;
use crate::forward::{BiasTile, entry_at, is_biased, to_logits};
use crate::mask::{Entry, KeyBlocks, Visit};
use crate::params::Forward;
use crate::softmax::Scores;
use crate::tile::Extent;
use crate::work::{SharedRows, WorkTile};

/// A block's place in its list, and the entry of the block that comes after it.
#[derive(Clone, Copy)]
pub struct Turn {
    pub place: u32,
    pub next: Option<Entry>,
}

/// Requests the bias of a job's first block.
#[inline]
pub unsafe fn request_first<C: Config>(params: &Forward, rows: SharedRows) {
    if is_biased::<C>(params) {
        let place = KeyBlocks::from_words(WorkTile::load(rows.address).1).first();
        request::<C>(params, rows, place, entry_at::<C>(params, place));
    }
}

/// Comes before [`add`], and needs no dot products.
#[inline(always)]
pub unsafe fn prepare<C: Config>(params: &Forward, rows: SharedRows, turn: Turn) {
    wait::<C>(params);
    if is_biased::<C>(params) && params.bias.is_f32 == 0 {
        request_next::<C>(params, rows, turn);
    }
}

/// Applies [`to_logits`] to a block.
#[inline(always)]
pub unsafe fn add<C: Config>(params: &Forward, rows: SharedRows, dots: &mut Scores<C>, visit: Visit, turn: Turn) {
    to_logits::<C>(dots, params, stage::<C>(params, rows, turn.place), rows, visit.start);
    if is_biased::<C>(params) && params.bias.is_f32 != 0 {
        request_next::<C>(params, rows, turn);
    }
}

/// Waits for what was requested.
#[inline]
pub unsafe fn wait<C: Config>(params: &Forward) {
    if is_biased::<C>(params) {
        arch::cp_async_wait::<0>();
        arch::sync_warp();
    }
}

#[inline]
fn stage<C: Config>(params: &Forward, rows: SharedRows, place: u32) -> BiasTile<C> {
    Layout::<C>::bias(rows.first).second_half_if(place & !params.bias.is_f32 & 1)
}

#[inline(always)]
unsafe fn request_next<C: Config>(params: &Forward, rows: SharedRows, Turn { place, next }: Turn) {
    if let Some(next) = next {
        request::<C>(params, rows, place ^ 1, next);
    }
}

#[inline(always)]
unsafe fn request<C: Config>(params: &Forward, rows: SharedRows, place: u32, entry: Entry) {
    stage::<C>(params, rows, place).request(&params.bias, &rows.load(), None, entry.block() * C::Keys::N as u32);
    arch::cp_async_commit();
}
