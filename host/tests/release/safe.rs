//! The safe interface.

use ferroflash::raw::{Engine, Stream, View};
use ferroflash::{
    Attention, Cache, DType, Device, Element, Emulator, Error, Gradients, Limits, Options, Output, Partial, Plan,
    Result, Rotary, Strided, Tensor, TensorMut, TensorRef, Upstream,
};
use std::ops::{Deref, Range};
use std::{fmt::Debug, time::Duration};

fn tensor() {
    implements!(Tensor: Debug + Send + Sync);
    let _: fn(&Device, DType, &[usize]) -> Result<Tensor> = Tensor::zeros;
    let _: fn(&Device, DType, &[usize]) -> Result<Tensor> = Tensor::nans;
    fn from_slice<T: Element>(device: &Device, shape: &[usize], data: &[T]) -> Result<Tensor> {
        Tensor::from_slice(&device, &shape, &data)
    }
    let _: fn(&Device, DType, &[usize], &[u8]) -> Result<Tensor> = Tensor::from_bytes;
    fn write<T: Element>(this: &mut Tensor, offset: usize, data: &[T]) -> Result<()> {
        Tensor::write(this, offset, &data)
    }
    fn read<T: Element>(this: &Tensor, offset: usize, into: &mut [T]) -> Result<()> {
        Tensor::read(this, offset, into)
    }
    fn to_vec<T: Element>(this: &Tensor) -> Result<Vec<T>> {
        Tensor::to_vec(this)
    }
    let _: fn(&Tensor) -> Result<Vec<u8>> = Tensor::to_bytes;
    let _: fn(&Tensor) -> Result<Vec<f32>> = Tensor::to_f32;
    let _: fn(&Tensor) -> DType = Tensor::dtype;
    let _: fn(&Tensor) -> &[usize] = Tensor::shape;
    let _: fn(&Tensor) -> usize = Tensor::len;
    let _: fn(&Tensor) -> bool = Tensor::is_empty;
    let _: fn(&Tensor) -> &Device = Tensor::device;
    let _: fn(&Tensor) -> TensorRef<'_> = Tensor::view;
    let _: fn(&mut Tensor) -> TensorMut<'_> = Tensor::view_mut;
    let _: fn(&Tensor) -> View = Tensor::as_raw;
}

fn strided() {
    implements!(TensorRef: Copy + Debug + Send + Sync);
    fn swap_axes<Borrow: Deref<Target = Tensor>>(this: Strided<Borrow>, a: usize, b: usize) -> Result<Strided<Borrow>> {
        Strided::swap_axes(this, a, b)
    }
    fn narrow<Borrow: Deref<Target = Tensor>>(
        this: Strided<Borrow>,
        axis: usize,
        range: Range<usize>,
    ) -> Result<Strided<Borrow>> {
        Strided::narrow(this, axis, range)
    }
    fn strided<Borrow: Deref<Target = Tensor>>(
        this: Strided<Borrow>,
        offset: usize,
        shape: &[usize],
        strides: &[u64],
    ) -> Result<Strided<Borrow>> {
        Strided::strided(this, offset, &shape, &strides)
    }
    fn shape<Borrow: Deref<Target = Tensor>>(this: &Strided<Borrow>) -> &[usize] {
        Strided::shape(this)
    }
    fn as_raw<Borrow: Deref<Target = Tensor>>(this: &Strided<Borrow>) -> View {
        Strided::as_raw(this)
    }
}

fn tensor_mut<'a>() {
    let _: for<'s> fn(&'s mut TensorMut<'a>) -> TensorMut<'s> = TensorMut::reborrow;
}

fn attention<'a>() {
    implements!(Attention: Copy + Debug + Send + Sync);
    fn new<'a>(q: impl Into<TensorRef<'a>>, k: impl Into<TensorRef<'a>>, v: impl Into<TensorRef<'a>>) -> Attention<'a> {
        Attention::new(q, k, v)
    }
    fn packed<'a>(
        this: Attention<'a>,
        cu_seqlens_q: impl Into<TensorRef<'a>>,
        cu_seqlens_k: impl Into<TensorRef<'a>>,
    ) -> Attention<'a> {
        Attention::packed(this, cu_seqlens_q, cu_seqlens_k)
    }
    let _: fn(Attention<'a>, Cache<TensorRef<'a>>) -> Attention<'a> = Attention::cache;
    let _: fn(Attention<'a>, Rotary<TensorRef<'a>>) -> Attention<'a> = Attention::rotary;
    fn alibi_slopes<'a>(this: Attention<'a>, slopes: impl Into<TensorRef<'a>>) -> Attention<'a> {
        Attention::alibi_slopes(this, slopes)
    }
    fn sinks<'a>(this: Attention<'a>, sinks: impl Into<TensorRef<'a>>) -> Attention<'a> {
        Attention::sinks(this, sinks)
    }
    fn q_descale<'a>(this: Attention<'a>, descale: impl Into<TensorRef<'a>>) -> Attention<'a> {
        Attention::q_descale(this, descale)
    }
    fn k_descale<'a>(this: Attention<'a>, descale: impl Into<TensorRef<'a>>) -> Attention<'a> {
        Attention::k_descale(this, descale)
    }
    fn v_descale<'a>(this: Attention<'a>, descale: impl Into<TensorRef<'a>>) -> Attention<'a> {
        Attention::v_descale(this, descale)
    }
    fn dropout<'a>(this: Attention<'a>, probability: f32, rng_state: impl Into<TensorRef<'a>>) -> Attention<'a> {
        Attention::dropout(this, probability, rng_state)
    }
    let _: fn(Attention<'a>, Options) -> Attention<'a> = Attention::options;
}

