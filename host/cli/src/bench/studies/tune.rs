//! `bench --tune`: every kernel that suits a cell, crossed with the ways to launch it.

use super::sweep::{self, Choice, Contender, Passes, Sweep};
use crate::args::{BenchArgs, Deal, StudyArgs};
use crate::bench::cells::{self, Cell, Defaults};
use crate::bench::method::Method;
use crate::failure::{Result, refuse};
use crate::terminal::report::{self, Report, figure};
use ferroflash::lab::{self, Kernel, Role};
use ferroflash::{Device, Overrides};
use serde_json::json;

pub fn tune(args: &BenchArgs, device: &Device, json: bool) -> Result<Report> {
    let names = &args.study.kernel;
    if let Some(name) = names.iter().find(|name| !lab::kernels().any(|kernel| kernel.name().contains(*name))) {
        let known: Vec<_> = lab::kernels().map(Kernel::name).collect();
        refuse!("--kernel {name} is part of no kernel's name; this build has {}", known.join(", "));
    }
    let is_chosen = |kernel: &Kernel| {
        names.iter().any(|name| kernel.name().contains(name)) || names.is_empty() && kernel.role() != Role::Ablation
    };
    let (families, launches) = (cells::families(args, device), launches(&args.study));
    let sweep = |cells: Vec<Cell>| {
        let kernels = sweep::kernels_for(&cells[0], &families).into_iter().filter(is_chosen);
        let contenders = kernels.flat_map(|kernel| launches.iter().map(move |&launch| Contender::new(kernel, launch)));
        Sweep { contenders: contenders.collect(), cells }
    };
    let sweeps = cells::groups(args, device, &Defaults::standard())?.into_iter().map(sweep).collect();
    let sweeps = sweep::admit(sweeps, device, !args.head_dim.is_empty() && names.is_empty())?;
    run(args, device, sweeps, json)
}

/// Each family's shipped passes, and those with each experiment in place of one.
pub fn tune_backward(args: &BenchArgs, device: &Device, json: bool) -> Result<Report> {
    let (names, known) = (&args.study.kernel, Vec::from_iter(lab::backward_experiments()));
    if let Some(name) = names.iter().find(|name| !known.iter().any(|known| known.contains(*name))) {
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        refuse!("--kernel {name} is part of no backward experiment's name; this build has {known}");
    }
    let chosen = known.into_iter().filter(|known| names.is_empty() || names.iter().any(|name| known.contains(name)));
    let (replacements, mut sweeps) = (Vec::from_iter([None].into_iter().chain(chosen.map(Some))), Vec::new());
    for cells in cells::groups(args, device, &Defaults::standard())? {
        let mut contenders = Vec::new();
        for arch in cells::families(args, device) {
            let options = cells[0].options().arch(arch);
            cells[0].plan(device, options)?;
            let passes = replacements.iter().filter_map(|&kernel| {
                let plan =
                    cells[0].backward_plan(device, options.overrides(Overrides { kernel, ..Overrides::default() }))?;
                let is_used = kernel.is_none_or(|name| plan.kernels().any(|used| used == name));
                is_used.then_some(Passes { plan, replacement: kernel })
            });
            contenders.extend(passes.map(|passes| Contender::new(passes, Overrides::default())));
        }
        if names.is_empty() || contenders.iter().any(|contender| contender.kernel.replacement.is_some()) {
            sweeps.push(Sweep { cells, contenders });
        }
    }
    if sweeps.is_empty() {
        refuse!("--kernel {} suits no cell; expected a kernel of a chosen family, type and head dim", names.join(","));
    }
    run(args, device, sweeps, json)
}

fn run<K: Choice>(args: &BenchArgs, device: &Device, sweeps: Vec<Sweep<K>>, json: bool) -> Result<Report> {
    let mut method = Method::new(args, device, sweeps.iter().flat_map(|sweep| &sweep.cells))?;
    if !json {
        report::print(&method)?;
    }
    let (mut entries, mut failures) = (Vec::new(), 0);
    for mut sweep in sweeps {
        sweep.run(&mut method);
        if !json {
            print(&sweep)?;
        }
        failures += sweep.report_failures();
        for contender in &sweep.contenders {
            let Overrides { draws_tiles, tail_heads, .. } = contender.launch;
            let launch = json!({ "counter": draws_tiles, "tail": tail_heads });
            entries.extend(sweep.to_json(contender, &launch));
        }
    }
    Ok(method.report(entries, failures))
}

/// Every combination of the launch choices. An empty list leaves its choice to the planner.
fn launches(study: &StudyArgs) -> Vec<Overrides> {
    fn choices<T: Copy>(given: &[T]) -> Vec<Option<T>> {
        if given.is_empty() { vec![None] } else { given.iter().copied().map(Some).collect() }
    }
    let mut launches = Vec::new();
    for draws_tiles in choices(&study.deal).into_iter().map(|deal| Some(deal? == Deal::Counter)) {
        let launch = |tail_heads| Overrides { draws_tiles, tail_heads, ..Overrides::default() };
        launches.extend(choices(&study.tail).into_iter().map(launch));
    }
    launches
}

fn print<K: Choice>(sweep: &Sweep<K>) -> Result<()> {
    let mut rows =
        vec![[vec![sweep.title()], sweep.cells.iter().map(Cell::label).collect(), vec!["mean".into()]].concat()];
    for contender in &sweep.contenders {
        let mean = sweep.mean(contender).map_or("-".into(), figure);
        rows.push([vec![contender.label()], sweep.speeds(contender), vec![mean]].concat());
    }
    report::table(&rows, 1)?;
    for (index, cell) in sweep.cells.iter().enumerate() {
        let timed = sweep.contenders.iter().filter_map(|contender| Some((contender.milliseconds(index)?, contender)));
        if let Some((time, winner)) = timed.min_by(|a, b| a.0.total_cmp(&b.0)) {
            let speed = figure(cell.tflops(time));
            report::print(format_args!("best on {}: {}, {speed} TFLOP/s", cell.label(), winner.label()))?;
        }
    }
    Ok(())
}
