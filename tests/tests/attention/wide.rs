//! Head dims above 256 without a cache, in both passes.

use crate::{
    backward::{self, any_training},
    case::{Case, Fp8, Mla, Values},
    check::check_all,
    edge_cases,
    long_sums::long,
    masks::{Masks, any_masks},
    sweeps::sweep,
};
use ferroflash::DType;
use ferroflash_tests::{Config, Suite};
use proptest::{option, prelude::*, sample::select};

pub fn add(suite: &mut Suite, config: Config) {
    if !config.is_auto() {
        return;
    }
    let causal = Case { causal: true, heads: 2, head_dim: 512, ..Case::new(70, 150) };
    let mla = Case { head_dim: 576, value_dim: Some(512), mla: Some(Mla::View), ..causal };
    let tiles = vec![
        causal,
        Case { dtype: DType::F16, head_dim: 264, dropout: Some(0.3), ..causal.with_every_option() },
        Case { head_dim: 64, value_dim: Some(320), ..causal.with(Masks::every_kind()) },
        Case { head_dim: 400, ..Case::packed(&[(70, 40), (0, 3), (5, 0), (9, 100)], [1, 2]) },
        Case { fp8: Some(Fp8::KEYS), ..causal },
        mla,
        Case { mla: Some(Mla::Qv), ..mla.with(Masks::every_kind()) },
    ];
    let logits = [edge_cases::huge_logits(), edge_cases::very_negative_logits(), edge_cases::unusual_scales()];
    let widened = |case: Case| Case { head_dim: 264, seqlen_q: case.seqlen_q.min(20), ..case };
    // Two flushes, with the row max rising between them and after them.
    let rising =
        Case { values: Values::Ramp { step: 6e-4 }, head_dim: 8, value_dim: Some(264), ..long(DType::F16, 3, 70_000) };
    let tables = [
        ("tiles", tiles),
        ("extreme_logits", logits.into_iter().flatten().map(widened).collect()),
        ("long_sums", vec![Case { splits: Some(1), ..rising }]),
    ];
    for (name, cases) in tables {
        suite.add(&format!("wide::{name}"), move |device| check_all(device, config, &cases));
    }
    suite.add("wide::sweep", move |device| sweep(device, config, 21, any_wide_training, backward::check));
}

fn any_wide_training(longest: usize) -> impl Strategy<Value = Case> {
    let dims = select(&[(512, 512), (264, 264), (384, 384), (512, 64), (72, 320)]);
    (any_training(longest / 2), dims, option::of(any_masks())).prop_map(|(case, (head_dim, value_dim), masks)| Case {
        head_dim,
        value_dim: Some(value_dim),
        ..case.with(masks.unwrap_or_default())
    })
}
