//! e4m3 queries, keys and values; and e4m3 keys and values under 16-bit queries, without a cache.

use crate::{
    case::{Case, Descales, Fp8, Layout, PerHead, Values},
    check::{Call, check, check_all, each},
    edge_cases::{self, both_masks, crowded},
    launching::replays_in_a_graph,
    packed,
    sweeps::{SHARDS, any_case, sweep},
};
use anyhow::{Result, ensure};
use ferroflash::{Arch, Device, Softmax, float8::F8E4M3, half::bf16};
use ferroflash_tests::{Config, Suite, is_light};
use proptest::{option, prelude::*, sample::select};

type Fp8Call = Call<bf16, F8E4M3>;

pub fn add(suite: &mut Suite, config: Config) {
    let has_queries = config.arch == Arch::Sm90 && matches!(config.softmax, Softmax::Vector | Softmax::Tensor);
    if !has_queries && !config.is_auto() {
        return;
    }
    let fp8 = if has_queries { Fp8::ALL } else { Fp8::KEYS };
    let unscaled = |cases: Vec<Case>| with(Fp8 { queries: has_queries, ..Fp8::UNSCALED }, cases);
    let tables = [
        ("dominant_key", unscaled(edge_cases::dominant_key())),
        ("huge_logits", unscaled(edge_cases::huge_logits())),
        ("very_negative_logits", unscaled(edge_cases::very_negative_logits())),
        ("moving_maximum", unscaled(moving_maximum())),
        ("empty", with(fp8, [edge_cases::empty(), packed::empty_sequences(), packed::rows_of_no_sequence()].concat())),
        ("many_sequences", with(fp8, vec![packed::many(70, 5)])),
        ("unusual_scales", with(fp8, edge_cases::unusual_scales())),
        ("unusual_descales", unusual_descales(fp8)),
        ("descales_of_no_keys", descales_of_no_keys(fp8)),
        ("offsets_past_2_32", with(fp8, offsets_past_2_32())),
    ];
    for (name, cases) in tables {
        suite.add(&format!("fp8::{name}"), move |device| check_all(device, config, &cases));
    }
    for shard in 0..if has_queries { SHARDS } else { 1 } {
        let strategy = move |longest| in_e4m3(any_case(longest), has_queries);
        suite.add(&format!("fp8::sweep_{shard}"), move |device| sweep(device, config, shard, strategy, check));
    }
    if config.arch == Arch::Sm90 && config.is_auto() {
        let strategy =
            |longest| in_e4m3(any_case(longest).prop_map(|case| Case { head_dim: 128, value_dim: None, ..case }), true);
        suite.add("fp8::sweep_of_short_tiles", move |device| sweep(device, config, SHARDS, strategy, check));
    }
    if !has_queries {
        return;
    }
    let strategy = |longest| in_e4m3(any_case(4 * longest), true);
    suite.add_gpu("fp8::sweep_of_flush_intervals", move |device| sweep(device, config, SHARDS, strategy, check));
    suite.add("fp8::long_sums_keep_growing", move |device| long_sums_keep_growing(device, config));
    suite.add("fp8::a_peak_does_not_flush_the_rest", move |device| a_peak_does_not_flush_the_rest(device, config));
    suite.add("fp8::a_nan_is_not_saturated", move |device| a_nan_is_not_saturated(device, config));
    suite.add("fp8::neighbours_change_no_bit", move |device| {
        packed::neighbours_change_no_bit::<F8E4M3>(device, config, Some(fp8))
    });
    suite.add("fp8::bad_offsets_stay_in_bounds", move |device| {
        packed::bad_offsets_stay_in_bounds::<F8E4M3>(device, config, Some(fp8))
    });
    suite.add("fp8::more_tiles_than_multiprocessors", move |device| {
        check_all(device, config, &with(fp8, vec![crowded(device)]))
    });
    suite.add_gpu("fp8::long_sequences", move |device| {
        let length = if is_light() { 1100 } else { 8200 };
        let cases = [64, 128, 256].map(|head_dim| both_masks(Case { head_dim, heads: 3, ..Case::new(length, length) }));
        check_all(device, config, &with(fp8, cases.concat()))
    });
    if config.stands_for_family() {
        suite.add_gpu("fp8::grid_limits", move |device| {
            let cases = edge_cases::grid_limits().into_iter().map(|case| Case { head_dim: 16, ..case });
            check_all(device, config, &with(fp8, cases.collect()))
        });
    }
}

pub fn add_launching(suite: &mut Suite, config: Config) {
    if config.arch == Arch::Sm90 && config.stands_for_family() {
        suite.add_gpu_alone("fp8::replays_in_a_graph", move |device| {
            let call = Fp8Call::new(device, config, &Case { fp8: Some(Fp8::ALL), ..crowded(device) })?;
            replays_in_a_graph(call, |call, replay| call.reseed(replay as u64))
        });
    }
}

fn with(fp8: Fp8, cases: Vec<Case>) -> Vec<Case> {
    cases.into_iter().map(|case| Case { fp8: Some(fp8), ..case }).collect()
}

/// Widens the dims of `cases` to multiples of 16, and draws descales.
pub fn in_e4m3(cases: impl Strategy<Value = Case>, queries: bool) -> impl Strategy<Value = Case> {
    let descales = |which: usize| {
        let values = Fp8::ALL.descales[which].map_or(&[][..], |(values, _)| values);
        option::weighted(0.8, (Just(values), select(&[PerHead::Shared, PerHead::PerSequence])))
    };
    (cases, [0, 1, 2].map(descales)).prop_map(move |(case, [q, k, v])| Case {
        fp8: Some(Fp8 { queries, descales: [q.filter(|_| queries), k, v] }),
        head_dim: case.head_dim.next_multiple_of(16),
        value_dim: case.value_dim.map(|dim| dim.next_multiple_of(16)),
        ..case
    })
}

