//! What an inference engine does with a call: it replays it in a graph, and makes it from several threads.
//!
//! The emulator has neither graphs nor streams, and runs a few plain launches through the same steps.

use super::{
    call::Call,
    case::{Cached, heads},
};
use crate::{case::Case, check::bytes, driver};
use anyhow::{Context, Result, ensure};
use ferroflash::{
    Arch, DType, Device, Tensor,
    driver::{Driver, call},
    half::bf16,
    raw::{Stream, View},
};
use ferroflash_tests::{Config, Suite, is_light};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::{ptr, sync::Barrier, thread};

pub fn add(suite: &mut Suite, config: Config) {
    if !config.is_auto() {
        return;
    }
    suite.add_gpu_alone("cache::replays_with_other_lengths", move |device| replays_in_a_graph(device, config));
    suite.add_emulator("cache::replays_with_other_lengths", move |device| {
        let replays = Replays::new(device, config, 3, [2, 2])?;
        let copy = |to: u64, from: u64, bytes| {
            // SAFETY: `Replays` copies between live tensors, whose addresses here are the host's.
            unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
            Ok(())
        };
        replays.run(copy, || replays.captured.run_unjudged(), || Ok(()))
    });
    suite.add_gpu_alone("cache::threads_share_an_engine", move |device| threads_share_an_engine(device, config));
    suite.add_emulator("cache::threads_share_an_engine", move |device| threads_share_an_engine(device, config));
}

/// One of many steps with the same shapes: decodes, drafts and one chunk, which take all three kernels.
fn step(seed: u64, longest: usize) -> Cached {
    const TOKENS: usize = 40;
    let mut rng = SmallRng::seed_from_u64(seed);
    let mut lengths: Vec<_> = (0..5).map(|_| (rng.random_range(0..=3), rng.random_range(0..longest))).collect();
    lengths[rng.random_range(0..5)].0 = rng.random_range(10..=28);
    let spare = Some([0, TOKENS - lengths.iter().map(|(queries, _)| queries).sum::<usize>()]);
    let (kind, capacity) = (Case { seed, ..heads(4, 1) }, (longest + TOKENS).next_multiple_of(16));
    Cached { spare, least: [capacity, 5 * capacity / 16 + 2], ..Cached::packed(kind, &lengths).appending() }
}

/// Feeds one call the inputs of many steps, in random order. Each result must have the bits of a plain launch of its
/// step, which was checked against the reference.
struct Replays<'a> {
    device: &'a Device,
    captured: Call<bf16>,
    /// Each step before it has run, and the bytes of its output and LSE.
    steps: Vec<(Call<bf16>, Vec<u8>)>,
    /// The results of one round.
    log: Tensor,
    rounds: usize,
}

impl<'a> Replays<'a> {
    fn new(device: &'a Device, config: Config, steps: u64, [rounds, round_length]: [usize; 2]) -> Result<Self> {
        let longest = if device.is_emulator() { 300 } else { 1000 };
        let captured = Call::new(device, config, &step(steps, longest))?;
        let prepare = |seed| {
            let mut call = Call::new(device, config, &step(seed, longest))?;
            let sizes = |call: &Call<bf16>| {
                call.views().iter().map(|view| (view.shape().to_vec(), view.span_bytes())).collect::<Vec<_>>()
            };
            ensure!(sizes(&call) == sizes(&captured), "step {seed} has other shapes");
            call.run().with_context(|| format!("step {seed}"))?;
            let ((out, lse), _) = call.results()?;
            call.reset(&call.lists.clone())?;
            Ok((call, [bytes(&out), bytes(&lse)].concat()))
        };
        let steps = (0..steps).map(prepare).collect::<Result<Vec<_>>>()?;
        let log = Tensor::zeros(device, DType::F32, &[round_length, steps[0].1.len() / size_of::<f32>()])?;
        device.synchronize()?;
        Ok(Self { device, captured, steps, log, rounds })
    }

