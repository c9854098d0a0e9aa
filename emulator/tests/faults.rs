//! Each kernel here is right as written, and must fault, under every seed, with one step left out.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroflash_emulator::FaultKind::{self, *};
use ferroflash_emulator::isa::*;
use ferroflash_emulator::{Fault, Launch, Region, TensorMapSpec, launch};

const SHARED_BYTES: u32 = 16 * 1024;
const BARRIER: u32 = SHARED_BYTES - 8;
/// The size of the input, which is also one TMA box.
const INPUT_BYTES: u32 = 1024;

#[repr(align(16))]
struct Input([u32; INPUT_BYTES as usize / 4]);
static INPUT: Input = Input([7; INPUT_BYTES as usize / 4]);

fn input() -> u64 {
    INPUT.0.as_ptr() as u64
}

#[repr(align(16))]
struct Output([AtomicU32; 4]);
static OUTPUT: Output = Output([const { AtomicU32::new(0) }; 4]);

fn output() -> u64 {
    OUTPUT.0.as_ptr() as u64
}

fn spec() -> TensorMapSpec {
    let (dims, box_dims) = ([32, 8, 0, 0, 0], [32, 8, 0, 0, 0]);
    TensorMapSpec { address: input(), element_bytes: 4, rank: 2, dims, strides: [128, 0, 0, 0], box_dims }
}

fn run(shape: Launch, kernel: impl Fn() + Sync) -> Result<(), Fault> {
    let memory = &[
        Region { address: input(), bytes: INPUT_BYTES.into(), writable: false },
        Region { address: output(), bytes: size_of::<Output>() as u64, writable: true },
    ];
    // SAFETY: the regions are statics, and the writable one is atomic.
    unsafe { launch(&Launch { memory, shared_bytes: SHARED_BYTES, ..shape }, &kernel) }
}

/// `kernel(true)` must pass on two warpgroup-sized blocks, and `kernel(false)` must fault.
#[track_caller]
fn catches(kind: FaultKind, text: &str, kernel: impl Fn(bool) + Sync) {
    for seed in 0..8 {
        let shape = Launch { grid: 2, threads: 128, seed, ..Launch::default() };
        assert_eq!(run(shape, || kernel(true)), Ok(()));
        let fault = run(shape, || kernel(false)).unwrap_err();
        assert!(fault.kind == kind && fault.message.contains(text), "{fault:?}");
    }
}

fn own_slot() -> u32 {
    shared_base() + 16 * thread_idx()
}

fn new_barrier() -> u32 {
    if thread_idx() == 0 {
        mbarrier_init(shared_base() + BARRIER, 1);
    }
    sync_threads();
    shared_base() + BARRIER
}

fn start_tma(spec: TensorMapSpec, barrier: u32) {
    if thread_idx() == 0 {
        let map = spec.encode().unwrap();
        mbarrier_expect(barrier, INPUT_BYTES);
        // SAFETY: `map` is 128 bytes.
        unsafe { tma_load(shared_base(), map.as_ptr() as u64, [0, 0], barrier) };
    }
}

fn start_wgmma() -> u32 {
    let descriptor = u64::from(shared_base() >> 4) | 64 << 32 | 1 << 62;
    wgmma_fence();
    wgmma_shared(Format::F16, &mut [[0.0; 4]], descriptor, descriptor, false, false);
    wgmma_commit()
}

#[test]
fn reading_a_tma_box_needs_a_wait() {
    catches(MissingWait, "before the TMA copy", |right| {
        let barrier = new_barrier();
        start_tma(spec(), barrier);
        sync_threads();
        if right {
            mbarrier_wait(barrier, 0);
        }
        assert_eq!(load_shared_x4(shared_base()), [7; 4]);
    });
}

#[test]
fn reading_a_cp_async_needs_a_wait_for_its_group() {
    catches(MissingWait, "before the cp.async", |right| {
        cp_async(own_slot(), input(), true);
        cp_async_commit();
        cp_async_wait(if right { 0 } else { 1 });
        assert_eq!(load_shared_x4(own_slot()), [7; 4]);
    });
}

#[test]
fn a_wgmma_holds_its_result_until_the_wait() {
    catches(MissingWait, "result of wgmma", |right| {
        let ticket = start_wgmma();
        wgmma_wait(if right { 0 } else { 1 });
        wgmma_claim(ticket);
    });
}

#[test]
fn a_wgmma_holds_its_operands_until_the_wait() {
    catches(MissingWait, "before the wgmma", |right| {
        start_wgmma();
        wgmma_wait(if right { 0 } else { 1 });
        sync_threads();
        store_shared_x4(own_slot(), [0; 4]);
    });
}

