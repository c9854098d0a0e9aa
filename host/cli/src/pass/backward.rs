//! A backward pass on a device, and its results.

use super::forward::{Call, median_milliseconds, read_widened};
use crate::failure::Result;
use crate::problem::{Operand, Operands, Table};
use crate::tensors::Named;
use ferroflash::reference::{Gradient, Row};
use ferroflash::{DType, Device, Options, Tensor};

/// A backward pass with its gradients allocated. They start as NaN, so that a row which is skipped fails the check.
pub struct BackwardCall<'a> {
    forward: &'a Call<'a>,
    options: Options,
    dlse: Option<Tensor>,
    gradients: [Tensor; 3],
    dsinks: Option<Tensor>,
    dbias: Option<Tensor>,
}

impl<'a> BackwardCall<'a> {
    /// `forward` has run.
    pub fn new(forward: &'a Call<'a>, options: Options) -> Result<Self> {
        let (shape, device, stored) = (&forward.shape, forward.device(), forward.shape.stored(forward.layout));
        let [dq, dk, dv] = Operand::QKV.map(|input| Tensor::nans(device, shape.types.q, &stored[input].shape));
        let dlse = shape.extras.dlse.as_ref().map(|Table { shape, values }| Tensor::from_slice(device, shape, values));
        let dsinks = shape.extras.sinks.as_ref().map(|sinks| Tensor::nans(device, DType::F32, &sinks.shape));
        let dbias = shape.learned_bias().map(|bias| Tensor::nans(device, bias.dtype, &bias.shape)).transpose()?;
        let (dlse, dsinks) = (dlse.transpose()?, dsinks.transpose()?);
        Ok(Self { forward, options, dlse, gradients: [dq?, dk?, dv?], dsinks, dbias })
    }

    /// As [`Call::time`].
    pub fn time(&mut self, device: &Device, runs: usize) -> Result<f64> {
        let attention = self.forward.attention().options(self.options);
        let upstream = self.forward.upstream()?;
        let upstream = self.dlse.as_ref().map_or(upstream, |dlse| upstream.dlse(dlse));
        let (Operands { q, k, v, .. }, [dq, dk, dv]) =
            (self.forward.shape.stored(self.forward.layout), &mut self.gradients);
        let (mut dq, mut dk, mut dv) = (q.view(dq.view_mut())?, k.view(dk.view_mut())?, v.view(dv.view_mut())?);
        let times = device.time(runs, || {
            let gradients = [dq.reborrow(), dk.reborrow(), dv.reborrow()];
            let [dsinks, dbias] =
                [&mut self.dsinks, &mut self.dbias].map(|tensor| tensor.as_mut().map(Tensor::view_mut));
            device.backward_with_bias_into(&attention, &upstream, gradients, dsinks, dbias)
        })?;
        Ok(median_milliseconds(times))
    }

    /// Downloads one row of a gradient.
    pub fn read_row(&self, gradient: Gradient, row: Row, into: &mut [f32]) -> ferroflash::Result<()> {
        let (shape, [dq, dk, dv]) = (&self.forward.shape, &self.gradients);
        let (tensor, extents) = match gradient {
            Gradient::Dq => (dq, shape.q),
            Gradient::Dk => (dk, shape.k),
            Gradient::Dv => (dv, shape.v),
            Gradient::Dbias => return self.dbias.iter().try_for_each(|dbias| read_bias_row(dbias, row, into)),
            _ => return self.dsinks.iter().try_for_each(|dsinks| dsinks.read(row.head, into)),
        };
        read_widened(tensor, self.forward.layout.locate(extents, row), into)
    }

    /// Every gradient, as it goes into a file.
    pub fn download(&self) -> Result<Vec<Named>> {
        let tensors = ["dq", "dk", "dv", "dsinks"].into_iter().zip(self.gradients.iter().chain(&self.dsinks));
        let shape = &self.forward.shape.extras.masks.stored_bias;
        let dbias = self.dbias.iter().map(|dbias| Ok(Named { shape: shape.clone(), ..Named::of("dbias", dbias)? }));
        tensors.map(|(name, tensor)| Named::of(name, tensor)).chain(dbias).collect()
    }
}

fn read_bias_row(dbias: &Tensor, row: Row, into: &mut [f32]) -> ferroflash::Result<()> {
    let index = match *dbias.shape() {
        [_, heads, queries, _] => (row.batch * heads + row.head) * queries + row.query,
        _ => row.head,
    };
    read_widened(dbias, index * into.len(), into)
}
