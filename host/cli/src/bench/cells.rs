//! The problems that `bench` runs.

use super::data::{DATA, Grid};
use super::logits::Logits;
use crate::args::{AppendArgs, BenchArgs, Mask};
use crate::failure::{Result, refuse};
use crate::file::{self, InputFile, Metadata};
use crate::problem::{Extents, Layout, Shape, Types};
use crate::tensors::{Inputs, quantise};
use crate::terminal::report;
use crate::{device, setup};
use ferroflash::{Arch, BackwardPlan, DType, Device, Options, Plan};
use serde_json::Value;

pub const LAYOUT: Layout = Layout::Bshd;
const EMULATOR_LENGTHS: [usize; 1] = [256];

/// What stands for the lists that the command line leaves out.
pub struct Defaults {
    pub head_dims: &'static [usize],
    pub masks: &'static [Mask],
    pub lengths: &'static [usize],
    /// batch * length
    pub tokens: usize,
    /// heads * head dim
    pub width: usize,
}

impl Defaults {
    pub fn standard() -> Self {
        let Grid { head_dims, masks, lengths, tokens, width } = &DATA.grid;
        Self { head_dims, masks, lengths, tokens: *tokens, width: *width }
    }
}

#[derive(Clone)]
pub struct Cell {
    pub shape: Shape,
    /// The mask, the softcap and the splits.
    options: Options,
    /// Of a case of `--cases`.
    name: Option<&'static str>,
    /// What becomes of the N(0, 1) inputs.
    pub logits: Option<Logits>,
}

impl Cell {
    pub fn new(shape: Shape, options: Options) -> Self {
        Self { shape, options, name: None, logits: None }
    }

    pub fn named(self, name: &'static str) -> Self {
        Self { name: Some(name), ..self }
    }

    pub fn with_logits(self, logits: Logits) -> Self {
        Self { logits: Some(logits), ..self }
    }

    /// Its name, if it is a case of `--cases`.
    pub fn case(&self) -> Option<String> {
        self.logits.map(|logits| logits.to_string()).or(self.name.map(String::from))
    }

    pub fn options(&self) -> Options {
        self.options
    }

    /// This 16-bit cell and its inputs, quantised as far as `types` says.
    pub fn quantised(&self, inputs: &Inputs, types: Types) -> Result<(Self, Inputs)> {
        quantise::problem(&self.shape, inputs, types).map(|(shape, inputs)| (Self { shape, ..*self }, inputs))
    }

    pub fn plan(&self, device: &Device, options: Options) -> Result<Plan> {
        self.shape.plan(device, LAYOUT, options)
    }

    /// Of a cell with a backward pass that runs.
    pub fn backward_plan(&self, device: &Device, options: Options) -> Option<BackwardPlan> {
        self.shape.backward_plan(device, LAYOUT, options).ok()?
    }

    /// The head dim and the value dim.
    pub fn dims(&self) -> (usize, usize) {
        (self.shape.q.dim, self.shape.v.dim)
    }

    pub fn mask(&self) -> &'static str {
        if self.options.causal { "causal" } else { "none" }
    }

    /// What tells it from the other cells of its group.
    pub fn label(&self) -> String {
        format!("{} {}", self.mask(), self.shape.q.length)
    }

    pub fn tflops(&self, milliseconds: f64) -> f64 {
        report::tflops(self.shape.flops(self.options()), milliseconds)
    }

    /// Of a cell with a cache.
    pub fn gigabytes_per_second(&self, milliseconds: f64) -> Option<f64> {
        self.shape.visible_cache_bytes(self.options).map(|bytes| report::gigabytes_per_second(bytes, milliseconds))
    }

    pub fn to_json(&self) -> Value {
        self.shape.to_json(self.options())
    }
}

pub fn or<'a, T>(given: &'a [T], default: &'a [T]) -> &'a [T] {
    if given.is_empty() { default } else { given }
}

fn masks<'a>(args: &'a BenchArgs, default: &'a [Mask]) -> &'a [Mask] {
    if args.causal { &[Mask::Causal] } else { or(&args.mask, default) }
}

/// The pairs of `--dtype` and `--kv-dtype`.
pub fn types(args: &BenchArgs) -> Result<Vec<Types>> {
    Types::pairs(or(&args.dtype, &[DType::Bf16]), &args.kv_dtype)
}

