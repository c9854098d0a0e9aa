//! Block masks that the device makes of boolean ones.

use super::Scores;
use super::case::{ALL_AXES, Form, KEY_PADDING, PER_HEAD, Pattern};
use crate::{case::Case, check::each, features::narrow};
use anyhow::{Context, Result, ensure};
use ferroflash::{Attention, DType, Device, Options, Tensor, half::bf16};
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    let case = |(axes, keys)| {
        Case { batch: 2, heads: 2, ..narrow(200, keys) }.with(Pattern { axes, ..Pattern::new(64, Form::Booleans) })
    };
    let cases = [(ALL_AXES, 256), (PER_HEAD, 301), (KEY_PADDING, 400)].map(case);
    suite.add("masks::built_blocks_equal_their_booleans", move |device| {
        each(&cases, |case| equals_its_booleans(device, config, case).with_context(|| format!("{case:?}")))
    });
    suite.add("masks::built_lists_leave_out_empty_blocks", lists_of_a_triangle);
}

fn equals_its_booleans(device: &Device, config: Config, case: &Case) -> Result<()> {
    let (inputs, shapes) = (case.inputs::<bf16>(), case.shapes());
    let [q, k, v] = [0, 1, 2].map(|index| Tensor::from_slice(device, &shapes[index], &inputs[index]));
    let (q, k, v) = (q?, k?, v?);
    let booleans = Scores::new(case, false).tensors().mask.context("the case has no mask")?;
    let mask = Tensor::from_bytes(device, DType::Bool, &booleans.shape, &booleans.bytes)?;
    let call = Attention::new(&q, &k, &v).options(Options::new().arch(config.arch));
    let expected = device.forward(&call.mask(&mask))?.out.to_bytes()?;
    for size in [64, 128] {
        let blocks = device.block_mask(&mask, size)?;
        device.check(&call.block_mask(blocks.view()))?;
        ensure!(
            device.forward(&call.block_mask(blocks.view()))?.out.to_bytes()? == expected,
            "blocks of {size} differ"
        );
    }
    Ok(())
}

/// More columns of blocks than a warp has lanes.
fn lists_of_a_triangle(device: &Device) -> Result<()> {
    let (queries, keys) = (128, 64 * 40);
    let shows = (0..queries * keys).map(|n| u8::from(n % keys <= n / keys + 64 * 33));
    let blocks =
        device.block_mask(&Tensor::from_slice(device, &[1, 1, queries, keys], &shows.collect::<Vec<_>>())?, 64)?;
    let lists = blocks.tensors().map(Tensor::to_vec::<i32>).collect::<Result<Vec<_>, _>>()?;
    ensure!(lists[0] == [34, 35], "the counts are {:?}", lists[0]);
    for (row, &count) in lists[0].iter().enumerate() {
        let entries = lists[1][row * 40..].iter().zip(&lists[2][row * 40..]).take(count as usize);
        let found: Vec<_> = entries.map(|(&column, &pattern)| (column, pattern >= 0)).collect();
        ensure!(
            found == Vec::from_iter((0..count).map(|column| (column, column == count - 1))),
            "row {row} has {found:?}"
        );
    }
    Ok(())
}
