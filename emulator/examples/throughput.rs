//! Measures one core's speed on the two kinds of matrix instruction, with their operands in shared memory.

use std::hint::black_box;
use std::time::Instant;

use ferroflash_emulator::{Fault, Launch, isa, launch};

const STEPS: u32 = 2000;

const SHARED_BYTES: u32 = 16 * 1024;

/// Fills shared memory with finite numbers of either sign, since NaNs take a slower path.
fn fill() {
    for word in (isa::thread_idx()..SHARED_BYTES / 4).step_by(128) {
        isa::store_shared(
            isa::shared_base() + 4 * word,
            word.wrapping_mul(0x9e37_79b9) & 0x87ff_87ff | 0x3800_3800,
            true,
        );
    }
    isa::fence_async_proxy();
    isa::sync_threads();
}

/// A 64 x 128 x 16 product for each step.
fn wgmma(format: isa::Format) {
    let (mut d, operand) = ([[0.0; 4]; 16], u64::from(isa::shared_base() >> 4) | 64 << 32 | 1 << 62);
    isa::wgmma_fence();
    for _ in 0..STEPS {
        isa::wgmma_shared(format, &mut d, operand, operand, false, true);
    }
    isa::wgmma_commit();
    isa::wgmma_wait(0);
    black_box(d);
}

/// The same product from four warps.
fn mma(format: isa::Format) {
    let (mut d, row) = ([[[0.0; 4]; 2]; 8], isa::shared_base() + 16 * isa::thread_idx());
    for _ in 0..STEPS {
        let a = isa::ldmatrix(row);
        for d in &mut d {
            let b = isa::ldmatrix_transposed(row);
            *d = [isa::mma(format, a, [b[0], b[1]], d[0]), isa::mma(format, a, [b[2], b[3]], d[1])];
        }
    }
    black_box(d);
}

fn main() -> Result<(), Fault> {
    let shape = Launch { threads: 128, shared_bytes: SHARED_BYTES, ..Launch::default() };
    for (name, kernel) in [("wgmma", wgmma as fn(_)), ("mma.sync", mma)] {
        for format in [isa::Format::F16, isa::Format::Bf16] {
            let start = Instant::now();
            let body = || {
                fill();
                kernel(format);
            };
            // SAFETY: the launch has no global memory.
            unsafe { launch(&shape, &body) }?;
            let flops = f64::from(STEPS * 2 * 64 * 128 * 16);
            println!("{name} {format:?}: {:.1} GFLOP/s", flops / start.elapsed().as_secs_f64() / 1e9);
        }
    }
    Ok(())
}
