//! `wheel`: the Python package, as one file for every Python from 3.10 and every PyTorch.

use crate::{
    cache,
    process::{Run, command, target, without_package_variables},
    shipped,
    tools::{glibc, python_tool},
};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;

pub const SIZE_LIMIT: u64 = 15_000_000;
/// The wheel must load with glibc 2 of this minor version, which RHEL 8 has. PyTorch's wheels need it too.
const GLIBC_MINOR: u32 = 28;

pub struct Wheel {
    pub file: PathBuf,
    /// Its contents, for `PYTHONPATH`.
    pub unpacked: PathBuf,
}

/// Builds and checks the wheel, with the workspace's release build of the kernels.
pub fn build() -> Result<Wheel> {
    let folder = target().join("wheel");
    cache::empty(&folder)?;
    let mut maturin = without_package_variables(command(python_tool("maturin")?));
    maturin.args(["build", "--release", "--auditwheel=check", "--out"]).arg(&folder);
    // A symbol gets the newest version in the glibc that it is linked against. These flags reach only the last crate.
    let root = glibc(GLIBC_MINOR)?.display().to_string();
    let flags = [format!("--sysroot={root}"), format!("-L{root}/usr/lib64"), format!("-L{root}/lib64")];
    maturin.arg("--").args(flags.map(|flag| format!("-Clink-arg={flag}"))).run()?;
    let file = cache::files_under(&folder)?.pop().context("maturin wrote no wheel")?;

    let (name, bytes) = (file.file_name().unwrap_or_default().to_string_lossy(), file.metadata()?.len());
    ensure!(bytes < SIZE_LIMIT, "{name} takes {bytes} bytes; the limit is {SIZE_LIMIT}");
    ensure!(is_portable(&name), "{name} is not an abi3 wheel for glibc 2.{GLIBC_MINOR}");
    let unpacked = folder.join("unpacked");
    command("python3").args(["-m", "zipfile", "--extract"]).args([&file, &unpacked]).diagnostics()?;
    shipped::check(&unpacked.join("ferroflash/_native.abi3.so"))?;
    println!("{}: {:.1} MB", file.display(), bytes as f64 / 1e6);
    Ok(Wheel { file, unpacked })
}

fn is_portable(name: &str) -> bool {
    let minor = name.split_once("-abi3-manylinux_2_").and_then(|(_, rest)| rest.split('_').next()?.parse::<u32>().ok());
    minor.is_some_and(|minor| minor <= GLIBC_MINOR)
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_the_tags() {
        let tags = ["abi3-manylinux_2_28", "abi3-manylinux_2_34", "abi3-linux", "cp310-manylinux_2_28"];
        let verdicts = tags.map(|tags| super::is_portable(&format!("ferroflash-0.1.0-cp310-{tags}_x86_64.whl")));
        assert_eq!(verdicts, [true, false, false, false]);
    }
}
