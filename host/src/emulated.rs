//! Launches on the CPU emulator.

use crate::queue::Queue;
use crate::raw::View;
use crate::{Error, Limits, Result};
use ferroflash_emulator::{Launch, Region, TensorMapSpec};
use ferroflash_kernels::variants::Kernel;
use std::{fmt, sync::Arc};

/// The settings of the CPU emulator. It converts into a [`Device`](crate::Device) or an
/// [`Engine`](crate::raw::Engine).
#[derive(Clone)]
#[must_use]
pub struct Emulator {
    pub(crate) limits: Limits,
    seed: u64,
    progress: Arc<dyn Fn(u64, u64) + Send + Sync>,
}

impl Emulator {
    /// [`Limits::EMULATOR`] and seed 0.
    pub fn new() -> Self {
        Self { limits: Limits::EMULATOR, seed: 0, progress: Arc::new(|_, _| ()) }
    }

    /// Plans as for a GPU with these limits.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Chooses the order in which warps run. A correct kernel gives the same bits in every order.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Calls `progress(CTAs done, CTAs in all)` from the worker threads during each launch.
    pub fn progress(self, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(progress), ..self }
    }
}

impl Default for Emulator {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Emulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emulator").field("limits", &self.limits).field("seed", &self.seed).finish_non_exhaustive()
    }
}

pub(crate) fn region(address: u64, bytes: u64, writable: bool) -> Region {
    Region { address, bytes, writable }
}

/// That of a view, and whether it is written.
pub(crate) fn region_of((view, writable): (View, bool)) -> Region {
    region(view.address(), view.span_bytes(), writable)
}

pub(crate) fn tensor_map(spec: &TensorMapSpec) -> Result<[u64; 16]> {
    spec.encode().map_err(|fault| stopped("a tensor map", fault))
}

fn stopped(what: &'static str, fault: impl fmt::Display) -> Error {
    Error::Emulator { what, fault: fault.to_string() }
}

/// Runs each piece of work at once, and refuses any access outside its regions.
pub(crate) struct Launcher<'a> {
    emulator: &'a Emulator,
    memory: Vec<Region>,
}

impl<'a> Launcher<'a> {
    /// # Safety
    /// While this lives, whatever its work touches of `memory` must be valid and not written by anything else, nor
    /// read where it is writable. Each launch must get its kernel's own parameter struct.
    pub unsafe fn new(emulator: &'a Emulator, memory: impl Iterator<Item = Region>) -> Self {
        Self { emulator, memory: memory.filter(|region| region.bytes > 0).collect() }
    }
}

impl Queue for Launcher<'_> {
    fn tensor_map(&mut self, spec: &TensorMapSpec) -> Result<[u64; 16]> {
        tensor_map(spec)
    }

    fn zero(&mut self, address: u64, words: usize) -> Result<()> {
        let bytes = words * size_of::<u32>();
        if bytes == 0 {
            return Ok(());
        }
        let holds =
            |region: &Region| region.address <= address && address + bytes as u64 <= region.address + region.bytes;
        if !self.memory.iter().any(|region| region.writable && holds(region)) {
            return Err(stopped("a memset", format_args!("{bytes} bytes at {address:#x} are not writable")));
        }
        // SAFETY: the bytes lie in a writable region, for which the maker of this launcher vouched.
        unsafe { (address as *mut u8).write_bytes(0, bytes) };
        Ok(())
    }

    fn launch<P: Copy>(&mut self, kernel: &'static Kernel, grid: u32, params: &P) -> Result<()> {
        if grid == 0 {
            return Ok(());
        }
        let emulate = kernel.emulate.ok_or_else(|| Error::unsupported("the emulator in", kernel.name, "a GPU"))?;
        let launch = Launch {
            grid,
            threads: kernel.threads,
            shared_bytes: kernel.shared_bytes,
            seed: self.emulator.seed,
            memory: &self.memory,
            progress: Some(&|done, total| (self.emulator.progress)(done.into(), total.into())),
        };
        let params = std::ptr::from_ref(params) as usize;
        // SAFETY: `params` outlives the launch and is only read. `new`'s contract covers its type and the regions.
        unsafe { ferroflash_emulator::launch(&launch, &|| emulate(params as *const u8)) }
            .map_err(|fault| stopped(kernel.name, fault))
    }
}
