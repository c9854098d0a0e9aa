//! Lengths, pages, rows, pads and offsets that are out of range. The results mean nothing; the emulator faults on a
//! stray read or a hang, and both devices show a stray write.

use super::{
    call::Call,
    case::{Cached, Store, heads},
    lists::{LENGTHS, OFFSETS, PADS, ROWS, TABLE},
};
use crate::{case::Case, check::each};
use anyhow::{Context, Result, ensure};
use ferroflash::{Attention, Cache, DType, Device, Options, Tensor, half::bf16};
use ferroflash_tests::{Config, Suite};
use std::collections::BTreeSet;

/// A list, and numbers to fill it with in turn.
type Flaw = (usize, &'static [i32]);

const WILD: &[i32] = &[i32::MAX, -1, i32::MIN, 1 << 30, 1000];
const BAD_OFFSETS: [Flaw; 4] =
    [(OFFSETS, WILD), (OFFSETS, &[-5, 1, 25, 100_000]), (OFFSETS, &[24, 20, 3, 0]), (OFFSETS, &[0, 24, 0, 24])];

pub fn add(suite: &mut Suite, config: Config) {
    if !config.is_auto() {
        return;
    }
    // Each sequence has room for 160 keys.
    let paged = Cached { least: [160, 0], ..Cached::packed(heads(4, 1), &[(1, 140), (20, 30), (3, 9)]).appending() };
    let rows = Cached { store: Store::INDEXED_AND_PADDED, ..paged };
    let lengths: [Flaw; 3] = [(LENGTHS, WILD), (LENGTHS, &[160, 150, 161]), (LENGTHS, &[-1, i32::MAX, i32::MAX - 1])];
    let one_page = |queries| Cached::dense(heads(1, 1), queries, &[16]);
    let wide = Cached { kind: Case { head_dim: 264, ..paged.kind }, ..paged };
    let many_rows = Cached { least: [160, 0], ..Cached::dense(heads(16, 1), 4, &[140, 30, 9]) };
    let gathered = Cached { store: Store::Pages(5), ..paged };
    let tables = [
        ("lengths_and_pages_when_gathered", vec![wide, many_rows, gathered], [&lengths[..], &[(TABLE, WILD)]].concat()),
        ("offsets_when_wide", vec![wide], BAD_OFFSETS.to_vec()),
        ("lengths", vec![paged, rows, paged.split(3)], lengths.to_vec()),
        ("pages", vec![paged], vec![(TABLE, WILD), (TABLE, &[-1])]),
        ("rows_and_pads", vec![rows], vec![(ROWS, WILD), (ROWS, &[4, 0, -4]), (PADS, WILD), (PADS, &[146, 160, 159])]),
        ("offsets", vec![paged, rows.split(3)], BAD_OFFSETS.to_vec()),
        ("length_past_the_table", vec![one_page(1), one_page(70)], vec![(LENGTHS, &[17])]),
    ];
    for (name, cases, flaws) in tables {
        suite.add(&format!("cache::bad_{name}"), move |device| {
            each(&cases, |case| survives(device, config, case, &flaws).with_context(|| format!("{case:?}")))
        });
    }
    suite.add("cache::bad_offsets_claim_too_many_keys", move |device| offsets_claim_too_many_keys(device, config));
}

/// Every other sequence claims all queries over a million keys, which is more work than the kernel can count.
fn offsets_claim_too_many_keys(device: &Device, config: Config) -> Result<()> {
    let (batch, pages) = (1000, 1 << 16);
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let list = |values: Vec<i32>| Tensor::from_slice(device, &[values.len()], &values);
    let (q, pool) = (zeros(DType::Bf16, &[batch, 64, 8])?, zeros(DType::Bf16, &[1, 16, 1, 8])?);
    let (lengths, table) = (list(vec![1 << 20; batch])?, zeros(DType::I32, &[pages])?);
    let offsets = list((0..=batch).map(|index| (index % 2 * batch) as i32).collect())?;
    let cache = Cache::new(&lengths).packed(&offsets).block_table(table.view().strided(0, &[batch, pages], &[0, 1])?);
    let call = Attention::new(&q, &pool, &pool).cache(cache).options(Options::new().arch(config.arch));
    let kernel = device.plan(&call)?.kernel();
    ensure!(kernel.contains("decode") || kernel.contains("wide"), "it reaches {kernel}, which does not split");
    ensure!(device.forward(&call)?.out.to_vec::<bf16>()?.iter().all(|&x| x == bf16::ZERO), "it made up a result");
    Ok(())
}

/// After the bad calls, a good one with the same workspace must be right.
fn survives(device: &Device, config: Config, case: &Cached, flaws: &[Flaw]) -> Result<()> {
    let mut call = Call::<bf16>::new(device, config, case)?;
    for &(list, numbers) in flaws {
        let mut lists = call.lists.clone();
        let values = lists.values[list].as_mut().context("the case lacks that list")?;
        values.iter_mut().zip(numbers.iter().cycle()).for_each(|(value, &number)| *value = number);
        call.reset(&lists)?;
        let (_, caches) = call.run_unjudged().and_then(|()| call.results()).with_context(|| format!("{lists:?}"))?;

        // A sequence may append only after its own length, and only to slots that exist.
        let mut allowed = BTreeSet::new();
        for (sequence, &(queries, _)) in case.lengths.iter().enumerate() {
            let new = case.appended(if list == OFFSETS { case.uncached().seqlen_q } else { queries });
            allowed.extend((0..new).filter_map(|index| lists.slot(sequence, lists.count(LENGTHS, sequence) + index)));
        }
        for (cache, actual) in caches.iter().enumerate() {
            let written = BTreeSet::from_iter(call.differing_slots(cache, actual, &call.contents.before[cache]));
            let is_right = if list == OFFSETS { written.is_subset(&allowed) } else { written == allowed };
            ensure!(is_right, "slots {written:?} were written, and not {allowed:?}, with {lists:?}");
        }
    }
    call.reset(&call.lists.clone())?;
    call.run().map(drop).context("with good lists after the bad ones")
}
