//! MLA, lists of slots, wide heads and `write`.

use crate::ferroflash;
use crate::files::{Folder, Stored, serialize, vectors, zeros};
use crate::masks::stored;
use half::f16;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

/// Two pages of three, whose slots hold 1 to 6.
fn pages(name: &'static str) -> Stored {
    vectors(name, &[2, 3, 1, 64], [1., 2., 3., 4., 5., 6.])
}

fn first_of_each(folder: &Folder, name: &str, dim: usize) -> Vec<f32> {
    let bytes = folder.output();
    let numbers: Vec<f16> =
        bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap().data());
    numbers.iter().step_by(dim).map(|x| x.to_f32()).collect()
}

#[test]
fn seeded_runs_pass_their_checks() {
    for (flags, kernel) in [
        ("--mla --cache-seqlens 100,7 --page-size 64 --kv-heads 1", "mla"),
        ("--mla --cache-seqlens 70 --kv-dtype e4m3 --arch sm80", "mla"),
        ("--head-dim 512 --seqlen 40 --causal --backward", "d512"),
        ("--head-dim 80 --cache-seqlens 9 --append --rotary-dim 20", "decode"),
    ] {
        let report = ferroflash(&format!("run --json {flags}")).expect(0, &[]).json();
        assert_eq!(report["runs"][0]["mla"], json!(kernel == "mla"));
        assert!(report["runs"][0]["kernel"].as_str().unwrap().contains(kernel), "{report}");
    }
}

/// The scores are equal, so a query gets the mean of its slots.
#[test]
fn a_file_lists_slots_in_each_form() {
    let indices = || stored("indices", Dtype::I64, &[2, 3], &[0i64, -1, 5, -1, 1, -1]);
    let q = |name| zeros(name, Dtype::F16, &[1, 2, 1, 64]);
    for (more, flags, dim) in
        [(vec![pages("v")], "", 64), (vec![pages("v"), q("qv")], "", 64), (vec![], "--mla --value-dim 32", 32)]
    {
        let folder = Folder::new(&serialize(&Vec::from_iter([q("q"), pages("k"), indices()].into_iter().chain(more))));
        folder.run(&format!("--input in --output out {flags}")).expect(0, &[]);
        assert_eq!(first_of_each(&folder, "out", dim), [3.5, 2.0]);
    }
}

#[test]
fn bad_forms_are_refused_with_the_cause() {
    let file = |slot: i32| {
        let q = zeros("q", Dtype::F16, &[1, 1, 1, 64]);
        Folder::new(&serialize(&[q, pages("k"), pages("v"), stored("indices", Dtype::I32, &[1], &[slot])]))
    };
    file(6).run("--input in").expect(2, &["indices[0, 0, 0] is 6; expected -1, or one of the 6 slots"]);
    file(0).run("--input in --causal").expect(2, &["given beside indices"]);
    file(0).run("--input in --mla").expect(2, &["has `v`; expected none with --mla"]);
    ferroflash("run --mla --backward").expect(2, &["--mla is given beside --backward"]);
    ferroflash("run --mla --value-dim 600").expect(2, &["value dim of 600"]);
    ferroflash("run --head-dim 576 --value-dim 512").expect(2, &["head_dim 576", "a view of k's first columns"]);
}

#[test]
fn write_puts_tokens_in_their_slots() {
    let file = |slots: [i64; 3]| {
        let tokens = [7.0, 8.0, 9.0].map(|x| [f16::from_f32(x); 8]);
        let new = stored("k_new", Dtype::F16, &[3, 1, 8], tokens.as_flattened());
        Folder::new(&serialize(&[
            new,
            zeros("k", Dtype::F16, &[2, 2, 1, 8]),
            stored("slot_mapping", Dtype::I64, &[3], &slots),
        ]))
    };
    let folder = file([3, -1, 0]);
    assert_eq!(folder.command("write in --output out --json").expect(0, &[]).json()["written"], json!(2));
    assert_eq!(first_of_each(&folder, "k_cache", 8), [9.0, 0.0, 0.0, 7.0]);
    for (slots, phrase) in [([0, 4, 1], "slot_mapping[1] is 4"), ([2, 1, 2], "slot_mapping[2] is 2")] {
        let folder = file(slots);
        folder.command("write in --output out").expect(2, &[phrase]);
        assert_eq!(folder.output(), b"earlier");
    }
}
