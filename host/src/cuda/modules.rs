//! Loads the embedded kernels, once per context.

use super::context::Current;
use super::driver::{self, Handle, call};
use super::images::{IMAGES, Image, find};
use crate::{Error, Result};
use ferroflash_kernels::variants::Kernel;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError, RwLock};

/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
const MAX_DYNAMIC_SHARED_BYTES: c_uint = 8;
/// `CU_JIT_ERROR_LOG_BUFFER` and `CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES`.
const ERROR_LOG: [c_uint; 2] = [5, 6];

/// The `CUfunction` of each context id and kernel name. Modules live as long as their context.
static FUNCTIONS: RwLock<BTreeMap<(u64, &str), usize>> = RwLock::new(BTreeMap::new());
/// Held while loading, so that a kernel loads once and launches of other kernels go on meanwhile.
static LOADING: Mutex<()> = Mutex::new(());

impl Current {
    /// The kernel's `CUfunction` in this context.
    pub(super) fn function(&self, kernel: &'static Kernel) -> Result<Handle> {
        self.function_among(IMAGES, kernel)
    }

    /// As [`Self::function`], which from then on finds the kernel too.
    pub(crate) fn function_among(&self, images: &[Image], kernel: &'static Kernel) -> Result<Handle> {
        let key = (self.id()?, kernel.name);
        let cached = || FUNCTIONS.read().unwrap_or_else(PoisonError::into_inner).get(&key).map(|&f| f as Handle);
        if let Some(function) = cached() {
            return Ok(function);
        }
        let _loading = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = cached() {
            return Ok(function);
        }
        let function = self.load(images, kernel).map_err(|reason| Error::Load { kernel: kernel.name, reason })?;
        FUNCTIONS.write().unwrap_or_else(PoisonError::into_inner).insert(key, function as usize);
        Ok(function)
    }

    /// Prefers the cubin, which was checked when it was built. The driver compiles the PTX for other GPUs, if it
    /// refuses the cubin, and if NVIDIA's `CUDA_FORCE_PTX_JIT` asks for that.
    fn load(&self, images: &[Image], kernel: &Kernel) -> Result<Handle, String> {
        let load =
            |image: &Image| self.load_image(kernel, image.decompress(images).map_err(|error| error.to_string())?);
        let ptx =
            find(images, kernel.name, "ptx").ok_or("it is not embedded in this build; run `cargo xtask build-ptx`")?;
        let forces_ptx = std::env::var_os("CUDA_FORCE_PTX_JIT").is_some_and(|value| value == "1");
        match find(images, kernel.name, "cubin").filter(|_| !forces_ptx).map(load) {
            Some(Ok(function)) => Ok(function),
            Some(Err(first)) => load(ptx).map_err(|second| format!("cubin: {first}; PTX: {second}")),
            None => load(ptx),
        }
    }

    fn load_image(&self, kernel: &Kernel, mut image: Vec<u8>) -> Result<Handle, String> {
        let driver = self.driver;
        image.push(0);
        let (mut module, mut function) = (null_mut(), null_mut());
        let (mut options, mut log) = (ERROR_LOG, [0u8; 2048]);
        let mut values = [log.as_mut_ptr().cast(), log.len() as *mut c_void];
        // SAFETY: the image is a whole cubin or PTX that ends in a NUL, and the two options describe `log`.
        unsafe {
            let image = image.as_ptr().cast();
            call!(driver, cuModuleLoadDataEx(&mut module, image, 2, options.as_mut_ptr(), values.as_mut_ptr()))
        }
        .map_err(|error| format!("{error} {}", driver::text(&log)).trim_end().to_owned())?;

        let (name, shared_bytes) = (format!("{}\0", kernel.name), kernel.shared_bytes as c_int);
        // SAFETY: the name ends in a NUL, and the module is unloaded only if its function will not be used.
        unsafe {
            call!(driver, cuModuleGetFunction(&mut function, module, name.as_ptr().cast()))
                .and_then(|()| call!(driver, cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)))
                .inspect_err(|_| _ = (driver.cuModuleUnload)(module))
        }
        .map_err(|error| error.to_string())?;
        Ok(function)
    }
}
