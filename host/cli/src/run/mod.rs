//! `ferroflash run`.

mod gradients;
mod measurement;
mod outcome;

use crate::args::RunArgs;
use crate::failure::{Result, refuse};
use crate::file::{self, InputFile, Metadata};
use crate::problem::{Extents, Shape, Types};
use crate::tensors::Inputs;
use crate::terminal::Progress;
use crate::terminal::report::{self, Report, notice};
use crate::{device, setup};
use ferroflash::{DType, Device, Options};
use outcome::Outcome;
use serde_json::json;

pub fn run(args: &RunArgs, json: bool) -> Result<Report> {
    let options = args.features.options().causal(args.causal).scale(args.scale).arch(args.arch).softmax(args.softmax);
    let options = args.split.apply(options);
    if let (true, (_, Some(right @ 1..))) = (options.causal, options.window) {
        notice(format_args!("note: --causal lowers the right bound of --window from {right} to 0"));
    }
    if let Some(path) = &args.output {
        if args.input.is_none() && args.sizes.seqlen.len() > 1 {
            refuse!("--output holds one result, but --seqlen lists {} lengths", args.sizes.seqlen.len());
        }
        file::require_writable(path)?;
    }
    let device = args.device.device.open()?;
    let (shapes, inputs) = prepare(args, &device, options)?;
    shapes.iter().try_for_each(|shape| inputs.check_lists(shape))?;

    let mut report = Report { object: json!({ "device": device::describe(&device) }), failure: None };
    let mut runs = Vec::new();
    if !json {
        report::print(format_args!("device   {}", device.name()))?;
    }
    for shape in shapes {
        let outcome = Outcome::of(args, &device, &inputs, shape, options)?;
        if !json {
            report::print(outcome.to_text())?;
        }
        report.failure = outcome.failure().or(report.failure);
        runs.push(outcome.to_json());
    }
    report.object["runs"] = runs.into();
    Ok(report)
}

/// Reads or makes the inputs, once every shape is known to have a kernel and to fit.
fn prepare(args: &RunArgs, device: &Device, options: Options) -> Result<(Vec<Shape>, Inputs)> {
    let admit = |shape: Shape| -> Result<Shape> {
        let shape = Shape { types: shape.types.writing(args.out_dtype)?, ..shape };
        let shape = setup::with_features(shape, &args.features, args.sizes.seed)?;
        let shape = setup::with_cache(shape, &args.cache, &args.sizes, &args.append)?;
        let shape = setup::with_backward(shape, args.backward)?;
        let shape = setup::with_mla(shape, &args.sizes)?;
        setup::check_max_seqlen_q(&shape, &args.split)?;
        shape.plan(device, args.layout, options)?;
        device::require_room(device, shape.bytes())?;
        Ok(shape)
    };
    let types =
        Types::new(args.dtype.or(args.kv_dtype.filter(|&kv| kv != DType::E4m3)).unwrap_or(DType::Bf16), args.kv_dtype)?;
    if let Some(path) = &args.input {
        let map = file::map(path)?;
        let file = InputFile::parse(path, &map, args.layout, types, args.block_size, args.sizes.mla)?;
        let shape = admit(file.shape.clone())?;
        match (file.shape.backward, shape.backward) {
            (true, false) => refuse!("{} has `dout`, which needs --backward", path.display()),
            (false, true) => refuse!("{} has no tensor `dout`, which --backward needs", path.display()),
            _ => {}
        }
        note_overruled_flags(args, &shape);
        note_metadata(args, &shape, Metadata::read(&map));
        let (shape, inputs) = file.load(shape)?;
        return Ok((vec![shape], inputs));
    }
    let default = [if args.cache.cache_seqlens.is_empty() { 1024 } else { 1 }];
    let lengths = if args.sizes.seqlen.is_empty() { &default[..] } else { &args.sizes.seqlen };
    let (heads, dim) =
        (if device.is_emulator() { 2 } else { 16 }, args.head_dim.unwrap_or(if args.sizes.mla { 576 } else { 128 }));
    let dense = |length| setup::dense(types, Extents { batch: 1, length, heads, dim }, &args.sizes);
    let shapes = lengths.iter().map(|&length| setup::seeded(admit(dense(length))?));
    let shapes = shapes.collect::<Result<Vec<_>>>()?;
    let _progress = Progress::new("generating inputs");
    let inputs = Inputs::generate(shapes[0].types, args.layout, &shapes, args.sizes.seed);
    Ok((shapes, inputs))
}

/// The flags alone set the mask and the scale, so this names those that a captured layer needs.
fn note_metadata(args: &RunArgs, shape: &Shape, metadata: Metadata) {
    if metadata.causal == Some(true) && !args.causal {
        notice("note: the file's metadata says that it is causal; add --causal to run it so");
    }
    let usual = (shape.score_dim() as f32).sqrt().recip();
    if let Some(scale) = metadata.scale.filter(|scale| args.scale.is_none() && (scale / usual - 1.0).abs() > 1e-6) {
        notice(format_args!("note: the file's metadata has a scale of its own; add --scale {scale} to use it"));
    }
}

fn note_overruled_flags(args: &RunArgs, shape: &Shape) {
    let Extents { length: seqlen, heads, dim: head_dim, .. } = shape.q;
    let Extents { length: seqlen_k, heads: kv_heads, dim: value_dim, .. } = shape.v;
    let sizes = &args.sizes;
    let flags = [
        ("--seqlen", sizes.seqlen.iter().copied().find(|&given| given != seqlen), seqlen),
        ("--seqlen-k", sizes.seqlen_k, seqlen_k),
        ("--batch", sizes.batch, shape.batch()),
        ("--heads", sizes.heads, heads),
        ("--kv-heads", sizes.kv_heads, kv_heads),
        ("--head-dim", args.head_dim, head_dim),
        ("--value-dim", sizes.value_dim, value_dim),
    ];
    for (flag, given, actual) in flags {
        if let Some(given) = given.filter(|&given| given != actual) {
            notice(format_args!("note: the file's {actual} wins over {flag} {given}"));
        }
    }
    for (flag, given, actual) in [("--dtype", args.dtype, shape.types.q), ("--kv-dtype", args.kv_dtype, shape.types.kv)]
    {
        if let Some(given) = given.filter(|&given| given != actual) {
            notice(format_args!("note: the file's {actual} wins over {flag} {given}"));
        }
    }
}
