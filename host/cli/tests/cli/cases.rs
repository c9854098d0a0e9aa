//! `bench --cases`.

use crate::ferroflash;
use serde_json::{Value, json};

fn cells(arguments: &str) -> Vec<Value> {
    ferroflash(&format!("bench --json {arguments}")).expect(0, &[]).json()["cells"].as_array().unwrap().clone()
}

#[test]
fn the_models_keep_their_groups_dims_and_dropout_in_both_passes() {
    assert_eq!(cells("--cases models").iter().filter(|cell| cell["status"] == "ok").count(), 19);
    let cells = cells("--cases models --backward --match sdxl,GEMMA,deepseek,dropout");
    let of_each = |member: &str| Value::from_iter(cells.iter().map(|cell| cell[member].clone()));
    assert_eq!(of_each("case"), json!(["SDXL cross-attention", "Gemma 3 1B", "DeepSeek", "BERT with dropout"]));
    assert_eq!(of_each("seqlen_k"), json!([77, 136, 136, 136]));
    assert_eq!([of_each("heads"), of_each("kv_heads")], [json!([2, 4, 2, 2]), json!([2, 1, 2, 2])]);
    assert_eq!(of_each("value_dim"), json!([64, 256, 128, 64]));
    assert_eq!(of_each("dropout_p"), json!([null, null, null, 0.1f32]));
    assert!(cells.iter().all(|cell| cell["status"] == "ok" && cell["backward"] == true));
}

#[test]
fn the_scores_pass_their_checks_in_both_types() {
    let forward = cells("--cases scores --match N(0,above,deviation,offset");
    assert_eq!(forward.iter().filter(|cell| cell["status"] == "ok").count(), 2 * (1 + 2 * 9));
    assert_eq!([&forward[0]["dtype"], &forward[19]["dtype"]], ["bf16", "f16"]);
    assert_eq!(cells("--cases scores --backward --dtype bf16").len(), 1 + 2 * 9);
}

#[test]
fn a_nan_in_q_or_k_is_timed() {
    let report = ferroflash("bench --json --cases scores --dtype bf16 --match nan").json();
    let cells = report["cells"].as_array().unwrap();
    let in_q_or_k = cells.iter().filter(|cell| !cell["case"].as_str().unwrap().starts_with("NaN in v"));
    assert_eq!(in_q_or_k.map(|cell| &cell["status"]).collect::<Vec<_>>(), ["ok"; 4]);
}

#[test]
fn options_that_a_case_cannot_honour_are_refused() {
    ferroflash("bench --cases layers").expect(2, &["layers", "models, scores"]);
    ferroflash("bench --cases models --seqlen 64").expect(2, &["--cases", "--seqlen"]);
    ferroflash("bench --cases models --ablation").expect(2, &["--cases", "--ablation"]);
    ferroflash("bench --cases models --match gpt").expect(2, &["--match gpt", "BERT, ViT"]);
    ferroflash("bench --cases scores --dtype e4m3").expect(2, &["e4m3", "bf16 or f16"]);
    ferroflash("bench --match bert").expect(2, &["--match needs --cases"]);
}
