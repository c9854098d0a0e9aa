//! Runs a case on a device.

use crate::{
    case::{Case, rounded, with_types},
    extras::Extras,
    judge::{Outputs, Values, judge},
    placed::Placed,
};
use anyhow::{Context, Result, ensure};
use ferroflash::{
    DType, Device, Element, Options,
    raw::{Forward, Stream, View, Workspace},
};
use ferroflash_tests::Config;
use std::{env, fmt::Debug, ops::Range};

/// The bytes of the output and of the LSE, in row-major order.
pub type Bits = Vec<u8>;

/// Runs `case`, and returns the result if it is right.
pub fn check(device: &Device, config: Config, case: &Case) -> Result<Bits> {
    fn run<Q: Element, KV: Element, T: Element>(device: &Device, config: Config, case: &Case) -> Result<Bits> {
        Call::<T, Q, KV>::new(device, config, case)?.run()
    }
    trace(case);
    with_types!(case, run(device, config, case)).with_context(|| format!("{case:?}"))
}

pub fn trace(case: &impl Debug) {
    if env::var_os("FERROFLASH_TEST_TRACE").is_some() {
        eprintln!("{case:?}");
    }
}

pub fn check_all(device: &Device, config: Config, cases: &[Case]) -> Result<()> {
    each(cases, |case| check(device, config, case))
}

/// Checks every case, even after a failure.
pub fn each<C, R>(cases: &[C], check: impl Fn(&C) -> Result<R>) -> Result<()> {
    ensure!(!cases.is_empty(), "the test has no cases");
    let errors = cases.iter().filter_map(|case| check(case).err());
    let errors: Vec<String> = errors.map(|error| format!("{error:#}")).collect();
    let shown = &errors[..errors.len().min(3)];
    ensure!(errors.is_empty(), "{} of {} cases failed, first:\n{}", errors.len(), cases.len(), shown.join("\n"));
    Ok(())
}

/// Work that is laid out on a device, and can judge its results.
pub trait Launch {
    fn device(&self) -> &Device;

    /// Loads its kernels.
    fn preload(&self) -> Result<()>;

    /// Queues it on `stream`.
    ///
    /// # Safety
    /// The stream must belong to the device's context, and finish before `self` is used again or dropped.
    unsafe fn enqueue(&self, stream: Stream) -> Result<()>;

    /// Checks the results against the accuracy rule, and that nothing else was written.
    fn verify(&self) -> Result<Bits>;

    /// Whether the results are still all NaN.
    fn is_untouched(&self) -> Result<bool>;

    /// Runs on the device's stream, and verifies.
    fn run(&self) -> Result<Bits> {
        // SAFETY: reading and dropping tensors is ordered after the device's own stream.
        unsafe { self.enqueue(self.device().stream()) }?;
        self.verify()
    }
}

/// A case laid out on a device, for tests that need the steps of [`check`] one by one. `T` is the output's type.
pub struct Call<T, Q = T, KV = Q> {
    pub device: Device,
    pub case: Case,
    pub options: Options,
    q: Input<Q>,
    kv: [Input<KV>; 2],
    pub extras: Extras,
    out: Placed<T>,
    lse: Placed<f32>,
    workspace: Placed<f32>,
}

/// A tensor, and what it holds.
struct Input<T> {
    placed: Placed<T>,
    values: Vec<T>,
}

impl<T: Element> Input<T> {
    fn new(device: &Device, case: &Case, index: usize) -> Result<Self> {
        Ok(Self { placed: Placed::new(device, case.shapes()[index], case.layouts[index])?, values: Vec::new() })
    }

    fn store(&mut self, numbers: &[f32]) -> Result<()> {
        self.values = self.placed.store(&rounded(numbers))?;
        Ok(())
    }

    fn expect_unchanged(&self, name: &'static str) -> Result<()> {
        ensure!(bytes(&self.placed.load().context(name)?) == bytes(&self.values), "{name} was written");
        Ok(())
    }
}

impl<T: Element, Q: Element, KV: Element> Call<T, Q, KV> {
    /// The outputs and the workspace start as NaN.
    pub fn new(device: &Device, config: Config, case: &Case) -> Result<Self> {
        let mut call = Self {
            device: device.clone(),
            case: *case,
            options: case.options().arch(config.arch).softmax(config.softmax),
            q: Input::new(device, case, 0)?,
            kv: [Input::new(device, case, 1)?, Input::new(device, case, 2)?],
            extras: Extras::new(device, case)?,
            out: Placed::new(device, case.shapes()[3], case.layouts[3])?,
            lse: Placed::flat(device, if case.lse { case.batch * case.heads * case.seqlen_q } else { 0 })?,
            workspace: Placed::flat(device, 0)?,
        };
        let plan = device.engine().plan(&call.forward()?)?;
        let has_mode = config.is_auto() || plan.softmax() == config.softmax;
        ensure!(plan.arch() == config.arch && has_mode, "the plan is for {}", plan.kernel());
        call.workspace = Placed::flat(device, plan.workspace_bytes().div_ceil(size_of::<f32>()))?;
        call.store(case.numbers())?;
        Ok(call)
    }

    /// Changes the inputs' values in place, and clears the outputs. The workspace keeps what the last run left.
    pub fn reseed(&mut self, seed: u64) -> Result<()> {
        self.case.seed = seed;
        self.extras.store_masks(&self.case)?;
        self.out.clear()?;
        self.lse.clear()?;
        self.store(self.case.numbers())
    }

