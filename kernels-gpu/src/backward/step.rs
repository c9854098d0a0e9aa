//! The arithmetic between a pass's products: from dot products to P, and on to dS.

use super::block::Block;
use super::note::Note;
use super::refine::RowSums;
use super::stats::{Field, RowStats};
use super::{BiasTile, Config, Params, bias_bytes};
use crate::arch;
use crate::dropout::{DropoutMask, Source, negate_unless, zero_unless};
use crate::mask::{Entry, Mask};
use crate::tile::{Accumulator, Extent, N, Operand, any, uniform};
use crate::work::{Rows, SharedRows};
use core::hint::{cold_path, select_unpredictable};

pub type Scores<C> = Accumulator<<C as Config>::Block>;
pub type LeftOperand<C> = Operand<<C as Config>::Element, <C as Config>::Block>;

/// # Safety
/// The warp is converged, and the row statistics have been written.
#[inline]
pub unsafe fn has_extreme_rows(params: &Params) -> bool {
    uniform(arch::load_global(params.is_extreme)) != 0
}

/// Whether the launch has nothing to do.
///
/// # Safety
/// As [`has_extreme_rows`].
#[inline]
pub unsafe fn is_idle<C: Config>(params: &Params) -> bool {
    !C::PASS.is_over_keys() && params.only_refines_extremes != 0 && !has_extreme_rows(params)
}

/// One fragment of a tile's rows. Every method needs a converged warp and the tile still in shared memory, under the
/// kernel's contract.
pub struct Fragment<'a, C: Config> {
    params: &'a Params,
    pub mask: Mask<'a>,
    has_extreme_rows: bool,
    has_missing_rows: bool,
    /// If the rows are queries: their shifts, negated deltas and sums.
    shifts: [f32; 2],
    deltas: [f32; 2],
    sums: RowSums,
    note: Note,
    bias: BiasTile<C>,
}

impl<'a, C: Config> Fragment<'a, C> {
    const IS_OVER_KEYS: bool = C::PASS.is_over_keys();

    /// `room` is the address of the tile's stages for the bias, which its [notes](Note) follow.
    #[inline]
    pub unsafe fn new(params: &'a Params, rows: SharedRows, has_extreme_rows: bool, room: u32) -> Self {
        let (note, drops) = (
            Note::of(room + bias_bytes::<C>(), rows.first, C::PASS.masking),
            C::PASS.has_options && params.dropout.is_on(),
        );
        if drops {
            let rows = &rows.load();
            note.set_source(params.dropout.source(rows, Self::first_head(params, rows)));
        }
        if C::PASS.can_fill_panel() && (C::HAS_BIAS || !drops) {
            let rows @ Rows { tile, first } = &rows.load();
            let head = params.panel.head_number(tile.sequence.batch, Self::first_head(params, rows), C::HAS_BIAS);
            note.set_panel_row(params.panel.row(head, (tile.token + first) / 16));
        }
        let stats = Self::stationary_stats(params, &rows.load());
        let (shifts, deltas) = (stats.map(|row_stats| row_stats.shift), stats.map(|row_stats| -row_stats.delta));
        Self {
            params,
            mask: Mask::new(&params.window, C::IS_CUSTOM.then_some(&params.custom), rows),
            has_extreme_rows,
            has_missing_rows: Self::IS_OVER_KEYS && any(!rows.load().query(15).exists),
            shifts,
            deltas,
            sums: RowSums::default(),
            note,
            bias: BiasTile::<C>::of(room, rows.first),
        }
    }

    #[inline]
    unsafe fn stationary_stats(params: &Params, rows: &Rows) -> [RowStats; 2] {
        if Self::IS_OVER_KEYS { Default::default() } else { RowStats::of_rows(&params.stats, rows) }
    }

    /// A block with what a custom mask hides of it from this fragment.
    #[inline(always)]
    pub unsafe fn visit(&self, block: Block) -> Block {
        let visit = match (C::IS_CUSTOM, Self::IS_OVER_KEYS) {
            (false, _) => block.visit,
            (true, false) => self.mask.visit::<C::Block>(block.listed.entry),
            (true, true) => self.mask.visit_queries::<C::Block>(block.listed.entry, |rows| self.head(rows, block.head)),
        };
        Block { visit, ..block }
    }

