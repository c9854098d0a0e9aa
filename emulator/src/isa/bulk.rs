//! Bulk copies from shared to global memory.
//!
//! The source is read at once, but nobody may overwrite it without having waited for that. The destination changes
//! only when the thread waits for the whole copy.

use super::{load, store, words};
use crate::block::Block;
use crate::fault::require;
use crate::order::{Agent, Stamp};
use crate::scheduler::with;
use crate::shared::CHUNK;

struct Pending {
    to: u64,
    chunks: Vec<[u32; 4]>,
    adds: bool,
}

/// One warp's bulk copies in flight, oldest first. Only one of its lanes may start any.
#[derive(Default)]
pub(crate) struct BulkQueue {
    copies: Vec<Pending>,
    committed: usize,
    commits: u32,
}

impl BulkQueue {
    pub fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }
}

/// Starts a copy to `to`, of the chunks at these `sources` in shared memory.
pub(super) fn enqueue(block: &mut Block, name: &'static str, to: u64, sources: &[u32], adds: bool) {
    block.global(name, to, sources.len() * CHUNK, CHUNK, true);
    let stamp = Stamp { agent: block.agents.id(Agent::Bulk(block.warp_index())), epoch: block.warp().bulk.commits + 1 };
    let (shared, access) = block.shared_async(name, stamp);
    let chunks = sources.iter().map(|&from| words(shared.read::<CHUNK>(from, &access))).collect();
    block.warp().bulk.copies.push(Pending { to, chunks, adds });
}

fn start(name: &'static str, to: u64, from: u32, bytes: u32, adds: bool) {
    require!(bytes.is_multiple_of(CHUNK as u32), Misaligned, "{name} has {bytes} bytes, not a multiple of 16");
    let sources: Vec<_> = (from..from + bytes).step_by(CHUNK).collect();
    with(|block| enqueue(block, name, to, &sources, adds));
}

/// `cp.async.bulk`, from shared to global memory.
pub fn bulk_store(to: u64, from: u32, bytes: u32) {
    start("cp.async.bulk", to, from, bytes, false);
}

/// `cp.reduce.async.bulk.add.f32`.
pub fn bulk_add_f32(to: u64, from: u32, bytes: u32) {
    start("cp.reduce.async.bulk", to, from, bytes, true);
}

/// `cp.async.bulk.commit_group`.
pub fn bulk_commit() {
    with(|block| {
        let queue = &mut block.warp().bulk;
        (queue.committed, queue.commits) = (queue.copies.len(), queue.commits + 1);
    });
}

/// `cp.async.bulk.wait_group.read 0`.
pub fn bulk_wait_for_reads() {
    with(|block| {
        let stamp = Stamp { agent: block.agents.id(Agent::Bulk(block.warp_index())), epoch: block.warp().bulk.commits };
        block.warp().clock.advance(stamp);
    });
}

/// `cp.async.bulk.wait_group 0`.
pub fn bulk_wait() {
    bulk_wait_for_reads();
    let complete: Vec<_> = with(|block| {
        let queue = &mut block.warp().bulk;
        queue.copies.drain(..std::mem::take(&mut queue.committed)).collect()
    });
    for Pending { to, chunks, adds } in complete {
        for (address, mut chunk) in (to..).step_by(CHUNK).zip(chunks) {
            if adds {
                let before = load::<4>("cp.reduce.async.bulk", address);
                chunk = std::array::from_fn(|i| (f32::from_bits(before[i]) + f32::from_bits(chunk[i])).to_bits());
            }
            store(address, chunk, true);
        }
    }
}
