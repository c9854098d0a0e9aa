//! The kernels that make a [`BlockMap`] of a boolean mask or of a block mask's lists, and lists of a map.
//!
//! Each warp takes one cell, or one row of cells.

use crate::arch;
use crate::divisor::divide;
use crate::kernel::Kernel;
use crate::mask::BlockMap;
use crate::tensor::Tensor;
use crate::tile::{any, lane, warp};

pub const WARPS: u32 = 8;

/// The parameters of all three.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Params {
    /// Made of booleans, it has a pattern for each cell, in their order.
    pub map: BlockMap,
    /// Its batch, heads and rows. With its width, their product is under 2^31.
    pub extents: [u32; 3],
    pub booleans: Booleans,
    pub lists: Lists,
}

/// A byte for each score, which is 0 if that is hidden.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Booleans {
    pub rows: Tensor,
    /// The bytes from one key to the next.
    pub step: u64,
    /// Neither is 0.
    pub queries: u32,
    pub keys: u32,
}

/// A block mask as callers have it, with a list for each row of cells. They may hold any numbers.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Lists {
    pub counts: Tensor,
    /// Each entry's cell.
    pub indices: Tensor,
    /// Each entry's pattern, or [`BlockMap::FULL`]. Its address is 0 if all are full.
    pub patterns: Tensor,
    /// The room in a list.
    pub capacity: u32,
    /// The patterns that there are.
    pub pattern_count: u32,
}

small_kernel!(map_of_booleans(Params) = from_booleans; threads: 32 * WARPS, min_blocks: 4);
small_kernel!(map_of_lists(Params) = from_lists; threads: 32 * WARPS, min_blocks: 4);
small_kernel!(lists_of_map(Params) = to_lists; threads: 32 * WARPS, min_blocks: 4);

/// With a warp for each cell.
pub static FROM_BOOLEANS: Kernel = map_of_booleans::KERNEL;
/// With a warp for each row of cells.
pub static FROM_LISTS: Kernel = map_of_lists::KERNEL;
/// Likewise. The lists have room for a whole row, and their patterns are the map's own cells.
pub static TO_LISTS: Kernel = lists_of_map::KERNEL;

impl Params {
    /// The batch, the head and the row of the `index`th row of cells, if there is one.
    #[inline]
    fn row(&self, index: u32) -> Option<[u32; 3]> {
        let (slice, row) = divide(index, self.extents[2]);
        let (batch, head) = divide(slice, self.extents[1]);
        (batch < self.extents[0]).then_some([batch, head, row])
    }
}

/// # Safety
/// The warp is converged.
#[inline]
unsafe fn warp_of_grid() -> u32 {
    arch::block_idx() * WARPS + warp()
}

/// # Safety
/// The booleans are readable, and the map and its patterns writable.
#[inline]
unsafe fn from_booleans(params @ Params { map, booleans, .. }: &Params, _: u64) {
    let number = warp_of_grid();
    let (index, column) = divide(number, map.width);
    let Some([batch, head, row]) = params.row(index) else { return };
    let corner = [batch, head, row << map.side_log2, column << map.side_log2];
    let Tensor { address, batch_stride, row_stride, head_stride } = booleans.rows;
    let is_aligned = (address | batch_stride | row_stride | head_stride).is_multiple_of(16) & (booleans.step == 1);
    let words = match is_aligned & (corner[3] + (1 << map.side_log2) <= booleans.keys) {
        true => params.write_pattern::<128>(number, |first| params.pack_vectors(corner, first)),
        false => params.write_pattern::<16>(number, |first| [params.pack_bytes(corner, first), 0, 0, 0]),
    };
    let [some, all] = [any(words[0] != 0), !any(words[1] != u32::MAX)];
    let cell = match (some, all) {
        (false, _) => BlockMap::HIDDEN,
        (_, true) => BlockMap::FULL,
        _ => number as i32,
    };
    arch::store_global(map.cell(batch, head, row, column), cell as u32, lane() == 0);
}

/// Each method needs a converged warp, under the contract of [`from_booleans`]. A cell's `corner` is its batch, head,
/// first query and first key.
impl Params {
    /// Stores the pattern of a cell, and returns the union and the intersection of this lane's words. `pack(first)` gives
    /// the next `WORDS`, of which a lane has every 32nd.
    #[inline(always)]
    unsafe fn write_pattern<const WORDS: u32>(&self, cell: u32, pack: impl Fn(u32) -> [u32; 4]) -> [u32; 2] {
        let (mut some, mut all, mut first) = (0, u32::MAX, 0);
        while first < self.words() {
            let packed = pack(first);
            for i in 0..WORDS.div_ceil(32) as usize {
                let (word, bits) = (first + 32 * i as u32 + lane(), packed[i]);
                let is_mine = (lane() < WORDS) & (word < self.words());
                arch::store_global(self.map.word(cell, 0, 0) + 4 * word as u64, bits, is_mine);
                (some, all) = if is_mine { (some | bits, all & bits) } else { (some, all) };
            }
            first += WORDS;
        }
        [some, all]
    }

