//! Seeded random cases, with lengths drawn towards the edges of tiles.

use crate::{
    case::{Case, Layout, PerHead, Values},
    check::{check, each},
};
use anyhow::{Context, Result, anyhow};
use ferroflash::{DType, Device, Softmax};
use ferroflash_tests::{Config, Suite, is_light};
use proptest::{
    collection, option,
    prelude::*,
    sample::select,
    strategy::ValueTree,
    test_runner::{RngSeed, TestRunner},
};
use std::env;

/// Each shard is a test of its own, so that shards run in parallel.
pub const SHARDS: u64 = 4;

pub fn add(suite: &mut Suite, config: Config) {
    for shard in 0..if config.is_auto() { 1 } else { SHARDS } {
        suite.add(&format!("sweep_{shard}"), move |device| sweep(device, config, shard, any_case, check));
    }
    if config.softmax == Softmax::Vector {
        let split = |longest| (any_case(longest), 2..=6usize).prop_map(|(case, n)| Case { splits: Some(n), ..case });
        suite.add("sweep_with_splits", move |device| sweep(device, config, SHARDS, split, check));
    }
}

/// Checks cases from `strategy(longest length)`.
pub fn sweep<S: Strategy, R>(
    device: &Device,
    config: Config,
    shard: u64,
    strategy: impl Fn(usize) -> S,
    check: impl Fn(&Device, Config, &S::Value) -> Result<R>,
) -> Result<()> {
    let seed = SHARDS.wrapping_mul(number_from_env("FERROFLASH_TEST_SEED")?.unwrap_or(0)).wrapping_add(shard);
    // Each mode gets cases of its own.
    let seed = seed ^ (config.softmax as u64) << 60;
    let draws_as_gpu = !device.is_emulator() || env::var_os("FERROFLASH_TEST_AS_GPU").is_some();
    let (cases, longest) = match (draws_as_gpu, is_light()) {
        (false, _) => (8, 330),
        (true, true) => (4, 330),
        (true, false) => (20, 900),
    };
    let cases = number_from_env("FERROFLASH_TEST_CASES")?.map_or(cases, |all| all.div_ceil(SHARDS)).try_into()?;
    let mut runner = TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        max_shrink_iters: 64,
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let strategy = strategy(longest);
    if !draws_as_gpu {
        let test = |case| check(device, config, &case).map(drop).map_err(|e| TestCaseError::fail(format!("{e:#}")));
        return runner.run(&strategy, test).map_err(|error| anyhow!("{error}"));
    }
    // A fault ends the context, so shrinking on a GPU would blame every smaller case too.
    let draw = |_| strategy.new_tree(&mut runner).map(|tree| tree.current()).map_err(|reason| anyhow!("{reason}"));
    each(&(0..cases).map(draw).collect::<Result<Vec<_>>>()?, |case| check(device, config, case))
}

fn number_from_env(name: &str) -> Result<Option<u64>> {
    let parse = |text: String| text.parse().with_context(|| format!("{name} is `{text}`; expected a whole number"));
    env::var(name).ok().map(parse).transpose()
}

pub fn any_case(longest: usize) -> impl Strategy<Value = Case> {
    of_any_kind(sizes(longest), longest)
}

/// Keeps the sizes of `cases`, and draws all else.
pub fn of_any_kind(cases: impl Strategy<Value = Case>, longest: usize) -> impl Strategy<Value = Case> {
    let kernel = (select(&[DType::Bf16, DType::F16]), dim(), option::weighted(0.3, dim()));
    let layouts = [input_layout(), input_layout(), input_layout(), layout().boxed()];
    let data = (prop::bool::weighted(0.8), layouts, values(), any::<u64>().no_shrink());
    (with_options(cases, longest), kernel, data).prop_map(
        |(case, (dtype, head_dim, value_dim), (lse, layouts, values, seed))| Case {
            dtype,
            head_dim,
            value_dim,
            lse,
            layouts,
            values,
            seed,
            ..case
        },
    )
}

fn dim() -> impl Strategy<Value = usize> {
    prop_oneof![select(&[64, 96, 128, 192, 256]), (1..=32usize).prop_map(|eights| 8 * eights)]
}

