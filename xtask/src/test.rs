//! `test`: every test of the workspace, the C interface and the Python package, on freshly built kernels.

use crate::{
    c, kernels,
    process::{Run, cargo, command},
    tools::{oldest_torch_python, torch_python},
    wheel,
};
use anyhow::Result;
use std::{ffi::OsString, path::Path};

/// Runs the C and the Python tests even after an earlier test has failed.
pub fn run() -> Result<()> {
    kernels::build(&kernels::Options::default())?;
    // The emulator is too slow without optimisation.
    let rust = cargo("test --workspace --release --locked --no-fail-fast").run();
    let c = c::test();
    let unpacked = wheel::build()?.unpacked;
    let python = pytest(&torch_python()?, &unpacked, &[]);
    pytest(&oldest_torch_python()?, &unpacked, &["python/tests".into()]).and(python).and(c).and(rust)
}

/// Runs pytest on the contents of a fresh wheel.
pub fn python(is_oldest: bool, arguments: &[OsString]) -> Result<()> {
    let python = if is_oldest { oldest_torch_python() } else { torch_python() };
    pytest(&python?, &wheel::build()?.unpacked, arguments)
}

fn pytest(python: &Path, package: &Path, arguments: &[OsString]) -> Result<()> {
    command(python).args(["-m", "pytest"]).args(arguments).env("PYTHONPATH", package).run()
}
