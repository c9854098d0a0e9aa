//! Runs a case over a cache on a device.

use super::{case::Cached, contents::Contents, lists::Lists};
use crate::{
    case::{Case, Layout, with_types},
    check::{Bits, bytes, each, trace},
    extras::Extras,
    judge::{Outputs, judge, reference},
    masks::Scores,
    placed::Placed,
};
use anyhow::{Context, Result, bail, ensure};
use ferroflash::{
    DType, Device, Element, Options, Plan, Rotary,
    inputs::Inputs,
    raw::{Forward, Stream, View, Workspace},
    reference::{Array, Reference, Row},
};
use ferroflash_tests::{Config, is_light};

/// Runs `case`, and returns each sequence's result if all is right.
pub fn check(device: &Device, config: Config, case: &Cached) -> Result<Vec<Bits>> {
    fn run<Q: Element, KV: Element, T: Element>(device: &Device, config: Config, case: &Cached) -> Result<Vec<Bits>> {
        ensure!(Q::DTYPE == T::DTYPE, "queries over a cache have 16 bits");
        Call::<T, KV>::new(device, config, case)?.run()
    }
    trace(case);
    with_types!(case.kind, run(device, config, case)).with_context(|| format!("{case:?}"))
}

/// A light run takes every third case.
pub fn check_all(device: &Device, config: Config, cases: &[Cached]) -> Result<()> {
    let cases: Vec<_> = cases.iter().step_by(if is_light() { 3 } else { 1 }).collect();
    each(&cases, |case| check(device, config, case))
}

/// A case laid out on a device, for tests that need the steps of [`check`] one by one. `KV` is the caches' type.
pub struct Call<T, KV = T> {
    device: Device,
    case: Cached,
    options: Options,
    pub lists: Lists,
    pub contents: Contents<T, KV>,
    /// Q, the new keys, the new values, the cosines and the sines.
    tensors: Vec<Placed<T>>,
    caches: [Placed<KV>; 2],
    /// As [`Lists::values`]. The table's rows lie apart.
    placed_lists: Vec<Placed<f32>>,
    extras: Extras,
    out: Placed<T>,
    lse: Placed<f32>,
    workspace: Placed<f32>,
}

impl<T: Element, KV: Element> Call<T, KV> {
    /// The outputs and the workspace start as NaN.
    pub fn new(device: &Device, config: Config, case: &Cached) -> Result<Self> {
        let (lists, kind, [q, k, v, out]) = (Lists::new(case), case.kind, case.shapes());
        let contents = Contents::new(case, &lists)?;
        let ([k_cache, v_cache], [positions, pairs]) = (contents.cache_shapes, contents.table_shape);
        let [of_q, of_k, of_v, of_out] = kind.layouts;
        let table = [1, 1, positions, pairs];
        let shapes = [q, k, v, table, table];
        let layouts = [of_q, of_out, of_q, Layout::Padded, Layout::Compact];
        let place_list = |list| match lists.shape(list)[..] {
            [rows, columns] => Placed::new(device, [1, 1, rows, columns], Layout::Padded),
            ref shape => Placed::flat(device, shape[0]),
        };
        let mut call = Self {
            device: device.clone(),
            case: *case,
            options: kind.options().arch(config.arch).softmax(config.softmax),
            tensors: shapes
                .into_iter()
                .zip(layouts)
                .map(|(shape, layout)| Placed::new(device, shape, layout))
                .collect::<Result<_>>()?,
            caches: [Placed::new(device, k_cache, of_k)?, Placed::new(device, v_cache, of_v)?],
            placed_lists: (0..lists.values.len()).map(place_list).collect::<Result<_>>()?,
            extras: Extras::with_masks(
                device,
                &Case { batch: case.lengths.len(), offsets: None, ..kind },
                &Scores::new(&case.uncached(), case.spare.is_some()),
            )?,
            out: Placed::new(device, out, of_out)?,
            lse: Placed::flat(device, if kind.lse { out[..3].iter().product() } else { 0 })?,
            workspace: Placed::flat(device, 0)?,
            lists,
            contents,
        };
        let plan = call.plan()?;
        ensure!(plan.arch() == config.arch, "the plan is for {}", plan.kernel());
        call.workspace = Placed::flat(device, plan.workspace_bytes().div_ceil(size_of::<f32>()))?;
        call.reset(&call.lists.clone())?;
        Ok(call)
    }

