//! Plain `bench`: the chosen families and modes on every cell.

use super::cases;
use super::cells::{self, Cell, Defaults, or};
use super::method::Method;
use crate::args::{self, BenchArgs, Cli, Command};
use crate::failure::{Result, refuse};
use crate::problem::{Extents, Shape, describe_options};
use crate::terminal::Progress;
use crate::terminal::report::{self, Report, figure};
use clap::Parser;
use ferroflash::{Arch, BackwardPlan, Device, Options, Plan, Softmax};
use serde_json::{Value, json};

/// One configuration on one cell.
struct Entry {
    /// Which `--grid` it is from.
    grid: usize,
    cell: Cell,
    options: Options,
    plan: Result<Plan>,
    backward: Option<BackwardPlan>,
}

/// The options of one `--grid`, with the command's seed and pass.
fn parse_grid(text: &str, whole: &BenchArgs) -> Result<BenchArgs> {
    const WHOLE_COMMAND: [&str; 20] = [
        "--device",
        "--runs",
        "--rest",
        "--seed",
        "--json",
        "--grid",
        "--cases",
        "--match",
        "--help",
        "--backward",
        "--deterministic",
        "--ablation",
        "--tune",
        "--errors",
        "--decode",
        "--kernel",
        "--deal",
        "--tail",
        "--input",
        "-h",
    ];
    let mut flags = text.split_whitespace().flat_map(|word| word.split('=').next());
    if let Some(flag) = flags.find(|flag| WHOLE_COMMAND.contains(flag)) {
        refuse!("--grid holds {flag}; expected only the options of a shape, a feature or a kernel");
    }
    let seed = format!("--seed={}", whole.sizes.seed);
    let words = ["ferroflash", "bench", &seed].into_iter().chain(text.split_whitespace());
    match Cli::try_parse_from(words).map_err(|error| args::explain(&error))?.command {
        Command::Bench(args) => Ok(BenchArgs { backward: whole.backward, ..*args }),
        _ => unreachable!("the subcommand is `bench`"),
    }
}

/// The entries of each cell. Whatever was asked for and has no kernel stays, to be reported.
fn entries(args: &BenchArgs, grid: usize, device: &Device) -> Result<Vec<Vec<Entry>>> {
    let pairs: Vec<(Arch, Softmax)> =
        args.arch.iter().flat_map(|&arch| args.softmax.iter().map(move |&softmax| (arch, softmax))).collect();
    let of_cell = |cell: &Cell| -> Vec<Entry> {
        let options = or(&args.config, &pairs).iter().map(|&(arch, mode)| cell.options().arch(arch).softmax(mode));
        options
            .map(|options| Entry {
                grid,
                cell: cell.clone(),
                options,
                plan: cell.plan(device, options),
                backward: cell.backward_plan(device, options),
            })
            .collect()
    };
    let groups = if args.cases.is_empty() {
        cells::groups(args, device, &Defaults::standard())?
    } else {
        vec![cases::cells(args, device)?]
    };
    let mut groups: Vec<Vec<_>> = groups.iter().map(|group| group.iter().map(of_cell).collect()).collect();
    let runs = |group: &Vec<Vec<Entry>>| group.iter().flatten().any(|entry| entry.plan.is_ok());
    if let (false, Err(reason)) = (groups.iter().any(runs), &groups[0][0][0].plan) {
        refuse!("{reason}");
    }
    groups.retain(|group| !args.head_dim.is_empty() || runs(group));
    Ok(groups.into_iter().flatten().collect())
}

pub fn grid(args: &BenchArgs, device: &Device, json: bool) -> Result<Report> {
    let mut cells = if args.grid.is_empty() { entries(args, 0, device)? } else { Vec::new() };
    for (index, text) in args.grid.iter().enumerate() {
        cells.extend(entries(&parse_grid(text, args)?, index, device)?);
    }
    let runnable = cells.iter().flatten().filter(|entry| entry.plan.is_ok()).map(|entry| &entry.cell);
    let mut method = Method::new(args, device, runnable)?;
    if !json {
        report::print(&method)?;
        report::print(columns([
            "dtype", "dim", "mask", "length", "batch", "heads", "config", "ms", "TFLOP/s", "kernel",
        ]))?;
    }

    let progress = Progress::new("timing cells");
    let (advance, mut objects, mut failures) = (progress.callback(), Vec::new(), 0);
    for (done, entries) in cells.iter().enumerate() {
        advance(done as u64, cells.len() as u64);
        let runnable: Vec<_> = entries.iter().filter(|entry| entry.plan.is_ok()).map(|entry| entry.options).collect();
        let mut times = method.time(&entries[0].cell, &runnable).into_iter();
        for entry in entries {
            let verdict = match &entry.plan {
                Ok(_) => times.next().expect("each contender has a time").map_err(|reason| ("failed", reason)),
                Err(refusal) => Err(("refused", refusal.to_string())),
            };
            failures += usize::from(entry.plan.is_ok() && verdict.is_err());
            if !json {
                progress.suspend(|| report::print(entry.to_text(&verdict)))?;
            }
            objects.push(entry.to_json(&verdict));
        }
    }
    Ok(method.report(objects, failures))
}

