//! The table of driver functions. Nothing links against the driver, so the library builds and starts without one.
//!
//! The command line and the tests call the driver through it too. Not a stable interface.

use crate::{Error, Result};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// CUDA 12.0 brought PTX 8.0, tensor maps and context ids.
const OLDEST_VERSION: u32 = 12_000;

/// A `CUresult`.
pub type Status = u32;
/// `CUDA_ERROR_NOT_FOUND`
const NOT_FOUND: Status = 500;
/// A `CUcontext`, `CUmodule`, `CUfunction`, `CUstream`, `CUgraph` or `CUgraphExec`.
pub type Handle = *mut c_void;

/// A `CUlaunchAttribute` whose value is a few integers.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: c_uint,
    pub padding: c_uint,
    pub value: [c_uint; 16],
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// A `CUtensorMap`.
#[repr(C, align(128))]
pub struct TensorMap(pub [u64; 16]);

macro_rules! functions {
    (
        required { $($name:ident($($argument:ty),*);)* }
        optional { $($optional:ident($($optional_argument:ty),*);)* }
    ) => {
        #[allow(non_snake_case)]
        #[derive(Debug)]
        pub struct Driver {
            pub version: u32,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            $(pub $optional: unsafe extern "C" fn($($optional_argument),*) -> Status,)*
            _library: Library,
        }

        impl Driver {
            fn resolve(library: Library, version: u32) -> Result<Self> {
                // SAFETY: the types are those of `cuda.h`, and the table keeps the library open.
                unsafe {
                    Ok(Self {
                        version,
                        $($name: symbol(&library, stringify!($name))?,)*
                        $($optional: {
                            unsafe extern "C" fn missing($(_: $optional_argument),*) -> Status {
                                NOT_FOUND
                            }
                            symbol(&library, stringify!($optional)).unwrap_or(missing as _)
                        },)*
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    required {
        cuInit(c_uint);
        cuGetErrorString(Status, *mut *const c_char);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut c_int, c_int);
        cuDeviceGetName(*mut c_char, c_int, c_int);
        cuDeviceGetAttribute(*mut c_int, c_uint, c_int);
        cuDevicePrimaryCtxRetain(*mut Handle, c_int);
        cuCtxGetCurrent(*mut Handle);
        cuCtxGetDevice(*mut c_int);
        cuCtxGetId(Handle, *mut u64);
        cuCtxPushCurrent_v2(Handle);
        cuCtxPopCurrent_v2(*mut Handle);
        cuModuleLoadDataEx(*mut Handle, *const c_void, c_uint, *mut c_uint, *mut *mut c_void);
        cuModuleGetFunction(*mut Handle, Handle, *const c_char);
        cuModuleUnload(Handle);
        cuFuncSetAttribute(Handle, c_uint, c_int);
        cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle);
        cuStreamSynchronize(Handle);
        cuMemsetD32Async(u64, c_uint, usize, Handle);
        cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void);
        cuTensorMapEncodeTiled(
            *mut TensorMap, c_uint, u32, *mut c_void, *const u64, *const u64, *const u32, *const u32,
            c_uint, c_uint, c_uint, c_uint
        );
    }
    // What a caller does with its own contexts, streams and graphs. The library calls none of these, so one that the
    // driver lacks fails only when it is called.
    optional {
        cuDevicePrimaryCtxRelease_v2(c_int);
        cuCtxCreate_v2(*mut Handle, c_uint, c_int);
        cuCtxDestroy_v2(Handle);
        cuStreamCreate(*mut Handle, c_uint);
        cuStreamDestroy_v2(Handle);
        cuStreamGetCtx(Handle, *mut Handle);
        cuStreamQuery(Handle);
        cuStreamBeginCapture_v2(Handle, c_uint);
        cuStreamEndCapture(Handle, *mut Handle);
        cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
        cuGraphLaunch(Handle, Handle);
        cuGraphExecDestroy(Handle);
        cuGraphDestroy(Handle);
        cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle);
        cuMemsetD8Async(u64, u8, usize, Handle);
        cuLaunchHostFunc(Handle, extern "C" fn(*mut c_void), *mut c_void);
    }
}

/// Calls a driver function, and names it in the error. Unsafe, as the function is.
#[doc(hidden)]
#[macro_export]
macro_rules! __call_driver {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub use __call_driver as call;

impl Driver {
    /// The initialised driver. It is opened once, and stays open.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(Driver::open);
        DRIVER.as_ref().map_err(Error::clone)
    }

    fn open() -> Result<Self> {
        // SAFETY: the NVIDIA driver's initialisers ask nothing of the program that loads it.
        let library = unsafe { Library::new(LIBRARY) }.map_err(no_driver)?;
        // The version comes first, because an old driver lacks some of the table's functions.
        let mut version: c_int = 0;
        // SAFETY: this is the function's type, and it works before `cuInit`.
        unsafe { symbol::<unsafe extern "C" fn(*mut c_int) -> Status>(&library, "cuDriverGetVersion")?(&mut version) };
        let driver = match version as u32 {
            0 => return Err(no_driver(format_args!("{LIBRARY} reports no version"))),
            version @ ..OLDEST_VERSION => return Err(Error::OldDriver { version }),
            version => Self::resolve(library, version)?,
        };
        // SAFETY: the flags must be 0.
        if let Err(error) = unsafe { call!(driver, cuInit(0)) } {
            // It may have started threads, whose code must stay loaded.
            std::mem::forget(driver);
            return Err(no_driver(error));
        }
        Ok(driver)
    }

    #[inline]
    pub fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.error(call, status)) }
    }

    #[cold]
    pub fn error(&self, call: &'static str, code: Status) -> Error {
        let mut text = std::ptr::null();
        // SAFETY: the driver stores the address of a static C string, or null.
        let message = unsafe {
            (self.cuGetErrorString)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Error::Driver { call, code, message: message.to_string_lossy().into_owned() }
    }
}

/// The text that the driver left in a zeroed buffer.
pub(super) fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).trim().to_owned()
}

/// # Safety
/// `F` must be the function's type, and the result must not outlive the library.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type.
    unsafe { library.get::<F>(name.as_bytes()) }.map(|symbol| *symbol).map_err(no_driver)
}

fn no_driver(reason: impl std::fmt::Display) -> Error {
    Error::NoDriver { reason: reason.to_string() }
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<LaunchAttribute>() == 72 && size_of::<LaunchConfig>() == 56);
