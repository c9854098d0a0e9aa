//! Finding keys in a cache, and splitting them.

use super::{
    call::{Call, check, check_all},
    case::{Cached, Store, heads},
};
use crate::masks::Masks;
use crate::{
    case::{Case, Fp8, Layout},
    check::each,
    edge_cases,
};
use anyhow::{Result, ensure};
use ferroflash::{
    DType, Device, Emulator, Limits, Overrides, Softmax,
    float8::F8E4M3,
    half::{bf16, f16},
    lab,
};
use ferroflash_kernels::variants::{DECODE_KERNELS, DecodeKernel};
use ferroflash_tests::{Config, Suite};

/// Decodes, drafts, chunks and empty sequences.
pub const MIXED: [(usize, usize); 8] = [(1, 200), (0, 0), (4, 77), (40, 170), (0, 30), (1, 1), (3, 0), (17, 17)];

pub fn add(suite: &mut Suite, config: Config) {
    suite.add("cache::stale_slots_change_no_bit", move |device| stale_slots_change_no_bit(device, config));
    if !config.is_auto() {
        return suite.add("cache::main_kernels", move |device| check_all(device, config, &main_kernels(config)));
    }
    let tables = [
        ("empty", empty()),
        ("page_sizes", page_sizes()),
        ("strides", strides()),
        ("mixed_batches", mixed_batches()),
        ("hidden_keys_of_a_long_prompt", hidden_keys_of_a_long_prompt()),
        ("groups", groups()),
        ("wrong_max_seqlen_q", wrong_max_seqlen_q()),
        ("extreme_logits", extreme_logits()),
    ];
    for (name, cases) in tables {
        suite.add(&format!("cache::{name}"), move |device| check_all(device, config, &cases));
    }
    suite.add("cache::uneven_lengths", move |device| check_all(device, config, &uneven_lengths()));
    suite.add_emulator("cache::many_splits", move |_| check_all(&h100(0), config, &uneven_lengths()));
    suite.add("cache::repeats_bit_for_bit", move |device| repeats_bit_for_bit(device, config));
    for kernel in DECODE_KERNELS.iter().filter(|decode| decode.kernel.name.starts_with(&config.arch.to_string())) {
        suite.add(&format!("cache::kernel::{}", kernel.kernel.name), move |device| runs(device, config, kernel));
    }
}

/// An emulator with enough multiprocessors to give a tile many splits.
pub fn h100(seed: u64) -> Device {
    Emulator::new().limits(Limits::H100).seed(seed).into()
}

/// At its full width and narrower, with each way to divide its warps, over more blocks of keys than it has stages.
fn runs(device: &Device, config: Config, decode: &DecodeKernel) -> Result<()> {
    let (fp8, keys) = ((decode.cached != decode.format).then_some(Fp8::KEYS), 4 * decode.keys + 17);
    let overrides = Overrides { decodes_in_one_cta: Some(decode.kernel.min_blocks == 1), ..Overrides::default() };
    let full = Case { dtype: lab::dtype(decode.format), fp8, head_dim: decode.dim, overrides, ..heads(2, 1) };
    let full = if decode.masking.is_custom() { full.with(Masks::every_kind()) } else { full };
    let step = if fp8.is_some() { 16 } else { 8 };
    let narrow = Case { head_dim: decode.dim - step - 16, value_dim: Some(decode.dim / 2 - step), ..full };
    let cases = [
        Cached { store: Store::PLAIN, ..Cached::dense(full, 1, &[keys, 5]).split(1) },
        Cached::packed(full.with_every_option(), &[(3, keys), (13, keys / 2), (21, 40)]).split(3),
        Cached::dense(narrow, 2, &[keys, 5]),
    ];
    let plan = match (full.dtype, fp8) {
        (DType::F16, None) => Call::<f16>::new(device, config, &cases[2])?.plan(),
        (DType::F16, _) => Call::<f16, F8E4M3>::new(device, config, &cases[2])?.plan(),
        (_, None) => Call::<bf16>::new(device, config, &cases[2])?.plan(),
        _ => Call::<bf16, F8E4M3>::new(device, config, &cases[2])?.plan(),
    };
    let kernel = plan?.kernel();
    ensure!(kernel == decode.kernel.name, "the plan is for {kernel}");
    check_all(device, config, &cases)
}

