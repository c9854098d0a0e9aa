//! Accesses to global memory on which blocks may race.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use super::global;
use crate::scheduler::{suspend, with};

/// An acquiring load, spelled so that it is valid on read-only pages too.
///
/// # Safety
/// `word` is aligned and in a region.
unsafe fn acquire(word: *const u32) -> u32 {
    // SAFETY: the caller of `launch` keeps regions readable, and blocks race on them only through atomics.
    let value = unsafe { &*word.cast::<AtomicU32>() }.load(Relaxed);
    fence(Acquire);
    value
}

fn atomic_u64(address: u64, active: bool, operation: impl FnOnce(&AtomicU64) -> u64) -> u64 {
    if !active {
        return 0;
    }
    // SAFETY: the address is aligned and in a writable region, on which blocks race only through atomics.
    operation(unsafe { AtomicU64::from_ptr(global("atom.global", address, true)) })
}

/// `ld.global.cg.v4.b32` where `active` holds, and zeros elsewhere.
pub fn load_fresh_x4(address: u64, active: bool) -> [u32; 4] {
    if !active {
        return [0; 4];
    }
    let first = global::<[u32; 4]>("ld.global.cg", address, false).cast::<u32>();
    // SAFETY: `global` has checked all four words.
    std::array::from_fn(|i| unsafe { acquire(first.add(i)) })
}

/// `atom.global.add.u32` where `active` holds, and 0 elsewhere.
pub fn atomic_add(address: u64, value: u32, active: bool) -> u32 {
    if !active {
        return 0;
    }
    // SAFETY: the address is aligned and in a writable region, on which blocks race only through atomics.
    unsafe { AtomicU32::from_ptr(global("atom.global", address, true)) }.fetch_add(value, AcqRel)
}

/// `atom.acq_rel.gpu.add.u64`: the old value where `active` holds, and 0 elsewhere.
pub fn atomic_add_u64(address: u64, x: u64, active: bool) -> u64 {
    atomic_u64(address, active, |word| word.fetch_add(x, AcqRel))
}

/// `atom.global.add.u64`, which orders no more than [`atomic_add_u64`].
pub fn atomic_add_u64_relaxed(address: u64, x: u64, active: bool) -> u64 {
    atomic_add_u64(address, x, active)
}

/// `atom.global.cas.b64`: the old value where `active` holds, and 0 elsewhere.
pub fn atomic_cas_u64(address: u64, expected: u64, new: u64, active: bool) -> u64 {
    atomic_u64(address, active, |word| word.compare_exchange(expected, new, AcqRel, Acquire).unwrap_or_else(|old| old))
}

/// A thread that waits for a word of global memory to take a value.
#[derive(Clone, Copy)]
pub(crate) struct Poll {
    pub thread: usize,
    word: *const u32,
    pub value: u32,
}

impl Poll {
    pub fn found(&self) -> u32 {
        // SAFETY: `wait_for_word` has checked the address.
        unsafe { acquire(self.word) }
    }
}

/// `ld.acquire.gpu.b32`, until it gives `value`.
pub fn wait_for_word(address: u64, value: u32) {
    let poll = Poll { thread: with(|block| block.thread), word: global("ld.acquire", address, false), value };
    if poll.found() != value {
        with(|block| {
            block.polls.push(poll);
            block.warp().ready &= !(1 << (poll.thread % 32));
        });
        suspend();
    }
}

/// `st.release.gpu.b32`.
pub fn release_word(address: u64, value: u32) {
    // SAFETY: the address is aligned and in a writable region, on which blocks race only through atomics.
    unsafe { AtomicU32::from_ptr(global("st.release", address, true)) }.store(value, Release);
    with(|block| block.has_released = true);
}
