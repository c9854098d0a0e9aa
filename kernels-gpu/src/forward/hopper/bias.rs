//! A consumer warp's bias. It requests each block's as soon as it has added the one before.
//!
//! Every function needs a converged warp and the rows' tile in shared memory, under the kernel's contract.

use super::layout::Layout;
use crate::arch;
use crate::config::Config;
use crate::forward::{entry_at, is_biased, to_logits};
use crate::mask::{Entry, KeyBlocks, Visit};
use crate::params::Forward;
use crate::softmax::Scores;
use crate::tile::Extent;
use crate::work::{SharedRows, WorkTile};

/// Requests the bias of a job's first block.
#[inline]
pub unsafe fn request_first<C: Config>(params: &Forward, rows: SharedRows) {
    if is_biased::<C>(params) {
        let blocks = KeyBlocks::from_words(WorkTile::load(rows.address).1);
        request::<C>(params, rows, entry_at::<C>(params, blocks.first()));
    }
}

/// Applies [`to_logits`] to the block that was requested last, and requests the `next`.
#[inline(always)]
pub unsafe fn add<C: Config>(
    params: &Forward,
    rows: SharedRows,
    dots: &mut Scores<C>,
    visit: Visit,
    next: Option<Entry>,
) {
    wait::<C>(params);
    to_logits::<C>(dots, params, Layout::<C>::bias(rows.first), rows, visit.start);
    if is_biased::<C>(params)
        && let Some(next) = next
    {
        request::<C>(params, rows, next);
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
unsafe fn request<C: Config>(params: &Forward, rows: SharedRows, entry: Entry) {
    Layout::<C>::bias(rows.first).request(&params.bias, &rows.load(), None, entry.block() * C::Keys::N as u32);
    arch::cp_async_commit();
}
