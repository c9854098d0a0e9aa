//! What all three interfaces share.

use ferroflash::float8::F8E4M3;
use ferroflash::fp8::{self, Quantized, Scope};
use ferroflash::half::{bf16, f16};
use ferroflash::{
    Arch, BackwardPlan, Cache, DType, Device, Element, Emulator, Error, Limits, Options, Plan, Result, Rotary, Softmax,
    Tensor, random, raw::View, reference::Array,
};
use std::fmt::{Debug, Display};
use std::{hash::Hash, ops::Range};

fn dtype() {
    implements!(DType: Copy + Debug + Eq + Hash + Display + Send + Sync);
    let _: fn(DType) -> usize = DType::bytes;
    let _: fn(DType) -> f64 = DType::unit_roundoff;
    let _: fn(DType, f64) -> f64 = DType::round;
}

fn arch() {
    implements!(Arch: Copy + Debug + Default + Eq + Hash + Display + Send + Sync);
}

fn softmax() {
    implements!(Softmax: Copy + Debug + Default + Eq + Hash + Display + Send + Sync);
}

fn options() {
    implements!(Options: Copy + Debug + Default + PartialEq + Send + Sync);
    let _ = |this: Options| {
        let _: bool = this.causal;
        let _: (Option<usize>, Option<usize>) = this.window;
        let _: Option<f32> = this.softcap;
        let _: Option<f32> = this.scale;
        let _: Arch = this.arch;
        let _: Softmax = this.softmax;
        let _: Option<usize> = this.splits;
        let _: bool = this.batch_invariant;
        let _: Option<usize> = this.max_seqlen_q;
    };
    let _: fn() -> Options = Options::new;
    let _: fn(Options, bool) -> Options = Options::causal;
    fn window(this: Options, left: impl Into<Option<usize>>, right: impl Into<Option<usize>>) -> Options {
        Options::window(this, left, right)
    }
    fn softcap(this: Options, softcap: impl Into<Option<f32>>) -> Options {
        Options::softcap(this, softcap)
    }
    fn scale(this: Options, scale: impl Into<Option<f32>>) -> Options {
        Options::scale(this, scale)
    }
    let _: fn(Options, Arch) -> Options = Options::arch;
    let _: fn(Options, Softmax) -> Options = Options::softmax;
    fn splits(this: Options, splits: impl Into<Option<usize>>) -> Options {
        Options::splits(this, splits)
    }
    let _: fn(Options, bool) -> Options = Options::batch_invariant;
    fn max_seqlen_q(this: Options, queries: impl Into<Option<usize>>) -> Options {
        Options::max_seqlen_q(this, queries)
    }
    let _: fn(&Options, usize, usize, usize) -> Range<usize> = Options::visible_keys;
}

fn cache() {
    implements!(Cache<View>: Copy + Debug + Send + Sync);
    fn new<T>(cache_seqlens: impl Into<T>) -> Cache<T> {
        Cache::new(cache_seqlens)
    }
    fn packed<T>(this: Cache<T>, cu_seqlens_q: impl Into<T>) -> Cache<T> {
        Cache::packed(this, cu_seqlens_q)
    }
    fn block_table<T>(this: Cache<T>, block_table: impl Into<T>) -> Cache<T> {
        Cache::block_table(this, block_table)
    }
    fn batch_idx<T>(this: Cache<T>, cache_batch_idx: impl Into<T>) -> Cache<T> {
        Cache::batch_idx(this, cache_batch_idx)
    }
    fn leftpad<T>(this: Cache<T>, cache_leftpad: impl Into<T>) -> Cache<T> {
        Cache::leftpad(this, cache_leftpad)
    }
}

fn rotary() {
    implements!(Rotary<View>: Copy + Debug + Send + Sync);
    fn interleaved<T>(cos: impl Into<T>, sin: impl Into<T>) -> Rotary<T> {
        Rotary::interleaved(cos, sin)
    }
    fn halves<T>(cos: impl Into<T>, sin: impl Into<T>) -> Rotary<T> {
        Rotary::halves(cos, sin)
    }
}

fn plan() {
    implements!(Plan: Copy + Debug + Send + Sync);
    let _: fn(&Plan) -> &'static str = Plan::kernel;
    let _: fn(&Plan) -> Arch = Plan::arch;
    let _: fn(&Plan) -> Softmax = Plan::softmax;
    let _: fn(&Plan) -> usize = Plan::workspace_bytes;
}

fn backward_plan() {
    implements!(BackwardPlan: Copy + Debug + Send + Sync);
    fn kernels(plan: BackwardPlan) -> impl Iterator<Item = &'static str> {
        plan.kernels()
    }
    let _: fn(&BackwardPlan) -> Arch = BackwardPlan::arch;
    let _: fn(&BackwardPlan) -> usize = BackwardPlan::workspace_bytes;
}