/// Milliseconds, or a status and its reason.
type Verdict = Result<f64, (&'static str, String)>;

impl Entry {
    fn config(&self) -> String {
        format!("{}:{}", self.options.arch, self.options.softmax)
    }

    fn to_json(&self, verdict: &Verdict) -> Value {
        let mut object = match verdict {
            Ok(ms) => json!({
                "status": "ok", "milliseconds": ms, "tflops": self.cell.tflops(*ms),
                "gigabytes_per_second": self.cell.gigabytes_per_second(*ms),
            }),
            Err((status, reason)) => json!({ "status": status, "reason": reason }),
        };
        let flops = self.cell.shape.flops(self.options);
        report::extend(&mut object, json!({ "config": self.config(), "grid": self.grid, "flops": flops }));
        report::extend(&mut object, self.cell.to_json());
        if let Some(case) = self.cell.case() {
            object["case"] = case.into();
        }
        if let Ok(plan) = &self.plan {
            report::extend(&mut object, report::plan_json(plan));
        }
        if let Some(plan) = &self.backward {
            report::extend(&mut object, report::backward_plan_json(plan));
        }
        object
    }

    fn to_text(&self, verdict: &Verdict) -> String {
        let (shape, Extents { length, heads, dim, .. }) = (&self.cell.shape, self.cell.shape.q);
        let [batch, length, heads, dim] = [shape.batch(), length, heads, dim].map(|extent| extent.to_string());
        let [time, speed, note] = match verdict {
            Ok(ms) => [figure(*ms), figure(self.cell.tflops(*ms)), self.kernels()],
            Err((status, reason)) => ["-".into(), "-".into(), format!("{status}: {reason}")],
        };
        let bandwidth = verdict.as_ref().ok().and_then(|&ms| self.cell.gigabytes_per_second(ms));
        let bandwidth = Vec::from_iter(bandwidth.map(|bandwidth| format!("{} GB/s", figure(bandwidth))));
        let (dtype, mask) = (self.cell.shape.types.q.to_string(), self.cell.mask());
        columns([
            &dtype,
            &dim,
            mask,
            &length,
            &batch,
            &heads,
            &self.config(),
            &time,
            &speed,
            &[Vec::from_iter(self.cell.case()), vec![note], self.features(), bandwidth].concat().join(", "),
        ])
    }

    fn kernels(&self) -> String {
        let forward = || self.plan.as_ref().map_or("", Plan::kernel).into();
        self.backward.as_ref().map_or_else(forward, report::backward_kernel_names)
    }

    /// What the columns do not show.
    fn features(&self) -> Vec<String> {
        let shape @ Shape { q, k, v, .. } = &self.cell.shape;
        let is_case = self.cell.case().is_some();
        let others = [
            (is_case && k.length != q.length, format!("{} keys", k.length)),
            (is_case && k.heads != q.heads, format!("{} KV heads", k.heads)),
            (shape.types.kv != shape.types.q, format!("{} keys and values", shape.types.kv)),
            (shape.is_packed(), "packed".into()),
            (shape.extras.alibi_slopes.is_some(), "ALiBi".into()),
            (shape.extras.sinks.is_some(), "sinks".into()),
            (v.dim != q.dim, format!("value dim {}", v.dim)),
        ];
        let others = others.into_iter().filter_map(|(has, phrase)| has.then_some(phrase));
        let cache = shape.cache().map(|cache| cache.describe(shape.k.length));
        let dropout = shape.extras.dropout.map(|dropout| format!("dropout {}", dropout.probability));
        describe_options(self.options.causal(false)).into_iter().chain(others).chain(dropout).chain(cache).collect()
    }
}

fn columns([dtype, dim, mask, length, batch, heads, config, time, speed, note]: [&str; 10]) -> String {
    format!("{dtype:5} {dim:>4}  {mask:6} {length:>7} {batch:>5} {heads:>5}  {config:16} {time:>7} {speed:>8}  {note}")
}
