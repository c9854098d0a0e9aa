//! Finds where a stored output is not finite, and whether the values that the row sees are the cause.

use crate::arch;
use crate::config::Config;
use crate::forward::{Wide, load_cached, writes_bf16};
use crate::mask::Mask;
use crate::params::Forward;
use crate::tile::{Bf16, Element, any, column, lane};
use crate::work::Rows;

/// The loads that a lane has under way while it searches the values.
const LOADS: u32 = 8;

/// The first columns of the first and of the last run of 8 in which a `wanted` row's stored output is not finite. If
/// there is none, the first is the greater.
///
/// # Safety
/// The warp is converged, and its stores of the rows are ordered before this.
#[inline]
pub unsafe fn columns_of_output<C: Config>(params: &Forward, rows: &Rows, wanted: [bool; 2]) -> [u32; 2] {
    let out = rows.in_tensor(&params.out, params.value_dim);
    let is_non_finite = |pair| {
        0 != if writes_bf16::<C>(params) { Bf16::non_finite_halves(pair) } else { Wide::<C>::non_finite_halves(pair) }
    };
    let (mut first, mut last, mut quartet) = (params.value_dim, 0, 0);
    while quartet < params.value_dim {
        let at = quartet + 4 * column();
        for row in 0..2 {
            let words = arch::load_global_x4(out.addresses[row] + 2 * at as u64, wanted[row] & (at < params.value_dim));
            let is_hit = words.into_iter().fold(false, |found, pair| found | is_non_finite(pair));
            (first, last) = if is_hit { (first.min(at), last.max(at)) } else { (first, last) };
        }
        quartet += 32;
    }
    [arch::redux_min(first as i32) as u32, arch::redux_max(last as i32) as u32]
}

/// Those `wanted` rows that see only finite values in the 8 columns from `first_column`.
///
/// # Safety
/// The warp is converged, and `params` describes the tensors that the rows are in.
#[inline]
pub unsafe fn unexplained_rows<C: Config>(
    params: &Forward,
    rows: &Rows,
    mask: &Mask,
    first_column: u32,
    wanted: [bool; 2],
) -> [bool; 2] {
    let (tile, keys, exists) = (&rows.tile, params.window.key_ranges(rows), first_column < params.value_dim);
    let first = if mask.custom.is_some() { mask.union.first / 32 * 32 } else { mask.union.first };
    let (mut wanted, mut start) = (wanted.map(|wanted| wanted & exists), first);
    while any((start <= mask.union.last) & (wanted[0] | wanted[1])) {
        let values: [_; LOADS as usize] = core::array::from_fn(|i| {
            let key = start as u32 + 32 * i as u32 + lane();
            let row = tile.key_address(&params.schedule.cache.opaque(), &params.v, key);
            load_cached::<C>(params, row, first_column, key < tile.sequence.keys)
        });
        for pairs in values {
            let hits =
                arch::ballot(pairs.into_iter().fold(0, |all, pair| all | Wide::<C>::non_finite_halves(pair)) != 0);
            let from = |key: i32| (u64::from(hits) >> (key - start).clamp(0, 32)).count_ones();
            wanted = match mask.custom {
                Some(custom) => {
                    let seen = |row: usize| custom.keys_seen(&tile.sequence, rows.mine()[row], start as u32);
                    [0, 1].map(|row| wanted[row] & (hits == 0 || seen(row) & hits == 0))
                }
                None => [0, 1].map(|row| wanted[row] & (from(keys[row].first) <= from(keys[row].last + 1))),
            };
            start += 32;
        }
    }
    wanted
}
