//! Bad calls over a cache are refused by name, and `check` names the bad numbers that only kernels read.

mod common;

use common::refused;
use ferroflash::raw::{Engine, Forward, Stream, View, Workspace};
use ferroflash::{Attention, Cache, DType, Device, Options, Result, Rotary, Softmax, Tensor};
use ferroflash_cust_shim as _;

const ADDRESS: u64 = 0x1000;

fn dense(shape: &[usize]) -> View {
    View::contiguous(ADDRESS, DType::Bf16, shape).unwrap()
}

fn list(shape: &[usize]) -> View {
    View::contiguous(ADDRESS, DType::I32, shape).unwrap()
}

/// Two sequences of one query, with `k` and `v` of this shape.
fn decode(shape: &[usize]) -> Forward {
    Forward::new(dense(&[2, 1, 4, 64]), dense(shape), dense(shape), dense(&[2, 1, 4, 64]))
}

#[test]
fn bad_caches_are_named() {
    let (call, cache) = (decode(&[3, 16, 2, 64]), Cache::new(list(&[2])));
    let (paged, x) = (cache.block_table(list(&[2, 5])), dense(&[7, 4, 64]));
    let cases = [
        (call.cache(Cache::new(list(&[3]))), "shape of cache_seqlens is [3]"),
        (call.cache(Cache::new(dense(&[2]))), "type of cache_seqlens is bf16"),
        (call.cache(cache.batch_idx(list(&[1]))), "shape of cache_batch_idx is [1]"),
        (call.cache(cache.leftpad(list(&[2, 1]))), "shape of cache_leftpad is [2, 1]"),
        (call.cache(cache.block_table(list(&[10]))), "shape of block_table is [10]"),
        (call.cache(cache.block_table(list(&[3, 5]))), "shape of block_table is [3, 5]"),
        (call.cache(cache.block_table(list(&[5, 2]).swap_axes(0, 1).unwrap())), "strides of block_table"),
        (call.cache(cache.block_table(list(&[2, 1 << 26]))), "under 2^30"),
        (call.cache(paged.batch_idx(list(&[2]))), "cache_batch_idx is given beside block_table"),
        (call.cache(paged.leftpad(list(&[2]))), "cache_leftpad is given beside block_table"),
        (call.cache(paged.packed(list(&[3]))), "three axes"),
        (decode(&[1, 16, 2, 64]).cache(cache), "rows of the cache is 1"),
        (Forward::new(x, x, x, x).packed(list(&[3]), list(&[3])).cache(cache), "cu_seqlens_k is given beside a cache"),
        (call.cache(cache).options(Options::new().splits(0)), "splits is 0"),
        (call.cache(cache).options(Options::new().splits(129)), "splits is 129"),
        (call.cache(cache).options(Options::new().splits(2).softmax(Softmax::Tensor)), "auto, vector"),
    ];
    for (call, words) in cases {
        refused(Engine::emulator().plan(&call), words);
    }
}

#[test]
fn bad_appends_and_rotary_tables_are_named() {
    let (pool, cache) = (dense(&[3, 16, 2, 64]), Cache::new(list(&[2])));
    let appending = |new: &[usize]| decode(new).cache(cache).append_to(pool, pool);
    let (good, table) = (appending(&[2, 5, 2, 64]), dense(&[100, 16]));
    let turning = |cos, sin| good.rotary(Rotary::halves(cos, sin));
    let (repeated, q) = (View::new(ADDRESS, DType::Bf16, pool.shape(), &[0, 128, 64, 1]).unwrap(), dense(&[7, 4, 64]));
    let packed = |new| Forward::new(q, new, new, q).cache(cache.packed(list(&[3]))).append_to(pool, pool);
    let cases = [
        (decode(&[2, 16, 2, 64]).append_to(dense(&[2, 16, 2, 64]), dense(&[2, 16, 2, 64])), "cache_seqlens is missing"),
        (appending(&[1, 5, 2, 64]), "shape of k is [1, 5, 2, 64]"),
        (appending(&[2, 5, 4, 64]), "shape of k is [2, 5, 4, 64]"),
        (packed(dense(&[6, 2, 64])), "shape of k is [6, 2, 64]"),
        (good.append_to(pool, dense(&[3, 15, 2, 64])), "shape of v_cache is [3, 15, 2, 64]"),
        (good.append_to(repeated, pool), "strides of k_cache"),
        (decode(pool.shape()).cache(cache).rotary(Rotary::halves(table, table)), "rotary embedding is given alone"),
        (turning(dense(&[100, 0]), table), "shape of rotary_cos is [100, 0]"),
        (turning(dense(&[100, 40]), table), "1 to 32 pairs"),
        (turning(dense(&[0, 16]), table), "1 or more positions"),
        (turning(table, dense(&[99, 16])), "shape of rotary_sin is [99, 16]"),
        (turning(list(&[100, 16]), table), "type of rotary_cos is i32"),
        (turning(table, View::contiguous(ADDRESS, DType::F32, &[100, 16]).unwrap()), "type of rotary_sin is f32"),
    ];
    for (call, words) in cases {
        refused(Engine::emulator().plan(&call), words);
    }
    let (engine, call) = (Engine::emulator(), turning(table, table));
    let short = Workspace::new(ADDRESS, engine.workspace_bytes(&call).unwrap() - 1);
    // SAFETY: the call is refused before it touches anything.
    refused(unsafe { engine.forward(&call, short, Stream::DEFAULT) }, "the workspace");
}

