//! Which keys a query sees, which blocks of keys a tile visits, and which of those need masking.

mod blocks;
mod custom;
mod lists;
mod map;
mod values;
mod visible;
mod window;

pub(crate) use blocks::KeyBlocks;
pub use custom::CustomMask;
pub use lists::BlockLists;
pub(crate) use lists::Entry;
pub use map::BlockMap;
pub(crate) use window::KeyRange;
pub use window::Window;

use crate::arch;
use crate::tile::{Accumulator, Extent, column, uniform};
use crate::work::{Rows, SharedRows};
use core::hint::select_unpredictable;
use visible::Visible;

/// A block as one fragment's rows meet it.
#[derive(Clone, Copy)]
pub(crate) struct Visit {
    /// Its first key.
    pub start: u32,
    /// Under a custom mask: not 0 if some of the fragment's scores are hidden, and which are not.
    is_partial: u32,
    visible: Visible,
}

impl Visit {
    /// All that a window needs to know. Under a custom mask it is a full block.
    #[inline]
    pub fn at(start: u32) -> Self {
        Self { start, is_partial: 0, visible: Visible::all(false) }
    }

    /// `look_up` runs only if the block `may_be_partial`.
    #[inline(always)]
    unsafe fn of<W: Extent>(start: u32, may_be_partial: bool, all: Visible, look_up: impl FnOnce() -> Visible) -> Self {
        if !may_be_partial {
            return Self { start, is_partial: 0, visible: all };
        }
        let visible = look_up();
        Self { start, is_partial: arch::vote_any(!visible.all_and_any::<W>().0).into(), visible }
    }

    /// Whether a custom mask hides all of the fragment's scores.
    ///
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn is_hidden<W: Extent>(&self) -> bool {
        self.is_partial != 0 && !arch::vote_any(self.visible.all_and_any::<W>().1)
    }

    /// Whether it is a custom mask's partial block.
    #[inline]
    pub fn is_partial(&self) -> bool {
        self.is_partial != 0
    }
}

/// The mask of one fragment's rows. It holds only what every block of keys needs; partial blocks, which are rare,
/// load the rest again.
#[derive(Clone, Copy)]
pub(crate) struct Mask<'a> {
    window: Window,
    /// Whether there is one is known at compile time.
    pub custom: Option<&'a CustomMask>,
    pub rows: SharedRows,
    /// Whether this lane's two rows exist.
    pub exists: [bool; 2],
    /// What all 16 rows see.
    common: KeyRange,
    /// Whether that reaches the sequence's end.
    sees_end: bool,
    /// What any of them sees.
    pub union: KeyRange,
}

impl<'a> Mask<'a> {
    /// # Safety
    /// The tile stays in shared memory while the mask is in use.
    #[inline]
    pub unsafe fn new(window: &Window, custom: Option<&'a CustomMask>, shared_rows: SharedRows) -> Self {
        let rows = shared_rows.load();
        let (top, bottom) =
            (window.key_range(&rows.tile, rows.query(0).token), window.key_range(&rows.tile, rows.query(15).token));
        Self {
            window: *window,
            custom,
            rows: shared_rows,
            exists: rows.mine().map(|query| query.exists),
            common: KeyRange { first: bottom.first, last: top.last },
            sees_end: top.last + 1 == rows.tile.sequence.keys as i32,
            union: KeyRange { first: top.first, last: bottom.last },
        }
    }

    /// The same mask, worked out again from shared memory.
    ///
    /// # Safety
    /// As [`Self::new`].
    #[inline]
    pub unsafe fn reloaded(&self) -> Self {
        Self::new(&self.window, self.custom, self.rows)
    }

    /// The block of keys that an entry of a list names.
    ///
    /// # Safety
    /// As [`Self::new`]. The warp is converged, and a custom mask covers the rows.
    #[inline(always)]
    pub unsafe fn visit<W: Extent>(&self, entry: Entry) -> Visit {
        let entry = Entry(uniform(entry.0));
        self.visit_from::<W>(entry.block() * W::N as u32, entry.is_partial())
    }

    /// The keys from `start`, which are known to be all visible unless they `may_be_partial`.
    ///
    /// # Safety
    /// As [`Self::visit`].
    #[inline(always)]
    pub unsafe fn visit_from<W: Extent>(&self, start: u32, may_be_partial: bool) -> Visit {
        let Some(custom) = self.custom else { return Visit::at(start) };
        let look_up = || Visible::of_keys::<W>(custom, &self.rows.load(), start);
        Visit::of::<W>(start, may_be_partial, Visible::all(false), look_up)
    }

    /// As [`Self::visit`], where the rows are keys and the block holds the queries of a `head`.
    ///
    /// # Safety
    /// As [`Self::visit`].
    #[inline(always)]
    pub unsafe fn visit_queries<W: Extent>(&self, entry: Entry, head: impl FnOnce(&Rows) -> u32) -> Visit {
        let entry = Entry(uniform(entry.0));
        let start = entry.block() * W::N as u32;
        let Some(custom) = self.custom else { return Visit::at(start) };
        Visit::of::<W>(start, entry.is_partial(), Visible::all(true), || {
            let rows = &self.rows.load();
            Visible::of_queries::<W>(custom, rows, head(rows), start)
        })
    }

