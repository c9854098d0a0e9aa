//! Bad arguments are refused by name, before anything is launched or written.

mod common;

use common::refused;
use ferroflash::half::{bf16, f16};
use ferroflash::raw::{Backward, Engine, Forward, View};
use ferroflash::{Attention, Cache, DType, Device, Error, Options, Partial, Tensor};
use ferroflash_cust_shim as _;

const ADDRESS: u64 = 0x1000;
const SHAPE: [usize; 4] = [2, 10, 4, 64];

fn dense(shape: &[usize]) -> View {
    View::contiguous(ADDRESS, DType::Bf16, shape).unwrap()
}

fn strided(strides: [u64; 4]) -> View {
    View::new(ADDRESS, DType::Bf16, &SHAPE, &strides).unwrap()
}

fn good() -> Forward {
    with(0, dense(&SHAPE))
}

/// A good call, with one of q, k, v and out replaced.
fn with(index: usize, view: View) -> Forward {
    let mut views = [dense(&SHAPE); 4];
    views[index] = view;
    let [q, k, v, out] = views;
    Forward::new(q, k, v, out)
}

#[test]
fn bad_calls_name_the_argument_and_its_value() {
    let typed = |address, dtype| View::contiguous(address, dtype, &SHAPE).unwrap();
    let (x, single, three_heads) = (dense(&SHAPE), typed(ADDRESS, DType::F32), dense(&[2, 10, 3, 64]));
    let lse = |shape: &[usize]| View::contiguous(ADDRESS, DType::F32, shape).unwrap();
    let cases = [
        (with(0, dense(&[10, 4, 64])), "shape of q is [10, 4, 64]"),
        (with(0, dense(&[2, 1 << 30, 4, 64])), "under 2^30"),
        (with(1, dense(&[2, 10, 0, 64])), "at least one head"),
        (with(1, dense(&[3, 10, 4, 64])), "shape of k is [3, 10, 4, 64]"),
        (with(1, dense(&[2, 10, 4, 128])), "shape of k is [2, 10, 4, 128]"),
        (with(2, dense(&[2, 11, 4, 64])), "shape of v is [2, 11, 4, 64]"),
        (with(3, dense(&[2, 9, 4, 64])), "shape of out is [2, 9, 4, 64]"),
        (Forward::new(x, three_heads, three_heads, x), "heads of k is 3"),
        (Forward::new(single, single, single, single), "type of q is f32"),
        (with(2, typed(ADDRESS, DType::F16)), "type of v is f16"),
        (with(3, single), "type of out is f32"),
        (with(0, typed(ADDRESS + 2, DType::Bf16)), "address of q is 0x1002"),
        (with(3, typed(0, DType::Bf16)), "address of out is 0x0"),
        (with(1, strided([2560, 260, 64, 1])), "length stride of k is 260"),
        (with(1, strided([1 << 39, 256, 64, 1])), "under 2^40"),
        (with(2, strided([5120, 512, 128, 2])), "dim stride of v is 2"),
        (with(3, strided([0, 256, 64, 1])), "strides of out"),
        (with(3, strided([2560, 248, 64, 1])), "strides of out"),
        (good().options(Options::new().sm_margin(4)), "sm_margin is 4"),
        (good().lse(lse(&[2, 10, 4])), "shape of lse"),
        (good().lse(lse(&[2, 10, 4]).swap_axes(1, 2).unwrap()), "strides of lse"),
        (good().lse(dense(&[2, 4, 10])), "type of lse is bf16"),
        (good().options(Options::new().scale(f32::NAN)), "scale is NaN"),
    ];
    for (call, words) in cases {
        refused(Engine::emulator().plan(&call), words);
    }
}

