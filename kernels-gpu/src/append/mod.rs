//! Appends new keys and values to a cache, and applies rotary embedding to those keys and to the queries.
//!
//! A CTA takes one token, and each thread 8 columns of one head at a time. For an e4m3 cache the numbers are rotated,
//! divided by their descale, and rounded.

mod rotary;
pub mod slots;

pub use rotary::Rotary;

use crate::arch;
use crate::divisor::divide;
use crate::kernel::Kernel;
use crate::schedule::Schedule;
use crate::tensor::{Descale, Tensor};
use crate::tile::{Bf16, E4m3, Element, F16};
use crate::work::Slot;
use rotary::Angles;

const THREADS: u32 = 256;
/// The widest heads that a CTA can copy.
pub const LARGEST_DIM: usize = 8 * THREADS as usize;

/// The two caches.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Caches {
    pub tensors: [Tensor; 2],
    pub descales: [Descale; 2],
    /// A cache whose dim is 0 is not written.
    pub dims: [u32; 2],
    pub heads: u32,
    /// 1 if they hold e4m3.
    pub quantises: u32,
}

/// The parameters of the kernels. The grid has a CTA for each new token or query, whichever are more.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Its sequences; the tiles do not matter.
    pub schedule: Schedule,
    /// The queries, the new keys and the new values.
    pub sources: [Tensor; 3],
    /// Room for the rotated queries.
    pub rotated: Tensor,
    pub caches: Caches,
    pub rotary: Rotary,
    /// The CTAs for each sequence of a batch that is not packed.
    pub tokens: u32,
}

small_kernel!(append_f16(Params) = kernel::<F16>; threads: THREADS, min_blocks: 3);
small_kernel!(append_bf16(Params) = kernel::<Bf16>; threads: THREADS, min_blocks: 3);

/// The kernel for f16, then the one for bf16.
pub static KERNELS: [Kernel; 2] = [append_f16::KERNEL, append_bf16::KERNEL];

/// # Safety
/// The tensors are aligned, the sources and lists readable, and the targets writable and apart from all else.
#[inline]
unsafe fn kernel<E: Element>(params: &Params, _: u64) {
    let Params { schedule, sources: [q, k, v], rotated, caches, rotary, .. } = params;
    let (cache, is_packed) = (&schedule.cache, schedule.is_packed());
    let (part, token) = if is_packed {
        (schedule.offsets.search(schedule.seqlen_q, |_, start| start <= arch::block_idx()), arch::block_idx())
    } else {
        divide(arch::block_idx(), params.tokens)
    };
    let sequence = schedule.sequence(part);
    let (batch, index) = (sequence.batch, token.wrapping_sub(sequence.first_query));
    let is_cached = cache.exists() & (!is_packed | schedule.offsets.is_sequence(part));
    let length = if is_cached { cache.length(batch) } else { 0 };

    if (rotary.dim > 0) & (token < schedule.seqlen_q) {
        let from = |head| q.row(batch, token, head);
        let to = |head, chunk: u32, words| {
            arch::store_global_x4(rotated.row(batch, token, head) + 16 * chunk as u64, words, true)
        };
        let position = length.saturating_add(index * rotary.query_step);
        copy::<E>(from, to, schedule.kv_heads * schedule.group, caches.dims[0], rotary, position);
    }
    let position = length.saturating_add(index);
    if !is_cached || index >= cache.appended_to(&sequence) || position >= schedule.seqlen_k {
        return;
    }
    let Some(slot) = cache.writable_slot(batch, position) else { return };
    let rows = [k, v].map(|tensor| Tensor { address: tensor.row(batch, token, 0), ..*tensor });
    caches.write::<E>(rows, (batch, slot), rotary, position);
}

impl Caches {
    /// Writes the token at which the `rows` start to a `slot`, with the descales of a `sequence`.
    #[inline]
    unsafe fn write<E: Element>(
        &self,
        rows: [Tensor; 2],
        (sequence, slot): (u32, Slot),
        rotary: &Rotary,
        position: u32,
    ) {
        let write = |i: usize, rotary: &Rotary| {
            let store = |head, chunk: u32, words: [u32; 4]| {
                let row = slot.address(&self.tensors[i], head);
                if self.quantises == 0 {
                    return arch::store_global_x4(row + 16 * chunk as u64, words, true);
                }
                let descale = self.descales[i].at(sequence, head);
                let bytes = [0, 2].map(|first| E4m3::round_slowly(|j| E::entry(words[first + j / 2], j % 2) / descale));
                arch::store_global_x2(row + 8 * chunk as u64, bytes, true);
            };
            if self.dims[i] > 0 {
                copy::<E>(|head| rows[i].row(0, 0, head), store, self.heads, self.dims[i], rotary, position);
            }
        };
        write(0, rotary);
        write(1, &Rotary::default());
    }
}

/// Passes each head of a token, rotated to `position`, to `store(head, chunk of 8 columns, words)`.
#[inline]
unsafe fn copy<E: Element>(
    from: impl Fn(u32) -> u64,
    store: impl Fn(u32, u32, [u32; 4]),
    heads: u32,
    dim: u32,
    rotary: &Rotary,
    position: u32,
) {
    let (mut head, chunk) = divide(arch::thread_idx(), dim / 8);
    let heads_at_once = divide(THREADS, dim / 8).0;
    if head >= heads_at_once.min(heads) {
        return;
    }
    let rotates = 8 * chunk < rotary.dim;
    let angles = if rotates { Angles::of::<E>(rotary, position, 8 * chunk) } else { Angles::default() };
    while head < heads {
        let words = arch::load_global_x4(from(head) + 16 * chunk as u64, true);
        store(head, chunk, if rotates { angles.rotate::<E>(rotary, words, from(head)) } else { words });
        head += heads_at_once;
    }
}
