//! Puts seeded inputs in a KV cache.

use crate::args::{AppendArgs, CacheArgs, SizeArgs};
use crate::device;
use crate::failure::{Result, refuse};
use crate::problem::{Extents, KvCache, RotaryTables, Shape, Table, shuffled};
use ferroflash::DType;
use half::{bf16, f16};

const ROTARY_BASE: f64 = 10_000.0;

/// `shape` with its keys in the cache that the flags describe, if any.
pub fn with_cache(shape: Shape, args: &CacheArgs, sizes: &SizeArgs, append: &AppendArgs) -> Result<Shape> {
    let is_given = !args.cache_seqlens.is_empty() || args.page_size.is_some();
    let mut shape = if is_given { cached(shape, args, sizes, append)? } else { shape };
    if !append.rotary_interleaved {
        return Ok(shape);
    }
    match shape.extras_mut().cache.as_mut().and_then(|cache| cache.rotary.as_mut()) {
        Some(rotary) => rotary.interleaved = true,
        None => refuse!("--rotary-interleaved needs --rotary-dim, or a file with `rotary_cos` and `rotary_sin`"),
    }
    Ok(shape)
}

fn cached(mut shape: Shape, args: &CacheArgs, sizes: &SizeArgs, append: &AppendArgs) -> Result<Shape> {
    let has_batch = shape.is_packed() || sizes.batch.is_some() || args.cache_seqlens.is_empty();
    let batch = if has_batch { shape.batch() } else { args.cache_seqlens.len() };
    if !shape.is_packed() {
        (shape.q.batch, shape.k.batch, shape.v.batch) = (batch, batch, batch);
    }
    let Shape { q, k, v, .. } = shape;
    if let Some(size) = [batch, q.length, k.length].into_iter().find(|&size| size >= Extents::LIMIT) {
        refuse!("the batch or a length is {size}; expected under 2^30");
    }
    device::require_host_room(32.0 * batch as f64)?;
    let seqlens = match &args.cache_seqlens[..] {
        [] => shape.sequences().map(|(_, keys)| keys as i32).collect(),
        given => each("--cache-seqlens", given, batch)?,
    };
    let query_offsets = shape.extras.offsets.clone().map(|[queries, _]| queries);
    let mut cache = KvCache::new(Table::list(seqlens), query_offsets);
    cache.new = append.append.then(|| [k, v].map(|Extents { heads, dim, .. }| Extents { heads, dim, ..q }));

    let ends: Vec<_> = (0..batch).map(|sequence| cache.keys(sequence)).collect();
    let longest = ends.iter().copied().max().unwrap_or(0);
    let capacity = sizes.seqlen_k.unwrap_or(longest);
    if capacity < longest {
        refuse!("--seqlen-k gives a sequence {capacity} slots; expected at least the longest one's {longest}");
    }
    let thirds = || cache.seqlens.values.iter().map(|length| length / 3).collect();
    cache.leftpad = list("--cache-leftpad", &args.cache_leftpad, batch, thirds)?;
    let mut padded = cache.leftpad.iter().flat_map(|pads| pads.values.iter().zip(&cache.seqlens.values));
    if let Some((pad, length)) = padded.find(|(pad, length)| pad > length) {
        refuse!("--cache-leftpad holds {pad}; expected at most that sequence's length, {length}");
    }
    cache.batch_idx = list("--cache-batch-idx", &args.cache_batch_idx, batch, || shuffled(batch, sizes.seed))?;

    let page_size = args.page_size.map(|size| size as usize);
    let pages = page_size.map(|size| ends.iter().map(|end| end.div_ceil(size)).collect::<Vec<_>>());
    let (rows_or_pages, slots) = match (&pages, &cache.batch_idx) {
        (Some(pages), _) => (pages.iter().sum(), page_size.unwrap_or(capacity)),
        (_, Some(rows)) => (rows.values.iter().max().map_or(0, |&row| row as usize + 1), capacity),
        _ => (batch, capacity),
    };
    [shape.k, shape.v] = [k, v].map(|extents| Extents { batch: rows_or_pages, length: slots, ..extents });
    if let Some(dim) = append.rotary_dim.filter(|&dim| dim == 0 || dim > q.dim || !dim.is_multiple_of(2)) {
        refuse!("--rotary-dim is {dim}; expected an even number from 2 to the head dim, {}", q.dim);
    }
    let width = page_size.map_or(0, |size| capacity.div_ceil(size));
    let tables = 4.0 * batch as f64 * width as f64 + 2.0 * append.rotary_dim.unwrap_or(0) as f64 * longest as f64;
    device::require_host_room(shape.bytes() + tables)?;
    if let Some(pages) = pages {
        cache.shuffle_pages(&pages, width, sizes.seed);
    }
    cache.rotary = append.rotary_dim.map(|dim| rotary_tables(shape.types.out, longest.max(1), dim));
    let extras = shape.extras_mut();
    (extras.offsets, extras.cache) = (None, Some(cache));
    Ok(shape)
}

/// One value for each sequence.
fn each(flag: &str, given: &[i32], batch: usize) -> Result<Vec<i32>> {
    match *given {
        [value] => Ok(vec![value; batch]),
        _ if given.len() == batch => Ok(given.to_vec()),
        _ => refuse!("{flag} lists {} values; expected one, or one for each of the {batch} sequences", given.len()),
    }
}

/// The list of a flag whose value may be left out.
fn list(
    flag: &str,
    given: &Option<Vec<i32>>,
    batch: usize,
    default: impl FnOnce() -> Vec<i32>,
) -> Result<Option<Table<i32>>> {
    let values = given.as_ref().map(|given| if given.is_empty() { Ok(default()) } else { each(flag, given, batch) });
    Ok(values.transpose()?.map(Table::list))
}

/// The usual angles: pair `t` rotates by `ROTARY_BASE^(-2t / dim)` at each position.
fn rotary_tables(dtype: DType, positions: usize, dim: usize) -> RotaryTables {
    let rates: Vec<_> = (0..dim / 2).map(|pair| ROTARY_BASE.powf(-2.0 * pair as f64 / dim as f64)).collect();
    let round = |x: f64| if dtype == DType::F16 { f16::from_f64(x).to_bits() } else { bf16::from_f64(x).to_bits() };
    let tables = [f64::cos, f64::sin].map(|wave| {
        let angles = (0..positions).flat_map(|position| rates.iter().map(move |rate| rate * position as f64));
        Table {
            shape: vec![positions, dim / 2],
            values: angles.map(wave).flat_map(|x| round(x).to_le_bytes()).collect(),
        }
    });
    RotaryTables { dtype, tables, interleaved: false }
}
