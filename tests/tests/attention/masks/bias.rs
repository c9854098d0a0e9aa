//! A bias and its gradient. Each case runs forward and backward.

use super::case::{ALL_AXES, Bias, KEY_PADDING, PER_HEAD};
use crate::{
    backward::{self, by, check_all, check_by, split},
    case::Case,
    check::each,
    features::narrow,
};
use anyhow::{Result, ensure};
use ferroflash::{DType, Device, DqMethod, Overrides, half::bf16};
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    let tables = [
        ("broadcasts", broadcasts()),
        ("layouts", layouts()),
        ("relative", relative()),
        ("scales", scales()),
        ("small_panels", small_panels()),
        ("many_sharers", many_sharers()),
    ];
    for (name, mut cases) in tables {
        cases.iter_mut().skip(1).step_by(3).for_each(|case| case.dtype = DType::F16);
        suite.add(&format!("bias::{name}"), move |device| check_all(device, config, &cases));
    }
    suite.add("bias::mask_values", move |device| check_all(device, config, &mask_values()));
    suite.add("bias::both_methods", move |device| {
        each(&[true, false], |&is_learned| {
            let case =
                Case { causal: true, ..small(150, 280) }.with(Bias { axes: PER_HEAD, is_learned, ..Bias::PLAIN });
            check_by(device, config, DqMethod::StoredDs, case)?;
            backward::check(device, config, &by(DqMethod::OwnPass, case))
        })
    });
    suite.add("bias::gradient_repeats", move |device| gradient_repeats(device, config));
}

fn small(queries: usize, keys: usize) -> Case {
    Case { batch: 2, heads: 2, head_dim: 16, ..Case::new(queries, keys) }
}

fn broadcasts() -> Vec<Case> {
    let bias = |n: usize| Bias { axes: [1, 2, 4, 8].map(|bit| n & bit != 0), is_f32: n % 3 == 1, ..Bias::PLAIN };
    (0..16).map(|n| Case { causal: n % 5 == 0, ..small(37, 136 + n % 2) }.with(bias(n))).collect()
}

/// Read in place or copied, over several tiles.
fn layouts() -> Vec<Case> {
    let kinds = [(272, false, false), (272, true, false), (197, false, false), (200, false, true), (49, true, true)];
    kinds
        .map(|(keys, is_f32, is_transposed)| narrow(150, keys).with(Bias { is_f32, is_transposed, ..Bias::PLAIN }))
        .into()
}

fn relative() -> Vec<Case> {
    let kinds = [(0, 20, 20), (5, 150, 280), (128, 280, 150), (400, 140, 141), (30, 1, 300)];
    let case = |(radius, queries, keys)| {
        let axes = if radius == 5 { KEY_PADDING } else { ALL_AXES };
        let bias = Bias { radius: Some(radius), axes, is_f32: radius == 128, ..Bias::PLAIN };
        Case { causal: radius == 400, ..small(queries, keys) }.with(bias)
    };
    kinds.map(case).into()
}

/// The bias is neither scaled nor capped.
fn scales() -> Vec<Case> {
    let case = small(40, 140).with(Bias { axes: PER_HEAD, ..Bias::PLAIN });
    let scaled = [0.0, -0.3, 1.0].map(|scale| Case { scale: Some(scale), ..case });
    let large = case.with(Bias { limit: 80.0, ..Bias::PLAIN });
    scaled
        .into_iter()
        .chain([Case { softcap: Some(0.5), ..case }, large, Case { dtype: DType::F16, ..large }])
        .collect()
}

/// A row whose every score has the same finite value added is not empty.
fn mask_values() -> Vec<Case> {
    let hiding = |dtype, is_f32, value| {
        Case { dtype, ..narrow(40, 272) }.with(Bias { hiding: Some(value), is_f32, limit: 0.0, ..Bias::PLAIN })
    };
    let wide = [-1e4, -1e9, f32::MIN, f32::NEG_INFINITY].map(|value| hiding(DType::Bf16, true, value));
    let of_bf16 = [-1e4, -1e9, bf16::MIN.to_f32(), f32::NEG_INFINITY].map(|value| hiding(DType::Bf16, false, value));
    let of_f16 = [(false, -1e4), (false, -65504.0), (true, -1e9), (true, f32::MIN)]
        .map(|(wide, value)| hiding(DType::F16, wide, value));
    [wide, of_bf16, of_f16].concat()
}

/// dS of a few heads at a time, and of a part of one.
fn small_panels() -> Vec<Case> {
    let biases = [ALL_AXES, PER_HEAD, KEY_PADDING].map(|axes| Bias { axes, ..Bias::PLAIN });
    let biases = biases.into_iter().chain([Bias { radius: Some(40), ..Bias::PLAIN }]);
    let case = |bias, bytes| {
        let overrides = Overrides { panel_bytes: Some(bytes), ..Overrides::default() };
        Case { heads: 4, kv_heads: 2, overrides, ..small(40, 280) }.with(bias)
    };
    biases.flat_map(|bias| [1, 30_000, 120_000].map(|bytes| case(bias, bytes))).collect()
}

/// As Swin's windows, and as a bias that all heads share.
fn many_sharers() -> Vec<Case> {
    let shared = |axes| Bias { axes, ..Bias::PLAIN };
    vec![
        Case { batch: 20, ..small(49, 49) }.with(shared(PER_HEAD)),
        Case { heads: 12, kv_heads: 3, ..small(20, 40) }.with(shared([true, false, true, true])),
        split(Case { heads: 4, ..small(70, 140) }, [2, 2]).with(shared([false, false, true, true])),
    ]
}

fn gradient_repeats(device: &Device, config: Config) -> Result<()> {
    let (batch, length) = if device.is_emulator() || ferroflash_tests::is_light() { (3, 70) } else { (12, 600) };
    each(&[Bias { axes: PER_HEAD, ..Bias::PLAIN }, Bias { radius: Some(9), ..Bias::PLAIN }], |&bias| {
        let case = Case { batch, ..small(length, length) }.with(bias);
        ensure!(backward::check(device, config, &case)? == backward::check(device, config, &case)?, "two runs differ");
        Ok(())
    })
}
