//! Cases whose dK or sinks' gradient misses the accuracy rule, because `plain` is nearly exact there by chance.
//!
//! The error is the stored output's rounding, which enters through `dO . O`. So these gradients must match those that
//! f64 gives from that output, to within their own rounding.

use super::{call::Training, judge::reference_of};
use crate::{
    case::{Case, Layout, Values},
    check::each,
};
use anyhow::{Context, Result, ensure};
use ferroflash::{
    DType, Device,
    half::f16,
    reference::{Array, Gradient, GradientRow, Row},
};
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    suite.add("backward::follows_the_stored_output", move |device| {
        each(&cases(), |case| check(device, config, case).with_context(|| format!("{case:?}")))
    });
}

fn cases() -> [Case; 3] {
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
    [dominant_key, repeated_dout, one_sink].map(|case| Case { dtype: DType::F16, ..case })
}

fn check(device: &Device, config: Config, case: &Case) -> Result<()> {
    let training = Training::<f16>::new(device, config, case)?;
    let ([_, dk, _], dsinks) = training.run_unjudged()?;
    let outputs = training.call.outputs()?;
    training.call.judge(&outputs).context("forward")?;

    // The passes correct the stored LSE, so the exact one stands in for it.
    let (reference, upstream) = reference_of(&training)?;
    let lse: Vec<_> = reference.compute()?.rows().iter().map(|row| row.lse as f32).collect();
    let out = Array::new(&outputs.0, case.axes(&case.shapes()[3]))?;
    let expected = reference.backward(upstream.trusting(out, &lse))?;

    // dK is rounded, and so are the gradients of the scores in it. The sinks' gradient is f32 throughout.
    let of_key = |row: Row, i: usize| {
        let token = row.batch * case.seqlen_k + row.query;
        dk[(token * case.kv_heads + row.head) * case.head_dim + i].to_f64()
    };
    expect_near(expected.rows(Gradient::Dk), of_key, f16::EPSILON.to_f64()).context("dk")?;
    expect_near(expected.rows(Gradient::Dsinks), |row, _| dsinks[row.head].into(), 1e-5).context("dsinks")
}

fn expect_near(rows: &[GradientRow], actual: impl Fn(Row, usize) -> f64, relative: f64) -> Result<()> {
    let bound = relative * rows.iter().flat_map(|row| &row.exact).fold(0.0, |most, x| x.abs().max(most)) + 1e-5;
    for expected in rows {
        for (i, exact) in expected.exact.iter().enumerate() {
            let error = (actual(expected.row, i) - exact).abs();
            ensure!(error <= bound, "element {i} of {:?} is off by {error:.2e}, over {bound:.2e}", expected.row);
        }
    }
    Ok(())
}
