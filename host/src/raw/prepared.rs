//! A call between its planning and its launch.

use super::{Backend, Backward, Forward, Stream, View, Workspace};
use crate::problem::{Gradients, Problem};
use crate::queue::{DryRun, Queue};
use crate::{BackwardPlan, Plan, Result, cuda, emulated};
use ferroflash_emulator::Region;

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
        match self.backend {
            // SAFETY: the caller vouches for the stream, and for the memory that the plan touches.
            Backend::Cuda(gpu) => self.queue(address, &mut unsafe { cuda::Launcher::new(gpu.enter()?, stream) }),
            Backend::Emulator(emulator) => {
                let memory = self.regions().into_iter().chain([emulated::region(address, bytes as u64, true)]);
                // SAFETY: the caller vouches for these regions.
                self.queue(address, &mut unsafe { emulated::Launcher::new(emulator, memory) })
            }
        }
    }

    pub(super) fn preload(&self) -> Result<()> {
        match self.backend {
            Backend::Cuda(gpu) => self.queue(0, &mut cuda::preloader(gpu.enter()?)),
            Backend::Emulator(_) => Ok(()),
        }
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
        views.map(|(view, is_writable)| emulated::region(view.address(), view.span_bytes(), is_writable)).collect()
    }
}
