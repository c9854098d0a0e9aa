//! A call's key ranges and block lists, copied to the host and checked.

use super::{Lists, View};
use crate::error::{Result, require};
use crate::inputs::OptionalInputs;
use std::collections::BTreeSet;
use std::ops::Range;

/// An interface's kind of tensor.
pub(crate) trait Shaped {
    fn extents(&self) -> &[usize];
}

impl Shaped for View {
    fn extents(&self) -> &[usize] {
        self.shape()
    }
}

/// Numbers in row-major order.
struct Table {
    numbers: Vec<i32>,
    shape: Vec<usize>,
}

impl Table {
    /// The index of a row in its own axes, which are the last of `index`. Those of extent 1 are broadcast.
    fn own(&self, index: &[usize], axes: usize) -> Vec<usize> {
        index[index.len() - axes..]
            .iter()
            .zip(&self.shape)
            .map(|(&i, &extent)| if extent == 1 { 0 } else { i })
            .collect()
    }

    /// The numbers under some of its first axes.
    fn at(&self, own: &[usize]) -> &[i32] {
        let (outer, inner) = self.shape.split_at(own.len());
        let length: usize = inner.iter().product();
        &self.numbers[own.iter().zip(outer).fold(0, |place, (i, extent)| place * extent + i) * length..][..length]
    }
}

struct Blocks {
    size: usize,
    counts: Table,
    indices: Table,
    patterns: Option<Table>,
    pattern_count: usize,
}

pub(crate) struct MaskLists {
    ranges: Option<Table>,
    blocks: Option<Blocks>,
}

impl MaskLists {
    pub(super) fn read<T: Copy + Shaped>(
        optional: &OptionalInputs<T>,
        read: impl Fn(T) -> Result<Vec<i32>>,
    ) -> Result<Self> {
        let table = |list: T| Ok(Table { numbers: read(list)?, shape: list.extents().to_vec() });
        let blocks = |mask: crate::BlockMask<T>| -> Result<_> {
            Ok(Blocks {
                size: mask.block_size,
                counts: table(mask.counts)?,
                indices: table(mask.indices)?,
                patterns: mask.partial.map(|[patterns, _]| table(patterns)).transpose()?,
                pattern_count: mask.partial.map_or(0, |[_, bits]| bits.extents()[0]),
            })
        };
        Ok(Self {
            ranges: optional.key_ranges.map(table).transpose()?,
            blocks: optional.block_mask.map(blocks).transpose()?,
        })
    }

    /// The key range of a token of `q`, once it has been checked.
    pub fn key_range(&self, batch: usize, token: usize) -> Range<usize> {
        let Some(ranges) = &self.ranges else { return 0..usize::MAX };
        let range = ranges.at(&ranges.own(&[batch, token], ranges.shape.len() - 1));
        range[0] as usize..range[1] as usize
    }

    /// The block size, and the listed blocks of a token of `q` with their patterns, once they have been checked.
    pub fn blocks(
        &self,
        [batch, head, token]: [usize; 3],
    ) -> Option<(usize, impl Iterator<Item = (usize, Option<usize>)>)> {
        let blocks @ Blocks { size, counts, indices, .. } = self.blocks.as_ref()?;
        let own = counts.own(&[batch, head, token / size], counts.shape.len());
        let patterns = blocks.patterns.as_ref().map(|patterns| patterns.at(&own));
        let entries = indices.at(&own)[..counts.at(&own)[0] as usize].iter().enumerate();
        let pattern = move |place: usize| patterns.and_then(|patterns| patterns[place].try_into().ok());
        Some((*size, entries.map(move |(place, &column)| (column as usize, pattern(place)))))
    }

    /// Names the first number that a kernel would clamp or leave out.
    pub(super) fn check(&self, lists: &Lists) -> Result<()> {
        if let Some(ranges) = &self.ranges {
            for sequence in 0..lists.sizes.batch {
                let keys = lists.keys(sequence).len();
                for token in lists.queries(sequence) {
                    let own = ranges.own(&[sequence, token], ranges.shape.len() - 1);
                    let range = ranges.at(&own);
                    let fits = 0 <= range[0] && range[0] <= range[1] && range[1] as usize <= keys;
                    require!(
                        fits,
                        "key_ranges{own:?}",
                        "{range:?}",
                        "a first key and an end in order, from 0 to {keys}"
                    );
                }
            }
        }
        self.blocks.iter().try_for_each(|blocks| blocks.check(lists))
    }
}

impl Blocks {
    fn check(&self, Lists { sizes, cache, .. }: &Lists) -> Result<()> {
        let (room, columns) = (self.indices.shape[self.counts.shape.len()], sizes.seqlen_k.div_ceil(self.size));
        // Where sequences have lengths of their own, a mask may be wider than any.
        let columns = if sizes.packed || cache.is_some() { columns.max(room) } else { columns };
        for (row, &count) in self.counts.numbers.iter().enumerate() {
            let mut own = self.counts.shape.clone();
            own.iter_mut().rev().fold(row, |rest, extent| rest / std::mem::replace(extent, rest % *extent));
            require!(
                (0..=room as i64).contains(&count.into()),
                "block_counts{own:?}",
                "{count}",
                "0 to a list's room, {room}"
            );
            let mut listed = BTreeSet::new();
            for (place, &column) in self.indices.at(&own)[..count as usize].iter().enumerate() {
                let name = format_args!("block_indices{own:?}[{place}]");
                require!(
                    (0..columns as i32).contains(&column),
                    "{name}",
                    "{column}",
                    "one of the {columns} blocks of keys"
                );
                require!(listed.insert(column), "{name}", "{column} again", "each block once in a list");
                let (pattern, patterns) =
                    (self.patterns.as_ref().map_or(-1, |all| all.at(&own)[place]), self.pattern_count);
                let fits = (-1..patterns as i64).contains(&pattern.into());
                require!(fits, "block_patterns{own:?}[{place}]", "{pattern}", "-1, or one of the {patterns} patterns");
            }
        }
        Ok(())
    }
}
