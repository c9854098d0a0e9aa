//! Every shipped kernel by name, and the ways to launch one.

use crate::{
    case::{Case, Fp8, Values},
    check::{check, check_all},
    edge_cases::crowded,
    masks::Masks,
};
use anyhow::{Result, ensure};
use ferroflash::{
    Arch, DType, Device, Overrides, Softmax,
    lab::{self, Kernel, Masking, Role},
};
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    let roles: &[Role] = match config.softmax {
        Softmax::Vector => &[Role::Vector],
        Softmax::Tensor => &[Role::Tensor],
        Softmax::TensorFull => &[Role::TensorFull],
        _ => &[Role::Auto, Role::Long, Role::Short, Role::FewKeys, Role::Split],
    };
    for kernel in lab::kernels().filter(|kernel| kernel.arch() == config.arch && roles.contains(&kernel.role())) {
        suite.add(&format!("kernel::{}", kernel.name()), move |device| runs(device, config, kernel));
    }
    if config.arch == Arch::Sm90 && config.stands_for_family() {
        suite.add("launch_choices_change_no_bit", move |device| launch_choices_change_no_bit(device, config));
    }
    if config.arch == Arch::Sm90 && config.is_auto() {
        suite.add("larger_tiles_change_no_bit", move |device| larger_tiles_change_no_bit(device, config));
        suite.add("ragged_tile_first", move |device| check_all(device, config, &ragged_tile_first()));
        suite.add("outputs_by_tma", move |device| check_all(device, config, &outputs_by_tma(device)));
    }
}

/// `case` on the stepwise loop and on the loop that splits its keys, which the planner keeps for some shapes. `turn`
/// chooses among their kernels.
pub fn on_special_loops(case: Case, turn: usize) -> [Case; 2] {
    [Role::FewKeys, Role::Split].map(|role| {
        let kernels: Vec<_> = lab::kernels().filter(|kernel| kernel.role() == role).collect();
        on_kernel(case, kernels[turn % kernels.len()])
    })
}

/// `case` in the type and at the head dim of a `kernel`, which must run it.
fn on_kernel(case: Case, kernel: Kernel) -> Case {
    let parts = kernel.variant().splits.then_some([1, 3]);
    Case {
        dtype: kernel.dtype().output(),
        fp8: (kernel.dtype() == DType::E4m3).then_some(Fp8::ALL),
        head_dim: kernel.variant().head_dim,
        overrides: Overrides { kernel: Some(kernel.name()), parts, ..case.overrides },
        ..case
    }
}

/// Each of `cases` on each kernel of Hopper's that is named.
fn on_kernels(cases: &[Case], names: &[&str]) -> Vec<Case> {
    let named = |name: &&str| lab::kernels().find(|kernel| kernel.name() == format!("sm90_{name}")).unwrap();
    names.iter().map(named).flat_map(|kernel| cases.iter().map(move |&case| on_kernel(case, kernel))).collect()
}

/// Under a causal mask, tiles of 192 rows end where the sequence does, unless some queries see no key.
fn ragged_tile_first() -> Vec<Case> {
    let cases = [
        Case::new(400, 400),
        Case::new(384, 390),
        Case::new(230, 130),
        Case { heads: 4, kv_heads: 1, ..Case::new(70, 300) },
        Case { window: (None, None), ..Case::packed(&[(193, 260), (5, 5), (250, 250)], [2, 3]).with_every_option() },
    ];
    on_kernels(&cases.map(|case| Case { causal: true, ..case }), &["f16_d64_long", "bf16_d96_long", "e4m3_d128_tensor"])
}

/// Warps that leave their rows to TMA, beside and after those that must not: it would write other heads' or other
/// sequences' rows.
fn outputs_by_tma(device: &Device) -> Vec<Case> {
    let grouped = |group: usize, queries| Case { heads: 2 * group, kv_heads: 2, ..Case::new(queries, 140) };
    let cases = [
        Case { value_dim: Some(80), ..crowded(device) },
        Case::packed(&[(40, 140), (17, 3), (33, 260)], [20, 40]),
        grouped(7, 9),
        grouped(8, 5),
        grouped(80, 1),
        // Tiles of one block, which pass the loading warp by, between tiles of several.
        Case { heads: 3 * device.limits().multiprocessors as usize, causal: true, ..Case::new(260, 140) },
    ];
    on_kernels(&cases, &["bf16_d128_tensor", "bf16_d256", "e4m3_d256_tensor"])
}

/// At its full width, over more blocks of keys than it has stages.
fn runs(device: &Device, config: Config, kernel: Kernel) -> Result<()> {
    let variant = kernel.variant();
    let keys = variant.stages as usize * variant.keys + 17;
    // e4m3 flushes its sums after each 1024 keys.
    let most_keys = if kernel.dtype() == DType::E4m3 { 2100 } else { keys };
    let dress = |case| Case {
        value_dim: Some(variant.value_dim),
        dropout: variant.drops.then_some(0.3),
        masks: match variant.masking {
            Masking::Window => Masks::default(),
            Masking::Custom => Masks { bias: None, ..Masks::every_kind() },
            Masking::Bias => Masks::every_kind(),
        },
        ..on_kernel(case, kernel)
    };
    let cases = [
        Case::new(20, most_keys),
        Case { causal: true, ..Case::new(variant.queries() + 9, keys) },
        Case { heads: 2, ..Case::packed(&[(30, keys), (9, 5)], [0, 1]).with_every_option() },
    ];
    check_all(device, config, &cases.map(dress))
}

fn launch_choices_change_no_bit(device: &Device, config: Config) -> Result<()> {
    let odd_tiles = Case { heads: 2, kv_heads: 2, ..Case::new(330, 270) };
    let packed = Case { head_dim: 64, ..Case::packed(&[(200, 140), (0, 3), (5, 270)], [0, 3]).with_every_option() };
    let launch = |heads, is_dynamic| Overrides {
        tail_heads: Some(heads),
        draws_tiles: Some(is_dynamic),
        ..Overrides::default()
    };
    let mut differing = Vec::new();
    for case in [crowded(device), odd_tiles, Case { window: (Some(70), Some(9)), ..odd_tiles }, packed] {
        let expected = check(device, config, &Case { overrides: launch(1, false), ..case })?;
        for overrides in [launch(1, true), launch(2, false)] {
            let case = Case { overrides, ..case };
            if check(device, config, &case)? != expected {
                differing.push(case);
            }
        }
    }
    ensure!(differing.is_empty(), "these differ from a plain launch: {differing:?}");
    Ok(())
}

/// The planner chooses between these by the size of the batch, which must not change a sequence's result.
fn larger_tiles_change_no_bit(device: &Device, config: Config) -> Result<()> {
    let pairs = [
        (DType::Bf16, ["sm90_bf16_d64_tensor", "sm90_bf16_d64_long"]),
        (DType::F16, ["sm90_f16_d64_tensor", "sm90_f16_d64_long"]),
    ];
    let kinds = [(1.0, false), (6.0, false), (6.0, true)];
    for ((dtype, names), (qk, causal)) in pairs.into_iter().flat_map(|pair| kinds.map(|kind| (pair, kind))) {
        let case = Case { dtype, causal, head_dim: 64, values: Values::Normal { qk, v: 1.0 }, ..Case::new(200, 700) };
        let [small, large] = names.map(|name| {
            check(device, config, &Case { overrides: Overrides { kernel: Some(name), ..Overrides::default() }, ..case })
        });
        ensure!(small? == large?, "{names:?} differ: {case:?}");
    }
    Ok(())
}