    /// Changes the offsets in place, to as many others.
    pub fn repack(&mut self, offsets: [&'static [i32]; 2]) -> Result<()> {
        self.case.offsets = Some(offsets);
        self.extras.store_offsets(offsets)?;
        self.reseed(self.case.seed)
    }

    /// Fills every token with `spoiler` but these queries and these keys, and clears the outputs.
    pub fn spoil_all_but(&mut self, [queries, keys]: &[Range<usize>; 2], spoiler: f32) -> Result<()> {
        self.reseed(self.case.seed)?;
        let mut all = self.case.numbers();
        for ((numbers, kept), shape) in all.iter_mut().zip([queries, keys, keys]).zip(self.case.shapes()) {
            let width = shape[2] * shape[3];
            numbers[..kept.start * width].fill(spoiler);
            numbers[kept.end * width..].fill(spoiler);
        }
        self.store(all)
    }

    /// Q, K, V and the output, each with a batch axis.
    pub fn views(&self) -> [View; 4] {
        [self.q.placed.view, self.kv[0].placed.view, self.kv[1].placed.view, self.out.view]
    }

    pub fn forward(&self) -> Result<Forward> {
        let case @ Case { batch, heads, seqlen_q, .. } = self.case;
        let [q, k, v, out] = self.views().map(|view| case.seen(view));
        let lse = View::contiguous(self.lse.view.address(), DType::F32, case.axes(&[batch, heads, seqlen_q]))?;
        let inputs = case.call_inputs([q?, k?, v?], self.extras.views()?)?;
        Ok(Forward::from_inputs(inputs, out?).lse(case.lse.then_some(lse)).options(self.options))
    }

    pub fn fill_workspace(&mut self, pattern: u64) -> Result<()> {
        let halves = [pattern as u32, (pattern >> 32) as u32].map(f32::from_bits);
        let words = self.workspace.view.span_bytes() as usize / size_of::<f32>();
        self.workspace.store(&halves.into_iter().cycle().take(words).collect::<Vec<_>>()).map(drop)
    }

    pub fn workspace(&self) -> Workspace {
        Workspace::new(self.workspace.view.address(), self.workspace.view.span_bytes() as usize)
    }

    /// Runs on the device's stream, and returns what [`Call::outputs`] does.
    pub fn run_unjudged(&self) -> Result<Outputs<T>> {
        // SAFETY: reading and dropping tensors is ordered after the device's own stream.
        unsafe { self.enqueue(self.device.stream()) }?;
        self.outputs()
    }

    /// The output and the LSE, if nothing else was written.
    pub fn outputs(&self) -> Result<Outputs<T>> {
        self.device.synchronize()?;
        self.workspace.load().context("workspace")?;
        self.q.expect_unchanged("q")?;
        self.kv.iter().zip(["k", "v"]).try_for_each(|(input, name)| input.expect_unchanged(name))?;
        Ok((self.out.load().context("out")?, self.lse.load().context("lse")?))
    }

    /// The rows that the last run left to the fallback, if the case's overrides count them.
    pub fn redone_rows(&self) -> Result<usize> {
        ensure!(self.case.overrides.counts_redone, "the case does not count them");
        Ok(self.workspace.load()?[ferroflash::lab::REDONE_WORD].to_bits() as usize)
    }

    /// What Q, K and V hold.
    pub fn values(&self) -> Values<'_, Q, KV> {
        (&self.q.values, self.kv.each_ref().map(|input| &input.values[..]))
    }

    pub fn judge(&self, outputs: &Outputs<T>) -> Result<()> {
        let plan = self.device.engine().plan(&self.forward()?)?;
        judge(&self.case, &self.extras, self.values(), &plan, self.options, outputs)
    }

    /// Replaces Q, K and V.
    pub fn store(&mut self, [q, k, v]: [Vec<f32>; 3]) -> Result<()> {
        self.q.store(&q)?;
        self.kv.iter_mut().zip([k, v]).try_for_each(|(input, numbers)| input.store(&numbers))?;
        Ok(self.device.synchronize()?)
    }
}

impl<T: Element, Q: Element, KV: Element> Launch for Call<T, Q, KV> {
    fn device(&self) -> &Device {
        &self.device
    }

    fn preload(&self) -> Result<()> {
        Ok(self.device.engine().preload(&self.forward()?)?)
    }

    unsafe fn enqueue(&self, stream: Stream) -> Result<()> {
        // SAFETY: every view lies in a tensor of its own, which `self` keeps alive.
        Ok(unsafe { self.device.engine().forward(&self.forward()?, self.workspace(), stream) }?)
    }

    fn verify(&self) -> Result<Bits> {
        let outputs = self.outputs()?;
        self.judge(&outputs)?;
        Ok([bytes(&outputs.0), bytes(&outputs.1)].concat())
    }

    fn is_untouched(&self) -> Result<bool> {
        Ok(self.out.load()?.iter().all(|x| x.to_f32().is_nan()) && self.lse.load()?.iter().all(|x| x.is_nan()))
    }
}

pub fn bytes<T: Element>(values: &[T]) -> &[u8] {
    bytemuck::cast_slice(values)
}
