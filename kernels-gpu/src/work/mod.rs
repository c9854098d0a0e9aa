//! A tile of queries, and which query each of its rows is.

mod cache;

pub use cache::{Cache, Slot};

use crate::arch;
use crate::tensor::Tensor;
use crate::tile::{GlobalRows, lane};

/// Some queries of one sequence that read the same KV head.
///
/// Its rows run through `2^pack_log2` heads for each token, so a few tokens of many heads fill a tile too.
#[derive(Clone, Copy, Default)]
pub struct WorkTile {
    pub sequence: Sequence,
    /// The first token, counted from the sequence's start.
    pub token: u32,
    /// The first query head.
    pub head: u32,
    /// The heads from `head` to the end of its group, which may be fewer than `2^pack_log2`.
    pub heads: u32,
    pub pack_log2: u32,
    pub kv_head: u32,
}

/// Where one sequence is in the tensors.
#[derive(Clone, Copy, Default)]
pub struct Sequence {
    pub batch: u32,
    pub first_query: u32,
    pub queries: u32,
    /// Its index on the first axis of K and V, unless they are paged.
    pub cache_row: u32,
    pub first_key: u32,
    pub keys: u32,
}

impl Sequence {
    /// With the queries and the keys exchanged, as a pass over keys has them. It has no cache.
    #[inline]
    pub fn transposed(self) -> Self {
        Self {
            first_query: self.first_key,
            queries: self.keys,
            first_key: self.first_query,
            keys: self.queries,
            ..self
        }
    }

    /// A token's place among the keys: the last query's is the last key's.
    #[inline]
    pub fn position(&self, token: u32) -> i32 {
        self.keys as i32 - self.queries.wrapping_sub(token) as i32
    }
}

/// One row of a tile.
#[derive(Clone, Copy)]
pub struct Query {
    pub token: u32,
    pub head: u32,
    /// False for a row past the sequence's end or the KV head's group. Its token and head are then the last real ones;
    /// it is never stored and takes no part in a vote.
    pub exists: bool,
}

impl WorkTile {
    /// The shared memory that [`Self::store`] takes.
    pub const BYTES: u32 = 64;

    /// Writes the tile, two `extra` words and two `notes` to shared memory. Reading them again is cheaper than keeping
    /// them in registers through a main loop. The notes are the tile's descales, or which part of its work is meant.
    ///
    /// # Safety
    /// `address` is aligned to 16 bytes, and nothing else is using [`Self::BYTES`] there.
    #[inline]
    pub unsafe fn store(&self, address: u32, extra: [u32; 2], notes: [u32; 2]) {
        let Sequence { batch, first_query, queries, cache_row, first_key, keys } = self.sequence;
        arch::store_shared_x4(address, [extra[0], extra[1], queries, keys]);
        arch::store_shared_x4(address + 16, [batch, first_query, first_key, self.kv_head]);
        arch::store_shared_x4(address + 32, [self.token, self.head, self.heads, self.pack_log2]);
        arch::store_shared_x4(address + 48, [cache_row, notes[0], 0, notes[1]]);
    }

    /// Stores a copy for this warp alone. All lanes write it: a divergent branch would cost ptxas its uniform
    /// registers.
    ///
    /// # Safety
    /// As [`Self::store`], and the warp is converged.
    #[inline]
    pub unsafe fn store_for_warp(&self, address: u32, part: u32) {
        self.store(address, [0; 2], [part, 0]);
        arch::sync_warp();
    }

    /// What [`Self::store`] wrote.
    ///
    /// # Safety
    /// A barrier orders this after the store.
    #[inline]
    pub unsafe fn load(address: u32) -> (Self, [u32; 2]) {
        let [a, b, queries, keys] = arch::load_shared_x4(address);
        let [batch, first_query, first_key, kv_head] = arch::load_shared_x4(address + 16);
        let [token, head, heads, pack_log2] = arch::load_shared_x4(address + 32);
        let [cache_row, _] = arch::load_shared_x2(address + 48);
        let sequence = Sequence { batch, first_query, queries, cache_row, first_key, keys };
        (Self { sequence, token, head, heads, pack_log2, kv_head }, [a, b])
    }

    /// A 0 that was stored with the tile. ptxas cannot hoist what is computed from it out of a loop, where that would
    /// hold registers; it sees through [`arch::opaque`].
    ///
    /// # Safety
    /// As [`Self::load`].
    #[inline]
    pub unsafe fn opaque_zero(address: u32) -> u32 {
        arch::load_shared_x2(address + 56)[0]
    }

