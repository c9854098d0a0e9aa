//! `bench --errors`: how far each family and mode is from f64, on several kinds of input.

mod tally;

use crate::args::{BenchArgs, Mask};
use crate::bench::cells::{self, Cell, Defaults, LAYOUT};
use crate::bench::method::{Arena, conclude};
use crate::device;
use crate::failure::{Result, refuse};
use crate::pass::Uploaded;
use crate::problem::{Operand, Types};
use crate::tensors::Inputs;
use crate::terminal::report::{self, Report};
use ferroflash::{Arch, DType, Device, Softmax};
use serde_json::json;
use std::time::Duration;
use tally::{HEADINGS, Tally};

const DEFAULTS: Defaults =
    Defaults { head_dims: &[128], masks: &[Mask::None], lengths: &[4096], tokens: 1, width: 256 };
const MODES: [Softmax; 3] = [Softmax::Vector, Softmax::Tensor, Softmax::TensorFull];
/// Of each problem.
const CHECKED_ROWS: usize = 256;

/// A name, and what becomes of a draw from N(0, 1), given its tensor and its index there.
type Kind = (&'static str, fn(Operand, usize, f32) -> f32);
const KINDS: [Kind; 3] = [
    ("Gaussian", |_, _, x| x),
    // A prime period, so that the outliers visit every column.
    (
        "0.1% outliers",
        |tensor, index, x| if (index + 331 * tensor as usize).is_multiple_of(997) { 10.0 * x } else { x },
    ),
    ("logits of deviation 8", |tensor, _, x| if tensor == Operand::Q { 8.0 * x } else { x }),
];

type Config = (Arch, Softmax);

/// The cells of one pair of types, and the configurations that run them all.
struct Part {
    types: Types,
    /// In 16 bits.
    cells: Vec<Cell>,
    configs: Vec<Config>,
}

/// e4m3 has fewer families and modes, and gets those that run. Whatever the command line names must be in some part.
fn parts(args: &BenchArgs, device: &Device) -> Result<Vec<Part>> {
    let is_named = !args.dtype.is_empty() || !args.kv_dtype.is_empty();
    let all = [DType::F16.into(), DType::Bf16.into(), Types::new(DType::Bf16, Some(DType::E4m3))?, DType::E4m3.into()];
    let modes = if args.softmax == [Softmax::Auto] { &MODES[..] } else { &args.softmax };
    let (families, mut parts, mut refusals) = (cells::families(args, device), Vec::new(), Vec::new());
    for types in if is_named { cells::types(args)? } else { all.into() } {
        let (cells, mut configs) =
            (cells::groups_of(&[types.out.into()], args, device, &DEFAULTS)?.concat(), Vec::new());
        for config @ (arch, mode) in families.iter().flat_map(|&arch| modes.iter().map(move |&mode| (arch, mode))) {
            let plan = |cell: &Cell| {
                cell.shape.with_types(types).plan(device, LAYOUT, cell.options().arch(arch).softmax(mode))
            };
            match cells.iter().try_for_each(|cell| plan(cell).map(drop)) {
                Ok(()) => configs.push(config),
                Err(refusal) if types.has_e4m3() => refusals.push((types, config, refusal)),
                Err(refusal) => return Err(refusal),
            }
        }
        cells.iter().try_for_each(|cell| device::require_room(device, 2.0 * cell.shape.bytes()))?;
        parts.extend((!configs.is_empty()).then_some(Part { types, cells, configs }));
    }
    let configs = || parts.iter().flat_map(|part| &part.configs);
    // The last family has the most kernels, and so the most telling refusals.
    for (types, (arch, mode), refusal) in refusals.into_iter().rev() {
        if is_named && parts.iter().all(|part| part.types != types)
            || args.arch.contains(&arch) && configs().all(|config| config.0 != arch)
            || args.softmax.contains(&mode) && configs().all(|config| config.1 != mode)
        {
            refuse!("{refusal}");
        }
    }
    Ok(parts)
}

pub fn errors(args: &BenchArgs, device: &Device, json: bool) -> Result<Report> {
    let headings = ["dtype", "inputs", "config"].into_iter().chain(HEADINGS).map(String::from).collect();
    let (mut rows, mut entries, mut failures) = (vec![headings], Vec::new(), 0);
    for part @ Part { types, cells, configs } in &parts(args, device)? {
        let files = cells::files(args, device, *types)?;
        let mut study = |name: &str, problems: &[(Cell, Inputs)]| -> Result<()> {
            for ((arch, mode), tally) in configs.iter().zip(measure(device, part, problems, args.sizes.seed)?) {
                let config = format!("{arch}:{mode}");
                let mut entry = json!({ "inputs": name, "config": config });
                report::extend(&mut entry, types.to_json());
                report::extend(&mut entry, tally.to_json());
                if let Some(reason) = &tally.failure {
                    report::notice(format_args!("{config} failed on {types}, {name}: {reason}"));
                    failures += 1;
                }
                rows.push([vec![types.label(), name.into(), config], tally.to_text()].concat());
                entries.push(entry);
            }
            Ok(())
        };
        for cell in cells {
            let normal = Inputs::generate(cell.shape.types, LAYOUT, std::slice::from_ref(&cell.shape), args.sizes.seed);
            for (name, change) in KINDS {
                let name = format!("{name} (d{} {})", cell.dims().0, cell.label());
                study(&name, &[(cell.clone(), normal.map(cell.shape.types.q, change)?)])?;
            }
        }
        if !files.is_empty() {
            study(&format!("files ({})", files.len()), &files)?;
        }
    }
    if !json {
        report::print(format_args!("{}: up to {CHECKED_ROWS} rows of each problem, against f64", device.name()))?;
        report::table(&rows, 3)?;
    }
    Ok(conclude(device, entries, failures))
}

/// Each configuration's results over all the problems, which come in 16 bits.
fn measure(device: &Device, part: &Part, problems: &[(Cell, Inputs)], seed: u64) -> Result<Vec<Tally>> {
    let mut tallies: Vec<_> = part.configs.iter().map(|_| Tally::default()).collect();
    for (wide_cell, wide_inputs) in problems {
        let (cell, inputs) = wide_cell.quantised(wide_inputs, part.types)?;
        let uploaded = Uploaded::new(device, &inputs)?;
        let mut arena = Arena::new(device, &cell, (&inputs, &uploaded), (CHECKED_ROWS, seed))?;
        let reference = wide_inputs.reference(&wide_cell.shape, cell.options())?;
        let unquantised = part.types.has_e4m3().then(|| reference.rows(arena.rows()).compute()).transpose()?;
        for (&(arch, mode), tally) in part.configs.iter().zip(&mut tallies) {
            let options = cell.options().arch(arch).softmax(mode);
            let mut add = || -> Result<()> {
                let (_, comparison) = arena.run(options, 1, Duration::ZERO)?;
                if !comparison.passed() {
                    tally.failure = Some(format!("wrong on {comparison}"));
                }
                tally.comparisons.push(comparison);
                tally.unquantised.extend(unquantised.as_ref().map(|answers| arena.distance(answers)).transpose()?);
                tally.redone += uploaded.redone_rows(&cell.shape, options)?;
                tally.rows += cell.shape.rows();
                Ok(())
            };
            if let Err(failure) = add() {
                tally.failure = Some(failure.to_string());
            }
        }
    }
    Ok(tallies)
}