#[test]
fn short_sequences_decode() {
    let pool = dense(&[9, 16, 2, 64]);
    let kernel = |tokens, options| {
        let (q, cache) =
            (dense(&[tokens, 8, 64]), Cache::new(list(&[3])).packed(list(&[4])).block_table(list(&[3, 4])));
        Engine::emulator().plan(&Forward::new(q, pool, pool, q).cache(cache).options(options)).unwrap().kernel()
    };
    let auto = Options::new();
    for (tokens, options, decodes) in [
        (16, auto, true),
        (17, auto, false),
        (48, auto.max_seqlen_q(16), true),
        (48, auto.splits(2), true),
        (3, auto.softmax(Softmax::Vector), false),
    ] {
        let name = kernel(tokens, options);
        assert_eq!(name.contains("decode") || name.contains("wide"), decodes, "{tokens} tokens with {options:?}");
    }
}

#[test]
fn the_check_names_a_bad_length_page_row_or_pad() -> Result<()> {
    let device = Device::emulator();
    let (zeros, numbers) = (
        |shape: &[usize]| Tensor::zeros(&device, DType::F16, shape),
        |values: &[i32]| Tensor::from_slice(&device, &[values.len()], values),
    );
    let (x, pool, angles) = (zeros(&[2, 1, 1, 64])?, zeros(&[3, 4, 1, 64])?, zeros(&[7, 8])?);
    let rows = |lengths: [i32; 2], rows: [i32; 2], pads: [i32; 2]| {
        let (lengths, rows, pads) = (numbers(&lengths)?, numbers(&rows)?, numbers(&pads)?);
        device.check(&Attention::new(&x, &pool, &pool).cache(Cache::new(&lengths).batch_idx(&rows).leftpad(&pads)))
    };
    rows([4, 0], [2, 0], [4, 0])?;
    refused(rows([4, 5], [2, 0], [0, 0]), "cache_seqlens[1] is 5");
    refused(rows([-1, 0], [2, 0], [0, 0]), "cache_seqlens[0] is -1");
    refused(rows([4, 0], [3, 0], [0, 0]), "cache_batch_idx[0] is 3");
    refused(rows([4, 2], [2, 0], [0, 3]), "cache_leftpad[1] is 3");

    // The table's rows lie apart, and the second sequence has one page.
    let table = numbers(&[9, 2, 0, 9, 1, -1])?;
    let appending = |lengths: [i32; 2]| {
        let lengths = numbers(&lengths)?;
        let cache = Cache::new(&lengths).block_table(table.view().strided(1, &[2, 2], &[3, 1])?);
        let call = Attention::new(&x, &x, &x).cache(cache).rotary(Rotary::interleaved(&angles, &angles));
        device.check_appending(&call, [&pool, &pool])
    };
    appending([6, 3])?;
    refused(appending([6, 4]), "block_table[1][1] is -1");
    refused(appending([7, 3]), "length of rotary_cos is 7");
    refused(appending([8, 3]), "cache_seqlens[0] is 8");
    Ok(())
}
