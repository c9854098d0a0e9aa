//! Runs a case forward and then backward on a device.

use super::judge::judge;
use crate::{
    case::{Case, Values, rounded},
    check::{Bits, Call, Launch, bytes, each, trace},
    extras::{Contents, Order, Stored},
    placed::Placed,
};
use anyhow::{Context, Result, ensure};
use ferroflash::{
    DType, Device, Element,
    half::{bf16, f16},
    random,
    raw::{Backward, Stream, View, Workspace},
};
use ferroflash_tests::{Config, Suite};
use std::ops::Range;

/// Runs `case`, and returns the bytes of its gradients if both passes are right.
pub fn check(device: &Device, config: Config, case: &Case) -> Result<Bits> {
    trace(case);
    let result = match case.dtype {
        DType::F16 => Training::<f16>::new(device, config, case).and_then(|training| training.run()),
        _ => Training::<bf16>::new(device, config, case).and_then(|training| training.run()),
    };
    result.with_context(|| format!("{case:?}"))
}

pub fn check_all(device: &Device, config: Config, cases: &[Case]) -> Result<()> {
    each(cases, |case| check(device, config, case))
}

/// Adds a test for each named list of cases.
pub fn add_tables<const N: usize>(suite: &mut Suite, config: Config, tables: [(&str, Vec<Case>); N]) {
    for (name, cases) in tables {
        suite.add(&format!("backward::{name}"), move |device| check_all(device, config, &cases));
    }
}

/// dQ, dK and dV in row-major order, and the sinks' gradient, which is empty without sinks.
pub type Gradients<T> = ([Vec<T>; 3], Vec<f32>);

/// A forward call with the tensors of its backward pass.
pub struct Training<T> {
    pub call: Call<T>,
    /// Each with what it holds.
    pub dout: (Placed<T>, Vec<T>),
    pub dlse: (Placed<f32>, Vec<f32>),
    gradients: [Placed<T>; 3],
    dsinks: Placed<f32>,
    dbias: Option<Stored>,
    workspace: Placed<f32>,
}

impl<T: Element> Training<T> {
    /// The gradients and the workspace start as NaN.
    pub fn new(device: &Device, config: Config, case: &Case) -> Result<Self> {
        let place = |index: usize| Placed::new(device, case.shapes()[index], case.gradient_layouts[index]);
        let rows = case.batch * case.heads * case.seqlen_q;
        let call = Call::new(device, config, &Case { lse: true, ..*case })?;
        let is_learned = case.offsets.is_none() && case.masks.bias.is_some_and(|bias| bias.is_learned);
        let like = |bias: &Stored| Stored::new(device, Contents { order: Order::RowMajor, ..bias.contents.clone() });
        let dbias = call.extras.0.any_bias().filter(|_| is_learned).map(|(_, bias)| like(bias)).transpose()?;
        let mut training = Self {
            call,
            dbias,
            dout: (place(3)?, Vec::new()),
            dlse: (Placed::flat(device, if case.dlse { rows } else { 0 })?, Vec::new()),
            gradients: [place(0)?, place(1)?, place(2)?],
            dsinks: Placed::flat(device, case.sinks.map_or(0, |_| case.heads))?,
            workspace: Placed::flat(device, 0)?,
        };
        let plan = device.engine().plan_backward(&training.backward()?)?;
        ensure!(plan.arch() == config.arch, "the plan is for {}", plan.arch());
        training.workspace = Placed::flat(device, plan.workspace_bytes().div_ceil(size_of::<f32>()))?;
        training.reset()?;
        Ok(training)
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace.view.span_bytes() as usize
    }

