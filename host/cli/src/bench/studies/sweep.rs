//! Chosen kernels on a group of cells: the part that the ablation and the tuning sweep share.

use crate::bench::cells::Cell;
use crate::bench::method::{Method, Time};
use crate::failure::{Result, refuse};
use crate::terminal::Progress;
use crate::terminal::report::{self, figure};
use ferroflash::lab::{self, Kernel};
use ferroflash::{Arch, BackwardPlan, Device, Options, Overrides};
use serde_json::{Value, json};

/// What a sweep can choose to run.
pub trait Choice: Copy {
    /// The family, and the name for [`Overrides::kernel`].
    fn select(self) -> (Arch, Option<&'static str>);
    fn to_json(self) -> Value;
}

impl Choice for Kernel {
    fn select(self) -> (Arch, Option<&'static str>) {
        (self.arch(), Some(self.name()))
    }

    fn to_json(self) -> Value {
        json!({
            "kernel": self.name(), "arch": self.arch().to_string(), "steps": self.steps(),
            "keeps_rule": self.keeps_rule(),
        })
    }
}

/// A family's shipped backward kernels, perhaps with one replaced.
#[derive(Clone, Copy)]
pub struct Passes {
    pub plan: BackwardPlan,
    pub replacement: Option<&'static str>,
}

impl Choice for Passes {
    fn select(self) -> (Arch, Option<&'static str>) {
        (self.plan.arch(), self.replacement)
    }

    fn to_json(self) -> Value {
        let mut object = json!({ "replacement": self.replacement, "arch": self.plan.arch().to_string() });
        report::extend(&mut object, report::backward_plan_json(&self.plan));
        object
    }
}

/// A kernel and a way to launch it.
pub struct Contender<K = Kernel> {
    pub kernel: K,
    pub launch: Overrides,
    /// One for each cell; `None` where the planner refuses.
    pub times: Vec<Option<Time>>,
}

impl<K: Choice> Contender<K> {
    pub fn new(kernel: K, launch: Overrides) -> Self {
        Self { kernel, launch, times: Vec::new() }
    }

    pub fn options(&self, cell: &Cell) -> Options {
        let (arch, kernel) = self.kernel.select();
        cell.options().arch(arch).overrides(Overrides { kernel, ..self.launch })
    }

    pub fn label(&self) -> String {
        let Overrides { draws_tiles, tail_heads, .. } = self.launch;
        let (arch, name) = self.kernel.select();
        let parts = [
            Some(name.map_or_else(|| format!("{arch} shipped"), str::to_owned)),
            draws_tiles.map(|draws| if draws { "counter" } else { "fixed" }.to_owned()),
            tail_heads.map(|heads| format!("t{heads}")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    pub fn milliseconds(&self, index: usize) -> Option<f64> {
        self.times[index].clone()?.ok()
    }
}

/// Cells of one type and head dim, and who runs them.
pub struct Sweep<K = Kernel> {
    pub cells: Vec<Cell>,
    pub contenders: Vec<Contender<K>>,
}

/// The kernels of these families that were compiled for exactly a cell's type, dims and use of dropout.
pub fn kernels_for(cell: &Cell, families: &[Arch]) -> Vec<Kernel> {
    let suits = |kernel: &Kernel| {
        let dims = (kernel.variant().head_dim, kernel.variant().value_dim);
        let drops_alike = kernel.variant().drops == cell.shape.extras.dropout.is_some();
        let has_no_mask = !kernel.variant().masking.is_custom();
        drops_alike
            && has_no_mask
            && families.contains(&kernel.arch())
            && kernel.dtype() == cell.shape.types.q
            && dims == cell.dims()
    };
    lab::kernels().filter(suits).collect()
}

/// Drops what the planner refuses. A sweep that is left empty is an error if it was `asked_for`, or if all are.
pub fn admit(mut sweeps: Vec<Sweep>, device: &Device, asked_for: bool) -> Result<Vec<Sweep>> {
    let mut first_refusal = None;
    for Sweep { cells, contenders } in &mut sweeps {
        let mut reason = String::from("no kernel is compiled for it and has the chosen name and family");
        contenders.retain(|contender| {
            let mut plans = cells.iter().map(|cell| cell.plan(device, contender.options(cell)));
            plans.any(|plan| plan.map_err(|refusal| reason = refusal.to_string()).is_ok())
        });
        if contenders.is_empty() {
            first_refusal.get_or_insert(format!("nothing runs {}: {reason}", cells[0].shape));
        }
    }
    sweeps.retain(|sweep| !sweep.contenders.is_empty());
    match first_refusal {
        Some(refusal) if asked_for || sweeps.is_empty() => refuse!("{refusal}"),
        _ => Ok(sweeps),
    }
}

impl<K: Choice> Sweep<K> {
    pub fn run(&mut self, method: &mut Method) {
        let progress = Progress::new("timing cells");
        let advance = progress.callback();
        for (done, cell) in self.cells.iter().enumerate() {
            advance(done as u64, self.cells.len() as u64);
            let options = self.contenders.iter().map(|contender| contender.options(cell));
            let options: Vec<_> =
                options.map(|options| cell.plan(method.device, options).ok().map(|_| options)).collect();
            let mut times = method.time(cell, &options.iter().flatten().copied().collect::<Vec<_>>()).into_iter();
            for (contender, options) in self.contenders.iter_mut().zip(options) {
                contender.times.push(options.and_then(|_| times.next()));
            }
        }
    }

    pub fn title(&self) -> String {
        format!("{}, head dim {}", self.cells[0].shape.types.label(), self.cells[0].dims().0)
    }

    /// A contender's TFLOP/s in each cell, as text.
    pub fn speeds(&self, contender: &Contender<K>) -> Vec<String> {
        let speed = |(cell, time): (&Cell, &Option<Time>)| match time {
            Some(Ok(milliseconds)) => figure(cell.tflops(*milliseconds)),
            Some(Err(_)) => "FAILED".into(),
            None => "-".into(),
        };
        self.cells.iter().zip(&contender.times).map(speed).collect()
    }

    /// The geometric mean of a contender's TFLOP/s, if it has one in every cell.
    pub fn mean(&self, contender: &Contender<K>) -> Option<f64> {
        let logs = self.cells.iter().enumerate().map(|(i, cell)| Some(cell.tflops(contender.milliseconds(i)?).ln()));
        Some((logs.sum::<Option<f64>>()? / self.cells.len() as f64).exp())
    }

    /// Says on stderr why each failure failed, and counts them.
    pub fn report_failures(&self) -> usize {
        let mut count = 0;
        for contender in &self.contenders {
            for (cell, time) in self.cells.iter().zip(&contender.times) {
                if let Some(Err(reason)) = time {
                    report::notice(format_args!("{} failed on {}: {reason}", contender.label(), cell.label()));
                    count += 1;
                }
            }
        }
        count
    }

    /// A contender's entries, each with the members of `more`.
    pub fn to_json(&self, contender: &Contender<K>, more: &Value) -> Vec<Value> {
        let entry = |(cell, time): (&Cell, &Option<Time>)| {
            let mut object = match time.as_ref()? {
                Ok(ms) => json!({ "status": "ok", "milliseconds": ms, "tflops": cell.tflops(*ms) }),
                Err(reason) => json!({ "status": "failed", "reason": reason }),
            };
            for members in [contender.kernel.to_json(), cell.to_json(), more.clone()] {
                report::extend(&mut object, members);
            }
            Some(object)
        };
        self.cells.iter().zip(&contender.times).filter_map(entry).collect()
    }
}
