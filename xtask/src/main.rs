//! The workspace's automation, run as `cargo xtask`. See docs/development.md.

mod bundle;
mod c;
mod cache;
mod candle;
mod install;
mod kernels;
mod linkage;
mod lint;
mod pip;
mod process;
mod shipped;
mod test;
mod tools;
mod wheel;

use anyhow::{Context, Result, bail, ensure};
use pico_args::Arguments;
use std::process::ExitCode;

const USAGE: &str = "\
usage: cargo xtask COMMAND

  build-ptx             compile the kernels, check them and write their images
      --check           write nothing; fail unless the images match the source
      --quick           assemble only the changed kernels, and a sample of the others
      --only SUBSTRING  only the kernels whose names contain SUBSTRING
      --experiments     also the experimental kernels, into target/kernels-extra
  sass NAME             print a kernel's machine code
  lint                  rustfmt, clippy, rustdoc, ruff, mypy, and whether the C header is fresh
  test                  build the kernels and run every test
  pytest [ARGUMENTS]    only the Python tests
      --oldest          with the oldest Python, PyTorch and transformers that the package supports
  test-c                only the C interface's programs, built in target/c
  c-header              write c/include/ferroflash.h
  test-candle           lint and test the candle adapter, on the CPU
  wheel                 build and check the Python package, in target/wheel
  bundle                write target/bundle, which tests a GPU without a Rust toolchain
      --experiments     with the experimental kernels
  check-install         install and use the committed code from outside the checkout
      --python          only the Python package";

fn main() -> ExitCode {
    match dispatch(Arguments::from_env()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn dispatch(mut args: Arguments) -> Result<()> {
    if args.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return Ok(());
    }
    let task: Box<dyn FnOnce() -> Result<()>> = match args.subcommand()?.as_deref() {
        Some("build-ptx") => {
            let (check, quick) = (args.contains("--check"), args.contains("--quick"));
            let only: Option<String> = args.opt_value_from_str("--only")?;
            let options = kernels::Options {
                check,
                quick,
                later_gpus: !check && !quick && only.is_none(),
                only,
                experiments: args.contains("--experiments"),
            };
            Box::new(move || kernels::build(&options))
        }
        Some("sass") => {
            let name: String = args.opt_free_from_str()?.context("sass needs a kernel's name")?;
            Box::new(move || kernels::print_sass(&name))
        }
        Some("lint") => Box::new(lint::run),
        Some("test") => Box::new(test::run),
        Some("pytest") => return test::python(args.contains("--oldest"), &args.finish()),
        Some("test-c") => Box::new(c::test),
        Some("c-header") => Box::new(c::write_header),
        Some("test-candle") => Box::new(candle::run),
        Some("wheel") => Box::new(|| wheel::build().map(drop)),
        Some("bundle") => {
            let experiments = args.contains("--experiments");
            Box::new(move || bundle::run(experiments))
        }
        Some("check-install") => {
            let only_python = args.contains("--python");
            Box::new(move || install::run(only_python))
        }
        Some(other) => bail!("unknown command `{other}`\n\n{USAGE}"),
        None => bail!("no command given\n\n{USAGE}"),
    };
    let unused = args.finish();
    ensure!(unused.is_empty(), "unexpected arguments {unused:?}\n\n{USAGE}");
    task()
}