/// The row max rises and falls across flushes, which a window moves.
fn moving_maximum() -> Vec<Case> {
    let ramp = |step, head_dim| Case { head_dim, values: Values::Ramp { step }, ..Case::new(9, 2300) };
    let peak =
        |position| Case { head_dim: 64, values: Values::Dominant { position, margin: 9.0 }, ..Case::new(9, 2300) };
    let windowed = Case { window: (Some(1200), Some(0)), ..ramp(0.002, 64) };
    vec![ramp(-0.1, 64), ramp(-0.003, 128), ramp(0.003, 256), ramp(0.1, 64), peak(0), peak(1023), peak(2299), windowed]
}

/// Zero, negative, tiny and large.
fn unusual_descales(fp8: Fp8) -> Vec<Case> {
    let [keys, values]: [Descales; 2] =
        [&[0.0, -0.5, 1e-25, 3.0][..], &[-2.0, 1e-3, 0.0, 50.0]].map(|all| Some((all, PerHead::Shared)));
    let fp8 = Fp8 { descales: [None, keys, values], ..fp8 };
    let case = Case { heads: 4, kv_heads: 4, head_dim: 64, causal: true, ..Case::new(20, 140) };
    with(fp8, vec![case, case.with_every_option()])
}

/// A caller need not fill them in, and the output is zero all the same.
fn descales_of_no_keys(fp8: Fp8) -> Vec<Case> {
    let descales: Descales = Some((&[1.0, f32::NAN], PerHead::PerSequence));
    let case = Case { heads: 1, kv_heads: 1, head_dim: 64, ..Case::packed(&[(3, 5), (70, 0)], [0, 2]) };
    [[None, None, descales], [None, descales, None]]
        .map(|descales| Case { fp8: Some(Fp8 { descales, ..fp8 }), ..case })
        .to_vec()
}

fn offsets_past_2_32() -> Vec<Case> {
    let far = |operand: usize| {
        let mut case = Case { head_dim: 64, ..Case::new(140, 140) };
        case.layouts[operand] = Layout::Far { axis: 1, stride: 1 << 25 };
        case
    };
    if is_light() { vec![far(2)] } else { vec![far(1), far(2)] }
}

/// The largest relative error of a call's output, where all of it should be `wanted`.
fn relative_error(call: &Fp8Call, wanted: f32) -> Result<f32> {
    Ok(call
        .run_unjudged()?
        .0
        .iter()
        .map(|x| (x.to_f32() / wanted - 1.0).abs())
        .max_by(f32::total_cmp)
        .unwrap_or(f32::NAN))
}

/// Equal values under P of all sizes. With one level of accumulation the output is short by a third or more.
/// Only at a million keys would the second level stop growing too, if it dropped what its rounding leaves out.
fn long_sums_keep_growing(device: &Device, config: Config) -> Result<()> {
    let sizes: &[(usize, usize, f32)] = match (device.is_emulator(), is_light()) {
        (true, _) => &[(64, 20_000, 0.03)],
        (false, true) => &[(64, 20_000, 0.03), (128, 20_000, 0.03), (256, 20_000, 0.03)],
        (false, false) => &[(64, 1 << 17, 0.03), (128, 1 << 17, 0.03), (256, 1 << 17, 0.03), (64, 1 << 20, 0.0625)],
    };
    each(sizes, |&(head_dim, keys, bound)| {
        let case = Case { fp8: Some(Fp8::UNSCALED), head_dim, ..Case::new(3, keys) };
        let (mut call, [q, k, v]) = (Fp8Call::new(device, config, &case)?, case.numbers());
        call.store([q, k, vec![1.375; v.len()]])?;
        let error = relative_error(&call, 1.375)?;
        ensure!(error < bound, "the output is off by {error} at head dim {head_dim} and {keys} keys");
        Ok(())
    })
}

/// The first key that is visited is 2^19 times heavier than each of the others, and only their values are not zero.
/// Under its row max all their P would round to zero; only the few in its own flush interval may.
fn a_peak_does_not_flush_the_rest(device: &Device, config: Config) -> Result<()> {
    let (keys, dim, gap) = (6 * 1024 + 128, 64, 13.0);
    let case = Case { fp8: Some(Fp8::UNSCALED), head_dim: dim, scale: Some(1.0), ..Case::new(1, keys) };
    let (mut q, mut k, mut v) = (vec![0.0; dim], vec![0.0; keys * dim], vec![1.0; keys * dim]);
    (q[0], k[(keys - 1) * dim]) = (1.0, gap);
    v[(keys - 1) * dim..].fill(0.0);
    let mut call = Fp8Call::new(device, config, &case)?;
    call.store([q, k, v])?;
    let error = relative_error(&call, keys as f32 / (keys as f32 + gap.exp()))?;
    ensure!(error < 0.15, "the output is off by {error}");
    Ok(())
}

fn a_nan_is_not_saturated(device: &Device, config: Config) -> Result<()> {
    let case = Case { fp8: Some(Fp8::UNSCALED), head_dim: 64, ..Case::new(2, 300) };
    each(&[0, 1, 2], |&which| {
        let mut numbers = case.numbers();
        numbers[which][0] = f32::NAN;
        let mut call = Fp8Call::new(device, config, &case)?;
        call.store(numbers)?;
        ensure!(call.run_unjudged()?.0[0].is_nan(), "a NaN in input {which} was lost");
        Ok(())
    })
}
