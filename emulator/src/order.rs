//! The happens-before order, as vector clocks.
//!
//! Whatever touches shared memory is an *agent* with a count of its own, its *epoch*. A warp's clock holds the latest
//! epoch of each agent that the warp has synchronised with. Asynchronous units are agents too, so "was waited for",
//! "was fenced" and "is behind a barrier" are all one comparison, and its answer does not depend on the schedule.

/// An index into a [`Clock`].
pub(crate) type AgentId = u16;

/// What an [`AgentId`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Agent {
    /// A `cp.async` that has not been waited for. No clock ever covers it.
    CpAsync,
    /// The owner of an mbarrier's eight bytes. No clock ever covers it.
    MbarrierState,
    /// A warp's ordinary accesses. The epoch advances at each release.
    Warp(usize),
    /// The same accesses as the asynchronous proxy sees them: behind, until a proxy fence.
    Fenced(usize),
    /// The reads of a warp's bulk copies. The epoch is the number of the commit group.
    Bulk(usize),
    /// A warpgroup's wgmma reads. The epoch is the number of the commit group.
    Wgmma(usize),
    /// The copies that signal one mbarrier, numbered in order of initialisation. The epoch is the number of the phase.
    Tma(usize),
}

/// Numbers the agents of a block with this many warps.
#[derive(Clone, Copy)]
pub(crate) struct Agents {
    pub warps: usize,
}

impl Agents {
    #[inline]
    pub fn id(self, agent: Agent) -> AgentId {
        (match agent {
            Agent::CpAsync => 0,
            Agent::MbarrierState => 1,
            Agent::Warp(warp) => 2 + warp,
            Agent::Fenced(warp) => 2 + self.warps + warp,
            Agent::Bulk(warp) => 2 + 2 * self.warps + warp,
            Agent::Wgmma(group) => 2 + 3 * self.warps + group,
            Agent::Tma(barrier) => self.first_tma() + barrier,
        }) as AgentId
    }

    #[inline]
    pub fn agent(self, id: AgentId) -> Agent {
        match usize::from(id) {
            0 => Agent::CpAsync,
            1 => Agent::MbarrierState,
            id if id < 2 + self.warps => Agent::Warp(id - 2),
            id if id < 2 + 2 * self.warps => Agent::Fenced(id - 2 - self.warps),
            id if id < 2 + 3 * self.warps => Agent::Bulk(id - 2 - 2 * self.warps),
            id if id < self.first_tma() => Agent::Wgmma(id - 2 - 3 * self.warps),
            id => Agent::Tma(id - self.first_tma()),
        }
    }

    fn first_tma(self) -> usize {
        2 + 3 * self.warps + self.warps / 4
    }
}

/// A point in one agent's history. The default precedes everything.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub agent: AgentId,
    pub epoch: u32,
}

/// The latest epoch known of each agent.
#[derive(Clone, Default)]
pub(crate) struct Clock(Vec<u32>);

impl Clock {
    #[inline]
    pub fn get(&self, agent: AgentId) -> u32 {
        self.0.get(usize::from(agent)).copied().unwrap_or(0)
    }

    #[inline]
    pub fn covers(&self, stamp: Stamp) -> bool {
        self.get(stamp.agent) >= stamp.epoch
    }

    pub fn advance(&mut self, to: Stamp) {
        let index = usize::from(to.agent);
        self.grow(index + 1);
        self.0[index] = self.0[index].max(to.epoch);
    }

    /// Learns all that `other` knows.
    pub fn join(&mut self, other: &Self) {
        self.grow(other.0.len());
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }

    /// Keeps only what `other` knows too.
    pub fn meet(&mut self, other: &Self) {
        self.0.truncate(other.0.len());
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.min(*own));
    }

    fn grow(&mut self, len: usize) {
        if self.0.len() < len {
            self.0.resize(len, 0);
        }
    }
}
