//! `bench --decode`: serving's batches over caches that rotate past L2, replayed from CUDA graphs.

mod cases;
mod graph;
mod pool;
mod sample;
mod trial;

use super::cells::{self, LAYOUT};
use super::method::{conclude, runs_and_rest};
use crate::args::BenchArgs;
use crate::device;
use crate::failure::Result;
use crate::terminal::Progress;
use crate::terminal::report::{self, Report, figure};
use cases::Case;
use ferroflash::{Device, Options, Plan};
use graph::Context;
use pool::Pool;
use serde_json::{Value, json};
use trial::Trial;

/// The kinds of cache. Host time is measured for the smallest batch, over each.
const KINDS: usize = 2;
const HEADINGS: [&str; 11] =
    ["case", "cache", "dtype", "batch", "queries", "keys", "us", "GB/s", "speed-up", "host us", "kernel"];

pub fn decode(args: &BenchArgs, device: &Device, json: bool) -> Result<Report> {
    let (seed, (runs, rest)) = (args.sizes.seed, runs_and_rest(args, device));
    let mut types = cells::types(args)?;
    // The 16-bit cache comes first, as the other's time is set against it.
    types.sort_by_key(|types| types.has_e4m3());
    types.dedup();
    let cases = cases::cases(device.is_emulator(), &types, seed)?;
    let contenders = |case: &Case| -> Result<Vec<_>> {
        let options = args
            .arch
            .iter()
            .map(|&arch| case.options.arch(arch).splits(args.split.splits).sm_margin(args.split.sm_margin));
        options.map(|options| Ok((options, case.shape.plan(device, LAYOUT, options)?))).collect()
    };
    let contenders = cases.iter().map(contenders).collect::<Result<Vec<_>>>()?;
    let len = |types| cases.iter().filter(|case| case.shape.types == types).map(Case::pool_len).max().unwrap_or(0);
    device::require_free(device, types.iter().map(|&types| (len(types) * types.kv.bytes()) as f64).sum())?;
    if !json {
        let (name, rest) = (device.name(), rest.as_secs_f64());
        report::print(format_args!("{name}: median of {runs} rounds of the caches after {rest} s of rest"))?;
        report::print(columns(HEADINGS.map(String::from)))?;
    }

    let progress = Progress::new("timing cells");
    let pools = types.iter().map(|&types| Pool::new(device, types.kv, len(types), seed)).collect::<Result<Vec<_>>>()?;
    let (context, mut wide_times) = (Context::enter(device)?, vec![None; args.arch.len()]);
    let (advance, mut objects, mut failures) = (progress.callback(), Vec::new(), 0);
    for (index, (case, contenders)) in cases.iter().zip(contenders).enumerate() {
        advance(index as u64, cases.len() as u64);
        let mut trial = Trial::new(case, &pools[index % types.len()], seed).map_err(|failure| failure.to_string());
        for ((options, plan), wide_time) in contenders.into_iter().zip(&mut wide_times) {
            let measure = |trial: &mut Trial| -> Result<_> {
                let milliseconds = trial.time(context.as_ref(), options, runs, rest)?;
                let host = (index < KINDS * types.len() && context.is_some()).then(|| trial.host_time(options, runs));
                Ok((milliseconds, host.transpose()?))
            };
            let trial = trial.as_mut().map_err(|reason| reason.clone());
            let times = trial.and_then(|trial| measure(trial).map_err(|failure| failure.to_string()));
            failures += usize::from(times.is_err());
            let time = times.as_ref().ok().map(|&(milliseconds, _)| milliseconds);
            let speed_up = if case.shape.types.has_e4m3() {
                wide_time.zip(time).map(|(wide, own): (f64, _)| wide / own)
            } else {
                *wide_time = time;
                None
            };
            let entry = Entry { case, options, plan, times, speed_up };
            if !json {
                progress.suspend(|| report::print(entry.to_text()))?;
            }
            objects.push(entry.to_json());
        }
    }
    let mut report = conclude(device, objects, failures);
    report::extend(&mut report.object, json!({ "launches": runs, "rest_seconds": rest.as_secs_f64() }));
    Ok(report)
}

struct Entry<'a> {
    case: &'a Case,
    options: Options,
    plan: Plan,
    /// The milliseconds of a call on the device and on the host, or why there are none.
    times: Result<(f64, Option<f64>), String>,
    /// Of an e4m3 cache over the bf16 one, if both were timed.
    speed_up: Option<f64>,
}

impl Entry<'_> {
    fn to_json(&self) -> Value {
        let Self { case, options, plan, .. } = self;
        let mut object = match &self.times {
            Ok((ms, host)) => json!({
                "status": "ok", "milliseconds": ms, "tflops": report::tflops(case.shape.flops(*options), *ms),
                "gigabytes_per_second": report::gigabytes_per_second(case.bytes(), *ms),
                "host_microseconds": host.map(|host| 1e3 * host), "speed_up": self.speed_up,
            }),
            Err(reason) => json!({ "status": "failed", "reason": reason }),
        };
        let config = format!("{}:{}", options.arch, options.softmax);
        let about = json!({ "case": case.name, "config": config, "bytes": case.bytes() as u64, "caches": case.caches });
        for members in [about, case.shape.to_json(*options), report::plan_json(plan)] {
            report::extend(&mut object, members);
        }
        object
    }

    fn to_text(&self) -> String {
        let (case, shape, none) = (self.case, &self.case.shape, || String::from("-"));
        let [time, speed, host, note] = match &self.times {
            Ok((ms, host)) => [
                figure(1e3 * ms),
                figure(report::gigabytes_per_second(case.bytes(), *ms)),
                host.map_or_else(none, |host| figure(1e3 * host)),
                self.plan.kernel().into(),
            ],
            Err(reason) => [none(), none(), none(), format!("{} failed: {reason}", self.plan.kernel())],
        };
        let most_queries = shape.sequences().map(|(queries, _)| queries).max().unwrap_or(0);
        let [batch, queries, keys] = [shape.batch(), most_queries, shape.seqlen_k()].map(|size| size.to_string());
        let cache = if case.is_paged() { "paged" } else { "contiguous" };
        let (dtype, speed_up) = (shape.types.kv.to_string(), self.speed_up.map_or_else(none, figure));
        columns([case.name.into(), cache.into(), dtype, batch, queries, keys, time, speed, speed_up, host, note])
    }
}

fn columns([case, cache, dtype, batch, queries, keys, time, speed, speed_up, host, note]: [String; 11]) -> String {
    let problem = format!("{case:11}  {cache:10} {dtype:5} {batch:>5} {queries:>7} {keys:>6}");
    format!("{problem} {time:>8} {speed:>8} {speed_up:>8} {host:>7}  {note}")
}
