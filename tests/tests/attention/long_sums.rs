//! Sums so long that the tensor cores' own accumulators would drift low.

use crate::{
    case::{Case, Values},
    check::check_all,
};
use ferroflash::DType;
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
            whole(normal(f16)),
            whole(f16),
            whole(Case { head_dim: 32, ..bf16 }),
            whole(Case { seqlen_q: 64, head_dim: 32, ..f16 }),
        ];
        for (index, case) in cases.into_iter().enumerate() {
            suite.add_gpu(&format!("long_sums::millions_{index}"), move |device| check_all(device, config, &[case]));
        }
    }
}
