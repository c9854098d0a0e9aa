//! Runs the binary as a user would. No test here uses a GPU.

mod backward;
mod caches;
mod cases;
mod commands;
mod files;
mod fp8;
mod layers;
mod masks;
mod merge;
mod release;
mod serving;
mod studies;

use serde_json::Value;
use std::path::Path;
use std::process::Command;

struct Finished {
    status: i32,
    stdout: String,
    stderr: String,
}

/// Runs `ferroflash` in `folder`, with any GPU hidden.
fn ferroflash_in(folder: &Path, arguments: &str) -> Finished {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferroflash"));
    command.args(arguments.split_whitespace()).current_dir(folder).env("CUDA_VISIBLE_DEVICES", "-1");
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Finished { status: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

fn ferroflash(arguments: &str) -> Finished {
    ferroflash_in(Path::new("."), arguments)
}

impl Finished {
    /// Asserts the exit status, and that stderr has each of the phrases.
    #[track_caller]
    fn expect(self, status: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.status, status, "{}{}", self.stdout, self.stderr);
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "no {phrase:?} in: {}", self.stderr);
        }
        self
    }

    /// All of stdout, as one object.
    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}
