//! The gradient of the bias: dS from a [panel](super::panel), summed over all that shares a number of the bias.
//!
//! One kernel adds up squares of the panel. If the bias is broadcast only over the batch or the heads, and a panel holds
//! all that shares it, that is the gradient. Otherwise it adds them to *sums* in f32, which a second kernel folds into
//! the gradient. Both add in a fixed order.

use super::panel::Panel;
use crate::arch;
use crate::divisor::divide;
use crate::kernel::Kernel;
use crate::tensor::Tensor;
use crate::tile::{Accumulator, Bf16, Element, F16, N, Operand, any, column, lane, warp};

pub const WARPS: u32 = 4;
pub const THREADS: u32 = 32 * WARPS;
/// A warp takes two squares at a time.
pub const STRIP_KEYS: u32 = 32;
/// A query's row of a warp's staging area. Its length keeps the lanes' stores in different banks.
const STAGED_ROW_BYTES: u32 = 4 * (STRIP_KEYS + 4);

/// A (batch, heads, queries, keys) tensor that is written, whose keys are adjacent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Target {
    pub rows: Tensor,
    pub extents: [u32; 4],
    /// 1 if it holds f32, and 0 if the queries' type.
    pub is_f32: u32,
}

/// The parameters of the kernel that adds up squares. It has `key_groups` CTAs for each 16 queries of the target.
///
/// Along each axis, index `i` of the scores goes to `i % extent` of the target. If the target has fewer queries or keys
/// than the scores, it has 16 or [`STRIP_KEYS`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SumParams {
    pub panel: Panel,
    /// The heads that it holds, and its rows of each.
    pub heads: u32,
    pub rows: [u32; 2],
    /// Those of the scores.
    pub extents: [u32; 4],
    pub target: Target,
    /// 1 if the target is the sums, to which it adds.
    pub accumulates: u32,
    /// 1 for a relative bias. Each run of 16 queries then has its keys 16 further to the right than the next run, so
    /// that the squares of a diagonal meet.
    pub skew: u32,
    pub factor: f32,
    pub key_groups: u32,
}

/// The parameters of the kernel that folds the sums.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct FoldParams {
    /// Along each axis, the gradient has as many or 1.
    pub sums: Target,
    pub gradient: Target,
    /// The numbers of the gradient.
    pub count: u64,
    /// 1 if a CTA adds up each of them, and 0 if a thread does.
    pub is_cooperative: u32,
    /// For a relative bias: 1, and the entry that has the sums' first key in their first row.
    pub skew: u32,
    pub origin: i32,
}

small_kernel!(sum_ds_f16(SumParams) = sum::<F16>; threads: THREADS, min_blocks: 7, shared_bytes: WARPS * 16 * STAGED_ROW_BYTES);
small_kernel!(sum_ds_bf16(SumParams) = sum::<Bf16>; threads: THREADS, min_blocks: 7, shared_bytes: WARPS * 16 * STAGED_ROW_BYTES);
small_kernel!(fold_dbias_f16(FoldParams) = fold::<F16>; threads: THREADS, min_blocks: 8, shared_bytes: 4 * WARPS);
small_kernel!(fold_dbias_bf16(FoldParams) = fold::<Bf16>; threads: THREADS, min_blocks: 8, shared_bytes: 4 * WARPS);

/// The sum for f16 and for bf16, then the fold for each.
pub static KERNELS: [Kernel; 4] =
    [sum_ds_f16::KERNEL, sum_ds_bf16::KERNEL, fold_dbias_f16::KERNEL, fold_dbias_bf16::KERNEL];

/// 16 keys by 16 queries.
type Square = Accumulator<N<16>>;

/// # Safety
/// An earlier kernel has filled the panel, and the target is writable.
#[inline]
unsafe fn sum<E: Element>(params: &SumParams, _: u64) {
    let [batches, heads, queries, keys] = params.target.extents;
    let (number, run) = divide(arch::block_idx(), queries.div_ceil(16));
    let (slice, group) = divide(number, params.key_groups);
    let (batch, head) = divide(slice, heads);
    let mut is_touched = false;
    params.for_each_head([batch, head], [batches, heads], |_| is_touched = true);

    let mut strip = group * WARPS + warp();
    while any(is_touched & (strip * STRIP_KEYS < keys)) {
        let (squares, is_held) = params.add_up::<E>([batch, head], run, strip);
        if is_held {
            params.write::<E>(&squares, [batch, head, 16 * run, strip * STRIP_KEYS]);
        }
        strip += params.key_groups * WARPS;
    }
}

impl SumParams {
    /// Calls `visit(place in the panel)` for those of the panel's heads that go to the `first` in the target.
    #[inline(always)]
    fn for_each_head(&self, first: [u32; 2], steps: [u32; 2], mut visit: impl FnMut(u32)) {
        let mut head = first[1];
        while head < self.extents[1] {
            let [own, next] = [0, 1].map(|batch| self.panel.head_number(batch, head, true));
            let mut batch = first[0];
            while batch < self.extents[0] {
                let place = self.panel.place_of_head(own + batch * (next - own));
                if place < self.heads {
                    visit(place);
                }
                batch += steps[0];
            }
            head += steps[1];
        }
    }

