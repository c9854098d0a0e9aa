//! The offsets, lengths, page numbers, key ranges and block lists of a call, copied to the host and checked.

use super::mask_lists::{MaskLists, Shaped};
use crate::Cache;
use crate::error::{Error, Result, require};
use crate::inputs::{Inputs, OFFSET_NAMES};
use crate::sizes::Sizes;
use std::ops::Range;

pub(crate) struct Lists {
    pub sizes: Sizes,
    pub query_offsets: Option<Vec<i32>>,
    pub key_offsets: Option<Vec<i32>>,
    pub cache: Option<Cache<Vec<i32>>>,
    pub masks: MaskLists,
    pub indices: Option<Vec<i32>>,
}

impl Lists {
    /// Names the first number that a kernel would have to force into bounds. `read` gives a list in row-major order.
    pub fn read<T: Copy + Shaped>(
        inputs: &Inputs<T>,
        sizes: Sizes,
        read: impl Fn(T) -> Result<Vec<i32>>,
    ) -> Result<Self> {
        let lists = Self {
            sizes,
            query_offsets: inputs.optional.query_offsets().copied().map(&read).transpose()?,
            key_offsets: inputs.optional.offsets.map(|[_, keys]| read(keys)).transpose()?,
            cache: inputs.optional.cache.map(|cache| cache.try_map(|&list, _| read(list))).transpose()?,
            indices: inputs.optional.indices.map(&read).transpose()?,
            masks: MaskLists::read(&inputs.optional, &read)?,
        };
        let offsets = [(&lists.query_offsets, sizes.seqlen_q), (&lists.key_offsets, sizes.seqlen_k)];
        for (name, (offsets, tokens)) in OFFSET_NAMES.iter().zip(offsets) {
            offsets.iter().try_for_each(|offsets| check_offsets(name, offsets, tokens))?;
        }
        if let Some(cache) = &lists.cache {
            (0..sizes.batch).try_for_each(|sequence| lists.check_cached(cache, sequence))?;
        }
        lists.indices.iter().try_for_each(|indices| check_indices(indices, &sizes))?;
        lists.masks.check(&lists).map(|()| lists)
    }

    /// A sequence's tokens in `q`.
    pub fn queries(&self, sequence: usize) -> Range<usize> {
        self.query_offsets.as_ref().map_or(0..self.sizes.seqlen_q, |offsets| between(offsets, sequence))
    }

    /// A sequence's positions in `k`, or in its part of the cache once the call has appended to it.
    pub fn keys(&self, sequence: usize) -> Range<usize> {
        match (&self.key_offsets, &self.cache) {
            (Some(offsets), _) => between(offsets, sequence),
            (_, Some(cache)) => {
                let first = cache.leftpad.as_ref().map_or(0, |pads| pads[sequence]);
                first as usize..cache.seqlens[sequence] as usize + self.appended(sequence).len()
            }
            _ => 0..self.sizes.seqlen_k,
        }
    }

    /// A sequence's tokens among those that the call appends.
    pub fn appended(&self, sequence: usize) -> Range<usize> {
        if self.sizes.packed && self.sizes.appended > 0 { self.queries(sequence) } else { 0..self.sizes.appended }
    }

    /// The first two indices of one of [`Self::keys`]. With `indices`, positions run through all of a sequence's lists.
    pub fn slot(&self, sequence: usize, position: usize) -> [usize; 2] {
        if let Some(indices) = &self.indices {
            let (first, page_size) = (sequence * self.sizes.seqlen_q * self.sizes.seqlen_k, self.sizes.kv_extents[1]);
            let slot = indices[first + position].max(0) as usize;
            return [slot / page_size, slot % page_size];
        }
        match &self.cache {
            Some(Cache { block_table: Some(table), .. }) => {
                let (width, page_size) = (table.len() / self.sizes.batch, self.sizes.kv_extents[1]);
                [table[sequence * width + position / page_size] as usize, position % page_size]
            }
            Some(Cache { batch_idx: Some(rows), .. }) => [rows[sequence] as usize, position],
            _ => [if self.key_offsets.is_some() { 0 } else { sequence }, position],
        }
    }

    fn check_cached(&self, cache: &Cache<Vec<i32>>, sequence: usize) -> Result<()> {
        let ([rows_or_pages, keys_in_each], length, new) =
            (self.sizes.kv_extents, cache.seqlens[sequence], self.appended(sequence).len());
        let is_under = |number: i32, end: usize| usize::try_from(number).is_ok_and(|number| number < end);
        let capacity = self.sizes.seqlen_k;
        let fits = is_under(length, (capacity + 1).saturating_sub(new));
        require!(fits, "cache_seqlens[{sequence}]", "{length}", "a length that leaves {new} of {capacity} slots free");
        if let Some(pad) = cache.leftpad.as_ref().map(|pads| pads[sequence]) {
            require!((0..=length).contains(&pad), "cache_leftpad[{sequence}]", "{pad}", "0 to the length, {length}");
        }
        if let Some(row) = cache.batch_idx.as_ref().map(|rows| rows[sequence]) {
            require!(
                is_under(row, rows_or_pages),
                "cache_batch_idx[{sequence}]",
                "{row}",
                "one of the cache's {rows_or_pages} rows"
            );
        }
        if let Some(table) = &cache.block_table {
            let pages = &table[sequence * (table.len() / self.sizes.batch)..];
            for (index, &page) in pages.iter().enumerate().take(self.keys(sequence).end.div_ceil(keys_in_each.max(1))) {
                require!(
                    is_under(page, rows_or_pages),
                    "block_table[{sequence}][{index}]",
                    "{page}",
                    "one of {rows_or_pages} pages"
                );
            }
        }
        if let Some([positions, _]) = self.sizes.rotary {
            let needed = length as usize + new.max(self.queries(sequence).len());
            require!(
                positions >= needed,
                "the length of rotary_cos",
                "{positions}",
                "{needed}, for sequence {sequence}"
            );
        }
        Ok(())
    }
}

fn check_indices(indices: &[i32], sizes: &Sizes) -> Result<()> {
    let slots = (sizes.kv_extents[0] * sizes.kv_extents[1]) as i32;
    let Some(at) = indices.iter().position(|slot| !(-1..slots).contains(slot)) else { return Ok(()) };
    let places = indices.len() / (sizes.batch * sizes.seqlen_q);
    let name =
        format_args!("indices[{}, {}, {}]", at / places / sizes.seqlen_q, at / places % sizes.seqlen_q, at % places);
    Err(Error::invalid(name, indices[at], format_args!("-1, or one of the {slots} slots")))
}

fn between(offsets: &[i32], sequence: usize) -> Range<usize> {
    offsets[sequence] as usize..offsets[sequence + 1] as usize
}

/// Offsets stay within their tensor and never fall.
pub(crate) fn check_offsets(name: &str, offsets: &[i32], tokens: usize) -> Result<()> {
    let mut previous = 0;
    for (index, &offset) in offsets.iter().enumerate() {
        let inside = usize::try_from(offset).is_ok_and(|offset| offset <= tokens);
        require!(inside, "{name}[{index}]", "{offset}", "an offset from 0 to the tensor's {tokens} tokens");
        require!(offset >= previous, "{name}[{index}]", "{offset}", "at least the offset before it, {previous}");
        previous = offset;
    }
    Ok(())
}
