//! The handle that plans and launches.

use super::prepared::{Pass, Prepared};
use super::{Backward, Forward, validate};
use crate::error::{Result, require};
use crate::{BackwardPlan, Emulator, Limits, Plan, cuda, plan};
use std::ffi::c_void;
use std::sync::Arc;

/// A `CUstream` that someone else owns. The emulator ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// The null stream.
    pub const DEFAULT: Self = Self(0);
    /// The calling thread's own default stream, `CU_STREAM_PER_THREAD`.
    pub const PER_THREAD: Self = Self(2);

    /// Wraps a `CUstream` or a `cudaStream_t`.
    pub fn from_raw(stream: *mut c_void) -> Self {
        Self(stream as usize)
    }

    /// The `CUstream`.
    pub fn as_raw(self) -> *mut c_void {
        self.0 as *mut c_void
    }
}

/// Scratch memory on the device. It may hold anything beforehand, and serves one call at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workspace {
    address: u64,
    bytes: u64,
}

impl Workspace {
    /// Enough for a call that asks for 0 bytes.
    pub const NONE: Self = Self::new(0, 0);

    /// `bytes` bytes at an address that is a multiple of 16.
    pub const fn new(address: u64, bytes: usize) -> Self {
        Self { address, bytes: bytes as u64 }
    }

    /// Its address, if it has the `needed` bytes.
    pub(super) fn address(self, needed: usize) -> Result<u64> {
        let bytes = self.bytes;
        require!(bytes >= needed as u64, "the workspace", "{bytes} bytes", "at least {needed}");
        if needed > 0 {
            validate::aligned("the workspace", self.address, validate::ALIGNMENT)?;
        }
        Ok(self.address)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Backend {
    Cuda(Arc<cuda::Gpu>),
    Emulator(Emulator),
}

/// Runs attention on one GPU or on the emulator. It is cheap to clone, and threads may share it.
#[derive(Clone, Debug)]
pub struct Engine {
    pub(crate) backend: Backend,
}

impl Engine {
    /// Opens the driver and the GPU with this ordinal. It creates no context.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        Ok(Self { backend: Backend::Cuda(Arc::new(cuda::Gpu::open(ordinal)?)) })
    }

    /// The emulator, with its default settings. [`Engine::from`] takes others.
    pub fn emulator() -> Self {
        Emulator::new().into()
    }

    /// Whether kernels run on the CPU, and addresses are the host's.
    pub fn is_emulator(&self) -> bool {
        matches!(self.backend, Backend::Emulator(_))
    }

    /// The GPU's model, or `emulator`.
    pub fn name(&self) -> &str {
        match &self.backend {
            Backend::Cuda(gpu) => &gpu.name,
            Backend::Emulator(_) => "emulator",
        }
    }

    /// The newest CUDA version that the driver supports, as major and minor. `None` on the emulator.
    pub fn driver_version(&self) -> Option<(u32, u32)> {
        match &self.backend {
            Backend::Cuda(gpu) => Some(gpu.driver_version()),
            Backend::Emulator(_) => None,
        }
    }

    /// The limits that plans are made for.
    pub fn limits(&self) -> &Limits {
        match &self.backend {
            Backend::Cuda(gpu) => &gpu.limits,
            Backend::Emulator(emulator) => &emulator.limits,
        }
    }

    /// Checks a call and says how it would run. It touches no tensor, so any aligned non-null address will do.
    pub fn plan(&self, call: &Forward) -> Result<Plan> {
        plan::plan(&validate::forward(call)?, self.limits())
    }

    /// Checks and plans a call once, for a caller that allocates the workspace in between. Not a stable interface.
    #[doc(hidden)]
    pub fn prepare<'a>(&'a self, call: &'a Forward) -> Result<Prepared<'a>> {
        let problem = validate::forward(call)?;
        Ok(Prepared {
            backend: &self.backend,
            pass: Pass::Forward(call, plan::plan(&problem, self.limits())?),
            problem,
        })
    }

    /// As [`Engine::prepare`], for a backward pass.
    #[doc(hidden)]
    pub fn prepare_backward<'a>(&'a self, call: &'a Backward) -> Result<Prepared<'a>> {
        let (problem, gradients) = validate::backward(call)?;
        let pass = Pass::Backward(call, BackwardPlan::new(&problem, &gradients, self.limits())?, gradients);
        Ok(Prepared { backend: &self.backend, problem, pass })
    }

    /// Checks a call, then waits for `stream`, reads its offsets, lengths, page numbers, key ranges and block lists
    /// back, and names the first that is out of range. Nothing else reads them on the host.
    ///
    /// # Safety
    /// The context that [`Engine::forward`] would use can read those tensors, and `stream` is as there.
    pub unsafe fn check(&self, call: &Forward, stream: Stream) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.prepare(call)?.check(stream) }
    }

    /// The size of the [`Workspace`] that a call needs.
    pub fn workspace_bytes(&self, call: &Forward) -> Result<usize> {
        Ok(self.plan(call)?.workspace_bytes())
    }

    /// Loads the kernels that a call needs into the context that [`Engine::forward`] would use now, without running
    /// them. Loading allocates and may synchronise, so do this before capturing a graph.
    pub fn preload(&self, call: &Forward) -> Result<()> {
        self.prepare(call)?.preload()
    }

    /// Queues a forward pass on `stream`; the emulator finishes it before returning.
    ///
    /// It runs in the current context if that is on this engine's GPU, and otherwise in the GPU's primary context,
    /// which then stays retained. Once the kernel is loaded, a launch does not allocate or synchronise. The current
    /// context is left as it was.
    ///
    /// # Safety
    /// Until the work has finished:
    /// - every element of the views, and the workspace, must be memory that this context can reach;
    /// - nothing may write to the inputs;
    /// - the outputs, the workspace and the slots that are appended to must be writable, overlap nothing else in the
    ///   call, and be used by nothing else.
    ///
    /// `stream` must be a live stream of this context, or one of the default streams.
    pub unsafe fn forward(&self, call: &Forward, workspace: Workspace, stream: Stream) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.prepare(call)?.launch(workspace, stream) }
    }

    /// As [`Engine::plan`], for a backward pass.
    pub fn plan_backward(&self, call: &Backward) -> Result<BackwardPlan> {
        let (problem, gradients) = validate::backward(call)?;
        BackwardPlan::new(&problem, &gradients, self.limits())
    }

    /// As [`Engine::preload`], for a backward pass.
    pub fn preload_backward(&self, call: &Backward) -> Result<()> {
        self.prepare_backward(call)?.preload()?;
        self.prepare_backward(&call.with_least_workspace())?.preload()
    }

    /// Queues a backward pass, as [`Engine::forward`] does a forward one. [`Engine::plan_backward`] gives the size of
    /// its workspace.
    ///
    /// # Safety
    /// As [`Engine::forward`]. The gradients of the inputs are the outputs, and all else is an input.
    pub unsafe fn backward(&self, call: &Backward, workspace: Workspace, stream: Stream) -> Result<()> {
        let (mut prepared, whole);
        prepared = self.prepare_backward(call)?;
        // The first release documented a size with room for the row statistics alone.
        if workspace.bytes < prepared.workspace_bytes() as u64 {
            whole = call.with_least_workspace();
            prepared = self.prepare_backward(&whole)?;
        }
        // SAFETY: the contracts are the same.
        unsafe { prepared.launch(workspace, stream) }
    }
}

impl From<Emulator> for Engine {
    fn from(emulator: Emulator) -> Self {
        Self { backend: Backend::Emulator(emulator) }
    }
}
