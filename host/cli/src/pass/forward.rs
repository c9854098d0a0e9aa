//! A forward pass on a device.

use crate::failure::Result;
use crate::problem::{Layout, Shape};
use crate::tensors::Outputs;
use ferroflash::inputs::{Inputs, OptionalInputs};
use ferroflash::reference::Row;
use ferroflash::{Attention, DType, Device, Element, Options, Tensor, TensorMut, TensorRef, Upstream};
use half::{bf16, f16};
use std::time::Duration;

/// Q, K and V, and any `qv`.
pub type Views<'a> = ([TensorRef<'a>; 3], Option<TensorRef<'a>>);

/// A forward pass with its outputs allocated.
pub struct Call<'a> {
    views: Views<'a>,
    options: Options,
    /// What it appends to.
    caches: Option<[TensorMut<'a>; 2]>,
    extras: OptionalInputs<Tensor>,
    out: Tensor,
    lse: Tensor,
    /// Empty, unless a backward pass follows.
    dout: &'a Tensor,
    pub shape: Shape,
    pub layout: Layout,
}

impl<'a> Call<'a> {
    /// The outputs start as NaN, so that a row which the kernel skips fails the check.
    pub(super) fn new(
        dout: &'a Tensor,
        views: Views<'a>,
        caches: Option<[TensorMut<'a>; 2]>,
        shape: &Shape,
        layout: Layout,
        options: Options,
    ) -> Result<Self> {
        let device = dout.device();
        let out = Tensor::nans(device, shape.types.out, &shape.stored_out(layout).shape)?;
        let lse = Tensor::nans(device, DType::F32, &shape.stored_lse())?;
        Ok(Self {
            views,
            options,
            caches,
            extras: shape.extras.upload(device)?,
            out,
            lse,
            dout,
            shape: shape.clone(),
            layout,
        })
    }

    pub fn set_options(&mut self, options: Options) {
        self.options = options;
    }

    pub fn device(&self) -> &Device {
        self.out.device()
    }

    pub fn attention(&self) -> Attention<'_> {
        attention(self.views, &self.extras, self.options)
    }

    /// Its results and `dout`, for a backward pass.
    pub fn upstream(&self) -> Result<Upstream<'_>> {
        let stored = self.shape.stored_out(self.layout);
        Ok(Upstream::from_views(stored.view(self.out.view())?, &self.lse, stored.view(self.dout.view())?))
    }

    /// Where a row starts in the output, and where it is in the LSE.
    fn locate(&self, row: Row) -> (usize, usize) {
        let [_, heads, queries] = self.shape.lse();
        (self.layout.locate(self.shape.out(), row), (row.batch * heads + row.head) * queries + row.query)
    }

    /// Makes a row NaN again, so that an earlier launch cannot pass the check for a later one.
    pub fn spoil_row(&mut self, row: Row) -> Result<()> {
        let ((out, lse), dim) = (self.locate(row), self.shape.out().dim);
        match self.shape.types.out {
            DType::F16 => self.out.write(out, &vec![f16::NAN; dim]),
            _ => self.out.write(out, &vec![bf16::NAN; dim]),
        }?;
        Ok(self.lse.write(lse, &[f32::NAN])?)
    }

    /// Downloads one row of the output, and returns its LSE.
    pub fn read_row(&self, row: Row, into: &mut [f32]) -> ferroflash::Result<f32> {
        let ((out, lse), mut value) = (self.locate(row), [0.0]);
        read_widened(&self.out, out, into)?;
        self.lse.read(lse, &mut value).map(|()| value[0])
    }

    /// Launches it `runs` times, at least once, and returns the median time in milliseconds.
    pub fn time(&mut self, device: &Device, runs: usize) -> Result<f64> {
        let attention = attention(self.views, &self.extras, self.options);
        let mut out = self.shape.stored_out(self.layout).view(self.out.view_mut())?;
        let times = device.time(runs, || {
            let (out, lse) = (out.reborrow(), Some(self.lse.view_mut()));
            match &mut self.caches {
                Some([k, v]) => device.append_and_forward_into(&attention, [k.reborrow(), v.reborrow()], out, lse),
                None => device.forward_into(&attention, out, lse),
            }
        })?;
        Ok(median_milliseconds(times))
    }

    pub fn download(&self) -> Result<Outputs> {
        Ok(Outputs {
            out: self.out.to_bytes()?,
            lse: self.lse.to_vec()?,
            shape: self.shape.clone(),
            layout: self.layout,
        })
    }
}

pub fn attention<'a>(
    ([q, k, v], qv): Views<'a>,
    extras: &'a OptionalInputs<Tensor>,
    options: Options,
) -> Attention<'a> {
    Attention::from_inputs(Inputs::new(q, k, v, OptionalInputs { qv, ..extras.map(Tensor::view) })).options(options)
}

/// Downloads consecutive elements of a tensor of f16, bf16 or f32.
pub fn read_widened(tensor: &Tensor, offset: usize, into: &mut [f32]) -> ferroflash::Result<()> {
    fn read<T: Element>(tensor: &Tensor, offset: usize, into: &mut [f32]) -> ferroflash::Result<()> {
        let mut narrow = vec![T::from_f32(0.0); into.len()];
        tensor.read(offset, &mut narrow)?;
        into.iter_mut().zip(narrow).for_each(|(wide, narrow)| *wide = narrow.to_f32());
        Ok(())
    }
    match tensor.dtype() {
        DType::F16 => read::<f16>(tensor, offset, into),
        DType::Bf16 => read::<bf16>(tensor, offset, into),
        _ => tensor.read(offset, into),
    }
}

/// Of at least one time.
pub fn median_milliseconds(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]).as_secs_f64() * 1e3 / 2.0
}
