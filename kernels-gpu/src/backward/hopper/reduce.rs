//! The warps that add the consumers' shares of dQ to the sums in global memory.
//!
//! Waiting for a chunk's turn, adding it and passing the turn on take longer than a step. So each consumer has two such
//! warps, which take its chunks in turns.

use super::GROUPS;
use super::dq_share::halves;
use super::layout::Layout;
use super::order::Direction;
use crate::arch;
use crate::backward::dq_sums::{self, CHUNK_SIDE};
use crate::backward::{Config, Params};
use crate::schedule::queue::{Job, Receiver};
use crate::tile::{Consumer, Extent, uniform};

pub const REDUCERS: u32 = 2 * GROUPS;

/// All that the warp with this `index` does.
///
/// # Safety
/// The warp is converged, the layout is initialised, and tiles are scheduled in order, with their keys ascending.
#[inline]
pub unsafe fn run<C: Config>(params: &Params, index: u32) {
    let (group, sums) = (index / 2, &params.dq_sums);
    let (mut jobs, mut shares) = (Receiver::new(Layout::<C>::jobs()), Consumer::new(Layout::<C>::shares(group)));
    let ([queries, columns], mut is_mine) = (halves::<C>(group), index.is_multiple_of(2));
    let bytes = dq_sums::bytes_of_columns(params.dims[0].saturating_sub(CHUNK_SIDE * columns));
    while jobs.has_job(0) {
        let job = jobs.job();
        let direction = Direction::of::<C>(params, &job);
        let Job { tile, blocks } = job;
        let first_head = uniform(sums.head(tile.sequence.batch, tile.kv_head * params.heads));
        let number = uniform(tile.token) / C::PASS.rows() as u32;
        for block in blocks.iter() {
            let start = direction.block::<C>(block) * C::Block::N as u32;
            // A tile that no query sees comes before the first one that does, and has no turn.
            let turn = number.wrapping_sub(first_key(params, start) / C::PASS.rows() as u32);
            for head in first_head..first_head + params.heads {
                if is_mine {
                    let chunk = sums.chunk(head, start / CHUNK_SIDE + queries, columns);
                    add(params, &mut shares, chunk, turn, bytes);
                } else {
                    shares.skip();
                }
                is_mine = !is_mine;
            }
        }
        jobs.advance();
    }
}

/// The first key that a query of a dense batch could see. The pass's window and lengths have the sides exchanged.
#[inline]
fn first_key(params: &Params, query: u32) -> u32 {
    let position = (query + params.schedule.seqlen_q) as i32 - params.schedule.seqlen_k as i32;
    (position - params.window.right).max(0) as u32
}

/// Adds the next share to a chunk, once so many others have been added. A chunk of no `bytes` does not exist: the
/// values are wider than the keys.
#[inline]
unsafe fn add(params: &Params, shares: &mut Consumer, chunk: u32, turn: u32, bytes: u32) {
    let (sums, has_turn) = (&params.dq_sums, (turn as i32 >= 0) & (bytes > 0));
    if has_turn & (turn > 0) {
        arch::wait_for_word(sums.counter(chunk), turn);
    }
    let share = shares.wait();
    arch::fence_async_proxy();
    if has_turn && arch::elect_one() {
        if turn == 0 {
            arch::bulk_store(sums.address_of(chunk), share, bytes);
        } else {
            arch::bulk_add_f32(sums.address_of(chunk), share, bytes);
        }
        arch::bulk_commit();
        arch::bulk_wait_for_reads();
    }
    arch::sync_warp();
    shares.release_by_lane();
    if has_turn && arch::elect_one() {
        arch::bulk_wait();
        arch::release_word(sums.counter(chunk), turn + 1);
    }
    arch::sync_warp();
}
