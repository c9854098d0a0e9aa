//! The forward pass for a few queries over many keys, whose only limit is the memory's speed.
//!
//! Each CTA takes an equal range of all keys, as splits of tiles. Its warps divide a split's rows and keys
//! among them and then merge their results. The last CTA to finish a split of a tile merges the tile's splits.

mod attend;
mod partial;

pub(crate) use partial::Partial;
pub use partial::partial_bytes;

use crate::arch;
use crate::forward::stage::Stage;
use crate::kernel::Family;
use crate::params::Forward;
use crate::split::{Cutting, Partition, Semaphore, Split, Splits};
use crate::tensor::Tensor;
use crate::tile::{Element, Extent, Storage};
use crate::work::{Query, WorkTile};
use attend::{WarpLayout, attend};

/// The rows of a tile.
pub const ROWS: u32 = 64;
/// The room for counters that each CTA needs.
pub const COUNTER_BYTES: u64 = 16;
const STAGES: u32 = 3;
/// One CTA merges all splits of a tile, so more than about this many are slower.
const MOST_SPLITS: u32 = 64;
/// Up to so many blocks of keys take less time than merging their splits would.
const FEW_BLOCKS: u32 = 3;

/// The parameters of the decoding kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub forward: Forward,
    pub partition: Partition,
    /// [`COUNTER_BYTES`] for each CTA, which may hold anything.
    pub counters: u64,
    /// Where the first split of each query's tile stores its partial result. If tiles are split where ranges end, the
    /// batch axis counts ranges and (batch, head) pairs, and tokens and heads count from the tile's first.
    pub partials: Tensor,
    /// The bytes from one split's partial result to the next one's.
    pub split_stride: u64,
    /// For splits by length: 1 if tokens count through a packed batch, and 0 if from their sequence's start.
    pub packs_partials: u32,
}

/// The compile-time choices of a decoding kernel.
pub(crate) trait Config {
    const FAMILY: Family;
    /// 4, which hold a tile's rows, or 8.
    const WARPS: u32;
    const THREADS: u32 = 32 * Self::WARPS;
    const IS_FP8: bool = Self::Cached::BYTES == 1;
    /// Whether it takes a custom mask and a bias.
    const IS_CUSTOM: bool;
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

/// The shared memory of a CTA: the stages, each warp's copy of the tile, and a word for the semaphore.
pub(crate) const fn shared_bytes<C: Config>() -> u32 {
    STAGES * KeyStage::<C>::BYTES + C::WARPS * WorkTile::BYTES + Semaphore::SHARED_BYTES
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has [`Config::THREADS`] and [`shared_bytes`], and one CTA for each range and (batch, head) pair. `params`
/// describes valid tensors and room for the partial results, and its schedule has tiles of [`ROWS`] rows.
#[inline(always)]
pub(crate) unsafe fn kernel<C: Config>(params: &Params, _address: u64) {
    if C::FAMILY == Family::Sm90 {
        params.forward.schedule.prefetch_lists();
        arch::wait_for_previous_grid();
        arch::allow_next_grid();
    }
    let Forward { schedule, window, custom, .. } = &params.forward;
    let mask = (window, C::IS_CUSTOM.then_some(&custom.lists));
    let mut splits = Splits::new(
        schedule,
        mask,
        &params.partition,
        arch::block_idx(),
        Cutting { block_keys: C::Keys::N as u32, most_splits: MOST_SPLITS, few_blocks: FEW_BLOCKS, slack: 0 },
    );
    while let Some(split) = splits.next() {
        work_on::<C>(params, &split);
        arch::sync_threads();
    }
}

#[inline(always)]
unsafe fn work_on<C: Config>(params: &Params, split: &Split) {
    let (forward, warps) = (&params.forward, WarpLayout::new::<C>(&split.tile));
    // At most one tile runs past a range's end. The others that start in it belong to one CTA, and use its second
    // counter in turn.
    let first_cta = split.first_range * forward.schedule.sequence_pairs() + split.pair;
    let counter = params.counters + first_cta as u64 * COUNTER_BYTES + 8 * split.is_within_range as u64;
    let semaphore =
        Semaphore::new(counter, split.count, arch::shared_base() + shared_bytes::<C>() - Semaphore::SHARED_BYTES);

    let (tile, score_mod) = &attend::<C>(forward, split, &warps, || semaphore.open());
    let partial = |query, index: u32| first_partial(params, split, tile, query) + index as u64 * params.split_stride;
    for_each_part::<C>(forward, tile, warps.rows, |row, query, column| {
        let load = |key_warp| Partial::load_shared::<C::Dim>(warps.partial_address::<C>(key_warp, row), column);
        let merged = match C::WARPS {
            4 => Partial::merge::<4>(warps.key_warps, score_mod, load),
            _ => Partial::merge::<8>(warps.key_warps, score_mod, load),
        };
        if split.count == 1 {
            merged.epilogue::<C::Element, C::Cached>(forward, score_mod, C::IS_CUSTOM, (tile, query, column));
        } else {
            merged.store(partial(query, split.index), column, forward.value_dim);
        }
    });
    if semaphore.is_last() {
        for_each_part::<C>(forward, tile, warps.rows, |_, query, column| {
            let load = |index| Partial::load(partial(query, index), column, forward.value_dim);
            let merged = Partial::merge::<16>(split.count, score_mod, load);
            merged.epilogue::<C::Element, C::Cached>(forward, score_mod, C::IS_CUSTOM, (tile, query, column));
        });
    }
}

/// Divides the tile's output among the threads, four columns at a time, as `(row, query, first column)`. The lanes
/// diverge.
#[inline]
unsafe fn for_each_part<C: Config>(forward: &Forward, tile: &WorkTile, rows: u32, work: impl Fn(u32, Query, u32)) {
    let per_row = C::Dim::N as u32 / 4;
    let (mut row, column) = (arch::thread_idx() / per_row, arch::thread_idx() % per_row * 4);
    while row < rows {
        let query = tile.query(row);
        if query.exists & (column < forward.value_dim) {
            work(row, query, column);
        }
        row += C::THREADS / per_row;
    }
    arch::sync_warp();
}

/// Where the first split of a tile stores a query's partial result.
#[inline]
pub(crate) fn first_partial(
    params: &Params,
    Split { first_range, pair, .. }: &Split,
    tile: &WorkTile,
    query: Query,
) -> u64 {
    if params.partition.splits != 0 {
        let token = params.packs_partials * tile.sequence.first_query + query.token;
        return params.partials.row(tile.sequence.batch, token, query.head);
    }
    // A tile of `n` splits crosses `n - 1` ends of ranges, so with two places for each range no two tiles overlap.
    let place = 2 * first_range * params.forward.schedule.sequence_pairs() + pair;
    params.partials.row(place, query.token - tile.token, query.head - tile.head)
}
