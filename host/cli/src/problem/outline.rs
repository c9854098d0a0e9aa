//! A problem's calls at a made-up address, and their plans.

use super::layout::Layout;
use super::masks::Bytes;
use super::operands::Operands;
use super::shape::Shape;
use crate::failure::Result;
use ferroflash::inputs::Inputs;
use ferroflash::raw::{Backward, Forward, View};
use ferroflash::{BackwardPlan, DType, Device, Options, Overrides, Plan};

/// The made-up address.
const ALIGNED: u64 = 256;

impl Shape {
    /// A call with these shapes: fit to plan and preload, never to run.
    pub fn outline(&self, layout: Layout, options: Options) -> Result<Forward> {
        let views @ Operands { k_new, v_new, .. } = self.views(layout)?;
        let ([q, k, v], qv) = self.attended(&views, |k, dim| k.narrow(k.shape().len() - 1, 0..dim))?;
        let out = self.stored_out(layout).at(ALIGNED, self.types.out)?;
        let optional = self.extras.convert(|_, dtype, shape| View::contiguous(ALIGNED, dtype, shape))?;
        let over = |k, v| Forward::from_inputs(Inputs::new(q, k, v, optional), out).qv(qv);
        let call = if self.appends() { over(k_new, v_new).append_to(k, v) } else { over(k, v) };
        Ok(call.lse(View::contiguous(ALIGNED, DType::F32, &self.stored_lse())?).options(options))
    }

    /// As [`Shape::outline`]. Each gradient is laid out as its input.
    pub fn backward_outline(&self, layout: Layout, options: Options) -> Result<Backward> {
        let Operands { q, k, v, dout, .. } = self.views(layout)?;
        let [dlse, dsinks] = [&self.extras.dlse, &self.extras.sinks]
            .map(|table| table.as_ref().map(|table| View::contiguous(ALIGNED, DType::F32, &table.shape)).transpose());
        let dbias = self.learned_bias().map(|bias| View::contiguous(ALIGNED, bias.dtype, &bias.shape)).transpose()?;
        Ok(Backward::new(self.outline(layout, options)?, dout, q, k, v).dlse(dlse?).dsinks(dsinks?).dbias(dbias))
    }

    /// The bias, if a backward pass gives its gradient.
    pub fn learned_bias(&self) -> Option<&Bytes> {
        self.extras.masks.any_bias().filter(|_| !self.is_packed())
    }

    /// The forward pass's plan. A backward pass must have one too.
    pub fn plan(&self, device: &Device, layout: Layout, options: Options) -> Result<Plan> {
        let forward = if self.backward { forward_options(options) } else { options };
        let plan = device.engine().plan(&self.outline(layout, forward)?)?;
        self.backward_plan(device, layout, options).map(|_| plan)
    }

    /// Of a shape that has a backward pass.
    pub fn backward_plan(&self, device: &Device, layout: Layout, options: Options) -> Result<Option<BackwardPlan>> {
        self.backward.then(|| Ok(device.engine().plan_backward(&self.backward_outline(layout, options)?)?)).transpose()
    }

    fn views(&self, layout: Layout) -> Result<Operands<View>> {
        let (stored, dtypes) = (self.stored(layout), self.types.stored());
        Operands::try_from_fn(|operand| stored[operand].at(ALIGNED, dtypes[operand]))
    }
}

/// The options of the forward pass that comes before a backward one. Overrides are meant for the latter.
pub fn forward_options(options: Options) -> Options {
    options.overrides(Overrides::default())
}
