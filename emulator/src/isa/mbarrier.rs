//! Barriers in shared memory, which count arrivals and the bytes of TMA copies.

use std::fmt;

use crate::FaultKind;
use crate::block::Block;
use crate::fault::{raise, require};
use crate::order::{Agent, AgentId, Clock, Stamp};
use crate::scheduler::{suspend, with};
use crate::shared::{Access, BASE};

/// The hardware keeps each count in 20 bits.
const COUNT_LIMIT: u32 = 1 << 20;

#[derive(Default)]
pub(crate) struct Mbarrier {
    address: u32,
    agent: AgentId,
    initialised: Stamp,
    arrivals: u32,
    /// How many phases are complete, and what the current one still lacks.
    phases: u32,
    pending: u32,
    pending_bytes: i64,
    /// What has been released so far, and what had been when the last phase completed.
    released: Clock,
    completed: Clock,
    /// The threads that wait for the current phase.
    waiters: Vec<usize>,
    pub last_copy: Stamp,
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the mbarrier at shared offset {}", self.address - BASE)
    }
}

impl Mbarrier {
    /// The end of the current phase.
    fn phase_end(&self) -> Stamp {
        Stamp { agent: self.agent, epoch: self.phases + 1 }
    }

    pub fn describe_wait(&self, warp: usize) -> Option<String> {
        let Self { phases, pending, pending_bytes, .. } = self;
        let waits = self.waiters.iter().any(|thread| thread / 32 == warp);
        waits.then(|| format!("{self} (phase {phases} lacks {pending} arrivals and {pending_bytes} bytes)"))
    }
}

impl Block {
    /// The index of the mbarrier at `address`, if the running warp may use it.
    fn find_mbarrier(&self, name: &str, address: u32) -> usize {
        let offset = address.wrapping_sub(BASE) as i32;
        let clock = &self.warps[self.warp_index()].clock;
        let found = self.mbarriers.iter().position(|m| m.address == address && clock.covers(m.initialised));
        found.unwrap_or_else(|| {
            raise(
                FaultKind::Race,
                format!("{name} at shared offset {offset} is not ordered after an mbarrier.init there"),
            )
        })
    }

    /// The index of the mbarrier at `address`, and whether its phase of this `parity` is complete. If so, the running
    /// warp acquires what was released with it.
    fn test_mbarrier(&mut self, name: &str, address: u32, parity: u32) -> (usize, bool) {
        require!(parity < 2, IllegalInstruction, "{name} has parity {parity}; it must be 0 or 1");
        let index = self.find_mbarrier(name, address);
        let (barrier, clock) = (&self.mbarriers[index], &mut self.warps[self.thread / 32].clock);
        let is_complete = barrier.phases % 2 != parity;
        if is_complete && clock.get(barrier.agent) < barrier.phases {
            clock.join(&barrier.completed);
        }
        (index, is_complete)
    }

    /// Ties a copy to the current phase of the mbarrier at `address`. Returns its index, and the stamp for the writes.
    pub(crate) fn start_copy(&mut self, name: &str, address: u32) -> (usize, Stamp) {
        let index = self.find_mbarrier(name, address);
        let barrier = &mut self.mbarriers[index];
        barrier.last_copy = barrier.phase_end();
        (index, barrier.last_copy)
    }

    /// Counts arrivals and bytes (positive when expected, negative when landed), and ends the phase if none is left.
    pub(crate) fn count_on_mbarrier(&mut self, index: usize, arrivals: u32, bytes: i64) {
        let barrier = &mut self.mbarriers[index];
        require!(barrier.pending >= arrivals, Race, "{barrier} gets more arrivals in one phase than it expects");
        barrier.pending -= arrivals;
        barrier.pending_bytes += bytes;
        require!(
            barrier.pending_bytes.abs() < COUNT_LIMIT.into(),
            IllegalInstruction,
            "{barrier} counts 2^20 bytes or more"
        );
        if barrier.pending == 0 && barrier.pending_bytes == 0 {
            barrier.released.advance(barrier.phase_end());
            barrier.completed.join(&barrier.released);
            (barrier.phases, barrier.pending) = (barrier.phases + 1, barrier.arrivals);
            for thread in barrier.waiters.drain(..) {
                self.warps[thread / 32].ready |= 1 << (thread % 32);
            }
        }
    }
}

/// `mbarrier.init`. From here on, any other access to the eight bytes is a fault.
pub fn mbarrier_init(address: u32, arrivals: u32) {
    require!((1..COUNT_LIMIT).contains(&arrivals), IllegalInstruction, "mbarrier.init expects {arrivals} arrivals");
    with(|block| {
        let (agents, initialised) = (block.agents, block.now());
        let (shared, access) = block.shared("mbarrier.init");
        let stamp = Stamp { agent: agents.id(Agent::MbarrierState), epoch: 1 };
        shared.write(address, [0xff; 8], &Access { stamp, ..access });
        let agent = agents.id(Agent::Tma(block.mbarriers.len()));
        let barrier = Mbarrier { address, agent, initialised, arrivals, pending: arrivals, ..Mbarrier::default() };
        block.mbarriers.push(barrier);
    });
}

/// `mbarrier.arrive`, where `active` holds.
#[inline]
pub fn mbarrier_arrive(address: u32, active: bool) {
    if active {
        mbarrier_expect(address, 0);
    }
}

/// `mbarrier.arrive.expect_tx`.
pub fn mbarrier_expect(address: u32, bytes: u32) {
    with(|block| {
        let index = block.find_mbarrier("mbarrier.arrive", address);
        block.mbarriers[index].released.join(&block.warps[block.thread / 32].clock);
        block.tick();
        block.count_on_mbarrier(index, 1, bytes.into());
    });
}

/// `mbarrier.test_wait.parity`.
pub fn mbarrier_test(address: u32, parity: u32) -> bool {
    with(|block| block.test_mbarrier("mbarrier.test_wait", address, parity).1)
}

/// `mbarrier.try_wait.parity`, until it succeeds.
pub fn mbarrier_wait(address: u32, parity: u32) {
    let try_wait = |block: &mut Block| {
        let (index, is_complete) = block.test_mbarrier("mbarrier.try_wait", address, parity);
        if !is_complete {
            block.mbarriers[index].waiters.push(block.thread);
            block.warps[block.thread / 32].ready &= !(1 << (block.thread % 32));
        }
        is_complete
    };
    while !with(try_wait) {
        suspend();
    }
}