    /// Stores the inputs, the caches and these lists, and clears the outputs. The workspace keeps what a run left.
    pub fn reset(&mut self, lists: &Lists) -> Result<()> {
        let Contents { inputs, before, tables, .. } = &self.contents;
        for (placed, values) in self.tensors.iter_mut().zip(inputs.iter().chain(tables)) {
            if !values.is_empty() {
                placed.store(values)?;
            }
        }
        for (placed, values) in self.caches.iter_mut().zip(before).filter(|(_, values)| !values.is_empty()) {
            placed.store(values)?;
        }
        for (placed, values) in self.placed_lists.iter_mut().zip(&lists.values) {
            if let Some(values) = values.as_ref().filter(|values| !values.is_empty()) {
                placed.store(bytemuck::cast_slice(values))?;
            }
        }
        self.out.clear()?;
        self.lse.clear()?;
        Ok(self.device.synchronize()?)
    }

    /// Everything that [`Self::reset`] writes, ending with the output and the LSE.
    pub fn views(&self) -> Vec<View> {
        let lists = self.placed_lists.iter().map(|placed| placed.view);
        let tensors = self.tensors.iter().map(|placed| placed.view).chain(self.caches.iter().map(|placed| placed.view));
        tensors.chain(lists).chain([self.out.view, self.lse.view]).collect()
    }

    pub fn forward(&self) -> Result<Forward> {
        let (case, [batch, queries, heads, _]) = (&self.case, self.case.shapes()[0]);
        let last_axes = |view: View, dtype, count: usize| {
            View::new(view.address(), dtype, &view.shape()[4 - count..], &view.strides()[4 - count..])
        };
        let seen = |view| last_axes(view, T::DTYPE, if case.spare.is_some() { 3 } else { 4 });
        let [q, k, v, cos, sin] = std::array::from_fn(|index| self.tensors[index].view);
        let [k_cache, v_cache] = self.caches.each_ref().map(|placed| placed.view);
        let (q, out, optional) = (seen(q)?, seen(self.out.view)?, self.extras.views()?);
        let over = |k, v| case.kind.call_inputs([q, k, v], optional).map(|inputs| Forward::from_inputs(inputs, out));
        let call = match case.append {
            Some(_) => over(seen(k)?, seen(v)?)?.append_to(k_cache, v_cache),
            None => over(k_cache, v_cache)?,
        };
        let list = |list: usize, _| last_axes(self.placed_lists[list].view, DType::I32, self.lists.shape(list).len());
        let rotary = self.rotary([last_axes(cos, T::DTYPE, 2)?, last_axes(sin, T::DTYPE, 2)?]);
        let lse = View::contiguous(self.lse.view.address(), DType::F32, case.axes(&[batch, heads, queries]))?;
        let call = call.cache(self.lists.cache(list)?).rotary(rotary).lse(case.kind.lse.then_some(lse));
        Ok(call.options(self.options))
    }

    pub fn plan(&self) -> Result<Plan> {
        Ok(self.device.engine().plan(&self.forward()?)?)
    }

    /// Queues the call on `stream`.
    ///
    /// # Safety
    /// The stream must belong to the device's context, and finish before this call is otherwise used or dropped.
    pub unsafe fn enqueue(&self, stream: Stream) -> Result<()> {
        let workspace = Workspace::new(self.workspace.view.address(), self.workspace.view.span_bytes() as usize);
        // SAFETY: every view lies in a tensor of its own, which `self` keeps alive.
        Ok(unsafe { self.device.engine().forward(&self.forward()?, workspace, stream) }?)
    }

    /// Runs on the device's stream.
    pub fn run_unjudged(&self) -> Result<()> {
        // SAFETY: reading and dropping tensors is ordered after the device's own stream.
        unsafe { self.enqueue(self.device.stream()) }
    }

    pub fn run(&self) -> Result<Vec<Bits>> {
        self.run_unjudged()?;
        self.verify()
    }

    /// The outputs and the caches, if nothing else was written.
    pub fn results(&self) -> Result<(Outputs<T>, [Vec<KV>; 2])> {
        self.workspace.load().context("workspace")?;
        for ((placed, values), name) in self.tensors.iter().zip(&self.contents.inputs).zip(["q", "k", "v"]) {
            ensure!(bytes(&placed.load().context(name)?) == bytes(values), "{name} was written");
        }
        Ok(((self.out.load().context("out")?, self.lse.load().context("lse")?), self.caches()?))
    }

