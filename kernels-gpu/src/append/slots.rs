//! Writes each new token to the slot that a list names, as serving engines do. A CTA takes one token.

use super::{Caches, Rotary, THREADS};
use crate::arch;
use crate::divisor::Divisor;
use crate::tensor::Tensor;
use crate::tile::Element;
use crate::work::Slot;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The new keys and values.
    pub sources: [Tensor; 2],
    pub caches: Caches,
    /// The address of a number for each token. One that names no slot skips its token.
    pub list: u64,
    /// 1 if those are i64, and 0 if i32.
    pub is_i64: u32,
    /// The slots of all pages; under 2^31.
    pub slots: u32,
    pub page_size: Divisor,
}

prompt_kernels!(sm80_write_slots_f16, sm80_write_slots_bf16, sm90_write_slots_f16, sm90_write_slots_bf16:
    kernel(Params); threads: THREADS, min_blocks: [4, 4]);

/// # Safety
/// The tensors are aligned, the sources and the list readable, and the caches writable and apart from all else.
#[inline]
unsafe fn kernel<E: Element, const IS_HOPPER: bool>(params: &Params, _: u64) {
    if IS_HOPPER {
        // Decoding usually follows, and can fetch its lists meanwhile.
        arch::allow_next_grid();
        arch::wait_for_previous_grid();
    }
    let token = arch::block_idx();
    let entry = params.list + (u64::from(token) << (2 + params.is_i64));
    let [number, high] = [arch::load_global(entry), arch::load_global_or(entry + 4, params.is_i64 != 0, 0)];
    if (number < params.slots) & (high == 0) {
        let page = params.page_size.divide(number);
        let slot = Slot { page, row: number - page * params.page_size.value };
        let rows = params.sources.map(|tensor| Tensor { address: tensor.row(0, token, 0), ..tensor });
        params.caches.write::<E>(rows, (0, slot), &Rotary::default(), 0);
    }
}
