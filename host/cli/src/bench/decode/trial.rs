//! A case on the device: a launch for each cache, timed and checked.

use super::cases::{Case, DIM};
use super::graph::Context;
use super::pool::Pool;
use super::sample::{GROUP, Sample};
use crate::bench::cells::LAYOUT;
use crate::failure::{Failure, Result};
use crate::pass::median_milliseconds;
use ferroflash::inputs::{Inputs, OptionalInputs};
use ferroflash::raw::{Forward, View, Workspace};
use ferroflash::reference::Row;
use ferroflash::{DType, Device, Options, Plan, Tensor, random};
use half::bf16;
use std::time::{Duration, Instant};

/// Few enough that the driver's queue of launches never fills.
const HOST_BATCH: usize = 200;

pub struct Trial<'a> {
    device: &'a Device,
    case: &'a Case,
    pool: &'a Pool,
    q: Tensor,
    lists: OptionalInputs<Tensor>,
    /// Those of all launches, one after another.
    out: Tensor,
    lse: Tensor,
    samples: Vec<Sample>,
}

/// One configuration's calls, which view the tensors of a trial.
struct Launches {
    calls: Vec<Forward>,
    plan: Plan,
    workspace: Tensor,
}

impl<'a> Trial<'a> {
    pub fn new(case: &'a Case, pool: &'a Pool, seed: u64) -> Result<Self> {
        let (device, shape) = (pool.tensor.device(), &case.shape);
        let q = random::normal::<bf16>(shape.rows() * DIM, !seed);
        Ok(Self {
            device,
            case,
            pool,
            q: Tensor::from_slice(device, &shape.stored(LAYOUT).q.shape, &q)?,
            lists: shape.extras.upload(device)?,
            out: Tensor::nans(device, shape.types.out, &[case.caches * q.len()])?,
            lse: Tensor::nans(device, DType::F32, &[case.caches * shape.rows()])?,
            samples: Sample::spread(case, pool, &q)?,
        })
    }

    fn launches(&self, options: Options) -> Result<Launches> {
        let (case, shape) = (self.case, &self.case.shape);
        let call = |cache: usize| -> Result<Forward> {
            let half =
                |half| self.pool.tensor.view().strided(case.start(cache, half), &shape.k.to_array(), &case.strides());
            let part = |all: &Tensor, extents: &[usize]| {
                let compact = View::contiguous(0, all.dtype(), extents)?;
                all.view()
                    .strided(cache * all.len() / case.caches, extents, compact.strides())
                    .map(|part| part.as_raw())
            };
            let (out, lse) = (part(&self.out, self.q.shape())?, part(&self.lse, &shape.stored_lse())?);
            let inputs =
                Inputs::new(self.q.as_raw(), half(0)?.as_raw(), half(1)?.as_raw(), self.lists.map(Tensor::as_raw));
            Ok(Forward::from_inputs(inputs, out).lse(lse).options(options))
        };
        let calls = (0..case.caches).map(call).collect::<Result<Vec<_>>>()?;
        let plan = self.device.engine().plan(&calls[0])?;
        self.device.engine().preload(&calls[0])?;
        let workspace = Tensor::nans(self.device, DType::F32, &[plan.workspace_bytes().div_ceil(size_of::<f32>())])?;
        Ok(Launches { calls, plan, workspace })
    }

    /// Queues the first `count` calls, going round them.
    fn launch(&self, launches: &Launches, count: usize) -> Result<()> {
        let workspace = Workspace::new(launches.workspace.as_raw().address(), launches.plan.workspace_bytes());
        let (engine, stream) = (self.device.engine(), self.device.stream());
        let mut calls = launches.calls.iter().cycle().take(count);
        // SAFETY: the views lie inside this trial's tensors and the pool, and only these launches write to the outputs
        // and the workspace. Whatever reads, writes or frees one of them is ordered after the device's stream.
        Ok(calls.try_for_each(|call| unsafe { engine.forward(call, workspace, stream) })?)
    }

    /// The median milliseconds of a call, but only if the timed ones gave the right answer.
    pub fn time(&mut self, context: Option<&Context>, options: Options, runs: usize, rest: Duration) -> Result<f64> {
        let (launches, caches) = (self.launches(options)?, self.case.caches);
        let graph = context.map(|context| context.capture(|| self.launch(&launches, caches))).transpose()?;
        let round = |trial: &Self| match &graph {
            // SAFETY: as in `launch`, whose work this is.
            Some(graph) => unsafe { graph.replay() },
            None => trial.launch(&launches, caches),
        };
        if graph.is_some() {
            round(self)?;
        }
        self.spoil()?;
        self.device.synchronize()?;
        std::thread::sleep(rest);
        let mut rounds = Vec::new();
        let times = self.device.time(runs, || {
            rounds.push(round(self));
            Ok(())
        })?;
        rounds.into_iter().collect::<Result<()>>()?;
        self.check(&launches.plan)?;
        Ok(median_milliseconds(times) / caches as f64)
    }

    /// The milliseconds for which a call holds the host: the median of `runs` batches, each into an empty queue.
    pub fn host_time(&mut self, options: Options, runs: usize) -> Result<f64> {
        let launches = self.launches(options)?;
        let batch = |_| {
            self.device.synchronize()?;
            let start = Instant::now();
            self.launch(&launches, HOST_BATCH).map(|()| start.elapsed())
        };
        let times = (0..runs).map(batch).collect::<Result<_>>()?;
        self.device.synchronize()?;
        Ok(median_milliseconds(times) / HOST_BATCH as f64)
    }

    /// Makes the sampled rows NaN again, so that an earlier launch cannot pass the check for a later one.
    fn spoil(&mut self) -> Result<()> {
        for sample in &self.samples {
            for (out, lse) in (0..GROUP).map(|member| sample.locate(self.case, member)) {
                self.out.write(out, &[bf16::NAN; DIM])?;
                self.lse.write(lse, &[f32::NAN])?;
            }
        }
        Ok(())
    }

    fn check(&self, plan: &Plan) -> Result<()> {
        for sample in &self.samples {
            let fetch = |row: Row, into: &mut [f32]| {
                let ((out, lse), mut narrow, mut value) = (sample.locate(self.case, row.head), [bf16::NAN; DIM], [0.0]);
                self.out.read(out, &mut narrow)?;
                into.copy_from_slice(&narrow.map(bf16::to_f32));
                self.lse.read(lse, &mut value).map(|()| Some(value[0]))
            };
            let comparison = sample.expected.compare_rows(fetch, plan)?;
            if !comparison.passed() {
                return Err(Failure::Failed(format!("wrong at {}, on {comparison}", sample.describe())));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::cases::{TOKEN, cases};
    use super::*;

    #[test]
    fn one_wrong_value_vector_fails_the_check() {
        let (device, case) = (Device::emulator(), &cases(true, &[DType::Bf16.into()], 0).unwrap()[1]);
        let mut pool = Pool::new(&device, DType::Bf16, case.pool_len(), 0).unwrap();
        let time = |pool: &Pool| Trial::new(case, pool, 0)?.time(None, case.options, 1, Duration::ZERO);
        assert!(time(&pool).unwrap() > 0.0);
        let last = case.start(case.caches - 1, 1) + case.offset(0, 20) + TOKEN - DIM;
        let neighbour = bytemuck::pod_collect_to_vec::<_, bf16>(&pool.gather([last - DIM].into_iter(), DIM));
        pool.tensor.write(last, &neighbour).unwrap();
        assert!(time(&pool).unwrap_err().to_string().contains("wrong at cache 1, batch 0, query 0, heads from 28"));
    }
}
