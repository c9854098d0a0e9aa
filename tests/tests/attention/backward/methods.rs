//! The ways to dQ that need no pass over queries: ordered adds, and a product with the stored dS.

use super::call::{Training, check};
use super::edge_cases::{dominant_key, extreme_logits, logits_near_minus_120, more_queries_than_keys, unusual_scales};
use super::features::{every_dim, windows};
use super::splits::split;
use super::sweeps::any_training;
use crate::case::{Case, PerHead, Values};
use crate::check::{Bits, Launch, each};
use crate::features::{narrow, softcap};
use crate::sweeps::sweep;
use anyhow::{Result, ensure};
use ferroflash::{Arch, DType, Device, DqMethod, Emulator, Limits, Overrides, half::bf16};
use ferroflash_tests::{Config, Suite, is_light};
use proptest::prelude::*;

pub fn add(suite: &mut Suite, config: Config) {
    if config.arch == Arch::Sm90 {
        add_method(suite, config, DqMethod::OrderedAdds, "ordered_adds");
        suite.add_emulator("backward::ordered_adds::thread_order_changes_no_bit", move |_| any_order(config));
        // On the emulator, so many groups of heads make every other tile of keys stream its blocks upwards.
        let case =
            Case { heads: 24, kv_heads: 8, head_dim: 72, value_dim: Some(8), causal: true, ..Case::new(200, 200) };
        suite.add("backward::ordered_adds::both_directions", move |device| {
            check_by(device, config, DqMethod::OrderedAdds, split(case, [1, 1])).map(drop)
        });
    }
    add_method(suite, config, DqMethod::StoredDs, "stored_ds");
    suite.add("backward::stored_ds::panels_change_no_bit", move |device| panels_change_no_bit(device, config));
    suite.add("backward::stored_ds::score_mods", move |device| {
        let alibi = Case { alibi: Some(PerHead::PerSequence), batch: 2, heads: 2, ..narrow(70, 140) };
        let cases = [softcap(), unusual_scales(), vec![alibi]].concat();
        each(&cases, |case| check(device, config, &by(DqMethod::StoredDs, *case)))
    });
}

/// A call of few rows takes a pass over queries in any case, so it gets more sequences.
pub fn by(method: DqMethod, case: Case) -> Case {
    let batch = case.batch.max(64 / (case.heads * case.seqlen_q).max(1) + 1);
    Case { batch, overrides: Overrides { dq: Some(method), ..case.overrides }, ..case }
}

/// As [`check`], and makes sure that the case runs by the `method`.
pub fn check_by(device: &Device, config: Config, method: DqMethod, case: Case) -> Result<Bits> {
    let case = by(method, case);
    let kernels = Training::<bf16>::new(device, config, &Case { dtype: DType::Bf16, ..case })?.kernels()?;
    let ending = if method == DqMethod::StoredDs { "_dq_from_ds" } else { "_dqkv" };
    ensure!(kernels.iter().any(|name| name.ends_with(ending)), "it runs on {kernels:?}: {case:?}");
    check(device, config, &case)
}

fn add_method(suite: &mut Suite, config: Config, method: DqMethod, name: &str) {
    let widest = if method == DqMethod::StoredDs { 256 } else { 128 };
    let grouped =
        Case { batch: 2, heads: 6, kv_heads: 2, head_dim: 16, causal: true, dlse: true, ..Case::new(70, 140) };
    let unequal_dims = [(64, 128), (32, 96), (128, 8)].map(|(head_dim, value_dim)| Case {
        head_dim,
        value_dim: Some(value_dim),
        ..Case::new(140, 270)
    });
    let tables = [
        ("windows", windows()),
        ("every_dim", every_dim()),
        ("unequal_dims", unequal_dims.into()),
        ("grouped_heads", vec![grouped, split(grouped, [3, 1])]),
        ("more_queries_than_keys", more_queries_than_keys()),
        ("logits_near_minus_120", logits_near_minus_120()),
        ("dominant_key", dominant_key().into_iter().step_by(2).collect()),
        ("each_query_has_its_key", each_query_has_its_key()),
        ("extreme_logits", extreme_logits()),
    ];
    for (table, mut cases) in tables {
        let takes_cap = |case: &Case| case.softcap.is_none() || method == DqMethod::StoredDs;
        let is_served = |case: &Case| case.offsets.is_none() && case.sinks.is_none() && takes_cap(case);
        cases.retain(|case| is_served(case) && case.head_dim.max(case.value_dim.unwrap_or(0)) <= widest);
        suite.add(&format!("backward::{name}::{table}"), move |device| {
            each(&cases, |case| check_by(device, config, method, *case))
        });
    }
    suite.add(&format!("backward::{name}::other_sequences_change_no_bit"), move |device| {
        other_sequences_change_no_bit(device, config, method)
    });
    suite.add_gpu(&format!("backward::{name}::repeats_under_load"), move |device| repeats(device, config, method));
    suite.add(&format!("backward::{name}::sweep"), move |device| {
        let shard = if method == DqMethod::StoredDs { 5 } else { 6 };
        sweep(device, config, shard, |longest| any_served(method, longest), check)
    });
}

