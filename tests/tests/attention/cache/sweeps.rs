//! Seeded random cases that draw the cache's options together with all the others.

use super::{
    call::check,
    case::{Append, Cached, Rotation, Store, heads},
    reading::h100,
};
use crate::{
    case::Case,
    fp8::in_e4m3,
    sweeps::{SHARDS, layout, length, of_any_kind, sweep},
};
use ferroflash::Device;
use ferroflash_tests::{Config, Suite};
use proptest::{collection, option, prelude::*, sample::select};

pub fn add(suite: &mut Suite, config: Config) {
    for shard in 0..if config.is_auto() { 2 } else { 0 } {
        let strategy = move |longest| any_case(config, longest, true);
        suite.add(&format!("cache::fp8::sweep_{shard}"), move |device| sweep(device, config, shard, strategy, check));
    }
    for shard in 0..if config.is_auto() { SHARDS } else { 1 } {
        let strategy = move |longest| any_case(config, longest, false);
        let (name, test) =
            (format!("cache::sweep_{shard}"), move |device: &Device| sweep(device, config, shard, strategy, check));
        // The other shards spare the GPU, and give the emulator as many multiprocessors.
        if shard < 2 && (config.is_auto() || config.stands_for_family()) {
            suite.add(&name, test);
        } else {
            suite.add_emulator(&name, move |_| test(&h100(shard)));
        }
    }
}

pub fn any_case(config: Config, longest: usize, is_e4m3: bool) -> impl Strategy<Value = Cached> {
    let groups = select(&[(1, 1), (2, 1), (2, 2), (3, 1), (4, 1), (4, 2), (7, 1), (14, 2), (16, 1), (80, 1)]);
    let kind = of_any_kind(groups.prop_map(|(query_heads, kv_heads)| heads(query_heads, kv_heads)), longest);
    let kind = if is_e4m3 { in_e4m3(kind, false).boxed() } else { kind.boxed() };
    let splits = option::weighted(0.4, select(if config.is_auto() { &[1, 2, 3, 7, 128][..] } else { &[1] }));
    let kind = (
        kind,
        [layout(), layout(), layout(), layout()],
        splits,
        prop::bool::weighted(0.3),
        option::weighted(0.3, 0..40usize),
    );
    let kind = kind.prop_map(|(kind, layouts, splits, batch_invariant, max_seqlen_q)| Case {
        layouts,
        splits,
        batch_invariant,
        max_seqlen_q,
        ..kind
    });

    // In rows of a tile, so that large groups get few queries.
    let rows = prop_oneof![3 => 0..=8usize, 2 => length(160)];
    let lengths = collection::vec((rows, length(longest)), 0..=5);
    let spare = option::weighted(0.6, [select(&[0, 0, 0, 3]), select(&[0, 0, 1, 20])]);
    let store = prop_oneof![
        2 => select(&[1, 3, 4, 16, 16, 24, 64, 256]).prop_map(Store::Pages),
        1 => any::<[bool; 2]>().prop_map(|[indexed, padded]| Store::Rows { indexed, padded }),
    ];
    let append = option::of((0..20usize, option::weighted(0.7, (0..256usize, any::<bool>()))));
    (kind, lengths, spare, store, append, select(&[0, 0, 400, 2100])).prop_map(
        |(kind, lengths, spare, store, append, capacity)| {
            let queries = |own: usize| if spare.is_some() { own } else { lengths[0].0 }.div_ceil(kind.heads);
            let lengths: Vec<_> = lengths.iter().map(|&(rows, keys)| (queries(rows), keys)).collect();
            let rotation = |(size, interleaved): (usize, bool)| Rotation {
                dim: 2 * (1 + size % (kind.head_dim / 2)),
                interleaved,
            };
            Cached {
                spare,
                store,
                append: append
                    .map(|(tokens, _)| if spare.is_some() { Append::PerQuery } else { Append::Tokens(tokens) }),
                rotary: append.and_then(|(_, rotary)| rotary).map(rotation),
                least: [capacity, 0],
                ..Cached::packed(kind, &lengths)
            }
        },
    )
}
