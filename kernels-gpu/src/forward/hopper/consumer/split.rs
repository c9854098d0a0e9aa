//! The end of a CTA that takes one [split](super::super::splits) of a tile.

use super::{ConsumerWarpgroup, Progress};
use crate::arch;
use crate::config::Config;
use crate::forward::{epilogue::epilogue, fallback::fallback, key_blocks};
use crate::softmax::{Output, SecondLevel, Softmax};
use crate::tile::uniform;

impl<C: Config> ConsumerWarpgroup<'_, C> {
    /// There is at most one job, but outside a loop LLVM would not inline the main loop's rare branches.
    #[inline]
    pub unsafe fn run_split(mut self) {
        while self.jobs.has_job(arch::opaque(0)) {
            self.attend_split();
            self.jobs.advance();
        }
    }

    /// Attends to the split's keys. The last warp to finish a fragment merges its splits, and ends the tile.
    #[inline]
    unsafe fn attend_split(&mut self) {
        let (params, q) = (self.params, self.queries(self.q.wait()));
        let scores = self.start_scores(&q, self.k.wait()).wait::<0>();
        let (Progress { mut softmax, p, output, .. }, blocks) = self.attend(&q, scores);
        let mut output = self.group.ping_pong(|| self.start_values(output, &p)).wait::<0>();
        if SecondLevel::<C>::has_flushed(blocks, blocks.last()) {
            self.second_level().merge(&mut output, &mut softmax, self.flushed_rows());
        }
        let tile = self.rows().load().tile;
        let (count, rooms) =
            (params.splits.count(key_blocks::<C>(params, &tile)), params.splits.rooms::<C>(self.rows()));
        let count = uniform(count);
        if count > 1 {
            rooms.store(&softmax, &output);
            if !rooms.is_last(count) {
                return;
            }
            (softmax, output) = (Softmax::new(&params.score_mod), Output::zero());
            (0..count).for_each(|split| softmax.include(rooms.maxes(split)));
            (0..count).for_each(|split| rooms.add_to(&mut output, &softmax, split));
        }
        let suspects = epilogue(params, self.rows(), &softmax, &output, false, |_, _| ());
        fallback::<C>(params, self.rows(), suspects);
    }
}
