//! Launches single kernels, for the tests that compare the emulator with the hardware. Not a stable interface.

use crate::queue::Queue;
use crate::raw::Backend;
use crate::{Device, Result, Tensor, cuda, emulated};
use ferroflash_emulator::TensorMapSpec;
use ferroflash_kernels::variants::Kernel;

pub use crate::cuda::Image;

/// Encodes a TMA descriptor for `device`.
pub fn tensor_map(device: &Device, spec: &TensorMapSpec) -> Result<[u64; 16]> {
    match &device.engine().backend {
        Backend::Cuda(gpu) => gpu.enter_primary()?.tensor_map(spec),
        Backend::Emulator(_) => emulated::tensor_map(spec),
    }
}

/// Lets [`launch`] run a kernel that the library does not embed.
///
/// # Safety
/// Those of `images` that bear the kernel's name must be `cargo xtask build-ptx`'s output for it.
pub unsafe fn load(device: &Device, kernel: &'static Kernel, images: &[Image]) -> Result<()> {
    match &device.engine().backend {
        Backend::Cuda(gpu) => gpu.enter_primary()?.function_among(images, kernel).map(drop),
        Backend::Emulator(_) => Ok(()),
    }
}

/// Runs `grid` CTAs of a kernel, and waits for them.
///
/// # Safety
/// `P` must be the kernel's parameter struct. The kernel may touch only `memory`: tensors of `device` that nothing
/// else uses meanwhile.
pub unsafe fn launch<P: Copy>(
    device: &Device,
    kernel: &'static Kernel,
    grid: u32,
    params: &P,
    memory: &[&Tensor],
) -> Result<()> {
    match &device.engine().backend {
        Backend::Cuda(gpu) => {
            // SAFETY: the stream belongs to the primary context, and the caller vouches for the rest.
            unsafe { cuda::Launcher::new(gpu.enter_primary()?, device.stream()) }.launch(kernel, grid, params)
        }
        Backend::Emulator(emulator) => {
            let views = memory.iter().map(|tensor| tensor.as_raw());
            let memory = views.map(|view| emulated::region(view.address(), view.span_bytes(), true));
            // SAFETY: the regions are live tensors, which the caller lets the kernel write.
            unsafe { emulated::Launcher::new(emulator, memory) }.launch(kernel, grid, params)
        }
    }?;
    device.synchronize()
}
