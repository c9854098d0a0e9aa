//! `bundle`: a folder that tests and times a GPU on a machine without a Rust toolchain.

use crate::{
    c, cache, kernels,
    process::{Run, cargo, command, root, target},
    tools::torch_python,
    wheel,
};
use anyhow::{Context, Result};
use serde_json::Value;
use std::{fs, path::Path};

pub fn run(experiments: bool) -> Result<()> {
    kernels::build(&kernels::Options { experiments, ..Default::default() })?;
    // The whole workspace, so that the features, and with them the compiled crates, are those of `xtask test`.
    let mut build = cargo("build --workspace --release --locked --bin ferroflash --examples");
    for source in fs::read_dir(root().join("tests/tests"))? {
        build.arg("--test").arg(source?.path().file_stem().context("a test has no name")?);
    }
    if experiments {
        build.arg("--features=ferroflash/experiments").env("FERROFLASH_EXTRA_KERNELS", kernels::extra_folder());
    }
    let messages = build.arg("--message-format=json-render-diagnostics").read()?;

    let bundle = target().join("bundle");
    cache::empty(&bundle)?;
    for line in messages.lines() {
        let message: Value = serde_json::from_str(line)?;
        let (Some(executable), Some(name)) = (message["executable"].as_str(), message["target"]["name"].as_str())
        else {
            continue;
        };
        let folder = match message["target"]["kind"][0].as_str() {
            Some("test") => "tests",
            Some("example") => "examples",
            _ if name == "ferroflash" => "",
            _ => continue,
        };
        let copy = bundle.join(folder).join(name);
        cache::copy_file(Path::new(executable), &copy)?;
        command("strip").arg(copy).diagnostics()?;
    }
    c::build(&bundle.join("c"))?;
    let wheel = wheel::build()?.file;
    cache::copy_file(&wheel, &bundle.join(wheel.file_name().context("the wheel has no name")?))?;
    // The other machine may have no network, and pytest is pure Python.
    let pip = ["-m", "pip", "install", "--quiet", "--no-compile", "pytest==9.*", "--target"];
    command(torch_python()?).args(pip).arg(bundle.join("python/site")).run()?;
    let folders = [cache::files_under(&root().join("bench"))?, cache::files_under(&root().join("python/tests"))?];
    for file in folders.concat() {
        if file.extension().is_some_and(|extension| extension == "py" || extension == "json") {
            cache::copy_file(&file, &bundle.join(file.strip_prefix(root())?))?;
        }
    }
    cache::copy_file(&root().join("scripts/page.txt"), &bundle.join("scripts/page.txt"))?;
    cache::copy_file(&root().join("xtask/run-bundle"), &bundle.join("run"))?;
    println!("{}: {:.1} MB", bundle.display(), cache::bytes_under(&bundle)? as f64 / 1e6);
    Ok(())
}
