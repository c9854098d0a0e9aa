//! Seeded random cases with every option, dropout, the LSE's gradient and split tiles.

use super::call::check;
use crate::{
    case::{Case, Values},
    sweeps::{any_case, input_layout, layout, sweep},
};
use ferroflash::{DType, DqMethod, Overrides};
use ferroflash_tests::{Config, Suite};
use proptest::{option, prelude::*, sample::select};

pub fn add(suite: &mut Suite, config: Config) {
    for shard in 1..=2 {
        suite.add(&format!("backward::sweep_{shard}"), move |device| sweep(device, config, shard, any_training, check));
    }
}

pub fn any_training(longest: usize) -> impl Strategy<Value = Case> {
    let layouts = [layout().boxed(), layout().boxed(), layout().boxed(), input_layout()];
    let dropout = option::weighted(0.4, select(&[0.05, 0.3, 0.8]));
    let parts = option::weighted(0.4, [1..=8u32, 1..=5]);
    let dq = option::of(Just(DqMethod::OwnPass));
    (any_case(longest * 2 / 3), layouts, dropout, prop::bool::weighted(0.3), parts, dq).prop_map(
        |(case, gradient_layouts, dropout, dlse, parts, dq)| {
            // Larger values have gradients that f16 cannot hold.
            let values = match case.values {
                Values::Normal { qk, v } if case.dtype == DType::F16 => Values::Normal { qk, v: v.min(10.0) },
                other => other,
            };
            Case {
                gradient_layouts,
                dropout,
                dlse,
                values,
                overrides: Overrides { parts, dq, ..case.overrides },
                ..case
            }
        },
    )
}