/// Each width of a mode, over pages and over rows.
fn main_kernels(config: Config) -> Vec<Cached> {
    let widths = [(64, 64), (128, 128), (256, 256), (96, 96), (192, 128), (192, 192)];
    let widths = &widths[..if config.softmax == Softmax::Tensor { 6 } else { 3 }];
    let case = |(n, &(head_dim, value_dim)): (usize, &(usize, usize))| {
        let kind =
            Case { dtype: [DType::Bf16, DType::F16][n % 2], head_dim, value_dim: Some(value_dim), ..heads(2, 1) };
        let case = Cached::packed(kind, &[(20, 270), (1, 9)]);
        [case, Cached { store: Store::INDEXED_AND_PADDED, ..case }]
    };
    widths.iter().enumerate().flat_map(case).collect()
}

fn stale_slots_change_no_bit(device: &Device, config: Config) -> Result<()> {
    let short = Cached { store: Store::Pages(4), ..Cached::dense(heads(2, 1), 1, &[13]) };
    let mut cases =
        vec![short, Cached { store: Store::INDEXED_AND_PADDED, ..Cached::dense(heads(1, 1), 70, &[90, 13]) }];
    if config.is_auto() {
        let prefill = Cached { store: Store::Pages(4), ..Cached::dense(heads(2, 1), 40, &[13, 141]) };
        cases.extend([prefill, prefill.split(2), Cached { store: Store::INDEXED_AND_PADDED, least: [64, 0], ..short }]);
    }
    each(&cases, |case| {
        let clean = check(device, config, &Cached { stale: 0.0, ..*case })?;
        ensure!(check(device, config, case)? == clean, "NaNs changed the result: {case:?}");
        Ok(())
    })
}

fn empty() -> Vec<Cached> {
    let kind = heads(2, 1);
    let cases = [
        Cached { least: [1000, 0], ..Cached::dense(kind, 1, &[0, 1]).split(4) },
        Cached::dense(kind, 1, &[0, 0]),
        Cached::dense(kind, 40, &[0, 0]),
        Cached::dense(kind, 0, &[3]),
        Cached::dense(kind, 1, &[]),
        Cached { spare: Some([0, 3]), least: [20, 0], ..Cached::packed(kind, &[]) },
        Cached { spare: Some([0, 40]), least: [20, 0], ..Cached::packed(kind, &[]).appending() },
    ];
    cases.into_iter().flat_map(|case| [case, Cached { store: Store::PLAIN, ..case }]).collect()
}

/// For both kernels. One sequence fills its last page and the table.
fn page_sizes() -> Vec<Cached> {
    let case = |size: usize| {
        let lengths =
            [(1, 139), (35, 150), (2, 150usize.next_multiple_of(size)), (33, 150usize.next_multiple_of(size))];
        Cached { store: Store::Pages(size), ..Cached::packed(heads(2, 1), &lengths) }
    };
    [1, 3, 4, 16, 24, 256].map(case).into()
}

fn strides() -> Vec<Cached> {
    let case = |store, layouts| Cached {
        store,
        ..Cached::packed(Case { layouts, ..heads(4, 2) }, &[(1, 70), (33, 20)]).appending()
    };
    let [a, b, c] = [Layout::HeadsFirst, Layout::LengthFirst, Layout::Padded];
    let layouts = [[a, b, c, a], [b, c, a, c], [c, a, b, b]];
    layouts.into_iter().flat_map(|layouts| [case(Store::Pages(16), layouts), case(Store::PLAIN, layouts)]).collect()
}

