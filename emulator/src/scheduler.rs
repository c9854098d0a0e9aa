//! Runs the threads of one block as coroutines on the calling CPU thread.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::Once;

use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::block::{Block, Collective, Warp};
use crate::fault::require;
use crate::progress::Running;
use crate::stack::Stacks;
use crate::{Fault, FaultKind, Launch};

thread_local! {
    /// The block that this CPU thread is running.
    static BLOCK: Cell<*mut Block> = const { Cell::new(ptr::null_mut()) };
    /// The way back to the scheduler from the running GPU thread.
    static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
    /// Where a kernel last panicked.
    static PANIC_SITE: Cell<Option<String>> = const { Cell::new(None) };
}

/// Lends out the running block. `action` must not call this again, suspend, or run kernel code.
#[inline(always)]
pub(crate) fn with<T>(action: impl FnOnce(&mut Block) -> T) -> T {
    let block = BLOCK.get();
    assert!(!block.is_null(), "a GPU instruction ran outside `ferroflash_emulator::launch`");
    // SAFETY: `run_block` keeps the block alive while the pointer is set, and loans never overlap.
    action(unsafe { &mut *block })
}

/// Gives up the CPU until the running thread's lane is ready again.
#[inline(always)]
pub(crate) fn suspend() {
    let yielder = YIELDER.get();
    // SAFETY: only GPU threads call this, and each sets the pointer to its own yielder whenever it gains the CPU.
    unsafe { (*yielder).suspend(()) };
    YIELDER.set(yielder);
}

/// Waits for the whole warp to reach `collective`, each lane bringing `inputs`. The last to arrive runs `complete`,
/// which may park the warp.
#[inline(always)]
pub(crate) fn converge<const N: usize>(collective: Collective, inputs: [u32; N], complete: impl FnOnce(&mut Block)) {
    if join(collective, inputs, complete) {
        suspend();
    }
}

/// Returns whether the running thread must now wait. This stays out of line, and the switch of stacks goes into the
/// caller, because the CPU mispredicts the return from any call that spans a switch.
#[inline(never)]
fn join<const N: usize>(collective: Collective, inputs: [u32; N], complete: impl FnOnce(&mut Block)) -> bool {
    with(|block| {
        let lane = block.lane();
        let warp = block.warp();
        warp.inputs[lane][..N].copy_from_slice(&inputs);
        if !arrive(warp, lane, collective) {
            return true;
        }
        complete(block);
        block.warp().ready == 0
    })
}

/// Returns whether `lane` is the last of its warp.
#[inline(always)]
fn arrive(warp: &mut Warp, lane: usize, collective: Collective) -> bool {
    if warp.arrived == 0 {
        warp.collective = collective;
    }
    require!(
        warp.collective == collective,
        Divergence,
        "this lane is at {} while lanes {:#010x} are at {}",
        { collective },
        warp.arrived,
        warp.collective
    );
    warp.arrived |= 1 << lane;
    warp.ready &= !(1 << lane);
    let last = warp.arrived == u32::MAX;
    if last {
        (warp.arrived, warp.ready) = (0, u32::MAX);
    }
    last
}

/// Runs block number `index` to its end, or to its first fault.
pub(crate) fn run_block(
    launch: &Launch,
    index: u32,
    body: &dyn Fn(),
    stacks: &mut Stacks,
    running: &Running,
) -> Result<(), Fault> {
    capture_kernel_panics();
    let mut block = Block::new(launch, index);
    let outer = (BLOCK.replace(&raw mut block), YIELDER.get());
    let outcome =
        panic::catch_unwind(AssertUnwindSafe(|| schedule(launch.seed ^ u64::from(index) << 32, body, stacks, running)));
    BLOCK.set(outer.0);
    YIELDER.set(outer.1);
    if let Err(payload) = outcome {
        let Fault { kind, message } = into_fault(payload);
        return Err(Fault { kind, message: format!("block {index}, thread {}: {message}", block.thread) });
    }
    match block.describe_waits() {
        waits if waits.is_empty() => Ok(()),
        waits => Err(Fault { kind: FaultKind::Deadlock, message: format!("deadlock:{waits}") }),
    }
}

/// Picks a warp at random and runs it until it blocks, for as long as any warp can run.
fn schedule(mut seed: u64, body: &dyn Fn(), stacks: &mut Stacks, running: &Running) {
    let start = move |yielder: &Yielder<(), ()>, ()| {
        YIELDER.set(yielder);
        body();
    };
    // SAFETY: the coroutines are dropped before this function returns, so within the borrows of `body` and `stacks`.
    let spawn = |stack| unsafe { Coroutine::with_stack_unchecked(stack, start) };
    let mut threads: Vec<_> = stacks.0.iter_mut().map(spawn).collect();
    let warps = threads.len() / 32;
    loop {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let (first_warp, first_lane) = ((seed >> 32) as usize % warps, (seed >> 59) as u32);
        let mut order = (first_warp..warps).chain(0..first_warp);
        let Some(warp) = with(|block| order.find(|&warp| block.warps[warp].ready != 0)) else {
            if with(|block| !block.polls.is_empty() && running.wait(|| block.wake_polls())) {
                continue;
            }
            return;
        };
        while let Some(thread) = with(|block| {
            let ready = block.warps[warp].ready.rotate_right(first_lane);
            block.thread = 32 * warp + ((ready.trailing_zeros() + first_lane) % 32) as usize;
            (ready != 0).then_some(block.thread)
        }) {
            if let CoroutineResult::Return(()) = threads[thread].resume(()) {
                with(Block::exit_thread);
            }
        }
        if with(|block| std::mem::take(&mut block.has_released)) {
            running.end_round();
        }
    }
}

/// Wraps the process's panic hook, once, so that a kernel's panic is returned and not printed. Others pass through.
fn capture_kernel_panics() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if BLOCK.get().is_null() {
                previous(info);
            } else {
                PANIC_SITE.set(info.location().map(ToString::to_string));
            }
        }));
    });
}

fn into_fault(payload: Box<dyn Any + Send>) -> Fault {
    payload.downcast::<Fault>().map(|fault| *fault).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let site = PANIC_SITE.take().map(|site| format!(" at {site}")).unwrap_or_default();
        Fault {
            kind: FaultKind::Panic,
            message: format!("the kernel panicked{site}: {}", text.unwrap_or("no message")),
        }
    })
}
