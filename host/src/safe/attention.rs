//! The forward pass on borrowed tensors.

use super::{Device, Tensor, TensorMut, TensorRef, buffer::Buffer};
use crate::inputs::{Inputs, OptionalInputs, setters};
use crate::raw::{Forward, Stream, View, Workspace};
use crate::sizes::Sizes;
use crate::{DType, Options, Plan, Result, Rotary};

/// Stands in for the address of an output that does not exist yet.
const UNALLOCATED: u64 = 256;

/// The inputs of a forward pass, with the shapes and strides that [`raw::Forward`](Forward) describes.
///
/// [`Device::check`] finds bad numbers in its lists. [`Device::append_and_forward`] makes it a call that appends.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Attention<'a> {
    pub(super) inputs: Inputs<TensorRef<'a>>,
    pub(crate) options: Options,
}

impl<'a> Attention<'a> {
    /// A call with the default options. Each argument is a `&Tensor` or a view of one.
    pub fn new(q: impl Into<TensorRef<'a>>, k: impl Into<TensorRef<'a>>, v: impl Into<TensorRef<'a>>) -> Self {
        Self::from_inputs(Inputs::new(q.into(), k.into(), v.into(), OptionalInputs::NONE))
    }

    #[doc(hidden)]
    pub fn from_inputs(inputs: Inputs<TensorRef<'a>>) -> Self {
        Self { inputs, options: Options::new() }
    }

    setters! {
        held: TensorRef<'a>,
        required: impl Into<TensorRef<'a>>,
        optional: impl Into<TensorRef<'a>>,
        rotary: Rotary<TensorRef<'a>>,
        wrap: Some,
    }

    /// Sets the options.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Running the result writes to the caches, so whoever does must have borrowed them exclusively.
    fn appending_to(mut self, caches: [TensorRef<'a>; 2]) -> Self {
        self.inputs.targets = Some(caches);
        self
    }

    pub(crate) fn sizes(&self) -> Result<Sizes> {
        self.inputs.map(TensorRef::as_raw).sizes()
    }

    pub(crate) fn on(&self, device: &Device, out: View, lse: Option<View>) -> Result<Forward> {
        let inputs = self.inputs.try_map(|view, name| view.on(device, name))?;
        Ok(Forward::from_inputs(inputs, out).lse(lse).options(self.options))
    }

    /// A call that can be planned and checked, but not run.
    fn without_outputs(&self, device: &Device) -> Result<Forward> {
        let sizes = self.sizes()?;
        let out = View::contiguous(UNALLOCATED, sizes.dtype.output(), &sizes.out())?;
        self.on(device, out, Some(View::contiguous(UNALLOCATED, DType::F32, &sizes.lse())?))
    }
}

/// The results of a forward pass. Those of a packed batch have no batch axis.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    /// (batch, seqlen_q, heads, value_dim), in the queries' type, or bf16 for e4m3. A row that sees no key is 0.
    pub out: Tensor,
    /// The natural log of each row's softmax denominator: f32 (batch, heads, seqlen_q). If the row sees no key
    /// it is -inf, or the head's sink.
    pub lse: Tensor,
}

impl Device {
    /// Checks a call and says how [`Device::forward`] would run it.
    pub fn plan(&self, call: &Attention) -> Result<Plan> {
        self.engine().plan(&call.without_outputs(self)?)
    }

    /// Checks a call, then waits for the device, reads its offsets, lengths, page numbers, key ranges and block lists
    /// back, and names the first that is out of range. Nothing else reads them on the host.
    pub fn check(&self, call: &Attention) -> Result<()> {
        let call = call.without_outputs(self)?;
        // SAFETY: the lists lie inside live tensors of this device, whose stream this is.
        self.with_workspace(0, |_, stream| unsafe { self.engine().check(&call, stream) })
    }

    /// As [`Device::check`], for a call that appends to these caches.
    pub fn check_appending<'a>(&self, call: &Attention<'a>, caches: [impl Into<TensorRef<'a>>; 2]) -> Result<()> {
        self.check(&call.appending_to(caches.map(Into::into)))
    }

    /// Runs a forward pass into new tensors.
    pub fn forward(&self, call: &Attention) -> Result<Output> {
        self.plan(call)?;
        let sizes = call.sizes()?;
        let mut out = Tensor::zeros(self, sizes.dtype.output(), &sizes.out())?;
        let mut lse = Tensor::zeros(self, DType::F32, &sizes.lse())?;
        self.forward_into(call, &mut out, Some(lse.view_mut()))?;
        Ok(Output { out, lse })
    }

    /// Runs a forward pass into the caller's tensors, shaped as in [`Output`]. `out` may be strided, and for e4m3
    /// queries may be f16.
    pub fn forward_into<'a>(
        &self,
        call: &Attention,
        out: impl Into<TensorMut<'a>>,
        lse: Option<TensorMut<'_>>,
    ) -> Result<()> {
        let lse = lse.map(|lse| lse.on(self, "lse")).transpose()?;
        let call = call.on(self, out.into().on(self, "out")?, lse)?;
        self.with_workspace(self.engine().workspace_bytes(&call)?, |workspace, stream| {
            // SAFETY: the views lie inside live tensors of this device, and what is written is borrowed exclusively.
            // Whatever reads, writes or frees them or the workspace later is ordered after this stream's work.
            unsafe { self.engine().forward(&call, workspace, stream) }
        })
    }

    /// Appends the call's `k` and `v` to the caches of keys and of values, as [`Forward::append_to`] describes, and
    /// attends to those.
    pub fn append_and_forward<'a>(&self, call: &Attention, caches: [impl Into<TensorMut<'a>>; 2]) -> Result<Output> {
        let caches = caches.map(Into::into);
        self.forward(&call.appending_to(caches.each_ref().map(TensorMut::shared)))
    }

    /// As [`Device::append_and_forward`], into the caller's tensors.
    pub fn append_and_forward_into<'a, 'b>(
        &self,
        call: &Attention,
        caches: [impl Into<TensorMut<'a>>; 2],
        out: impl Into<TensorMut<'b>>,
        lse: Option<TensorMut<'_>>,
    ) -> Result<()> {
        let caches = caches.map(Into::into);
        self.forward_into(&call.appending_to(caches.each_ref().map(TensorMut::shared)), out, lse)
    }

    pub(crate) fn with_workspace(
        &self,
        bytes: usize,
        work: impl FnOnce(Workspace, Stream) -> Result<()>,
    ) -> Result<()> {
        #[cfg(feature = "cust")]
        if let Some(session) = &self.session {
            return session.with_workspace(bytes, work);
        }
        // A kernel may assume nothing about its workspace, and zeros would hide that mistake.
        let mut buffer = Buffer::zeroed(self, bytes)?;
        buffer.fill(0xff)?;
        work(Workspace::new(buffer.address(), bytes), Stream::DEFAULT)
    }
}
