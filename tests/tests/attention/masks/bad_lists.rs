//! Key ranges and block lists that are out of range. The results mean nothing; the emulator faults on a stray read or
//! a hang, both devices show a stray write, and the opt-in check names the number.

use super::case::{Form, Masks, Pattern, Ranges};
use crate::{
    backward::Training,
    case::Case,
    check::{Launch, each},
    extras::Stored,
};
use anyhow::{Context, Result, bail, ensure};
use ferroflash::{Device, half::bf16};
use ferroflash_tests::{Config, Suite};

const WILD: &[i32] = &[i32::MAX, -1, i32::MIN, 1 << 30, 1000, -7, 1];

/// A tensor, and numbers to fill it with in turn.
const FLAWS: [(&str, &[i32]); 8] = [
    ("key_ranges", WILD),
    ("key_ranges", &[i32::MIN, i32::MAX]),
    ("key_ranges", &[100, 20]),
    ("block_counts", WILD),
    ("block_counts", &[-1]),
    ("block_indices", WILD),
    ("block_indices", &[1]),
    ("block_patterns", WILD),
];

pub fn add(suite: &mut Suite, config: Config) {
    let masks = |size| Masks { ranges: Some(Ranges::Random), ..Pattern::new(1, Form::Blocks(size)).into() };
    let cases = [
        Case::new(140, 150).with(masks(64)),
        Case::packed(&[(70, 140), (9, 5)], [1, 1]).with(masks(128)),
        Case { splits: Some(2), ..Case::new(3, 200) }.with(masks(64)),
    ];
    suite.add("masks::bad_lists", move |device| {
        each(&cases, |&case| {
            survives(device, config, &Case { head_dim: 16, ..case }).with_context(|| format!("{case:?}"))
        })
    });
}

fn survives(device: &Device, config: Config, case: &Case) -> Result<()> {
    let mut training = Training::<bf16>::new(device, config, case)?;
    let check = |training: &Training<bf16>| {
        // SAFETY: the call's tensors are alive, and the stream is the device's own.
        Ok::<_, anyhow::Error>(unsafe { device.engine().check(&training.call.forward()?, device.stream()) })
    };
    for (name, numbers) in FLAWS {
        let list = list_named(&mut training, name)?;
        list.fill(bytemuck::cast_slice(&Vec::from_iter(
            numbers.iter().copied().cycle().take(list.contents.bytes.len() / 4),
        )))?;
        let Err(error) = check(&training)? else { bail!("the check accepts {numbers:?} in {name}") };
        ensure!(error.is_bad_input() && error.to_string().starts_with(&format!("{name}[")), "for {name}: {error}");
        training.run_unjudged().and_then(|_| training.call.outputs()).with_context(|| format!("{name} {numbers:?}"))?;
        training.call.reseed(case.seed)?;
    }
    check(&training)??;
    training.run().map(drop).context("with good lists after the bad ones")
}

fn list_named<'a>(training: &'a mut Training<bf16>, name: &str) -> Result<&'a mut Stored> {
    let extras = &mut training.call.extras.0;
    let lists = extras.key_ranges.iter_mut().chain(extras.block_mask.iter_mut().flat_map(|mask| mask.tensors_mut()));
    let mut named = lists.zip(["key_ranges", "block_counts", "block_indices", "block_patterns"]);
    Ok(named.find(|&(_, own)| own == name).context("the case lacks that list")?.0)
}