fn limits() {
    implements!(Limits: Copy + Debug + Eq + Send + Sync);
    let _ = |this: Limits| {
        let _: (u32, u32) = this.compute_capability;
        let _: u32 = this.multiprocessors;
        let _: u32 = this.shared_bytes_per_block;
        let _: u32 = this.shared_bytes_per_multiprocessor;
        let _: u64 = this.l2_bytes;
    };
    let _: Limits = Limits::H100;
    let _: Limits = Limits::EMULATOR;
}

fn emulator() {
    implements!(Emulator: Clone + Debug + Default + Send + Sync);
    let _: fn() -> Emulator = Emulator::new;
    let _: fn(Emulator, Limits) -> Emulator = Emulator::limits;
    let _: fn(Emulator, u64) -> Emulator = Emulator::seed;
    fn progress(this: Emulator, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Emulator {
        Emulator::progress(this, progress)
    }
}

fn scope() {
    implements!(Scope: Copy + Debug + Send + Sync);
}

fn quantized() {
    implements!(Quantized: Clone + Debug + Send + Sync);
    let _ = |this: Quantized| {
        let _: Vec<F8E4M3> = this.values;
        let _: Vec<usize> = this.shape;
        let _: Vec<f32> = this.descale;
        let _: Vec<usize> = this.descale_shape;
    };
    let _: fn(&Quantized, &Device) -> Result<(Tensor, Tensor)> = Quantized::to_device;
}

fn error() {
    implements!(Error: Clone + Debug + Eq + Send + Sync);
    let _: fn(&Error) -> bool = Error::is_bad_input;
}

fn error_fields(error: Error) {
    implements!(Error: std::error::Error);
    let _: Result<(), u8> = Err(0);
    match error {
        Error::Invalid { argument, value, accepted, .. } => {
            let _: (String, String, String) = (argument, value, accepted);
        }
        Error::Unsupported { argument, value, accepted, .. } => {
            let _: (String, String, String) = (argument, value, accepted);
        }
        Error::NoDriver { reason, .. } => {
            let _: String = reason;
        }
        Error::OldDriver { version, .. } => {
            let _: u32 = version;
        }
        Error::NoDevice { ordinal, count, .. } => {
            let _: (u32, u32) = (ordinal, count);
        }
        Error::OldDevice { name, major, minor, .. } => {
            let _: (String, u32, u32) = (name, major, minor);
        }
        Error::OutOfMemory { bytes, .. } => {
            let _: u64 = bytes;
        }
        Error::Load { kernel, reason, .. } => {
            let _: (&'static str, String) = (kernel, reason);
        }
        Error::Driver { call, code, message, .. } => {
            let _: (&'static str, u32, String) = (call, code, message);
        }
        Error::Emulator { what, fault, .. } => {
            let _: (&'static str, String) = (what, fault);
        }
        _ => {}
    }
}

fn free_functions<T: Element>(offsets: &[i32]) {
    let _: fn(usize, u64) -> Vec<T> = random::normal::<T>;
    let _: fn(Array, usize, Scope) -> Result<Quantized> = fp8::quantize;
    let _ = [Scope::Sequence, Scope::Packed(offsets), Scope::Whole];
    let _: (fn(f32) -> T, fn(T) -> f32) = (T::from_f32, T::to_f32);
    const _: usize = DType::F16.bytes();
}

#[test]
fn the_choices_keep_their_names() {
    let dtypes = [DType::F16, DType::Bf16, DType::F32, DType::I32, DType::I64, DType::E4m3];
    assert_eq!(dtypes, [f16::DTYPE, bf16::DTYPE, f32::DTYPE, i32::DTYPE, i64::DTYPE, F8E4M3::DTYPE]);
    assert_eq!(dtypes.map(|dtype| dtype.to_string()), ["f16", "bf16", "f32", "i32", "i64", "e4m3"]);
    assert_eq!([Arch::Auto, Arch::Sm80, Arch::Sm90].map(|arch| arch.to_string()), ["auto", "sm80", "sm90"]);
    let modes = [Softmax::Auto, Softmax::Vector, Softmax::Tensor, Softmax::TensorFull];
    assert_eq!(modes.map(|mode| mode.to_string()), ["auto", "vector", "tensor", "tensor-full"]);
}

#[test]
fn the_options_keep_their_defaults() {
    let Options { causal, window, softcap, scale, arch, softmax, splits, batch_invariant, max_seqlen_q, .. } =
        Options::new();
    assert_eq!((causal, window, softcap, scale), (false, (None, None), None, None));
    assert_eq!((arch, softmax, splits, batch_invariant, max_seqlen_q), (Arch::Auto, Softmax::Auto, None, false, None));
}
