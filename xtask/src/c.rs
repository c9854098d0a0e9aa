//! The C interface: its header, its library, and the programs that test them.

use crate::{
    cache,
    process::{Run, cargo, command, root, target},
    shipped,
    tools::cbindgen,
};
use anyhow::{Result, ensure};
use std::{fs, path::Path};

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

    let mut tests = cache::files_under(&root().join("c/tests"))?;
    tests.retain(|file| file.extension().is_some_and(|extension| extension == "c"));
    let example = vec![root().join("c/examples/minimal.cpp")];
    for (compiler, standard, sources, name) in [("cc", "c99", tests, "test"), ("c++", "c++11", example, "example")] {
        let mut compile = command(compiler);
        compile.arg(format!("-std={standard}")).args(["-O1", "-Wall", "-Wextra", "-pedantic", "-Werror"]);
        compile.arg("-Ic/include").args(sources).arg(folder.join(LIBRARY)).args(["-ldl", "-lm", "-Wl,-rpath,$ORIGIN"]);
        compile.arg("-o").arg(folder.join(name)).diagnostics()?;
    }
    Ok(())
}

pub fn test() -> Result<()> {
    let folder = target().join("c");
    build(&folder)?;
    command(folder.join("example")).run()?;
    ["emulator", "gpu"].into_iter().try_for_each(|device| command(folder.join("test")).arg(device).run())
}
