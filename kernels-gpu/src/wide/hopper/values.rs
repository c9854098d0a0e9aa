//! A warpgroup of values: adds each block's P V to its columns of the output, and stores those.

use super::layout::{Half, Layout, Message, SCORES_BARRIER, load_partials};
use super::load::wait_for_keys;
use crate::arch;
use crate::schedule::queue::Receiver;
use crate::tile::{
    Accumulator, Consumer, Element, Extent, InFlight, InHalves, N, Product, Storage, Warpgroup, any, lane,
};
use crate::wide::output::{self, Ending};
use crate::wide::{Config, LONG, Params};
use crate::work::{SharedRows, WorkTile};
use core::hint::{cold_path, select_unpredictable};

type Values<C> = Accumulator<<C as Config>::Columns>;

/// # Safety
/// The whole warpgroup calls it, converged, under the kernel's contract.
#[inline]
pub unsafe fn run<C: Config>(params: &Params, group: u32, warp: u32) {
    let (mut jobs, mut messages) = (Receiver::new(Layout::<C>::jobs()), Consumer::new(Layout::<C>::messages()));
    let (mut stages, interval) = (Consumer::new(Layout::<C>::values(group)), (LONG / C::Keys::N) as u32);
    while jobs.has_job(0) {
        let (count, mut done) = (jobs.job().blocks.count(), 0);
        let values = loop {
            let (mut values, mut factors, end) = (Values::<C>::zero(), [1.0; 2], count.min(done + interval));
            let has_flushed = done > 0;
            loop {
                values = add_block::<C>(params, (values, &mut factors), [&mut messages, &mut stages], group);
                done += 1;
                if done == end {
                    break;
                }
            }
            if has_flushed {
                cold_path();
                add_second_level::<C>(params, &mut values, factors);
            }
            if done == count {
                break values;
            }
            flush::<C>(params, &values);
        };
        let (factors, kept) = Message::<C>::at(messages.wait(), arch::thread_idx()).words();
        let rows = SharedRows { address: jobs.tile_address(), first: 16 * warp };
        // The zero keeps what follows from the rows out of the main loop's registers.
        let zero = WorkTile::opaque_zero(rows.address);
        let rows = SharedRows { first: rows.first + zero, ..rows };
        let (place, first) = ((&rows.load(), load_partials(rows.address)), group * C::Columns::N as u32 + zero);
        output::store::<C>(params, place, (values, first), Ending { factors, kept });
        messages.release_by_lane();
        jobs.advance();
    }
}

/// Adds the next block's P V to the `values`. The factors that it rescales them by also go into `all_factors`.
#[inline(always)]
unsafe fn add_block<C: Config>(
    params: &Params,
    (mut values, all_factors): (Values<C>, &mut [f32; 2]),
    [messages, stages]: [&mut Consumer; 2],
    group: u32,
) -> Values<C> {
    let (stage, v) =
        (messages.wait(), Half::<C>::at(if C::SHAPE.is_mla { stages.wait() } else { wait_for_keys(params, stages) }));
    let message = Message::<C>::at(stage, arch::thread_idx());
    let (factors, _) = message.words();
    if arch::vote_any((factors[0] != 1.0) | (factors[1] != 1.0)) {
        values.scale_rows(factors);
        *all_factors = [0, 1].map(|row| all_factors[row] * factors[row]);
    }
    // The lanes ask each warp of scores whether its mask hides keys.
    if arch::vote_any(Message::<C>::at(stage, 33 * lane()).words().1[0] != 0) {
        cold_path();
        take_out_non_finite::<C>(&mut values, &message, v, [SCORES_BARRIER + 1 + group, params.forward().zero]);
    }
    let p = message.p();
    values.pin();
    let product = InFlight::start(values, |values| values.add_product(&p, InHalves(v)));
    messages.release_by_lane();
    let values = product.wait::<0>();
    stages.release_by_lane();
    values
}

