//! `--input` and `--output`.

use crate::{Finished, ferroflash_in};
use half::f16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::fs;
use tempfile::TempDir;

const SHAPE: &[usize] = &[1, 3, 2, 64];

pub struct Stored(pub &'static str, pub Dtype, pub &'static [usize], pub Vec<u8>);

pub fn zeros(name: &'static str, dtype: Dtype, shape: &'static [usize]) -> Stored {
    Stored(name, dtype, shape, vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8])
}

/// An f32 tensor in which each vector repeats one of the values.
pub fn vectors(name: &'static str, shape: &'static [usize], values: [f32; 6]) -> Stored {
    Stored(name, Dtype::F32, shape, bytemuck::cast_slice(&values.map(|value| [value; 64])).to_vec())
}

fn list<T: bytemuck::Pod>(name: &'static str, dtype: Dtype, values: [T; 3]) -> Stored {
    Stored(name, dtype, &[3], bytemuck::cast_slice(&values).to_vec())
}

/// A packed file of three tokens, in which the keys' offsets are 0, 1 and 3.
fn packed(more: impl IntoIterator<Item = Stored>) -> Vec<u8> {
    let [q, k] = ["q", "k"].map(|name| zeros(name, Dtype::F16, &SHAPE[1..]));
    let (v, offsets) = (vectors("v", &SHAPE[1..], [2.0, 4.0, 3.0, 6.0, 6.0, 12.0]), [0, 1, 3]);
    serialize(&[q, k, v, list("cu_seqlens_k", Dtype::I32, offsets)].into_iter().chain(more).collect::<Vec<_>>())
}

fn query_offsets(offsets: [i64; 3]) -> Stored {
    list("cu_seqlens_q", Dtype::I64, offsets)
}

