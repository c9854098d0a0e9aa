//! `bench --ablation`: the softmax's steps on and off, with the tiles and the schedule of `vector`, and beside
//! them the kernel that `auto` takes.

use super::sweep::{self, Contender, Sweep};
use crate::args::{BenchArgs, Mask};
use crate::bench::cells::{self, Cell, Defaults};
use crate::bench::method::Method;
use crate::failure::{Result, refuse};
use crate::pass::Uploaded;
use crate::terminal::report::{self, Report, percent};
use ferroflash::lab::{self, Kernel, Role};
use ferroflash::{Arch, Device, Overrides, Softmax};
use serde_json::json;

/// The kernel that each family runs a cell with in this mode.
fn planned(cell: &Cell, families: &[Arch], mode: Softmax, device: &Device) -> Vec<Kernel> {
    let plan = |&arch| cell.plan(device, cell.options().arch(arch).softmax(mode)).ok();
    families.iter().filter_map(plan).filter_map(|plan| Kernel::of(&plan)).collect()
}

fn are_alike(a: &Cell, b: &Cell) -> bool {
    (a.shape.types, a.dims()) == (b.shape.types, b.dims())
}

pub fn ablation(args: &BenchArgs, device: &Device, json: bool) -> Result<Report> {
    let defaults = Defaults { masks: &[Mask::None], lengths: &[16384], ..Defaults::standard() };
    let (groups, families) = (cells::groups(args, device, &defaults)?, cells::families(args, device));
    let mut files = Vec::new();
    for types in cells::types(args)? {
        for (cell, inputs) in cells::files(args, device, types)? {
            let (cell, inputs) = cell.quantised(&inputs, types)?;
            files.push((cell, Uploaded::new(device, &inputs)?));
        }
    }
    // Whether `auto` takes a kernel for one of the cells, or for a file like them.
    let is_auto = |kernel: Kernel, cells: &[Cell]| {
        let problems = cells.iter().chain(files.iter().map(|file| &file.0).filter(|file| are_alike(file, &cells[0])));
        problems
            .flat_map(|cell| planned(cell, &families, Softmax::Auto, device))
            .any(|auto| auto.name() == kernel.name())
    };
    let sweep = |cells: Vec<Cell>| {
        let baselines: Vec<_> =
            cells.iter().flat_map(|cell| planned(cell, &families, Softmax::Vector, device)).collect();
        let mut kernels = sweep::kernels_for(&cells[0], &families);
        kernels.retain(|&kernel| {
            let runs = !device.is_emulator() || !matches!(kernel.role(), Role::Ablation | Role::Candidate);
            runs && baselines.iter().any(|&baseline| kernel.has_tiles_of(baseline)) || is_auto(kernel, &cells)
        });
        kernels.sort_by_key(|kernel| {
            let steps = kernel.variant();
            (kernel.arch() as u8, steps.max as u8, steps.row_sum as u8, steps.tensor_scale)
        });
        Sweep {
            cells,
            contenders: kernels.into_iter().map(|kernel| Contender::new(kernel, Overrides::default())).collect(),
        }
    };
    let sweeps = sweep::admit(groups.into_iter().map(sweep).collect(), device, !args.head_dim.is_empty())?;
    if let Some((file, _)) = files.iter().find(|file| !sweeps.iter().any(|sweep| are_alike(&sweep.cells[0], &file.0))) {
        refuse!("an --input has head dim {}; expected one of those that are timed", file.dims().0);
    }

    let mut method = Method::new(args, device, sweeps.iter().flat_map(|sweep| &sweep.cells))?;
    if !lab::kernels().any(|kernel| kernel.role() == Role::Ablation) {
        report::notice(
            "note: this build has only the shipped modes; `cargo xtask bundle --experiments` has every step",
        );
    }
    if !json {
        report::print(format_args!("{method}; TFLOP/s; * does not keep the ordinary accuracy rule"))?;
    }
    let (mut entries, mut failures) = (Vec::new(), 0);
    for mut sweep in sweeps {
        sweep.run(&mut method);
        let first = &sweep.cells[0];
        let generated = &method.inputs(first.shape.types)?.1;
        let alike =
            Vec::from_iter(files.iter().filter(|file| are_alike(&file.0, first)).map(|file| (&file.0, &file.1)));
        let after = ["/ vector", "redone", "in files"].map(String::from).to_vec();
        let mut rows = vec![[vec![sweep.title()], sweep.cells.iter().map(Cell::label).collect(), after].concat()];
        for contender in &sweep.contenders {
            let kernel = contender.kernel;
            let is_baseline =
                |other: &&Contender| other.kernel.role() == Role::Vector && other.kernel.has_tiles_of(kernel);
            let baseline = sweep.contenders.iter().find(is_baseline).and_then(|baseline| sweep.mean(baseline));
            let ratio = sweep.mean(contender).zip(baseline).map(|(mean, baseline)| mean / baseline);
            let mut redone = |mut problems: Vec<(&Cell, _)>| {
                problems.retain(|(cell, _)| cell.plan(device, contender.options(cell)).is_ok());
                share_redone(contender, &problems).unwrap_or_else(|failure| {
                    report::notice(format_args!("{} failed while counting rows: {failure}", kernel.name()));
                    failures += 1;
                    None
                })
            };
            let in_cells = redone(sweep.cells.iter().map(|cell| (cell, generated)).collect());
            let in_files = redone(alike.clone());

            let auto = is_auto(kernel, &sweep.cells);
            let marks = [if kernel.keeps_rule() { "" } else { " *" }, if auto { " (auto)" } else { "" }].concat();
            let label = format!("{} {}{marks}", kernel.arch(), kernel.steps());
            let figures = [ratio.map(|ratio| format!("{ratio:.3}")), in_cells.map(percent), in_files.map(percent)];
            let figures = figures.map(|figure| figure.unwrap_or("-".into())).to_vec();
            rows.push([vec![label], sweep.speeds(contender), figures].concat());
            let more =
                json!({ "ratio_to_vector": ratio, "redone": in_cells, "redone_in_files": in_files, "auto": auto });
            entries.extend(sweep.to_json(contender, &more));
        }
        if !json {
            report::table(&rows, 1)?;
        }
        failures += sweep.report_failures();
    }
    Ok(method.report(entries, failures))
}

/// The share of all the problems' rows that the fallback computes again, if there are rows.
fn share_redone(contender: &Contender, problems: &[(&Cell, &Uploaded)]) -> Result<Option<f64>> {
    let counts = problems.iter().map(|(cell, inputs)| inputs.redone_rows(&cell.shape, contender.options(cell)));
    let rows: usize = problems.iter().map(|(cell, _)| cell.shape.rows()).sum();
    let redone = counts.sum::<Result<usize>>()?;
    Ok((rows > 0).then(|| redone as f64 / rows as f64))
}
