//! The gradients of packed batches.

use super::call::{Gradients, Training, add_tables, check_all};
use crate::{
    case::{Case, Layout},
    check::{Launch, bytes},
    packed::{BAD_OFFSETS, GOOD_OFFSETS, empty_sequences, many, offsets, rows_of_no_sequence},
};
use anyhow::{Context, Result, ensure};
use ferroflash::{
    DType, Device,
    half::{bf16, f16},
};
use ferroflash_tests::{Config, Suite, is_light};

pub fn add(suite: &mut Suite, config: Config) {
    let fully_masked = Case { causal: true, ..offsets(&[0, 76, 110, 256], &[0, 1, 2, 3], (256, 3)) };
    let far = [Layout::Far { axis: 1, stride: 1 << 24 }, Layout::Compact];
    let long = Case { head_dim: 64, ..Case::packed(&[(130, 130), (5, 9)], [0, 0]) };
    let tables = [
        ("packed::more_queries_than_keys", vec![fully_masked]),
        ("packed::empty_sequences", empty_sequences()),
        ("packed::rows_of_no_sequence", rows_of_no_sequence()),
        ("packed::more_than_32_sequences", vec![many(40, 5)]),
        ("packed::offsets_past_2_31", vec![Case { gradient_layouts: [far[1], far[0], far[1], far[0]], ..long }]),
    ];
    add_tables(suite, config, tables);
    suite.add_gpu("backward::packed::grid_limits", move |device| {
        check_all(device, config, &[Case { head_dim: 8, ..many(if is_light() { 1100 } else { 66_000 }, 997) }])
    });
    suite.add("backward::packed::neighbours_change_no_bit", move |device| neighbours_change_no_bit(device, config));
    suite.add("backward::packed::padding_may_hold_nan", move |device| padding_may_hold_nan(device, config));
    suite.add("backward::packed::bad_offsets_stay_in_bounds", move |device| bad_offsets_stay_in_bounds(device, config));
}

/// The neighbours are NaN, or so large that their LSEs need the passes' careful path. f16 shows smaller changes.
fn neighbours_change_no_bit(device: &Device, config: Config) -> Result<()> {
    let lone = Case { head_dim: 64, ..Case::packed(&[(5, 9), (70, 137), (3, 20)], [2, 2]) };
    let grouped = Case { heads: 2, causal: true, ..Case::packed(&[(3, 40), (10, 7)], [0, 0]) };
    for case in [lone, Case { dropout: Some(0.2), ..grouped.with_every_option() }] {
        let mut training = Training::<f16>::new(device, config, &Case { dtype: DType::F16, ..case })?;
        let clean = training.run_unjudged()?;
        training.verify().with_context(|| format!("{case:?}"))?;
        for sequence @ [queries, keys] in &case.sequences() {
            let own_bits = |(gradients, _): &Gradients<f16>| {
                let parts = gradients.iter().zip([queries, keys, keys]).zip(case.shapes());
                let own =
                    parts.map(|((all, own), [.., heads, dim])| &all[own.start * heads * dim..own.end * heads * dim]);
                own.flat_map(bytes).copied().collect::<Vec<_>>()
            };
            for spoiler in [f32::NAN, 1000.0] {
                training.spoil_all_but(sequence, spoiler)?;
                let is_same = own_bits(&training.run_unjudged()?) == own_bits(&clean);
                ensure!(is_same, "{spoiler} around {sequence:?} changed it: {case:?}");
            }
        }
    }
    Ok(())
}

/// Rows of no sequence get gradients of 0, and add nothing to the sinks'.
fn padding_may_hold_nan(device: &Device, config: Config) -> Result<()> {
    let plain = Case { heads: 2, head_dim: 64, ..Case::packed(&[(20, 30)], [3, 5]) };
    for case in [plain, plain.with_every_option()] {
        let mut training = Training::<bf16>::new(device, config, &case)?;
        let clean = training.run_unjudged()?;
        training.verify()?;
        training.spoil_all_but(&case.sequences()[0], f32::NAN)?;
        ensure!(training.run_unjudged()? == clean, "NaNs in the padding changed a gradient: {case:?}");
    }
    Ok(())
}

/// The results mean nothing. The emulator faults on a stray read or a hang, and both devices show a stray write.
fn bad_offsets_stay_in_bounds(device: &Device, config: Config) -> Result<()> {
    let good = GOOD_OFFSETS;
    let case = Case { head_dim: 64, heads: 2, causal: true, ..offsets(good, good, (140, 140)).with_every_option() };
    let mut training = Training::<bf16>::new(device, config, &case)?;
    for both in BAD_OFFSETS.into_iter().flat_map(|bad| [[bad, good], [good, bad], [bad, bad]]) {
        training.call.repack(both)?;
        training.run_unjudged().with_context(|| format!("offsets {both:?}"))?;
    }
    training.call.repack([good, good])?;
    training.reset()?;
    training.run().map(drop).context("with good offsets after the bad ones")
}
