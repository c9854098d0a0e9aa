//! `ferroflash info`.

use crate::args::{ARCHS, DTYPES, DeviceArgs, SOFTMAXES};
use crate::device;
use crate::failure::Result;
use crate::problem::{Dropout, Extras, Layout, Shape, Types};
use crate::terminal::report::{self, Report, bytes};
use ferroflash::{Arch, Device, Options, Plan};
use serde_json::{Value, json};
use std::sync::Arc;

/// A kernel, and the problems that reach it.
struct Entry<T> {
    name: &'static str,
    about: T,
    types: Types,
    head_dims: Vec<usize>,
}

impl<T> Entry<T> {
    fn add(entries: &mut Vec<Self>, name: &'static str, about: T, (dim, types): (usize, Types)) {
        match entries.iter_mut().find(|entry| entry.name == name) {
            Some(entry) if entry.head_dims.contains(&dim) => {}
            Some(entry) => entry.head_dims.push(dim),
            None => entries.push(Self { name, about, types, head_dims: vec![dim] }),
        }
    }

    fn problems(&self) -> String {
        let step = if self.types.has_e4m3() { 16 } else { 8 };
        let dims = self.head_dims.chunk_by(|a, b| a + step == *b).map(|run| match run {
            [first, .., last] => format!("{first} to {last}"),
            _ => run[0].to_string(),
        });
        format!("{}, head dim {}", self.types.label(), dims.collect::<Vec<_>>().join(", "))
    }

    fn to_json(&self, more: Value) -> Value {
        let mut object = json!({ "kernel": self.name, "head_dims": self.head_dims });
        report::extend(&mut object, self.types.to_json());
        report::extend(&mut object, more);
        object
    }
}

fn dims_and_types() -> impl Iterator<Item = (usize, Types)> {
    let pairs = DTYPES.into_iter().flat_map(|q| DTYPES.into_iter().filter_map(move |kv| Types::new(q, Some(kv)).ok()));
    (8..=512).step_by(8).flat_map(move |dim| pairs.clone().map(move |types| (dim, types)))
}

/// Each kernel's plan, and whether it has dropout. Asks the planner, so that the list holds what this device can run
/// and nothing else.
fn kernels(device: &Device) -> Vec<Entry<(Plan, bool)>> {
    let dropout = Extras { dropout: Some(Dropout { probability: 0.5, state: [0; 2] }), ..Extras::default() };
    let configs = || ARCHS.into_iter().flat_map(|arch| SOFTMAXES.map(|mode| Options::new().arch(arch).softmax(mode)));
    // Splitting the keys takes a kernel for decoding.
    let variations = |options: Options| [options, options.causal(true), options.softcap(1.0), options.splits(2)];
    let mut entries = Vec::new();
    for extras in [Extras::default(), dropout].map(Arc::new) {
        for (dim, types) in dims_and_types() {
            for options in configs().flat_map(variations) {
                for (length, value_dim) in [(128, dim), (1024, dim), (16384, dim), (16384, dim.min(128))] {
                    let shape = Shape::dense(types, [dim, dim, value_dim].map(|dim| [1, length, 16, dim]));
                    let shape = Shape { extras: Arc::clone(&extras), ..shape };
                    let Ok(plan) = shape.plan(device, Layout::Bshd, options) else { continue };
                    Entry::add(&mut entries, plan.kernel(), (plan, extras.dropout.is_some()), (dim, types));
                }
            }
        }
    }
    entries
}

fn backward_kernels(device: &Device) -> Vec<Entry<Arch>> {
    // Batch invariance takes a pass over queries, and a softcap the passes with options.
    let with_softcap = |options: Options| [options, options.softcap(1.0)];
    let configs = ARCHS.map(|arch| [false, true].map(|is_on| Options::new().arch(arch).batch_invariant(is_on)));
    let mut entries = Vec::new();
    for (dim, types) in dims_and_types() {
        for value_dim in [dim, dim.min(128)] {
            let shape =
                Shape { backward: true, ..Shape::dense(types, [dim, dim, value_dim].map(|dim| [4, 4096, 16, dim])) };
            let plan = |options| shape.backward_plan(device, Layout::Bshd, options).ok()?;
            for plan in configs.into_iter().flatten().flat_map(with_softcap).filter_map(plan) {
                plan.kernels().for_each(|name| Entry::add(&mut entries, name, plan.arch(), (dim, types)));
            }
        }
    }
    entries
}

pub fn info(args: &DeviceArgs, json: bool) -> Result<Report> {
    let device = args.device.open()?;
    let (limits, free, version) = (device.limits(), device.free_memory()?, env!("CARGO_PKG_VERSION"));
    let dotted = |(major, minor): (u32, u32)| format!("{major}.{minor}");
    let (capability, driver) = (dotted(limits.compute_capability), device.engine().driver_version().map(dotted));
    let (kernels, passes) = (kernels(&device), backward_kernels(&device));

    if !json {
        let mut lines =
            vec![format!("ferroflash          {version}"), format!("device              {}", device.name())];
        lines.extend(driver.as_ref().map(|driver| format!("driver              CUDA {driver}")));
        lines.extend([
            format!("compute capability  {capability}"),
            format!("multiprocessors     {}", limits.multiprocessors),
            format!("shared memory       {} a block", bytes(limits.shared_bytes_per_block.into())),
            format!("L2 cache            {}", bytes(limits.l2_bytes as f64)),
        ]);
        lines.extend(free.map(|free| format!("free memory         {}", bytes(free as f64))));
        lines.push(if kernels.is_empty() { "\nNo kernel runs on this device." } else { "\nkernels" }.into());
        let width = kernels.iter().map(|entry| entry.name.len()).max().unwrap_or(0);
        for entry @ Entry { name, about: (plan, drops), .. } in &kernels {
            let (arch, problems, softmax, (queries, keys)) =
                (plan.arch(), entry.problems(), plan.softmax(), plan.tile());
            let (dropout, shared) = (if *drops { " with dropout" } else { "" }, bytes(plan.shared_bytes() as f64));
            lines.push(format!(
                "  {name:width$}  {arch}, {problems}, {softmax} softmax{dropout}, tile {queries} x {keys}, {shared} shared"
            ));
        }
        lines.extend((!passes.is_empty()).then(|| "\nbackward kernels".into()));
        lines.extend(passes.iter().map(|pass| format!("  {:width$}  {}, {}", pass.name, pass.about, pass.problems())));
        report::print(lines.join("\n"))?;
    }

    let mut description = device::describe(&device);
    let details = json!({
        "driver": driver, "compute_capability": capability, "multiprocessors": limits.multiprocessors,
        "shared_bytes_per_block": limits.shared_bytes_per_block, "l2_bytes": limits.l2_bytes, "free_bytes": free,
        "fallback_reason": device.fallback_reason().map(ToString::to_string),
    });
    report::extend(&mut description, details);
    let kernels = kernels.iter().map(|entry @ Entry { about: (plan, drops), .. }| {
        let mut object = entry.to_json(report::plan_json(plan));
        object["dropout"] = (*drops).into();
        object
    });
    let passes = passes.iter().map(|pass| pass.to_json(json!({ "arch": pass.about.to_string() })));
    let object = json!({
        "version": version, "device": description, "kernels": Vec::from_iter(kernels),
        "backward_kernels": Vec::from_iter(passes),
    });
    Ok(Report { object, failure: None })
}
