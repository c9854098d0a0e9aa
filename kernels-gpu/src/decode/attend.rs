//! The main loop: the warps stream a split's keys and values, and each stores a partial result for its rows and keys.

use super::{Config, KeyStage, ROWS, STAGES, partial};
use crate::arch;
use crate::mask::{Entry, Mask};
use crate::params::Forward;
use crate::score::{ScoreMod, Tanh};
use crate::softmax::OnlineSoftmax;
use crate::split::Split;
use crate::tile::{Accumulator, Extent, FLUSH_INTERVAL, N, Operand, Shared, Threads, uniform, warp, widening};
use crate::work::{SharedRows, WorkTile};

/// How the warps divide a tile: by fragments of rows first, and those left over by keys.
pub struct WarpLayout {
    /// The rows up to the last that exists.
    pub rows: u32,
    /// Warps that share a fragment of rows.
    pub key_warps: u32,
    /// This warp's first row.
    first_row: u32,
    /// Its index among those warps, and `key_warps` or more if it only loads.
    key_warp: u32,
    warp: u32,
}

impl WarpLayout {
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn new<C: Config>(tile: &WorkTile) -> Self {
        let rows = (tile.sequence.queries - tile.token).min(ROWS >> tile.pack_log2) << tile.pack_log2;
        let (warp, row_bits) = (warp(), (rows > 16) as u32 + (rows > 32) as u32);
        let key_warps = (C::WARPS >> row_bits).min((C::Keys::N / C::Step::N) as u32);
        Self { rows, key_warps, first_row: 16 * (warp & ((1 << row_bits) - 1)), key_warp: warp >> row_bits, warp }
    }

    /// Where a `key_warp` stores its partial result for a row. This reuses the stages' memory.
    #[inline]
    pub fn partial_address<C: Config>(&self, key_warp: u32, row: u32) -> u32 {
        arch::shared_base() + (key_warp * self.rows + row) * partial::shared_bytes::<C::Dim>()
    }

    #[inline]
    fn attends(&self) -> bool {
        (self.key_warp < self.key_warps) & (self.first_row < self.rows)
    }
}