/// The decoding kernel skips steps that no row sees. These put a range's ends on each side of a step's.
fn hidden_keys_of_a_long_prompt() -> Vec<Cached> {
    let case = |(left, keys)| {
        let kind = Case { causal: true, window: (Some(left), None), head_dim: 16, ..heads(1, 1) };
        Cached::dense(kind, 70, &[keys]).split(2)
    };
    [(15, 134), (16, 135), (17, 136), (1, 133)].map(case).to_vec()
}

fn mixed_batches() -> Vec<Cached> {
    let (kind, spare) = (heads(4, 1), Some([2, 19]));
    let many = |count: usize| {
        let lengths = |n: usize| ([1, 0, 1, 3, 0, 1, 0][n % 7] + if n == 33 { 20 } else { 0 }, n * 37 % 50);
        Cached::packed(kind, &(0..count).map(lengths).collect::<Vec<_>>())
    };
    let options = Case { causal: false, ..kind.with_every_option() };
    vec![
        Cached::packed(kind, &MIXED),
        Cached { spare, ..Cached::packed(options, &MIXED) },
        Cached { spare, store: Store::INDEXED_AND_PADDED, ..Cached::packed(options, &MIXED).split(3) },
        many(30),
        many(31),
        many(70).appending(),
    ]
}

fn groups() -> Vec<Cached> {
    let case = |(query_heads, kv_heads, chunk)| {
        Cached::packed(heads(query_heads, kv_heads).with_every_option(), &[(1, 300), (2, 9), (chunk, 40)])
    };
    let cases = [(3, 3, 65), (8, 2, 17), (14, 2, 9), (80, 1, 3)].map(case);
    [cases, cases.map(|case| case.split(2))].concat()
}

fn wrong_max_seqlen_q() -> Vec<Cached> {
    [0, 1, 17, usize::MAX].map(|most| Cached::packed(Case { max_seqlen_q: Some(most), ..heads(4, 1) }, &MIXED)).into()
}

/// The inputs that break a softmax, with the keys split.
fn extreme_logits() -> Vec<Cached> {
    let tables = [
        edge_cases::huge_logits(),
        edge_cases::dominant_key(),
        edge_cases::very_negative_logits(),
        edge_cases::moving_maximum(),
        edge_cases::unusual_scales(),
    ];
    let case = |case: Case| Cached::dense(case, case.seqlen_q.min(3), &[case.seqlen_k]).split(3);
    tables.into_iter().flatten().map(case).collect()
}

fn uneven_lengths() -> Vec<Cached> {
    let kind = heads(4, 1);
    let keys: Vec<_> = (0..40).map(|n| if n == 35 { 3000 } else { n * 53 % 300 }).collect();
    vec![
        Cached::dense(kind, 1, &[1, 130, 0, 9000, 260, 5]),
        Cached::dense(kind, 1, &[4200, 3]).split(128),
        Cached::dense(heads(4, 2), 1, &keys),
        Cached::dense(Case { window: (Some(700), None), head_dim: 128, ..kind }, 2, &[2000, 600, 705]),
        // So few queries that even those of several tiles are split.
        Cached { store: Store::PLAIN, ..Cached::dense(kind, 18, &[2100]) },
    ]
}

/// The second run starts from the workspace that the first one left, and on the emulator the third has another order.
fn repeats_bit_for_bit(device: &Device, config: Config) -> Result<()> {
    let case = Cached::packed(heads(4, 1), &[(1, 1500), (20, 40), (2, 700)]).appending();
    let [first, second] = [1, 2].map(|seed| if device.is_emulator() { h100(seed) } else { device.clone() });
    each(&[case, case.split(5)], |case| {
        let mut call = Call::<bf16>::new(&first, config, case)?;
        let bits = call.run()?;
        call.reset(&call.lists.clone())?;
        ensure!(call.run()? == bits && check(&second, config, case)? == bits, "two runs differ: {case:?}");
        Ok(())
    })
}
