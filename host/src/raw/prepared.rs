//! A call between its planning and its launch.

use super::check::read_list;
use super::{Backend, Backward, Forward, Lists, Stream, View, Workspace};
use crate::problem::{Gradients, Problem};
use crate::queue::{DryRun, Queue};
use crate::{BackwardPlan, Plan, Result, emulated};
use ferroflash_emulator::Region;

/// Evaluates `work` with the queue of a backend, for which the caller vouches. Only the emulator evaluates the
/// `regions` that the work may touch. It is a macro, since each backend's queue has a type of its own.
macro_rules! enqueue {
    ($backend:expr, $stream:expr, $regions:expr, |$queue:ident| $work:expr) => {
        match &$backend {
            $crate::raw::Backend::Cuda(gpu) => {
                let $queue = &mut $crate::cuda::Launcher::new(gpu.enter()?, $stream);
                $work
            }
            $crate::raw::Backend::Emulator(emulator) => {
                let $queue = &mut $crate::emulated::Launcher::new(emulator, $regions);
                $work
            }
        }
    };
}
pub(crate) use enqueue;

/// Loads the kernels that `work` would launch.
macro_rules! preload {
    ($backend:expr, |$queue:ident| $work:expr) => {
        match &$backend {
            $crate::raw::Backend::Cuda(gpu) => {
                let $queue = &mut $crate::cuda::preloader(gpu.enter()?);
                $work
            }
            $crate::raw::Backend::Emulator(_) => Ok(()),
        }
    };
}
pub(crate) use preload;

/// A call that is checked and planned.
pub struct Prepared<'a> {
    pub(super) backend: &'a Backend,
    pub(super) problem: Problem,
    pub(super) pass: Pass<'a>,
}

#[expect(clippy::large_enum_variant, reason = "planning must not allocate")]
pub(super) enum Pass<'a> {
    Forward(&'a Forward, Plan),
    Backward(&'a Backward, BackwardPlan, Gradients),
}

impl Prepared<'_> {
    /// The size of the [`Workspace`] that it needs.
    pub fn workspace_bytes(&self) -> usize {
        match &self.pass {
            Pass::Forward(_, plan) => plan.workspace_bytes(),
            Pass::Backward(_, plan, _) => plan.workspace_bytes(),
        }
    }

    /// The names of all its kernels, in the order of their launches.
    pub fn kernels(&self) -> Result<Vec<&'static str>> {
        let mut names = Vec::new();
        let mut dry_run = DryRun(|kernel, grid| {
            names.extend((grid > 0).then_some(kernel.name));
            Ok(())
        });
        self.queue(0, &mut dry_run)?;
        Ok(names)
    }

    /// Queues the call.
    ///
    /// # Safety
    /// As [`Engine::forward`](super::Engine::forward) or [`Engine::backward`](super::Engine::backward).
    pub unsafe fn launch(&self, workspace: Workspace, stream: Stream) -> Result<()> {
        let bytes = self.workspace_bytes();
        let address = workspace.address(bytes)?;
        let regions = || self.regions().into_iter().chain([emulated::region(address, bytes as u64, true)]);
        // SAFETY: the caller vouches for the stream, and for the memory that the plan touches.
        unsafe { enqueue!(self.backend, stream, regions(), |queue| self.queue(address, queue)) }
    }

    /// As [`Engine::check`](super::Engine::check).
    ///
    /// # Safety
    /// Likewise.
    pub unsafe fn check(&self, stream: Stream) -> Result<()> {
        let (Pass::Forward(call, _) | Pass::Backward(Backward { forward: call, .. }, ..)) = self.pass;
        // SAFETY: the caller vouches for the stream and the lists.
        Lists::read(&call.inputs, self.problem.sizes, |list| unsafe { read_list(self.backend, list, stream) }).map(drop)
    }

    pub(super) fn preload(&self) -> Result<()> {
        preload!(self.backend, |queue| self.queue(0, queue))
    }

    fn queue(&self, workspace: u64, queue: &mut impl Queue) -> Result<()> {
        match &self.pass {
            Pass::Forward(_, plan) => plan.launch(&self.problem, workspace, queue),
            Pass::Backward(_, plan, gradients) => plan.launch(&self.problem, gradients, workspace, queue),
        }
    }

    /// The tensors' memory, which the emulator lets the call touch.
    fn regions(&self) -> Vec<Region> {
        let (inputs, outputs): (Vec<View>, Vec<View>) = match self.pass {
            Pass::Forward(call, _) => (call.inputs.all(), call.outputs().collect()),
            Pass::Backward(call, ..) => (call.inputs().collect(), call.outputs().collect()),
        };
        let views = inputs.into_iter().map(|view| (view, false)).chain(outputs.into_iter().map(|view| (view, true)));
        views.map(emulated::region_of).collect()
    }
}
