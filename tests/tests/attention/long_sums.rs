//! Sums so long that the tensor cores' own accumulators would drift low.

use crate::{
    case::{Case, Fp8, Values},
    check::{Call, check_all},
    kernels::on_special_loops,
};
use anyhow::{Result, ensure};
use ferroflash::{Arch, DType, Device, Softmax, float8::F8E4M3, half::bf16};
use ferroflash_tests::{Config, Suite, is_light};

/// One head, whose values have a mean, so that the output's sums grow as the row sums do.
pub fn long(dtype: DType, queries: usize, keys: usize) -> Case {
    Case { dtype, values: Values::Positive, ..Case::new(queries, keys) }
}

pub fn add(suite: &mut Suite, config: Config) {
    // Two flushes, with the row max rising between them and after them.
    let rising = Case { values: Values::Ramp { step: -6e-4 }, head_dim: 32, ..Case::new(3, 70_000) };
    if !config.is_auto() {
        let cases = [rising, Case { dtype: DType::F16, window: (Some(40_000), None), ..rising }];
        suite.add("long_sums::flushes", move |device| check_all(device, config, &cases));
    }
    if config.arch == Arch::Sm90 && config.is_auto() {
        let cases = on_special_loops(rising, 0);
        suite.add("long_sums::flushes", move |device| check_all(device, config, &cases));
    }
    if config.arch == Arch::Sm90 && config.softmax == Softmax::Vector {
        // The row max creeps up by less than bf16 resolves between two flushes of e4m3.
        let (values, fp8) = (Values::Constant { q: 0.0, k: 0.0, v: Some(1.0) }, Some(Fp8::UNSCALED));
        let case = Case { values, fp8, head_dim: 16, ..Case::new(1, 100_000) };
        suite.add("long_sums::creeping_row_max", move |device| creeping_row_max(device, config, &case));
    }
    if is_light() {
        return;
    }
    if config.stands_for_family() {
        let case = Case { head_dim: 8, ..long(DType::F16, 16, 3 << 17) };
        suite.add("long_sums::no_drift", move |device| check_all(device, config, &[case]));
    }
    if config.is_auto() {
        let normal = |case| Case { values: Values::Normal { qk: 1.0, v: 1.0 }, ..case };
        // Without splits the call would go to the decoding kernel, since its tiles leave most of the device idle.
        let whole = |case| Case { splits: Some(1), ..case };
        let (f16, bf16) = (long(DType::F16, 2048, 1 << 20), long(DType::Bf16, 2048, 1 << 22));
        let cases = [
            whole(Case { head_dim: 72, ..normal(f16) }),
            whole(Case { head_dim: 16, ..f16 }),
            whole(Case { head_dim: 8, ..bf16 }),
            whole(Case { seqlen_q: 64, head_dim: 16, ..f16 }),
        ];
        for (index, case) in cases.into_iter().enumerate() {
            suite.add_gpu(&format!("long_sums::millions_{index}"), move |device| check_all(device, config, &[case]));
        }
    }
}

/// V is 1, and so is the output, to within the 3% that e4m3's sums may lose.
fn creeping_row_max(device: &Device, config: Config, case: &Case) -> Result<()> {
    let case = Case { scale: Some(1.8e-3), ..*case };
    let mut call = Call::<bf16, F8E4M3>::new(device, config, &case)?;
    let [mut q, mut k, v] = case.numbers();
    q[..2].copy_from_slice(&[1.0, 10.0]);
    for (key, vector) in k.chunks_mut(case.head_dim).enumerate() {
        let intervals = (case.seqlen_k - key) / 1024;
        vector[..2].copy_from_slice(&[intervals % 10, intervals / 10].map(|digit| digit as f32));
    }
    call.store([q, k, v])?;
    let out = call.run_unjudged()?.0[0].to_f32();
    ensure!((out - 1.0).abs() < 0.03, "the output is {out}");
    Ok(())
}