    /// `copy(to, from, bytes)` and `launch` queue work in order, and `wait` waits for it.
    fn run(
        &self,
        copy: impl Fn(u64, u64, usize) -> Result<()>,
        launch: impl Fn() -> Result<()>,
        wait: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let (targets, size) = (self.captured.views(), self.steps[0].1.len());
        let (mut rng, mut log, mut free) = (SmallRng::seed_from_u64(0), vec![0f32; self.log.len()], Vec::new());
        let sources: Vec<Vec<View>> = self.steps.iter().map(|(call, _)| call.views()).collect();
        for round in 0..self.rounds {
            let order: Vec<_> = (0..self.log.shape()[0]).map(|_| rng.random_range(0..self.steps.len())).collect();
            let mut entry = self.log.as_raw().address();
            for &step in &order {
                // This also takes the appended keys out of the caches, and makes the outputs NaN.
                for (to, from) in targets.iter().zip(&sources[step]) {
                    copy(to.address(), from.address(), to.span_bytes() as usize)?;
                }
                launch()?;
                for output in &targets[targets.len() - 2..] {
                    copy(entry, output.address(), output.span_bytes() as usize)?;
                    entry += output.span_bytes();
                }
            }
            wait()?;
            self.log.read(0, &mut log)?;
            for (replay, (&step, result)) in order.iter().zip(bytes(&log).chunks(size)).enumerate() {
                ensure!(result == self.steps[step].1, "replay {replay} of round {round} differs from step {step}");
            }
            let (caches, (last, _)) = (self.captured.caches()?, &self.steps[order[order.len() - 1]]);
            let is_right = caches.iter().zip(&last.contents.after).all(|(actual, right)| bytes(actual) == bytes(right));
            ensure!(is_right, "the caches are wrong after round {round}");
            free.extend(self.device.free_memory()?);
        }
        // The host's memory is not ours alone, and a sanitizer allocates device memory of its own.
        let is_steady = self.device.is_emulator() || is_light() || free.last() >= free.first();
        ensure!(is_steady, "the free memory fell from round to round: {free:?}");
        Ok(())
    }
}

fn replays_in_a_graph(device: &Device, config: Config) -> Result<()> {
    const THREAD_LOCAL: u32 = 1;
    let is_default = config.arch == Arch::Sm90 || device.limits().compute_capability != (9, 0);
    let (steps, rounds) = match (is_light(), is_default) {
        (true, _) => (3, [2, 5]),
        (false, true) => (16, [10, 1000]),
        (false, false) => (6, [4, 250]),
    };
    let replays = Replays::new(device, config, steps, rounds)?;
    let cuda = Driver::get()?;
    // SAFETY: each handle is created before its use, `Replays` copies between live tensors and waits before it reads
    // them, and `with_stream` waits before they are dropped.
    driver::with_stream(|stream| unsafe {
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        device.engine().preload(&replays.captured.forward()?)?;
        call!(cuda, cuStreamBeginCapture_v2(stream, THREAD_LOCAL))?;
        let captured = replays.captured.enqueue(Stream::from_raw(stream));
        captured.and(call!(cuda, cuStreamEndCapture(stream, &mut graph)).map_err(Into::into))?;
        call!(cuda, cuGraphInstantiateWithFlags(&mut executable, graph, 0))?;
        replays.run(
            |to, from, bytes| Ok(call!(cuda, cuMemcpyDtoDAsync_v2(to, from, bytes, stream))?),
            || Ok(call!(cuda, cuGraphLaunch(executable, stream))?),
            || driver::synchronize(stream),
        )?;
        call!(cuda, cuGraphExecDestroy(executable))?;
        Ok(call!(cuda, cuGraphDestroy(graph))?)
    })
}

/// Each thread has its own stream and workspace. Launching a step again appends the same bits.
fn threads_share_an_engine(device: &Device, config: Config) -> Result<()> {
    const THREADS: u64 = 4;
    let (rounds, launches, longest) = if device.is_emulator() || is_light() { (1, 2, 300) } else { (3, 100, 1000) };
    let prepare = |seed| {
        let call = Call::<bf16>::new(device, config, &step(seed, longest))?;
        call.run().map(|bits| (call, bits))
    };
    let mut calls = (0..THREADS).map(prepare).collect::<Result<Vec<_>>>()?;
    let start = Barrier::new(calls.len());
    let work = |call: &Call<bf16>| {
        // SAFETY: the call is this thread's alone, and the stream has finished when the thread does.
        let launch = |stream| (0..launches).try_for_each(|_| unsafe { call.enqueue(stream) });
        start.wait();
        if device.is_emulator() {
            launch(Stream::DEFAULT)
        } else {
            driver::with_stream(|stream| launch(Stream::from_raw(stream)))
        }
    };
    for round in 0..rounds {
        calls.iter_mut().try_for_each(|(call, _)| call.reset(&call.lists.clone()))?;
        thread::scope(|scope| {
            let threads: Vec<_> = calls.iter().map(|(call, _)| scope.spawn(|| work(call))).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        for (thread, (call, expected)) in calls.iter().enumerate() {
            ensure!(call.verify()? == *expected, "thread {thread} has other bits in round {round}");
        }
    }
    Ok(())
}
