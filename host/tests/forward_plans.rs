//! Which forward kernel the planner gives models' shapes on an H100.

use ferroflash::raw::{Engine, Forward, View};
use ferroflash::{Cache, DType, Emulator, Limits, Options};
use ferroflash_cust_shim as _;

/// Batch, queries and keys; heads and KV heads; and the head dim.
type Shape = ([usize; 3], [usize; 2], usize);

const BERT: Shape = ([256, 128, 128], [12, 12], 64);
const SIGLIP: Shape = ([32, 729, 729], [16, 16], 72);
const CHUNK: Shape = ([1, 512, 32768], [8, 1], 128);

fn view(dtype: DType, shape: &[usize]) -> View {
    View::contiguous(0x1000, dtype, shape).unwrap()
}

fn kernel(call: Forward, options: Options) -> &'static str {
    let plan = Engine::from(Emulator::new().limits(Limits::H100)).plan(&call.options(options)).unwrap();
    plan.kernel().trim_start_matches("sm90_bf16_")
}

fn dense(([batch, queries, keys], [heads, kv_heads], dim): Shape, options: Options) -> &'static str {
    let [q, k] = [[batch, queries, heads, dim], [batch, keys, kv_heads, dim]].map(|shape| view(DType::Bf16, &shape));
    kernel(Forward::new(q, k, k, q), options)
}

#[test]
fn models_get_the_loop_that_suits_them() {
    let (open, causal) = (Options::new(), Options::new().causal(true));
    for (model, shape, options, expected) in [
        ("BERT", BERT, open, "d64_few_keys"),
        ("ViT", ([256, 197, 197], [12, 12], 64), open, "d64_few_keys_80"),
        ("SDXL", ([8, 4096, 77], [10, 10], 64), open, "d64_few_keys_80"),
        ("MiniLM", ([256, 256, 256], [12, 12], 32), open, "d32_few_keys"),
        ("GPT-2", ([16, 1024, 1024], [12, 12], 64), causal, "d64_few_keys"),
        ("gpt-oss's window", ([1, 8192, 8192], [64, 8], 64), causal.window(Some(127), None), "d64_few_keys"),
        ("Whisper", ([16, 1500, 1500], [20, 20], 64), open, "d64_long"),
        ("BERT at 512 tokens", ([64, 512, 512], [12, 12], 64), open, "d64_long"),
        ("one sequence of GPT-2", ([1, 1024, 1024], [12, 12], 64), causal, "d64_tensor"),
        ("SmolLM", ([16, 2048, 2048], [32, 32], 64), causal, "d64_long"),
        ("SigLIP", SIGLIP, open, "d96_long"),
        ("one image of SigLIP", ([1, 729, 729], [16, 16], 72), open, "d96"),
        ("Qwen-VL's tower", ([16, 1024, 1024], [16, 16], 80), open, "d96"),
        ("Llama 8B", ([4, 2048, 2048], [32, 8], 128), causal, "d128_tensor"),
        ("a chunk", CHUNK, open, "d128_split"),
    ] {
        assert_eq!(dense(shape, options), expected, "{model}");
    }
}

#[test]
fn options_rule_out_the_special_loops() {
    assert_eq!(dense(BERT, Options::new().sm_margin(4)), "d64_tensor");
    assert_eq!(dense(BERT, Options::new().batch_invariant(true)), "d64_tensor");
    assert_eq!(dense(SIGLIP, Options::new().batch_invariant(true)), "d96");
    assert_eq!(dense(CHUNK, Options::new().batch_invariant(true)), "d128_tensor");
    assert_eq!(dense(CHUNK, Options::new().splits(Some(1))), "d128_tensor");
}

/// Kernels differ in their last bits, and a packed sequence's must not depend on its neighbours.
#[test]
fn the_size_of_a_packed_batch_does_not_choose_its_kernel() {
    for (causal, expected) in [(false, "d64_few_keys"), (true, "d64_tensor")] {
        for (sequences, tokens) in [(1, 77), (4000, 60_000), (1, 2048), (2, 100_000)] {
            let (x, offsets) = (view(DType::Bf16, &[tokens, 2, 64]), view(DType::I32, &[sequences + 1]));
            let call = Forward::new(x, x, x, x).packed(offsets, offsets);
            assert_eq!(kernel(call, Options::new().causal(causal)), expected, "{tokens} tokens");
        }
    }
}

/// The main kernel splits all tiles alike, and decoding by the lengths on the device.
#[test]
fn only_one_sequence_over_a_cache_is_split_by_the_main_kernel() {
    for (sequences, expected) in [(1, "d128_split"), (4, "sm90_wide_bf16_d128")] {
        let (q, pages) = (view(DType::Bf16, &[32 * sequences, 32, 128]), view(DType::Bf16, &[9000, 16, 8, 128]));
        let [lengths, offsets] = [sequences, sequences + 1].map(|count| view(DType::I32, &[count]));
        let cache = Cache::new(lengths).block_table(view(DType::I32, &[sequences, 4096])).packed(offsets);
        assert_eq!(kernel(Forward::new(q, pages, pages, q).cache(cache), Options::new()), expected);
    }
}
