//! Small kernels that between them run every instruction in [`arch`](crate::arch), so that tests can compare the
//! emulator with the GPU.
//!
//! Each thread writes its module's `RECORDS` records of four words to an output that starts as zeros.

use crate::arch::{block_idx, store_global_x4, thread_idx};
use crate::kernel::Kernel;

pub mod bulk;
pub mod e4m3;
pub mod memory;
pub mod mma;
pub mod scalar;
pub mod tma;
pub mod warp;
pub mod wgmma;

/// The conformance kernels.
pub const KERNELS: &[Kernel] = &[
    scalar::KERNEL,
    warp::KERNEL,
    memory::KERNEL,
    mma::KERNEL,
    tma::KERNEL,
    wgmma::KERNEL,
    e4m3::KERNEL,
    bulk::KERNEL,
];

/// The parameters of every conformance kernel.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Params {
    /// A tensor map of the input, for the kernel that uses TMA.
    pub map: [u64; 16],
    pub input: u64,
    pub output: u64,
}

/// The address of the running thread's records.
struct Records(u64);

impl Records {
    #[inline(always)]
    fn new(params: &Params, threads: u32, records: usize) -> Self {
        Self(params.output + u64::from(block_idx() * threads + thread_idx()) * 16 * records as u64)
    }

    #[inline(always)]
    fn address(&self, record: usize) -> u64 {
        self.0 + 16 * record as u64
    }

    /// # Safety
    /// `record` is under the count that [`Self::new`] got, and the output has that many for each thread.
    #[inline(always)]
    unsafe fn put(&self, record: usize, words: [u32; 4]) {
        // SAFETY: the caller's contract.
        unsafe { store_global_x4(self.address(record), words, true) }
    }

    /// # Safety
    /// As [`Self::put`].
    #[inline(always)]
    unsafe fn put_floats(&self, record: usize, [a, b, c, d]: [f32; 4]) {
        // SAFETY: the caller's contract.
        unsafe { self.put(record, [a.to_bits(), b.to_bits(), c.to_bits(), d.to_bits()]) }
    }
}
