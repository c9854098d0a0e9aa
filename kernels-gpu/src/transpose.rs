//! Transposes e4m3 values into the workspace, because wgmma sums 8-bit operands only along their rows.
//!
//! Each block of a sequence's keys gets a *slot* for each KV head: a row of keys for each column of V, in
//! `joined_order` and with zeros past the sequence's end. Doing that once, and not in shared memory for each tile of
//! queries, leaves the shared memory's bandwidth to the tensor cores.

use crate::arch;
use crate::divisor::divide;
use crate::kernel::{Family, Purpose};
use crate::schedule::Schedule;
use crate::tensor::Tensor;
use crate::tile::joined_order;
use crate::work::Sequence;
use core::array::from_fn;

/// A thread takes 16 keys by 8 columns at a time, and a warp 128 by 32, so that loads and stores fill their sectors.
const THREADS: u32 = 128;

/// Where each sequence's slots start.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Slots {
    /// The slots of one sequence. In a packed batch it is 1: the room for a last block that is not full.
    pub step: u32,
}

impl Slots {
    /// The slots of a batch, and how many there are. `keys` are those of one sequence, or of all if they are packed.
    pub fn new(batch: usize, keys: usize, is_packed: bool, block_keys: usize) -> (Self, usize) {
        let (step, shared) = if is_packed { (1, keys / block_keys) } else { (keys.div_ceil(block_keys), 0) };
        (Self { step: step as u32 }, batch * step + shared)
    }

    /// The slot of a sequence's first block. A sequence without keys gets -1, where TMA reads zeros.
    #[inline]
    pub(crate) fn first(self, sequence: &Sequence, block_keys: u32) -> u32 {
        let first = divide(sequence.first_key, block_keys).0 + sequence.batch * self.step;
        core::hint::select_unpredictable(sequence.keys == 0, u32::MAX, first)
    }
}

/// The parameters of the kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Its queries are the keys, and its tiles their blocks, of a multiple of 16. The grid has a CTA for each tile.
    pub schedule: Schedule,
    pub v: Tensor,
    /// Its batch axis counts slots, and its rows are the columns of V.
    pub transposed: Tensor,
    pub slots: Slots,
    pub value_dim: u32,
}

entry!(transpose_e4m3(Params) = kernel;
    family: Family::Sm90, threads: THREADS, min_blocks: 4, shared_bytes: 0, purpose: Purpose::Product);

/// # Safety
/// The values and the offsets are readable, the slots writable, and both tensors aligned.
#[inline]
unsafe fn kernel(Params { schedule, v, transposed, slots, value_dim }: &Params, _: u64) {
    arch::allow_next_grid();
    let Some(tile) = schedule.tile(arch::block_idx()) else { return };
    let (sequence, block_keys) = (&tile.sequence, schedule.tile_tokens);
    if sequence.keys == 0 {
        return;
    }
    let slot = slots.first(sequence, block_keys) + divide(tile.token, block_keys).0;
    let mut column = arch::thread_idx() / 8 * 8;
    while column < *value_dim {
        let mut first = arch::thread_idx() % 8 * 16;
        while first < block_keys {
            let rows: [_; 16] = from_fn(|place| {
                let key = tile.token + first + joined_order(place) as u32;
                let row = v.row(sequence.cache_row, sequence.first_key + key, tile.kv_head);
                arch::load_global_x2(row + column as u64, key < sequence.keys)
            });
            for half in 0..2 {
                let squares: [_; 4] = from_fn(|word| transpose_bytes(from_fn(|i| rows[4 * word + i][half])));
                for i in 0..4 {
                    let row = transposed.row(slot, column + (4 * half + i) as u32, tile.kv_head);
                    arch::store_global_x4(row + first as u64, squares.map(|square| square[i]), true);
                }
            }
            first += 128;
        }
        column += THREADS;
    }
}

/// Byte `j` of word `i` becomes byte `i` of word `j`.
#[inline]
fn transpose_bytes([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let [upper, lower] =
        [(a, b), (c, d)].map(|(even, odd)| [0x5140, 0x7362].map(|picks| arch::permute(even, odd, picks)));
    from_fn(|j| arch::permute(upper[j / 2], lower[j / 2], [0x5410, 0x7632][j % 2]))
}
