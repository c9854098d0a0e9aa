//! How a problem is cut into tiles of queries, and which CTA takes which tile.

pub(crate) mod queue;
mod varlen;

pub use varlen::Offsets;

use crate::arch;
use crate::counter::Counter;
use crate::divisor::divide;
use crate::tile::{any, lane, uniform};
use crate::work::{Cache, Sequence, WorkTile};

/// The tiles of a problem, numbered in the order in which they are worked on.
///
/// A *(batch, head) pair* has all the tiles of one sequence, or of a whole packed batch, for one PackGQA pack of heads.
/// The pairs of a KV head go together, so that they find its keys and values in L2. Each such *L2 group* starts with
/// its last tokens, which see the most keys under a causal mask. The last group is wider, so that it has enough short
/// tiles to even out its long ones.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// The address of the dynamic tile scheduler's counter, or 0 for the static one. The backward pass gives it a zeroed
    /// word, and the forward pass the 8 bytes of a `Counter`.
    pub counter: u64,
    pub offsets: Offsets,
    pub cache: Cache,
    /// The tokens of one sequence, or of a whole packed batch.
    pub seqlen_q: u32,
    /// Likewise, or the capacity of one sequence in a cache.
    pub seqlen_k: u32,
    /// A sequence with fewer or more queries is left to another kernel.
    pub fewest_queries: u32,
    pub most_queries: u32,
    pub kv_heads: u32,
    /// Query heads for each KV head.
    pub group: u32,
    /// PackGQA: a tile holds `2^pack_log2` heads, at most 64.
    pub pack_log2: u32,
    /// Tokens in a tile.
    pub tile_tokens: u32,
    pub pair_tiles: u32,
    /// The schedule has so many pairs, from `first_pair` on.
    pub pairs: u32,
    pub first_pair: u32,
    /// The pairs of an L2 group.
    pub group_pairs: u32,
    /// Those of the last one: all that some whole groups leave.
    pub last_group_pairs: u32,
    /// 1 if L2 groups start with their first tokens instead.
    pub ascends: u32,
    /// Only kernels for custom masks read the fields from here on. If this is not 0, so many pairs of each sequence go
    /// together, before the next ones of any. Sequences that share a bias then find it in L2.
    pub run_pairs: u32,
    /// The tiles of a pair start at this one.
    pub first_slot: u32,
}

impl Schedule {
    /// How many tiles there are. In a packed batch some are empty.
    #[inline]
    pub fn tiles(&self) -> u32 {
        self.pairs * self.pair_tiles
    }

    /// The tile with a number below [`Self::tiles`], unless it is empty.
    ///
    /// # Safety
    /// The warp is converged, and the offsets are readable.
    #[inline]
    pub(crate) unsafe fn tile(&self, number: u32) -> Option<WorkTile> {
        self.tile_if_custom(number, false)
    }

    /// As [`Self::tile`], in a kernel that `is_custom` or not.
    ///
    /// # Safety
    /// As [`Self::tile`].
    #[inline(always)]
    pub(crate) unsafe fn tile_if_custom(&self, number: u32, is_custom: bool) -> Option<WorkTile> {
        let (exists, tile) = self.candidate(number, is_custom);
        exists.then_some(tile)
    }

    /// Whether a number stands for a tile, and for which.
    ///
    /// # Safety
    /// As [`Self::tile`].
    #[inline(always)]
    pub(crate) unsafe fn candidate(&self, number: u32, is_custom: bool) -> (bool, WorkTile) {
        let before_last_group = self.pairs - self.last_group_pairs;
        let before = (divide(number, self.group_pairs * self.pair_tiles).0 * self.group_pairs).min(before_last_group);
        let width = if before == before_last_group { self.last_group_pairs } else { self.group_pairs };
        let (place, pair) = divide(number - before * self.pair_tiles, width);
        let (batch, pair) = if is_custom && self.run_pairs != 0 {
            let (run, pair) = divide(self.first_pair + before + pair, self.run_pairs);
            let (run, batch) = divide(run, self.offsets.sequences);
            (batch, run * self.run_pairs + pair)
        } else {
            divide(self.first_pair + before + pair, self.sequence_pairs())
        };

        let slot = if self.ascends != 0 { place } else { self.pair_tiles - 1 - place };
        let slot = if is_custom { self.first_slot + slot } else { slot };
        let part = if self.is_packed() { varlen::owner(self, slot) } else { batch };
        let sequence = self.sequence(part);
        let first_slot = if self.is_packed() { divide(sequence.first_query, self.tile_tokens).0 + part } else { 0 };
        let token = slot.wrapping_sub(first_slot) as u64 * self.tile_tokens as u64;
        (any((token < sequence.queries as u64) & self.takes(&sequence)), self.tile_of(sequence, token as u32, pair))
    }

    /// The (batch, head) pairs of one sequence.
    #[inline]
    pub fn sequence_pairs(&self) -> u32 {
        self.kv_heads * self.packs()
    }

    /// The packs of one KV head's query heads.
    #[inline]
    fn packs(&self) -> u32 {
        ((self.group - 1) >> self.pack_log2) + 1
    }

    #[inline]
    pub(crate) fn is_packed(&self) -> bool {
        self.offsets.queries != 0
    }

