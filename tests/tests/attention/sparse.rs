//! Queries that list the slots of their keys.

use crate::{
    case::{Case, Layout, Mla, Values},
    check::each,
    extras::Extras,
    judge::judge,
    placed::Placed,
};
use anyhow::{Context, Result};
use ferroflash::{
    DType, Device, Element, Tensor,
    float8::F8E4M3,
    half::{bf16, f16},
    inputs::OptionalInputs,
    random,
    raw::{Forward, View, Workspace},
};
use ferroflash_tests::{Config, Suite};

const PAGES: usize = 9;
const PAGE_SIZE: usize = 23;
const SLOTS: usize = PAGES * PAGE_SIZE;
/// None of these names a slot.
const NONE: [i32; 6] = [-1, -1, SLOTS as i32, i32::MAX, i32::MIN, -2];

/// The case's keys are the places in a list, and `shares` are those of each query that name a slot.
#[derive(Clone, Copy, Debug)]
struct Sparse {
    case: Case,
    shares: &'static [f32],
}

pub fn add(suite: &mut Suite, config: Config) {
    if !config.is_auto() {
        return;
    }
    let mla =
        Case { batch: 2, heads: 5, head_dim: 576, value_dim: Some(512), mla: Some(Mla::View), ..Case::new(2, 150) };
    let plain = Case { heads: 4, kv_heads: 2, ..Case::new(12, 140) };
    let cases = [
        mla,
        Case { heads: 70, batch: 1, mla: Some(Mla::Qv), splits: Some(3), ..mla },
        Case { fp8: Some(crate::case::Fp8 { queries: false, descales: [None; 3] }), ..mla },
        Case { values: Values::Normal { qk: 4.0, v: 1.0 }, sinks: Some(&[2.0]), softcap: Some(30.0), ..plain },
        Case { dtype: DType::F16, head_dim: 40, splits: Some(2), ..plain },
        Case { seqlen_k: 0, ..plain },
    ];
    let cases = cases.map(|case| Sparse { case, shares: &[0.9, 0.0, 1.0, 0.02] });
    suite.add("sparse", move |device| {
        each(&cases, |sparse| {
            match (sparse.case.dtype, sparse.case.fp8) {
                (DType::F16, _) => run::<f16, f16>(device, config, sparse),
                (_, None) => run::<bf16, bf16>(device, config, sparse),
                _ => run::<bf16, F8E4M3>(device, config, sparse),
            }
            .with_context(|| format!("{sparse:?}"))
        })
    });
}

/// The result must be that of a packed batch in which each query has its own copies of its keys. Slot 0 holds NaNs.
fn run<T: Element, KV: Element>(device: &Device, config: Config, &Sparse { case, shares }: &Sparse) -> Result<()> {
    let (queries, places) = (case.batch * case.seqlen_q, case.seqlen_k);
    let draws = random::normal::<f32>(queries * places, 7).into_iter().map(|x| (x.abs() * 1e5) as usize);
    let entry = |(n, draw): (usize, usize)| match ((draw % 100) as f32) < 100.0 * shares[n / places % shares.len()] {
        true => 1 + (draw % (SLOTS - 1)) as i32,
        false => NONE[n % NONE.len()],
    };
    let indices: Vec<i32> = draws.enumerate().map(entry).collect();
    let named = |query: usize| {
        indices[query * places..][..places].iter().map(|&slot| slot as usize).filter(|&slot| slot < SLOTS)
    };

    let pool = Case { batch: PAGES, seqlen_k: PAGE_SIZE, ..case };
    let ([q, ..], [_, mut k, mut v]) = (case.inputs::<T>(), pool.inputs::<KV>());
    let mut gathered = Vec::new();
    for cache in [&mut k, &mut v] {
        let width = cache.len() / SLOTS;
        cache[..width].fill(KV::from_f32(f32::NAN));
        gathered.push(Vec::from_iter(
            (0..queries).flat_map(named).flat_map(|slot| &cache[slot * width..][..width]).copied(),
        ));
    }
    let [of_q, .., of_out] = case.shapes();
    let (mut placed_q, out) =
        (Placed::new(device, of_q, Layout::Padded)?, Placed::<T>::new(device, of_out, Layout::Compact)?);
    let mut caches = [
        Placed::new(device, pool.shapes()[1], Layout::Padded)?,
        Placed::new(device, pool.shapes()[2], Layout::HeadsFirst)?,
    ];
    placed_q.store(&q)?;
    caches[0].store(&k)?;
    caches[1].store(&v)?;

    let (extras, lists) =
        (Extras::new(device, &case)?, Tensor::from_slice(device, &[case.batch, case.seqlen_q, places], &indices)?);
    let (lse, options) = (Placed::<f32>::flat(device, queries * case.heads)?, case.options().arch(config.arch));
    let optional = OptionalInputs { indices: Some(lists.view().as_raw()), ..extras.views()? };
    let call =
        Forward::from_inputs(case.call_inputs([placed_q.view, caches[0].view, caches[1].view], optional)?, out.view);
    let call = call
        .lse(View::contiguous(lse.view.address(), DType::F32, &[case.batch, case.heads, case.seqlen_q])?)
        .options(options);
    let plan = device.engine().plan(&call)?;
    let workspace = Placed::<f32>::flat(device, plan.workspace_bytes().div_ceil(4))?;
    // SAFETY: the tensors outlive the work on the device's own stream.
    unsafe {
        device.engine().forward(
            &call,
            Workspace::new(workspace.view.address(), plan.workspace_bytes()),
            device.stream(),
        )
    }?;
    workspace.load().context("workspace")?;

    let lengths = Vec::from_iter((0..queries).map(|query| (1, named(query).count())));
    let Case { batch, seqlen_q, seqlen_k, offsets, .. } = Case::packed(&lengths, [0, 0]);
    let (packed, lse) = (Case { batch, seqlen_q, seqlen_k, offsets, ..case }, lse.load()?);
    let of_row = |head: usize, token: usize| {
        lse[(token / case.seqlen_q * case.heads + head) * case.seqlen_q + token % case.seqlen_q]
    };
    let outputs = (out.load()?, (0..lse.len()).map(|n| of_row(n / queries, n % queries)).collect());
    judge(&packed, &Extras::new(device, &packed)?, (&q, [&gathered[0], &gathered[1]]), &plan, options, &outputs)
}
