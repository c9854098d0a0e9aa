//! Runs each test once on the emulator and once on the GPU, as `emulator::NAME` and `gpu::NAME`.

use anyhow::{Result, anyhow};
use ferroflash::{Arch, Device, Softmax};
use libtest_mimic::{Arguments, Trial};
use std::{
    env,
    process::ExitCode,
    sync::{Arc, LazyLock, PoisonError, RwLock},
};

/// The kernels under test: each family with each mode.
const FAMILIES: [Arch; 2] = [Arch::Sm80, Arch::Sm90];
const MODES: [Softmax; 4] = [Softmax::Vector, Softmax::Tensor, Softmax::TensorFull, Softmax::Auto];

/// A kernel family and a softmax mode.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub arch: Arch,
    pub softmax: Softmax,
}

impl Config {
    /// Each mode of a family.
    pub fn all_of(arch: Arch) -> [Self; 4] {
        MODES.map(|softmax| Self { arch, softmax })
    }

    /// Whether this mode stands for its family in the tests of what all modes share: addressing and launching.
    pub fn stands_for_family(self) -> bool {
        self.softmax == Softmax::Tensor
    }

    /// `auto` mostly runs another mode's kernels, so it gets a lighter pass.
    pub fn is_auto(self) -> bool {
        self.softmax == Softmax::Auto
    }
}

/// One device, and so one context and one stream, for all threads.
static GPU: LazyLock<ferroflash::Result<Device>> = LazyLock::new(|| Device::cuda(0));

/// Held for reading by ordinary GPU tests, and for writing by those that need the GPU to themselves.
static GPU_USERS: RwLock<()> = RwLock::new(());

/// Whether to do less work, for a run under a sanitizer.
pub fn is_light() -> bool {
    env::var_os("FERROFLASH_TEST_LIGHT").is_some()
}

/// The tests of one executable, which sets `harness = false` and returns [`Suite::run`] from `main`.
///
/// A test fails by returning an error or by panicking. Without a GPU, the GPU's tests are reported as ignored.
#[derive(Default)]
pub struct Suite {
    trials: Vec<Trial>,
    /// The configuration whose tests are being added.
    config: Option<Config>,
}

impl Suite {
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `add` for each configuration, and puts the configuration into the names of the tests that it adds.
    pub fn for_each_config(&mut self, add: impl Fn(&mut Self, Config)) {
        for config in FAMILIES.into_iter().flat_map(Config::all_of) {
            self.config = Some(config);
            add(self, config);
        }
        self.config = None;
    }

    /// Adds a test for both devices.
    pub fn add(&mut self, name: &str, test: impl Fn(&Device) -> Result<()> + Send + Sync + 'static) {
        let on_emulator = Arc::new(test);
        let on_gpu = on_emulator.clone();
        self.add_emulator(name, move |device| on_emulator(device));
        self.add_gpu(name, move |device| on_gpu(device));
    }

    /// Adds a test for the emulator only.
    pub fn add_emulator(&mut self, name: &str, test: impl FnOnce(&Device) -> Result<()> + Send + 'static) {
        self.trials.push(trial(self.name("emulator", name), move || test(&Device::emulator())));
    }

    /// Adds a test for the GPU only.
    pub fn add_gpu(&mut self, name: &str, test: impl FnOnce(&Device) -> Result<()> + Send + 'static) {
        self.add_gpu_under(name, || GPU_USERS.read().unwrap_or_else(PoisonError::into_inner), test);
    }

    /// Adds a test during which no other test of this executable uses the GPU.
    pub fn add_gpu_alone(&mut self, name: &str, test: impl FnOnce(&Device) -> Result<()> + Send + 'static) {
        self.add_gpu_under(name, || GPU_USERS.write().unwrap_or_else(PoisonError::into_inner), test);
    }

    /// Adds a test for a GPU of compute capability 9.0, which is ignored on any other.
    pub fn add_hopper(&mut self, name: &str, test: impl FnOnce(&Device) -> Result<()> + Send + 'static) {
        self.add_gpu(name, test);
        if GPU.as_ref().is_ok_and(|gpu| gpu.limits().compute_capability != (9, 0)) {
            let ignored = self.trials.pop().map(|trial| trial.with_ignored_flag(true));
            self.trials.extend(ignored);
        }
    }

    /// Runs the tests that the command line selects. It takes the arguments of Rust's own test harness.
    pub fn run(self) -> ExitCode {
        libtest_mimic::run(&Arguments::from_args(), self.trials).exit_code()
    }

    fn name(&self, device: &str, test: &str) -> String {
        match self.config {
            Some(Config { arch, softmax }) => format!("{device}::{arch}::{softmax}::{test}"),
            None => format!("{device}::{test}"),
        }
    }

    fn add_gpu_under<Guard: 'static>(
        &mut self,
        name: &str,
        lock: fn() -> Guard,
        test: impl FnOnce(&Device) -> Result<()> + Send + 'static,
    ) {
        let ignored = match &*GPU {
            Ok(gpu) => self.config.is_some_and(|c| c.arch == Arch::Sm90 && gpu.limits().compute_capability != (9, 0)),
            Err(_) => env::var_os("FERROFLASH_REQUIRE_GPU").is_none(),
        };
        let run = move || {
            let device = GPU.as_ref().map_err(|error| anyhow!("this test needs a GPU: {error}"))?;
            let _guard = lock();
            test(device)
        };
        self.trials.push(trial(self.name("gpu", name), run).with_ignored_flag(ignored));
    }
}

fn trial(name: String, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, move || test().map_err(|error| format!("{error:#}").into()))
}
