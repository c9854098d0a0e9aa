//! Masks that hide scores. Each case runs forward and backward.

use super::case::{ALL_AXES, Form, KEY_PADDING, Masks, PER_HEAD, Pattern, Ranges};
use super::each_kind;
use crate::{
    backward::{check_all, split},
    case::{Case, Values},
    check::{self, Call, each},
    features::narrow,
};
use anyhow::{Result, ensure};
use ferroflash::{DType, Device, half::bf16};
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    let tables = [
        ("ranges", ranges()),
        ("booleans", booleans()),
        ("blocks", blocks()),
        ("packed", packed()),
        ("grouped_heads", grouped_heads()),
        ("every_option", every_option()),
        ("split_tiles", each_kind().into_iter().map(|masks| split(pair(150, 270).with(masks), [2, 2])).collect()),
        ("nothing_to_do", nothing_to_do()),
        ("hidden_keys_dominate", hidden_keys_dominate()),
    ];
    for (name, mut cases) in tables {
        cases.iter_mut().skip(1).step_by(3).for_each(|case| case.dtype = DType::F16);
        suite.add(&format!("masks::{name}"), move |device| check_all(device, config, &cases));
    }
    for dtype in [DType::Bf16, DType::F16] {
        suite.add(&format!("masks::every_pass::{dtype}"), move |device| check_all(device, config, &every_pass(dtype)));
    }
    suite.add("masks::split_kv", move |device| {
        let case = |masks| Case { splits: Some(3), ..pair(7, 500) }.with(masks);
        check::check_all(device, config, &each_kind().into_iter().map(case).collect::<Vec<_>>())
    });
    suite.add("masks::unseen_tokens_may_be_nan", move |device| unseen_tokens_may_be_nan(device, config));
    suite.add_gpu("masks::many_tiles", move |device| check_all(device, config, &many_tiles()));
}

/// Two heads over one KV head.
fn pair(queries: usize, keys: usize) -> Case {
    Case { heads: 2, ..narrow(queries, keys) }
}

fn ranges() -> Vec<Case> {
    vec![
        Case { causal: true, ..narrow(420, 420) }.with(Ranges::Documents(150)),
        Case { batch: 2, ..narrow(300, 300) }.with(Ranges::Documents(128)),
        narrow(400, 400).with(Ranges::Prefix(170)),
        Case { batch: 3, ..narrow(70, 400) }.with(Ranges::Padding),
        Case { batch: 2, window: (Some(150), Some(30)), ..Case::new(140, 400) }.with(Ranges::Random),
        narrow(300, 20).with(Ranges::Random),
    ]
}

/// Every way to broadcast, and rows that are not aligned.
fn booleans() -> Vec<Case> {
    let broadcast =
        |n: usize| Pattern { axes: [1, 2, 4, 8].map(|bit| n & bit != 0), ..Pattern::new(16, Form::Booleans) };
    let small = (0..16).map(|n| Case { batch: 2, seed: n as u64, ..pair(20, 141 + n) }.with(broadcast(n)));
    let forms = [Form::Booleans, Form::Transposed];
    small.chain(forms.map(|form| narrow(390, 400).with(Pattern::new(128, form)))).collect()
}

fn blocks() -> Vec<Case> {
    let of_size = |size| {
        let pattern = |axes| Pattern { axes, ..Pattern::new(size, Form::Blocks(size)) };
        [
            narrow(384, 520).with(pattern(ALL_AXES)),
            Case { causal: true, batch: 2, ..pair(150, 270) }.with(pattern(PER_HEAD)),
            Case { batch: 2, seed: 1, ..Case::new(140, 400) }.with(pattern(KEY_PADDING)),
        ]
    };
    [of_size(64), of_size(128)].concat()
}

/// Tiles start anywhere in a block of the mask.
fn packed() -> Vec<Case> {
    let case = Case { head_dim: 64, ..Case::packed(&[(70, 140), (0, 5), (150, 270), (3, 0), (9, 1)], [3, 2]) };
    each_kind()
        .into_iter()
        .zip([0, 20].into_iter().cycle())
        .map(|(masks, shortfall)| case.with(Masks { shortfall, ..masks }))
        .collect()
}

