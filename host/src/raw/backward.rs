//! The arguments of a backward pass.

use super::{Forward, View};
use crate::DqMethod;

/// The arguments of a backward pass. Its results repeat bit for bit.
///
/// Each gradient has the shape and the type of its tensor, and strides as [`Forward`] takes them. All of every gradient
/// is written: zeros for a query that sees no key, and for a key that no query sees.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Backward {
    pub(super) forward: Forward,
    pub(super) dout: View,
    pub(super) gradients: [View; 3],
    pub(super) dlse: Option<View>,
    pub(super) dsinks: Option<View>,
    pub(super) dbias: Option<View>,
    pub(super) is_partial: bool,
}

impl Backward {
    /// The gradients of a `forward` call that has run with an LSE and without a cache. Of its options, the family
    /// and the margin apply here too; the softmax mode and the splits only concern the forward pass.
    pub fn new(forward: Forward, dout: View, dq: View, dk: View, dv: View) -> Self {
        Self { forward, dout, gradients: [dq, dk, dv], dlse: None, dsinks: None, dbias: None, is_partial: false }
    }

    /// Adds a gradient that arrives through the LSE: a contiguous f32 of its shape.
    pub fn dlse(self, dlse: impl Into<Option<View>>) -> Self {
        Self { dlse: dlse.into(), ..self }
    }

    /// Also writes the gradient of the sinks: a contiguous f32 (heads).
    pub fn dsinks(self, dsinks: impl Into<Option<View>>) -> Self {
        Self { dsinks: dsinks.into(), ..self }
    }

    /// Also writes the gradient of the bias or of the relative bias, in its shape and type, and with a last stride of 1.
    /// It is summed over each axis that is 1, in a fixed order. The batch must not be packed.
    pub fn dbias(self, dbias: impl Into<Option<View>>) -> Self {
        Self { dbias: dbias.into(), ..self }
    }

    /// Says that the output and the LSE cover more keys than the call has, as after a merge. `dq` is then these keys'
    /// share. The LSE is taken as it is, so the gradients have any error that it has.
    pub fn partial(self, is_partial: bool) -> Self {
        Self { is_partial, ..self }
    }

    /// The same call, by the method that needs only the row statistics in its workspace. Not a stable interface.
    #[doc(hidden)]
    pub fn with_least_workspace(mut self) -> Self {
        self.forward.options.overrides.dq = Some(DqMethod::OwnPass);
        self.forward.options.overrides.parts = Some([1, 1]);
        self
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = View> {
        self.forward.inputs.all().into_iter().chain(self.forward.outputs()).chain([self.dout]).chain(self.dlse)
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = View> {
        self.gradients.into_iter().chain(self.dsinks).chain(self.dbias)
    }
}
