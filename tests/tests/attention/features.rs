//! Each option by itself, so that a failure names it. The sweeps draw them together.

use crate::{
    case::{Case, Layout, PerHead, Values},
    check::check_all,
    edge_cases::both_masks,
};
use ferroflash::DType;
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    let mut tables = Vec::new();
    if !config.is_auto() {
        tables.extend([("windows", windows()), ("softcap", softcap()), ("alibi", alibi()), ("sinks", sinks())]);
    }
    if config.stands_for_family() {
        tables.extend([
            ("window_arithmetic", window_arithmetic()),
            ("every_dim", every_dim()),
            ("grouped_heads", grouped_heads()),
        ]);
    }
    for (name, mut cases) in tables {
        cases.iter_mut().step_by(3).for_each(|case| case.dtype = DType::F16);
        suite.add(name, move |device| check_all(device, config, &cases));
    }
}

pub fn narrow(seqlen_q: usize, seqlen_k: usize) -> Case {
    Case { head_dim: 64, ..Case::new(seqlen_q, seqlen_k) }
}

/// Whole tiles are skipped on either side, and a row's first block may hold no key that it sees.
fn windows() -> Vec<Case> {
    let windows = [(Some(0), Some(0)), (Some(127), Some(1)), (Some(300), None), (None, Some(130))];
    let mut cases: Vec<_> = windows.map(|window| Case { window, ..narrow(210, 520) }).into();
    cases.extend(both_masks(Case { window: (Some(40), Some(70)), ..Case::new(330, 140) }));
    // The row max must not follow a key that lies outside the window.
    let values = Values::Dominant { position: 190, margin: 300.0 };
    cases.push(Case { window: (Some(400), Some(0)), values, ..narrow(20, 600) });
    // It must follow one that some rows see at their left edge, where the kernels speculate.
    cases.push(Case { window: (Some(400), Some(0)), values, ..narrow(140, 640) });
    cases
}

pub fn window_arithmetic() -> Vec<Case> {
    let bounds = [1, 2, 4, i32::MAX as usize, 1 << 31, u32::MAX as usize, 1 << 32, usize::MAX];
    let windows = bounds.into_iter().flat_map(|bound| [(Some(1), Some(bound)), (Some(bound), Some(0))]);
    windows.flat_map(|window| [Case { window, ..narrow(4, 2) }, Case { window, ..narrow(2, 4) }]).collect()
}

/// Caps that flatten every logit, that bend the large ones, and that barely act.
pub fn softcap() -> Vec<Case> {
    let capped = |cap, case| Case { softcap: Some(cap), ..case };
    let case = Case { values: Values::Normal { qk: 3.0, v: 1.0 }, causal: true, ..narrow(40, 270) };
    let mut cases: Vec<_> = [1e-3, 5.0, 50.0, 1e4].map(|cap| capped(cap, case)).into();
    cases.extend([0.0, -0.3].map(|scale| capped(30.0, Case { scale: Some(scale), ..case })));
    cases.push(capped(30.0, Case { values: Values::Constant { q: 6e4, k: -6e4, v: None }, ..case }));
    cases
}

/// The slopes are not scaled, and the LSE follows the formula under a causal mask too.
fn alibi() -> Vec<Case> {
    let case = |alibi, (q, k)| Case { alibi: Some(alibi), batch: 2, heads: 2, ..narrow(q, k) };
    let mut cases =
        [both_masks(case(PerHead::Shared, (20, 400))), both_masks(case(PerHead::PerSequence, (140, 30)))].concat();
    // The kernels divide the slopes by a scale from 1e-6 to 1e6.
    let scales = [0.0, -0.2, 1e-30, 9e-7, 2e-6, 9e5, 2e6];
    cases.extend(scales.map(|scale| Case { scale: Some(scale), ..case(PerHead::Shared, (9, 140)) }));
    // The nearest keys are far from the last, where the kernels start.
    cases.push(Case { alibi: Some(PerHead::Shared), ..narrow(400, 400) });
    cases
}

/// Some rows see no key, and have their sink as the LSE.
pub fn sinks() -> Vec<Case> {
    let lists: [&[f32]; 4] = [&[0.0, 5.0], &[f32::NEG_INFINITY, 100.0], &[1e30, -1e30], &[f32::MAX, f32::MIN]];
    let case = |sinks, (q, k)| Case { sinks: Some(sinks), heads: 2, causal: true, ..narrow(q, k) };
    let mut cases: Vec<_> = lists.into_iter().flat_map(|sinks| [case(sinks, (40, 30)), case(sinks, (3, 0))]).collect();
    cases.push(Case { values: Values::Dominant { position: 0, margin: 300.0 }, ..case(&[299.0, 0.0], (9, 400)) });
    cases
}

/// Each multiple of 8 as both dims, and beside another. NaNs follow each vector.
fn every_dim() -> Vec<Case> {
    let case = Case { layouts: [Layout::Padded; 4], ..Case::new(5, 20) };
    let dims = (8..=256).step_by(8).flat_map(|dim| [(dim, dim), (dim, 264 - dim)]).chain([(192, 128)]);
    dims.map(|(head_dim, value_dim)| Case { head_dim, value_dim: Some(value_dim), ..case }).collect()
}

/// Short queries, whose heads share a tile. Each row has the position, the slope and the sink of its own.
fn grouped_heads() -> Vec<Case> {
    let sizes = [(3, 2, 1), (3, 1, 70), (7, 2, 20), (8, 1, 17), (64, 1, 3), (80, 2, 1), (80, 1, 5), (200, 1, 2)];
    let cases = |(group, kv_heads, queries)| {
        let case = Case { heads: group * kv_heads, kv_heads, ..narrow(queries, 140) };
        [Case { batch: 2, causal: true, ..case }, Case { layouts: [Layout::HeadsFirst; 4], ..case.with_every_option() }]
    };
    sizes.into_iter().flat_map(cases).collect()
}
