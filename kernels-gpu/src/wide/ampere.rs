//! The kernel for Ampere and every later GPU. Two warps share each 16 rows: both compute their scores, and each holds
//! half of their output. All warps load the next block while they work on the current one.

use super::jobs::{self, Job};
use super::keys::{Lookup, from_column, start_of};
use super::scorer::Scorer;
use super::{Config, Extra, LONG, Params, Queries, output};
use crate::arch;
use crate::kernel::Family;
use crate::tile::{Accumulator, Extent, N, Shared, Threads, uniform, warp};
use crate::work::{SharedRows, WorkTile};

pub const BLOCKS: u32 = 2;
const WARPS: u32 = 4;
/// The columns of a block that one warp loads.
type Quarter = N<128>;

/// A block of values, and then of keys: whole ones, or MLA's further columns.
struct Stage<C: Config> {
    v: Shared<C::Element, C::Keys, C::Dim>,
    k: Shared<C::Element, C::Keys, C::Dim>,
}

impl<C: Config> Stage<C> {
    const VALUE_BYTES: u32 = Shared::<C::Element, C::Keys, C::Dim>::BYTES;
    const BYTES: u32 = Self::VALUE_BYTES
        + if C::SHAPE.is_mla { Shared::<C::Element, C::Keys, Extra>::BYTES } else { Self::VALUE_BYTES };

    #[inline]
    fn of(place: u32) -> Self {
        let address = arch::shared_base() + Queries::<C>::BYTES + place % 2 * Self::BYTES;
        Self { v: Shared::at(address), k: Shared::at(address + Self::VALUE_BYTES) }
    }

    /// Starts one warp's copies of the block at a `place`.
    #[inline]
    unsafe fn start_loading(params: &Params, rows: SharedRows, place: u32, warp: u32) {
        // The zero keeps what follows from the warp out of the main loop's registers.
        let warp = warp + uniform(WorkTile::opaque_zero(rows.address));
        let (forward, stage, first) = (params.forward(), Self::of(place), warp * Quarter::N as u32);
        let (start, widens) = (start_of::<C>(params, place), forward.fp8.widens != 0);
        let lookup = Lookup::of::<C::Keys>(params, rows, start);
        let (v, columns) = from_column(params, forward.cached(1), first);
        stage.v.columns::<Quarter>(first).start_gathering(
            &lookup.rows::<C::Keys>(params, rows, &v, start),
            columns,
            widens,
        );
        let (k, columns) = from_column(params, forward.cached(0), first);
        if !C::SHAPE.is_mla {
            stage.k.columns::<Quarter>(first).start_gathering(
                &lookup.rows::<C::Keys>(params, rows, &k, start),
                columns,
                widens,
            );
        } else if warp == 0 {
            stage.k.columns::<Extra>(0).start_gathering(
                &lookup.rows::<C::Keys>(params, rows, &k, start),
                columns,
                widens,
            );
        }
    }

    /// After this the block is complete, and no warp still reads the one before.
    #[inline]
    unsafe fn finish_loading(params: &Params, place: u32, warp: u32) {
        arch::cp_async_commit();
        arch::cp_async_wait::<0>();
        if params.forward().fp8.widens != 0 {
            let (stage, first, zero) = (Self::of(place), warp * Quarter::N as u32, params.forward().zero);
            stage.v.columns::<Quarter>(first).widen(Family::Sm80, zero);
            if !C::SHAPE.is_mla {
                stage.k.columns::<Quarter>(first).widen(Family::Sm80, zero);
            } else if warp == 0 {
                stage.k.columns::<Extra>(0).widen(Family::Sm80, zero);
            }
        }
        arch::sync_threads();
    }
}

/// The threads of a CTA.
pub(crate) const fn threads<C: Config>() -> u32 {
    WARPS / 2 * C::SHAPE.column_groups() * 32
}

/// The shared memory of a CTA: the queries, two stages, and each warp's copy of the tile.
pub(crate) const fn shared_bytes<C: Config>() -> u32 {
    Queries::<C>::BYTES + 2 * Stage::<C>::BYTES + WARPS * WorkTile::BYTES
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has [`threads`] and [`shared_bytes`]. `params` describes valid tensors and room for the partial results,
/// and its schedule was made for this shape.
#[inline]
pub(crate) unsafe fn kernel<C: Config>(params: &Params, _: u64) {
    jobs::for_each::<C>(
        params,
        #[inline(always)]
        |job| {
            attend::<C>(params, job);
            arch::sync_threads();
        },
    );
}

#[inline(always)]
unsafe fn attend<C: Config>(params: &Params, Job { tile, blocks, partials }: Job) {
    let (warp, q) = (warp(), Queries::<C>::at(arch::shared_base()));
    let address = arch::shared_base() + shared_bytes::<C>() - (warp + 1) * WorkTile::BYTES;
    let (rows, first_column) = (SharedRows { address, first: 16 * (warp / 2) }, warp % 2 * C::Columns::N as u32);
    tile.store_for_warp(address, 0);
    q.start_loading(Threads::all(threads::<C>()), params, &tile);
    Stage::<C>::start_loading(params, rows, blocks.last(), warp);

    let (mut scorer, mut values) = (Scorer::<C>::new(params, rows), Accumulator::<C::Columns>::zero());
    let has_rows = arch::vote_any(scorer.mask.exists[0] | scorer.mask.exists[1]);
    let care = (blocks.count() > (LONG / C::Keys::N) as u32, params.forward().zero);
    for place in blocks.last()..blocks.first() + 1 {
        Stage::<C>::finish_loading(params, place, warp);
        if place != blocks.first() {
            Stage::<C>::start_loading(params, rows, place + 1, warp);
        }
        if has_rows {
            let (stage, block) = (Stage::<C>::of(place), scorer.block(place));
            let p = scorer.probabilities(dot_products(&q, rows.first, &stage), &block);
            scorer.mask.add_product(&mut values, p, &stage.v.columns::<C::Columns>(first_column), block.visit, care);
        }
    }
    let ending = scorer.finish(partials, first_column == 0);
    output::store::<C>(params, (&rows.load(), partials), (values, first_column), ending);
}

#[inline]
unsafe fn dot_products<C: Config>(q: &Queries<C>, first_row: u32, stage: &Stage<C>) -> Accumulator<C::Keys> {
    let mut scores = [Accumulator::zero(); 2];
    let keys = if C::SHAPE.is_mla { stage.v } else { stage.k };
    warp::add_transposed_product(&mut scores, 1, |_, step| q.main.left_operand(first_row, step), keys);
    if C::SHAPE.is_mla {
        let keys = stage.k.columns::<Extra>(0);
        warp::add_transposed_product(&mut scores, 1, |_, step| q.extra.left_operand(first_row, step), keys);
    }
    scores[0]
}