/// The heads of a group share a tile, and may have masks of their own.
fn grouped_heads() -> Vec<Case> {
    let sizes = [(6, 2, 20), (7, 1, 33), (80, 1, 2)].into_iter().cycle();
    let case = |(masks, (heads, kv_heads, queries))| Case { heads, kv_heads, ..narrow(queries, 150) }.with(masks);
    each_kind().into_iter().zip(sizes).map(case).collect()
}

fn every_option() -> Vec<Case> {
    let case = Case { dlse: true, ..pair(140, 200).with_every_option() };
    let dropouts = [None, Some(0.3), None].into_iter().cycle();
    each_kind().into_iter().zip(dropouts).map(|(masks, dropout)| Case { dropout, ..case }.with(masks)).collect()
}

fn nothing_to_do() -> Vec<Case> {
    let cases = [narrow(0, 9), narrow(9, 0), Case { batch: 0, ..narrow(9, 9) }, narrow(1, 1)];
    each_kind().into_iter().flat_map(|masks| cases.map(|case| case.with(masks))).collect()
}

/// The row max must not follow a hidden key, and a row's first blocks may hold none that it sees.
fn hidden_keys_dominate() -> Vec<Case> {
    let values = [
        Values::Dominant { position: 200, margin: 300.0 },
        Values::Ramp { step: -0.6 },
        Values::Shifted { by: -120.0 },
    ];
    let masks = [Ranges::Random.into(), Pattern::new(64, Form::Booleans).into(), Masks::every_kind()];
    values.into_iter().flat_map(|values| masks.map(|masks| Case { values, ..narrow(70, 400) }.with(masks))).collect()
}

/// At each width, over more blocks than a pass has stages.
fn every_pass(dtype: DType) -> Vec<Case> {
    let masks = [Masks { bias: None, ..Masks::every_kind() }, Masks::every_kind()];
    let shapes = |(head_dim, long)| [(70, long), (long, 40)].map(|(q, k)| Case { dtype, head_dim, ..Case::new(q, k) });
    let cases = [(64, 530), (128, 300), (256, 110)].into_iter().flat_map(shapes);
    let narrower = Case { dtype, head_dim: 80, value_dim: Some(24), ..Case::new(70, 70) };
    cases.chain([narrower]).flat_map(|case| masks.map(|masks| case.with(masks))).collect()
}

/// Each CTA takes several tiles, of which some are empty.
fn many_tiles() -> Vec<Case> {
    let (length, heads) = if ferroflash_tests::is_light() { (300, 2) } else { (1100, 16) };
    let case = |(masks, head_dim)| {
        Case { batch: 2, heads, kv_heads: heads / 2, head_dim, ..Case::new(length, length) }.with(masks)
    };
    each_kind().into_iter().zip([128, 64, 64].into_iter().cycle()).map(case).collect()
}

/// Whatever padding holds, the output is right.
fn unseen_tokens_may_be_nan(device: &Device, config: Config) -> Result<()> {
    let padding = |form| Pattern { axes: KEY_PADDING, ..Pattern::new(32, form) }.into();
    each(&[Masks::from(Ranges::Padding), padding(Form::Booleans), padding(Form::Blocks(64))], |&masks| {
        let case = Case { batch: 2, seed: 2, ..narrow(40, 300) }.with(masks);
        let (mut call, seen) = (Call::<bf16>::new(device, config, &case)?, case.seen_keys());
        ensure!(seen.contains(&true) && seen.contains(&false), "the case hides all or nothing");
        let [q, mut k, mut v] = case.numbers();
        for (token, _) in k.chunks_mut(64).zip(&seen).chain(v.chunks_mut(64).zip(&seen)).filter(|(_, seen)| !**seen) {
            token.fill(f32::NAN);
        }
        call.store([q, k, v])?;
        check::Launch::run(&call).map(drop)
    })
}
