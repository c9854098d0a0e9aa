//! What the passes need to know of each query: in the workspace, and for a streamed block in shared memory.

use crate::arch::{self, Format};
use crate::score::ScoreMod;
use crate::tensor::Tensor;
use crate::tile::{Extent, Storage, column};
use crate::work::{Rows, WorkTile};
use core::f32::consts::LOG2_E;

/// The size of a [`RowStats`] in the workspace.
pub const BYTES: u64 = 16;

/// The size, in powers of two, from which an LSE is *extreme*: its rounding in f32 could keep a P of 1 from rounding to
/// 1. The limit is lower where no pass over queries `refines` the other rows.
pub const fn extreme_lse(format: Format, refines: bool) -> f32 {
    (if matches!(format, Format::F16) { 2048.0 } else { 16384.0 }) * if refines { 4.0 } else { 1.0 }
}

/// A pass over keys multiplies P by this, the format's next number after 1, and divides the gradients by it.
///
/// An LSE from a sum of rounded probabilities can be off by the rounding unit. A P of 1 that is so much too small would
/// round to the number below 1, where they lie twice as close. Around this one, it still rounds to the right number.
pub const fn gain(format: Format) -> f32 {
    1.0 + if matches!(format, Format::F16) { 1.0 / 1024.0 } else { 1.0 / 128.0 }
}

const fn log2_gain(format: Format) -> f32 {
    let x = gain(format) - 1.0;
    (x - x * x / 2.0 + x * x * x / 3.0) * LOG2_E
}

/// A query's row statistics. [`preprocess`](super::preprocess) writes them, and the pass over queries refines them for
/// the passes over keys. A key's P is `2^((logit - base) * log2(e) + shift)`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RowStats {
    /// `base` minus the LSE, in powers of two. It is -inf in a fully masked row, so that every P is 0.
    pub shift: f32,
    /// `dO . O`, less the LSE's gradient.
    pub delta: f32,
    /// 0, unless the LSE is extreme.
    pub base: f32,
    /// 1 if `base` is the row's largest logit so far, which the pass over queries raises as it goes. P then does not
    /// depend on how the forward pass rounded. Otherwise an extreme LSE is its own `base`.
    pub finds_max: u32,
}

impl RowStats {
    /// Zeros, unless it `exists`.
    ///
    /// # Safety
    /// If it exists, an earlier kernel has written it.
    #[inline]
    pub(crate) unsafe fn load(address: u64, exists: bool) -> Self {
        let [shift, delta, base, finds_max] = arch::load_global_x4(address, exists);
        let [shift, delta, base] = [shift, delta, base].map(f32::from_bits);
        Self { shift, delta, base, finds_max }
    }

    /// Those of this lane's two rows of a tile of queries.
    ///
    /// # Safety
    /// `stats` holds the rows.
    #[inline]
    pub(crate) unsafe fn of_rows(stats: &Tensor, rows: &Rows) -> [Self; 2] {
        rows.mine().map(|query| Self::load(rows.tile.query_address(stats, query), query.exists))
    }

    /// The address of those of a query that a tile of keys streams.
    #[inline]
    pub(crate) fn of_streamed(stats: &Tensor, WorkTile { sequence, .. }: &WorkTile, head: u32, token: u32) -> u64 {
        stats.row(sequence.batch, sequence.first_key + token, head)
    }

    /// The probability of its head's sink.
    ///
    /// # Safety
    /// The sinks, if any, are readable.
    #[inline]
    pub(crate) unsafe fn sink_probability(&self, score_mod: &ScoreMod, head: u32) -> f32 {
        if !score_mod.has_sinks() {
            return 0.0;
        }
        let excess = arch::min_nan(score_mod.sink(head), f32::MAX) - self.base;
        arch::exp2(arch::min_nan(arch::fma(excess, LOG2_E, self.shift), 0.0))
    }

    /// # Safety
    /// The address is writable if it is `wanted`.
    #[inline]
    pub(crate) unsafe fn store(self, address: u64, wanted: bool) {
        let [shift, delta, base] = [self.shift, self.delta, self.base].map(f32::to_bits);
        arch::store_global_x4(address, [shift, delta, base, self.finds_max], wanted);
    }
}

/// A part of a [`RowStats`], in their order.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    /// In a block, with the [`gain`].
    Shift,
    /// In a block, with its sign changed.
    Delta,
    Base,
}

/// The row statistics of a block of queries, field by field, ordered so that one load gives a lane the numbers of its
/// columns in two fragments.
#[derive(Clone, Copy)]
pub(crate) struct BlockStats(pub u32);

impl BlockStats {
    pub const fn least_bytes<W: Extent>() -> u32 {
        3 * 4 * W::N as u32
    }

    /// A multiple of 1024, so that tiles may follow.
    pub const fn bytes<W: Extent>() -> u32 {
        Self::least_bytes::<W>().next_multiple_of(1024)
    }

    /// Which query of the block has the place with this `index`.
    #[inline]
    pub fn query_at(index: u32) -> u32 {
        index / 16 * 16 + index % 4 / 2 * 8 + index % 16 / 4 * 2 + index % 2
    }

    /// Stores one field as it is in a [`RowStats`].
    ///
    /// # Safety
    /// Nothing else is using the place `index + skip`.
    #[inline]
    pub unsafe fn store<E: Storage, W: Extent>(self, field: Field, index: u32, skip: u32, number: f32) {
        let number = match field {
            Field::Shift => number + log2_gain(E::FORMAT),
            Field::Delta => -number,
            Field::Base => number,
        };
        let place = self.0 + 4 * index + 4 * skip + (4 * W::N * field as usize) as u32;
        arch::store_shared(place, number.to_bits(), index + skip < W::N as u32);
    }

    /// Those of this lane's columns.
    #[inline]
    pub fn of_lane(self) -> LaneStats {
        // Otherwise LLVM gives each load an address of its own to carry through the main loop.
        LaneStats(arch::opaque(self.0 + 8 * column()))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct LaneStats(u32);

impl LaneStats {
    /// One field of this lane's columns in fragments `2 * pair` and `2 * pair + 1`.
    ///
    /// # Safety
    /// A barrier orders this after the stores.
    #[inline]
    pub unsafe fn load<W: Extent>(self, field: Field, pair: usize) -> [f32; 4] {
        arch::load_shared_x4(self.0 + (4 * W::N * field as usize + 64 * pair) as u32).map(f32::from_bits)
    }

    /// Starts loading a field for the `first` so many pairs of fragments. Behind wgmma's reads, a load from shared
    /// memory takes long enough to stall a warp that asks only when it needs the numbers.
    ///
    /// # Safety
    /// As [`Self::load`].
    #[inline]
    pub unsafe fn preload<W: Extent>(self, field: Field, first: usize) -> Preloaded {
        Preloaded {
            first,
            numbers: core::array::from_fn(|pair| if pair < first { self.load::<W>(field, pair) } else { [0.0; 4] }),
        }
    }
}

/// What [`LaneStats::preload`] has loaded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Preloaded {
    first: usize,
    numbers: [[f32; 4]; 8],
}

impl Preloaded {
    #[inline]
    pub fn get(&self, pair: usize) -> Option<[f32; 4]> {
        if pair < self.first { Some(self.numbers[pair]) } else { None }
    }
}
