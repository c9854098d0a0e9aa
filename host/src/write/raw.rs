//! The write on memory and streams that the caller owns.

use super::NewTokens;
use super::plan::Plan;
use crate::raw::{Engine, Stream, View, enqueue, preload};
use crate::{Result, emulated};

impl Engine {
    /// Checks a write and loads its kernel, as [`Engine::preload`] does for a forward pass. It touches no tensor.
    pub fn preload_write_cache(&self, new: &NewTokens<View>, k_cache: View, v_cache: Option<View>) -> Result<()> {
        let plan = Plan::new(new, k_cache, v_cache, self.limits())?;
        preload!(self.backend, |queue| plan.launch(queue))
    }

    /// Queues writing tokens to their slots, in the context that [`Engine::forward`] would use. It needs no workspace.
    ///
    /// # Safety
    /// As [`Engine::forward`], where the slots that are written are the outputs.
    pub unsafe fn write_cache(
        &self,
        new: &NewTokens<View>,
        k_cache: View,
        v_cache: Option<View>,
        stream: Stream,
    ) -> Result<()> {
        let plan = Plan::new(new, k_cache, v_cache, self.limits())?;
        let read = [new.slot_mapping, new.k].into_iter().chain(new.v).chain(new.descales.into_iter().flatten());
        let written = [k_cache].into_iter().chain(v_cache);
        let views = read.map(|view| (view, false)).chain(written.map(|view| (view, true)));
        // SAFETY: the caller vouches for the stream and the views.
        unsafe { enqueue!(self.backend, stream, views.map(emulated::region_of), |queue| plan.launch(queue)) }
    }
}
