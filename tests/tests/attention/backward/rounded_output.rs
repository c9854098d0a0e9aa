//! Cases whose gradients would miss the accuracy rule if `dO . O` came from the stored output.
//!
//! Their error lies in a few elements, where that of `plain` can cancel by chance.

use super::call::add_tables;
use crate::{
    case::{Case, Layout, Values},
    features::narrow,
};
use ferroflash::DType;
use ferroflash_tests::{Config, Suite, is_light};

pub fn add(suite: &mut Suite, config: Config) {
    let dominant_key =
        Case { dropout: Some(0.3), values: Values::Dominant { position: 3, margin: 35.0 }, ..narrow(70, 20) };
    let tables = [
        ("rounded_output::dominant_key_under_dropout", seeded(dominant_key)),
        ("rounded_output::one_sink", seeded(Case { sinks: Some(&[2.0]), ..narrow(70, 20) })),
        ("rounded_output::one_query", seeded(narrow(1, 2))),
        ("rounded_output::one_query_under_dropout", seeded(Case { seqlen_q: 1, ..dominant_key })),
        ("rounded_output::with_many_options", with_many_options()),
    ];
    add_tables(suite, config, tables);
}

/// With the stored output, 3 to 10% of the seeds miss.
fn seeded(case: Case) -> Vec<Case> {
    let seeds = if is_light() { 0..2 } else { 0..120 };
    seeds.map(|seed| Case { seed, dtype: [DType::Bf16, DType::F16][seed as usize % 2], ..case }).collect()
}

fn with_many_options() -> Vec<Case> {
    let dominant_key = Case {
        heads: 4,
        kv_heads: 2,
        head_dim: 144,
        causal: true,
        softcap: Some(50.0),
        dropout: Some(0.8),
        values: Values::Dominant { position: 0, margin: 34.950_863 },
        seed: 82_180_122_731_789_173,
        ..Case::new(111, 63)
    };
    let repeated_dout = Case {
        heads: 8,
        head_dim: 56,
        value_dim: Some(176),
        sinks: Some(&[f32::NEG_INFINITY, 2.0]),
        dropout: Some(0.05),
        dlse: true,
        gradient_layouts: [Layout::Compact, Layout::Compact, Layout::Compact, Layout::Repeated(1)],
        values: Values::Dominant { position: 19, margin: 37.469_948 },
        seed: 1_928_586_331_440_245_533,
        ..Case::new(30, 208)
    };
    let one_sink = Case {
        head_dim: 16,
        causal: true,
        window: (Some(65), Some(85)),
        softcap: Some(50.0),
        sinks: Some(&[0.0]),
        seed: 2_669_892_900_971_451_133,
        ..Case::packed(&[(193, 63)], [0, 110])
    };
    [dominant_key, repeated_dout, one_sink].map(|case| Case { dtype: DType::F16, ..case }).into()
}
