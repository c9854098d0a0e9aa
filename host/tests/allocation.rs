//! Validation and planning precede every launch, and must not allocate.

use ferroflash::raw::{Backward, Engine, Forward, View};
use ferroflash::{Cache, DType, Options, Rotary};
use ferroflash_cust_shim as _;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes each request on to the system's allocator, and its counter does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller vouches for the layout.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller got this block from `alloc`, and so from the system's allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn only_a_refusal_allocates() {
    let view = |dtype, shape: &[usize]| View::contiguous(0x1000, dtype, shape).unwrap();
    let (x, per_head) = (view(DType::Bf16, &[2, 10, 4, 64]), view(DType::F32, &[4]));
    let (pages, angles) = (view(DType::E4m3, &[9, 16, 4, 64]), view(DType::Bf16, &[64, 16]));
    let dense = Forward::new(x, x, x, x).lse(view(DType::F32, &[2, 4, 10])).alibi_slopes(per_head).sinks(per_head);
    let training = dense.dropout(0.1, view(DType::I64, &[2])).options(Options::new().causal(true));
    let cache = Cache::new(view(DType::I32, &[2])).block_table(view(DType::I32, &[2, 4]));
    let serving = dense.cache(cache).append_to(pages, pages).rotary(Rotary::halves(angles, angles)).k_descale(per_head);
    let (bias, mask) = (view(DType::F32, &[1, 4, 10, 10]), view(DType::Bool, &[2, 1, 1, 10]));
    let masked = dense.key_ranges(view(DType::I32, &[1, 10, 2])).mask(mask).bias(bias);

    let (engine, before) = (Engine::emulator(), ALLOCATIONS.get());
    engine.plan(&training).unwrap();
    engine.plan(&serving).unwrap();
    engine.plan_backward(&Backward::new(training, x, x, x, x).dsinks(per_head)).unwrap();
    engine.plan(&masked).unwrap();
    engine.plan_backward(&Backward::new(masked, x, x, x, x).dbias(bias)).unwrap();
    assert_eq!(ALLOCATIONS.get(), before);
    engine.plan(&dense.sinks(x)).unwrap_err();
    assert!(ALLOCATIONS.get() > before);
}
