//! Options, reports and exit statuses.

use crate::ferroflash;
use serde_json::{Value, json};

pub fn pick(object: &Value, keys: &[&str]) -> Value {
    keys.iter().map(|key| object[key].clone()).collect()
}

#[test]
fn without_a_gpu_auto_emulates_and_cuda_fails() {
    let stdout = ferroflash("run --seqlen 100").expect(0, &["emulator"]).stdout;
    for phrase in ["device   emulator", "kernel", "TFLOP/s", "workspace", "error", "passed on all 200 rows"] {
        assert!(stdout.contains(phrase), "no {phrase:?} in: {stdout}");
    }
    assert!(ferroflash("run --device cuda --json").expect(1, &["error:"]).json()["error"].is_string());
}

#[test]
fn run_honours_every_shape_option() {
    let arguments = "run --json --seqlen 1,70 --seqlen-k 90 --batch 2 --heads 4 --kv-heads 2 --head-dim 64 \
                     --value-dim 64 --dtype f16 --causal --scale -1e-1 --layout bhsd --arch sm90 --softmax vector";
    let report = ferroflash(arguments).expect(0, &[]).json();
    let runs = report["runs"].as_array().unwrap();
    assert_eq!(runs.len(), 2);
    for (run, seqlen) in runs.iter().zip([1, 70]) {
        let keys = ["seqlen", "seqlen_k", "batch", "heads", "kv_heads", "head_dim", "dtype", "causal", "arch"];
        assert_eq!(pick(run, &keys), json!([seqlen, 90, 2, 4, 2, 64, "f16", true, "sm90"]));
        assert_eq!(pick(&run["check"], &["passed", "rows"]), json!([true, 8 * seqlen]));
        assert!(run["memory"]["workspace_bytes"].as_u64().unwrap() < 1 << 20);
    }
}

#[test]
fn run_takes_all_features_together() {
    let arguments = "run --json --packed 5,0,70 --packed-k 9,3,40 --heads 4 --kv-heads 2 --head-dim 40 --value-dim 24 \
                     --window -1,3 --softcap 2 --alibi --sinks=-1,0,1,2";
    for layout in ["bshd", "bhsd"] {
        let run = &ferroflash(&format!("{arguments} --layout {layout}")).expect(0, &[]).json()["runs"][0];
        let keys = ["batch", "seqlen", "seqlen_k", "packed", "window", "softcap", "alibi", "sinks"];
        assert_eq!(pick(run, &keys), json!([3, 75, 52, true, [-1, 3], 2.0, true, true]));
        assert_eq!(pick(&run["check"], &["passed", "rows"]), json!([true, 300]));
    }
}

#[test]
fn flops_count_visible_keys() {
    for (options, pairs) in [("--seqlen 10 --window 2,0", 27.0), ("--packed 2,4 --causal", 10.0)] {
        let run = &ferroflash(&format!("run --json {options}")).expect(0, &[]).json()["runs"][0];
        let flops = run["tflops"].as_f64().unwrap() * run["milliseconds"].as_f64().unwrap() * 1e9;
        assert!((flops / (4.0 * 2.0 * 128.0) - pairs).abs() < 1e-6, "{run}");
    }
}

#[test]
fn the_seed_chooses_the_inputs() {
    let check = |seed| ferroflash(&format!("run --json --seqlen 9 --seed {seed}")).json()["runs"][0]["check"].clone();
    assert_eq!(check(1), check(1));
    assert_ne!(check(1), check(2));
}

#[test]
fn a_partial_check_says_so() {
    let stdout = |options| ferroflash(&format!("run --seqlen 50 {options}")).expect(0, &[]).stdout;
    assert!(stdout("--causal --check-rows 7").contains("passed on a sample of 7 of the 100 rows"));
    assert!(stdout("--no-check").contains("check    skipped"));
}

#[test]
fn empty_problems_pass() {
    for options in ["--seqlen 0", "--seqlen 0 --seqlen-k 5", "--seqlen 5 --seqlen-k 0", "--batch 0"] {
        let report = ferroflash(&format!("run --json {options}")).expect(0, &[]).json();
        assert_eq!(report["runs"][0]["check"]["passed"], true, "{options}");
        assert_eq!(report["runs"][0]["tflops"], 0.0, "{options}");
    }
}

