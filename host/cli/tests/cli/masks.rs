//! Masks and bias in an input file.

use crate::files::{Folder, Stored, serialize, vectors, zeros};
use half::f16;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

const SHAPE: &[usize] = &[1, 3, 2, 64];

/// The scores are equal, and the three values are 1, 2 and 6.
fn file(more: impl IntoIterator<Item = Stored>) -> Folder {
    let [q, k] = ["q", "k"].map(|name| zeros(name, Dtype::F16, SHAPE));
    Folder::new(&serialize(&Vec::from_iter(
        [q, k, vectors("v", SHAPE, [1., 1., 2., 2., 6., 6.])].into_iter().chain(more),
    )))
}

pub fn stored<T: bytemuck::Pod>(name: &'static str, dtype: Dtype, shape: &'static [usize], values: &[T]) -> Stored {
    Stored(name, dtype, shape, bytemuck::cast_slice(values).to_vec())
}

fn lists(index: i32) -> [Stored; 2] {
    [stored("block_counts", Dtype::I32, &[1], &[1]), stored("block_indices", Dtype::I32, &[1, 1], &[index])]
}

#[test]
fn each_kind_chooses_its_keys() {
    let partial =
        [stored("block_patterns", Dtype::I32, &[1, 1], &[0]), stored("block_bits", Dtype::U32, &[1, 1, 2], &[6, 0])];
    let none = f32::NEG_INFINITY;
    for (more, options, name, expected) in [
        (vec![stored("key_ranges", Dtype::I64, &[3, 2], &[0i64, 2, 1, 3, 2, 2])], "", "key_ranges", [1.5, 4.0, 0.0]),
        (vec![stored("mask", Dtype::BOOL, &[3], &[1u8, 0, 1])], "", "mask", [3.5; 3]),
        (lists(0).into_iter().chain(partial).collect(), "", "block_mask", [4.0; 3]),
        (lists(0).into(), "--block-size 128", "block_mask", [3.0; 3]),
        (vec![stored("bias", Dtype::F32, &[1, 1, 1, 3], &[4f32.ln(), 0.0, none])], "", "bias", [1.2; 3]),
        (vec![stored("relative_bias", Dtype::F32, &[3], &[none, 0.0, none])], "", "relative_bias", [1.0, 2.0, 6.0]),
    ] {
        let folder = file(more);
        let report = folder.run(&format!("--json --input in --output out {options}")).expect(0, &[]).json();
        assert_eq!(report["runs"][0]["masks"], json!([name]));
        assert_eq!(report["runs"][0]["tflops"].is_number(), name.ends_with("bias"));
        let bytes = folder.output();
        let out: Vec<f16> =
            bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&bytes).unwrap().tensor("out").unwrap().data());
        assert!(out.iter().enumerate().all(|(i, x)| (x.to_f32() - expected[i / 128]).abs() < 0.01), "{name}: {out:?}");
    }
}

/// Each of six rows gives key j a third of 64 times the distance of its value from the mean.
#[test]
fn the_gradient_of_a_bias_is_written_in_its_shape() {
    let folder = file([zeros("bias", Dtype::F32, &[3]), vectors("dout", SHAPE, [1.0; 6])]);
    assert!(folder.run("--backward --input in --output out").expect(0, &[]).stdout.contains("dbias    error"));
    let bytes = folder.output();
    let dbias = SafeTensors::deserialize(&bytes).unwrap().tensor("dbias").unwrap();
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(dbias.data());
    assert_eq!(dbias.shape(), [3]);
    assert!(values.iter().zip([-256.0, -128.0, 384.0]).all(|(x, expected)| (x - expected).abs() < 0.5), "{values:?}");
}

#[test]
fn bad_masks_are_refused_with_the_cause() {
    for (more, options, phrase) in [
        (vec![stored("key_ranges", Dtype::I32, &[2], &[1, 4])], "", "key_ranges[0, 0] is [1, 4]"),
        (vec![zeros("mask", Dtype::F32, &[3])], "", "expected BOOL or U8"),
        (vec![zeros("mask", Dtype::BOOL, &[2, 3])], "", "the shape of mask is [1, 1, 2, 3]"),
        (vec![zeros("bias", Dtype::BF16, &[3])], "", "the type of bias is bf16; expected f16 or f32"),
        (lists(0).into(), "", "expected --block-size"),
        (lists(1).into(), "--block-size 64", "block_indices[0, 0, 0][0] is 1"),
        (vec![], "--block-size 64", "only for a file with `block_counts`"),
    ] {
        file(more).run(&format!("--input in {options}")).expect(2, &[phrase]);
    }
}