fn output() {
    implements!(Output: Debug + Send + Sync);
    let _ = |this: Output| {
        let _: Tensor = this.out;
        let _: Tensor = this.lse;
    };
}

fn upstream<'a>() {
    implements!(Upstream: Copy + Debug + Send + Sync);
    fn new<'a>(output: &'a Output, dout: impl Into<TensorRef<'a>>) -> Upstream<'a> {
        Upstream::new(output, dout)
    }
    fn from_views<'a>(
        out: impl Into<TensorRef<'a>>,
        lse: impl Into<TensorRef<'a>>,
        dout: impl Into<TensorRef<'a>>,
    ) -> Upstream<'a> {
        Upstream::from_views(out, lse, dout)
    }
    fn dlse<'a>(this: Upstream<'a>, dlse: impl Into<TensorRef<'a>>) -> Upstream<'a> {
        Upstream::dlse(this, dlse)
    }
    let _: fn(Upstream<'a>, bool) -> Upstream<'a> = Upstream::partial;
}

fn gradients() {
    implements!(Gradients: Debug + Send + Sync);
    let _ = |this: Gradients| {
        let _: Tensor = this.dq;
        let _: Tensor = this.dk;
        let _: Tensor = this.dv;
        let _: Option<Tensor> = this.dsinks;
    };
}

fn partial() {
    implements!(Partial: Copy + Debug + Send + Sync);
    fn new<'a>(out: impl Into<TensorRef<'a>>, lse: impl Into<TensorRef<'a>>) -> Partial<'a> {
        Partial::new(out, lse)
    }
}

fn device() {
    implements!(Device: Clone + Debug + Send + Sync);
    let _: fn(&Device, &Attention) -> Result<Plan> = Device::plan;
    let _: fn(&Device, &Attention) -> Result<()> = Device::check;
    fn check_appending<'a>(this: &Device, call: &Attention<'a>, caches: [impl Into<TensorRef<'a>>; 2]) -> Result<()> {
        Device::check_appending(this, &call, caches)
    }
    let _: fn(&Device, &Attention) -> Result<Output> = Device::forward;
    fn forward_into<'a>(
        this: &Device,
        call: &Attention,
        out: impl Into<TensorMut<'a>>,
        lse: Option<TensorMut<'_>>,
    ) -> Result<()> {
        Device::forward_into(this, &call, out, lse)
    }
    fn append_and_forward<'a>(
        this: &Device,
        call: &Attention,
        caches: [impl Into<TensorMut<'a>>; 2],
    ) -> Result<Output> {
        Device::append_and_forward(this, &call, caches)
    }
    fn append_and_forward_into<'a, 'b>(
        this: &Device,
        call: &Attention,
        caches: [impl Into<TensorMut<'a>>; 2],
        out: impl Into<TensorMut<'b>>,
        lse: Option<TensorMut<'_>>,
    ) -> Result<()> {
        Device::append_and_forward_into(this, &call, caches, out, lse)
    }
    let _: fn(&Device, &Attention, &Upstream) -> Result<Gradients> = Device::backward;
    fn backward_into<'a>(
        this: &Device,
        call: &Attention,
        upstream: &Upstream,
        gradients: [impl Into<TensorMut<'a>>; 3],
        dsinks: Option<TensorMut<'_>>,
    ) -> Result<()> {
        Device::backward_into(this, &call, &upstream, gradients, dsinks)
    }
    let _: fn() -> Device = Device::emulator;
    #[cfg(feature = "cust")]
    let _: fn(u32) -> Result<Device> = Device::cuda;
    let _: fn() -> Result<Device> = Device::auto;
    let _: fn(&Device) -> Option<&Error> = Device::fallback_reason;
    fn with_progress(this: Device, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Device {
        Device::with_progress(this, progress)
    }
    let _: fn(&Device) -> &Engine = Device::engine;
    let _: fn(&Device) -> Stream = Device::stream;
    let _: fn(&Device) -> bool = Device::is_emulator;
    let _: fn(&Device) -> &str = Device::name;
    let _: fn(&Device) -> &Limits = Device::limits;
    let _: fn(&Device) -> Result<Option<u64>> = Device::free_memory;
    let _: fn(&Device) -> Result<()> = Device::synchronize;
    fn time(this: &Device, count: usize, work: impl FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        Device::time(this, count, work)
    }
    fn merge<'a>(this: &Device, parts: impl IntoIterator<Item: Into<Partial<'a>>>) -> Result<Output> {
        Device::merge(this, parts)
    }
    fn merge_into<'a, 'b>(
        this: &Device,
        parts: impl IntoIterator<Item: Into<Partial<'a>>>,
        out: impl Into<TensorMut<'b>>,
        lse: Option<TensorMut<'_>>,
    ) -> Result<()> {
        Device::merge_into(this, parts, out, lse)
    }
    fn merge_in_place<'a, 'b>(
        this: &Device,
        out: impl Into<TensorMut<'b>>,
        lse: impl Into<TensorMut<'b>>,
        others: impl IntoIterator<Item: Into<Partial<'a>>>,
    ) -> Result<()> {
        Device::merge_in_place(this, out, lse, others)
    }
}

fn conversions<'a>(shared: &'a Tensor, exclusive: &'a mut Tensor, output: &'a Output) {
    let _: (TensorRef<'a>, TensorMut<'a>, Partial<'a>) = (shared.into(), exclusive.into(), output.into());
    implements!(Device: From<Emulator>);
}
