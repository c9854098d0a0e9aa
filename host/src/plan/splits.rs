//! Split-KV in Hopper's main kernel, for tiles that are too few for the device but have too many rows for decoding.

use super::{decode, kernel, schedule, tiles};
use crate::problem::{Limits, Problem};
use crate::{Arch, Softmax};
use ferroflash_kernels::params::{Schedule, TileSplits};
use ferroflash_kernels::variants::Variant;

/// The rows of a tile, and the widest heads, of the kernels that split.
const ROWS: usize = 128;
const WIDEST: usize = 128;
/// With fewer keys than this, merging takes what splitting gains.
const MANY_KEYS: usize = 2048;
/// One warp merges a fragment's splits one after another, so more are slower. Fewer tiles are left to decoding.
const MOST: u32 = 16;
/// The fewest blocks of keys in a split.
const SHORTEST: u32 = 4;

/// Whether a call should run on a kernel that splits.
pub(super) fn pay(problem: &Problem, limits: &Limits) -> bool {
    let Problem { sizes, options, .. } = problem;
    let has_kernel = limits.compute_capability == (9, 0)
        && options.arch != Arch::Sm80
        && options.softmax == Softmax::Auto
        && sizes.dtype.bytes() == 2
        && sizes.head_dim.max(sizes.value_dim) <= WIDEST
        && !(problem.is_wide() || problem.masking().is_custom() || kernel::wants_gathering(problem))
        && problem.dropout.is_none();
    // A packed sequence without a cache gets the same bits beside any others.
    let is_allowed =
        options.splits.is_none() && !options.batch_invariant && (problem.offsets.is_none() || problem.cache.is_some());
    if !has_kernel || !is_allowed || sizes.seqlen_k < MANY_KEYS {
        return false;
    }
    decode::mean_queries(problem).saturating_mul(sizes.heads / sizes.kv_heads) >= ROWS
        && (2..=MOST.into()).contains(&filling(problem, limits))
}

/// The splits of each tile that fill the device. The CTAs of a packed batch's empty slots end at once, and do not count.
fn filling(problem @ Problem { sizes, .. }: &Problem, limits: &Limits) -> u128 {
    let pack_log2 = tiles::pack_log2(problem, ROWS);
    let (tokens, batch, tile_tokens) = (sizes.seqlen_q as u128, sizes.batch as u128, (ROWS >> pack_log2) as u128);
    let along_length = match problem.offsets {
        Some(_) => (tokens + batch * (tile_tokens - 1)) / tile_tokens,
        None => batch * tokens.div_ceil(tile_tokens),
    };
    u128::from(limits.multiprocessors) / (along_length * schedule::sequence_pairs(problem, pack_log2) as u128).max(1)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Splits {
    /// Without its addresses.
    shape: TileSplits,
    tiles: u32,
    warps: u32,
    room_bytes: u64,
}

impl Splits {
    /// Those of a `schedule`, if the `variant` splits.
    pub fn new(problem: &Problem, limits: &Limits, variant: &Variant, schedule: &Schedule) -> Option<Self> {
        variant.splits.then(|| {
            let (most, shortest) = match problem.options.overrides.parts {
                Some([_, lengths]) => (lengths, 1),
                None => (filling(problem, limits) as u32, SHORTEST),
            };
            let shape = TileSplits { most: most.clamp(1, MOST), shortest, ..TileSplits::default() };
            Self { shape, tiles: schedule.tiles(), warps: variant.warps, room_bytes: TileSplits::room_bytes(variant) }
        })
    }

    pub fn grid(&self) -> u32 {
        self.tiles * self.shape.most
    }

    /// The workspace that must be zeroed.
    pub fn counter_bytes(&self) -> u64 {
        u64::from(self.tiles) * u64::from(self.warps) * TileSplits::COUNTER_BYTES
    }

    /// The workspace for the partial results.
    pub fn room_bytes(&self) -> u64 {
        u64::from(self.grid()) * u64::from(self.warps) * self.room_bytes
    }

    /// With the `counters` at this address, and the partial results after them.
    pub fn params(&self, counters: u64) -> TileSplits {
        TileSplits { counters, rooms: counters + self.counter_bytes(), ..self.shape }
    }
}
