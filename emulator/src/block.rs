//! The state of one running block.

use std::fmt;

use crate::fault::require;
use crate::isa::{Barrier, BulkQueue, CopyQueue, Mbarrier, Poll, Warpgroup};
use crate::matrix::{Left, Right, Tile};
use crate::order::{Agent, Agents, Clock, Stamp};
use crate::shared::{Access, Shared};
use crate::{Launch, Region};

/// An instruction that several threads execute together, with the operands on which they must agree.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub(crate) struct Collective {
    pub name: &'static str,
    pub operands: [u64; 3],
}

impl Collective {
    #[inline(always)]
    pub fn new<const N: usize>(name: &'static str, operands: [u64; N]) -> Self {
        Self { name, operands: std::array::from_fn(|i| operands.get(i).copied().unwrap_or(0)) }
    }
}

impl PartialEq for Collective {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        (std::ptr::eq(self.name, other.name) || self.name == other.name)
            && self.operands.iter().zip(other.operands).all(|(&a, b)| a == b)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let used = self.operands.iter().rposition(|&operand| operand != 0).map_or(0, |last| last + 1);
        write!(f, "{}", self.name)?;
        self.operands[..used].iter().try_for_each(|operand| write!(f, " {operand:#x}"))
    }
}

/// What a whole warp is blocked on.
#[derive(Clone, Copy)]
pub(crate) enum Parked {
    NamedBarrier(usize),
    Warpgroup,
}

#[derive(Default)]
pub(crate) struct Warp {
    /// Masks of the lanes that can run, that wait at `collective`, and that have returned.
    pub ready: u32,
    pub arrived: u32,
    pub exited: u32,
    pub collective: Collective,
    pub parked: Option<Parked>,
    pub clock: Clock,
    /// What each lane brings to a collective, and takes from it. The results stand until all lanes reach the next one.
    pub inputs: [[u32; 6]; 32],
    pub outputs: [[u32; 32]; 4],
    pub sums: Tile,
    /// Whether `wgmma.fence` has run since the last `wgmma.wait_group`.
    pub wgmma_fenced: bool,
    /// How many wgmma groups the warp has committed, and how many it has waited for.
    pub wgmma_commits: u32,
    pub wgmma_complete: u32,
    pub bulk: BulkQueue,
}

impl Warp {
    pub fn unpark(&mut self) {
        (self.ready, self.parked) = (u32::MAX, None);
    }
}

pub(crate) struct Block {
    /// The running thread.
    pub thread: usize,
    pub index: u32,
    pub grid: u32,
    pub threads: usize,
    /// Threads that have not returned.
    live: usize,
    pub memory: Vec<Region>,
    pub agents: Agents,
    pub shared: Shared,
    pub barriers: [Barrier; 16],
    pub mbarriers: Vec<Mbarrier>,
    pub warps: Vec<Warp>,
    pub warpgroups: Vec<Warpgroup>,
    /// Registers for each thread of each warpgroup, after any `setmaxnreg`.
    pub registers: Vec<Option<u32>>,
    pub copies: Vec<CopyQueue>,
    /// The threads that wait for other blocks.
    pub polls: Vec<Poll>,
    /// Whether it has released a word of global memory since the other blocks were last told.
    pub has_released: bool,
    /// Room for the operands of one matrix instruction: a left one for each warp that takes part.
    pub left: [Left; 4],
    pub right: Right,
}

impl Block {
    pub fn new(launch: &Launch, index: u32) -> Self {
        let threads = launch.threads as usize;
        let agents = Agents { warps: threads / 32 };
        let warp = |index| {
            let mut warp = Warp { ready: u32::MAX, ..Warp::default() };
            warp.clock.advance(Stamp { agent: agents.id(Agent::Warp(index)), epoch: 1 });
            warp
        };
        Self {
            thread: 0,
            index,
            grid: launch.grid,
            threads,
            live: threads,
            memory: launch.memory.to_vec(),
            agents,
            shared: Shared::poisoned(launch.shared_bytes as usize, agents),
            barriers: Default::default(),
            mbarriers: Vec::new(),
            warps: (0..agents.warps).map(warp).collect(),
            warpgroups: (0..threads / 128).map(|_| Warpgroup::default()).collect(),
            registers: vec![None; threads / 128],
            copies: (0..threads).map(|_| CopyQueue::default()).collect(),
            polls: Vec::new(),
            has_released: false,
            left: Default::default(),
            right: Right::default(),
        }
    }

    #[inline(always)]
    pub fn lane(&self) -> usize {
        self.thread % 32
    }

    #[inline(always)]
    pub fn warp_index(&self) -> usize {
        self.thread / 32
    }

    #[inline(always)]
    pub fn warp(&mut self) -> &mut Warp {
        &mut self.warps[self.thread / 32]
    }