    /// Starts copying the bias, if there is one, of a block in one of the streamed heads.
    #[inline]
    pub unsafe fn request_bias(&self, entry: Entry, head: u32) {
        if self.is_biased() {
            let rows = &self.mask.rows.load();
            let streamed_head = Self::IS_OVER_KEYS.then(|| self.head(rows, head));
            self.bias.request(&self.params.bias, rows, streamed_head, entry.block() * C::Block::N as u32);
            arch::cp_async_commit();
        }
    }

    #[inline]
    pub fn is_biased(&self) -> bool {
        C::HAS_BIAS && self.params.bias.exists()
    }

    /// Adds the bias, which has arrived, and requests that of the next step.
    #[inline(always)]
    unsafe fn add_bias(&self, scores: &mut Scores<C>, block: Block) {
        if self.is_biased() {
            let streamed_head = Self::IS_OVER_KEYS.then_some(|rows: &Rows| self.head(rows, block.head));
            self.bias.add(scores, &self.params.bias, self.mask.rows, streamed_head, block.start());
            if block.listed.next_head >= 0 {
                self.request_bias(block.listed.next, block.listed.next_head as u32);
            }
        }
    }

    /// Turns a block's dot products into dS, and into P after dropout. It asks for dP as late as it can, and may rescale
    /// the `first` of the tile's gradients so far.
    ///
    /// Without a score mod no branch follows the mask, so that ptxas puts other work between the exponentials.
    #[inline(always)]
    pub unsafe fn differentiate(
        &mut self,
        mut dots: Scores<C>,
        dp: impl FnOnce() -> Scores<C>,
        block: Block,
        first: &mut Accumulator<C::Columns>,
    ) -> [LeftOperand<C>; 2] {
        if C::PASS.has_options && self.params.score_mod.is_active() {
            return self.with_score_mod(dots, dp(), block, first);
        }
        self.add_bias(&mut dots, block);
        self.mask.apply(&mut dots, block.visit, f32::NEG_INFINITY);
        self.handle_extremes(&mut dots, block, first);
        if C::PASS.has_options && self.params.dropout.is_on() {
            self.to_exponents(&mut dots, block);
            return self.with_dropout(dots, dp(), block);
        }
        self.to_exponents(&mut dots, block);
        let block = block.with_deltas::<C>();
        dots.update(|exponent, _, _| arch::exp2(exponent));
        let mut dp = dp();
        self.subtract_deltas(&mut dp, block);
        [self.compute_ds(dp, dots, self.refines_deltas()), dots.narrow()]
    }

    /// Takes the logarithms of P. A P that dropout removes is made negative: dS takes its size, and dV a 0.
    #[inline(always)]
    unsafe fn with_dropout(&mut self, mut p: Scores<C>, mut dp: Scores<C>, block: Block) -> [LeftOperand<C>; 2] {
        self.dropout_mask(block).for_each::<C::Block>(|row, offset, kept| {
            let p = p.entry_mut(row, offset);
            *p = arch::exp2(*p);
            zero_unless(dp.entry_mut(row, offset), kept);
            if C::PASS.computes_dv() {
                negate_unless(p, kept);
            }
        });
        self.subtract_deltas(&mut dp, block);
        [self.compute_ds(dp, p, !Self::IS_OVER_KEYS), p.narrow_relu()]
    }

    /// Takes the dot products.
    #[inline(always)]
    unsafe fn with_score_mod(
        &mut self,
        mut p: Scores<C>,
        mut dp: Scores<C>,
        block: Block,
        first: &mut Accumulator<C::Columns>,
    ) -> [LeftOperand<C>; 2] {
        let (refines, is_capped) = (self.refines_deltas(), self.params.score_mod.is_capped());
        if C::PASS.computes_ds() {
            self.apply_dropout(&mut dp, block);
        }
        self.subtract_deltas(&mut dp, block);
        if refines && is_capped {
            self.sum_residuals_first(&p, &dp, block);
        }
        self.modify(&mut p, &mut dp, block, block.start());
        self.add_bias(&mut p, block);
        self.mask.apply(&mut p, block.visit, f32::NEG_INFINITY);
        self.handle_extremes(&mut p, block, first);
        self.to_probabilities(&mut p, block);
        let ds = self.compute_ds(dp, p, refines && !is_capped);
        if C::PASS.computes_dv() {
            self.apply_dropout(&mut p, block);
        }
        [ds, p.narrow()]
    }

