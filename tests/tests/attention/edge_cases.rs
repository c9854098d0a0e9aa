//! Inputs that have broken other attention libraries.

use crate::{
    case::{Case, Layout, Values},
    check::{Call, Launch, check, check_all},
};
use anyhow::{Result, ensure};
use ferroflash::{DType, Device, half::bf16};
use ferroflash_tests::{Config, Suite, is_light};

pub fn add(suite: &mut Suite, config: Config) {
    let mut tables = vec![("dominant_key", dominant_key())];
    if !config.is_auto() {
        tables.extend([
            ("huge_logits", huge_logits()),
            ("very_negative_logits", very_negative_logits()),
            ("moving_maximum", moving_maximum()),
            ("more_queries_than_keys", more_queries_than_keys()),
            ("empty", empty()),
            ("unusual_scales", unusual_scales()),
        ]);
        suite.add("repeats_bit_for_bit", move |device| repeats_bit_for_bit(device, config));
        // Too much arithmetic for the emulator.
        suite.add_gpu("long_sequences", move |device| {
            let length = if is_light() { 1100 } else { 8200 };
            check_all(device, config, &common_kinds(Case::new(length, length)))
        });
    }
    if config.stands_for_family() {
        tables.extend([("zero_strides", zero_strides()), ("offsets_past_2_31", offsets_past_2_31())]);
        suite.add("more_tiles_than_multiprocessors", move |device| {
            let cases = common_kinds(crowded(device));
            check_all(device, config, if is_light() { &cases[..4] } else { &cases })
        });
        suite.add("layout_changes_no_bit", move |device| layout_changes_no_bit(device, config));
        suite.add_gpu("grid_limits", move |device| check_all(device, config, &grid_limits()));
    }
    for (name, cases) in tables {
        suite.add(name, move |device| check_all(device, config, &cases));
    }
}

/// Several tiles of work for each CTA of a persistent kernel, of unequal lengths under a causal mask.
pub fn crowded(device: &Device) -> Case {
    let multiprocessors = device.limits().multiprocessors as usize;
    let case = if device.is_emulator() || is_light() {
        Case { batch: (multiprocessors / 3).max(4) + 1, heads: 3, ..Case::new(200, 140) }
    } else {
        Case { batch: 3, heads: multiprocessors / 2 + 1, ..Case::new(520, 650) }
    };
    Case { head_dim: 64, causal: true, ..case }
}

/// `case` with each type at head dims 64 and 128, causal and not.
pub fn common_kinds(case: Case) -> Vec<Case> {
    let kinds = [(DType::Bf16, 64), (DType::F16, 128), (DType::F16, 64), (DType::Bf16, 128)];
    kinds.iter().flat_map(|&(dtype, head_dim)| both_masks(Case { dtype, head_dim, ..case })).collect()
}

pub fn both_masks(case: Case) -> [Case; 2] {
    [false, true].map(|causal| Case { causal, ..case })
}

/// A fused `s * scale - max * scale` no longer cancels on these.
pub fn huge_logits() -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtype, x) in [(DType::Bf16, 133_120.0), (DType::F16, 60_000.0)] {
        cases.push(Case { dtype, values: Values::Constant { q: x, k: x, v: Some(x) }, ..Case::new(1, 1) });
        for k in [x, -x] {
            cases.extend(both_masks(Case {
                dtype,
                values: Values::Constant { q: x, k, v: None },
                ..Case::new(9, 200)
            }));
        }
    }
    cases
}

/// The key lies in every column modulo 8, in the first tile and in later ones.
pub fn dominant_key() -> Vec<Case> {
    let case = |column: usize, margin| Case {
        dtype: if column.is_multiple_of(2) { DType::Bf16 } else { DType::F16 },
        head_dim: if column < 4 { 128 } else { 64 },
        values: Values::Dominant { position: 33 * column, margin },
        ..Case::new(20, 240)
    };
    (0..8).flat_map(|column| [10.0, 100.0, 500.0].map(|margin| case(column, margin))).collect()
}

/// Every logit is below any finite value that a kernel might use for "masked".
pub fn very_negative_logits() -> Vec<Case> {
    common_kinds(Case { values: Values::Constant { q: 64.0, k: -64.0, v: Some(1.0) }, ..Case::new(70, 130) })
}

/// Each key tile rescales the output, in whichever order the tiles are visited.
pub fn moving_maximum() -> Vec<Case> {
    [-1.0, -0.02, 0.02, 1.0].map(|step| Case { values: Values::Ramp { step }, ..Case::new(20, 600) }).into()
}