    /// The sums for one `run` of 16 queries and one `strip` of keys of the target, and whether the panel's rows have a
    /// part in them.
    #[inline]
    unsafe fn add_up<E: Element>(&self, first: [u32; 2], run: u32, strip: u32) -> ([Square; 2], bool) {
        let [batches, heads, queries, keys] = self.target.extents;
        let (runs, period) = (self.extents[2].div_ceil(16), keys.next_multiple_of(STRIP_KEYS) / 16);
        let (mut sums, mut is_held, mut square) = ([Square::zero(); 2], false, run);
        while square < runs {
            let mut row = (2 * strip) as i32 - (self.skew * (runs - 1 - square)) as i32;
            while row < self.rows[1] as i32 {
                let is_there = [row, row + 1].map(|row| (self.rows[0] as i32..self.rows[1] as i32).contains(&row));
                if is_there[0] | is_there[1] {
                    is_held = true;
                    let rows = [row, row + 1].map(|row| self.panel.first_row(row.max(0) as u32));
                    self.for_each_head(first, [batches, heads], |place| {
                        let words = [0, 1].map(|i| {
                            let (address, has_square) = self.panel.locate(self.panel.of_head(rows[i], place), square);
                            arch::load_global_x4(address, is_there[i] & has_square)
                        });
                        for i in 0..2 {
                            let mut ds = Operand::<E, N<16>>::from_steps(|_| words[i]).widen();
                            sums[i].update(|sum, row, offset| sum + *ds.entry_mut(row, offset));
                        }
                    });
                }
                row += period as i32;
            }
            square += queries.div_ceil(16);
        }
        (sums, is_held)
    }

    /// Writes two squares at a `corner` of the target. They pass through shared memory, so that each store is of one
    /// query's adjacent keys.
    #[inline]
    unsafe fn write<E: Element>(&self, squares: &[Square; 2], [batch, head, query, key]: [u32; 4]) {
        let staged = arch::shared_base() + warp() * 16 * STAGED_ROW_BYTES;
        for i in 0..2 {
            { squares[i] }.update(|sum, row, offset| {
                let key = (16 * i + 8 * row) as u32 + lane() / 4;
                arch::store_shared(
                    staged + (column() + offset as u32) * STAGED_ROW_BYTES + 4 * key,
                    sum.to_bits(),
                    true,
                );
                sum
            });
        }
        arch::sync_warp();
        for row in 0..16 {
            let index = [batch, head, query + row, key + lane()];
            let exists = (index[2] < self.target.extents[2]) & (index[3] < self.target.extents[3]);
            let before = arch::load_global_or(self.target.address(index), exists & (self.accumulates != 0), 0);
            let sum = f32::from_bits(arch::load_shared(staged + row * STAGED_ROW_BYTES + 4 * lane()));
            self.target.store::<E>(index, arch::fma(sum, self.factor, f32::from_bits(before)), exists);
        }
        arch::sync_warp();
    }
}

impl Target {
    #[inline]
    fn address(&self, [batch, head, query, key]: [u32; 4]) -> u64 {
        self.rows.row(batch, query, head) + ((2 * key as u64) << self.is_f32)
    }

    #[inline]
    unsafe fn store<E: Element>(&self, index: [u32; 4], number: f32, wanted: bool) {
        arch::store_global(self.address(index), number.to_bits(), wanted & (self.is_f32 != 0));
        arch::store_global_u16(self.address(index), E::pack(number, 0.0), wanted & (self.is_f32 == 0));
    }
}

/// # Safety
/// The sums are complete, and the gradient is writable.
#[inline]
unsafe fn fold<E: Element>(params @ FoldParams { sums, gradient, .. }: &FoldParams, _: u64) {
    let (own, team) = if params.is_cooperative != 0 { (arch::thread_idx(), THREADS) } else { (0, 1) };
    let number = (arch::block_idx() as u64 * THREADS as u64 + arch::thread_idx() as u64) / team as u64;
    let (mut index, mut rest) = ([0; 4], number.min(params.count - 1));
    for axis in [3, 2, 1, 0] {
        let extent = gradient.extents[axis].max(1) as u64;
        (index[axis], rest) = ((rest % extent) as u32, rest / extent);
    }
    let span = |axis: usize| if gradient.extents[axis] == 1 { sums.extents[axis] } else { 1 };

    // The team shares out the keys if there are many to a row, and otherwise the rows.
    let is_end = (index[3] == 0) | (index[3] + 1 == gradient.extents[3]);
    let by_keys = if params.skew != 0 { is_end } else { gradient.extents[3] == 1 };
    let ([mut line, first_key], [line_step, key_step]) =
        if by_keys { ([0, own], [1, team]) } else { ([own, 0], [team, 1]) };
    let mut total = 0.0;
    while line < span(0) * span(1) * span(2) {
        let (slice, query) = divide(line, span(2));
        let (batch, head) = divide(slice, span(1));
        let [start, end] = params.keys(index[3], query);
        let mut key = start + first_key;
        while key < end {
            let address = sums.address([index[0] + batch, index[1] + head, index[2] + query, key]);
            (total, key) = (total + f32::from_bits(arch::load_global(address)), key + key_step);
        }
        line += line_step;
    }
    arch::sync_warp();
    if params.is_cooperative != 0 {
        total = super::preprocess::sum_over_cta(total, WARPS);
    }
    gradient.store::<E>(index, total, (own == 0) & (number < params.count));
}

impl FoldParams {
    /// The keys of one `query` of the sums that go to an `entry` of a row of the gradient.
    #[inline]
    fn keys(&self, entry: u32, query: u32) -> [u32; 2] {
        let (keys, key) = (self.sums.extents[3], entry as i64 + (self.skew * query) as i64 - self.origin as i64);
        let within = |key: i64| key.max(0).min(keys as i64) as u32;
        [
            if entry == 0 { 0 } else { within(key) },
            if entry + 1 == self.gradient.extents[3] { keys } else { within(key + 1) },
        ]
    }
}