/// A P of 0 does not cancel a NaN or an infinity. So if a block that hides keys has such values, this makes the
/// outputs that see them NaN, and replaces them by 0.
#[inline]
unsafe fn take_out_non_finite<C: Config>(
    values: &mut Values<C>,
    message: &Message<C>,
    v: Half<C>,
    [barrier, zero]: [u32; 2],
) {
    let mut found = 0;
    for_each_chunk::<C>(v, zero, |_, words| {
        found |= words.map(C::Element::non_finite_halves).into_iter().fold(0, |a, b| a | b)
    });
    if !any(arch::barrier_any(barrier, Warpgroup::THREADS, found != 0)) {
        return;
    }
    let mut step = zero;
    while step < C::Keys::N as u32 / 16 {
        let visible = message.step_of_p(step).map(|pair| C::Element::ONES & ((!pair >> 15 & 0x1_0001) * 0xffff));
        for pair in 0..C::Columns::N / 16 {
            let words = v.part::<N<16>>(16 * step).right_operand(0, pair);
            let flags = words.map(|word| C::Element::ONES & C::Element::non_finite_halves(word));
            for half in 0..2 {
                let counts = arch::mma(C::Element::FORMAT, visible, [flags[2 * half], flags[2 * half + 1]], [0.0; 4]);
                let fragment = &mut values.fragments_mut()[2 * pair + half];
                *fragment = core::array::from_fn(|i| select_unpredictable(counts[i] > 0.0, f32::NAN, fragment[i]));
            }
        }
        step += 1;
    }
    arch::barrier_any(barrier, Warpgroup::THREADS, false);
    let finite = |word| word & !C::Element::non_finite_halves(word);
    for_each_chunk::<C>(v, zero, |address, words| arch::store_shared_x4(address, words.map(finite)));
    arch::fence_async_proxy();
    arch::barrier_any(barrier, Warpgroup::THREADS, false);
}

/// Shares a tile among the warpgroup's threads, 16 bytes at a time. The `zero` keeps the loop from being unrolled.
#[inline]
unsafe fn for_each_chunk<C: Config>(tile: Half<C>, zero: u32, mut visit: impl FnMut(u32, [u32; 4])) {
    let (first, mut done) = (tile.row(0, 0) + 16 * (arch::opaque(arch::thread_idx()) % Warpgroup::THREADS), zero);
    while done < Half::<C>::BYTES {
        let addresses = [0, 1].map(|i| first + done + i * 16 * Warpgroup::THREADS);
        let chunks = addresses.map(|address| arch::load_shared_x4(address));
        (0..2).for_each(|i| visit(addresses[i], chunks[i]));
        done += 2 * 16 * Warpgroup::THREADS;
    }
}

/// Moves the `values` of a long sum to its second level in the workspace.
#[inline]
unsafe fn flush<C: Config>(params: &Params, values: &Values<C>) {
    let place = second_level::<C>(params);
    for j in 0..C::Columns::N / 8 {
        arch::store_global_x4(place(j), values.fragments()[j].map(f32::to_bits), true);
    }
}

/// Adds what was flushed, times the `factors` that have rescaled the `values` since.
#[inline]
unsafe fn add_second_level<C: Config>(params: &Params, values: &mut Values<C>, factors: [f32; 2]) {
    let place = second_level::<C>(params);
    for j in 0..C::Columns::N / 8 {
        let (stored, fragment) = (arch::load_global_x4(place(j), true), &mut values.fragments_mut()[j]);
        *fragment = core::array::from_fn(|i| arch::fma(f32::from_bits(stored[i]), factors[i / 2], fragment[i]));
    }
}

/// The address of each of this thread's fragments there.
#[inline]
fn second_level<C: Config>(params: &Params) -> impl Fn(usize) -> u64 {
    let thread = arch::opaque(arch::thread_idx()) - 2 * Warpgroup::THREADS;
    let first = params.second_level + arch::block_idx() as u64 * C::SHAPE.second_level_bytes() + 16 * thread as u64;
    move |j| first + j as u64 * (16 * C::SHAPE.column_groups() * Warpgroup::THREADS) as u64
}
