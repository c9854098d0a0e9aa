//! Scalar arithmetic. The input has four floats for each thread, of which it uses three.

use super::{Params, Records};
use crate::arch::*;
use crate::kernel::{Family, Purpose};

const THREADS: u32 = 64;
pub const RECORDS: usize = 5;

entry!(conformance_scalar(Params) = run; family: Family::Sm80, threads: THREADS, min_blocks: 1, shared_bytes: 0,
    purpose: Purpose::Test);

/// # Safety
/// The input and output are as the modules describe them.
#[inline(always)]
unsafe fn run(params: &Params, _: u64) {
    let out = Records::new(params, THREADS, RECORDS);
    // SAFETY: each thread touches its own input and records.
    unsafe {
        let words = load_global_x4(params.input + 16 * u64::from(block_idx() * THREADS + thread_idx()), true);
        let (a, b, c) = (f32::from_bits(words[0]), f32::from_bits(words[1]), f32::from_bits(words[2]));
        out.put_floats(0, [fma(a, b, c), max(a, b), max_nan(a, b), min_nan(a, b)]);
        let fused = fma_bf16(pack_bf16(a, b), pack_bf16(b, c), pack_bf16(c, a));
        out.put(1, [pack_f16(a, b), pack_bf16(a, b), widen_f16((words[2] >> 16) as u16).to_bits(), fused]);
        out.put_floats(2, [exp2(a), log2(a), reciprocal(a), abs(a)]);
        let [x, y, z, _] = words;
        out.put(3, [pack_relu_f16(a, b), pack_relu_bf16(a, b), or_unless(x, y, z), permute(x, y, 0x1fb8)]);
        out.put_floats(4, [a, a / 8.0, b / 16.0, c / 64.0].map(tanh));
    }
}