/// Every combination of the lists, in one group for each pair of types and head dim.
pub fn groups(args: &BenchArgs, device: &Device, defaults: &Defaults) -> Result<Vec<Vec<Cell>>> {
    groups_of(&types(args)?, args, device, defaults)
}

/// As [`groups`], for these types.
pub fn groups_of(types: &[Types], args: &BenchArgs, device: &Device, defaults: &Defaults) -> Result<Vec<Vec<Cell>>> {
    let lengths = if device.is_emulator() { &EMULATOR_LENGTHS } else { defaults.lengths };
    let lengths = or(&args.sizes.seqlen, if args.cache.cache_seqlens.is_empty() { lengths } else { &[1] });
    // A packed batch brings its own lengths.
    let lengths = if args.features.packed.is_empty() { lengths } else { &lengths[..1] };
    let masks = masks(args, defaults.masks);
    let share = |total: usize, each: usize| total.checked_div(each).unwrap_or(1).max(1);
    let group = |types, dim| {
        let cell = |mask, length| {
            let (batch, heads) = if device.is_emulator() {
                (1, 2)
            } else {
                (share(defaults.tokens, length), share(defaults.width, dim))
            };
            let shape = setup::seeded(setup::dense(types, Extents { batch, length, heads, dim }, &args.sizes))?;
            let shape = setup::with_features(shape, &args.features, args.sizes.seed)?;
            let shape = setup::with_cache(shape, &args.cache, &args.sizes, &AppendArgs::default())?;
            let shape = setup::with_backward(shape, args.backward)?;
            let shape = setup::with_mla(shape, &args.sizes)?;
            setup::check_max_seqlen_q(&shape, &args.split)?;
            Ok(Cell::new(shape, args.split.apply(args.features.options().causal(mask == Mask::Causal))))
        };
        masks.iter().flat_map(|&mask| lengths.iter().map(move |&length| cell(mask, length))).collect()
    };
    let dims = or(&args.head_dim, defaults.head_dims);
    types.iter().flat_map(|&types| dims.iter().map(move |&dim| group(types, dim))).collect()
}

/// The families that a study covers. To a study, `auto` means all that the device runs.
pub fn families(args: &BenchArgs, device: &Device) -> Vec<Arch> {
    let runs = |arch| arch == Arch::Sm80 || device.limits().compute_capability == (9, 0);
    let wanted = |&arch: &Arch| args.arch.contains(&arch) || args.arch.contains(&Arch::Auto) && runs(arch);
    [Arch::Sm80, Arch::Sm90].into_iter().filter(wanted).collect()
}

/// The files of `--input`, in the 16 bits of `types.q`. If that is e4m3, they keep their own.
///
/// Each has its own scale, and runs under the masks that were asked for, or else its own, or else a causal one.
pub fn files(args: &BenchArgs, device: &Device, types: Types) -> Result<Vec<(Cell, Inputs)>> {
    let mut problems = Vec::new();
    for path in &args.study.input {
        let map = file::map(path)?;
        let file = InputFile::parse(path, &map, LAYOUT, types.out.into(), None, false)?;
        if let Some(name) = file.shape.extras.masks.names().first() {
            refuse!("--input {} has `{name}`; expected a file without masks or a bias", path.display());
        }
        if file.shape.types.has_e4m3() {
            refuse!(
                "--input {} has F8_E4M3 tensors; expected F16, BF16 or F32, which --dtype can quantise",
                path.display()
            );
        }
        if file.shape.cache().is_some() {
            refuse!("--input {} has `cache_seqlens`; expected a file without a cache", path.display());
        }
        if file.shape.backward {
            refuse!("--input {} has `dout`; expected a file for a forward pass", path.display());
        }
        let dtype = if types.q == DType::E4m3 { file.shape.types.q } else { types.q };
        let shape = setup::with_features(file.shape.with_types(dtype.into()), &args.features, args.sizes.seed)?;
        let Metadata { causal, scale } = Metadata::read(&map);
        for &mask in masks(args, if causal == Some(false) { &[Mask::None] } else { &[Mask::Causal] }) {
            let options = args.features.options().causal(mask == Mask::Causal).scale(scale);
            shape.with_types(types).plan(device, LAYOUT, options)?;
            device::require_room(device, shape.bytes())?;
            let (_, inputs) = file.load(file.shape.clone())?;
            problems.push((Cell::new(shape.clone(), options), inputs.map(dtype, |_, _, value| value)?));
        }
    }
    Ok(problems)
}