pub fn serialize(tensors: &[Stored]) -> Vec<u8> {
    let views = tensors
        .iter()
        .map(|Stored(name, dtype, shape, data)| (*name, TensorView::new(*dtype, shape.to_vec(), data).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

/// A file with these tensors, and a q and k of zeros.
fn with_q_and_k(more: impl IntoIterator<Item = Stored>) -> Vec<u8> {
    serialize(&["q", "k"].map(|name| zeros(name, Dtype::F16, SHAPE)).into_iter().chain(more).collect::<Vec<_>>())
}

/// A folder with the file `in`, and a file `out` from an earlier run.
pub struct Folder(TempDir);

impl Folder {
    pub fn new(input: &[u8]) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("in"), input).unwrap();
        fs::write(folder.path().join("out"), "earlier").unwrap();
        Self(folder)
    }

    /// Runs a command, and asserts that it leaves no other file behind.
    pub fn command(&self, arguments: &str) -> Finished {
        let finished = ferroflash_in(self.0.path(), arguments);
        assert_eq!(fs::read_dir(&self.0).unwrap().count(), 2);
        finished
    }

    pub fn run(&self, options: &str) -> Finished {
        self.command(&format!("run {options}"))
    }

    pub fn output(&self) -> Vec<u8> {
        fs::read(self.0.path().join("out")).unwrap()
    }
}

/// With equal scores, a causal row is the mean of the values so far.
#[test]
fn both_layouts_give_the_running_mean() {
    let cases = [
        ("bshd", SHAPE, [2.0, 10.0, 4.0, 20.0, 6.0, 30.0], [2.0, 10.0, 3.0, 15.0, 4.0, 20.0]),
        ("bhsd", &[1, 2, 3, 64], [2.0, 4.0, 6.0, 10.0, 20.0, 30.0], [2.0, 3.0, 4.0, 10.0, 15.0, 20.0]),
    ];
    for (layout, shape, values, means) in cases {
        let tensors = [zeros("q", Dtype::F32, shape), zeros("k", Dtype::F32, shape), vectors("v", shape, values)];
        let folder = Folder::new(&serialize(&tensors));
        let options = format!("--input in --output out --causal --dtype f16 --layout {layout}");
        folder.run(&options).expect(0, &["`v` is f32", "rounded to f16"]);

        let bytes = folder.output();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let [out, lse] = ["out", "lse"].map(|name| file.tensor(name).unwrap());
        assert_eq!((file.len(), out.dtype(), out.shape(), lse.shape()), (2, Dtype::F16, shape, &[1, 2, 3][..]));
        assert_eq!(out.data(), bytemuck::cast_slice::<_, u8>(&means.map(|mean| [f16::from_f32(mean); 64])));
        for (index, lse) in bytemuck::pod_collect_to_vec::<_, f32>(lse.data()).into_iter().enumerate() {
            assert!((lse.exp() - (index % 3 + 1) as f32).abs() < 1e-3);
        }
    }
}

/// With equal scores and a sink of 0, a row is the sum of its values over one more than their number.
#[test]
fn a_packed_file_with_sinks_gives_packed_results() {
    let tables = [zeros("sinks", Dtype::F32, &[2]), zeros("alibi_slopes", Dtype::F32, &[2, 2])];
    let folder = Folder::new(&packed(tables.into_iter().chain([query_offsets([0, 1, 2])])));
    folder.run("--input in --output out --sinks 5").expect(0, &["ends at 2 of 3 tokens", "wins over --sinks"]);
    let bytes = folder.output();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let [out, lse] = ["out", "lse"].map(|name| file.tensor(name).unwrap());
    assert_eq!((out.shape(), lse.shape()), (&SHAPE[1..], &[2, 3][..]));
    let out = bytemuck::pod_collect_to_vec::<_, [f16; 64]>(out.data());
    assert_eq!(out, [1.0, 2.0, 3.0, 6.0, 0.0, 0.0].map(|value| [f16::from_f32(value); 64]));
}

#[test]
fn the_file_wins_over_flags_with_a_notice() {
    let folder = Folder::new(&with_q_and_k([zeros("v", Dtype::F16, SHAPE)]));
    let finished = folder.run("--input in --json --dtype bf16 --seqlen 9");
    let report = finished.expect(0, &["f16 wins over --dtype bf16", "3 wins over --seqlen 9"]).json();
    assert_eq!((&report["runs"][0]["dtype"], &report["runs"][0]["seqlen"]), (&"f16".into(), &3.into()));
}

#[test]
fn a_nan_fails_the_check() {
    let folder = Folder::new(&with_q_and_k([vectors("v", SHAPE, [f32::NAN; 6])]));
    let report = folder.run("--input in --json").expect(1, &["`v` holds NaN", "the check failed"]).json();
    assert_eq!(report["runs"][0]["check"]["passed"], false);
}

#[test]
fn bad_files_are_refused_and_the_output_is_kept() {
    let v = || zeros("v", Dtype::F16, SHAPE);
    let whole = with_q_and_k([v()]);
    let cases: [(Vec<u8>, &[&str]); _] = [
        (vec![], &["truncated"]),
        (whole[..20].to_vec(), &["truncated"]),
        (whole[..whole.len() - 1].to_vec(), &["truncated"]),
        (b"some other kind of file".to_vec(), &["not a safetensors file"]),
        (with_q_and_k([]), &["no tensor `v`"]),
        (with_q_and_k([v(), zeros("gain", Dtype::F32, &[2])]), &["unknown tensor `gain`"]),
        (with_q_and_k([v(), zeros("dout", Dtype::F32, &[2])]), &["`dout`", "four axes"]),
        (with_q_and_k([v(), zeros("sinks", Dtype::F32, &[3])]), &["shape of sinks is [3]"]),
        (with_q_and_k([v(), zeros("alibi_slopes", Dtype::F16, &[2])]), &["`alibi_slopes`", "F32"]),
        (packed([]), &["no tensor `cu_seqlens_q`"]),
        (packed([query_offsets([1, 2, 3])]), &["`cu_seqlens_q`", "starts at 1"]),
        (packed([query_offsets([0, 3, 2])]), &["`cu_seqlens_q`", "falls from 3 to 2 at index 2"]),
        (packed([query_offsets([0, 1, (1 << 32) + 2])]), &["ends at 4294967298", "3 tokens"]),
        (packed([zeros("cu_seqlens_q", Dtype::F32, &[3])]), &["I32 or I64"]),
        (packed([zeros("cu_seqlens_q", Dtype::I32, &[0])]), &["batch + 1"]),
        (packed([zeros("cu_seqlens_q", Dtype::I32, &[2])]), &["shape of cu_seqlens_k is [3]"]),
        (with_q_and_k([zeros("v", Dtype::BF16, SHAPE)]), &["`v`", "bf16"]),
        (with_q_and_k([zeros("v", Dtype::I32, SHAPE)]), &["`v`", "I32"]),
        (with_q_and_k([zeros("v", Dtype::F16, &[3, 2, 64])]), &["`v`", "four axes"]),
        (with_q_and_k([zeros("v", Dtype::F16, &[1, 4, 2, 64])]), &["shape of v", "[1, 4, 2, 64]"]),
        (with_q_and_k([vectors("v", SHAPE, [1e6; 6])]), &["`v`", "overflows f16"]),
    ];
    for (input, phrases) in cases {
        let folder = Folder::new(&input);
        folder.run("--input in --output out").expect(2, phrases);
        assert_eq!(folder.output(), b"earlier");
    }
}

#[test]
fn bad_paths_are_refused() {
    let folder = Folder::new(&[]);
    for options in ["--input absent", "--input .", "--output absent/out", "--output .", "--output new/"] {
        folder.run(options).expect(2, &[options]);
    }
}

/// A limit on the size of files stands in for a full disk.
#[cfg(unix)]
#[test]
fn a_write_that_fails_keeps_the_old_output() {
    let folder = Folder::new(&[]);
    let script = r#"trap '' XFSZ; ulimit -f 1; exec "$0" run --device emulator --seqlen 16 --output out"#;
    let mut shell = std::process::Command::new("sh");
    let output = shell.args(["-c", script, env!("CARGO_BIN_EXE_ferroflash")]).current_dir(&folder.0).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write --output"));
    assert_eq!((folder.output(), fs::read_dir(&folder.0).unwrap().count()), (b"earlier".to_vec(), 2));
}
