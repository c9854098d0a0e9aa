//! Gradients that sum so many terms that the tensor cores' own accumulators would drift low.

use super::call::{Training, check_all};
use super::methods::by;
use crate::{
    case::{Case, Values},
    long_sums::long,
};
use anyhow::{Result, ensure};
use ferroflash::{Arch, DType, Device, DqMethod, half::f16};
use ferroflash_tests::{Config, Suite, is_light};

pub fn add(suite: &mut Suite, config: Config) {
    let narrow = |queries, keys| Case { head_dim: 8, ..long(DType::Bf16, queries, keys) };
    let sharp = Case { values: Values::Normal { qk: 300.0, v: 1.0 }, ..narrow(3, 34_000) };
    let [own, adding] =
        [DqMethod::OwnPass, DqMethod::OrderedAdds].map(|method| by(method, Case { heads: 2, ..narrow(34_000, 3) }));
    let cases = [narrow(3, 67_000), own, sharp].into_iter().chain((config.arch == Arch::Sm90).then_some(adding));
    let cases: Vec<_> = cases.collect();
    suite.add("backward::long_sums::flushes", move |device| check_all(device, config, &cases));
    suite.add_gpu("backward::long_sums::flushes_at_each_head_dim", move |device| {
        let at = |head_dim| [(70, 67_000), (67_000, 70)].map(|(q, k)| Case { head_dim, ..long(DType::F16, q, k) });
        let methods = [DqMethod::OwnPass, DqMethod::OrderedAdds, DqMethod::StoredDs];
        let by_each = |case| methods.map(|method| by(method, case));
        check_all(device, config, &[at(128), at(256)].concat().into_iter().flat_map(by_each).collect::<Vec<_>>())
    });
    if !is_light() {
        suite.add_gpu("backward::long_sums::no_drift", move |device| no_drift(device, config));
    }
}

/// P sums to 1 in each row, so the sum of dV over the keys is that of dO over the queries. The rule would not see a
/// drift here: in a case so large it trusts the LSE, and allows for that.
fn no_drift(device: &Device, config: Config) -> Result<()> {
    let training = Training::<f16>::new(device, config, &Case { head_dim: 16, ..long(DType::F16, 1 << 20, 128) })?;
    let ([_, _, dv], _) = training.run_unjudged()?;
    let sum = |numbers: &[f16]| numbers.iter().map(|x| x.to_f64()).sum::<f64>();
    let ratio = sum(&dv) / sum(&training.dout.1);
    ensure!((ratio - 1.0).abs() < DType::F16.unit_roundoff(), "dV sums to {ratio} of what it should");
    Ok(())
}
