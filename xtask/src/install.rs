//! `check-install`: does the project work for someone who has only its git URL, or its packages?

use crate::{
    cache, kernels, pip,
    process::{Run, cargo, command, root, target},
    shipped, wheel,
};
use anyhow::{Result, ensure};
use std::{
    env::consts::{DLL_PREFIX, DLL_SUFFIX},
    fs,
    path::Path,
    process::Command,
};

/// The wheel's limit, less the 2 MB that the rest of it takes.
const EMBEDDED_LIMIT: u64 = wheel::SIZE_LIMIT - 2_000_000;

/// The library and the crates that it needs.
const PACKAGES: [&str; 3] = ["ferroflash-emulator", "ferroflash-kernels", "ferroflash"];
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run(only_python: bool) -> Result<()> {
    let embedded = cache::bytes_under(&kernels::embedded_folder())?;
    ensure!(embedded < EMBEDDED_LIMIT, "the embedded kernels take {embedded} bytes; the limit is {EMBEDDED_LIMIT}");
    println!("The embedded kernels take {embedded} bytes");

    // Outside the checkout, so that its workspace, patches and cargo configuration do not apply.
    let folder = cache::user_folder()?.join("check-install");
    let _lock = cache::lock(&folder)?;
    let scratch = folder.join("scratch");
    cache::empty(&scratch)?;
    let repository = scratch.join("repository");
    snapshot(&repository)?;
    let url = format!("file://{}", repository.display());

    pip::check(&scratch, &url)?;
    if !only_python {
        check_crates(&scratch, &repository, &url)?;
    }
    Ok(fs::remove_dir_all(scratch)?)
}

fn check_crates(scratch: &Path, repository: &Path, url: &str) -> Result<()> {
    let install = format!("{} install --locked ferroflash-cli --root . --git", unoptimised("ferroflash-cli"));
    cargo_in(scratch, &install).arg(url).run()?;
    command(scratch.join("bin/ferroflash")).current_dir(scratch).args(["run", "--seqlen", "64"]).run()?;
    shipped::check(&scratch.join("bin/ferroflash"))?;

    consume(&scratch.join("from-git"), &format!("ferroflash = {{ git = {url:?} }}\n"))?;

    cargo_in(repository, "package --no-verify").args(PACKAGES.map(|name| format!("--package={name}"))).run()?;
    let mut dependency = format!("ferroflash = \"{VERSION}\"\n\n[patch.crates-io]\n");
    for name in PACKAGES {
        let archive = target().join(format!("package/{name}-{VERSION}.crate"));
        // Packages have fixed timestamps, with which cargo would take new sources for the last run's.
        command("tar").current_dir(scratch).args(["-x", "-z", "-m", "-f"]).arg(archive).run()?;
        dependency += &format!("{name} = {{ path = \"../{name}-{VERSION}\" }}\n");
    }
    consume(&scratch.join("from-package"), &dependency)
}

/// Shares the workspace's build folder, where the third-party crates are already compiled. Optimising our own once more
/// for each source would take minutes.
fn cargo_in(folder: &Path, arguments: &str) -> Command {
    let mut cargo = cargo("");
    cargo.args(PACKAGES.map(unoptimised));
    cargo.args(arguments.split_whitespace());
    cargo.current_dir(folder).env("CARGO_TARGET_DIR", target());
    cargo
}

/// An option that must come before the subcommand: one after it replaces all those before.
fn unoptimised(package: &str) -> String {
    format!("--config=profile.release.package.{package}.opt-level=0")
}

/// Commits the working tree, less its ignored files, to a new repository.
fn snapshot(repository: &Path) -> Result<()> {
    let files = command("git").args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]).read()?;
    for file in files.split('\0').filter(|file| root().join(file).is_file()) {
        cache::copy_file(&root().join(file), &repository.join(file))?;
    }
    for arguments in ["init", "add --all", "commit --no-gpg-sign --message=Snapshot"] {
        let mut git = command("git");
        // With a fixed date the same files make the same commit, which cargo need not build again.
        for role in ["AUTHOR", "COMMITTER"] {
            let fields = [("NAME", "xtask"), ("EMAIL", "xtask@example.invalid"), ("DATE", "2025-01-01T00:00:00Z")];
            git.envs(fields.map(|(field, value)| (format!("GIT_{role}_{field}"), value)));
        }
        git.current_dir(repository).args(arguments.split(' ')).diagnostics()?;
    }
    Ok(())
}

/// Builds and runs `xtask/consumer` with this dependency, and checks its binaries.
fn consume(folder: &Path, dependency: &str) -> Result<()> {
    for source in ["lib.rs", "main.rs"] {
        cache::copy_file(&root().join("xtask/consumer").join(source), &folder.join("src").join(source))?;
    }
    // The workspace's versions of the third-party crates.
    cache::copy_file(&root().join("Cargo.lock"), &folder.join("Cargo.lock"))?;
    let manifest = "[workspace]\n\n[package]\nname = \"consumer\"\nedition = \"2024\"\n\n\
                    [lib]\ncrate-type = [\"cdylib\", \"rlib\"]\n\n[dependencies]\n";
    fs::write(folder.join("Cargo.toml"), format!("{manifest}{dependency}"))?;
    cargo_in(folder, "build --release").run()?;

    let built = target().join("release");
    command(built.join("consumer")).current_dir(folder).run()?;
    shipped::check(&built.join("consumer"))?;
    shipped::check(&built.join(format!("{DLL_PREFIX}consumer{DLL_SUFFIX}")))
}
