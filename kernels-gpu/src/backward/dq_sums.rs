//! dQ in f32, to which every tile of keys adds its share, and the kernel that rounds it at the end.
//!
//! It is cut into *chunks* of 64 queries by 64 columns, each laid out as a warpgroup's registers hold it. A chunk has a
//! counter of the shares that it has. Tiles wait on that to add in the order of their keys, so the sum always has the
//! same bits. The first share is stored, so nothing but the counters needs clearing.

use super::gradients::store_gradient;
use crate::arch;
use crate::divisor::divide;
use crate::kernel::Kernel;
use crate::mask::Window;
use crate::schedule::Schedule;
use crate::tensor::Tensor;
use crate::tile::{Accumulator, Bf16, Element, F16, N, Warpgroup, warp};
use crate::work::Rows;

pub const CHUNK_SIDE: u32 = 64;
pub const CHUNK_BYTES: u32 = 4 * CHUNK_SIDE * CHUNK_SIDE;
const FRAGMENT_BYTES: u32 = 16 * Warpgroup::THREADS;

/// A warp's rows of a chunk.
pub(super) type Chunk = Accumulator<N<{ CHUNK_SIDE as usize }>>;

/// Where the sums of a dense batch are.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DqSums {
    pub address: u64,
    /// A zeroed word for each chunk.
    pub counters: u64,
    /// The query heads of a sequence.
    pub heads: u32,
    /// The chunks of a head, along its queries and along its columns.
    pub chunks: [u32; 2],
}

impl DqSums {
    /// A head's number among those of the whole batch.
    #[inline]
    pub(super) fn head(&self, batch: u32, head: u32) -> u32 {
        batch * self.heads + head
    }

    /// The number of a chunk, from its [`Self::head`] and its places in that.
    #[inline]
    pub(super) fn chunk(&self, head: u32, queries: u32, columns: u32) -> u32 {
        (head * self.chunks[0] + queries) * self.chunks[1] + columns
    }

    #[inline]
    pub(super) fn address_of(&self, chunk: u32) -> u64 {
        self.address + chunk as u64 * CHUNK_BYTES as u64
    }

    #[inline]
    pub(super) fn counter(&self, chunk: u32) -> u64 {
        self.counters + 4 * chunk as u64
    }
}

/// Where this thread's entries of fragment `j` are in a chunk.
#[inline]
pub(super) fn place_in_chunk(j: usize) -> u32 {
    16 * (arch::thread_idx() % Warpgroup::THREADS) + j as u32 * FRAGMENT_BYTES
}

/// The start of a chunk that holds so many of its first columns, or all.
#[inline]
pub(super) fn bytes_of_columns(columns: u32) -> u32 {
    columns.min(CHUNK_SIDE) / 8 * FRAGMENT_BYTES
}

/// The parameters of the kernel that rounds the sums. It has a CTA for each chunk that holds a query.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub sums: DqSums,
    pub dq: Tensor,
    /// Of tiles of [`CHUNK_SIDE`] queries.
    pub schedule: Schedule,
    pub window: Window,
    pub scale: f32,
    pub head_dim: u32,
}

small_kernel!(round_dq_f16(Params) = kernel::<F16>; threads: Warpgroup::THREADS, min_blocks: 8);
small_kernel!(round_dq_bf16(Params) = kernel::<Bf16>; threads: Warpgroup::THREADS, min_blocks: 8);

/// The kernel for f16, then the one for bf16.
pub static KERNELS: [Kernel; 2] = [round_dq_f16::KERNEL, round_dq_bf16::KERNEL];

/// # Safety
/// The pass has finished, and dQ is aligned and writable.
#[inline]
unsafe fn kernel<E: Element>(params: &Params, _: u64) {
    // The last heads come first, while L2 still has them.
    let (number, place) = divide(arch::grid_dim() - 1 - arch::block_idx(), params.sums.chunks[1]);
    let Some(tile) = params.schedule.tile(number) else { return };
    let (rows, sums) = (&Rows { tile, first: 16 * warp() }, &params.sums);
    let address =
        sums.address_of(sums.chunk(sums.head(tile.sequence.batch, tile.head), tile.token / CHUNK_SIDE, place));
    // Nothing was stored for queries that see no key.
    let (columns, is_masked) = (params.head_dim - CHUNK_SIDE * place, params.window.fully_masked_rows(rows));
    let mut chunk = Chunk::zero();
    for (j, fragment) in chunk.fragments_mut().iter_mut().enumerate() {
        let is_stored = (8 * (j as u32) < columns) & !(is_masked[0] & is_masked[1]);
        *fragment = arch::load_global_x4(address + place_in_chunk(j) as u64, is_stored).map(f32::from_bits);
    }
    chunk.scale_rows([params.scale; 2]);
    let dq = Tensor { address: params.dq.address + (2 * CHUNK_SIDE * place) as u64, ..params.dq };
    store_gradient::<E, _>(&params.window, rows, &chunk, &dq, columns);
}