    /// The running warp's present.
    #[inline(always)]
    pub fn now(&self) -> Stamp {
        let agent = self.agents.id(Agent::Warp(self.warp_index()));
        Stamp { agent, epoch: self.warps[self.warp_index()].clock.get(agent) }
    }

    /// Starts a new epoch, so that what the running warp has just published does not cover what it does next.
    pub fn tick(&mut self) {
        let now = self.now();
        self.warp().clock.advance(Stamp { epoch: now.epoch + 1, ..now });
    }

    /// Shared memory, and an ordinary access to it by the running warp.
    #[inline(always)]
    pub fn shared(&mut self, instruction: &'static str) -> (&mut Shared, Access<'_>) {
        let (stamp, warp) = (self.now(), &self.warps[self.thread / 32]);
        (&mut self.shared, Access { instruction, clock: &warp.clock, stamp, async_proxy: false })
    }

    /// Shared memory, and an access to it that the running warp starts through the asynchronous proxy.
    #[inline(always)]
    pub fn shared_async(&mut self, instruction: &'static str, stamp: Stamp) -> (&mut Shared, Access<'_>) {
        let (shared, access) = self.shared(instruction);
        (shared, Access { stamp, async_proxy: true, ..access })
    }

    /// Checks an access to global memory, and returns the pointer for it.
    #[inline]
    pub fn global(&self, instruction: &str, address: u64, bytes: usize, align: usize, write: bool) -> *mut u8 {
        let holds = |region: &Region| {
            let room = address.checked_sub(region.address).and_then(|offset| region.bytes.checked_sub(offset));
            room.is_some_and(|room| room >= bytes as u64) && (region.writable || !write)
        };
        require!(
            self.memory.iter().any(holds),
            OutOfBounds,
            "{instruction} touches {bytes} bytes at {address:#x}, outside the {} global memory",
            if write { "writable" } else { "readable" }
        );
        require!(
            address.is_multiple_of(align as u64),
            Misaligned,
            "{instruction} needs {align}-byte alignment at {address:#x}"
        );
        std::ptr::with_exposed_provenance_mut(address as usize)
    }

    /// Blocks all lanes of the running warp.
    pub fn park(&mut self, reason: Parked) {
        let warp = self.warp();
        (warp.ready, warp.parked) = (0, Some(reason));
    }

    /// Records that the running thread has returned, and checks that it leaves nothing in flight.
    pub fn exit_thread(&mut self) {
        let lane = 1 << self.lane();
        require!(self.copies[self.thread].is_empty(), MissingWait, "the thread exits with a cp.async in flight");
        self.live -= 1;
        let warp = self.warp();
        warp.ready &= !lane;
        warp.exited |= lane;
        if warp.exited == u32::MAX {
            // Barrier 0 may be waiting for everyone, which no longer includes this warp.
            self.settle(0);
        }
        if self.live == 0 {
            self.exit();
        }
    }

    fn exit(&self) {
        let mut seen = Clock::default();
        self.warps.iter().for_each(|warp| seen.join(&warp.clock));
        for barrier in &self.mbarriers {
            require!(
                seen.covers(barrier.last_copy),
                MissingWait,
                "the block exits with a TMA copy in flight on {barrier}"
            );
        }
        let is_copying = self.warps.iter().any(|warp| !warp.bulk.is_empty());
        require!(!is_copying, MissingWait, "the block exits with a bulk copy in flight");
        for group in &self.warpgroups {
            require!(seen.covers(group.last_issue), MissingWait, "the block exits with a wgmma in flight");
        }
    }

    /// Wakes the threads whose word of global memory has come, and tells whether there were any.
    pub fn wake_polls(&mut self) -> bool {
        let before = self.polls.len();
        for Poll { thread, .. } in self.polls.extract_if(.., |poll| poll.found() == poll.value) {
            self.warps[thread / 32].ready |= 1 << (thread % 32);
        }
        self.polls.len() < before
    }

    /// One line for each warp that has not finished, saying what it waits for.
    pub fn describe_waits(&self) -> String {
        let mut text = String::new();
        for (index, warp) in self.warps.iter().enumerate().filter(|(_, warp)| warp.exited != u32::MAX) {
            let mut waits: Vec<_> = self.mbarriers.iter().filter_map(|barrier| barrier.describe_wait(index)).collect();
            let poll = self.polls.iter().find(|poll| poll.thread / 32 == index);
            waits.extend(poll.map(|poll| format!("a global word to go from {} to {}", poll.found(), poll.value)));
            if warp.arrived != 0 {
                waits.push(format!("lanes {:#010x} to reach {}", !warp.arrived, warp.collective));
            }
            waits.extend(warp.parked.map(|parked| match parked {
                Parked::NamedBarrier(id) => format!("barrier {id} ({})", self.barriers[id]),
                Parked::Warpgroup => format!("its warpgroup to reach {}", warp.collective),
            }));
            text += &format!("\n  block {}, warp {index} waits for {}", self.index, waits.join(" and "));
        }
        text
    }
}