    pub fn caches(&self) -> Result<[Vec<KV>; 2]> {
        Ok([self.caches[0].load().context("k_cache")?, self.caches[1].load().context("v_cache")?])
    }

    /// The slots of a cache whose bits differ from those `expected`.
    pub fn differing_slots(&self, cache: usize, actual: &[KV], expected: &[KV]) -> Vec<usize> {
        let [.., heads, dim] = self.contents.cache_shapes[cache];
        let slots = actual.chunks(heads * dim).zip(expected.chunks(heads * dim)).enumerate();
        slots.filter(|(_, (actual, expected))| bytes(actual) != bytes(expected)).map(|(slot, _)| slot).collect()
    }

    /// Checks the caches bit for bit and the outputs by the accuracy rule, and returns each sequence's result.
    pub fn verify(&self) -> Result<Vec<Bits>> {
        let ((out, lse), caches) = self.results()?;
        for (cache, name) in ["k_cache", "v_cache"].into_iter().enumerate() {
            if let Some(slot) = self.differing_slots(cache, &caches[cache], &self.contents.after[cache]).first() {
                bail!("slot {slot} of {name} is wrong, with {:?}", self.lists);
            }
        }
        let (whole, [_, queries, heads, dim]) = (self.case.uncached(), self.case.shapes()[3]);
        let of_row = |head: usize, token: usize| lse[(token / queries * heads + head) * queries + token % queries];
        let packed_lse = (0..lse.len()).map(|n| of_row(n / whole.seqlen_q, n % whole.seqlen_q)).collect();
        let (extras, outputs) = (Extras::new(&Device::emulator(), &whole)?, (out, packed_lse));
        let inputs = (&self.contents.uncached.0[..], self.contents.uncached.1.each_ref().map(Vec::as_slice));
        judge(&whole, &extras, inputs, &self.plan()?, self.options, &outputs)?;
        self.check_the_reference(reference(&whole, &extras, inputs)?)?;

        let own_bits = |[queries, _]: [std::ops::Range<usize>; 2]| {
            let mut bits = bytes(&outputs.0[queries.start * heads * dim..queries.end * heads * dim]).to_vec();
            bits.extend(outputs.1.chunks(whole.seqlen_q.max(1)).flat_map(|head| bytes(&head[queries.clone()])));
            bits
        };
        Ok(whole.sequences().into_iter().map(own_bits).collect())
    }

    /// On a few rows, the reference must find in the cache exactly what it finds without one.
    fn check_the_reference(&self, uncached: Reference) -> Result<()> {
        let (case, contents, shapes) = (&self.case, &self.contents, self.case.shapes());
        let [q, k, v] = [0, 1, 2].map(|index| Array::new(&contents.inputs[index], case.axes(&shapes[index])));
        let [k_cache, v_cache] = [0, 1].map(|index| Array::new(&contents.before[index], &contents.cache_shapes[index]));
        let [cos, sin] = contents.tables.each_ref().map(|table| Array::new(table, &contents.table_shape));
        let (q, optional) = (q?, self.extras.arrays()?);
        let over = |k, v| Reference::from_inputs(Inputs::new(q, k, v, optional));
        let cached = match case.append {
            Some(_) => over(k?, v?).append_to(k_cache?, v_cache?).rotary(self.rotary([cos?, sin?])),
            None => over(k_cache?, v_cache?),
        };
        let cached = cached.cache(self.lists.cache(|list, values| Array::new(values, &self.lists.shape(list)))?);
        let cached = cached.options(case.kind.options()).sample(6, 0).compute()?;
        let packed = |Row { batch, head, query }| Row { batch: 0, head, query: batch * shapes[0][1] + query };
        let rows = cached.rows().iter().map(|expected| packed(expected.row));
        for (a, b) in cached.rows().iter().zip(uncached.options(case.kind.options()).rows(rows).compute()?.rows()) {
            ensure!((&a.out, a.lse) == (&b.out, b.lse), "the reference misreads the cache for {:?}", a.row);
        }
        Ok(())
    }

    fn rotary<U>(&self, [cos, sin]: [U; 2]) -> Option<Rotary<U>> {
        self.case
            .rotary
            .map(|rotation| if rotation.interleaved { Rotary::interleaved(cos, sin) } else { Rotary::halves(cos, sin) })
    }
}
