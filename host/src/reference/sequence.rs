//! Which sequence a row belongs to, and which keys it sees.

use super::Row;
use crate::Options;
use crate::raw::Lists;
use std::collections::BTreeMap;
use std::ops::Range;

/// One sequence's part of the tensors.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Sequence {
    /// Its place in the batch.
    pub index: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Sequence {
    /// That of a row of the keys. A packed key outside all sequences gets an empty one.
    pub fn of_key(row: Row, lists: &Lists) -> Self {
        Self::holding(row, lists.key_offsets.as_deref(), lists).unwrap_or_default()
    }

    fn holding(row: Row, offsets: Option<&[i32]>, lists: &Lists) -> Option<Self> {
        let search = |offsets: &[i32]| offsets.partition_point(|&offset| offset as usize <= row.query).wrapping_sub(1);
        let index = offsets.map_or(row.batch, search);
        (index < lists.sizes.batch).then(|| Self { index, queries: lists.queries(index), keys: lists.keys(index) })
    }
}

/// Under a block mask: the block size, and the pattern, if any, of each block that a row sees.
pub(super) type Blocks = (usize, BTreeMap<usize, Option<usize>>);

/// A row within its sequence.
pub(super) struct Placed {
    pub row: Row,
    pub sequence: Sequence,
    /// The position of the key that it lines up with, which may lie before the first.
    pub diagonal: i64,
    /// The positions of the keys that the window and its key range leave to it.
    pub keys: Range<usize>,
    pub blocks: Option<Blocks>,
}

impl Placed {
    /// A packed row outside all sequences sees no key. A query with `indices` is a sequence of its own.
    pub fn new(row: Row, lists: &Lists, options: &Options) -> Self {
        let Some(sequence) = Sequence::holding(row, lists.query_offsets.as_deref(), lists) else {
            return Self { row, sequence: Sequence::default(), diagonal: 0, keys: 0..0, blocks: None };
        };
        if lists.indices.is_some() {
            let (query, places) = (row.query, lists.sizes.seqlen_k);
            let sequence =
                Sequence { queries: query..query + 1, keys: query * places..(query + 1) * places, ..sequence };
            return Self { row, sequence, diagonal: 0, keys: 0..places, blocks: None };
        }
        let (query, queries, keys) = (row.query - sequence.queries.start, sequence.queries.len(), sequence.keys.len());
        let diagonal = (query + keys) as i64 - queries as i64;
        let (window, range) = (options.visible_keys(query, queries, keys), lists.masks.key_range(row.batch, row.query));
        let first = window.start.max(range.start);
        let blocks =
            lists.masks.blocks([row.batch, row.head, row.query]).map(|(size, listed)| (size, listed.collect()));
        Self { row, sequence, diagonal, keys: first..window.end.min(range.end).max(first), blocks }
    }
}

/// The keys that any of the rows sees.
pub(super) fn span<'a>(rows: impl Iterator<Item = &'a Placed>) -> Range<usize> {
    rows.map(|row| row.keys.clone()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
}
