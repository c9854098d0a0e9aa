//! What a plan needs from a device.

use crate::Result;
use ferroflash_emulator::TensorMapSpec;
use ferroflash_kernels::variants::{Family, Kernel};

/// An ordered stream of work. Whoever makes one vouches for the memory that the work touches.
pub(crate) trait Queue {
    /// Encodes a TMA descriptor for this device.
    fn tensor_map(&mut self, spec: &TensorMapSpec) -> Result<[u64; 16]>;

    /// Clears `words` 32-bit words.
    fn zero(&mut self, address: u64, words: usize) -> Result<()>;

    /// Runs `grid` CTAs. `params` is the kernel's parameter struct. An empty grid is valid.
    fn launch<P: Copy>(&mut self, kernel: &'static Kernel, grid: u32, params: &P) -> Result<()>;

    /// As [`Queue::launch`], for a kernel that waits for the one before it by itself, and so may start sooner.
    fn launch_early<P: Copy>(&mut self, kernel: &'static Kernel, grid: u32, params: &P) -> Result<()> {
        self.launch(kernel, grid, params)
    }

    /// [`Queue::launch_early`] if the kernel is Hopper's, and otherwise [`Queue::launch`].
    fn launch_promptly<P: Copy>(&mut self, kernel: &'static Kernel, grid: u32, params: &P) -> Result<()> {
        match kernel.family {
            Family::Sm90 => self.launch_early(kernel, grid, params),
            Family::Sm80 => self.launch(kernel, grid, params),
        }
    }
}

/// Runs nothing, and calls the function with the kernel and the grid of each launch.
pub(crate) struct DryRun<F: FnMut(&'static Kernel, u32) -> Result<()>>(pub F);

impl<F: FnMut(&'static Kernel, u32) -> Result<()>> Queue for DryRun<F> {
    fn tensor_map(&mut self, _: &TensorMapSpec) -> Result<[u64; 16]> {
        Ok([0; 16])
    }

    fn zero(&mut self, _: u64, _: usize) -> Result<()> {
        Ok(())
    }

    fn launch<P: Copy>(&mut self, kernel: &'static Kernel, grid: u32, _: &P) -> Result<()> {
        self.0(kernel, grid)
    }
}