#[test]
fn bad_offsets_slopes_sinks_and_caps_are_named() {
    let typed = |dtype, shape: &[usize]| View::contiguous(ADDRESS, dtype, shape).unwrap();
    let (floats, offsets) = (|shape: &[usize]| typed(DType::F32, shape), |len| typed(DType::I32, &[len]));
    let spaced = |dtype, len| View::new(ADDRESS, dtype, &[len], &[2]).unwrap();
    let x = dense(&SHAPE[1..]);
    let packed = |q, k| Forward::new(x, x, x, x).packed(q, k);
    let cases = [
        (good().packed(offsets(3), offsets(3)), "three axes"),
        (packed(offsets(0), offsets(0)), "shape of cu_seqlens_q is [0]"),
        (packed(offsets(3), offsets(4)), "shape of cu_seqlens_k is [4]"),
        (packed(floats(&[3]), offsets(3)), "type of cu_seqlens_q is f32"),
        (packed(offsets(3), spaced(DType::I32, 3)), "strides of cu_seqlens_k"),
        (packed(offsets(3), offsets(3)).lse(floats(&[2, 4, 10])), "shape of lse"),
        (packed(offsets(4), offsets(4)).alibi_slopes(floats(&[2, 4])), "[4] or [3, 4]"),
        (good().alibi_slopes(dense(&[4])), "type of alibi_slopes is bf16"),
        (good().alibi_slopes(spaced(DType::F32, 4)), "strides of alibi_slopes"),
        (good().sinks(floats(&[2, 4])), "shape of sinks is [2, 4]"),
        (good().sinks(View::contiguous(ADDRESS + 2, DType::F32, &[4]).unwrap()), "address of sinks"),
        (good().options(Options::new().softcap(-1.0)), "softcap is -1"),
        (good().options(Options::new().softcap(f32::INFINITY)), "softcap is inf"),
    ];
    for (call, words) in cases {
        refused(Engine::emulator().plan(&call), words);
    }
    let all = packed(offsets(3), offsets(3)).lse(floats(&[4, 10])).alibi_slopes(floats(&[2, 4])).sinks(floats(&[4]));
    assert_eq!(Engine::emulator().plan(&all.options(Options::new().window(usize::MAX, 0).softcap(30.0))).err(), None);
}

#[test]
fn the_check_of_offsets_reads_the_view_and_names_a_bad_one() {
    let device = Device::emulator();
    let x = Tensor::zeros(&device, DType::F16, &SHAPE[1..]).unwrap();
    let offsets = Tensor::from_slice(&device, &[7], &[-1, 0, 4, 10, 9, 9, 11]).unwrap();
    let part = |start| offsets.view().narrow(0, start..start + 3).unwrap();
    let check = |q, k| device.check(&Attention::new(&x, &x, &x).packed(part(q), part(k)));
    assert_eq!(check(1, 1), Ok(()));
    refused(check(0, 1), "cu_seqlens_q[0] is -1");
    refused(check(1, 2), "cu_seqlens_k[2] is 9; expected at least");
    refused(check(4, 1), "cu_seqlens_q[2] is 11");
}

#[test]
fn a_head_dim_without_a_kernel_is_unsupported() {
    let x = dense(&[1, 1, 1, 4096]);
    assert!(matches!(Engine::emulator().plan(&Forward::new(x, x, x, x)), Err(Error::Unsupported { .. })));
}

#[test]
fn a_bad_dim_is_named_before_the_strides_that_it_spoils() {
    let cases = [
        (DType::Bf16, 7, 64, "head_dim is 7; expected a multiple of 8 up to 512"),
        (DType::Bf16, 64, 100, "value_dim is 100; expected a multiple of 8 up to 512"),
        (DType::Bf16, 513, 64, "head_dim 513; supported: multiples of 8 up to 512"),
        (DType::Bf16, 64, 520, "value_dim 520; supported: multiples of 8 up to 512"),
        (DType::E4m3, 7, 64, "head_dim is 7 in e4m3; expected a multiple of 16 up to 512"),
        (DType::E4m3, 64, 72, "value_dim is 72 in e4m3; expected a multiple of 16 up to 512"),
        (DType::E4m3, 528, 64, "head_dim 528 in e4m3; supported: multiples of 16 up to 512"),
    ];
    let device = Device::emulator();
    let (engine, zeros) = (device.engine(), |dtype, shape: &[usize]| Tensor::zeros(&device, dtype, shape).unwrap());
    let (lengths, lse) = (zeros(DType::I32, &[2]), zeros(DType::F32, &[2, 4, 10]));
    for (kv_dtype, head_dim, value_dim, words) in cases {
        let both = |dtype| [head_dim, value_dim].map(|dim| zeros(dtype, &[2, 10, 4, dim]));
        let ([q, out], [mut k, mut v]) = (both(DType::Bf16), both(kv_dtype));
        let forward = Forward::new(q.as_raw(), k.as_raw(), v.as_raw(), out.as_raw()).lse(lse.as_raw());
        refused(engine.plan(&forward), words);
        refused(engine.plan(&forward.cache(Cache::new(lengths.as_raw()))), words);
        refused(engine.plan_backward(&Backward::new(forward, out.as_raw(), q.as_raw(), k.as_raw(), v.as_raw())), words);
        refused(device.forward(&Attention::new(&q, &k, &v)), words);
        let appending = Attention::new(&q, &q, &out).cache(Cache::new(&lengths));
        refused(device.append_and_forward(&appending, [&mut k, &mut v]), words);
    }
    let out = zeros(DType::Bf16, &[2, 10, 4, 7]);
    refused(device.merge([Partial::new(&out, &lse)]), "value dim is 7; expected a positive multiple of 8");
}