/// The first thread of the grid copies a chunk, and leaves out the step with this name.
fn copy_in_bulk(left_out: &str) {
    let step = |name: &str, step: fn()| (name != left_out).then(step);
    if (block_idx(), thread_idx()) == (0, 0) {
        store_shared_x4(own_slot(), [0; 4]);
        step("fence", fence_async_proxy);
        bulk_store(output(), own_slot(), 16);
        bulk_commit();
        step("reads", bulk_wait_for_reads);
        store_shared_x4(own_slot(), [0; 4]);
        step("writes", bulk_wait);
    }
}

#[test]
fn a_bulk_copy_needs_a_fence_and_both_waits() {
    for (step, kind, text) in [
        ("fence", MissingFence, "cp.async.bulk"),
        ("reads", MissingWait, "before the bulk copy"),
        ("writes", MissingWait, "exits with a bulk copy"),
    ] {
        catches(kind, text, |right| copy_in_bulk(if right { "" } else { step }));
    }
}

#[test]
fn a_word_that_no_block_will_release_is_a_deadlock() {
    catches(Deadlock, "a global word to go from 7 to 8", |right| wait_for_word(input(), if right { 7 } else { 8 }));
}

#[test]
fn a_block_may_not_exit_with_work_in_flight() {
    catches(MissingWait, "exits with a TMA copy", |right| {
        let barrier = new_barrier();
        start_tma(spec(), barrier);
        if right {
            mbarrier_wait(barrier, 0);
        }
    });
    catches(MissingWait, "exits with a cp.async", |right| {
        cp_async(own_slot(), 0, false);
        if right {
            cp_async_commit();
        }
        cp_async_wait(0);
    });
    catches(MissingWait, "exits with a wgmma", |right| {
        start_wgmma();
        wgmma_wait(if right { 0 } else { 1 });
    });
}

#[test]
fn stores_need_a_proxy_fence_before_wgmma_and_tma() {
    let store = |fence| {
        store_shared_x4(own_slot(), [0; 4]);
        if fence {
            fence_async_proxy();
        }
        sync_threads();
    };
    catches(MissingFence, "wgmma touches", |right| {
        store(right);
        start_wgmma();
        wgmma_wait(0);
    });
    catches(MissingFence, "TMA touches", |right| {
        let barrier = new_barrier();
        store(right);
        start_tma(spec(), barrier);
        mbarrier_wait(barrier, 0);
    });
}

#[test]
fn warps_need_a_barrier_to_share_memory() {
    catches(Race, "no barrier", |right| {
        store_shared_x4(own_slot(), [1; 4]);
        if right {
            sync_threads()
        } else {
            sync_warp()
        }
        load_shared_x4(own_slot() ^ 512);
    });
}

#[test]
fn accesses_stay_in_bounds_and_aligned() {
    let last = |right: bool, size: u32| if right { size - 16 } else { size };
    catches(OutOfBounds, "ld.shared", |right| _ = load_shared_x4(shared_base() + last(right, SHARED_BYTES)));
    catches(OutOfBounds, "ld.global", |right| _ = load_global(input() + u64::from(last(right, INPUT_BYTES))));
    catches(OutOfBounds, "writable", |right| store_global(input(), 0, !right));
    catches(OutOfBounds, "TMA", |right| {
        let barrier = new_barrier();
        start_tma(TensorMapSpec { address: input() + if right { 0 } else { 16 }, ..spec() }, barrier);
        mbarrier_wait(barrier, 0);
    });
    catches(Misaligned, "ldmatrix", |right| _ = ldmatrix(own_slot() + if right { 0 } else { 8 }));
    catches(Misaligned, "ld.global", |right| _ = load_global_x4(input() + if right { 0 } else { 4 }, true));
}

#[test]
fn a_tensor_map_starts_in_a_region() {
    // The box is rows 1 to 8, which are the input itself even when the map starts a row before it.
    let map = |right| {
        let address = if right { input() } else { input() - 128 };
        TensorMapSpec { address, dims: [32, if right { 8 } else { 9 }, 0, 0, 0], ..spec() }.encode().unwrap()
    };
    catches(OutOfBounds, "base address", |right| {
        let (map, barrier) = (map(right), new_barrier());
        if thread_idx() == 0 {
            mbarrier_expect(barrier, INPUT_BYTES);
            // SAFETY: `map` is 128 bytes.
            unsafe { tma_load(shared_base(), map.as_ptr() as u64, [0, 1], barrier) };
        }
        mbarrier_wait(barrier, 0);
    });
    // SAFETY: the map is 128 bytes.
    catches(OutOfBounds, "base address", |right| unsafe { tma_prefetch(map(right).as_ptr() as u64, [0, 1]) });
}

