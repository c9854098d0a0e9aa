//! What the planner makes of models' shapes in a backward pass on an H100.

use ferroflash::raw::{Backward, Engine, Forward, View};
use ferroflash::{BackwardPlan, DType, Emulator, Limits, Options};
use ferroflash_cust_shim as _;

/// Batch, queries and keys; heads and KV heads; the head dim and the value dim; and whether it is causal.
type Shape = ([usize; 3], [usize; 2], [usize; 2], bool);
/// For each pass: the end of its kernel's name, its CTAs, and each tile's parts along the heads and the length.
type Launches = &'static [(&'static str, u32, [u32; 2])];

fn plan(shape: Shape, options: Options) -> BackwardPlan {
    plan_on(Limits::H100, shape, options).unwrap()
}

fn plan_on(
    limits: Limits,
    ([batch, queries, keys], [heads, kv_heads], [dim, value_dim], causal): Shape,
    options: Options,
) -> ferroflash::Result<BackwardPlan> {
    let view = |dtype, shape: &[usize]| View::contiguous(0x1000, dtype, shape).unwrap();
    let [q, out] = [dim, value_dim].map(|dim| view(DType::Bf16, &[batch, queries, heads, dim]));
    let [k, v] = [dim, value_dim].map(|dim| view(DType::Bf16, &[batch, keys, kv_heads, dim]));
    let forward = Forward::new(q, k, v, out).lse(view(DType::F32, &[batch, heads, queries]));
    let call = Backward::new(forward.options(options.causal(causal)), out, q, k, v);
    Engine::from(Emulator::new().limits(limits)).plan_backward(&call)
}

const WHOLE: [u32; 2] = [1, 1];
const FLUX: Shape = ([1, 4608, 4608], [24, 24], [128, 128], false);
const LLAMA_70B_ON_8_GPUS: Shape = ([1, 8192, 8192], [8, 1], [128, 128], true);