    #[inline]
    pub fn query(&self, row: u32) -> Query {
        let (token, head) = (self.token + (row >> self.pack_log2), row & ((1 << self.pack_log2) - 1));
        Query {
            token: token.min(self.sequence.queries - 1),
            head: self.head + head.min(self.heads - 1),
            exists: (token < self.sequence.queries) & (head < self.heads),
        }
    }

    /// The address of a query's row in Q, the output or the LSE.
    #[inline]
    pub fn query_address(&self, tensor: &Tensor, query: Query) -> u64 {
        tensor.row(self.sequence.batch, self.sequence.first_query + query.token, query.head)
    }

    /// The address of a key's row in K or V.
    ///
    /// # Safety
    /// As [`Cache::slot`].
    #[inline]
    pub unsafe fn key_address(&self, cache: &Cache, tensor: &Tensor, key: u32) -> u64 {
        cache.slot(&self.sequence, key).address(tensor, self.kv_head)
    }

    /// As [`Self::key_address`], but 0 past the sequence's end.
    ///
    /// # Safety
    /// As [`Cache::slot`].
    #[inline]
    pub unsafe fn key_address_or_zero(&self, cache: &Cache, tensor: &Tensor, key: u32) -> u64 {
        core::hint::select_unpredictable(key < self.sequence.keys, self.key_address(cache, tensor, key), 0)
    }
}

/// The 16 queries of one fragment: rows `first..first + 16` of a tile.
#[derive(Clone, Copy)]
pub struct Rows {
    pub tile: WorkTile,
    pub first: u32,
}

impl Rows {
    /// Row `row` of the 16.
    #[inline]
    pub fn query(&self, row: u32) -> Query {
        self.tile.query(self.first + row)
    }

    /// The two rows that this lane holds.
    #[inline]
    pub fn mine(&self) -> [Query; 2] {
        let row = arch::opaque(lane()) / 4;
        [self.query(row), self.query(row + 8)]
    }

    /// Those of this lane's rows that exist, in a tensor of so many `columns`.
    #[inline]
    pub fn in_tensor(&self, tensor: &Tensor, columns: u32) -> GlobalRows {
        let queries = self.mine();
        let addresses = queries.map(|query| self.tile.query_address(tensor, query));
        GlobalRows { addresses, wanted: queries.map(|query| query.exists), columns, lane: arch::opaque(lane()) }
    }
}

/// [`Rows`] whose tile is kept in shared memory.
#[derive(Clone, Copy)]
pub struct SharedRows {
    /// Where [`WorkTile::store`] put it.
    pub address: u32,
    pub first: u32,
}

impl SharedRows {
    /// # Safety
    /// The tile is still there.
    #[inline]
    pub unsafe fn load(self) -> Rows {
        Rows { tile: WorkTile::load(self.address).0, first: self.first }
    }

    /// The part that was stored with the tile.
    ///
    /// # Safety
    /// As [`Self::load`].
    #[inline]
    pub unsafe fn part(self) -> u32 {
        arch::load_shared_x2(self.address + 48)[1]
    }

    /// The [descales](crate::params::Forward::descales_of) that were stored with the tile.
    ///
    /// # Safety
    /// As [`Self::load`].
    #[inline]
    pub unsafe fn descales(self) -> [f32; 2] {
        [48, 56].map(|offset| f32::from_bits(arch::load_shared_x2(self.address + offset)[1]))
    }

    /// The thread's place in its warp, by way of [`WorkTile::opaque_zero`].
    ///
    /// # Safety
    /// As [`Self::load`].
    #[inline]
    pub unsafe fn opaque_lane(self) -> u32 {
        (arch::thread_idx() + WorkTile::opaque_zero(self.address)) % 32
    }

    /// As [`Rows::in_tensor`], for a rare branch of a main loop: it costs the loop no registers.
    ///
    /// # Safety
    /// As [`Self::load`].
    #[inline]
    pub unsafe fn in_tensor(self, tensor: &Tensor, columns: u32) -> GlobalRows {
        let zero = WorkTile::opaque_zero(self.address);
        let rows = Self { first: self.first + zero, ..self }.load().in_tensor(tensor, columns + zero);
        GlobalRows { lane: self.opaque_lane(), ..rows }
    }
}
