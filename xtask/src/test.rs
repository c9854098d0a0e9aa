//! `test`: every test of the workspace, the C interface and the Python package, on freshly built kernels.

use crate::{
    c, kernels,
    process::{Run, cargo, command, target},
    tools::{frameworks, oldest_torch_python, torch_python},
    wheel,
};
use anyhow::Result;
use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    path::Path,
    process::Command,
};

/// Runs the C and the Python tests even after an earlier test has failed.
pub fn run() -> Result<()> {
    kernels::build(&kernels::Options { quick: true, ..Default::default() })?;
    // The emulator is too slow without optimisation.
    let rust = cargo("test --workspace --release --locked --no-fail-fast").run();
    let c = c::test();
    both_pythons().and(c).and(rust)
}

/// pytest keeps one core busy, so the two run side by side. The oldest one's report comes afterwards.
fn both_pythons() -> Result<()> {
    let (unpacked, log) = (wheel::build()?.unpacked, target().join("oldest-pytest.log"));
    let (mut recent, mut oldest) = (pytest(false, &unpacked)?, pytest(true, &unpacked)?);
    oldest.args(["python/tests", "-p", "no:cacheprovider"]).stdout(File::create(&log)?);
    let (recent, oldest) = rayon::join(|| recent.run(), || oldest.run());
    print!("{}", fs::read_to_string(log)?);
    recent.and(oldest)
}

/// Runs pytest on the contents of a fresh wheel.
pub fn python(is_oldest: bool, arguments: &[OsString]) -> Result<()> {
    pytest(is_oldest, &wheel::build()?.unpacked)?.args(arguments).run()
}

fn pytest(is_oldest: bool, package: &Path) -> Result<Command> {
    let (python, frameworks) =
        if is_oldest { (oldest_torch_python()?, None) } else { (torch_python()?, Some(frameworks()?)) };
    let path = env::join_paths([package].into_iter().chain(frameworks.as_deref()))?;
    let mut pytest = command(python);
    // PyTorch's threads spin while they wait, which starves the emulator's on a small machine.
    pytest.args(["-m", "pytest"]).env("PYTHONPATH", path).env("OMP_NUM_THREADS", "1");
    Ok(pytest)
}