#[test]
fn bad_arguments_are_refused_by_name() {
    let cases: &[(&str, &[&str])] = &[
        ("run --seqlen -1", &["--seqlen", "-1"]),
        ("run --heads 0", &["head"]),
        ("run --heads 3 --kv-heads 2", &["heads", "divisor"]),
        ("run --head-dim 1000", &["1000", "512"]),
        ("run --scale nan", &["scale", "finite"]),
        ("run --dtype e5m2", &["e5m2", "f16, bf16, e4m3"]),
        ("run --device cuda:x", &["--device", "cuda:N"]),
        ("run --window 5", &["--window", "LEFT,RIGHT"]),
        ("run --window -2,0", &["--window", "-1 for open"]),
        ("run --softcap -1", &["softcap is -1"]),
        ("run --packed 1,2 --packed-k 3", &["--packed-k lists 1"]),
        ("run --packed 1,2 --batch 2", &["--packed", "--batch"]),
        ("run --packed 1073741823,1", &["--packed", "2^30"]),
        ("run --alibi-slopes 1,2,3", &["--alibi-slopes lists 3", "2 heads"]),
        ("run --sinks nan", &["--sinks holds NaN"]),
        ("run --splits 129", &["splits is 129", "1 to 128"]),
        ("run --cache-seqlens 1,2 --batch 3", &["--cache-seqlens lists 2", "3 sequences"]),
        ("run --cache-seqlens -1", &["--cache-seqlens", "-1"]),
        ("run --cache-seqlens 9 --seqlen-k 8", &["--seqlen-k", "9"]),
        ("run --cache-seqlens 1000000000 --batch 9999 --page-size 1", &["memory"]),
        ("run --cache-seqlens 9 --cache-leftpad 10", &["--cache-leftpad holds 10"]),
        ("run --cache-seqlens 9 --cache-leftpad --page-size 4", &["--cache-leftpad", "--page-size"]),
        ("run --cache-seqlens 9,9 --cache-batch-idx 0 --append", &["cache_batch_idx", "slot 9 of row 0"]),
        ("run --cache-seqlens 9 --append --rotary-dim 23", &["--rotary-dim is 23"]),
        ("run --cache-seqlens 9 --rotary-dim 16", &["--append"]),
        ("run --cache-seqlens 9 --packed 2,3 --max-seqlen-q 2", &["--max-seqlen-q is 2", "3 queries"]),
        ("run --cache-seqlens 9 --input x", &["--input", "--cache-seqlens"]),
        ("run --page-size 0", &["--page-size"]),
        ("run --append", &["--cache-seqlens"]),
        ("run --rotary-interleaved", &["--rotary-interleaved needs"]),
        ("run --max-seqlen-q 4", &["--max-seqlen-q needs"]),
        ("bench --decode --window 4,0", &["--decode", "--window"]),
        ("bench --decode --page-size 4", &["--decode", "--page-size"]),
        ("bench --decode --splits 0", &["splits is 0"]),
        ("bench --errors --splits 2", &["--errors", "--splits"]),
        ("bench --grid=--causal --page-size 4", &["--grid", "--page-size"]),
        ("bench --grid=--causal --sinks", &["--grid", "--sinks"]),
        ("run --deterministic", &["--backward"]),
        ("run --backward --cache-seqlens 9", &["--backward", "cache"]),
        ("run --dropout-p 0.1 --page-size 4", &["--dropout-p", "cache"]),
        ("run --dropout-p 1", &["--dropout-p", "under 1"]),
        ("run --dropout-p 0.1 --softmax tensor", &["dropout", "auto, vector"]),
        ("bench --backward --grid=--page-size=4", &["--backward", "cache"]),
        ("bench --grid=--backward", &["--grid holds --backward"]),
        ("bench --backward --ablation", &["--backward", "--ablation"]),
        ("bench --backward --errors", &["--backward", "--errors"]),
        ("bench --backward --decode", &["--backward", "--decode"]),
        ("bench --backward --tune --deal fixed", &["--backward", "--deal"]),
        ("bench --backward --tune --tail 1", &["--backward", "--tail"]),
        ("bench --backward --tune --kernel nothing", &["--kernel nothing"]),
        ("run --seqlen 500000000 --heads 8", &["memory", "TiB"]),
        ("run --seqlen 18446744073709551615", &["18446744073709551615"]),
        ("run --seqlen 1,2 --output out", &["--output", "--seqlen"]),
        ("bench --seqlen 500000000 --heads 8", &["memory"]),
        ("bench --head-dim 0", &["head dim"]),
        ("bench --runs 0", &["--runs"]),
        ("bench --rest -1", &["--rest"]),
        ("bench --config sm90", &["ARCH:SOFTMAX"]),
        ("bench --tune --ablation", &["--tune", "--ablation"]),
        ("bench --tail 2", &["--tail needs --tune"]),
        ("bench --tune --input x", &["--input needs"]),
        ("bench --tune --kernel nothing", &["--kernel nothing"]),
        ("bench --tune --arch sm80 --deal counter", &["counter"]),
        ("bench --ablation --head-dim 1000", &["1000"]),
        ("bench --errors --input absent", &["absent"]),
    ];
    for (arguments, phrases) in cases {
        assert_eq!(ferroflash(arguments).expect(2, phrases).stdout, "", "{arguments}");
        let report = ferroflash(&format!("--json {arguments}")).expect(2, &[]).json();
        assert!(report["error"].as_str().unwrap().contains(phrases[0]), "{arguments}");
    }
}

