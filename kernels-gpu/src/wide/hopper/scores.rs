//! The warpgroup of scores: loads a job's queries, and turns each block of keys into its P.

use super::layout::{ExtraColumns, Half, Layout, Message, SCORES_BARRIER, Whole, load_partials};
use super::load::wait_for_keys;
use crate::arch;
use crate::mask::{Mask, Visit};
use crate::schedule::queue::Receiver;
use crate::tile::{Accumulator, Consumer, Extent, InFlight, N, Producer, Threads, Warpgroup};
use crate::wide::scorer::{P, Scorer};
use crate::wide::{Config, Params};
use crate::work::SharedRows;

/// # Safety
/// The whole warpgroup calls it, converged, under the kernel's contract.
#[inline]
pub unsafe fn run<C: Config>(params: &Params, warp: u32) {
    let (mut jobs, mut messages) = (Receiver::new(Layout::<C>::jobs()), Producer::new(Layout::<C>::messages()));
    let mut parts = [0, 1].map(|part| Consumer::new(Layout::<C>::part(part)));
    while jobs.has_job(0) {
        let (job, rows) = (jobs.job(), SharedRows { address: jobs.tile_address(), first: 16 * warp });
        let threads =
            Threads { count: Warpgroup::THREADS, index: arch::opaque(arch::thread_idx()) % Warpgroup::THREADS };
        arch::barrier_sync(SCORES_BARRIER, Warpgroup::THREADS);
        Layout::<C>::queries().start_loading(threads, params, &job.tile);
        arch::cp_async_commit();
        let mut scorer = Scorer::<C>::new(params, rows);
        arch::cp_async_wait::<0>();
        arch::fence_async_proxy();
        arch::barrier_sync(SCORES_BARRIER, Warpgroup::THREADS);

        for place in job.blocks.last()..job.blocks.first() + 1 {
            let block = scorer.block(place);
            let (mut p, factors) = scorer.probabilities(dot_products::<C>(params, &mut parts), &block);
            let hides_keys = scorer.mask.hides_keys::<C::Keys>(block.visit, 0);
            if hides_keys {
                mark_hidden::<C>(&mut p, &scorer.mask, block.visit);
            }
            let stage = messages.acquire();
            let message = Message::<C>::at(stage.address, arch::thread_idx());
            message.set_words(factors, [hides_keys.into(), 0]);
            message.set_p(&p);
            stage.publish();
        }
        let ending = scorer.finish(load_partials(rows.address), true);
        let stage = messages.acquire();
        Message::<C>::at(stage.address, arch::thread_idx()).set_words(ending.factors, ending.kept);
        stage.publish();
        jobs.advance();
    }
}

/// Those with the next block. In MLA the warpgroups of values release it.
#[inline]
unsafe fn dot_products<C: Config>(params: &Params, parts: &mut [Consumer; 2]) -> Accumulator<C::Keys> {
    let q = Layout::<C>::queries();
    let (main, extra) = (q.main.opaque().part::<N<64>>(0), q.extra.opaque().part::<N<64>>(0));
    if !C::SHAPE.is_mla {
        let keys = Whole::<C>::at(wait_for_keys(params, &parts[0]));
        let scores =
            InFlight::start(Accumulator::zero(), |scores| scores.set_transposed_product(main, keys)).wait::<0>();
        parts[0].release_by_lane();
        return scores;
    }
    let first = wait_for_keys(params, &parts[0]);
    let scores = InFlight::start(Accumulator::zero(), |scores| {
        scores.set_transposed_product(main.columns(0), Half::<C>::at(first));
        let second = wait_for_keys(params, &parts[1]);
        arch::wgmma_fence();
        scores.transposed_product(main.columns(C::Columns::N as u32), Half::<C>::at(second), true);
        scores.transposed_product(extra, ExtraColumns::<C>::at(second + Half::<C>::BYTES), true);
    });
    parts.iter_mut().for_each(Consumer::skip);
    scores.wait::<0>()
}

/// Makes the P of each hidden key -0.
#[inline]
unsafe fn mark_hidden<C: Config>(p: &mut P<C>, mask: &Mask, visit: Visit) {
    let mut signs = Accumulator::<C::Keys>::zero();
    mask.apply(&mut signs, visit, -0.0);
    let signs = signs.narrow::<C::Element>();
    for j in 0..C::Keys::N / 8 {
        p.pairs_mut()[j] = [0, 1].map(|row| p.pairs()[j][row] | signs.pairs()[j][row]);
    }
}
