//! The way from one fragment's dot products to its P, and the end of its softmax.

use super::jobs::Partials;
use super::keys::Entries;
use super::output::Ending;
use super::{Config, Params};
use crate::arch;
use crate::mask::{Mask, Visit};
use crate::score::{ScoreMod, Tanh};
use crate::softmax::OnlineSoftmax;
use crate::tile::{Accumulator, E4m3, Extent, Operand, column};
use crate::work::SharedRows;
use core::hint::select_unpredictable;
use core::marker::PhantomData;

pub type P<C> = Operand<<C as Config>::Element, <C as Config>::Keys>;

/// How far a logit may be above its row max. Rescaling 512 columns delays the product with the values.
const SLACK: f32 = 2.0;

/// What is known of a block before its dot products.
pub struct Block {
    pub visit: Visit,
    entries: Entries,
}

/// Every method needs a converged warp and the rows' tile still in shared memory, under the kernel's contract.
pub struct Scorer<'a, C> {
    params: &'a Params,
    pub mask: Mask<'a>,
    score_mod: ScoreMod,
    softmax: OnlineSoftmax,
    config: PhantomData<C>,
}

impl<'a, C: Config> Scorer<'a, C> {
    #[inline]
    pub unsafe fn new(params: &'a Params, rows: SharedRows) -> Self {
        let forward = params.forward();
        Self {
            params,
            mask: Mask::new(&forward.window, C::SHAPE.is_general.then_some(&forward.custom), rows),
            score_mod: params.score_mod(&rows.load().tile, C::SHAPE.is_general),
            softmax: OnlineSoftmax::new(),
            config: PhantomData,
        }
    }

    /// The block at a `place` among the job's.
    #[inline(always)]
    pub unsafe fn block(&self, place: u32) -> Block {
        let visit = match C::SHAPE.is_general {
            true => self.mask.visit::<C::Keys>(self.params.forward().custom.lists.entry(place)),
            false => Visit::at(place * C::Keys::N as u32),
        };
        let entries = Entries::load::<C::Keys>(&self.params.indices, || self.mask.rows.load().tile, visit.start);
        Block { visit, entries }
    }

    /// A block's P after dropout, and the factors on the output so far.
    #[inline(always)]
    pub unsafe fn probabilities(&mut self, mut scores: Accumulator<C::Keys>, block: &Block) -> (P<C>, [f32; 2]) {
        let (forward, rows, start) = (self.params.forward(), self.mask.rows, block.visit.start);
        self.score_mod.apply(&mut scores, rows, start, Tanh::Precise);
        if C::SHAPE.is_general && forward.bias.exists() {
            forward.bias.add::<C::Element, _>(&mut scores, &rows.load(), None, start);
        }
        self.mask.apply(&mut scores, block.visit, f32::NEG_INFINITY);
        block.entries.apply(&self.params.indices, &mut scores);
        let (mut p, factors) = self.softmax.update_within(SLACK, scores, &self.score_mod);
        if C::SHAPE.is_general && forward.dropout.is_on() {
            let rows = &rows.load();
            forward.dropout.mask(forward.dropout.source(rows, rows.tile.head), start, false).apply(&mut p);
        }
        (p, factors)
    }

    /// If it `stores`, this writes the rows' LSEs, or the row maxes and sums of their partial results.
    #[inline]
    pub unsafe fn finish(&self, partials: Partials, stores: bool) -> Ending {
        let (forward, rows, stats) = (self.params.forward(), self.mask.rows.load(), self.softmax.maxes_and_sums());
        let (tile, mut ending) = (&rows.tile, Ending::UNCHANGED);
        for (row, query) in rows.mine().into_iter().enumerate() {
            let wanted = stores & query.exists & (column() == 0);
            if partials.exist() {
                let address = partials.of_query(self.params, tile, query) + 4 * forward.value_dim as u64;
                arch::store_global_x2(address, [stats[row].max, stats[row].sum].map(f32::to_bits), wanted);
                continue;
            }
            let is_empty = self.params.hides_at_will() & (stats[row].sum == 0.0);
            let is_masked = forward.window.is_fully_masked(tile, query.token) | is_empty;
            let result = stats[row].result::<C::Element>(&self.score_mod).unless_masked(is_masked);
            let result = result.with_sink(&self.score_mod, query);
            let wants_lse = wanted & (forward.lse.address != 0);
            arch::store_global(tile.query_address(&forward.lse, query), result.lse.to_bits(), wants_lse);
            ending.factors[row] = result.normaliser * forward.value_descale::<E4m3>(tile) * forward.dropout.keep_scale;
            ending.kept[row] = select_unpredictable(is_masked, 0, 1);
        }
        ending
    }
}
