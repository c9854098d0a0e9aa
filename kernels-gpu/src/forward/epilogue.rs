//! Writes a fragment's output and LSE.

use super::fallback::Suspects;
use super::hopper::{Layout, Staging};
use super::{Wide, output_rows, output_scale, writes_bf16};
use crate::arch;
use crate::config::Config;
use crate::params::Forward;
use crate::softmax::{Output, RowResult, Softmax};
use crate::tile::{Bf16, GlobalRows, any, column};
use crate::work::{Query, Rows, SharedRows};

/// Normalises and stores this lane's rows, and returns those that the fallback must look at.
///
/// # Safety
/// The warp is converged, and `params` describes the tensors that the rows are in. Their tile is still in shared
/// memory. A `staging` suits the tile, and its shared memory is free.
#[inline]
pub unsafe fn epilogue<C: Config>(
    params: &Forward,
    shared_rows: SharedRows,
    softmax: &Softmax<C>,
    output: &Output<C>,
    staging: Option<Staging<C>>,
) -> Suspects {
    let rows = &shared_rows.load();
    let (mut values, is_masked) = (output.values, params.window.fully_masked_rows(rows));
    let mut results = softmax.finish(output, params.window.key_ranges(rows), is_masked);
    RowResult::add_sinks(&mut results, &params.score_mod, rows);
    let scale = output_scale::<C>(params, &rows.tile);
    // A fully masked row is zero even if its sequence's descale is not a number.
    let scale = |result: RowResult| if C::IS_SCALED && result.normaliser == 0.0 { 0.0 } else { scale };
    values.scale_rows(results.map(|result| result.normaliser * scale(result)));
    let out = rows.in_tensor(&params.out, params.value_dim);
    let numbers = if writes_bf16::<C>(params) { values.narrow::<Bf16>().cast() } else { values.narrow::<Wide<C>>() };
    // TMA would also write the rows that do not exist.
    match (staging.filter(|_| !any(!out.wanted[1])), Layout::<C>::scratch(rows.first)) {
        (Some(staging), _) => staging.store(rows, &numbers),
        // Worked out again in this rare branch, the addresses take no registers before it.
        (_, Some(scratch)) if C::VARIANT.stages_output => {
            output_rows(params, shared_rows).store_through(&numbers, scratch)
        }
        (_, Some(scratch)) => GlobalRows { lane: shared_rows.opaque_lane(), ..out }.store_through(&numbers, scratch),
        _ => out.store(&numbers),
    }
    for row in 0..2 {
        store_lse(params, rows, rows.mine()[row], results[row].lse, out.wanted[row]);
    }
    Suspects::new([0, 1].map(|row| out.wanted[row] & !results[row].is_valid))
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
