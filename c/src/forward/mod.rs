//! The forward pass, with or without a KV cache.

mod args;

pub use args::ForwardArgs;

use crate::engine::{Engine, borrow};
use crate::pointers::{checked, read};
use crate::status::{Status, guarded};
use ferroflash::raw::{Stream, Workspace};
use std::ffi::c_void;

/// Checks a forward pass and gives the size of its workspace, which follows from shapes and options alone.
///
/// # Safety
/// `bytes` is writable. No tensor is touched, so any aligned non-null addresses will do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_forward_workspace_bytes(
    engine: *const Engine,
    args: *const ForwardArgs,
    bytes: *mut usize,
) -> Status {
    // SAFETY: the caller vouches for the pointers that are not null.
    guarded(|| unsafe {
        checked("bytes", bytes)?.write(borrow(engine)?.workspace_bytes(&read("args", args)?.call()?)?);
        Ok(())
    })
}

/// Loads the kernels of a forward pass. Loading allocates and may synchronise, so do it before capturing a graph.
///
/// # Safety
/// No tensor is touched, so any aligned non-null addresses will do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_forward_preload(engine: *const Engine, args: *const ForwardArgs) -> Status {
    // SAFETY: the caller vouches for the pointers that are not null.
    guarded(|| unsafe { Ok(borrow(engine)?.preload(&read("args", args)?.call()?)?) })
}

/// Checks a forward pass, then waits for `stream`, reads its offsets, lengths, page numbers, key ranges and block lists
/// back, and refuses the first that is out of range. No other function reads them on the host.
///
/// # Safety
/// `stream` is as for `ferroflash_forward`, and its context can reach those tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_check(
    engine: *const Engine,
    args: *const ForwardArgs,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller vouches for the pointers that are not null, the memory and the stream.
    guarded(|| unsafe { Ok(borrow(engine)?.check(&read("args", args)?.call()?, Stream::from_raw(stream))?) })
}

/// Queues a forward pass on `stream`, a `CUstream` or `cudaStream_t`; the emulator finishes it before returning.
///
/// It runs in the current context if that is on the engine's GPU, and otherwise in the GPU's primary context. The
/// workspace is device memory aligned to 16 bytes that may hold anything, or null if none is needed.
///
/// # Safety
/// `stream` is a live stream of that context, or a default stream. Until the work has finished, the context can reach
/// the tensors and the workspace, nothing writes to the inputs, and whatever is written overlaps nothing else in the
/// call and is used by nothing else.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_forward(
    engine: *const Engine,
    args: *const ForwardArgs,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> Status {
    let (workspace, stream) = (Workspace::new(workspace as u64, workspace_bytes), Stream::from_raw(stream));
    // SAFETY: the caller vouches for the pointers that are not null, the memory and the stream.
    guarded(|| unsafe { Ok(borrow(engine)?.forward(&read("args", args)?.call()?, workspace, stream)?) })
}
