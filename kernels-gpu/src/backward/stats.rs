//! What the passes need to know of each query: in the workspace, and for a streamed block in shared memory.

use crate::arch;
use crate::score::ScoreMod;
use crate::tensor::Tensor;
use crate::tile::{Extent, column};
use crate::work::WorkTile;

/// The size of a [`RowStats`] in the workspace.
pub const BYTES: u64 = 16;

/// Whether f32 holds an LSE less well than to 2^-13, so that a fused multiply and subtract would not cancel it.
#[inline]
pub(crate) fn is_extreme(lse: f32) -> bool {
    lse.abs() > 1024.0
}

/// [`rows`](super::rows) writes it, and the pass over queries refines it for the passes over keys.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RowStats {
    /// Minus the LSE in powers of two, `rest` included. It is -inf where the LSE is, so that every probability is 0.
    /// An extreme LSE is left out, and subtracted from the logits beforehand.
    pub shift: f32,
    /// `dO . O`, less the LSE's gradient.
    pub delta: f32,
    /// The LSE as given, or +inf.
    pub lse: f32,
    /// The logarithm to base 2 of the probabilities' sum under that LSE.
    pub rest: f32,
}

impl RowStats {
    /// Zeros, unless it `exists`.
    ///
    /// # Safety
    /// If it exists, an earlier kernel has written it.
    #[inline]
    pub(crate) unsafe fn load(address: u64, exists: bool) -> Self {
        let [shift, delta, lse, rest] = arch::load_global_x4(address, exists).map(f32::from_bits);
        Self { shift, delta, lse, rest }
    }

    /// That of query `token + skip`, which a tile of keys streams, or zeros past the sequence's end.
    ///
    /// # Safety
    /// `stats` holds that sequence and head.
    #[inline]
    pub(crate) unsafe fn of_streamed(
        stats: &Tensor,
        WorkTile { sequence, .. }: &WorkTile,
        head: u32,
        token: u32,
        skip: u32,
    ) -> Self {
        Self::load(
            stats.row(sequence.batch, sequence.first_key + token, head) + BYTES * skip as u64,
            token + skip < sequence.keys,
        )
    }

    /// The probability of its head's sink.
    ///
    /// # Safety
    /// The sinks, if any, are readable.
    #[inline]
    pub(crate) unsafe fn sink_probability(&self, score_mod: &ScoreMod, head: u32) -> f32 {
        score_mod.sink_probability(head, self.lse) * arch::exp2(-self.rest)
    }

    /// # Safety
    /// The address is writable if it is `wanted`.
    #[inline]
    pub(crate) unsafe fn store(self, address: u64, wanted: bool) {
        arch::store_global_x4(address, [self.shift, self.delta, self.lse, self.rest].map(f32::to_bits), wanted);
    }
}

/// A part of a [`RowStats`], by its place.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Shift,
    Delta,
    Lse,
}

/// The notes of a block of queries, field by field, ordered so that one load gives a lane the numbers of its columns
/// in two fragments.
#[derive(Clone, Copy)]
pub(crate) struct BlockStats(pub u32);

impl BlockStats {
    /// A multiple of 1024, so that tiles may follow.
    pub const fn bytes<W: Extent>() -> u32 {
        (W::N as u32 * BYTES as u32).next_multiple_of(1024)
    }

    /// # Safety
    /// Nothing else is using the place of query `index + skip`. `skip` is a multiple of 16.
    #[inline]
    pub unsafe fn store<W: Extent>(self, index: u32, skip: u32, row_stats: RowStats) {
        let place = self.0 + 4 * (index / 16 * 16 + index % 8 / 2 * 4 + index % 16 / 8 * 2 + index % 2);
        for (field, number) in [row_stats.shift, row_stats.delta, row_stats.lse].into_iter().enumerate() {
            arch::store_shared(
                place + 4 * skip + (4 * W::N * field) as u32,
                number.to_bits(),
                index + skip < W::N as u32,
            );
        }
    }

    /// One field of this lane's columns in fragments `2 * pair` and `2 * pair + 1`.
    ///
    /// # Safety
    /// A barrier orders this after the stores.
    #[inline]
    pub unsafe fn load<W: Extent>(self, field: Field, pair: usize) -> [f32; 4] {
        arch::load_shared_x4(self.0 + 8 * column() + (4 * W::N * field as usize + 64 * pair) as u32).map(f32::from_bits)
    }
}
