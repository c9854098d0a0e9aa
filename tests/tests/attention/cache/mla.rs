//! The wide kernels over caches: MLA, head dims above 256, and many rows for each KV head.

use super::{
    call::{Call, check, check_all},
    case::{Cached, Store, heads},
    reading::h100,
    sweeps::any_case,
};
use crate::{
    case::{Case, Fp8, Layout, Mla, Values},
    check::each,
    masks::Masks,
    sweeps::sweep,
};
use anyhow::{Result, ensure};
use ferroflash::{
    Arch, DType, Device,
    half::{bf16, f16},
    lab,
};
use ferroflash_kernels::variants::{WIDE_KERNELS, WideKernel};
use ferroflash_tests::{Config, Suite};
use proptest::{prelude::*, sample::select};

pub fn add(suite: &mut Suite, config: Config) {
    if !config.is_auto() {
        return;
    }
    for wide in WIDE_KERNELS.iter().filter(|wide| wide.kernel.name.starts_with(&config.arch.to_string())) {
        suite.add(&format!("cache::kernel::{}", wide.kernel.name), move |device| runs(device, config, wide));
    }
    suite.add("cache::mla::heads", move |device| check_all(device, config, &every_group()));
    suite.add("cache::mla::batch_invariance", move |device| batch_invariance(device, config));
    suite.add("cache::mla::many_splits", move |device| {
        let device = if device.is_emulator() { &h100(1) } else { device };
        let rising = Case { values: Values::Ramp { step: 0.01 }, ..mla(3, Mla::View) };
        check_all(device, config, &[Cached::dense(rising, 1, &[2500, 0, 70])])
    });
    suite.add("cache::mla::sweep", move |device| sweep(device, config, 20, |longest| any_wide(config, longest), check));
}

fn mla(query_heads: usize, form: Mla) -> Case {
    Case { head_dim: 576, value_dim: Some(512), mla: Some(form), ..heads(query_heads, 1) }
}

/// At its full width and narrower, in 16 bits and e4m3, over more blocks of keys than it has stages.
fn runs(device: &Device, config: Config, WideKernel { kernel, format, shape }: &WideKernel) -> Result<()> {
    let (keys, dim) = ((shape.stages as usize + 1) * shape.keys + 17, shape.dim);
    let full = if shape.is_mla { mla(16, Mla::View) } else { Case { head_dim: dim, ..heads(16, 1) } };
    let full = Case { dtype: lab::dtype(*format), ..full };
    let is_only_general = shape.is_general && config.arch == Arch::Sm90;
    let full = if is_only_general { full.with(Masks::every_kind()) } else { full };
    let narrow = match shape.is_mla {
        true => Case { head_dim: 304, value_dim: Some(272), mla: Some(Mla::Qv), ..full },
        false => Case { head_dim: dim - 16, value_dim: Some(dim / 2 - 16), ..full },
    };
    let cases = [
        Cached { store: Store::INDEXED_AND_PADDED, ..Cached::dense(full, 3, &[keys, 5]).split(1) },
        Cached::packed(full.with_every_option(), &[(3, keys), (1, 0), (9, 40)]).split(3),
        Cached { store: Store::Pages(3), ..Cached::dense(narrow, 4, &[keys, 5]) },
        Cached::dense(Case { fp8: Some(Fp8::LATENT), ..narrow }, 4, &[keys]),
        Cached::dense(Case { fp8: Some(Fp8::LATENT), ..full }, 4, &[keys]).split(2),
    ];
    let plan = match full.dtype {
        DType::F16 => Call::<f16>::new(device, config, &cases[2])?.plan()?,
        _ => Call::<bf16>::new(device, config, &cases[2])?.plan()?,
    };
    ensure!(plan.kernel() == kernel.name, "the plan is for {}", plan.kernel());
    check_all(device, config, &cases)
}

fn every_group() -> Vec<Cached> {
    let case = |(query_heads, queries, form)| Cached {
        store: Store::Pages(64),
        ..Cached::dense(mla(query_heads, form), queries, &[130, 1])
    };
    let groups = [(1, 1, Mla::View), (20, 2, Mla::Qv), (128, 1, Mla::View), (96, 2, Mla::Qv), (2, 40, Mla::View)];
    let mixed = Cached::packed(mla(4, Mla::View), &[(1, 100), (0, 0), (30, 70), (2, 9)]);
    // The values are all of the keys, and NaNs follow each of those.
    let whole = Case { head_dim: 512, layouts: [Layout::Padded; 4], ..mla(2, Mla::View) };
    let whole = Cached { store: Store::Pages(64), ..Cached::dense(whole, 1, &[130]) };
    groups.map(case).into_iter().chain([mixed, whole]).collect()
}

fn batch_invariance(device: &Device, config: Config) -> Result<()> {
    each(&[mla(4, Mla::View), Case { head_dim: 320, ..heads(4, 2) }], |&kind| {
        let run = |lengths| check(device, config, &Cached::packed(Case { batch_invariant: true, ..kind }, lengths));
        let (alone, together) = (run(&[(2, 600)])?, run(&[(20, 30), (2, 600), (1, 90)])?);
        ensure!(alone[0] == together[1], "the batch changed a sequence's bits: {kind:?}");
        Ok(())
    })
}

fn any_wide(config: Config, longest: usize) -> impl Strategy<Value = Cached> {
    let dims = select(&[(576, 512), (576, 512), (320, 256), (288, 272), (512, 512), (272, 64), (128, 400)]);
    let cases = prop_oneof![any_case(config, longest, false), any_case(config, longest, true)];
    (cases, dims, select(&[Mla::View, Mla::Qv])).prop_map(|(case, (head_dim, value_dim), form)| {
        let mla = (value_dim + 1..=value_dim + 64).contains(&head_dim).then_some(form);
        let fp8 = case.kind.fp8.map(|fp8| if mla.is_some() { Fp8::LATENT } else { fp8 });
        let append = case.append.filter(|_| mla.is_none());
        let rotary = append.and(case.rotary).filter(|rotary| rotary.dim <= head_dim);
        Cached { kind: Case { head_dim, value_dim: Some(value_dim), mla, fp8, ..case.kind }, append, rotary, ..case }
    })
}
