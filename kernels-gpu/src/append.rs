//! Appends new keys and values to a cache, and applies rotary embedding to those keys and to the queries.
//!
//! A CTA takes one token, and each thread 8 columns of one head at a time. For an e4m3 cache the numbers are rotated,
//! divided by their descale, and rounded.

use crate::arch;
use crate::divisor::divide;
use crate::kernel::Kernel;
use crate::schedule::Schedule;
use crate::tensor::{Descale, Tensor};
use crate::tile::{Bf16, E4m3, Element, F16};

const THREADS: u32 = 256;

/// The tables of rotary embedding: `dim / 2` numbers of the inputs' type for each position.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Rotary {
    pub cos: Tensor,
    pub sin: Tensor,
    /// At least 1.
    pub positions: u32,
    /// The columns that rotate: a multiple of 16, or 0 for no embedding.
    pub dim: u32,
    /// Whether column `2t` pairs with `2t + 1`, or else `t` with `t + dim / 2`.
    pub is_interleaved: u32,
    /// 1 if each query has a position of its own, or 0 if all take the first new key's.
    pub query_step: u32,
}

/// The parameters of the kernels. The grid has a CTA for each new token or query, whichever are more.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Its sequences; the tiles do not matter.
    pub schedule: Schedule,
    /// The queries, the new keys and the new values.
    pub sources: [Tensor; 3],
    /// Room for the rotated queries, then the two caches.
    pub targets: [Tensor; 3],
    pub rotary: Rotary,
    /// Of the two caches.
    pub descales: [Descale; 2],
    /// 1 if the caches hold e4m3.
    pub quantises: u32,
    /// The CTAs for each sequence of a batch that is not packed.
    pub tokens: u32,
    pub head_dim: u32,
    pub value_dim: u32,
}

small_kernel!(append_f16(Params) = kernel::<F16>; threads: THREADS, min_blocks: 4);
small_kernel!(append_bf16(Params) = kernel::<Bf16>; threads: THREADS, min_blocks: 4);

/// The kernel for f16, then the one for bf16.
pub static KERNELS: [Kernel; 2] = [append_f16::KERNEL, append_bf16::KERNEL];

/// # Safety
/// The tensors are aligned, the sources and lists readable, and the targets writable and apart from all else.
#[inline]
unsafe fn kernel<E: Element>(params: &Params, _: u64) {
    let Params { schedule, sources: [q, k, v], targets: [rotated_q, k_cache, v_cache], rotary, .. } = params;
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
            arch::store_global_x4(rotated_q.row(batch, token, head) + 16 * chunk as u64, words, true)
        };
        let position = length.saturating_add(index * rotary.query_step);
        copy::<E>(from, to, schedule.kv_heads * schedule.group, params.head_dim, rotary, position);
    }
    let position = length.saturating_add(index);
    if !is_cached || index >= cache.appended_to(&sequence) || position >= schedule.seqlen_k {
        return;
    }
    let Some(slot) = cache.writable_slot(batch, position) else { return };
    let into = |cache: Tensor, descale: Descale| {
        move |head, chunk: u32, words: [u32; 4]| {
            let row = slot.address(&cache, head);
            if params.quantises == 0 {
                return arch::store_global_x4(row + 16 * chunk as u64, words, true);
            }
            let descale = descale.at(batch, head);
            let bytes = [0, 2].map(|first| E4m3::round_slowly(|i| E::entry(words[first + i / 2], i % 2) / descale));
            arch::store_global_x2(row + 8 * chunk as u64, bytes, true);
        }
    };
    let (heads, [k_descale, v_descale]) = (schedule.kv_heads, params.descales);
    copy::<E>(|head| k.row(batch, token, head), into(*k_cache, k_descale), heads, params.head_dim, rotary, position);
    let none = &Rotary::default();
    copy::<E>(|head| v.row(batch, token, head), into(*v_cache, v_descale), heads, params.value_dim, none, 0);
}

/// Passes each head of a token, rotated to `position`, to `store(head, chunk of 8 columns, words)`. A position past the
/// tables takes their last row.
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
    if head >= heads_at_once {
        return;
    }
    while head < heads {
        let mut words = arch::load_global_x4(from(head) + 16 * chunk as u64, true);
        if 8 * chunk < rotary.dim {
            words = rotate::<E>(words, from(head), chunk, rotary, position.min(rotary.positions - 1));
        }
        store(head, chunk, words);
        head += heads_at_once;
    }
}

/// The `chunk`th 8 columns of the vector at `row`, which are `words`, rotated. A pair `(x, y)` becomes
/// `(x cos - y sin, y cos + x sin)`.
#[inline]
unsafe fn rotate<E: Element>(words: [u32; 4], row: u64, chunk: u32, rotary: &Rotary, position: u32) -> [u32; 4] {
    let angles = |chunk: u32| {
        [&rotary.cos, &rotary.sin]
            .map(|table| arch::load_global_x4(table.row(0, position, 0) + 16 * chunk as u64, true))
    };
    let rotated = |own: f32, partner: f32, cos: f32, sin: f32| arch::fma(own, cos, partner * sin);
    if rotary.is_interleaved != 0 {
        let [cos, sin] = angles(chunk / 2).map(|[a, b, c, d]| if chunk.is_multiple_of(2) { [a, b] } else { [c, d] });
        return core::array::from_fn(|i| {
            let ([x, y], cos, sin) = (E::unpack(words[i]), E::unpack(cos[i / 2])[i % 2], E::unpack(sin[i / 2])[i % 2]);
            E::pack(rotated(x, -y, cos, sin), rotated(y, x, cos, sin))
        });
    }
    let half = rotary.dim / 16;
    let (partner, sign) = if chunk < half { (chunk + half, -1.0) } else { (chunk - half, 1.0) };
    let (partners, [cos, sin]) = (arch::load_global_x4(row + 16 * partner as u64, true), angles(chunk.min(partner)));
    core::array::from_fn(|i| {
        let [own, partner, cos, sin] = [words[i], partners[i], cos[i], sin[i]].map(E::unpack);
        let [low, high] = [0, 1].map(|j| rotated(own[j], sign * partner[j], cos[j], sin[j]));
        E::pack(low, high)
    })
}
