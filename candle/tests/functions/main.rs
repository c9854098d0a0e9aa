//! Runs each test as `cpu::NAME` on the emulator, and as `gpu::NAME`, which is ignored without a GPU.

mod dense;
mod refusals;
mod release;
mod unfused;
mod varlen;

use candle_core::{Device, Result};
use libtest_mimic::{Arguments, Trial};
use std::{env, process::ExitCode};

type Test = (&'static str, fn(&Device) -> Result<()>);

/// Lists functions with their names.
macro_rules! tests {
    ($($test:ident),+ $(,)?) => { pub const TESTS: &[crate::Test] = &[$((stringify!($test), $test)),+]; };
}
use tests;

fn main() -> ExitCode {
    let gpu = Device::new_cuda(0).map_err(|error| format!("this test needs a GPU and the `cuda` feature: {error}"));
    let is_ignored = gpu.is_err() && env::var_os("FERROFLASH_REQUIRE_GPU").is_none();
    let mut trials = Vec::new();
    for (name, test) in [dense::TESTS, varlen::TESTS, refusals::TESTS].concat() {
        let gpu = gpu.clone();
        trials.push(Trial::test(format!("cpu::{name}"), move || Ok(test(&Device::Cpu)?)));
        trials.push(Trial::test(format!("gpu::{name}"), move || Ok(test(&gpu?)?)).with_ignored_flag(is_ignored));
    }
    // The device above uses each thread's default stream. With a stream of its own, cudarc also tracks events.
    let own_stream = Trial::test("gpu::own_stream", || Ok(varlen::paged(&Device::new_cuda_with_stream(0)?)?));
    let other_device = Trial::test("gpu::other_device", move || Ok(refusals::other_device(&gpu?)?));
    trials.extend([own_stream, other_device].map(|trial| trial.with_ignored_flag(is_ignored)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
