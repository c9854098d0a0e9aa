//! The forward pass for a few queries over many keys, whose only limit is the memory's speed.
//!
//! Each block of threads takes an equal share of all keys, as pieces of tiles. Its warps divide a piece's rows and keys
//! among them and then merge their results. The last block to finish a piece of a tile merges the tile's pieces.

mod attend;
mod partial;

pub use partial::record_bytes;

use crate::arch;
use crate::forward::stage::Stage;
use crate::kernel::Family;
use crate::params::Forward;
use crate::split::{Partition, Semaphore, Split, Splits};
use crate::tensor::Tensor;
use crate::tile::{Element, Extent, Storage};
use crate::work::{Query, WorkTile};
use attend::{WarpLayout, attend};
use partial::Partial;

/// The rows of a tile.
pub const ROWS: u32 = 64;
pub const THREADS: u32 = 32 * WARPS;
/// The room for counters that each block of threads needs.
pub const COUNTER_BYTES: u64 = 16;
const WARPS: u32 = ROWS / 16;
const STAGES: u32 = 3;

/// The parameters of the decoding kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub forward: Forward,
    pub partition: Partition,
    /// [`COUNTER_BYTES`] for each block, which may hold anything.
    pub counters: u64,
    /// Where the first piece of each query's tile leaves its record. If tiles are cut where shares end, the batch axis
    /// counts shares and columns, and tokens and heads count from the tile's first.
    pub records: Tensor,
    /// The bytes from one piece's record to the next one's.
    pub split_stride: u64,
    /// For cuts by length: 1 if tokens count through a packed batch, and 0 if from their sequence's start.
    pub packs_records: u32,
}

/// The compile-time choices of a decoding kernel.
pub(crate) trait Config {
    const FAMILY: Family;
    const IS_FP8: bool = Self::Cached::BYTES == 1;
    /// Of the queries and the output.
    type Element: Element;
    /// Of the keys and values: `Element`, or e4m3.
    type Cached: Storage;
    /// The widest queries, keys and values.
    type Dim: Extent;
    /// Keys in a block.
    type Keys: Extent;
    /// The keys that a warp takes at a time.
    type Step: Extent;
}

type KeyStage<C> = Stage<<C as Config>::Cached, <C as Config>::Keys, <C as Config>::Dim, <C as Config>::Dim>;

/// The shared memory of a block: the stages, each warp's copy of the tile, and a word for the tickets.
pub(crate) const fn shared_bytes<C: Config>() -> u32 {
    STAGES * KeyStage::<C>::BYTES + WARPS * WorkTile::BYTES + Semaphore::SHARED_BYTES
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has [`THREADS`] and [`shared_bytes`], and one block for each share and column. `params` describes valid
/// tensors and room for the records, and its schedule has tiles of [`ROWS`] rows.
#[inline(always)]
pub(crate) unsafe fn kernel<C: Config>(params: &Params, _address: u64) {
    if C::FAMILY == Family::Sm90 {
        arch::wait_for_previous_grid();
        arch::allow_next_grid();
    }
    let Forward { schedule, window, .. } = &params.forward;
    let mut pieces = Splits::new(schedule, window, &params.partition, C::Keys::N as u32);
    while let Some(piece) = pieces.next() {
        work_on::<C>(params, &piece);
        arch::sync_threads();
    }
}

#[inline(always)]
unsafe fn work_on<C: Config>(params: &Params, piece: &Split) {
    let (forward, warps) = (&params.forward, WarpLayout::new::<C>(&piece.tile));
    // Only one tile leaves a share. The others that start there are one block's, and use its second counter in turn.
    let first_block = piece.first_share * forward.schedule.sequence_columns() + piece.column;
    let counter = params.counters + first_block as u64 * COUNTER_BYTES + 8 * piece.is_within_share as u64;
    let semaphore =
        Semaphore::new(counter, piece.count, arch::shared_base() + shared_bytes::<C>() - Semaphore::SHARED_BYTES);

    let (tile, score_mod) = &attend::<C>(forward, piece, &warps, || semaphore.open());
    let record = |query, index: u32| first_record(params, piece, tile, query) + index as u64 * params.split_stride;
    for_each_part::<C>(forward, tile, warps.rows, |row, query, column| {
        let load = |seat| Partial::load_shared::<C::Dim>(warps.store_partial::<C>(seat, row), column);
        let merged = Partial::merge::<{ WARPS as usize }>(warps.key_warps, score_mod, load);
        if piece.count == 1 {
            merged.finish::<C>(forward, score_mod, tile, query, column);
        } else {
            merged.store(record(query, piece.index), column, forward.value_dim);
        }
    });
    if semaphore.is_last() {
        for_each_part::<C>(forward, tile, warps.rows, |_, query, column| {
            let load = |index| Partial::load(record(query, index), column, forward.value_dim);
            Partial::merge::<16>(piece.count, score_mod, load).finish::<C>(forward, score_mod, tile, query, column);
        });
    }
}

/// Deals the tile's output to the threads, four columns at a time, as `(row, query, first column)`. The lanes diverge.
#[inline]
unsafe fn for_each_part<C: Config>(forward: &Forward, tile: &WorkTile, rows: u32, work: impl Fn(u32, Query, u32)) {
    let per_row = C::Dim::N as u32 / 4;
    let (mut row, column) = (arch::thread_idx() / per_row, arch::thread_idx() % per_row * 4);
    while row < rows {
        let query = tile.query(row);
        if query.exists & (column < forward.value_dim) {
            work(row, query, column);
        }
        row += THREADS / per_row;
    }
    arch::sync_warp();
}

/// Where the first piece of a tile leaves a query's record.
#[inline]
fn first_record(params: &Params, Split { first_share, column, .. }: &Split, tile: &WorkTile, query: Query) -> u64 {
    if params.partition.splits != 0 {
        let token = params.packs_records * tile.sequence.first_query + query.token;
        return params.records.row(tile.sequence.batch, token, query.head);
    }
    // A tile of `n` pieces passes `n - 1` ends of shares, so with two places for each share no two tiles meet.
    let place = 2 * first_share * params.forward.schedule.sequence_columns() + column;
    params.records.row(place, query.token - tile.token, query.head - tile.head)
}