#[test]
fn models_fill_the_gpu_without_padding() {
    let table: [(&str, Shape, Launches); 11] = [
        ("BERT", ([256, 128, 128], [12, 12], [64, 64], false), &[("d64_dq", 132, WHOLE), ("d64_dkv", 132, WHOLE)]),
        ("SigLIP", ([32, 729, 729], [16, 16], [72, 72], false), &[("d96_dqkv", 132, WHOLE)]),
        ("SDXL", ([8, 4096, 77], [10, 10], [64, 64], false), &[("d64_dq", 132, WHOLE), ("d64_dkv", 80, WHOLE)]),
        ("Flux", FLUX, &[("d128_dqkv", 132, WHOLE)]),
        (
            "Llama 8B",
            ([4, 2048, 2048], [32, 8], [128, 128], true),
            &[("d128_dq", 132, WHOLE), ("d128_dkv", 132, WHOLE)],
        ),
        ("Llama 70B", LLAMA_70B_ON_8_GPUS, &[("d128_dqkv", 132, [8, 1])]),
        ("Qwen 7B", ([2, 4096, 4096], [28, 4], [128, 128], true), &[("d128_dqkv", 132, WHOLE)]),
        ("a prompt", ([1, 512, 512], [32, 8], [128, 128], true), &[("d128_dq", 128, WHOLE), ("d128_dkv", 128, [4, 1])]),
        (
            "a chunk",
            ([1, 512, 32768], [8, 1], [128, 128], false),
            &[("d128_dq", 128, [1, 4]), ("d128_dkv", 132, WHOLE)],
        ),
        (
            "Gemma 3 1B",
            ([2, 8192, 8192], [4, 1], [256, 256], true),
            &[("d256_dk", 132, [4, 1]), ("d256_dv", 132, [4, 1]), ("d256_dq_from_ds", 512, WHOLE)],
        ),
        (
            "DeepSeek",
            ([1, 4096, 4096], [32, 32], [192, 128], true),
            &[("d192_128_dk", 132, WHOLE), ("d192_128_dv", 132, WHOLE), ("d192_dq_from_ds", 1024, WHOLE)],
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
fn batch_invariance_keeps_tiles_whole_and_the_pass_over_queries() {
    let launches: Vec<_> = plan(FLUX, Options::new().batch_invariant(true)).launches().collect();
    assert_eq!(launches, [("sm90_bf16_d128_dq", 132, WHOLE), ("sm90_bf16_d128_dkv", 132, WHOLE)]);
    let plan = plan(LLAMA_70B_ON_8_GPUS, Options::new().batch_invariant(true));
    assert!(plan.launches().all(|(.., parts)| parts == WHOLE));
}

#[test]
fn ds_is_stored_where_that_saves_time() {
    let stores = |capability, dim, options| {
        let mut limits = Limits::H100;
        limits.compute_capability = capability;
        let plan = plan_on(limits, ([4, 4096, 4096], [16, 16], [dim; 2], true), options).unwrap();
        plan.kernels().any(|name| name.ends_with("dq_from_ds"))
    };
    assert!(stores((9, 0), 64, Options::new().softcap(50.0)) && !stores((9, 0), 64, Options::new()));
    assert!(stores((8, 0), 64, Options::new()) && stores((8, 9), 128, Options::new()));
    assert!(!stores((8, 9), 64, Options::new()));
}

#[test]
fn the_workspace_keeps_its_documented_bounds() {
    let lengths = || (0..=29).map(|power| (1 << power) + power % 2);
    for (queries, keys) in lengths().flat_map(|queries| lengths().map(move |keys| (queries, keys))) {
        let kinds = [
            ([64, 1], [128; 2], true),
            ([1, 1], [256; 2], false),
            ([7, 1], [192, 128], true),
            ([3, 3], [64; 2], false),
        ];
        for (heads, dims, causal) in kinds.into_iter().filter(|(heads, ..)| heads[0] * queries < 1 << 31) {
            let plan = plan(([1, queries, keys], heads, dims, causal), Options::new());
            let has = |ending| plan.kernels().any(|name| name.ends_with(ending));
            let sums = if has("dqkv") { heads[0] * queries.next_multiple_of(128) * (4 * dims[0] + 1) } else { 0 };
            let capped = if has("dq_from_ds") { 9 * 132 } else { 137 } << 20;
            let (bytes, most) = (plan.workspace_bytes(), 16 + 16 * heads[0] * queries + sums + capped);
            assert!(bytes <= most, "{bytes} for {queries} x {keys}, {heads:?}");
        }
    }
}

#[test]
fn a_margin_leaves_multiprocessors_free() {
    let launches = plan(LLAMA_70B_ON_8_GPUS, Options::new().sm_margin(12)).launches();
    let persistent: Vec<_> =
        launches.filter(|(name, ..)| !name.ends_with("from_ds")).map(|(_, ctas, _)| ctas).collect();
    assert_eq!(persistent.iter().max(), Some(&120));
}

#[test]
fn a_packed_batch_is_split_by_its_heads_alone() {
    let view = |dtype, shape: &[usize]| View::contiguous(0x1000, dtype, shape).unwrap();
    for (heads, kv_heads, parts) in [(8, 1, 4), (7, 1, 7), (2, 1, 2), (71, 1, 1), (16, 2, 2), (2, 2, 1), (32, 4, 1)] {
        for (tokens, sequences) in [(200, 1), (8192, 5), (1 << 20, 300)] {
            let [q, k] = [heads, kv_heads].map(|heads| view(DType::Bf16, &[tokens, heads, 128]));
            let offsets = view(DType::I32, &[sequences + 1]);
            let forward = Forward::new(q, k, k, q).lse(view(DType::F32, &[heads, tokens])).packed(offsets, offsets);
            let plan =
                Engine::from(Emulator::new().limits(Limits::H100)).plan_backward(&Backward::new(forward, q, q, k, k));
            let found: Vec<_> = plan.unwrap().launches().map(|(.., parts)| parts).collect();
            assert_eq!(found, [WHOLE, [parts, 1]], "{heads} over {kv_heads} heads, {tokens} tokens");
        }
    }
}
