//! The main loop for short tiles, whose start and end take more instructions than their keys.
//!
//! One warp cannot issue those fast enough to keep a scheduler busy. So this loop overlaps nothing, and in return needs
//! so few registers that a multiprocessor holds two CTAs: four warpgroups, which fill each other's waits.

use super::ConsumerWarpgroup;
use crate::arch;
use crate::config::Config;
use crate::forward::fallback::{Suspects, fallback};
use crate::forward::{epilogue::epilogue, mask, tanh};
use crate::mask::Visit;
use crate::softmax::{Moves, Output, SecondLevel, Softmax};
use crate::tile::{Extent, any};
use core::hint::cold_path;

impl<C: Config> ConsumerWarpgroup<'_, C> {
    /// Works through the CTA's tiles.
    #[inline]
    pub unsafe fn run_stepwise(mut self) {
        while self.jobs.has_job(arch::opaque(0)) {
            let suspects = if self.has_rows() { self.attend_stepwise() } else { self.pass_over() };
            fallback::<C>(self.params, self.rows(), suspects);
            self.jobs.advance();
        }
    }

    /// Whether some of the warpgroup's rows exist.
    #[inline]
    unsafe fn has_rows(&self) -> bool {
        any(self.rows().load().tile.query(64 * self.group.index).exists)
    }

    #[inline]
    unsafe fn attend_stepwise(&mut self) -> Suspects {
        let (params, blocks) = (self.params, self.jobs.job().blocks);
        let (q, mask) = (self.queries(self.q.wait()), mask::<C>(params, self.rows()));
        let (mut softmax, mut output) = (Softmax::<C>::new(&params.score_mod), Output::<C>::zero());
        let mut block = blocks.first();
        loop {
            let mut scores = self.start_scores(&q, self.k.wait()).wait::<0>();
            self.k.release_by_lane();
            let visit = Visit::at(block * C::Keys::N as u32);
            if params.score_mod.is_active() {
                cold_path();
                params.score_mod.apply(&mut scores, mask.rows, visit.start, tanh::<C>());
            }
            mask.apply_by_bits(&mut scores, visit, Softmax::<C>::MASKED);
            let rescale = softmax.update_max(&mut scores, mask.exists, Moves::USUAL);
            let p = softmax.probabilities(scores);
            let p = softmax.accept(p);
            // A second copy of the loop, for the first block, would not fit the instruction cache.
            if arch::opaque(block) != blocks.first() && rescale.is_needed() | SecondLevel::<C>::is_due(block) {
                cold_path();
                output.rescale(rescale);
                self.flush_if_due(&mut output, &mut softmax, block);
            }
            output = self.start_values(output, &p).wait::<0>();
            self.v.release_by_lane();
            if blocks.is_last(block) {
                break;
            }
            block = blocks.after(block);
        }
        self.q.release_by_lane();
        if SecondLevel::<C>::has_flushed(blocks, blocks.last()) {
            self.second_level().merge(&mut output, &mut softmax, self.flushed_rows());
        }
        epilogue(params, self.rows(), &softmax, &output, false, |_, _| ())
    }

    /// Hands the tile's stages back unread.
    #[inline]
    unsafe fn pass_over(&mut self) -> Suspects {
        self.q.wait();
        self.q.release_by_lane();
        for _ in self.jobs.job().blocks.iter() {
            for stages in [&mut self.k, &mut self.v] {
                stages.wait();
                stages.release_by_lane();
            }
        }
        Suspects::NONE
    }
}
