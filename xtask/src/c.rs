//! The C interface: its header, its library, and the programs that test them.

use crate::{
    cache,
    process::{Run, cargo, command, root, target},
    shipped,
    tools::cbindgen,
};
use anyhow::{Result, ensure};
use std::{
    fs,
    path::{Path, PathBuf},
};

const HEADER: &str = "c/include/ferroflash.h";
const LIBRARY: &str = "libferroflash.so";

fn generated_header() -> Result<String> {
    command(cbindgen()?).args(["--quiet", "--config", "c/cbindgen.toml", "c/src/lib.rs"]).read()
}

pub fn write_header() -> Result<()> {
    Ok(fs::write(root().join(HEADER), generated_header()?)?)
}

/// Fails if the header is stale, or if a struct has padding, in which a later field could not be told from junk.
pub fn check_header() -> Result<()> {
    let is_fresh = fs::read_to_string(root().join(HEADER))? == generated_header()?;
    ensure!(is_fresh, "{HEADER} is stale; run `cargo xtask c-header`");
    command("cc").args(["-std=c99", "-fsyntax-only", "-Wpadded", "-Werror", HEADER]).run()
}

/// Puts the library, `test` and `example` into `folder`. The programs find the library beside them.
pub fn build(folder: &Path) -> Result<()> {
    // Beside the Python module it gets the features of the workspace's build, and so reuses the compiled kernels.
    cargo("build --package ferroflash-c --package ferroflash-python --release --locked").run()?;
    cache::empty(folder)?;
    cache::copy_file(&target().join("release").join(LIBRARY), &folder.join(LIBRARY))?;
    shipped::check(&folder.join(LIBRARY))?;
    command("strip").arg(folder.join(LIBRARY)).diagnostics()?;

    compile("cc", &["-std=c99", "-Ic/include"], &test_sources()?, folder, "test")?;
    compile("c++", &["-std=c++11", "-Ic/include"], &[root().join("c/examples/minimal.cpp")], folder, "example")
}

fn test_sources() -> Result<Vec<PathBuf>> {
    let mut sources = cache::files_under(&root().join("c/tests"))?;
    sources.retain(|file| file.extension().is_some_and(|extension| extension == "c"));
    Ok(sources)
}

/// Builds the program `name` in `folder`, against the library there.
fn compile(compiler: &str, flags: &[&str], sources: &[PathBuf], folder: &Path, name: &str) -> Result<()> {
    let mut compile = command(compiler);
    compile.args(flags).args(["-O1", "-Wall", "-Wextra", "-pedantic", "-Werror"]);
    compile.args(sources).arg(folder.join(LIBRARY)).args(["-ldl", "-lm", "-Wl,-rpath,$ORIGIN"]);
    compile.arg("-o").arg(folder.join(name)).diagnostics().map(drop)
}

pub fn test() -> Result<()> {
    let folder = target().join("c");
    build(&folder)?;
    // With the released header, the tests stand for a program that was compiled then and has not been rebuilt.
    let released = ["-std=c99", "-Ic/tests/release", "-DRELEASED_HEADER"];
    compile("cc", &released, &test_sources()?, &folder, "test-release")?;
    command(folder.join("example")).run()?;
    for program in ["test", "test-release"] {
        ["emulator", "gpu"].into_iter().try_for_each(|device| command(folder.join(program)).arg(device).run())?;
    }
    Ok(())
}