/// A few heads with queries of any length, or large groups with short queries.
fn sizes(longest: usize) -> impl Strategy<Value = Case> {
    let few = (select(&[(1, 1), (2, 1), (2, 2), (3, 1), (3, 3), (4, 2)]), batch(longest, longest));
    let grouped = (select(&[(6, 2), (7, 1), (14, 2), (8, 1), (16, 1)]), batch(33, longest));
    let crowded = (select(&[(64, 1), (80, 1), (200, 1)]), batch(3, longest));
    prop_oneof![6 => few, 3 => grouped, 1 => crowded].prop_map(|((heads, kv_heads), case)| Case {
        heads,
        kv_heads,
        ..case
    })
}

/// Dense or packed, with sequences of up to about so many queries and keys.
fn batch(queries: usize, keys: usize) -> impl Strategy<Value = Case> {
    let pair = move || prop_oneof![3 => (length(queries), length(keys)), 1 => length(queries).prop_map(|n| (n, n))];
    let dense = (1..=2usize, pair()).prop_map(|(batch, (q, k))| Case { batch, ..Case::new(q, k) });
    let sequences = collection::vec(prop_oneof![3 => pair(), 1 => (0..2usize, 0..2usize)], 0..=4);
    let spare = [select(&[0, 0, 0, 3]), select(vec![0, 0, 1, queries / 2])];
    prop_oneof![dense, (sequences, spare).prop_map(|(lengths, spare)| Case::packed(&lengths, spare))]
}

fn with_options(cases: impl Strategy<Value = Case>, longest: usize) -> impl Strategy<Value = Case> {
    const SINKS: [&[f32]; 4] = [&[0.0, 3.0, -1.5], &[6.0], &[f32::NEG_INFINITY, 2.0], &[1e4, -1e4, 90.0, 1e30, -1e30]];
    let bound = || option::weighted(0.35, prop_oneof![6 => length(longest), 1 => select(&[(1 << 31) - 1, usize::MAX])]);
    let mask = (prop::bool::weighted(0.4), (bound(), bound()));
    let scale = prop_oneof![4 => Just(None), 1 => Just(Some(0.0)), 3 => (-1f32..1.0).prop_map(Some)];
    let softcap = option::weighted(0.3, select(&[0.5, 5.0, 30.0, 50.0]));
    let alibi = option::weighted(0.3, select(&[PerHead::Shared, PerHead::PerSequence]));
    (cases, mask, scale, softcap, alibi, option::weighted(0.3, select(&SINKS))).prop_map(
        |(case, (causal, window), scale, softcap, alibi, sinks)| Case {
            causal,
            window,
            scale,
            softcap,
            alibi,
            sinks,
            ..case
        },
    )
}

/// Every tile size is a multiple of 16, and most are multiples of 64.
pub fn length(longest: usize) -> impl Strategy<Value = usize> {
    let near_multiple = |of: usize| {
        (1..=longest.div_ceil(of), 0..3usize).prop_map(move |(n, offset)| (n * of + offset - 1) % (longest + 1))
    };
    prop_oneof![1 => 0..=1usize, 1 => 1..=longest.min(16), 4 => near_multiple(64), 1 => near_multiple(16), 2 => 1..=longest]
}

pub fn layout() -> impl Strategy<Value = Layout> {
    select(&[Layout::Compact, Layout::HeadsFirst, Layout::LengthFirst, Layout::Padded])
}

pub fn input_layout() -> BoxedStrategy<Layout> {
    prop_oneof![9 => layout(), 1 => (0..3usize).prop_map(Layout::Repeated)].boxed()
}

fn values() -> impl Strategy<Value = Values> {
    let deviations = (select(&[1.0, 0.01, 0.3, 3.0]), select(&[1.0, 0.01, 1000.0]));
    prop_oneof![
        5 => deviations.prop_map(|(qk, v)| Values::Normal { qk, v }),
        1 => Just(Values::Outliers),
        1 => (0..200usize, 5f32..100.0).prop_map(|(position, margin)| Values::Dominant { position, margin }),
        1 => (-0.2f32..0.2).prop_map(|step| Values::Ramp { step }),
    ]
}
