//! Seeded random cases that draw masks and bias together with all the other options.

use super::case::{Bias, Form, Masks, Pattern, Ranges};
use crate::{
    backward::{self, any_training},
    case::Case,
    check::check,
    sweeps::{any_case, sweep},
};
use ferroflash::Softmax;
use ferroflash_tests::{Config, Suite};
use proptest::{option, prelude::*, sample::select};

pub fn add(suite: &mut Suite, config: Config) {
    fn masked(cases: impl Strategy<Value = Case>) -> impl Strategy<Value = Case> {
        (cases, any_masks()).prop_map(|(case, masks)| case.with(masks))
    }
    if config.is_auto() {
        for shard in 1..=3 {
            suite.add(&format!("masks::sweep_{shard}"), move |device| {
                sweep(device, config, 10 + shard, |longest| masked(any_training(longest)), backward::check)
            });
        }
    } else if config.softmax != Softmax::TensorFull {
        suite.add("masks::sweep", move |device| sweep(device, config, 10, |longest| masked(any_case(longest)), check));
    }
}

pub fn any_masks() -> impl Strategy<Value = Masks> {
    let axes = || [(); 4].map(|()| prop::bool::weighted(0.7));
    let ranges = prop_oneof![
        (1..200usize).prop_map(Ranges::Documents),
        (0..200usize).prop_map(Ranges::Prefix),
        select(&[Ranges::Padding, Ranges::Random])
    ];
    let forms = select(&[Form::Booleans, Form::Booleans, Form::Transposed, Form::Blocks(64), Form::Blocks(128)]);
    let pattern =
        (select(&[1, 50, 64, 128, 256]), axes(), forms).prop_map(|(side, axes, form)| Pattern { side, axes, form });
    let hiding = option::weighted(0.2, select(&[-1e4, f32::NEG_INFINITY]));
    let bias = (axes(), option::weighted(0.3, 0..300usize), any::<[bool; 3]>(), select(&[0.5, 3.0, 20.0]), hiding);
    let bias = bias.prop_map(|(axes, radius, [is_f32, is_transposed, is_learned], limit, hiding)| Bias {
        axes,
        radius,
        is_f32,
        is_transposed,
        limit,
        hiding,
        is_learned,
    });
    (option::weighted(0.4, ranges), option::weighted(0.5, pattern), option::weighted(0.5, bias), select(&[0, 0, 70]))
        .prop_map(|(ranges, pattern, bias, shortfall)| Masks { ranges, pattern, bias, shortfall })
        .prop_filter("no mask", Masks::is_any)
}