/// Under a causal mask the first rows, and even whole tiles of them, see no key.
fn more_queries_than_keys() -> Vec<Case> {
    let lengths = [(76, 1), (34, 1), (146, 1), (400, 129), (257, 128)];
    let case = |head_dim, (q, k)| Case { head_dim, batch: 2, causal: true, ..Case::new(q, k) };
    lengths.iter().flat_map(|&lengths| [case(64, lengths), case(128, lengths)]).collect()
}

pub fn empty() -> Vec<Case> {
    let no_keys = Case { batch: 2, heads: 2, ..Case::new(200, 0) };
    let cases = [Case::new(0, 0), Case::new(0, 5), Case { batch: 0, ..Case::new(5, 5) }, no_keys];
    cases.into_iter().flat_map(common_kinds).collect()
}

/// A masked score of -inf must not meet a scale that is zero or negative.
pub fn unusual_scales() -> Vec<Case> {
    let scales = [0.0, -0.0, -0.3, 1e-30, 1e-42, 10.0];
    // Small values keep the logits' rounding error under the LSE's absolute bound at the largest scale.
    let case = Case { head_dim: 64, values: Values::Normal { qk: 0.5, v: 1.0 }, ..Case::new(140, 135) };
    scales.iter().flat_map(|&scale| both_masks(Case { scale: Some(scale), ..case })).collect()
}

/// `case` with one of the first `operands` tensors at a time laid out as `layout`.
fn each_operand(case: Case, operands: usize, layout: Layout) -> impl Iterator<Item = Case> {
    (0..operands).map(move |operand| {
        let mut layouts = case.layouts;
        layouts[operand] = layout;
        Case { layouts, ..case }
    })
}

fn zero_strides() -> Vec<Case> {
    let case = Case { batch: 2, heads: 2, kv_heads: 2, head_dim: 64, ..Case::new(20, 140) };
    (0..3).flat_map(|axis| each_operand(case, 3, Layout::Repeated(axis))).collect()
}

/// One tensor at a time spans more than 2^31 elements, along each axis in turn.
fn offsets_past_2_31() -> Vec<Case> {
    let case = Case { batch: 3, heads: 3, kv_heads: 3, head_dim: 64, ..Case::new(5, 7) };
    let far = |axis, stride| Layout::Far { axis, stride };
    let mut cases: Vec<Case> = each_operand(case, 4, far(0, (1 << 30) + 8)).collect();
    if !is_light() {
        cases.extend(each_operand(Case { heads: 2, kv_heads: 2, ..case }, 4, far(2, (1 << 31) + 8)));
        cases.extend(each_operand(Case::new(140, 140), 4, far(1, 1 << 24)));
        cases.extend(each_operand(Case::new(2100, 9), 1, far(1, 1 << 20)));
    }
    cases
}

/// More batches, or heads, than a grid's second and third axes can count.
pub fn grid_limits() -> Vec<Case> {
    let (case, count) = (Case { head_dim: 64, ..Case::new(1, 1) }, if is_light() { 300 } else { 65_536 });
    vec![Case { batch: count, ..case }, Case { heads: count, kv_heads: count, ..case }, Case { heads: count, ..case }]
}

/// The second run starts from the workspace that the first one left. The others find zeros there, a small count, and
/// numbers just outside those that a counter of tiles holds while it is in use.
fn repeats_bit_for_bit(device: &Device, config: Config) -> Result<()> {
    let case = crowded(device);
    let mut call = Call::<bf16>::new(device, config, &case)?;
    let first = call.run()?;
    call.reseed(case.seed)?;
    ensure!(call.run()? == first, "two runs differ: {case:?}");
    for pattern in [0, 5, 0x7fa5_c3e1_ff9d_4aff, 0x7fa5_c3e1_ff9e_4b00] {
        call.reseed(case.seed)?;
        call.fill_workspace(pattern)?;
        ensure!(call.run()? == first, "a workspace of {pattern:#x} changes the result: {case:?}");
    }
    Ok(())
}

fn layout_changes_no_bit(device: &Device, config: Config) -> Result<()> {
    let case = Case { batch: 2, heads: 2, kv_heads: 2, head_dim: 64, causal: true, ..Case::new(70, 150) };
    let compact = check(device, config, &case)?;
    for layout in [Layout::HeadsFirst, Layout::LengthFirst, Layout::Padded] {
        ensure!(check(device, config, &Case { layouts: [layout; 4], ..case })? == compact, "{layout:?} differs");
    }
    Ok(())
}
