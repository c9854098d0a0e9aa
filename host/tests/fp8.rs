//! What e4m3 cannot do is refused by name, and what it can is planned.

mod common;

use common::refused;
use ferroflash::fp8::{Scope, quantize};
use ferroflash::raw::{Engine, Forward, View};
use ferroflash::reference::Array;
use ferroflash::{Arch, Cache, DType, Error, Options, Softmax};
use ferroflash_cust_shim as _;

fn view(dtype: DType, shape: &[usize]) -> View {
    View::contiguous(0x1000, dtype, shape).unwrap()
}

#[test]
fn bad_calls_are_named() {
    let of_dim = |dim| [DType::E4m3, DType::Bf16].map(|dtype| view(dtype, &[2, 10, 4, dim]));
    let ([narrow, wide], [odd, odd_out], descale) = (of_dim(64), of_dim(40), view(DType::F32, &[4]));
    let [all, keys] = [narrow, wide].map(|q| Forward::new(q, narrow, narrow, wide));
    let cases = [
        (Forward::new(narrow, wide, wide, wide), "type of k is bf16"),
        (Forward::new(wide, narrow, wide, wide), "type of v is bf16"),
        (Forward::new(narrow, narrow, narrow, narrow), "type of out is e4m3"),
        (Forward::new(odd, odd, odd, odd_out), "head_dim is 40 in e4m3"),
        (keys.q_descale(descale), "q_descale is given for a tensor of bf16"),
        (all.k_descale(view(DType::F32, &[3])), "shape of k_descale is [3]"),
        (all.v_descale(view(DType::F16, &[4])), "type of v_descale is f16"),
        (all.cache(Cache::new(view(DType::I32, &[2]))), "e4m3 over a cache"),
        (keys.dropout(0.5, view(DType::I64, &[2])), "dropout_p is 0.5 with e4m3"),
        (all.options(Options::new().splits(2)), "e4m3 queries with splits 2"),
        (all.options(Options::new().arch(Arch::Sm80)), "e4m3 queries on sm80"),
        (all.options(Options::new().softmax(Softmax::TensorFull)), "auto, vector, tensor"),
        (keys.options(Options::new().softmax(Softmax::Tensor)), "auto, vector"),
    ];
    for (call, words) in cases {
        refused(Engine::emulator().plan(&call), words);
    }
}

#[test]
fn short_sequences_get_smaller_tiles() {
    let cases = [
        (64, 1023, true, "short"),
        (64, 1023, false, "tensor"),
        (64, 1024, true, "tensor"),
        (128, 2047, false, "short"),
        (128, 2048, false, "tensor"),
    ];
    for (dim, length, causal, role) in cases {
        let [narrow, wide] = [DType::E4m3, DType::Bf16].map(|dtype| view(dtype, &[16, length, 16, dim]));
        let call = Forward::new(narrow, narrow, narrow, wide).options(Options::new().causal(causal));
        assert_eq!(Engine::emulator().plan(&call).unwrap().kernel(), format!("sm90_e4m3_d{dim}_{role}"));
    }
}

#[test]
fn large_serving_batches_are_planned() {
    for (tokens, batch, capacity) in [(8192, 256, 1 << 17), (2048, 2048, 1 << 17), (32768, 512, 1 << 20)] {
        let (q, pool) = (view(DType::Bf16, &[tokens, 64, 128]), view(DType::E4m3, &[9, 16, 8, 128]));
        let list = |shape: &[usize]| view(DType::I32, shape);
        let cache = Cache::new(list(&[batch])).packed(list(&[batch + 1])).block_table(list(&[batch, capacity / 16]));
        let plan = Engine::emulator().plan(&Forward::new(q, pool, pool, q).cache(cache)).unwrap();
        assert!(plan.kernel().contains(if tokens > batch { "gather" } else { "decode" }), "{tokens} tokens");
    }
}

#[test]
fn an_empty_array_of_huge_extents_is_an_error() {
    let error =
        |shape: [usize; 4]| quantize(Array::new::<f32>(&[], &shape).unwrap(), shape[2], Scope::Sequence).unwrap_err();
    assert!(error([1 << 62, 0, 1, 1]).is_bad_input());
    assert!(error([0, 1, 1, 1 << 62]).is_bad_input());
    assert!(matches!(error([1 << 29, 0, 1 << 29, 1]), Error::OutOfMemory { .. }));
}
