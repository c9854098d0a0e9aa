//! With `batch_invariant`, a sequence has the same bits in every batch.

use super::{
    call::check,
    case::{Cached, heads},
    reading::h100,
};
use crate::{
    case::{Case, PerHead},
    check::each,
};
use anyhow::{Context, Result, ensure};
use ferroflash::Device;
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    let every_option = Case { alibi: Some(PerHead::Shared), ..heads(6, 2).with_every_option() };
    let (decode, draft, prefill) = ((1, 1300), (3, 600), (37, 150));
    let trials = if config.is_auto() {
        let split = Case { splits: Some(3), ..heads(4, 1) };
        vec![
            ("decode", heads(4, 1), decode),
            ("draft", every_option, draft),
            ("prefill", every_option, prefill),
            ("split", split, prefill),
        ]
    } else {
        vec![("prefill", heads(2, 1), prefill)]
    };
    for (name, kind, own) in trials {
        let kind = Case { batch_invariant: true, ..kind };
        suite.add(&format!("cache::invariant_{name}"), move |device| has_the_same_bits(device, config, kind, own));
    }
}

fn has_the_same_bits(device: &Device, config: Config, kind: Case, own @ (queries, keys): (usize, usize)) -> Result<()> {
    let bits = |device: &Device, case: &Cached| {
        let place = case.lengths.iter().position(|&lengths| lengths == own).context("the sequence is missing")?;
        check(device, config, &case.appending()).map(|mut sequences| sequences.swap_remove(place))
    };
    let alone = Cached::dense(kind, queries, &[keys]);
    let expected = bits(device, &alone)?;
    // Without the option, the long neighbour would move the splits, and the large cache or the crowd the kernel.
    let mut crowd = vec![(0, 2); 45];
    (crowd[3], crowd[40]) = ((1, 90), own);
    let others = [
        Cached::dense(kind, queries, &[7, keys, 140]),
        Cached { least: [40_000, 0], ..alone },
        Cached::packed(Case { max_seqlen_q: Some(queries), ..kind }, &[own]),
        Cached { spare: Some([3, 1]), ..Cached::packed(kind, &[(35, 10), (1, 9000), own, (0, 0)]) },
        Cached::packed(kind, &crowd),
    ];
    // Planning for another number of multiprocessors must not matter either.
    let other_device = if device.is_emulator() { h100(1) } else { device.clone() };
    let trials: Vec<_> = others.iter().zip([device, &other_device].into_iter().cycle()).collect();
    each(&trials, |&(case, device)| {
        ensure!(bits(device, case)? == expected, "the bits of {own:?} differ in {case:?}");
        Ok(())
    })
}
