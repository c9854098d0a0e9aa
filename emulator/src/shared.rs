//! A block's shared memory, and the record of who last touched each part of it.

use crate::FaultKind;
use crate::fault::{raise, require};
use crate::order::{Agent, Agents, Clock, Stamp};

/// The shared address of the first byte. It is not 0, so a kernel that forgets to add it faults.
pub(crate) const BASE: u32 = 1024;

/// The unit of tracking, and of swizzling.
pub(crate) const CHUNK: usize = 16;

/// Where the 128-byte swizzle puts an address: bits 7 to 9 flip bits 4 to 6.
#[inline]
pub(crate) fn swizzle(address: u32) -> u32 {
    address ^ (address >> 3 & 0x70)
}

/// Who is making an access, and what they have synchronised with.
pub(crate) struct Access<'a> {
    pub instruction: &'static str,
    pub clock: &'a Clock,
    pub stamp: Stamp,
    /// Whether it goes through the asynchronous proxy, as wgmma and TMA do.
    pub async_proxy: bool,
}

/// One past access to some bytes of a chunk.
#[derive(Clone, Copy, Default)]
struct Touch {
    epoch: u32,
    agent: u16,
    bytes: u16,
}

impl Touch {
    fn stamp(self) -> Stamp {
        Stamp { agent: self.agent, epoch: self.epoch }
    }

    #[inline]
    fn record(&mut self, stamp: Stamp, bytes: u16) {
        let earlier = if self.stamp() == stamp { self.bytes } else { 0 };
        *self = Self { epoch: stamp.epoch, agent: stamp.agent, bytes: bytes | earlier };
    }
}

/// A chunk's last write and a few recent reads. Forgetting an access can hide a race, but cannot invent one.
#[derive(Clone, Copy, Default)]
struct History {
    write: Touch,
    reads: [Touch; 3],
}

pub(crate) struct Shared {
    bytes: Vec<u8>,
    history: Vec<History>,
    agents: Agents,
}

impl Shared {
    /// Every byte starts as 0xFF, which is NaN in each float format.
    pub fn poisoned(bytes: usize, agents: Agents) -> Self {
        Self { bytes: vec![0xff; bytes], history: vec![History::default(); bytes.div_ceil(CHUNK)], agents }
    }

    /// Reads `N` bytes, a power of two up to a chunk.
    #[inline(always)]
    pub fn read<const N: usize>(&mut self, address: u32, access: &Access) -> [u8; N] {
        let (offset, bytes) = self.locate::<N>(address, access.instruction);
        self.check_last_write(offset, bytes, access);
        let reads = &mut self.history[offset / CHUNK].reads;
        reads[usize::from(access.stamp.agent) % reads.len()].record(access.stamp, bytes);
        self.bytes[offset..offset + N].try_into().expect("the range has N bytes")
    }

    /// Writes `N` bytes, a power of two up to a chunk.
    #[inline(always)]
    pub fn write<const N: usize>(&mut self, address: u32, value: [u8; N], access: &Access) {
        let (offset, bytes) = self.locate::<N>(address, access.instruction);
        self.check_last_write(offset, bytes, access);
        for read in self.history[offset / CHUNK].reads {
            if read.bytes & bytes != 0 && !access.clock.covers(read.stamp()) {
                self.conflict(offset, access, read, "read");
            }
        }
        self.overwrite(address, value, access.stamp);
    }

    /// Completes a write whose address [`Self::write`] has already checked.
    #[inline(always)]
    pub fn overwrite<const N: usize>(&mut self, address: u32, value: [u8; N], stamp: Stamp) {
        let offset = (address - BASE) as usize;
        let (history, bytes) = (&mut self.history[offset / CHUNK], byte_mask::<N>(offset));
        history.write.record(stamp, bytes);
        history.reads.iter_mut().for_each(|read| read.bytes &= !bytes);
        self.bytes[offset..offset + N].copy_from_slice(&value);
    }

    #[inline(always)]
    fn locate<const N: usize>(&self, address: u32, instruction: &str) -> (usize, u16) {
        let (offset, size) = (address.wrapping_sub(BASE) as usize, self.bytes.len());
        require!(
            offset + N <= size,
            OutOfBounds,
            "{instruction} touches {N} bytes at shared offset {}, outside the block's {size} bytes",
            offset as i32
        );
        require!(
            offset.is_multiple_of(N),
            Misaligned,
            "{instruction} needs {N}-byte alignment at shared offset {offset}"
        );
        (offset, byte_mask::<N>(offset))
    }

    #[inline(always)]
    fn check_last_write(&self, offset: usize, bytes: u16, access: &Access) {
        let write = self.history[offset / CHUNK].write;
        if write.bytes & bytes == 0 {
            return;
        }
        if !access.clock.covers(write.stamp()) {
            self.conflict(offset, access, write, "write");
        }
        if access.async_proxy
            && let Agent::Warp(warp) = self.agents.agent(write.agent)
        {
            require!(
                access.clock.get(self.agents.id(Agent::Fenced(warp))) >= write.epoch,
                MissingFence,
                "{} touches shared offset {offset} after an ordinary store, with no fence.proxy.async between",
                access.instruction
            );
        }
    }

    #[cold]
    fn conflict(&self, offset: usize, access: &Access, earlier: Touch, verb: &str) -> ! {
        let (kind, what) = match self.agents.agent(earlier.agent) {
            Agent::CpAsync => (FaultKind::MissingWait, "before the cp.async that writes it has been waited for".into()),
            Agent::Tma(_) => (FaultKind::MissingWait, "before the TMA copy that writes it has been waited for".into()),
            Agent::Bulk(_) => (FaultKind::MissingWait, "before the bulk copy that reads it has been waited for".into()),
            Agent::Wgmma(_) => (FaultKind::MissingWait, "before the wgmma that reads it has been waited for".into()),
            Agent::MbarrierState => (FaultKind::Race, "which holds an mbarrier".into()),
            Agent::Warp(warp) | Agent::Fenced(warp) => {
                (FaultKind::Race, format!("with no barrier since a {verb} by warp {warp}"))
            }
        };
        raise(kind, format!("{} touches shared offset {offset} {what}", access.instruction))
    }
}

#[inline(always)]
fn byte_mask<const N: usize>(offset: usize) -> u16 {
    (((1u32 << N) - 1) << (offset % CHUNK)) as u16
}
