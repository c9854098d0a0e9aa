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
/// The words of a pattern whose loads are under way together.
const WORDS_AT_ONCE: usize = 16;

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
    let (words_log2, first_query, first_key) = (map.side_log2 - 5, row << map.side_log2, column << map.side_log2);
    let words = map.pattern_rows << words_log2;
    let (mut all, mut some, mut first) = (u32::MAX, 0, 0);
    while first < words {
        // Rows past the end repeat the last one.
        let seen: [bool; WORDS_AT_ONCE] = core::array::from_fn(|i| {
            let word = (first + i as u32).min(words - 1);
            let (query, key) =
                (first_query + (word >> words_log2), first_key + 32 * (word % (1 << words_log2)) + lane());
            let row = booleans.rows.row(batch, query.min(booleans.queries - 1), head);
            (arch::load_global_u8(row + key.min(booleans.keys - 1) as u64 * booleans.step) != 0) & (key < booleans.keys)
        });
        let mut own = 0;
        for i in 0..WORDS_AT_ONCE {
            let bits = arch::ballot(seen[i]);
            (all, some, own) = (all & bits, some | bits, if lane() == i as u32 { bits } else { own });
        }
        let is_mine = (lane() < WORDS_AT_ONCE as u32) & (first + lane() < words);
        arch::store_global(map.word(number, 0, 0) + 4 * (first + lane()) as u64, own, is_mine);
        first += WORDS_AT_ONCE as u32;
    }
    let cell = match (some, all) {
        (0, _) => BlockMap::HIDDEN,
        (_, u32::MAX) => BlockMap::FULL,
        _ => number as i32,
    };
    arch::store_global(map.cell(batch, head, row, column), cell as u32, lane() == 0);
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
