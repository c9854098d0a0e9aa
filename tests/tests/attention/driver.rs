//! Direct calls to the CUDA driver, with which tests play the part of a caller that has its own streams and contexts.

use anyhow::Result;
use ferroflash::driver::{Driver, Handle, call};

pub fn current_context() -> Result<Handle> {
    let (cuda, mut context) = (Driver::get()?, std::ptr::null_mut());
    // SAFETY: the pointer is writable.
    unsafe { call!(cuda, cuCtxGetCurrent(&mut context)) }?;
    Ok(context)
}

/// Runs `work` in the first GPU's primary context, with a new stream that does not wait for the default one.
/// Then waits for that stream, even if `work` failed.
pub fn with_stream(work: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
    const NON_BLOCKING: u32 = 1;
    let (cuda, mut context, mut stream) = (Driver::get()?, std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: each handle is created before its use, and released once.
    unsafe {
        call!(cuda, cuDevicePrimaryCtxRetain(&mut context, 0))?;
        call!(cuda, cuCtxPushCurrent_v2(context))?;
        call!(cuda, cuStreamCreate(&mut stream, NON_BLOCKING))?;
        let result = work(stream).and(synchronize(stream));
        let released = call!(cuda, cuStreamDestroy_v2(stream))
            .and(call!(cuda, cuCtxPopCurrent_v2(&mut context)))
            .and(call!(cuda, cuDevicePrimaryCtxRelease_v2(0)));
        result.and(released.map_err(Into::into))
    }
}

/// Runs `work` in a new context on the first GPU.
pub fn with_own_context(work: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
    let (cuda, mut context) = (Driver::get()?, std::ptr::null_mut());
    // SAFETY: creating the context makes it current, and destroying it restores the one before.
    unsafe {
        call!(cuda, cuCtxCreate_v2(&mut context, 0, 0))?;
        work(context).and(call!(cuda, cuCtxDestroy_v2(context)).map_err(Into::into))
    }
}

/// # Safety
/// `stream` must be live.
pub unsafe fn synchronize(stream: Handle) -> Result<()> {
    let cuda = Driver::get()?;
    // SAFETY: the caller vouches for the stream.
    Ok(unsafe { call!(cuda, cuStreamSynchronize(stream)) }?)
}
