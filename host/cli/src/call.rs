//! Inputs on a device, a forward pass over them, and its results.

use crate::failure::Result;
use crate::file::Named;
use crate::shape::{Layout, Shape};
use ferroflash::inputs::{Inputs, OptionalInputs};
use ferroflash::reference::{Array, Row};
use ferroflash::{Attention, DType, Device, Element, Options, Tensor, TensorMut, TensorRef, Upstream, lab};
use half::{bf16, f16};
use std::time::Duration;

/// [`Inputs`](crate::inputs::Inputs) on a device.
pub struct Uploaded {
    pub layout: Layout,
    pub tensors: [Tensor; 6],
}

impl Uploaded {
    fn views(&self, shape: &Shape) -> Result<[TensorRef<'_>; 3]> {
        let stored = shape.stored(self.layout);
        let [q, k, v] = std::array::from_fn(|index| stored[index].view(self.tensors[index].view()));
        Ok([q?, k?, v?])
    }

    /// Runs a pass of its own, and counts the rows that the fallback computed again.
    pub fn redone_rows(&self, shape: &Shape, options: Options) -> Result<usize> {
        let device = self.tensors[0].device();
        let extras = shape.extras.upload(device)?;
        Ok(lab::redone_rows(device, attention(self.views(shape)?, &extras, options))?)
    }

    /// For a shape that appends nothing.
    pub fn call(&self, shape: &Shape, options: Options) -> Result<Call<'_>> {
        Call::new(&self.tensors[5], self.views(shape)?, None, shape, self.layout, options)
    }

    /// For any shape. The lengths stay as they are, so every launch appends to the same slots.
    pub fn call_mut(&mut self, shape: &Shape, options: Options) -> Result<Call<'_>> {
        if !shape.appends() {
            return self.call(shape, options);
        }
        let (stored, [q, k, v, k_new, v_new, dout]) = (shape.stored(self.layout), &mut self.tensors);
        let caches = [stored[1].view(k.view_mut())?, stored[2].view(v.view_mut())?];
        let (k, v) = (stored[3].view(k_new.view())?, stored[4].view(v_new.view())?);
        Call::new(dout, [stored[0].view(q.view())?, k, v], Some(caches), shape, self.layout, options)
    }

    /// Downloads `k` and `v`, if the shape appends to them. Their descales come too.
    pub fn caches(&self, shape: &Shape) -> Result<Vec<Named>> {
        let (stored, caches) = (shape.stored(self.layout), [(1, "k_cache"), (2, "v_cache")]);
        let named = |(index, name): (usize, _)| {
            Ok(Named { shape: stored[index].shape.clone(), ..Named::of(name, &self.tensors[index])? })
        };
        let descales = ["k_descale", "v_descale"].into_iter().zip(&shape.extras.descales[1..]);
        let descales = descales.filter_map(|(name, table)| Some(Ok(Named::of_table(name, table.as_ref()?))));
        if shape.appends() { caches.into_iter().map(named).chain(descales).collect() } else { Ok(Vec::new()) }
    }
}

/// A forward pass with its outputs allocated.
pub struct Call<'a> {
    /// Q, K and V.
    views: [TensorRef<'a>; 3],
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
    fn new(
        dout: &'a Tensor,
        views: [TensorRef<'a>; 3],
        caches: Option<[TensorMut<'a>; 2]>,
        shape: &Shape,
        layout: Layout,
        options: Options,
    ) -> Result<Self> {
        let device = dout.device();
        let out = Tensor::nans(device, shape.types.out, &shape.stored_out(layout).shape)?;
        let lse = Tensor::nans(device, DType::F32, &shape.stored_lse())?;
        Ok(Self { views, options, caches, extras: shape.extras.upload(device)?, out, lse, dout, shape: *shape, layout })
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
        let ((out, lse), [.., dim]) = (self.locate(row), self.shape.out());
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
        Ok(Outputs { out: self.out.to_bytes()?, lse: self.lse.to_vec()?, shape: self.shape, layout: self.layout })
    }
}

pub fn attention<'a>(
    [q, k, v]: [TensorRef<'a>; 3],
    extras: &'a OptionalInputs<Tensor>,
    options: Options,
) -> Attention<'a> {
    Attention::from_inputs(Inputs::new(q, k, v, extras.map(Tensor::view))).options(options)
}

/// Downloads consecutive elements of a 16-bit tensor.
pub fn read_widened(tensor: &Tensor, offset: usize, into: &mut [f32]) -> ferroflash::Result<()> {
    fn read<T: Element>(tensor: &Tensor, offset: usize, into: &mut [f32]) -> ferroflash::Result<()> {
        let mut narrow = vec![T::from_f32(0.0); into.len()];
        tensor.read(offset, &mut narrow)?;
        into.iter_mut().zip(narrow).for_each(|(wide, narrow)| *wide = narrow.to_f32());
        Ok(())
    }
    if tensor.dtype() == DType::F16 { read::<f16>(tensor, offset, into) } else { read::<bf16>(tensor, offset, into) }
}

/// Of at least one time.
pub fn median_milliseconds(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]).as_secs_f64() * 1e3 / 2.0
}

/// The results of a [`Call`], on the host.
pub struct Outputs {
    pub out: Vec<u8>,
    pub lse: Vec<f32>,
    pub shape: Shape,
    pub layout: Layout,
}

impl Outputs {
    pub fn out_array(&self) -> Result<Array<'_>> {
        self.shape.stored_out(self.layout).array(&self.out, self.shape.types.out)
    }
}