    #[inline]
    fn refines_deltas(&self) -> bool {
        C::PASS.has_options && !Self::IS_OVER_KEYS && arch::opaque(self.params.refines_deltas) != 0
    }

    /// Makes the scores of rows with an extreme LSE small enough for [`Self::to_exponents`].
    #[inline(always)]
    unsafe fn handle_extremes(&mut self, scores: &mut Scores<C>, block: Block, first: &mut Accumulator<C::Columns>) {
        if self.has_extreme_rows {
            if !Self::IS_OVER_KEYS {
                first.scale_rows(self.sums.raise_bases(self.params, &self.mask.rows.load(), scores.reduce(arch::max)));
            }
            self.subtract_bases(scores, block);
        }
    }

    /// Zeroes the entries that dropout removes, if the launch has it.
    #[inline(always)]
    unsafe fn apply_dropout(&self, entries: &mut Scores<C>, block: Block) {
        if self.params.dropout.is_on() {
            let mask = self.dropout_mask(block);
            mask.for_each::<C::Block>(|row, offset, kept| zero_unless(entries.entry_mut(row, offset), kept));
            // Otherwise ptxas loads the row statistics before it, into the generator's registers.
            arch::scheduling_fence(self.params.zero);
        }
    }

    /// Makes a block's dS fit for dQ, which sums over the rows, where keys that do not exist are loaded as zeros. Their
    /// P can have any size.
    #[inline]
    pub unsafe fn clear_missing_rows(&self, ds: &mut LeftOperand<C>) {
        if self.has_missing_rows {
            cold_path();
            ds.keep_rows(self.mask.rows.load().mine().map(|key| key.exists));
        }
    }

    #[inline]
    pub fn fills_panel(&self) -> bool {
        C::PASS.can_fill_panel() && self.params.panel.is_on()
    }

    /// Stores dS, or P in a pass without dS. Only if it [fills a panel](Self::fills_panel).
    #[inline]
    pub unsafe fn fill_panel(&self, ds: &LeftOperand<C>, p: &LeftOperand<C>, block: Block) {
        let stored = if C::PASS.computes_ds() { ds } else { p };
        self.params.panel.store(self.note.panel_row(), block.head, block.start(), stored);
    }

    #[inline]
    unsafe fn dropout_mask(&self, block: Block) -> DropoutMask {
        let Source { key, row } = self.note.source();
        self.params.dropout.mask(Source { key: key.wrapping_add(block.head), row }, block.start(), Self::IS_OVER_KEYS)
    }

    /// Turns scores into the logarithms of P.
    #[inline(always)]
    unsafe fn to_exponents<W: Extent>(&self, scores: &mut Accumulator<W>, block: Block) {
        let scale = self.params.score_mod.scale_log2;
        self.update(scores, block, Field::Shift, |score, shift| arch::fma(score, scale, shift));
    }

    #[inline]
    unsafe fn subtract_deltas(&self, gradients: &mut Scores<C>, block: Block) {
        if C::PASS.computes_ds() {
            let keep_scale = if C::PASS.has_options { self.params.dropout.keep_scale } else { 1.0 };
            self.update(gradients, block, Field::Delta, |gradient, delta| arch::fma(gradient, keep_scale, delta));
        }
    }

    /// dS, from `dP - delta` and P. It adds P to the row sums, and dS too if the products `are_residuals`.
    #[inline]
    fn compute_ds(&mut self, mut gradients: Scores<C>, mut p: Scores<C>, are_residuals: bool) -> LeftOperand<C> {
        if are_residuals {
            self.sums.add_residuals(p, gradients);
        }
        if !Self::IS_OVER_KEYS {
            self.sums.add_probabilities(&p);
        }
        gradients.update(|gradient, row, offset| gradient * arch::abs(*p.entry_mut(row, offset)));
        gradients.narrow()
    }

    /// Sums the residuals before they are multiplied by a softcap's slope. That computes P once more, in parts that fit
    /// in the registers.
    #[inline(always)]
    unsafe fn sum_residuals_first(&mut self, dots: &Scores<C>, gradients: &Scores<C>, block: Block) {
        for index in 0..C::Block::N / 8 {
            let (mut p, start) = (dots.part::<N<8>>(index), block.start() + 8 * index as u32);
            self.modify(&mut p, &mut Accumulator::zero(), block, start);
            if self.is_biased() {
                self.params.bias.add::<C::Element, _>(&mut p, &self.mask.rows.load(), None, start);
            }
            self.mask.apply_to_part(&mut p, block.visit, 8 * index, f32::NEG_INFINITY);
            if self.has_extreme_rows {
                self.subtract_bases(&mut p, block);
            }
            self.to_probabilities(&mut p, block);
            self.sums.add_residuals(p, gradients.part(index));
        }
    }

