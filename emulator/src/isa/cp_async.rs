//! `cp.async`: a thread's own asynchronous copies, which land when it waits for them.

use std::collections::VecDeque;

use super::{bytes, load};
use crate::order::{Agent, Stamp};
use crate::scheduler::with;
use crate::shared::{Access, CHUNK};

struct Pending {
    group: usize,
    to: u32,
    bytes: [u8; CHUNK],
}

/// One thread's copies in flight, oldest first.
#[derive(Default)]
pub(crate) struct CopyQueue {
    copies: VecDeque<Pending>,
    commits: usize,
}

impl CopyQueue {
    pub fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }
}

/// `cp.async.cg` of 16 bytes. Unless `valid`, it writes zeros and reads nothing.
pub fn cp_async(to: u32, from: u64, valid: bool) {
    let bytes = if valid { bytes(load::<4>("cp.async", from)) } else { [0; CHUNK] };
    with(|block| {
        let stamp = Stamp { agent: block.agents.id(Agent::CpAsync), epoch: 1 };
        let (shared, access) = block.shared("cp.async");
        shared.write(to, [0xff; CHUNK], &Access { stamp, ..access });
        let queue = &mut block.copies[block.thread];
        queue.copies.push_back(Pending { group: queue.commits, to, bytes });
    });
}

/// `cp.async.ca`, which differs only in the caches that it passes.
pub fn cp_async_cached(to: u32, from: u64, valid: bool) {
    cp_async(to, from, valid);
}

/// `cp.async.commit_group`.
pub fn cp_async_commit() {
    with(|block| block.copies[block.thread].commits += 1);
}

/// `cp.async.mbarrier.arrive.noinc`. The copies land at once.
pub fn cp_async_arrive(barrier: u32) {
    cp_async_commit();
    cp_async_wait(0);
    super::mbarrier_arrive(barrier, true);
}

/// `cp.async.wait_group`. What lands counts as an ordinary store by this thread.
pub fn cp_async_wait(pending: u32) {
    with(|block| {
        let now = block.now();
        let queue = &mut block.copies[block.thread];
        let complete = queue.commits.saturating_sub(pending as usize);
        while let Some(copy) = queue.copies.pop_front_if(|copy| copy.group < complete) {
            block.shared.overwrite(copy.to, copy.bytes, now);
        }
    });
}
