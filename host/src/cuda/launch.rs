//! Queues work on a CUDA stream. Nothing here allocates, once the kernel is loaded.

use super::context::Current;
use super::driver::{LaunchAttribute, LaunchConfig, TensorMap, call};
use crate::queue::{DryRun, Queue};
use crate::raw::Stream;
use crate::{Error, Result};
use ferroflash_emulator::TensorMapSpec;
use ferroflash_kernels::variants::Kernel;
use std::ffi::{c_uint, c_void};
use std::ptr;

/// A member of `CUlaunchAttributeID`.
const PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;
/// The first CUDA version whose graphs can hold such a launch.
const CAPTURES_EARLY_LAUNCHES: u32 = 12_030;
// Members of the `CUtensorMap…` enums.
const INTERLEAVE_NONE: c_uint = 0;
const SWIZZLE_128B: c_uint = 3;
const L2_PROMOTION_128B: c_uint = 2;
const FILL_WITH_ZEROS: c_uint = 0;

impl Current {
    /// Copies from the device after the work of `stream`, and waits for that.
    ///
    /// # Safety
    /// The stream is usable in this context, which can read so many numbers at `address`.
    pub unsafe fn read(&self, address: u64, into: &mut [i32], stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the source, and the copy has ended when this returns.
        unsafe {
            call!(
                self.driver,
                cuMemcpyDtoHAsync_v2(into.as_mut_ptr().cast(), address, size_of_val(into), stream.as_raw())
            )?;
            call!(self.driver, cuStreamSynchronize(stream.as_raw()))
        }
    }

    pub fn tensor_map(&self, spec: &TensorMapSpec) -> Result<[u64; 16]> {
        // A copy only moves bits, so the unsigned `CUtensorMapDataType` of each size serves every type.
        let data_type = match spec.element_bytes {
            1 => 0,
            2 => 1,
            4 => 2,
            8 => 4,
            bytes => return Err(Error::invalid("a tensor map's element size", bytes, "1, 2, 4 or 8")),
        };
        let (mut map, element_strides) = (TensorMap([0; 16]), [1; 5]);
        // SAFETY: the arrays have room for the highest rank that the driver accepts; it does not follow the address.
        unsafe {
            call!(
                self.driver,
                cuTensorMapEncodeTiled(
                    &mut map,
                    data_type,
                    spec.rank,
                    spec.address as *mut c_void,
                    spec.dims.as_ptr(),
                    spec.strides.as_ptr(),
                    spec.box_dims.as_ptr(),
                    element_strides.as_ptr(),
                    INTERLEAVE_NONE,
                    SWIZZLE_128B,
                    L2_PROMOTION_128B,
                    FILL_WITH_ZEROS,
                )
            )
        }?;
        Ok(map.0)
    }
}

/// Puts work on a stream.
pub(crate) struct Launcher {
    current: Current,
    stream: Stream,
}

impl Launcher {
    /// # Safety
    /// `stream` must be usable in this context, and the memory that the work touches must stay valid until it has
    /// run. Each launch must get its kernel's own parameter struct.
    pub unsafe fn new(current: Current, stream: Stream) -> Self {
        Self { current, stream }
    }

    fn start<P: Copy>(
        &self,
        kernel: &'static Kernel,
        grid: u32,
        params: &P,
        attributes: &[LaunchAttribute],
    ) -> Result<()> {
        if grid == 0 {
            return Ok(());
        }
        let function = self.current.function(kernel)?;
        let config = LaunchConfig {
            grid: [grid, 1, 1],
            block: [kernel.threads, 1, 1],
            shared_bytes: kernel.shared_bytes,
            stream: self.stream.as_raw(),
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as c_uint,
        };
        let mut arguments = [ptr::from_ref(params).cast_mut().cast()];
        // SAFETY: the kernel has one parameter, which the driver copies now. `new`'s contract covers the rest.
        unsafe {
            call!(self.current.driver, cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), ptr::null_mut()))
        }
    }
}

impl Queue for Launcher {
    fn tensor_map(&mut self, spec: &TensorMapSpec) -> Result<[u64; 16]> {
        self.current.tensor_map(spec)
    }

    fn zero(&mut self, address: u64, words: usize) -> Result<()> {
        if words == 0 {
            return Ok(());
        }
        // SAFETY: the maker of this launcher vouched for the stream and the memory.
        unsafe { call!(self.current.driver, cuMemsetD32Async(address, 0, words, self.stream.as_raw())) }
    }

    fn launch<P: Copy>(&mut self, kernel: &'static Kernel, grid: u32, params: &P) -> Result<()> {
        self.start(kernel, grid, params, &[])
    }

    fn launch_early<P: Copy>(&mut self, kernel: &'static Kernel, grid: u32, params: &P) -> Result<()> {
        let mut early = [LaunchAttribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, padding: 0, value: [0; 16] }];
        early[0].value[0] = 1;
        self.start(
            kernel,
            grid,
            params,
            if self.current.driver.version >= CAPTURES_EARLY_LAUNCHES { &early } else { &[] },
        )
    }
}

/// Loads the kernels that it is asked to launch, and does nothing else.
pub(crate) fn preloader(current: Current) -> impl Queue {
    DryRun(move |kernel, _| current.function(kernel).map(drop))
}
