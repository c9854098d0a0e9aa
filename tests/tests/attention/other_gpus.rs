//! The plans for GPUs other than Hopper, run on the emulator under those GPUs' limits.

use crate::{
    backward,
    case::Case,
    check::{Call, check_all},
};
use anyhow::{Context, Result, bail, ensure};
use ferroflash::{Arch, Attention, DType, Device, Emulator, Limits, Plan, Softmax, Tensor, half::bf16};
use ferroflash_tests::{Config, Suite};

/// The name, the compute capability, and the KiB of shared memory that a CTA may have.
const GPUS: [(&str, (u32, u32), u32); 6] = [
    ("a100", (8, 0), 163),
    ("sm_86", (8, 6), 99),
    ("orin", (8, 7), 163),
    ("sm_89", (8, 9), 99),
    ("b200", (10, 0), 227),
    ("sm_120", (12, 0), 99),
];

pub fn add(suite: &mut Suite) {
    for (name, capability, kib) in GPUS {
        suite.add_emulator(&format!("planned_for::{name}"), move |_| runs_on(&gpu(capability, kib)));
    }
    suite.add_emulator("planned_for::before_ampere", |_| {
        refuses(&gpu((7, 0), 96), Arch::Auto, "7.0")?;
        refuses(&gpu((7, 5), 64), Arch::Sm80, "8.0 or later")
    });
}

fn gpu(compute_capability: (u32, u32), kib: u32) -> Device {
    let mut limits = Limits::EMULATOR;
    limits.compute_capability = compute_capability;
    (limits.shared_bytes_per_block, limits.shared_bytes_per_multiprocessor) = (kib << 10, (kib + 1) << 10);
    Emulator::new().limits(limits).into()
}

fn plan(device: &Device, case: &Case, softmax: Softmax) -> ferroflash::Result<Plan> {
    let [q, k, v, _] = case.shapes().map(|shape| Tensor::zeros(device, case.dtype, &shape));
    device.plan(&Attention::new(&q?, &k?, &v?).options(case.options().softmax(softmax)))
}

/// Every pair of dims has a kernel that fits. The tuned ones are run.
fn runs_on(device: &Device) -> Result<()> {
    let dims = || (8..=256).step_by(8);
    for Config { softmax, .. } in Config::all_of(Arch::Sm80) {
        for (head_dim, value_dim) in dims().flat_map(|head_dim| dims().map(move |value_dim| (head_dim, value_dim))) {
            for (dtype, softcap) in
                [DType::Bf16, DType::F16].into_iter().flat_map(|dtype| [(dtype, None), (dtype, Some(5.0))])
            {
                let case = Case { dtype, head_dim, value_dim: Some(value_dim), softcap, ..Case::new(1, 1) };
                let plan = plan(device, &case, softmax).with_context(|| format!("{softmax}, {case:?}"))?;
                let fits = plan.shared_bytes() <= device.limits().shared_bytes_per_block as usize;
                ensure!(plan.arch() == Arch::Sm80 && fits, "{} was chosen for {case:?}", plan.kernel());
            }
        }
    }
    let cases = [64, 96, 128, 192, 256, 512].map(|head_dim| Case { head_dim, causal: true, ..Case::new(20, 140) });
    check_all(device, Config { arch: Arch::Sm80, softmax: Softmax::Auto }, &cases)?;
    backward::fit(device)?;
    refuses(device, Arch::Sm90, "sm80")
}

fn refuses(device: &Device, arch: Arch, phrase: &str) -> Result<()> {
    let Err(error) = Call::<bf16>::new(device, Config { arch, softmax: Softmax::Auto }, &Case::new(1, 1)) else {
        bail!("{arch} was accepted");
    };
    let is_bad_input = error.downcast_ref().is_some_and(ferroflash::Error::is_bad_input);
    ensure!(is_bad_input && error.to_string().contains(phrase), "for {arch}: {error}");
    Ok(())
}
