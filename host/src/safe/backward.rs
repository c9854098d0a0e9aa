//! The backward pass on borrowed tensors.

use super::{Attention, Device, Output, Tensor, TensorMut, TensorRef};
use crate::raw::Backward;
use crate::{Error, Result};

/// What a backward pass needs beyond its call: the forward pass's results, and their gradients.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Upstream<'a> {
    out: TensorRef<'a>,
    lse: TensorRef<'a>,
    dout: TensorRef<'a>,
    dlse: Option<TensorRef<'a>>,
    is_partial: bool,
}

impl<'a> Upstream<'a> {
    /// The results of [`Device::forward`], and the gradient of its output.
    pub fn new(output: &'a Output, dout: impl Into<TensorRef<'a>>) -> Self {
        Self::from_views(&output.out, &output.lse, dout)
    }

    /// As [`Upstream::new`], for results that lie in tensors of the caller's.
    pub fn from_views(
        out: impl Into<TensorRef<'a>>,
        lse: impl Into<TensorRef<'a>>,
        dout: impl Into<TensorRef<'a>>,
    ) -> Self {
        Self { out: out.into(), lse: lse.into(), dout: dout.into(), dlse: None, is_partial: false }
    }

    /// As [`Backward::dlse`].
    pub fn dlse(self, dlse: impl Into<TensorRef<'a>>) -> Self {
        Self { dlse: Some(dlse.into()), ..self }
    }

    /// As [`Backward::partial`].
    pub fn partial(self, is_partial: bool) -> Self {
        Self { is_partial, ..self }
    }
}

/// The results of a backward pass, each with the shape and the type of its input.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Gradients {
    pub dq: Tensor,
    pub dk: Tensor,
    pub dv: Tensor,
    /// If the call has sinks.
    pub dsinks: Option<Tensor>,
    /// From [`Device::backward_with_bias`].
    pub dbias: Option<Tensor>,
}

impl Device {
    /// Runs the backward pass of a call into new tensors. [`Backward`] describes it.
    pub fn backward(&self, call: &Attention, upstream: &Upstream) -> Result<Gradients> {
        self.gradients(call, upstream, None)
    }

    /// As [`Device::backward`], with the gradient of the call's bias or relative bias too.
    pub fn backward_with_bias(&self, call: &Attention, upstream: &Upstream) -> Result<Gradients> {
        let bias = call.inputs.optional.any_bias().map(|(_, &bias)| bias);
        self.gradients(call, upstream, Some(bias.ok_or_else(|| Error::invalid("bias", "missing", "a call with one"))?))
    }

    fn gradients(&self, call: &Attention, upstream: &Upstream, bias: Option<TensorRef>) -> Result<Gradients> {
        self.plan(call)?;
        let like = |input: TensorRef| Tensor::zeros(self, input.as_raw().dtype(), input.shape());
        let (mut dq, mut dk, mut dv) = (like(call.inputs.q)?, like(call.inputs.k)?, like(call.inputs.v)?);
        let (mut dsinks, mut dbias) = (call.inputs.optional.sinks.map(like).transpose()?, bias.map(like).transpose()?);
        let [of_sinks, of_bias] = [&mut dsinks, &mut dbias].map(|gradient| gradient.as_mut().map(Tensor::view_mut));
        self.backward_with_bias_into(call, upstream, [&mut dq, &mut dk, &mut dv], of_sinks, of_bias)?;
        Ok(Gradients { dq, dk, dv, dsinks, dbias })
    }

    /// Runs a backward pass into the caller's dQ, dK and dV, which may be strided.
    pub fn backward_into<'a>(
        &self,
        call: &Attention,
        upstream: &Upstream,
        gradients: [impl Into<TensorMut<'a>>; 3],
        dsinks: Option<TensorMut<'_>>,
    ) -> Result<()> {
        self.backward_with_bias_into(call, upstream, gradients, dsinks, None)
    }

    /// As [`Device::backward_into`], and into a [`dbias`](Backward::dbias) too.
    pub fn backward_with_bias_into<'a>(
        &self,
        call: &Attention,
        upstream: &Upstream,
        gradients: [impl Into<TensorMut<'a>>; 3],
        dsinks: Option<TensorMut<'_>>,
        dbias: Option<TensorMut<'_>>,
    ) -> Result<()> {
        let [dq, dk, dv] = gradients.map(Into::into);
        let forward = call.on(self, upstream.out.on(self, "out")?, Some(upstream.lse.on(self, "lse")?))?;
        let call = Backward::new(
            forward,
            upstream.dout.on(self, "dout")?,
            dq.on(self, "dq")?,
            dk.on(self, "dk")?,
            dv.on(self, "dv")?,
        )
        .dlse(upstream.dlse.map(|dlse| dlse.on(self, "dlse")).transpose()?)
        .dsinks(dsinks.map(|dsinks| dsinks.on(self, "dsinks")).transpose()?)
        .dbias(dbias.map(|dbias| dbias.on(self, "dbias")).transpose()?)
        .partial(upstream.is_partial);
        let run = |call: &Backward| {
            self.with_workspace(self.engine().plan_backward(call)?.workspace_bytes(), |workspace, stream| {
                // SAFETY: as in `forward_into`, with the gradients borrowed exclusively.
                unsafe { self.engine().backward(call, workspace, stream) }
            })
        };
        match run(&call) {
            Err(Error::OutOfMemory { .. }) => run(&call.with_least_workspace()),
            result => result,
        }
    }
}
