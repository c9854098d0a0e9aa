//! The small kernels before and after the passes: one (preprocess) writes each query's row statistics, the other
//! the sinks' gradient.

use super::stats::RowStats;
use crate::arch;
use crate::divisor::divide;
use crate::kernel::Kernel;
use crate::score::ScoreMod;
use crate::tensor::Tensor;
use crate::tile::{Bf16, Element, F16, lane, warp};
use core::f32::consts::LOG2_E;

const THREADS: u32 = 256;
const ROW_LANES: u32 = 8;
/// The rows that a CTA preprocesses.
pub const CTA_ROWS: u32 = THREADS / ROW_LANES;

/// The parameters of both. A packed batch counts as one sequence.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub out: Tensor,
    pub dout: Tensor,
    pub lse: Tensor,
    /// Its address is 0 if there is none.
    pub dlse: Tensor,
    pub stats: Tensor,
    /// A zeroed word.
    pub is_extreme: u64,
    /// One f32 for each head.
    pub dsinks: u64,
    pub score_mod: ScoreMod,
    /// Their product is under 2^31.
    pub batch: u32,
    pub tokens: u32,
    pub heads: u32,
    pub value_dim: u32,
    /// As in [`super::Params`].
    pub has_all_keys: u32,
    /// The [limit](super::stats::extreme_lse) of ordinary LSEs.
    pub extreme_lse: f32,
}

small_kernel!(preprocess_f16(Params) = write_stats::<F16>; threads: THREADS, min_blocks: 8);
small_kernel!(preprocess_bf16(Params) = write_stats::<Bf16>; threads: THREADS, min_blocks: 8);
small_kernel!(sink_gradients(Params) = sum_sinks; threads: THREADS, min_blocks: 8, shared_bytes: THREADS / 32 * 4);

/// Preprocessing for f16 and for bf16, with a CTA for each [`CTA_ROWS`] rows; the sinks, with a CTA for each head.
pub static KERNELS: [Kernel; 3] = [preprocess_f16::KERNEL, preprocess_bf16::KERNEL, sink_gradients::KERNEL];

/// # Safety
/// The tensors are aligned and readable, and the row statistics writable.
#[inline]
unsafe fn write_stats<E: Element>(params: &Params, _: u64) {
    let (row, chunk) = (arch::block_idx() * CTA_ROWS + arch::thread_idx() / ROW_LANES, lane() % ROW_LANES);
    let exists = row < params.batch * params.tokens * params.heads;
    let (token, head) = divide(if exists { row } else { 0 }, params.heads);
    let (batch, token) = divide(token, params.tokens);
    let number = |tensor: &Tensor| f32::from_bits(arch::load_global(tensor.row(batch, token, head)));
    let (lse, dlse) = (number(&params.lse), if params.dlse.address == 0 { 0.0 } else { number(&params.dlse) });

    let (mut dot, mut first) = (0.0, 0);
    while first < params.value_dim {
        let load = |tensor: &Tensor, column: u32| {
            arch::load_global_x4(tensor.row(batch, token, head) + 2 * column as u64, column < params.value_dim)
        };
        let columns = [first + 8 * chunk, first + 8 * (chunk + ROW_LANES)];
        for [out, dout] in columns.map(|column| [load(&params.out, column), load(&params.dout, column)]) {
            for i in 0..4 {
                // The output of padding is 0, and its gradient may be NaN.
                let ([a, b], [c, d]) =
                    (E::unpack(out[i]), E::unpack(if out[i] & 0x7fff_7fff == 0 { 0 } else { dout[i] }));
                dot = arch::fma(a, c, arch::fma(b, d, dot));
            }
        }
        first += 16 * ROW_LANES;
    }
    let dot = sum_lanes(dot, ROW_LANES);

    let is_masked = lse == f32::NEG_INFINITY;
    let (delta, is_extreme) =
        (if is_masked { 0.0 } else { dot - dlse }, !is_masked & ((lse * LOG2_E).abs() >= params.extreme_lse));
    // With a softcap the pass over queries may need P before it has seen a block's largest logit.
    let finds_max = is_extreme & (params.has_all_keys != 0) & !params.score_mod.is_capped();
    let sink = if params.score_mod.has_sinks() { params.score_mod.sink(head) } else { f32::MIN };
    let base = if finds_max { sink.clamp(f32::MIN, f32::MAX) } else { lse };
    let (shift, base) = if is_extreme { (0.0, base) } else { (if is_masked { lse } else { -lse * LOG2_E }, 0.0) };
    RowStats { shift, delta, base, finds_max: finds_max.into() }
        .store(params.stats.row(batch, token, head), exists & (chunk == 0));
    arch::store_global(params.is_extreme, 1, is_extreme);
}

/// A sink's gradient is minus its probability times delta, summed over its head's rows in a fixed order.
///
/// # Safety
/// The row statistics and the sinks are readable, and the gradients writable.
#[inline]
unsafe fn sum_sinks(params: &Params, _: u64) {
    let (head, mut row, mut sum) = (arch::block_idx(), arch::thread_idx(), 0.0);
    while row < params.batch * params.tokens {
        let (batch, token) = divide(row, params.tokens);
        let row_stats = RowStats::load(params.stats.row(batch, token, head), true);
        sum = arch::fma(row_stats.sink_probability(&params.score_mod, head), -row_stats.delta, sum);
        row += THREADS;
    }
    arch::sync_warp();
    let sum = sum_over_cta(sum, THREADS / 32);
    arch::store_global(params.dsinks + 4 * head as u64, sum.to_bits(), arch::thread_idx() == 0);
}

/// The sum over a CTA of so many `warps`, a power of two, in a fixed order.
///
/// # Safety
/// The whole CTA calls it once, converged, and has a word of shared memory for each warp.
#[inline]
pub(super) unsafe fn sum_over_cta(value: f32, warps: u32) -> f32 {
    arch::store_shared(arch::shared_base() + 4 * warp(), sum_lanes(value, 32).to_bits(), lane() == 0);
    arch::sync_threads();
    sum_lanes(f32::from_bits(arch::load_shared(arch::shared_base() + 4 * (lane() % warps))), warps)
}

/// The sum over each run of so many `lanes`, a power of two.
#[inline]
unsafe fn sum_lanes(mut value: f32, lanes: u32) -> f32 {
    for bit in 0..lanes.ilog2() {
        value += f32::from_bits(arch::shuffle_xor(value.to_bits(), 1 << bit));
    }
    value
}