#[test]
fn unusual_but_valid_layouts_are_planned() {
    let (x, none) = (dense(&SHAPE), View::contiguous(0, DType::Bf16, &[2, 0, 4, 64]).unwrap());
    let single = View::new(ADDRESS, DType::Bf16, &[1, 1, 1, 64], &[3, u64::MAX, 7, 1]).unwrap();
    let calls = [
        with(1, strided([0, 0, 0, 1])),
        with(0, strided([1 << 34, 1 << 20, 64, 1])),
        with(3, dense(&[2, 4, 10, 64]).swap_axes(1, 2).unwrap()),
        Forward::new(single, single, single, single),
        Forward::new(x, none, none, x),
        Forward::new(none, x, x, none),
        good().options(Options::new().scale(-0.0)),
    ];
    for call in calls {
        assert_eq!(Engine::emulator().plan(&call).err(), None, "{call:?}");
    }
}

#[test]
fn views_stay_inside_their_tensor() {
    let tensor = Tensor::zeros(&Device::emulator(), DType::F16, &[4, 8]).unwrap();
    let (view, start) = (tensor.view(), tensor.as_raw().address());
    assert_eq!(view.narrow(0, 1..3).unwrap().as_raw().address(), start + 16);
    assert_eq!(view.strided(4, &[4, 4], &[8, 1]).unwrap().as_raw().span_bytes(), 56);
    refused(view.strided(5, &[4, 4], &[8, 1]), "within the tensor's 32 elements");
    refused(view.strided(usize::MAX, &[1], &[1]), "offset");
    refused(view.strided(0, &[3], &[1 << 63]), "address space");
    refused(view.strided(0, &[3], &[1, 1]), "one for each axis");
    refused(view.narrow(1, 4..9), "0..8");
    refused(view.swap_axes(0, 2), "axis is 2");
}

#[test]
fn tensors_check_sizes_and_types() {
    let device = Device::emulator();
    let mut tensor = Tensor::from_slice(&device, &[3], &[bf16::ONE; 3]).unwrap();
    tensor.write(2, &[bf16::NEG_ONE]).unwrap();
    assert_eq!(tensor.to_f32().unwrap(), [1.0, 1.0, -1.0]);
    refused(tensor.write(3, &[bf16::ONE]), "0..3");
    refused(tensor.to_vec::<f16>(), "element type is f16");
    refused(Tensor::from_slice(&device, &[4], &[0f32; 3]), "12 bytes");
    refused(Tensor::zeros(&device, DType::F16, &[1; 5]), "at most 4 axes");
    refused(Tensor::zeros(&device, DType::F16, &[1 << 30; 4]), "address space");
    assert!(matches!(Tensor::zeros(&device, DType::F16, &[1 << 30; 2]), Err(Error::OutOfMemory { .. })));
    assert!(Tensor::zeros(&device, DType::F16, &[0, 5]).unwrap().to_bytes().unwrap().is_empty());
}

#[test]
fn a_refused_call_writes_nothing() {
    let device = Device::emulator();
    let x = Tensor::zeros(&device, DType::F16, &SHAPE).unwrap();
    let mut out = Tensor::nans(&device, DType::F16, &SHAPE).unwrap();
    let mut lse = Tensor::nans(&device, DType::F32, &[1]).unwrap();
    refused(device.forward_into(&Attention::new(&x, &x, &x), &mut out, Some(lse.view_mut())), "lse");
    assert!(out.to_f32().unwrap().iter().all(|value| value.is_nan()));
}

#[test]
fn a_missing_gpu_is_a_device_error() {
    let error = Engine::cuda(u32::MAX).unwrap_err();
    assert!(matches!(error, Error::NoDriver { .. } | Error::OldDriver { .. } | Error::NoDevice { .. }), "{error}");
    assert!(!error.is_bad_input());
}

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(Engine, Forward, Device, Tensor, Error)>();
};
