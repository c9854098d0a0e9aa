//! The backward pass.

use crate::choices::{Flag, flag};
use crate::engine::{Engine, borrow};
use crate::forward::ForwardArgs;
use crate::pointers::{Growing, checked, read};
use crate::status::{Result, Status, guarded, invalid};
use crate::tensor::Tensor;
use ferroflash::raw::{Backward, Stream, Workspace};
use std::ffi::c_void;

/// The arguments of a backward pass. Zero it, then set `size` and what you need.
#[derive(Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct BackwardArgs {
    /// `sizeof(ferroflash_backward_args)`.
    pub size: usize,
    /// Needed: a forward pass that has run, with an `lse` and without a cache.
    pub forward: *const ForwardArgs,
    /// Needed: the gradient of `out`.
    pub dout: Tensor,
    /// Needed, and written: the gradient of `q`. Likewise `dk` and `dv`.
    pub dq: Tensor,
    pub dk: Tensor,
    pub dv: Tensor,
    /// A gradient that arrives through the LSE: a contiguous f32 of its shape.
    pub dlse: Tensor,
    /// Written: the gradient of the sinks, f32 (heads).
    pub dsinks: Tensor,
    /// `out` and `lse` cover more keys than the call has, as after a merge. `dq` is then these keys' share.
    pub partial: Flag,
    /// 0.
    pub reserved: u32,
    /// Written: the gradient of `bias` or `relative_bias`, in its shape and type. The batch must not be packed.
    pub dbias: Tensor,
}

// SAFETY: it holds only numbers and pointers, and the 32-bit fields come in pairs.
unsafe impl Growing for BackwardArgs {
    const FIRST_SIZE: usize = 552;
}

/// # Safety
/// `args`, and its `forward`, are each null or point to a struct of the size that it states.
unsafe fn call(args: *const BackwardArgs) -> Result<Backward> {
    // SAFETY: the caller vouches for it.
    let args = unsafe { read("args", args) }?;
    // SAFETY: likewise.
    let forward = unsafe { read("args->forward", args.forward) }?.call()?;
    if args.reserved != 0 {
        return Err(invalid("reserved", args.reserved, 0));
    }
    let (dq, dk, dv) = (args.dq.required("dq")?, args.dk.required("dk")?, args.dv.required("dv")?);
    Ok(Backward::new(forward, args.dout.required("dout")?, dq, dk, dv)
        .dlse(args.dlse.optional("dlse")?)
        .dsinks(args.dsinks.optional("dsinks")?)
        .dbias(args.dbias.optional("dbias")?)
        .partial(flag("partial", args.partial)?))
}

/// Checks a backward pass and gives the size of its workspace.
///
/// # Safety
/// As `ferroflash_forward_workspace_bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_backward_workspace_bytes(
    engine: *const Engine,
    args: *const BackwardArgs,
    bytes: *mut usize,
) -> Status {
    // SAFETY: the caller vouches for the pointers that are not null.
    guarded(|| unsafe {
        checked("bytes", bytes)?.write(borrow(engine)?.plan_backward(&call(args)?)?.workspace_bytes());
        Ok(())
    })
}

/// Loads the kernels of a backward pass.
///
/// # Safety
/// As `ferroflash_forward_preload`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_backward_preload(engine: *const Engine, args: *const BackwardArgs) -> Status {
    // SAFETY: the caller vouches for the pointers that are not null.
    guarded(|| unsafe { Ok(borrow(engine)?.preload_backward(&call(args)?)?) })
}

/// Queues a backward pass. It writes all of every gradient, and the results repeat bit for bit.
///
/// # Safety
/// As `ferroflash_forward`. `out` and `lse` are inputs here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroflash_backward(
    engine: *const Engine,
    args: *const BackwardArgs,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> Status {
    let (workspace, stream) = (Workspace::new(workspace as u64, workspace_bytes), Stream::from_raw(stream));
    // SAFETY: the caller vouches for the pointers that are not null, the memory and the stream.
    guarded(|| unsafe { Ok(borrow(engine)?.backward(&call(args)?, workspace, stream)?) })
}
