//! What the planner makes of models' shapes in a backward pass on an H100.

use ferroflash::raw::{Backward, Engine, Forward, View};
use ferroflash::{BackwardPlan, DType, Emulator, Limits, Options};
use ferroflash_cust_shim as _;

/// Batch, queries and keys; heads and KV heads; the head dim and the value dim; and whether it is causal.
type Shape = ([usize; 3], [usize; 2], [usize; 2], bool);
/// For each pass: the end of its kernel's name, its CTAs, and each tile's parts along the heads and the length.
type Launches = &'static [(&'static str, u32, [u32; 2])];

fn plan(
    ([batch, queries, keys], [heads, kv_heads], [dim, value_dim], causal): Shape,
    options: Options,
) -> BackwardPlan {
    let view = |dtype, shape: &[usize]| View::contiguous(0x1000, dtype, shape).unwrap();
    let [q, out] = [dim, value_dim].map(|dim| view(DType::Bf16, &[batch, queries, heads, dim]));
    let [k, v] = [dim, value_dim].map(|dim| view(DType::Bf16, &[batch, keys, kv_heads, dim]));
    let forward = Forward::new(q, k, v, out).lse(view(DType::F32, &[batch, heads, queries]));
    let call = Backward::new(forward.options(options.causal(causal)), out, q, k, v);
    Engine::from(Emulator::new().limits(Limits::H100)).plan_backward(&call).unwrap()
}

const WHOLE: [u32; 2] = [1, 1];
const LLAMA_70B_ON_8_GPUS: Shape = ([1, 8192, 8192], [8, 1], [128, 128], true);

#[test]
fn models_fill_the_gpu_without_padding() {
    let table: [(&str, Shape, Launches); 11] = [
        ("BERT", ([256, 128, 128], [12, 12], [64, 64], false), &[("d64_dq", 132, WHOLE), ("d64_dkv", 132, WHOLE)]),
        ("SigLIP", ([32, 729, 729], [16, 16], [72, 72], false), &[("d96_dq", 132, WHOLE), ("d96_dkv", 132, WHOLE)]),
        ("SDXL", ([8, 4096, 77], [10, 10], [64, 64], false), &[("d64_dq", 132, WHOLE), ("d64_dkv", 80, WHOLE)]),
        ("Flux", ([1, 4608, 4608], [24, 24], [128, 128], false), &[("d128_dq", 132, WHOLE), ("d128_dkv", 132, WHOLE)]),
        (
            "Llama 8B",
            ([4, 2048, 2048], [32, 8], [128, 128], true),
            &[("d128_dq", 132, WHOLE), ("d128_dkv", 132, WHOLE)],
        ),
        ("Llama 70B", LLAMA_70B_ON_8_GPUS, &[("d128_dq", 132, WHOLE), ("d128_dkv", 132, [8, 1])]),
        ("Qwen 7B", ([2, 4096, 4096], [28, 4], [128, 128], true), &[("d128_dq", 132, WHOLE), ("d128_dkv", 132, WHOLE)]),
        ("a prompt", ([1, 512, 512], [32, 8], [128, 128], true), &[("d128_dq", 128, WHOLE), ("d128_dkv", 128, [4, 1])]),
        (
            "a chunk",
            ([1, 512, 32768], [8, 1], [128, 128], false),
            &[("d128_dq", 128, [1, 4]), ("d128_dkv", 132, WHOLE)],
        ),
        (
            "Gemma 3 1B",
            ([2, 8192, 8192], [4, 1], [256, 256], true),
            &[("d256_dq", 132, WHOLE), ("d256_dk", 132, [4, 1]), ("d256_dv", 132, [4, 1])],
        ),
        (
            "DeepSeek",
            ([1, 4096, 4096], [32, 32], [192, 128], true),
            &[("d192_128_dq", 132, WHOLE), ("d192_128_dk", 132, WHOLE), ("d192_128_dv", 132, WHOLE)],
        ),
    ];
    let wrong = table.into_iter().filter_map(|(model, shape, expected)| {
        let launches = plan(shape, Options::new()).launches();
        let found: Vec<_> = launches.map(|(name, ctas, parts)| (&name["sm90_bf16_".len()..], ctas, parts)).collect();
        (found != expected).then(|| format!("{model}: {found:?}"))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn batch_invariance_keeps_tiles_whole() {
    assert!(
        plan(LLAMA_70B_ON_8_GPUS, Options::new().batch_invariant(true)).launches().all(|(.., parts)| parts == WHOLE)
    );
}

#[test]
fn partial_gradients_take_about_a_mebibyte_for_each_multiprocessor_at_most() {
    for (queries, keys) in (7..=20).flat_map(|queries| (7..=20).map(move |keys| (1 << queries, 1 << keys))) {
        for (heads, dims, causal) in [([64, 1], [128; 2], true), ([1, 1], [256; 2], false), ([7, 1], [192, 128], true)]
        {
            let bytes = plan(([1, queries, keys], heads, dims, causal), Options::new()).workspace_bytes();
            assert!(bytes - (16 + 16 * heads[0] * queries) <= 137 << 20, "{bytes} for {queries} x {keys}, {heads:?}");
        }
    }
}
