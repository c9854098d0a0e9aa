//! Which sequences are decoded, with their keys in splits, and which are attended in whole tiles.

use super::schedule::LARGEST_PACK_LOG2;
use super::{kernel, splits};
use crate::problem::{Limits, Problem};
use crate::{DType, Error, Result, Softmax};
use ferroflash_kernels::decode::ROWS;
use ferroflash_kernels::params::Partition;
use ferroflash_kernels::variants::Family;

/// Without a cache, fewer keys than this are not worth splitting.
const FEW_KEYS: usize = 256;
/// With this many keys, the splits of a few tiles beat leaving most of the device idle.
const MANY_KEYS: usize = 2048;
/// A wide head's sequence is decoded with up to so many queries, however many rows those make.
const FEW_QUERIES: usize = 8;

/// The sequences that are decoded.
pub(super) enum Route {
    None,
    /// Those with at most so many queries.
    UpTo(u32),
    All,
}

/// A tile of so many `rows` holds all query heads of a KV head, as far as they fit.
pub(super) fn pack_log2(problem: &Problem, rows: usize) -> u32 {
    (problem.sizes.heads / problem.sizes.kv_heads).next_power_of_two().ilog2().min(LARGEST_PACK_LOG2).min(rows.ilog2())
}

pub(super) fn route(problem: &Problem, limits: &Limits, family: Family) -> Result<Route> {
    let Problem { sizes, options, .. } = problem;
    let (is_packed, is_wide) = (problem.offsets.is_some(), problem.is_wide());
    let short = (ROWS as usize >> pack_log2(problem, ROWS as usize)).max(if is_wide { FEW_QUERIES } else { 1 });
    match (sizes.dtype, sizes.kv_dtype, options.splits, options.softmax) {
        (DType::E4m3, _, Some(splits @ 2..), _) => {
            return Err(Error::unsupported("e4m3 queries with splits", splits, "1"));
        }
        (DType::E4m3, ..) => return Ok(Route::None),
        (_, DType::E4m3, _, mode @ (Softmax::Tensor | Softmax::TensorFull)) => {
            return Err(Error::unsupported("16-bit queries over e4m3 keys with softmax", mode, "auto, vector"));
        }
        (.., mode @ (Softmax::Tensor | Softmax::TensorFull)) if is_wide => {
            return Err(Error::unsupported("a dim above 256, qv or indices with softmax", mode, "auto, vector"));
        }
        (_, DType::E4m3, ..) if !is_wide && !kernel::can_widen(problem, family) => return Ok(Route::All),
        _ => (),
    }
    if let Some(splits @ 2..) = options.splits {
        return match options.softmax {
            _ if problem.dropout.is_some() => Err(Error::unsupported("dropout with splits", splits, "1")),
            Softmax::Auto | Softmax::Vector if is_packed && !workload_fits(problem, u32::MAX) => {
                Ok(Route::UpTo(short as u32))
            }
            Softmax::Auto | Softmax::Vector => Ok(Route::All),
            mode => Err(Error::unsupported(format_args!("{splits} splits with softmax"), mode, "auto, vector")),
        };
    }
    let is_chosen = options.softmax != Softmax::Auto && !is_wide || options.overrides.kernel.is_some();
    if is_chosen || problem.dropout.is_some() || problem.cache.is_none() && (is_packed || sizes.seqlen_k < FEW_KEYS) {
        return Ok(Route::None);
    }
    let longest = options.max_seqlen_q.filter(|_| is_packed).map_or(sizes.seqlen_q, |most| most.min(sizes.seqlen_q));
    let rows = sizes.seqlen_q as u128 * sizes.heads as u128 * if is_packed { 1 } else { sizes.batch as u128 };
    // With fewer rows than this for each multiprocessor, whole tiles leave too much of the device idle.
    let fewest_rows = if is_wide { ROWS } else { 32 } * limits.multiprocessors;
    // The main kernel splits all tiles alike, however much the lengths in a cache differ.
    let main_splits = (problem.cache.is_none() || sizes.batch == 1) && splits::pay(problem, limits);
    let is_idle = options.splits.is_none() && !main_splits && sizes.seqlen_k >= MANY_KEYS && rows < fewest_rows.into();
    let is_likely_short = is_packed && sizes.seqlen_q <= sizes.batch;
    let wants_all = longest <= short || !options.batch_invariant && (is_idle || is_likely_short);
    // Batch invariance would rather be refused than take another kernel for a larger batch.
    let may_try = |most_queries| options.batch_invariant || workload_fits(problem, most_queries);
    Ok(if wants_all && (workload_fits(problem, u32::MAX) || !is_packed && may_try(u32::MAX)) {
        Route::All
    } else if is_packed && may_try(short as u32) {
        Route::UpTo(short as u32)
    } else {
        Route::None
    })
}

/// Whether a kernel can count all blocks of keys of one head, even with the smallest tiles and blocks.
pub(super) fn workload_fits(problem: &Problem, most_queries: u32) -> bool {
    let (tokens, batch) = (problem.sizes.seqlen_q as u128, problem.sizes.batch as u128);
    let (tile_tokens, keys) =
        if problem.is_wide() { (1, 16) } else { (u128::from(ROWS >> pack_log2(problem, ROWS as usize)), 32) };
    let sequence_tiles = tokens.min(most_queries.into()).div_ceil(tile_tokens);
    let tiles = match problem.offsets {
        Some(_) => (sequence_tiles * (batch + 2)).min(tokens / tile_tokens + batch + 2),
        None => sequence_tiles * batch,
    };
    tiles * (problem.sizes.seqlen_k as u128 / keys + u128::from(Partition::SHORTEST_TILE))
        < Partition::MAX_WORKLOAD.into()
}