/// P is 1 in plain attention, which leaves the rule no room for an LSE from rounded probabilities.
fn each_query_has_its_key() -> Vec<Case> {
    let kinds = [(DType::Bf16, 45.0), (DType::Bf16, 70.0), (DType::F16, 30.0), (DType::F16, 300.0)];
    let cases = kinds.map(|(dtype, logit)| Case { dtype, values: Values::Matched { logit }, ..Case::new(260, 260) });
    // The two passes may take their tanh in different ways.
    let capped = [DType::Bf16, DType::F16].map(|dtype| Case { dtype, softcap: Some(64.0), ..cases[1] });
    [&cases[..], &capped].concat()
}

/// Dense cases without dropout or sinks, in small panels.
fn any_served(method: DqMethod, longest: usize) -> impl Strategy<Value = Case> {
    let dense = any_training(longest * 3 / 2).prop_filter("packed", |case| case.offsets.is_none());
    (dense, 1..=4u64).prop_map(move |(case, heads)| {
        let case = by(method, Case { dropout: None, sinks: None, ..case });
        if method == DqMethod::StoredDs {
            return in_panels_of(case, heads);
        }
        let (head_dim, value_dim) = ((case.head_dim - 1) % 128 + 1, case.value_dim.map(|dim| (dim - 1) % 128 + 1));
        Case { head_dim, value_dim, softcap: None, alibi: None, scale: case.scale.map(f32::abs), ..case }
    })
}

/// Panels with room for so many KV heads without a mask.
fn in_panels_of(case: Case, kv_heads: u64) -> Case {
    let scores = case.seqlen_q.next_multiple_of(16) * case.seqlen_k.next_multiple_of(16) * case.heads / case.kv_heads;
    Case { overrides: Overrides { panel_bytes: Some(2 * scores as u64 * kv_heads), ..case.overrides }, ..case }
}

fn panels_change_no_bit(device: &Device, config: Config) -> Result<()> {
    let case = Case { batch: 3, heads: 4, kv_heads: 2, head_dim: 16, causal: true, ..Case::new(40, 140) };
    for case in [split(case, [1, 1]), split(case, [2, 1])] {
        let [one, few, all] =
            [1, 4, 6].map(|heads| check_by(device, config, DqMethod::StoredDs, in_panels_of(case, heads)));
        let all = all?;
        ensure!(one? == all && few? == all, "the panels' size changes the gradients: {case:?}");
    }
    Ok(())
}

/// An extreme LSE in one sequence makes a pass over queries run for all, and the others take the careful path.
fn other_sequences_change_no_bit(device: &Device, config: Config, method: DqMethod) -> Result<()> {
    let case = by(method, Case { batch: 2, ..narrow(70, 140) });
    let mut training = Training::<bf16>::new(device, config, &case)?;
    let first_halves = |training: &Training<bf16>| {
        Ok::<_, anyhow::Error>(training.run_unjudged()?.0.map(|all| all[..all.len() / 2].to_vec()))
    };
    let clean = first_halves(&training)?;
    training.verify()?;
    for spoiler in [f32::NAN, 1000.0] {
        training.spoil_all_but(&case.sequences()[0], spoiler)?;
        ensure!(first_halves(&training)? == clean, "{spoiler} in the second sequence changed the first");
    }
    Ok(())
}

/// Many tiles add to each row, and more than the GPU holds at once.
fn repeats(device: &Device, config: Config, method: DqMethod) -> Result<()> {
    let (length, kv_heads) = if is_light() { (400, 1) } else { (1300, 16) };
    for (head_dim, causal, group) in [(64, false, 1), (128, true, 3)] {
        let case = Case { heads: group * kv_heads, kv_heads, head_dim, causal, ..Case::new(length, length) };
        let case = by(method, split(case, [1, 1]));
        let training = Training::<bf16>::new(device, config, &case)?;
        let first = training.run_unjudged()?;
        training.verify()?;
        for _ in 0..3 {
            ensure!(training.run_unjudged()? == first, "two runs differ: {case:?}");
        }
    }
    Ok(())
}

/// Neither the order of warps nor the number of CTAs matters.
fn any_order(config: Config) -> Result<()> {
    let case = split(Case { heads: 2, head_dim: 16, window: (Some(300), Some(20)), ..Case::new(300, 400) }, [1, 1]);
    let run = |seed, multiprocessors| {
        let mut limits = Limits::EMULATOR;
        limits.multiprocessors = multiprocessors;
        check_by(&Emulator::new().seed(seed).limits(limits).into(), config, DqMethod::OrderedAdds, case)
    };
    let first = run(1, 1)?;
    ensure!(run(2, 3)? == first && run(3, 9)? == first, "the gradients differ");
    Ok(())
}
