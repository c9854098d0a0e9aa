//! Checks a launch and spreads its blocks over the CPU's cores.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use rayon::prelude::*;

use crate::fault::accept;
use crate::progress::Running;
use crate::scheduler::run_block;
use crate::stack::{MAX_STACKS, Stacks};
use crate::{Fault, FaultKind};

/// The most shared memory that any modelled GPU gives a block.
const MAX_SHARED_BYTES: u32 = 227 * 1024;

/// A range of host memory that the kernel may use as global memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The host address of the first byte.
    pub address: u64,
    /// The length.
    pub bytes: u64,
    /// Whether the kernel may store here.
    pub writable: bool,
}

/// The shape of a one-dimensional launch. Fill what you need and take the rest from `Launch::default()`.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    /// The number of blocks.
    pub grid: u32,
    /// Threads in a block: a multiple of 32, up to 1024.
    pub threads: u32,
    /// Dynamic shared memory of each block.
    pub shared_bytes: u32,
    /// Chooses the order in which warps and lanes run.
    pub seed: u64,
    /// All the global memory that the kernel may touch.
    pub memory: &'a [Region],
    /// Called, from any thread, with the number of blocks finished so far and `grid`.
    pub progress: Option<&'a (dyn Fn(u32, u32) + Sync)>,
}

impl Default for Launch<'_> {
    fn default() -> Self {
        Self { grid: 1, threads: 32, shared_bytes: 0, seed: 0, memory: &[], progress: None }
    }
}

impl Launch<'_> {
    fn check(&self) -> Result<(), Fault> {
        let Self { grid, threads, shared_bytes, .. } = *self;
        accept!((1..1 << 31).contains(&grid), "grid is {grid}; it must be positive and under 2^31");
        accept!(
            (32..=1024).contains(&threads) && threads.is_multiple_of(32),
            "threads is {threads}; it must be a multiple of 32 from 32 to 1024"
        );
        accept!(
            shared_bytes <= MAX_SHARED_BYTES,
            "shared_bytes is {shared_bytes}; it must be at most {MAX_SHARED_BYTES}"
        );
        Ok(())
    }
}

/// Runs `body` once for each GPU thread.
///
/// # Errors
/// The first fault of the lowest block that has one. Global memory may then be partly written.
///
/// # Safety
/// Until this returns, whatever the kernel touches of `launch.memory` must be valid to read, and to write where it is
/// `writable`, and nothing else may write it. A block must not write what another reads by TMA.
pub unsafe fn launch(launch: &Launch, body: &(dyn Fn() + Sync)) -> Result<(), Fault> {
    launch.check()?;
    let threads = launch.threads as usize;
    let workers = rayon::current_num_threads().min(launch.grid as usize).min(MAX_STACKS / threads);
    let stacks = (0..workers).map(|_| Stacks::take(threads)).collect::<Result<Vec<_>, _>>()?;
    let (next, finished, stop) = (AtomicU32::new(0), AtomicU32::new(0), AtomicBool::new(false));
    let running = Running::default();
    // Blocks start in order and run to their end, so the lowest faulty one is always reached.
    let faults = stacks.into_par_iter().filter_map(|mut stacks| {
        while !stop.load(Relaxed) {
            let index = next.fetch_add(1, Relaxed);
            if index >= launch.grid {
                break;
            }
            if let Err(fault) = running.count(|| run_block(launch, index, body, &mut stacks, &running)) {
                stop.store(true, Relaxed);
                return Some((index, fault));
            }
            if let Some(progress) = launch.progress {
                progress(finished.fetch_add(1, Relaxed) + 1, launch.grid);
            }
        }
        None
    });
    // A block that waits for a faulty one ends in a deadlock.
    faults
        .min_by_key(|(index, fault)| (fault.kind == FaultKind::Deadlock, *index))
        .map_or(Ok(()), |(_, fault)| Err(fault))
}