    /// The sequences, or the parts of a packed batch.
    #[inline]
    pub fn parts(&self) -> u32 {
        self.offsets.sequences + if self.is_packed() { 2 } else { 0 }
    }

    /// One of [`Self::parts`].
    ///
    /// # Safety
    /// The offsets and the cache's lists are readable.
    #[inline]
    pub(crate) unsafe fn sequence(&self, part: u32) -> Sequence {
        let (queries, keys) = (self.seqlen_q, self.seqlen_k);
        let sequence = if self.is_packed() {
            self.offsets.sequence(part, [queries, keys])
        } else {
            Sequence { batch: part, first_query: 0, queries, cache_row: part, first_key: 0, keys }
        };
        if !self.cache.exists() {
            return sequence;
        }
        let capacity = if self.is_packed() & !self.offsets.is_sequence(part) { 0 } else { keys };
        self.cache.with_keys(sequence, capacity)
    }

    /// Brings the start of each list into L2. A small call otherwise waits for them one after another, since a model's
    /// weights have pushed them out. That is safe while an earlier kernel may still write them.
    ///
    /// # Safety
    /// The lists are readable.
    #[inline]
    pub(crate) unsafe fn prefetch_lists(&self) {
        let sequence = lane().min(self.offsets.sequences.saturating_sub(1)) as u64;
        for (list, stride) in
            [(self.offsets.queries, 4), (self.cache.lengths, 4), (self.cache.table, self.cache.table_stride)]
        {
            if (list != 0) & (self.seqlen_k != 0) {
                arch::prefetch(list + sequence * stride);
            }
        }
    }

    #[inline]
    pub(crate) fn takes(&self, sequence: &Sequence) -> bool {
        (self.fewest_queries <= sequence.queries) & (sequence.queries <= self.most_queries)
    }

    /// The tile that starts at a token, in one of the sequence's (batch, head) pairs.
    #[inline]
    pub(crate) fn tile_of(&self, sequence: Sequence, token: u32, pair: u32) -> WorkTile {
        let (kv_head, pack_index) = if self.packs() == 1 { (pair, 0) } else { divide(pair, self.packs()) };
        let head = pack_index << self.pack_log2;
        WorkTile {
            sequence,
            token,
            head: kv_head * self.group + head,
            heads: self.group - head,
            pack_log2: self.pack_log2,
            kv_head,
        }
    }
}

/// Hands tiles to one CTA of a persistent grid.
pub(crate) struct TileScheduler {
    round: u32,
    /// The rounds in which a dynamic scheduler needs no counter.
    static_rounds: u32,
    /// If not 0: so many adjacent CTAs share a tile, and take no other.
    sharers: u32,
    is_zeroed: bool,
}

impl TileScheduler {
    #[inline]
    pub fn new() -> Self {
        Self { round: 0, static_rounds: 1, sharers: 0, is_zeroed: true }
    }

    /// One whose counter is a [`Counter`]. The grid has at most one CTA for each tile.
    #[inline]
    pub fn without_memset() -> Self {
        Self { is_zeroed: false, ..Self::new() }
    }

    /// One that takes even the first tile from the counter. A tile may then wait for any earlier one, since a CTA
    /// that has started has that.
    #[inline]
    pub fn in_order() -> Self {
        Self { static_rounds: 0, ..Self::new() }
    }

    /// One that gives the same single tile to so many adjacent CTAs.
    #[inline]
    pub fn shared_by(ctas: u32) -> Self {
        Self { sharers: ctas.max(1), ..Self::new() }
    }

    /// The CTA's next tile.
    ///
    /// # Safety
    /// One converged warp of the CTA calls it, and the counter and offsets are valid.
    #[inline]
    pub unsafe fn next(&mut self, schedule: &Schedule, is_custom: bool) -> Option<WorkTile> {
        let [cta, ctas] = [arch::block_idx(), arch::grid_dim()];
        loop {
            let number = if self.sharers != 0 {
                if self.round == 0 { divide(cta, self.sharers).0 } else { u32::MAX }
            } else if self.round >= self.static_rounds && schedule.counter != 0 {
                self.static_rounds * ctas + uniform(self.count(schedule))
            } else {
                number_in_round(self.round, [cta, ctas])
            };
            self.round += 1;
            if number >= schedule.tiles() {
                return None;
            }
            if let Some(tile) = schedule.tile_if_custom(number, is_custom) {
                return Some(tile);
            }
        }
    }

    /// The next count, in the first lane.
    #[inline]
    unsafe fn count(&self, schedule: &Schedule) -> u32 {
        if self.is_zeroed {
            return arch::atomic_add(schedule.counter, 1, lane() == 0);
        }
        // Each CTA's first tile takes no count, and its last count finds no tile.
        let counter = Counter { address: schedule.counter, total: schedule.tiles() };
        counter.open((self.round == self.static_rounds) & (lane() == 0));
        counter.take(lane() == 0)
    }
}

/// A CTA's tile where there is no counter. Reversing the order in every other round evens out tiles that get shorter.
#[inline]
pub(crate) fn number_in_round(round: u32, [cta, ctas]: [u32; 2]) -> u32 {
    round * ctas + if round.is_multiple_of(2) { cta } else { ctas - 1 - cta }
}
