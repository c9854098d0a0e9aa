//! Each option's gradients by themselves, so that a failure names it.

use super::call::add_tables;
use crate::{
    case::{Case, Layout, PerHead},
    edge_cases::both_masks,
    features::{narrow, sinks, softcap},
};
use ferroflash::DType;
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    let mut tables = [
        ("windows", windows()),
        ("softcap", softcap()),
        ("alibi", alibi()),
        ("sinks", sinks()),
        ("dlse", dlse()),
        ("every_dim", every_dim()),
        ("grouped_heads", grouped_heads()),
    ];
    for (_, cases) in &mut tables {
        cases.iter_mut().skip(1).step_by(3).for_each(|case| case.dtype = DType::F16);
    }
    add_tables(suite, config, tables);
}

/// Every pass skips whole blocks on either side, and some keys are seen by no query.
pub fn windows() -> Vec<Case> {
    let windows = [(Some(0), Some(0)), (Some(127), Some(1)), (Some(30), None), (None, Some(130))];
    let mut cases: Vec<_> = windows.map(|window| Case { window, ..narrow(270, 400) }).into();
    cases.extend(both_masks(Case { window: (Some(40), Some(70)), ..Case::new(330, 140) }));
    cases
}

fn alibi() -> Vec<Case> {
    let case = |alibi, (q, k)| Case { alibi: Some(alibi), batch: 2, heads: 2, ..narrow(q, k) };
    let mut cases =
        [both_masks(case(PerHead::Shared, (20, 140))), both_masks(case(PerHead::PerSequence, (140, 30)))].concat();
    cases.extend([0.0, -0.2].map(|scale| Case { scale: Some(scale), ..case(PerHead::Shared, (9, 40)) }));
    cases
}

/// A row that sees no key passes its LSE's gradient to its sink, or to nothing.
fn dlse() -> Vec<Case> {
    let case = Case { dlse: true, batch: 2, heads: 2, causal: true, ..narrow(70, 40) };
    let with_sinks = Case { sinks: Some(&[1.0, f32::NEG_INFINITY]), ..case };
    vec![case, with_sinks, Case { seqlen_k: 0, ..with_sinks }, Case { batch: 3, seqlen_q: 100, ..with_sinks }]
}

/// Each multiple of 8 as each dim. NaNs follow each vector.
pub fn every_dim() -> Vec<Case> {
    let case = Case { layouts: [Layout::Padded; 4], gradient_layouts: [Layout::Padded; 4], ..Case::new(9, 20) };
    let dims = (8..=256).step_by(8).map(|dim| (dim, (dim - 1) / 64 * 128 + 72 - dim));
    let dims = dims.chain([(8, 256), (256, 8), (192, 128), (64, 128)]);
    dims.map(|(head_dim, value_dim)| Case { head_dim, value_dim: Some(value_dim), ..case }).collect()
}

/// A tile of keys streams each head of its group, with that head's slope and row statistics.
fn grouped_heads() -> Vec<Case> {
    let case = |(group, kv_heads, queries)| Case { heads: group * kv_heads, kv_heads, ..narrow(queries, 40) };
    let cases = [(3, 2, 1), (3, 1, 140), (7, 2, 20), (20, 1, 3)].map(case);
    [cases.map(|case| Case { causal: true, ..case }), cases.map(Case::with_every_option)].concat()
}