    /// Whether a block of keys is partial: some row does not see all of it. Other blocks are full.
    #[inline]
    pub fn is_partial<W: Extent>(&self, visit @ Visit { start, .. }: Visit) -> bool {
        if self.custom.is_some() {
            return visit.is_partial();
        }
        (start + W::N as u32 - 1) as i32 > self.common.last || (start as i32) < self.common.first
    }

    /// As [`Self::is_partial`], but places past the sequence's end need not count: their values are loaded as zeros.
    #[inline]
    pub fn hides_keys<W: Extent>(&self, visit: Visit, zero: u32) -> bool {
        if self.custom.is_some() {
            return visit.is_partial + zero != 0;
        }
        let start = visit.start + zero;
        !self.sees_end & ((start + W::N as u32 - 1) as i32 > self.common.last) | ((start as i32) < self.common.first)
    }

    /// Whether the window hides a block's last keys from some row. A list tells that only when the block comes.
    #[inline]
    pub fn is_at_right_edge<W: Extent>(&self, block: u32) -> bool {
        self.custom.is_none() && ((block + 1) * W::N as u32 - 1) as i32 > self.common.last
    }

    /// The highest block whose first keys the window hides from some row, or -1. With a list it is -1.
    #[inline]
    pub fn left_edge<W: Extent>(&self) -> i32 {
        if self.custom.is_some() { -1 } else { (self.common.first as u32).div_ceil(W::N as u32) as i32 - 1 }
    }

    /// Whether some row sees at most so many `keys` beyond the block from `start`, in the blocks that came before it.
    #[inline]
    pub fn follows_few_keys<W: Extent>(&self, start: u32, keys: u32) -> bool {
        self.common.last < (start + W::N as u32 + keys) as i32
    }

    /// Of which of this lane's rows that is true.
    ///
    /// # Safety
    /// As [`Self::new`].
    #[inline(always)]
    pub unsafe fn rows_after_few_keys<W: Extent>(&self, start: u32, keys: u32) -> [bool; 2] {
        if !self.follows_few_keys::<W>(start, keys) {
            return [false; 2];
        }
        self.window.key_ranges(&self.rows.load()).map(|range| range.last < (start + W::N as u32 + keys) as i32)
    }

    /// Whether the window lets any row from this fragment down to the one of `lowest` see a key of the block from
    /// `start`.
    #[inline]
    pub fn sees_any<W: Extent>(&self, lowest: &Self, start: u32) -> bool {
        (start as i32 <= lowest.union.last) & ((start + W::N as u32) as i32 > self.union.first)
    }

    /// Whether the block of keys from `start` lies so far from what all rows see that none sees any of it. That holds
    /// for most of the blocks that [`Self::sees_any`] denies, and takes no further registers.
    #[inline]
    pub fn is_far_from<W: Extent>(&self, start: u32) -> bool {
        // From one row to the next, a range's ends move by at most one key.
        (start as i32 - 15 > self.common.last) | ((start + W::N as u32 + 15) as i32 <= self.common.first)
    }

    /// Replaces the scores of hidden keys by `hidden`. It selects and never adds, so a NaN there has no effect.
    ///
    /// # Safety
    /// As [`Self::new`].
    #[inline(always)]
    pub unsafe fn apply<W: Extent>(&self, scores: &mut Accumulator<W>, visit: Visit, hidden: f32) {
        self.apply_to_part(scores, visit, 0, hidden)
    }

    /// As [`Self::apply`], and faster on wide blocks, but it takes every predicate: one instruction sets seven from a
    /// row's bits, where comparisons wait for each other.
    ///
    /// # Safety
    /// As [`Self::new`].
    #[inline(always)]
    pub unsafe fn apply_by_bits<W: Extent>(&self, scores: &mut Accumulator<W>, visit: Visit, hidden: f32) {
        const { assert!(W::N <= 128, "a row's bits are one word") };
        if self.custom.is_some() {
            self.apply(scores, visit, hidden);
        } else if self.is_partial::<W>(visit) {
            let ranges = self.window.key_ranges(&self.rows.load());
            for row in 0..2 {
                let visible = ranges[row].entries_from((visit.start + column()) as i32);
                for entry in 0..W::N / 4 {
                    let score = scores.entry_mut(row, entry / 2 * 8 + entry % 2);
                    *score = select_unpredictable(visible & 1 << entry != 0, *score, hidden);
                }
            }
        }
    }

    /// As [`Self::apply`], for the block's columns from `first` on.
    ///
    /// # Safety
    /// As [`Self::new`].
    #[inline(always)]
    pub unsafe fn apply_to_part<W: Extent>(
        &self,
        scores: &mut Accumulator<W>,
        visit: Visit,
        first: usize,
        hidden: f32,
    ) {
        if self.custom.is_some() {
            if visit.is_partial() {
                visit.visible.apply(scores, first, hidden);
            }
            return;
        }
        let start = visit.start + first as u32;
        if (start + W::N as u32 - 1) as i32 > self.common.last {
            let limit =
                self.window.key_ranges(&self.rows.load()).map(|key_range| key_range.last - (start + column()) as i32);
            scores.update(|score, row, offset| if offset as i32 > limit[row] { hidden } else { score });
        }
        if (start as i32) < self.common.first {
            let limit =
                self.window.key_ranges(&self.rows.load()).map(|key_range| key_range.first - (start + column()) as i32);
            scores.update(|score, row, offset| if (offset as i32) < limit[row] { hidden } else { score });
        }
    }
}
