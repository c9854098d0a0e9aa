//! `build-ptx` and `sass`: Rust source -> PTX -> checked cubin -> the compressed images that the library embeds.

mod assemble;
mod compile;
mod entry;
mod images;
mod patch;
#[path = "../../../host/src/cuda/ptx_delta.rs"]
mod ptx_delta;
mod traps;

pub use compile::Compiler;

use crate::{
    cache,
    process::{Run, command, root, target},
    tools,
};
use anyhow::{Context, Result, ensure};
use assemble::Assembly;
use entry::{Kernel, Purpose};
use images::Image;
use rayon::prelude::*;
use std::{collections::BTreeMap, path::PathBuf};

/// A quick build assembles one in so many unchanged kernels, which shows whether ptxas still makes the same cubins.
const SAMPLE_STEP: usize = 16;

#[derive(Default)]
pub struct Options {
    /// Compare with the images on disk instead of writing them.
    pub check: bool,
    /// Build only the kernels whose names contain one of these, which commas separate.
    pub only: Option<String>,
    pub experiments: bool,
    /// Compile all kernels, but assemble only those whose PTX differs from its image, and a sample of the others.
    pub quick: bool,
    /// Assemble for the GPUs that compile the PTX themselves too, which takes a third of a whole build's time.
    pub later_gpus: bool,
}

struct Built {
    assembly: Assembly,
    encoded_ptx: Vec<u8>,
    /// Each fails the build.
    traps: Vec<String>,
    /// These are only printed.
    notes: Vec<String>,
}

/// The images that the library embeds.
pub fn embedded_folder() -> PathBuf {
    root().join("host/kernels")
}

/// The images of the experimental kernels.
pub fn extra_folder() -> PathBuf {
    target().join("kernels-extra")
}

/// The images that only the tests embed.
fn test_folder() -> PathBuf {
    root().join("tests/kernels")
}

/// Plain PTX, cubins and ptxas's logs.
fn work_folder() -> PathBuf {
    target().join("kernels")
}

pub fn build(options: &Options) -> Result<()> {
    let _lock = cache::lock(&work_folder())?;
    let (compiler, ptxas, nvdisasm) =
        (Compiler::new(options.experiments)?, tools::PTXAS.path()?, tools::NVDISASM.path()?);
    let all = compiler.list()?;
    let pattern = options.only.as_deref().unwrap_or_default();
    let chosen: Vec<&Kernel> =
        all.iter().filter(|kernel| pattern.split(',').any(|part| kernel.name.contains(part))).collect();
    ensure!(!chosen.is_empty(), "no kernel's name contains `{pattern}`; the kernels are: {}", names(&all));
    let is_trusted = |index: usize, kernel: &Kernel| {
        options.quick
            && !index.is_multiple_of(SAMPLE_STEP)
            && compiler.compile(kernel).is_ok_and(|ptx| is_stored(kernel, &ptx))
    };
    let chosen =
        chosen.into_par_iter().with_max_len(1).enumerate().filter(|&(index, kernel)| !is_trusted(index, kernel));
    let chosen: Vec<&Kernel> = chosen.map(|(_, kernel)| kernel).collect();

    let build = |kernel: &&Kernel| {
        let assembly = assemble::assemble(&ptxas, kernel, compiler.compile(kernel)?)?;
        let mut traps = traps::find(&assembly.ptx, &assembly.log, kernel.purpose);
        if kernel.purpose == Purpose::Product && kernel.family.embeds_cubin {
            traps.extend(traps::find_in_sass(&assemble::disassemble(&nvdisasm, kernel, &assembly)?));
        }
        let mut notes = if kernel.purpose == Purpose::Test { Vec::new() } else { traps::notes(&assembly.log) };
        if kernel.purpose == Purpose::Product && options.later_gpus {
            // Each driver has a compiler of its own, so a spill here is a hint and no fault.
            let logs = assemble::assemble_for_later_gpus(&ptxas, kernel, &assembly)?;
            let spills = logs.iter().map(|(cpu, log)| (cpu, traps::spilled_bytes(log))).filter(|&(_, bytes)| bytes > 0);
            notes.extend(spills.map(|(cpu, bytes)| format!("spills {bytes} bytes on {cpu}")));
        }
        Ok(Built { encoded_ptx: ptx_delta::encode(&assembly.ptx), assembly, traps, notes })
    };
    // Kernels differ widely in how long they take, so each is a task of its own.
    let results: Vec<Result<_>> = chosen.par_iter().with_max_len(1).map(build).collect();
    let mut problems = report(&chosen, &results);
    let sound = chosen.iter().zip(&results).filter_map(|(kernel, result)| match result {
        Ok(built) if built.traps.is_empty() => Some((kernel.name.as_str(), built)),
        _ => None,
    });
    problems.extend(store(&all, &sound.collect(), options)?);
    ensure!(problems.is_empty(), "\n{}\nThe PTX and cubins are in {}", problems.join("\n"), work_folder().display());
    Ok(())
}

