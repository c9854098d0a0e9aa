//! CUDA graphs, through the driver itself: the library leaves capturing to its caller.

use crate::failure::Result;
use ferroflash::Device;
use ferroflash::driver::{Driver, Handle, call};
use std::ptr::null_mut;

/// `CU_STREAM_CAPTURE_MODE_GLOBAL`
const STRICTEST_CAPTURE: u32 = 0;

/// Keeps a GPU's context current on this thread, as a serving engine would.
pub struct Context<'a> {
    driver: &'static Driver,
    stream: Handle,
    _device: &'a Device,
}

impl<'a> Context<'a> {
    /// `None` on the emulator.
    pub fn enter(device: &'a Device) -> Result<Option<Self>> {
        if device.is_emulator() {
            return Ok(None);
        }
        let driver = Driver::get()?;
        let (stream, mut context) = (device.stream().as_raw(), null_mut());
        // SAFETY: the borrowed device keeps its stream and its context alive.
        unsafe {
            call!(driver, cuStreamGetCtx(stream, &mut context))?;
            call!(driver, cuCtxPushCurrent_v2(context))?;
        }
        Ok(Some(Self { driver, stream, _device: device }))
    }

    /// Records what `work` queues on the device's stream.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph<'_>> {
        let (driver, mut graph, mut executable) = (self.driver, null_mut(), null_mut());
        // SAFETY: the stream is live. The capture is ended whatever `work` returns, and the graph destroyed once.
        unsafe {
            call!(driver, cuStreamBeginCapture_v2(self.stream, STRICTEST_CAPTURE))?;
            let queued = work();
            let ended = call!(driver, cuStreamEndCapture(self.stream, &mut graph));
            let made = queued.and_then(|()| {
                ended?;
                Ok(call!(driver, cuGraphInstantiateWithFlags(&mut executable, graph, 0))?)
            });
            if !graph.is_null() {
                _ = call!(driver, cuGraphDestroy(graph));
            }
            made?;
        }
        Ok(Graph { context: self, executable })
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        // SAFETY: it undoes the push of `enter`, on the same thread, and writes one handle.
        _ = unsafe { call!(self.driver, cuCtxPopCurrent_v2(&mut null_mut())) };
    }
}

pub struct Graph<'a> {
    context: &'a Context<'a>,
    executable: Handle,
}

impl Graph<'_> {
    /// Queues the graph on the device's stream.
    ///
    /// # Safety
    /// The captured launches must be safe to make now.
    pub unsafe fn replay(&self) -> Result<()> {
        // SAFETY: both handles are live, and the caller vouches for the work.
        Ok(unsafe { call!(self.context.driver, cuGraphLaunch(self.executable, self.context.stream)) }?)
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and the driver lets a replay that is under way finish.
        _ = unsafe { call!(self.context.driver, cuGraphExecDestroy(self.executable)) };
    }
}
