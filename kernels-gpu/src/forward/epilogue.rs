//! Writes a fragment's output and LSE.

use super::fallback::Suspects;
use super::hopper::Layout;
use super::{Wide, output_rows, output_scale, writes_bf16};
use crate::arch;
use crate::config::Config;
use crate::params::Forward;
use crate::softmax::{Output, RowResult, Softmax};
use crate::tile::{Bf16, Operand, column};
use crate::work::{Query, Rows, SharedRows};

/// A warp's finished rows, in the output's type.
pub type Numbers<C> = Operand<Wide<C>, <C as Config>::ValueDim>;

/// Normalises and stores this lane's rows, and returns those that the fallback must look at.
///
/// If it `may_leave` them to TMA and they suit it, it does not store the rows itself. `leave` gets them, and is told which.
///
/// # Safety
/// The warp is converged, and `params` describes the tensors that the rows are in. Their tile is still in shared
/// memory.
#[inline]
pub unsafe fn epilogue<C: Config>(
    params: &Forward,
    shared_rows: SharedRows,
    softmax: &Softmax<C>,
    output: &Output<C>,
    may_leave: bool,
    leave: impl FnOnce(&Numbers<C>, bool),
) -> Suspects {
    let rows = &shared_rows.load();
    let mut results = softmax.finish(output, || params.window.key_ranges(&shared_rows.load()));
    RowResult::add_sinks(&mut results, &params.score_mod, rows);
    let (mut values, scale) = (output.values, output_scale::<C>(params, shared_rows));
    // A fully masked row is zero even if its sequence's descale is not a number.
    let scale = |result: RowResult| if C::IS_SCALED && result.normaliser == 0.0 { 0.0 } else { scale };
    values.scale_rows(results.map(|result| result.normaliser * scale(result)));
    let numbers = if writes_bf16::<C>(params) { values.narrow::<Bf16>().cast() } else { values.narrow::<Wide<C>>() };
    let exists = rows.mine().map(|query| query.exists);
    let suspects = Suspects::new([0, 1].map(|row| exists[row] & !results[row].is_valid));
    // TMA would also write the rows that do not exist, and the fallback reads the others.
    let leaves = C::VARIANT.room.is_some() && may_leave & !arch::vote_any(!exists[1] | suspects.exist());
    leave(&numbers, leaves);
    if !leaves {
        // Worked out again here, the addresses take no registers before.
        match Layout::<C>::scratch(rows.first) {
            Some(scratch) => output_rows(params, shared_rows).store_through(&numbers, scratch),
            None if C::VARIANT.room.is_some() => output_rows(params, shared_rows).store(&numbers),
            None => rows.in_tensor(&params.out, params.value_dim).store(&numbers),
        }
    }
    for row in 0..2 {
        store_lse(params, rows, rows.mine()[row], results[row].lse, exists[row]);
    }
    suspects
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
