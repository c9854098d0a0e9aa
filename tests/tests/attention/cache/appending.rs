//! Appending and rotary embedding. Every check compares both caches, whole, bit for bit.

use super::{
    call::check_all,
    case::{Append, Cached, Rotation, Store, heads},
    reading::MIXED,
};
use crate::case::{Case, Fp8, Values};
use anyhow::{Result, ensure};
use ferroflash::{Attention, Cache, DType, Device, Options, Tensor, half::bf16, random};
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    if config.is_auto() || config.stands_for_family() {
        suite.add("cache::page_65536", move |device| page_65536(device, config));
    }
    if config.is_auto() {
        for (name, cases) in [("appends", appends()), ("rotary", rotary()), ("fp8::appends", quantised())] {
            suite.add(&format!("cache::{name}"), move |device| check_all(device, config, &cases));
        }
    }
}

fn appends() -> Vec<Cached> {
    let kind = Case { value_dim: Some(40), ..heads(4, 2) };
    let dense =
        |queries, new| Cached { append: Some(Append::Tokens(new)), ..Cached::dense(kind, queries, &[30, 0, 15]) };
    let packed = Cached { append: Some(Append::PerQuery), spare: Some([1, 2]), ..Cached::packed(kind, &MIXED) };
    let stores = [
        Store::Pages(16),
        Store::Pages(3),
        Store::PLAIN,
        Store::Rows { indexed: true, padded: false },
        Store::Rows { indexed: false, padded: true },
    ];
    let mut cases = vec![dense(2, 0), dense(0, 3), dense(35, 2), packed, Cached { store: stores[3], ..packed }];
    cases.extend(stores.map(|store| Cached { store, ..dense(2, 19) }));
    // More heads than a CTA copies at once.
    cases.push(Cached::dense(Case { head_dim: 224, ..heads(10, 10) }, 1, &[3]).appending());
    cases
}

/// Into e4m3 caches, with values that saturate and values that vanish.
fn quantised() -> Vec<Cached> {
    let case = |(case, v): (Cached, &f32)| {
        let (value_dim, values) = (case.kind.value_dim.map(|_| 48), Values::Normal { qk: 1.0, v: *v });
        let head_dim = case.kind.head_dim.next_multiple_of(16);
        Cached { kind: Case { fp8: Some(Fp8::KEYS), head_dim, value_dim, values, ..case.kind }, ..case }
    };
    appends()
        .into_iter()
        .chain(rotary().into_iter().step_by(3))
        .zip([1.0, 100.0, 0.001].iter().cycle())
        .map(case)
        .collect()
}

fn rotary() -> Vec<Cached> {
    let mut cases = Vec::new();
    for (interleaved, dtype) in [(false, DType::Bf16), (true, DType::Bf16), (false, DType::F16), (true, DType::F16)] {
        let (kind, rotation) = (Case { dtype, ..heads(2, 1) }, |dim| Some(Rotation { dim, interleaved }));
        let dense = |kind, queries, new, dim| Cached {
            append: Some(Append::Tokens(new)),
            rotary: rotation(dim),
            ..Cached::dense(kind, queries, &[30, 0, 15])
        };
        let unmasked = Case { causal: false, ..kind };
        cases.extend([
            dense(kind, 3, 5, 64),
            dense(Case { head_dim: 96, ..kind }, 1, 1, 24),
            dense(Case { head_dim: 80, ..kind }, 2, 2, 20),
            dense(kind, 1, 1, 2),
            Cached { store: Store::INDEXED_AND_PADDED, ..dense(unmasked, 5, 3, 16) },
            dense(Case { window: (Some(9), None), head_dim: 72, ..unmasked }, 3, 0, 48),
            Cached {
                rotary: rotation(32),
                spare: Some([1, 2]),
                ..Cached::packed(kind, &[(1, 20), (0, 4), (34, 9)]).appending()
            },
        ]);
    }
    cases
}

/// The keys, then the values, are in a cache of 4 GiB. It must serve as a compact one does.
fn page_65536(device: &Device, config: Config) -> Result<()> {
    const PAGE: usize = 16 * 64;
    const FAR: usize = 1 << 15;
    let draw = |tokens: usize, seed| random::normal::<bf16>(tokens * 64, seed);
    let [q, k, v] = [0, 1, 2].map(|seed| Tensor::from_slice(device, &[1, 3, 1, 64], &draw(3, seed)));
    let (q, k, v, length) = (q?, k?, v?, Tensor::from_slice(device, &[1], &[40])?);
    let options = Options::new().causal(true).arch(config.arch).softmax(config.softmax);

    let run = |pages: [i32; 3], strides: [usize; 2]| -> Result<_> {
        let count = pages[2] as usize + 1;
        let mut caches = [
            Tensor::zeros(device, DType::Bf16, &[count * strides[0]])?,
            Tensor::zeros(device, DType::Bf16, &[count * strides[1]])?,
        ];
        for (which, cache) in caches.iter_mut().enumerate() {
            for (index, &page) in pages.iter().enumerate() {
                cache.write(page as usize * strides[which], &draw(16, (3 + 3 * which + index) as u64))?;
            }
        }
        let table = Tensor::from_slice(device, &[1, 3], &pages)?;
        let call = Attention::new(&q, &k, &v).cache(Cache::new(&length).block_table(&table)).options(options);
        let [k_cache, v_cache] = caches.each_mut().map(|cache| {
            let stride = (cache.len() / count) as u64;
            cache.view_mut().strided(0, &[count, 16, 1, 64], &[stride, 64, 64, 1])
        });
        let output = device.append_and_forward(&call, [k_cache?, v_cache?])?;
        let mut last_pages = [[bf16::ZERO; PAGE]; 2];
        for (which, page) in last_pages.iter_mut().enumerate() {
            caches[which].read((count - 1) * strides[which], page)?;
        }
        ensure!(last_pages[1][8 * 64..11 * 64] == draw(3, 2), "the new values are not in page {}", pages[2]);
        Ok((output.out.to_vec::<bf16>()?, output.lse.to_vec::<f32>()?, last_pages))
    };
    let compact = run([1, 0, 2], [PAGE; 2])?;
    for strides in [[FAR, PAGE], [PAGE, FAR]] {
        ensure!(run([32_768, 1, 65_536], strides)? == compact, "page strides of {strides:?} change the result");
    }
    Ok(())
}
