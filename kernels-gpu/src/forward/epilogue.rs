//! Writes a fragment's output and LSE.

use super::{Wide, gain, writes_bf16};
use crate::arch;
use crate::config::Config;
use crate::params::Forward;
use crate::softmax::{Output, RowResult, Softmax};
use crate::tile::{Bf16, column};
use crate::work::{Query, Rows};

/// Normalises and stores this lane's rows that are sound, and returns those that must be done again.
///
/// # Safety
/// The warp is converged, and `params` describes the tensors that `rows` are in.
#[inline]
pub unsafe fn epilogue<C: Config>(
    params: &Forward,
    rows: &Rows,
    softmax: &Softmax<C>,
    output: &Output<C>,
) -> [bool; 2] {
    let (mut values, mut totals) = (output.values, softmax.finish(output, params.window.key_ranges(rows)));
    RowResult::add_sinks(&mut totals, &params.score_mod, rows);
    let (queries, is_valid) = (rows.mine(), totals.map(|total| total.is_valid & !params.score_mod.needs_precision()));
    let wanted = [0, 1].map(|row| queries[row].exists & is_valid[row]);
    let gain = gain::<C>(params, &rows.tile);
    // A row that sees no key is zero even if its sequence's descale is not a number.
    let gain = |total: RowResult| if C::IS_FP8 && total.normaliser == 0.0 { 0.0 } else { gain };
    values.scale_rows(totals.map(|total| total.normaliser * gain(total)));
    let addresses = queries.map(|query| rows.tile.query_address(&params.out, query));
    if writes_bf16::<C>(params) {
        values.narrow::<Bf16>().store(addresses, wanted, params.value_dim);
    } else {
        values.narrow::<Wide<C>>().store(addresses, wanted, params.value_dim);
    }
    for row in 0..2 {
        store_lse(params, rows, queries[row], totals[row].lse, wanted[row]);
    }
    [0, 1].map(|row| queries[row].exists & !is_valid[row])
}

/// Stores a row's LSE where `wanted`, if the caller asked for it.
///
/// # Safety
/// Where `wanted`, the query exists.
#[inline]
pub unsafe fn store_lse(params: &Forward, rows: &Rows, query: Query, lse: f32, wanted: bool) {
    let address = rows.tile.query_address(&params.lse, query);
    arch::store_global(address, lse.to_bits(), wanted & (params.lse.address != 0) & (column() == 0));
}
