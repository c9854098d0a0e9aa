//! The main kernels that gather their keys: from small pages, or from e4m3, which they widen.

use super::{
    call::{Call, check_all},
    case::{Cached, Store, heads},
};
use crate::{
    case::{Case, Fp8},
    check::each,
    masks::Masks,
};
use anyhow::ensure;
use ferroflash::{Arch, DType, float8::F8E4M3, half::bf16};
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    if !config.is_auto() || config.arch != Arch::Sm90 {
        return;
    }
    let prefill = |kind, size| Cached { store: Store::Pages(size), ..Cached::dense(kind, 70, &[400, 70]) };
    for (head_dim, dtype) in [(64, DType::F16), (128, DType::Bf16), (256, DType::Bf16), (80, DType::F16)] {
        let kind = Case { head_dim, dtype, ..heads(2, 1) };
        let e4m3 = Case { fp8: Some(Fp8::KEYS), ..kind };
        let cases = [
            prefill(kind, 1),
            prefill(kind.with_every_option(), 17),
            prefill(e4m3, 16),
            Cached { store: Store::INDEXED_AND_PADDED, ..prefill(e4m3.with_every_option(), 1) },
            prefill(e4m3.with(Masks { bias: None, ..Masks::every_kind() }), 5),
            Cached::packed(e4m3, &[(1, 200), (150, 170), (0, 9)]).appending(),
        ];
        suite.add(&format!("cache::gathering::d{head_dim}"), move |device| check_all(device, config, &cases));
    }
    suite.add("cache::gathering::is_chosen", move |device| {
        let kernel = |size, fp8: Option<Fp8>| match (prefill(Case { fp8, ..heads(2, 1) }, size), fp8) {
            (case, None) => Call::<bf16>::new(device, config, &case)?.plan(),
            (case, _) => Call::<bf16, F8E4M3>::new(device, config, &case)?.plan(),
        };
        each(
            &[(1, None, true), (17, None, true), (16, None, false), (16, Some(Fp8::KEYS), true)],
            |&(size, fp8, gathers)| {
                let name = kernel(size, fp8)?.kernel();
                ensure!(name.contains("gather") == gathers, "pages of {size} take {name}");
                Ok(())
            },
        )
    });
}
