//! `test`: every test of the workspace, the C interface and the Python package, on freshly built kernels.

use crate::{
    c, kernels,
    process::{Run, cargo, command, target},
    tools::{oldest_torch_python, torch_python},
    wheel,
};
use anyhow::Result;
use std::{
    ffi::OsString,
    fs::{self, File},
    path::Path,
    process::Command,
};

/// Runs the C and the Python tests even after an earlier test has failed.
pub fn run() -> Result<()> {
    kernels::build(&kernels::Options::default())?;
    // The emulator is too slow without optimisation.
    let rust = cargo("test --workspace --release --locked --no-fail-fast").run();
    let c = c::test();
    both_pythons().and(c).and(rust)
}

/// pytest keeps one core busy, so the two run side by side. The oldest one's report comes afterwards.
fn both_pythons() -> Result<()> {
    let (unpacked, log) = (wheel::build()?.unpacked, target().join("oldest-pytest.log"));
    let (mut recent, mut oldest) = (pytest(&torch_python()?, &unpacked), pytest(&oldest_torch_python()?, &unpacked));
    oldest.args(["python/tests", "-p", "no:cacheprovider"]).stdout(File::create(&log)?);
    let (recent, oldest) = rayon::join(|| recent.run(), || oldest.run());
    print!("{}", fs::read_to_string(log)?);
    recent.and(oldest)
}

/// Runs pytest on the contents of a fresh wheel.
pub fn python(is_oldest: bool, arguments: &[OsString]) -> Result<()> {
    let python = if is_oldest { oldest_torch_python() } else { torch_python() };
    pytest(&python?, &wheel::build()?.unpacked).args(arguments).run()
}

fn pytest(python: &Path, package: &Path) -> Command {
    let mut pytest = command(python);
    // PyTorch's threads spin while they wait, which starves the emulator's on a small machine.
    pytest.args(["-m", "pytest"]).env("PYTHONPATH", package).env("OMP_NUM_THREADS", "1");
    pytest
}