#[test]
fn bench_covers_the_grid_and_reports_refusals() {
    let arguments = "bench --json --seqlen 16,40 --head-dim 64,1000 --dtype f16,bf16 --config sm90:vector --runs 2";
    let report = ferroflash(arguments).expect(0, &[]).json();
    let cells = report["cells"].as_array().unwrap();
    assert_eq!(cells.len(), 16);
    for cell in cells {
        assert_eq!(cell["config"], "sm90:vector");
        if cell["head_dim"] == 1000 {
            assert_eq!(pick(cell, &["status", "tflops"]), json!(["refused", null]));
            continue;
        }
        let number = |key| cell[key].as_f64().unwrap();
        let flops = 4.0 * 2.0 * 64.0 * number("seqlen").powi(2) / if cell["causal"] == true { 2.0 } else { 1.0 };
        assert!((number("tflops") * number("milliseconds") * 1e9 / flops - 1.0).abs() < 1e-9, "{cell}");
    }
}

#[test]
fn the_default_bench_has_only_cells_that_run() {
    let stdout = ferroflash("bench --causal").expect(0, &[]).stdout;
    assert!(stdout.contains("causal") && !stdout.contains("none") && !stdout.contains("refused"), "{stdout}");
}

#[test]
fn info_lists_the_kernel_that_run_uses() {
    let info = ferroflash("info --json").expect(0, &[]).json();
    assert_eq!(info["device"]["emulator"], true);
    let text = ferroflash("info").expect(0, &[]).stdout;
    for options in ["--seqlen 128", "--cache-seqlens 9", "--seqlen 9 --dtype e4m3", "--seqlen 9 --kv-dtype e4m3"] {
        let kernel = ferroflash(&format!("run --json {options}")).json()["runs"][0]["kernel"].clone();
        assert!(info["kernels"].as_array().unwrap().iter().any(|entry| entry["kernel"] == kernel));
        assert!(text.contains(kernel.as_str().unwrap()));
    }
}

#[test]
fn a_bad_dim_is_named() {
    for (arguments, message) in [
        ("run --head-dim 7", "head_dim is 7; expected a multiple of 8 up to 512"),
        ("run --value-dim 12 --backward", "value_dim is 12; expected a multiple of 8 up to 512"),
        ("run --head-dim 600 --cache-seqlens 9", "head_dim 600; supported: multiples of 8 up to 512"),
        ("bench --head-dim 7", "head_dim is 7; expected a multiple of 8 up to 512"),
    ] {
        ferroflash(arguments).expect(2, &[message]);
    }
}