    /// Applies the score mod to a block's columns from `start`.
    #[inline(always)]
    unsafe fn modify<W: Extent>(
        &self,
        dots: &mut Accumulator<W>,
        gradients: &mut Accumulator<W>,
        block: Block,
        start: u32,
    ) {
        let omits_slope = C::HAS_BIAS && C::PASS.can_store_ds() && self.params.omits_slope != 0;
        let gradients = (gradients, if omits_slope { 0.0 } else { 1.0 });
        self.params.score_mod.differentiate(dots, gradients, self.mask.rows, |rows| self.head(rows, block.head), start);
    }

    #[inline(always)]
    unsafe fn to_probabilities<W: Extent>(&self, scores: &mut Accumulator<W>, block: Block) {
        self.to_exponents(scores, block);
        scores.update(|exponent, _, _| arch::exp2(exponent));
    }

    /// A huge logit is rounded as its base was, so the two cancel exactly. Other queries keep their bits.
    #[inline(always)]
    unsafe fn subtract_bases<W: Extent>(&self, scores: &mut Accumulator<W>, block: Block) {
        let scale = self.params.score_mod.scale;
        let inverse_scale = arch::reciprocal(f32::from_bits(arch::opaque(scale.to_bits())));
        self.update(scores, block, Field::Base, |score, base| {
            let excess = arch::min_nan(arch::fma(score, scale, 0.0) - base, 1.0);
            select_unpredictable(base != 0.0, excess * inverse_scale, score)
        });
    }

    /// The query head of a tile's first block.
    #[inline]
    fn first_head(params: &Params, rows: &Rows) -> u32 {
        if Self::IS_OVER_KEYS { rows.tile.kv_head * params.heads } else { rows.tile.head }
    }

    /// The query head that is one of the `streamed` ones.
    #[inline]
    fn head(&self, rows: &Rows, streamed: u32) -> u32 {
        Self::first_head(self.params, rows) + streamed
    }

    /// Replaces each entry by `f(entry, x)`, where `x` is one field of its query's row statistics. In a pass over keys,
    /// `entries` must be the whole block.
    #[inline(always)]
    unsafe fn update<W: Extent>(
        &self,
        entries: &mut Accumulator<W>,
        block: Block,
        field: Field,
        f: impl Fn(f32, f32) -> f32,
    ) {
        if !Self::IS_OVER_KEYS {
            let stationary = match field {
                Field::Shift => self.shifts,
                Field::Delta => self.deltas,
                Field::Base => {
                    Self::stationary_stats(self.params, &self.mask.rows.load()).map(|row_stats| row_stats.base)
                }
            };
            return entries.update(|entry, row, _| f(entry, stationary[row]));
        }
        for pair in 0..W::N / 16 {
            let preloaded = match field {
                Field::Shift => block.shifts.get(pair),
                Field::Delta => block.deltas.get(pair),
                Field::Base => None,
            };
            let stats = preloaded.unwrap_or_else(|| block.stats.load::<W>(field, pair));
            for i in 0..8 {
                let entry = &mut entries.fragments_mut()[2 * pair + i / 4][i % 4];
                *entry = f(*entry, stats[i / 4 * 2 + i % 2]);
            }
        }
    }

    /// Ends one part of a split tile.
    #[inline]
    pub unsafe fn finish_part(&self, rows: &Rows, part: u32) {
        if !Self::IS_OVER_KEYS {
            self.sums.store_part(self.params, rows, part);
        }
    }

    /// Ends the tile, and returns the factor on each row of its gradients.
    #[inline]
    pub unsafe fn finish(&self, rows: &Rows) -> [f32; 2] {
        if Self::IS_OVER_KEYS || self.params.has_all_keys == 0 {
            return [1.0; 2];
        }
        self.sums.refine_stats(self.params, rows, [self.shifts, self.deltas.map(|delta| -delta)])
    }
}
