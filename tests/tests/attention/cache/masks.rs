//! Masks and bias over a cache.

use super::{
    call::{check, check_all},
    case::{Cached, Store, heads},
    sweeps::any_case,
};
use crate::{
    masks::{Masks, any_masks, each_kind},
    sweeps::sweep,
};
use ferroflash_tests::{Config, Suite};
use proptest::prelude::*;

pub fn add(suite: &mut Suite, config: Config) {
    if !config.is_auto() {
        return;
    }
    let tables = [("drafts", drafts()), ("mixed_batch", mixed_batch())];
    for (name, cases) in tables {
        suite.add(&format!("cache::masks::{name}"), move |device| check_all(device, config, &cases));
    }
    for is_e4m3 in [false, true] {
        let with_masks = |(case, masks): (Cached, Masks)| Cached { kind: case.kind.with(masks), ..case };
        let strategy = move |longest| (any_case(config, longest, is_e4m3), any_masks()).prop_map(with_masks);
        let name = format!("cache::masks::sweep_{}", u8::from(is_e4m3));
        suite.add(&name, move |device| sweep(device, config, 7 + u64::from(is_e4m3), strategy, check));
    }
}

/// A few queries with a mask among them, as in tree speculation.
fn drafts() -> Vec<Cached> {
    let of = |masks| Cached::dense(heads(4, 1).with(masks), 5, &[300, 17]);
    each_kind()
        .into_iter()
        .zip([None, Some(3)].into_iter().cycle())
        .map(|(masks, splits)| of(masks).split(splits))
        .collect()
}

fn mixed_batch() -> Vec<Cached> {
    let of = |masks| Cached::packed(heads(2, 1).with(Masks { shortfall: 9, ..masks }), &[(1, 200), (140, 150), (3, 9)]);
    let stores = [Store::Pages(16), Store::INDEXED_AND_PADDED, Store::Pages(3)].into_iter().cycle();
    each_kind().into_iter().zip(stores).map(|(masks, store)| Cached { store, ..of(masks).appending() }).collect()
}