    pub fn kernels(&self) -> Result<Vec<&'static str>> {
        Ok(self.call.device.engine().plan_backward(&self.backward()?)?.kernels().collect())
    }

    /// Gives the pass less workspace than its plan asks for.
    pub fn limit_workspace(&mut self, bytes: usize) -> Result<()> {
        self.workspace = Placed::flat(&self.call.device, bytes / size_of::<f32>())?;
        Ok(())
    }

    /// Draws the upstream gradients from the case's seed, and clears the results. The workspace keeps its contents.
    pub fn reset(&mut self) -> Result<()> {
        let (case, rows) = (self.call.case, self.dlse.0.view.shape()[3]);
        let mut dout = random::normal::<f32>(case.shapes()[3].iter().product(), !case.seed);
        if matches!(case.values, Values::Positive) {
            dout.iter_mut().for_each(|x| *x += 1.0);
        }
        self.dout.1 = self.dout.0.store(&rounded(&dout))?;
        if rows > 0 {
            self.dlse.1 = self.dlse.0.store(&random::normal(rows, !case.seed ^ 1))?;
        }
        self.gradients.iter_mut().try_for_each(Placed::clear)?;
        self.dsinks.clear()?;
        self.dbias.iter_mut().try_for_each(|dbias| dbias.fill(&vec![0xff; dbias.contents.bytes.len()]))?;
        Ok(self.call.device.synchronize()?)
    }

    /// As [`Call::spoil_all_but`], with dO too.
    pub fn spoil_all_but(&mut self, sequence: &[Range<usize>; 2], spoiler: f32) -> Result<()> {
        self.call.spoil_all_but(sequence, spoiler)?;
        self.reset()?;
        let ([.., heads, dim], (placed, values)) = (self.call.case.shapes()[3], &mut self.dout);
        values[..sequence[0].start * heads * dim].fill(T::from_f32(spoiler));
        values[sequence[0].end * heads * dim..].fill(T::from_f32(spoiler));
        placed.store(values).map(drop)
    }

    fn backward(&self) -> Result<Backward> {
        let case @ Case { batch, heads, seqlen_q, .. } = self.call.case;
        let [dq, dk, dv] = self.gradients.each_ref().map(|placed| case.seen(placed.view));
        let dlse = View::contiguous(self.dlse.0.view.address(), DType::F32, case.axes(&[batch, heads, seqlen_q]))?;
        let dsinks = View::contiguous(self.dsinks.view.address(), DType::F32, &[heads])?;
        let call = Backward::new(self.call.forward()?, case.seen(self.dout.0.view)?, dq?, dk?, dv?);
        let dbias = self.dbias.as_ref().map(Stored::view).transpose()?;
        Ok(call.dlse(case.dlse.then_some(dlse)).dsinks(case.sinks.map(|_| dsinks)).dbias(dbias))
    }

    /// The gradient of the bias, if the case asks for it.
    pub fn dbias(&self) -> Result<Option<Contents>> {
        self.dbias.as_ref().map(Stored::load).transpose().context("dbias")
    }

    /// Runs on the device's stream, and returns the gradients if nothing else was written.
    pub fn run_unjudged(&self) -> Result<Gradients<T>> {
        // SAFETY: reading and dropping tensors is ordered after the device's own stream.
        unsafe { self.enqueue(self.call.device.stream()) }?;
        self.gradients()
    }

    fn gradients(&self) -> Result<Gradients<T>> {
        self.call.device.synchronize()?;
        self.workspace.load().context("the backward pass's workspace")?;
        ensure!(bytes(&self.dout.0.load().context("dout")?) == bytes(&self.dout.1), "dout was written");
        let [dq, dk, dv] = self.gradients.each_ref().map(Placed::load);
        Ok(([dq.context("dq")?, dk.context("dk")?, dv.context("dv")?], self.dsinks.load().context("dsinks")?))
    }
}

impl<T: Element> Launch for Training<T> {
    fn device(&self) -> &Device {
        &self.call.device
    }

    fn preload(&self) -> Result<()> {
        self.call.preload()?;
        Ok(self.device().engine().preload_backward(&self.backward()?)?)
    }

    unsafe fn enqueue(&self, stream: Stream) -> Result<()> {
        let workspace = Workspace::new(self.workspace.view.address(), self.workspace_bytes());
        // SAFETY: every view lies in a tensor of its own, which `self` keeps alive.
        unsafe {
            self.call.enqueue(stream)?;
            Ok(self.device().engine().backward(&self.backward()?, workspace, stream)?)
        }
    }

    fn verify(&self) -> Result<Bits> {
        let (gradients, outputs) = (self.gradients()?, self.call.outputs()?);
        self.call.judge(&outputs).context("forward")?;
        judge(self, &outputs, &gradients)?;
        let own = gradients.0.iter().flat_map(|values| bytes(values)).chain(bytes(&gradients.1)).copied();
        Ok(own.chain(self.dbias()?.into_iter().flat_map(|dbias| dbias.bytes)).collect())
    }

    fn is_untouched(&self) -> Result<bool> {
        Ok(self.call.is_untouched()? && self.gradients()?.0.iter().flatten().all(|x| x.to_f32().is_nan()))
    }
}
