//! Finds, or installs into the user's cache, the tools that the Rust toolchain lacks.

use crate::{
    cache,
    process::{Run, cargo, command, describe, root},
};
use anyhow::{Context, Result, ensure};
use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// A program of the CUDA toolkit, and the conda-forge package that has it.
#[derive(Hash)]
pub struct CudaTool {
    program: &'static str,
    package: &'static str,
    version: &'static str,
}

/// Every driver of CUDA 12 or later loads its cubins. Those of ptxas 13 would need driver 580.
pub const PTXAS: CudaTool = CudaTool { program: "ptxas", package: "cuda-nvcc-tools", version: "12.9.86" };
pub const CUOBJDUMP: CudaTool = CudaTool { program: "cuobjdump", package: "cuda-cuobjdump", version: "12.9.82" };
pub const NVDISASM: CudaTool = CudaTool { program: "nvdisasm", package: "cuda-nvdisasm", version: "12.9.88" };

const CBINDGEN: &str = "cbindgen@0.29.4";
const PYTHON_PACKAGES: &[&str] = &["ruff==0.14.10", "mypy==1.19.1", "maturin==1.12.6"];
const TORCH_PACKAGES: &[&str] = &[
    "python=3.12",
    "pytorch-cpu=2.13",
    "torchvision=0.28=cpu*",
    "transformers=5.17",
    "scikit-learn=1",
    "matplotlib-base=3",
    "pytest=9",
    "pip",
];
/// Installed beside vLLM, without their dependencies.
const FRAMEWORKS: &[&str] =
    &["diffusers==0.44.0", "importlib-metadata==8.*", "sentence-transformers==6.3.0", "timm==1.0.32", "zipp==3.*"];
const OLDEST_TORCH_PACKAGES: &[&str] = &["python=3.10", "pytorch-cpu=2.7.0", "transformers=4.57.1", "pytest=9"];

impl CudaTool {
    /// The pinned version of the program, from the cache or from `PATH`. Another version would make other cubins.
    pub fn path(&self) -> Result<PathBuf> {
        // Conda cannot hold the tools of two CUDA versions in one place.
        let prefix = cache::user_folder()?.join(format!("cuda-{}", PTXAS.version));
        let cached = prefix.join("bin").join(self.program);
        let search = env::var_os("PATH").unwrap_or_default();
        let mut candidates =
            [cached.clone()].into_iter().chain(env::split_paths(&search).map(|d| d.join(self.program)));
        if let Some(path) = candidates.find(|path| self.is_at(path)) {
            return Ok(path);
        }
        install(&prefix, &format!("{}={}", self.package, self.version))?;
        ensure!(self.is_at(&cached), "{} does not run, or is not version {}", cached.display(), self.version);
        Ok(cached)
    }

    fn is_at(&self, path: &Path) -> bool {
        command(path).arg("--version").read().is_ok_and(|text| text.contains(&format!("V{}", self.version)))
    }
}

/// The pinned compiler's release, such as `1.95.0`.
pub fn rust_version() -> Result<String> {
    let text = command("rustc").arg("--version").read()?;
    Ok(text.split_whitespace().nth(1).context("rustc printed no version")?.to_owned())
}

/// The folder that holds the source of `core`.
pub fn rust_library() -> Result<PathBuf> {
    let version = rust_version()?;
    let library = |prefix: &Path| prefix.join("lib/rustlib/src/rust/library");
    let in_toolchain = library(Path::new(command("rustc").args(["--print", "sysroot"]).read()?.trim()));
    if in_toolchain.exists() {
        return Ok(in_toolchain);
    }
    let installed = cache::files_under(&prefix()?.join("conda-meta")).unwrap_or_default();
    if !installed.iter().any(|record| record.to_string_lossy().contains(&format!("rust-src-{version}-"))) {
        if command("rustup").args(["component", "add", "rust-src"]).diagnostics().is_ok() && in_toolchain.exists() {
            return Ok(in_toolchain);
        }
        install(&prefix()?, &format!("rust-src={version}")).context("`rustup component add rust-src` failed too")?;
    }
    Ok(library(&prefix()?))
}

