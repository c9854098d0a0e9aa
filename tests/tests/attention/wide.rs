//! Head dims above 256 without a cache, in both passes.

use crate::{
    backward::{self, Training, any_training, by, split},
    case::{Case, Fp8, Mla, Values},
    check::{check_all, each},
    edge_cases,
    long_sums::long,
    masks::{Masks, any_masks},
    sweeps::sweep,
};
use anyhow::{Result, ensure};
use ferroflash::{DType, Device, DqMethod, half::bf16};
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
    suite.add("wide::products_finish_the_gradients", move |device| products_finish_the_gradients(device, config));
    suite.add("wide::sweep", move |device| sweep(device, config, 21, any_wide_training, backward::check));
}

/// The second halves of dK and dV come from panels of dS and P, with whole tiles and with split ones.
fn products_finish_the_gradients(device: &Device, config: Config) -> Result<()> {
    let grouped = Case { heads: 4, kv_heads: 2, head_dim: 512, causal: true, ..Case::new(40, 150) };
    let windowed = Case { head_dim: 264, window: (Some(30), Some(5)), softcap: Some(5.0), ..Case::new(150, 70) };
    let cases = [split(grouped, [1, 1]), split(Case { dtype: DType::F16, ..grouped }, [2, 1]), windowed];
    each(&cases.map(|case| by(DqMethod::StoredDs, case)), |case| {
        let kernels = Training::<bf16>::new(device, config, &Case { dtype: DType::Bf16, ..*case })?.kernels()?;
        let products = kernels.iter().filter(|name| name.ends_with("dkv_from_panel")).count();
        ensure!(products == 2, "it runs on {kernels:?}");
        backward::check(device, config, case)
    })
}

fn any_wide_training(longest: usize) -> impl Strategy<Value = Case> {
    let dims = select(&[(512, 512), (264, 264), (384, 384), (512, 64), (72, 320)]);
    (any_training(longest / 2), dims, option::of(any_masks())).prop_map(|(case, (head_dim, value_dim), masks)| Case {
        head_dim,
        value_dim: Some(value_dim),
        ..case.with(masks.unwrap_or_default())
    })
}