    /// Those of a pattern.
    #[inline]
    fn words(&self) -> u32 {
        self.map.pattern_rows << (self.map.side_log2 - 5)
    }

    /// The address of a word's row, and its first key. Rows past the end repeat the last one.
    #[inline]
    fn locate(&self, [batch, head, query, key]: [u32; 4], word: u32) -> (u64, u32) {
        let (word, words_log2) = (word.min(self.words() - 1), self.map.side_log2 - 5);
        let query = (query + (word >> words_log2)).min(self.booleans.queries - 1);
        (self.booleans.rows.row(batch, query, head), key + 32 * (word % (1 << words_log2)))
    }

    /// 128 words, from aligned rows that have all the cell's keys.
    #[inline(always)]
    unsafe fn pack_vectors(&self, corner: [u32; 4], first: u32) -> [u32; 4] {
        let mut bytes = [[[0; 4]; 2]; 4];
        for i in 0..4 {
            let (row, key) = self.locate(corner, first + 32 * i as u32 + lane());
            bytes[i] = [0, 16].map(|offset| arch::load_global_x4(row + (key + offset) as u64, true));
        }
        let top_bits = |x: u32| (((x & 0x7f7f_7f7f) + 0x7f7f_7f7f) | x) & 0x8080_8080;
        let nibble = |x: u32| (top_bits(x) >> 7).wrapping_mul(0x1020_4080) >> 28;
        let mut words = [0; 4];
        for i in 0..32 {
            words[i / 8] |= nibble(bytes[i / 8][i / 4 % 2][i % 4]) << (4 * (i % 8));
        }
        words
    }

    /// 16 words, from any layout.
    #[inline(always)]
    unsafe fn pack_bytes(&self, corner: [u32; 4], first: u32) -> u32 {
        let Booleans { keys, step, .. } = self.booleans;
        let mut seen = [false; 16];
        for i in 0..16 {
            let (row, key) = self.locate(corner, first + i as u32);
            let byte = arch::load_global_u8(row + (key + lane()).min(keys - 1) as u64 * step);
            seen[i] = (byte != 0) & (key + lane() < keys);
        }
        (0..16).fold(0, |own, i| core::hint::select_unpredictable(lane() == i as u32, arch::ballot(seen[i]), own))
    }
}

/// Leaves out the entries that name no cell or no pattern.
///
/// # Safety
/// The lists are readable, and the map's cells writable.
#[inline]
unsafe fn from_lists(params @ Params { map, lists, .. }: &Params, _: u64) {
    let Some([batch, head, row]) = params.row(warp_of_grid()) else { return };
    let count = (arch::load_global(lists.counts.row(batch, row, head)) as i32).max(0).min(lists.capacity as i32) as u32;
    for_each_place(map.width, |column| {
        arch::store_global(map.cell(batch, head, row, column), BlockMap::HIDDEN as u32, column < map.width)
    });
    arch::sync_warp();
    for_each_place(count, |place| {
        let entry = |list: &Tensor, otherwise: i32| {
            let is_there = (place < count) & (list.address != 0);
            arch::load_global_or(list.row(batch, row, head) + 4 * place as u64, is_there, otherwise as u32)
        };
        let (column, pattern) = (entry(&lists.indices, -1), entry(&lists.patterns, BlockMap::FULL));
        let is_valid = (column < map.width) & (pattern.wrapping_add(1) <= lists.pattern_count);
        arch::store_global(map.cell(batch, head, row, column), pattern, is_valid);
    });
}

/// # Safety
/// The lists are writable.
#[inline]
unsafe fn to_lists(params @ Params { map, lists, .. }: &Params, _: u64) {
    let Some([batch, head, row]) = params.row(warp_of_grid()) else { return };
    let store = |place: u32, column: u32, pattern: u32, wanted: bool| {
        for (list, number) in [(&lists.indices, column), (&lists.patterns, pattern)] {
            arch::store_global(list.row(batch, row, head) + 4 * place as u64, number, wanted);
        }
    };
    let mut count = 0;
    for_each_place(map.width, |column| {
        let cell =
            arch::load_global_or(map.cell(batch, head, row, column), column < map.width, BlockMap::HIDDEN as u32);
        let is_listed = cell != BlockMap::HIDDEN as u32;
        let listed = arch::ballot(is_listed);
        // What is left after the last entry is tidied first.
        store(column, 0, BlockMap::FULL as u32, column < map.width);
        arch::sync_warp();
        store(count + (listed & ((1 << lane()) - 1)).count_ones(), column, cell, is_listed);
        count += listed.count_ones();
    });
    arch::store_global(lists.counts.row(batch, row, head), count, lane() == 0);
}

/// Calls `work(place)` in the whole warp, with 32 places at a time until `count` have had their turn.
#[inline]
unsafe fn for_each_place(count: u32, mut work: impl FnMut(u32)) {
    let mut first = 0;
    while any(first < count) {
        work(first + lane());
        first += 32;
    }
}
