//! The backward pass and dropout: what they refuse, and the memory that they ask for.

mod common;

use common::refused;
use ferroflash::raw::{Backward, Engine, Forward, Stream, View, Workspace};
use ferroflash::{Attention, Cache, DType, Device, Options, Softmax, Tensor, Upstream};
use ferroflash_cust_shim as _;

const ADDRESS: u64 = 0x1000;
const SHAPE: [usize; 4] = [2, 10, 4, 64];

fn view(dtype: DType, shape: &[usize]) -> View {
    View::contiguous(ADDRESS, dtype, shape).unwrap()
}

fn strided(strides: [u64; 4]) -> View {
    View::new(ADDRESS, DType::Bf16, &SHAPE, &strides).unwrap()
}

fn forward(shape @ [batch, length, heads, _]: [usize; 4]) -> Forward {
    let x = view(DType::Bf16, &shape);
    Forward::new(x, x, x, x).lse(view(DType::F32, &[batch, heads, length]))
}

fn backward(forward: Forward, shape: [usize; 4]) -> Backward {
    let x = view(DType::Bf16, &shape);
    Backward::new(forward, x, x, x, x)
}

/// A good call, with one of dout, dq, dk and dv replaced.
fn with(index: usize, replacement: View) -> Backward {
    let mut views = [view(DType::Bf16, &SHAPE); 4];
    views[index] = replacement;
    let [dout, dq, dk, dv] = views;
    Backward::new(forward(SHAPE), dout, dq, dk, dv)
}

#[test]
fn bad_backward_calls_name_the_argument_and_its_value() {
    let (good, heads) = (backward(forward(SHAPE), SHAPE), view(DType::F32, &[4]));
    let sized = |shape| backward(forward(shape), shape);
    let cases = [
        (backward(forward(SHAPE).lse(None), SHAPE), "lse is missing"),
        (backward(forward(SHAPE).cache(Cache::new(view(DType::I32, &[2]))), SHAPE), "a cache is given to a backward"),
        (with(0, view(DType::F32, &SHAPE)), "type of dout is f32"),
        (with(0, view(DType::Bf16, &[2, 9, 4, 64])), "shape of dout is [2, 9, 4, 64]"),
        (with(0, strided([0; 4])), "dim stride of dout is 0"),
        (with(0, View::contiguous(ADDRESS + 2, DType::Bf16, &SHAPE).unwrap()), "address of dout is 0x1002"),
        (with(1, strided([0, 256, 64, 1])), "strides of dq"),
        (with(2, view(DType::Bf16, &[2, 10, 2, 64])), "shape of dk is [2, 10, 2, 64]"),
        (with(2, strided([2600, 260, 64, 1])), "length stride of dk is 260"),
        (with(3, view(DType::F16, &SHAPE)), "type of dv is f16"),
        (good.dlse(view(DType::F32, &[2, 10, 4])), "shape of dlse is [2, 10, 4]"),
        (good.dlse(view(DType::F32, &[2, 10, 4]).swap_axes(1, 2).unwrap()), "strides of dlse"),
        (good.dsinks(heads), "dsinks is given alone"),
        (backward(forward(SHAPE).sinks(heads), SHAPE).dsinks(view(DType::F32, &[3])), "shape of dsinks is [3]"),
        (sized([1, 1, 1, 520]), "head_dim 520"),
        (sized([2, 1 << 29, 2, 8]), "under 2^31"),
    ];
    for (call, words) in cases {
        refused(Engine::emulator().plan_backward(&call), words);
    }
    // SAFETY: the call is refused before it touches memory.
    let result = unsafe { Engine::emulator().backward(&good, Workspace::new(ADDRESS, 16), Stream::DEFAULT) };
    refused(result, "workspace is 16 bytes");
}

#[test]
fn bad_dropout_is_named() {
    let (call, state) = (forward(SHAPE), view(DType::I64, &[2]));
    let dropping = call.dropout(0.1, state);
    let cases = [
        (call.dropout(1.0, state), "dropout_p is 1"),
        (call.dropout(-0.1, state), "dropout_p is -0.1"),
        (call.dropout(f32::NAN, state), "dropout_p is NaN"),
        (call.dropout(0.1, view(DType::I32, &[2])), "type of rng_state is i32"),
        (call.dropout(0.1, view(DType::I64, &[1])), "shape of rng_state is [1]"),
        (call.dropout(0.1, View::contiguous(ADDRESS + 4, DType::I64, &[2]).unwrap()), "address of rng_state"),
        (dropping.cache(Cache::new(view(DType::I32, &[2]))), "dropout is given beside a cache"),
        (dropping.options(Options::new().softmax(Softmax::Tensor)), "dropout with softmax tensor"),
        (dropping.options(Options::new().splits(2)), "dropout with splits 2"),
    ];
    for (call, words) in cases {
        refused(Engine::emulator().plan(&call), words);
    }
}

#[test]
fn the_safe_interface_refuses_a_gradient_of_another_shape() {
    let device = Device::emulator();
    let [x, dout] = [3, 4].map(|length| Tensor::zeros(&device, DType::Bf16, &[1, length, 1, 8]).unwrap());
    let call = Attention::new(&x, &x, &x);
    let output = device.forward(&call).unwrap();
    refused(device.backward(&call, &Upstream::new(&output, &dout)), "shape of dout is [1, 4, 1, 8]");
}

#[test]
fn the_workspace_is_linear_in_the_length() {
    for length in [0, 1 << 10, 128 << 10, 1 << 20] {
        let shape = [2, length, 4, 128];
        let plan = Engine::emulator().plan_backward(&backward(forward(shape), shape)).unwrap();
        // Each row has its statistics, its dQ in f32, and a share of the counters.
        assert!(plan.workspace_bytes() <= 256 + (16 + 4 * 128 + 1) * 2 * 4 * length, "{length}");
    }
}
