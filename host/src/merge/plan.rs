//! Turns a merge into a launch, or says what is wrong with it. Only a refusal allocates.

use super::Merge;
use crate::error::{Result, require};
use crate::queue::Queue;
use crate::raw::View;
use crate::raw::shapes::expect;
use crate::raw::validate::{aligned, operand, writable};
use crate::{DType, Limits};
use ferroflash_kernels::merge::{CTA_ROWS, KERNELS, MAX_PARTS, Params, Part};
use ferroflash_kernels::params::Tensor;
use ferroflash_kernels::variants::Kernel;

/// Enough CTAs for each multiprocessor that the last ones leave little of the GPU idle.
const CTAS_PER_MULTIPROCESSOR: u64 = 64;

macro_rules! names {
    ($($index:literal)*) => { [$([concat!("part ", $index, "'s out"), concat!("part ", $index, "'s lse")]),*] };
}
const NAMES: [[&str; 2]; MAX_PARTS] = names!(0 1 2 3 4 5 6 7);

/// The type and the shapes that all parts and the result have.
pub(super) struct Shapes {
    pub dtype: DType,
    /// 1 if the shapes are packed, and so lack the batch axis.
    skipped: usize,
    extents: [usize; 4],
    lse_extents: [usize; 3],
}

impl Shapes {
    /// Those of the first part.
    pub fn of(parts: &[(View, View)]) -> Result<Self> {
        let count = parts.len();
        require!((1..=MAX_PARTS).contains(&count), "the number of parts", "{count}", "1 to {MAX_PARTS} in one merge");
        let ([name, _], dtype, shape) = (NAMES[0], parts[0].0.dtype(), parts[0].0.shape());
        require!(matches!(dtype, DType::F16 | DType::Bf16), "the type of {name}", "{dtype}", "f16 or bf16");
        let (has_axes, is_small) = (matches!(shape.len(), 3 | 4), shape.iter().all(|&extent| extent < 1 << 30));
        require!(has_axes, "the shape of {name}", "{shape:?}", "(batch, length, heads, dim) or (tokens, heads, dim)");
        require!(is_small, "the shape of {name}", "{shape:?}", "extents under 2^30");
        let extents @ [batch, tokens, heads, dim] = padded(shape, 1);
        require!(dim > 0 && dim.is_multiple_of(8), "the value dim", "{dim}", "a positive multiple of 8");
        Ok(Self { dtype, skipped: 4 - shape.len(), extents, lse_extents: [batch, heads, tokens] })
    }

    pub fn out(&self) -> &[usize] {
        &self.extents[self.skipped..]
    }

    pub fn lse(&self) -> &[usize] {
        &self.lse_extents[self.skipped..]
    }

    fn out_rows(&self, name: &str, view: &View) -> Result<Tensor> {
        expect(name, view, self.dtype, self.out())?;
        operand(name, view)
    }

    fn lse_rows(&self, name: &str, view: &View) -> Result<Tensor> {
        expect(name, view, DType::F32, self.lse())?;
        if !view.is_empty() {
            aligned(name, view.address(), size_of::<f32>() as u64)?;
        }
        let [_, batch, head, token] = padded(view.strides(), 0);
        Ok(tensor(view, [batch, token, head]))
    }
}

/// `values`, after as many of `filler` as make four.
fn padded<T: Copy>(values: &[T], filler: T) -> [T; 4] {
    let mut all = [filler; 4];
    all[4 - values.len()..].copy_from_slice(values);
    all
}

/// Takes the strides of batch, token and head in elements. Only one that is never stepped along can saturate.
fn tensor(view: &View, strides: [u64; 3]) -> Tensor {
    let [batch_stride, row_stride, head_stride] = strides.map(|n| n.saturating_mul(view.dtype().bytes() as u64));
    Tensor { address: view.address(), batch_stride, row_stride, head_stride }
}

pub(super) struct Plan {
    kernel: &'static Kernel,
    grid: u32,
    params: Params,
}

impl Plan {
    pub fn new(call: &Merge, limits: &Limits) -> Result<Self> {
        let shapes = Shapes::of(call.parts)?;
        let mut parts = [Part::default(); MAX_PARTS];
        for ((part, (out, lse)), [out_name, lse_name]) in parts.iter_mut().zip(call.parts).zip(NAMES) {
            *part = Part { out: shapes.out_rows(out_name, out)?, lse: shapes.lse_rows(lse_name, lse)? };
        }
        let merged = Part {
            out: shapes.out_rows("out", &call.out)?,
            lse: call.lse.map_or(Ok(Tensor::default()), |lse| shapes.lse_rows("lse", &lse))?,
        };
        for (name, view) in [("out", call.out)].into_iter().chain(call.lse.map(|lse| ("lse", lse))) {
            writable(name, &view)?;
        }

        let [batch, tokens, heads, dim] = shapes.extents.map(|extent| extent as u32);
        // The rows of `out` are apart in the address space, so their number fits.
        let rows = u64::from(batch) * u64::from(tokens) * u64::from(heads);
        let most_ctas = u64::from(limits.multiprocessors.max(1)) * CTAS_PER_MULTIPROCESSOR;
        Ok(Self {
            kernel: &KERNELS[usize::from(shapes.dtype == DType::Bf16)],
            grid: rows.div_ceil(CTA_ROWS.into()).min(most_ctas) as u32,
            params: Params { parts, merged, rows, tokens, heads, row_bytes: 2 * dim, count: call.parts.len() as u32 },
        })
    }

    pub fn launch(&self, queue: &mut impl Queue) -> Result<()> {
        queue.launch(self.kernel, self.grid, &self.params)
    }
}
