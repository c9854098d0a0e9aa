//! Files with a mask and a scale in their metadata, and the rows that the fallback redoes in them.

use crate::{ferroflash, ferroflash_in};
use half::bf16;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;
use tempfile::TempDir;

const LENGTH: usize = 160;
/// The rows of the last tile, but for the last.
const HIDDEN_FROM: usize = 31;

/// A folder with the file `in`, whose last value is a NaN. Under a causal mask only the last row sees it, and the
/// others of its tile are redone.
fn layer(metadata: &[(&str, &str)]) -> TempDir {
    with_last_value(bf16::NAN, metadata)
}

fn with_last_value(value: bf16, metadata: &[(&str, &str)]) -> TempDir {
    let [ones, mut v] = [0, 1].map(|_| vec![bf16::ONE; LENGTH * 64]);
    v[LENGTH * 64 - 1] = value;
    let view = |values| TensorView::new(Dtype::BF16, vec![1, LENGTH, 1, 64], values).unwrap();
    let views =
        [("q", &ones), ("k", &ones), ("v", &v)].map(|(name, values)| (name, view(bytemuck::cast_slice(values))));
    let metadata = metadata.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("in"), safetensors::serialize(views, Some(metadata)).unwrap()).unwrap();
    folder
}

#[test]
fn run_counts_the_rows_that_are_redone() {
    let folder = with_last_value(bf16::ONE, &[]);
    let run = |flags: &str| ferroflash_in(folder.path(), &format!("run --input in {flags}")).expect(0, &[]);
    let redone = |flags: &str| run(&format!("--json {flags}")).json()["runs"][0]["redone_rows"].as_u64().unwrap();
    // Logits of 640 are too large for tf32, and for nothing else.
    let in_tf32 = "--arch sm80 --softmax tensor-full --scale 10";
    assert_eq!([redone("--scale 10"), redone(in_tf32)], [0, LENGTH as u64]);
    assert!(run(in_tf32).stdout.contains("redone   160 of 160 rows"));
    let appending = ferroflash("run --json --cache-seqlens 5 --append").expect(0, &[]).json();
    assert_eq!(appending["runs"][0].get("redone_rows"), Some(&Value::Null));
}

#[test]
fn run_names_the_flags_that_a_layer_needs() {
    let folder = with_last_value(bf16::ONE, &[("causal", "True"), ("scale", "0.5")]);
    let bare = ferroflash_in(folder.path(), "run --json --input in").expect(0, &["add --causal", "add --scale 0.5"]);
    assert_eq!(bare.json()["runs"][0]["causal"], false);
    let flagged = ferroflash_in(folder.path(), "run --input in --causal --scale 0.5").expect(0, &[]);
    assert!(!flagged.stderr.contains("metadata"), "{}", flagged.stderr);
}

#[test]
fn the_ablation_runs_a_file_under_its_mask_with_the_kernel_of_auto() {
    let redone = |metadata: &[(&str, &str)], flags: &str| {
        let folder = layer(metadata);
        let arguments = format!("bench --json --ablation --arch sm90 --head-dim 64 --seqlen 128 --input in {flags}");
        let report = ferroflash_in(folder.path(), &arguments).expect(0, &[]).json();
        let auto = report["cells"].as_array().unwrap().iter().find(|cell| cell["auto"] == true).unwrap();
        (auto["redone_in_files"].as_f64().unwrap() * LENGTH as f64).round() as usize
    };
    let unmasked = [("causal", "false")];
    assert_eq!([redone(&[], ""), redone(&[], "--mask none")], [HIDDEN_FROM, 0]);
    assert_eq!([redone(&unmasked, ""), redone(&unmasked, "--causal")], [0, HIDDEN_FROM]);
}

#[test]
fn the_ablation_has_the_kernel_that_a_plain_run_takes() {
    for flags in ["--head-dim 64", "--head-dim 64 --seqlen-k 8192", "--head-dim 128 --causal", "--head-dim 256"] {
        let flags = format!("--json --arch sm90 --heads 1 --seqlen 130 {flags}");
        let run = ferroflash(&format!("run {flags}")).expect(0, &[]).json();
        let report = ferroflash(&format!("bench --ablation {flags}")).expect(0, &[]).json();
        let autos = report["cells"].as_array().unwrap().iter().filter(|cell| cell["auto"] == true);
        assert_eq!(autos.map(|cell| &cell["kernel"]).collect::<Vec<_>>(), [&run["runs"][0]["kernel"]], "{flags}");
    }
}