/// Whether the library embeds this `ptx` of a kernel, and the cubin that was made and checked with it.
fn is_stored(kernel: &Kernel, ptx: &str) -> bool {
    let read = |kind| Image { kernel: kernel.name.clone(), kind }.read(&embedded_folder());
    read("ptx") == Some(ptx_delta::encode(ptx)) && (!kernel.family.embeds_cubin || read("cubin").is_some())
}

/// Updates each folder of images, and returns its problems. The kernels that are not among `built` stay as they are.
fn store(kernels: &[Kernel], built: &BTreeMap<&str, &Built>, options: &Options) -> Result<Vec<String>> {
    let mut folders = vec![(Purpose::Product, embedded_folder()), (Purpose::Test, test_folder())];
    if options.experiments && !options.check {
        folders.push((Purpose::Experiment, extra_folder()));
    }
    let mut problems = Vec::new();
    for (purpose, folder) in folders {
        let mut images = BTreeMap::new();
        for kernel in kernels.iter().filter(|kernel| kernel.purpose == purpose) {
            let built = built.get(kernel.name.as_str());
            let image = |kind| Image { kernel: kernel.name.clone(), kind };
            images.insert(image("ptx"), built.map(|built| built.encoded_ptx.clone()));
            if kernel.family.embeds_cubin {
                images.insert(image("cubin"), built.map(|built| built.assembly.cubin.clone()));
            }
        }
        problems.extend(images::update(&folder, images, options.check)?);
    }
    Ok(problems)
}

pub fn print_sass(name: &str) -> Result<()> {
    let lock = cache::lock(&work_folder())?;
    let compiler = Compiler::new(true)?;
    let all = compiler.list()?;
    let kernel = all.iter().find(|kernel| kernel.name == name);
    let kernel = kernel.with_context(|| format!("no kernel is named `{name}`; the kernels are: {}", names(&all)))?;
    assemble::assemble(&tools::PTXAS.path()?, kernel, compiler.compile(kernel)?)?;
    drop(lock);
    let nvdisasm = tools::NVDISASM.path()?;
    let mut cuobjdump = command(tools::CUOBJDUMP.path()?);
    cuobjdump.env("NVDISASM_PATH", nvdisasm.parent().context("nvdisasm has no folder")?);
    cuobjdump.arg("--dump-sass").arg(kernel.work_file("cubin")).run()
}

/// Prints the table of resources, and returns every kernel's problems.
fn report(kernels: &[&Kernel], results: &[Result<Built>]) -> Vec<String> {
    let width = kernels.iter().map(|kernel| kernel.name.len()).max().unwrap_or(0);
    println!("{:width$}  target  threads  registers  shared bytes", "kernel");
    let mut failures = Vec::new();
    for (kernel, result) in kernels.iter().zip(results) {
        let Kernel { name, threads, shared_bytes, .. } = kernel;
        let (registers, notes, problems) = match result {
            Ok(Built { assembly, traps, notes, .. }) => (traps::registers(&assembly.log), &notes[..], traps.clone()),
            Err(error) => (None, &[][..], vec![format!("{error:#}")]),
        };
        let registers = registers.map_or("-".to_owned(), |count| count.to_string());
        let verdict = if problems.is_empty() { "" } else { "  FAILED" };
        println!("{name:width$}  {:6}  {threads:7}  {registers:>9}  {shared_bytes:12}{verdict}", kernel.family.cpu);
        notes.iter().for_each(|note| println!("    {note}"));
        failures.extend(problems.iter().map(|problem| format!("{name}: {problem}")));
    }
    failures
}

fn names(kernels: &[Kernel]) -> String {
    kernels.iter().map(|kernel| kernel.name.as_str()).collect::<Vec<_>>().join(", ")
}