#[test]
fn narrow_stores_race_too() {
    let stores: [fn(u32); 2] = [|at| store_shared(at, 1, true), |at| store_shared_x2(at, [1; 2], true)];
    for store in stores {
        catches(Race, "no barrier", |right| {
            store(own_slot());
            if right {
                sync_threads();
            }
            load_shared_x2(own_slot() ^ 512);
        });
        catches(Misaligned, "alignment", |right| store(own_slot() + if right { 0 } else { 2 }));
    }
}

#[test]
fn global_stores_and_atomics_check_their_addresses() {
    catches(OutOfBounds, "st.global", |right| store_global_x2(input(), [0; 2], !right));
    catches(OutOfBounds, "atom.global", |right| _ = atomic_cas_u64(input(), 0, 0, !right));
    catches(OutOfBounds, "ld.global.cg", |right| _ = load_fresh_x4(0, !right));
    catches(OutOfBounds, "atom.global", |right| _ = atomic_add_u64(input(), 0, !right));
    catches(Misaligned, "ld.global.cg", |right| _ = load_fresh_x4(input() + if right { 0 } else { 4 }, true));
}

#[test]
fn a_deadlock_names_what_each_warp_waits_for() {
    let kernel = |right| {
        let barrier = new_barrier();
        if thread_idx() < 32 {
            mbarrier_wait(barrier, u32::from(right));
        }
        barrier_sync(3, 128);
    };
    catches(Deadlock, "block 0, warp 0 waits for the mbarrier at shared offset 16376 (phase 0 lacks 1 arr", kernel);
    catches(Deadlock, "block 0, warp 2 waits for barrier 3 (96 of 128 threads have arrived)", kernel);
}

#[test]
fn lanes_and_warps_must_meet_at_the_same_instruction() {
    catches(Divergence, "shfl.idx", |right| _ = if right || thread_idx() != 5 { shuffle(0, 0) } else { ballot(true) });
    catches(Divergence, "warpgroup", |right| release_registers(if right || thread_idx() < 32 { 24 } else { 32 }));
}

#[test]
fn registers_stay_within_the_budget() {
    let with_producer = |count| {
        let kernel = || if thread_idx() < 128 { release_registers(count) } else { claim_registers(240) };
        run(Launch { threads: 384, ..Launch::default() }, kernel).map_err(|fault| fault.kind)
    };
    assert_eq!([24, 32].map(with_producer), [Ok(()), Err(IllegalInstruction)]);
}

#[test]
fn a_panic_comes_back_with_its_place() {
    catches(Panic, "block 1, thread 9: the kernel panicked at", |right| {
        sync_threads();
        assert!(right || (block_idx(), thread_idx()) != (1, 9));
    });
}

#[test]
fn shared_memory_starts_poisoned_in_every_block() {
    let kernel = || {
        assert_eq!(load_shared_x4(own_slot()), [u32::MAX; 4]);
        store_shared_x4(own_slot(), [0; 4]);
    };
    assert_eq!(run(Launch { grid: 64, ..Launch::default() }, kernel), Ok(()));
}

#[test]
fn the_seed_fixes_the_order() {
    let first_thread = |seed| {
        let first = AtomicU32::new(u32::MAX);
        let kernel = || _ = first.compare_exchange(u32::MAX, thread_idx(), Relaxed, Relaxed);
        run(Launch { threads: 256, seed, ..Launch::default() }, kernel).unwrap();
        first.into_inner() / 32
    };
    let warps = [0, 1, 2, 3].map(first_thread);
    assert_eq!(warps, [0, 1, 2, 3].map(first_thread));
    assert!(warps.iter().any(|&warp| warp != warps[0]));
}

#[test]
fn progress_reaches_the_grid() {
    let done = AtomicU32::new(0);
    let progress = |blocks, _| _ = done.fetch_max(blocks, Relaxed);
    run(Launch { grid: 6, progress: Some(&progress), ..Launch::default() }, || ()).unwrap();
    assert_eq!(done.into_inner(), 6);
}

#[test]
fn what_the_driver_refuses_is_refused() {
    let refused = |fault: Fault, text| assert!(fault.kind == InvalidLaunch && fault.message.contains(text), "{fault}");
    refused(run(Launch { grid: 0, ..Launch::default() }, || ()).unwrap_err(), "grid is 0");
    refused(run(Launch { threads: 2048, ..Launch::default() }, || ()).unwrap_err(), "threads is 2048");
    refused(TensorMapSpec { strides: [24; 4], ..spec() }.encode().unwrap_err(), "strides[0] is 24");
    refused(TensorMapSpec { box_dims: [64; 5], ..spec() }.encode().unwrap_err(), "spans 256 bytes");
    refused(TensorMapSpec { rank: 3, ..spec() }.encode().unwrap_err(), "dims[2] is 0");
}
