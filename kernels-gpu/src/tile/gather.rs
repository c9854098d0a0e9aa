//! One warp fills a tile with `cp.async`, from rows that may lie anywhere and may be e4m3.
//!
//! Each lane copies 16 bytes of e4m3 to the first half of the place that they take in 16 bits, and later widens them
//! there. So that needs no further memory, and no barrier.

use super::{E4m3, Element, Extent, Shared, lane};
use crate::arch;
use crate::kernel::Family;

/// The most chunks that a lane widens at a time.
const CHUNKS_AT_ONCE: usize = 4;

/// Where up to 128 rows are: each lane knows one of every 32. An address of 0 stands for a row of zeros.
#[derive(Clone, Copy)]
pub struct RowAddresses {
    addresses: [u64; 4],
    lane: u32,
}

impl RowAddresses {
    /// Calls `address(i, row)` for this lane's `i`th row among `R`. Given a `lane` that the compilers cannot see through,
    /// the copies' addresses hold no registers outside them.
    #[inline(always)]
    pub fn new<R: Extent>(lane: u32, address: impl Fn(usize, u32) -> u64) -> Self {
        let mut addresses = [0; 4];
        for i in 0..R::N.div_ceil(32) {
            addresses[i] = address(i, (32 * i as u32 + lane) % R::N as u32);
        }
        Self { addresses, lane }
    }

    /// That of row `first + more`, where `more` does not reach the next multiple of 32.
    #[inline]
    unsafe fn of(&self, first: usize, more: u32) -> u64 {
        let own = self.addresses[first / 32];
        let [low, high] = [own as u32, (own >> 32) as u32].map(|half| arch::shuffle(half, first as u32 % 32 + more));
        u64::from(high) << 32 | u64::from(low)
    }
}

impl<E: Element, R: Extent, C: Extent> Shared<E, R, C> {
    /// Starts copying the first `columns` of the `rows`. The other columns become zeros.
    ///
    /// # Safety
    /// The warp is converged, and nothing else uses the tile. The rows are readable and aligned to 16 bytes.
    #[inline(always)]
    pub unsafe fn start_gathering(self, rows: &RowAddresses, columns: u32, is_e4m3: bool) {
        if is_e4m3 { self.start_copies::<1>(rows, columns) } else { self.start_copies::<2>(rows, columns) }
    }

    /// Ends [`Self::start_gathering`] of e4m3. A `zero` that the compilers cannot know keeps its loop from being unrolled.
    ///
    /// # Safety
    /// The same lanes call it, once they have waited for their copies.
    #[inline]
    pub unsafe fn widen(self, family: Family, zero: u32) {
        // A lane's chunks lie 8 rows apart.
        let (first, per_panel) = (self.chunk(0, lane() / 4, 2 * (lane() % 4)), R::N as u32 / 8);
        // The kernels with the widest tiles leave their loading warps the fewest registers.
        let at_once = (if C::N == 128 { CHUNKS_AT_ONCE } else { 2 }).min(1 << per_panel.trailing_zeros());
        let mut done = zero;
        while done < Self::PANELS * per_panel {
            let offset = |i: usize| self.row(done / per_panel, 8 * (done % per_panel + i as u32)) - self.row(0, 0);
            let mut chunks = [[0; 4]; CHUNKS_AT_ONCE];
            for i in 0..at_once {
                chunks[i] = arch::load_shared_x4(first + offset(i));
            }
            for i in 0..at_once {
                let [[a, b], [c, d], [e, f], [g, h]] = chunks[i].map(|word| E4m3::widen::<E>(word, family));
                arch::store_shared_x4(first + offset(i), [a, b, c, d]);
                arch::store_shared_x4((first ^ 16) + offset(i), [e, f, g, h]);
            }
            done += at_once as u32;
        }
    }

    /// From numbers of so many `BYTES`.
    #[inline(always)]
    unsafe fn start_copies<const BYTES: u32>(self, rows: &RowAddresses, columns: u32) {
        let (lane, row_lanes) = (rows.lane, 4 * BYTES);
        let (row, part) = (lane / row_lanes, lane % row_lanes);
        for pass in 0..R::N as u32 * row_lanes / 32 {
            let first = pass * 32 / row_lanes;
            let from = rows.of(first as usize, row);
            // The swizzle repeats every 8 rows.
            let to = self.part::<R>(first / 8 * 8);
            for panel in 0..Self::PANELS {
                let column = panel * Self::PANEL_COLUMNS + 16 / BYTES * part;
                arch::cp_async(
                    to.chunk(panel, first % 8 + row, 2 / BYTES * part),
                    from + (16 * part) as u64 + (BYTES * panel * Self::PANEL_COLUMNS) as u64,
                    (from != 0) & (column < columns),
                );
            }
        }
    }
}