/// A program from the cached Python environment.
pub fn python_tool(name: &str) -> Result<PathBuf> {
    let _lock = cache::lock(&cache::user_folder()?)?;
    let venv = cache::user_folder()?.join("venv");
    cache::ensure(&venv, PYTHON_PACKAGES, || {
        command("python3").args(["-m", "venv", "--clear"]).arg(&venv).run()?;
        command(venv.join("bin/pip")).args(["install", "--quiet"]).args(PYTHON_PACKAGES).run()
    })?;
    Ok(venv.join("bin").join(name))
}

/// The generator of the C header. As a dependency of xtask, every build of the workspace would compile it.
pub fn cbindgen() -> Result<PathBuf> {
    let _lock = cache::lock(&cache::user_folder()?)?;
    let prefix = cache::user_folder()?.join("cbindgen");
    let mut install = cargo("install --quiet --locked --debug --force --root");
    cache::ensure(&prefix, CBINDGEN, || install.arg(&prefix).arg(CBINDGEN).env("CARGO_PROFILE_DEV_DEBUG", "0").run())?;
    Ok(prefix.join("bin/cbindgen"))
}

/// The interpreter of the cached environment that has PyTorch and pytest, but not this project.
pub fn torch_python() -> Result<PathBuf> {
    Ok(environment("torch", TORCH_PACKAGES)?.join("bin/python"))
}

/// A folder for that interpreter's `PYTHONPATH`, with the frameworks that the package is tested in.
pub fn frameworks() -> Result<PathBuf> {
    let (python, script) = (torch_python()?, root().join("bench/vllm_site.py"));
    let _lock = cache::lock(&cache::user_folder()?)?;
    let folder = cache::user_folder()?.join("frameworks");
    cache::ensure(&folder, (FRAMEWORKS, fs::read(&script)?), || {
        cache::empty(&folder)?;
        command(&python).arg(&script).arg(&folder).run()?;
        let pip = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"];
        command(&python).args(pip).arg(&folder).args(FRAMEWORKS).run()
    })?;
    Ok(folder)
}

/// As [`torch_python`], with the oldest versions that the package supports.
pub fn oldest_torch_python() -> Result<PathBuf> {
    Ok(environment("oldest-torch", OLDEST_TORCH_PACKAGES)?.join("bin/python"))
}

/// A root folder that holds the libraries of glibc 2 in this minor version, to link against.
pub fn glibc(minor: u32) -> Result<PathBuf> {
    let prefix = environment("glibc", &[&format!("sysroot_linux-64=2.{minor}")])?;
    Ok(prefix.join("x86_64-conda-linux-gnu/sysroot"))
}

fn environment(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let _lock = cache::lock(&cache::user_folder()?)?;
    let prefix = cache::user_folder()?.join(name);
    cache::ensure(&prefix, packages, || micromamba(&prefix, packages))?;
    Ok(prefix)
}

fn prefix() -> Result<PathBuf> {
    Ok(cache::user_folder()?.join("tools"))
}

fn install(prefix: &Path, package: &str) -> Result<()> {
    let _lock = cache::lock(&cache::user_folder()?)?;
    micromamba(prefix, &[package])
}

fn micromamba(prefix: &Path, packages: &[&str]) -> Result<()> {
    let mut micromamba = command("micromamba");
    micromamba.arg(if prefix.join("conda-meta").exists() { "install" } else { "create" });
    micromamba.args(["--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    micromamba.arg(prefix).args(packages);
    ensure!(
        command("micromamba").arg("--version").read().is_ok(),
        "{packages:?} must be installed. Install micromamba, or run this with conda in its place:\n    {}",
        describe(&micromamba)
    );
    micromamba.run()
}
