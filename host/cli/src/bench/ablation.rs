//! `bench --ablation`: the softmax's steps on and off, with the tiles and the schedule of `vector`.

use super::cells::{self, Cell, Defaults, STANDARD};
use super::method::Method;
use super::sweep::{self, Contender, Sweep};
use crate::args::{BenchArgs, Mask};
use crate::call::Uploaded;
use crate::failure::{Result, refuse};
use crate::report::{self, Report, percent};
use ferroflash::lab::{self, Kernel, Role};
use ferroflash::{Device, Overrides, Softmax};
use serde_json::json;

const DEFAULTS: Defaults = Defaults { masks: &[Mask::None], lengths: &[16384], ..STANDARD };

pub fn ablation(args: &BenchArgs, device: &Device, json: bool) -> Result<Report> {
    let (groups, families) = (cells::groups(args, device, &DEFAULTS)?, cells::families(args, device));
    let sweep = |cells: Vec<Cell>| {
        let cell = cells[0];
        let vector = |&arch| cell.plan(device, cell.options().arch(arch).softmax(Softmax::Vector)).ok();
        let baselines: Vec<_> = families.iter().filter_map(vector).filter_map(|plan| Kernel::of(&plan)).collect();
        let mut kernels = sweep::kernels_for(&cell, &families);
        kernels.retain(|kernel| {
            let runs = !device.is_emulator() || !matches!(kernel.role(), Role::Ablation | Role::Candidate);
            runs && baselines.iter().any(|&baseline| kernel.has_tiles_of(baseline))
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
    let mut files = Vec::new();
    for alike in sweeps.chunk_by(|a, b| a.cells[0].shape.types == b.cells[0].shape.types) {
        let types = alike[0].cells[0].shape.types;
        for (cell, inputs) in cells::files(args, device, types)? {
            if !alike.iter().any(|sweep| sweep.cells[0].dims() == cell.dims()) {
                refuse!("an --input has head dim {}; expected one of those that are timed", cell.dims().0);
            }
            let (cell, inputs) = cell.quantised(&inputs, types)?;
            files.push((cell, inputs.upload(device)?));
        }
    }

    let mut method = Method::new(args, device, sweeps.iter().flat_map(|sweep| sweep.cells.clone()))?;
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
        let first = sweep.cells[0];
        let generated = &method.inputs(first.shape.types)?.1;
        let suits = |cell: &Cell| (cell.shape.types, cell.dims()) == (first.shape.types, first.dims());
        let after = ["/ vector", "redone", "in files"].map(String::from).to_vec();
        let mut rows = vec![[vec![sweep.title()], sweep.cells.iter().map(Cell::label).collect(), after].concat()];
        for contender in &sweep.contenders {
            let kernel = contender.kernel;
            let is_baseline =
                |other: &&Contender| other.kernel.role() == Role::Vector && other.kernel.has_tiles_of(kernel);
            let baseline = sweep.contenders.iter().find(is_baseline).and_then(|baseline| sweep.mean(baseline));
            let ratio = sweep.mean(contender).zip(baseline).map(|(mean, baseline)| mean / baseline);
            let mut redone = |problems: Vec<_>| {
                share_redone(contender, &problems).unwrap_or_else(|failure| {
                    report::notice(format_args!("{} failed while counting rows: {failure}", kernel.name()));
                    failures += 1;
                    None
                })
            };
            let in_cells = redone(sweep.cells.iter().map(|cell| (cell, generated)).collect());
            let in_files = redone(files.iter().filter(|file| suits(&file.0)).map(|file| (&file.0, &file.1)).collect());

            let label = format!("{} {}{}", kernel.arch(), kernel.steps(), if kernel.keeps_rule() { "" } else { " *" });
            let figures = [ratio.map(|ratio| format!("{ratio:.3}")), in_cells.map(percent), in_files.map(percent)];
            let figures = figures.map(|figure| figure.unwrap_or("-".into())).to_vec();
            rows.push([vec![label], sweep.speeds(contender), figures].concat());
            let more = json!({ "ratio_to_vector": ratio, "redone": in_cells, "redone_in_files": in_files });
            entries.extend(sweep.to_json(contender, &more));
        }
        if !json {
            report::table(&rows, 1)?;
        }
        failures += sweep.report_failures();
    }
    Ok(method.report(entries, failures))
}

/// The share of all the problems' rows that the guard redoes, if there are rows.
fn share_redone(contender: &Contender, problems: &[(&Cell, &Uploaded)]) -> Result<Option<f64>> {
    let counts = problems.iter().map(|(cell, inputs)| inputs.redone_rows(&cell.shape, contender.options(cell)));
    let rows: usize = problems.iter().map(|(cell, _)| cell.shape.rows()).sum();
    let redone = counts.sum::<Result<usize>>()?;
    Ok((rows > 0).then(|| redone as f64 / rows as f64))
}
