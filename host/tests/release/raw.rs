//! The raw interface.

use ferroflash::raw::{Backward, Engine, Forward, Merge, Stream, View, Workspace};
use ferroflash::{BackwardPlan, Cache, DType, Emulator, Limits, Options, Plan, Result, Rotary};
use std::{ffi::c_void, fmt::Debug, ops::Range};

fn view() {
    implements!(View: Copy + Debug + Eq + Send + Sync);
    let _: fn(u64, DType, &[usize], &[u64]) -> Result<View> = View::new;
    let _: fn(u64, DType, &[usize]) -> Result<View> = View::contiguous;
    let _: fn(View, usize, usize) -> Result<View> = View::swap_axes;
    let _: fn(View, usize, Range<usize>) -> Result<View> = View::narrow;
    let _: fn(&View) -> u64 = View::address;
    let _: fn(&View) -> DType = View::dtype;
    let _: fn(&View) -> &[usize] = View::shape;
    let _: fn(&View) -> &[u64] = View::strides;
    let _: fn(&View) -> bool = View::is_empty;
    let _: fn(&View) -> u64 = View::span_bytes;
}

fn forward() {
    implements!(Forward: Copy + Debug + Send + Sync);
    let _: fn(View, View, View, View) -> Forward = Forward::new;
    let _: fn(Forward, View, View) -> Forward = Forward::packed;
    let _: fn(Forward, Cache<View>) -> Forward = Forward::cache;
    let _: fn(Forward, View, View) -> Forward = Forward::append_to;
    fn rotary(this: Forward, rotary: impl Into<Option<Rotary<View>>>) -> Forward {
        Forward::rotary(this, rotary)
    }
    fn alibi_slopes(this: Forward, slopes: impl Into<Option<View>>) -> Forward {
        Forward::alibi_slopes(this, slopes)
    }
    fn sinks(this: Forward, sinks: impl Into<Option<View>>) -> Forward {
        Forward::sinks(this, sinks)
    }
    fn q_descale(this: Forward, descale: impl Into<Option<View>>) -> Forward {
        Forward::q_descale(this, descale)
    }
    fn k_descale(this: Forward, descale: impl Into<Option<View>>) -> Forward {
        Forward::k_descale(this, descale)
    }
    fn v_descale(this: Forward, descale: impl Into<Option<View>>) -> Forward {
        Forward::v_descale(this, descale)
    }
    let _: fn(Forward, f32, View) -> Forward = Forward::dropout;
    fn lse(this: Forward, lse: impl Into<Option<View>>) -> Forward {
        Forward::lse(this, lse)
    }
    let _: fn(Forward, Options) -> Forward = Forward::options;
}

fn backward() {
    implements!(Backward: Copy + Debug + Send + Sync);
    let _: fn(Forward, View, View, View, View) -> Backward = Backward::new;
    fn dlse(this: Backward, dlse: impl Into<Option<View>>) -> Backward {
        Backward::dlse(this, dlse)
    }
    fn dsinks(this: Backward, dsinks: impl Into<Option<View>>) -> Backward {
        Backward::dsinks(this, dsinks)
    }
    let _: fn(Backward, bool) -> Backward = Backward::partial;
}

fn merge<'a>() {
    implements!(Merge: Copy + Debug + Send + Sync);
    let _: fn(&'a [(View, View)], View) -> Merge<'a> = Merge::new;
    fn lse<'a>(this: Merge<'a>, lse: impl Into<Option<View>>) -> Merge<'a> {
        Merge::lse(this, lse)
    }
    let _: usize = Merge::MAX_PARTS;
}

fn stream() {
    implements!(Stream: Copy + Debug + Default + Eq + Send + Sync);
    let _: fn(*mut c_void) -> Stream = Stream::from_raw;
    let _: fn(Stream) -> *mut c_void = Stream::as_raw;
    let _: Stream = Stream::DEFAULT;
    let _: Stream = Stream::PER_THREAD;
}

fn workspace() {
    implements!(Workspace: Copy + Debug + Default + Eq + Send + Sync);
    let _: fn(u64, usize) -> Workspace = Workspace::new;
    let _: Workspace = Workspace::NONE;
}

fn engine() {
    implements!(Engine: Clone + Debug + Send + Sync);
    let _: fn(u32) -> Result<Engine> = Engine::cuda;
    let _: fn() -> Engine = Engine::emulator;
    let _: fn(&Engine) -> bool = Engine::is_emulator;
    let _: fn(&Engine) -> &str = Engine::name;
    let _: fn(&Engine) -> Option<(u32, u32)> = Engine::driver_version;
    let _: fn(&Engine) -> &Limits = Engine::limits;
    let _: fn(&Engine, &Forward) -> Result<Plan> = Engine::plan;
    let _: fn(&Engine, &Forward) -> Result<usize> = Engine::workspace_bytes;
    let _: fn(&Engine, &Forward) -> Result<()> = Engine::preload;
    let _: unsafe fn(&Engine, &Forward, Workspace, Stream) -> Result<()> = Engine::forward;
    let _: fn(&Engine, &Backward) -> Result<BackwardPlan> = Engine::plan_backward;
    let _: fn(&Engine, &Backward) -> Result<()> = Engine::preload_backward;
    let _: unsafe fn(&Engine, &Backward, Workspace, Stream) -> Result<()> = Engine::backward;
    let _: fn(&Engine, &Merge) -> Result<()> = Engine::preload_merge;
    let _: unsafe fn(&Engine, &Merge, Stream) -> Result<()> = Engine::merge;
}

fn conversions_and_constants() {
    implements!(Engine: From<Emulator>);
    const _: Workspace = Workspace::new(16, 16);
}