/// Runs a split, and stores each warp's partial result. `meanwhile` runs while the first keys are on their way. It
/// returns the tile and its score mod, so that the caller need not keep them in registers.
///
/// # Safety
/// The whole CTA calls it, converged, under the kernel's contract, and nothing else uses shared memory.
#[inline(always)]
pub unsafe fn attend<C: Config>(
    params: &Forward,
    Split { tile, blocks, .. }: &Split,
    warps: &WarpLayout,
    meanwhile: impl FnOnce(),
) -> (WorkTile, ScoreMod) {
    let address = arch::shared_base() + STAGES * KeyStage::<C>::BYTES + warps.warp * WorkTile::BYTES;
    tile.store_for_warp(address, 0);
    // The queries pass through the last stage, or stay there if they are too wide for the registers.
    let holds_queries = C::Dim::N <= 128;
    let stages = if holds_queries { STAGES } else { STAGES - 1 };
    let stage = |block: u32| KeyStage::<C>::nth(arch::shared_base(), (block - blocks.start) % stages);
    let start_loading = |block: u32| {
        if block < blocks.end {
            let listed = if C::IS_CUSTOM { params.custom.lists.block(block) } else { block };
            stage(block).start_loading(C::THREADS, params, &WorkTile::load(address).0, Some(address), listed);
        }
    };
    let finish_loading = || {
        if holds_queries {
            arch::cp_async_wait::<{ STAGES - 2 }>()
        } else {
            arch::cp_async_wait::<{ STAGES - 3 }>()
        }
        arch::sync_threads();
    };

    let q = Shared::<C::Element, N<{ ROWS as usize }>, C::Dim>::at(
        arch::shared_base() + (STAGES - 1) * KeyStage::<C>::BYTES,
    );
    let start_loading_queries = || {
        let source = |_, row| (tile.query_address(&params.q, tile.query(row)), row < warps.rows);
        // The usual tile is one fragment, and its latency counts.
        let threads = Threads::all(C::THREADS);
        match (warps.rows, C::WARPS) {
            (..=16, 4) => q.part::<N<16>>(0).copy_rows(threads, params.head_dim, source),
            (..=32, 8) => q.part::<N<32>>(0).copy_rows(threads, params.head_dim, source),
            _ => q.copy_rows(threads, params.head_dim, source),
        }
    };
    start_loading(blocks.start);
    start_loading_queries();
    for ahead in 1..stages - 1 {
        arch::cp_async_commit();
        start_loading(blocks.start + ahead);
    }
    arch::cp_async_commit();
    meanwhile();
    let mask = Mask::new(
        &params.window,
        C::IS_CUSTOM.then_some(&params.custom),
        SharedRows { address, first: warps.first_row },
    );
    let score_mod = params.score_mod_of::<C::Cached>(tile);
    // The keys' descale must not reach the bias.
    let score_mod = if C::IS_FP8 && C::IS_CUSTOM && params.bias.exists() { score_mod.unfused() } else { score_mod };
    finish_loading();
    let load = |first, step| if C::IS_FP8 { q.left_operand_by_quads(first, step) } else { q.left_operand(first, step) };
    let held = if holds_queries {
        Operand::<C::Element, C::Dim>::from_steps(|step| load(if warps.attends() { warps.first_row } else { 0 }, step))
    } else {
        Operand::zero()
    };
    let q = |step| if holds_queries { held.step(step) } else { load(warps.first_row, step) };

    let (mut softmax, mut values) = (OnlineSoftmax::new(), Accumulator::zero());
    let is_long = blocks.end - blocks.start > warps.key_warps * (FLUSH_INTERVAL / C::Keys::N) as u32;
    for block in blocks.clone() {
        finish_loading();
        start_loading(block + stages - 1);
        arch::cp_async_commit();
        let mut first = if warps.attends() { warps.key_warp * C::Step::N as u32 } else { C::Keys::N as u32 };
        let entry = C::IS_CUSTOM.then(|| Entry(uniform(params.custom.lists.entry(block).0)));
        while first < C::Keys::N as u32 {
            let start = entry.map_or(block, Entry::block) * C::Keys::N as u32 + first;
            let (k, v) = (stage(block).k.part(first), stage(block).v.part::<C::Step>(first));
            first += warps.key_warps * C::Step::N as u32;
            // A split has the keys that any query of its sequence sees, and hidden ones would take the slow product.
            if !C::IS_CUSTOM && mask.is_far_from::<C::Step>(start) {
                continue;
            }
            let visit = mask.visit_from::<C::Step>(start, entry.is_some_and(Entry::is_partial));
            if visit.is_hidden::<C::Step>() {
                continue;
            }
            let mut scores = dot_products::<C>(q, k);
            score_mod.apply(&mut scores, mask.rows, start, Tanh::Precise);
            if C::IS_CUSTOM && params.bias.exists() {
                params.bias.add::<C::Element, _>(&mut scores, &mask.rows.load(), None, start);
            }
            mask.apply(&mut scores, visit, f32::NEG_INFINITY);
            let p = softmax.update(scores, &score_mod);
            let care = (is_long, params.zero);
            if C::IS_FP8 {
                mask.add_product(&mut values, p, &widening::Widened(v, C::FAMILY), visit, care);
            } else {
                mask.add_product(&mut values, p, &v.cast::<C::Element>(), visit, care);
            }
        }
    }

    arch::sync_threads();
    if warps.attends() {
        let place = |row: u32| {
            (warps.first_row + row < warps.rows)
                .then(|| warps.partial_address::<C>(warps.key_warp, warps.first_row + row))
        };
        partial::store_partial::<C>(&values, softmax.maxes_and_sums(), place);
    }
    arch::sync_threads();
    (WorkTile::load(address).0, score_mod)
}

/// The keys of one step.
type Part<C> = Shared<<C as Config>::Cached, <C as Config>::Step, <C as Config>::Dim>;

/// # Safety
/// The warp is converged, and nothing is writing the keys.
#[inline]
unsafe fn dot_products<C: Config>(q: impl Fn(usize) -> [u32; 4], k: Part<C>) -> Accumulator<C::Step> {
    let mut scores = [Accumulator::zero(); 2];
    if C::IS_FP8 {
        widening::add_transposed_product::<C::Element, _, _>(C::FAMILY, &mut scores[0], q, k);
    } else {
        warp::add_transposed_product(&mut scores, 1, |_, step| q(step), k);
    }
    scores[0]
}
