//! A KV cache's lists, and what a call appends to it.

use super::extents::Extents;
use super::table::Table;
use crate::failure::{Result, refuse};
use ferroflash::{DType, random};
use serde_json::{Value, json};
use std::collections::HashMap;

/// Only the offsets are known to be in range before [`Inputs::check_lists`](crate::tensors::Inputs::check_lists).
#[derive(Clone)]
pub struct KvCache {
    pub seqlens: Table<i32>,
    pub query_offsets: Option<Vec<i32>>,
    pub block_table: Option<Table<i32>>,
    pub batch_idx: Option<Table<i32>>,
    pub leftpad: Option<Table<i32>>,
    /// The extents of the keys and of the values that are appended.
    pub new: Option<[Extents; 2]>,
    pub rotary: Option<RotaryTables>,
}

#[derive(Clone)]
pub struct RotaryTables {
    pub dtype: DType,
    /// The bytes of the cosines and of the sines.
    pub tables: [Table<u8>; 2],
    pub interleaved: bool,
}

impl KvCache {
    /// A contiguous cache, only read.
    pub fn new(seqlens: Table<i32>, query_offsets: Option<Vec<i32>>) -> Self {
        Self { seqlens, query_offsets, block_table: None, batch_idx: None, leftpad: None, new: None, rotary: None }
    }

    /// Gives each sequence its number of pages, in a seeded order, and -1 for the rest of `width`.
    pub fn shuffle_pages(&mut self, pages: &[usize], width: usize, seed: u64) {
        let mut order = shuffled(pages.iter().sum(), seed).into_iter();
        let mut values = vec![-1; pages.len() * width];
        for (row, &count) in values.chunks_mut(width.max(1)).zip(pages) {
            row[..count].iter_mut().zip(&mut order).for_each(|(entry, page)| *entry = page);
        }
        self.block_table = Some(Table { shape: vec![pages.len(), width], values });
    }

    /// The keys that a sequence has after the call.
    pub fn keys(&self, sequence: usize) -> usize {
        let pad = self.leftpad.as_ref().map_or(0, |pads| pads.values[sequence]);
        (self.seqlens.values[sequence] - pad) as usize + self.appended(sequence)
    }

    fn appended(&self, sequence: usize) -> usize {
        match (self.new, &self.query_offsets) {
            (None, _) => 0,
            (_, Some(offsets)) => (offsets[sequence + 1] - offsets[sequence]) as usize,
            (Some([keys, _]), None) => keys.length,
        }
    }

    /// The row or page that holds a position, and the slot in it. `slots` is the length of a row or page.
    pub fn locate(&self, sequence: usize, position: usize, slots: usize) -> (usize, usize) {
        match (&self.block_table, &self.batch_idx) {
            (Some(table), _) => (table.values[sequence * table.shape[1] + position / slots] as usize, position % slots),
            (_, Some(rows)) => (rows.values[sequence] as usize, position),
            _ => (sequence, position),
        }
    }

    /// Refuses to append to a slot that another position of the batch has too.
    pub fn require_own_slots(&self, slots: usize) -> Result<()> {
        if self.new.is_none() || self.block_table.is_none() && self.batch_idx.is_none() {
            return Ok(());
        }
        let (mut owners, sequences) = (HashMap::new(), || self.seqlens.values.iter().enumerate());
        let new = sequences().map(|(index, &end)| (index, end as usize..end as usize + self.appended(index), true));
        let old = sequences()
            .map(|(index, &end)| (index, end as usize + self.appended(index) - self.keys(index)..end as usize, false));
        for (sequence, positions, is_new) in new.chain(old) {
            for place @ (row_or_page, slot) in positions.map(|position| self.locate(sequence, position, slots)) {
                if let Some(owner) = if is_new { owners.insert(place, sequence) } else { owners.get(&place).copied() } {
                    let (list, kind) =
                        if self.batch_idx.is_some() { ("cache_batch_idx", "row") } else { ("block_table", "page") };
                    refuse!(
                        "{list} has sequence {owner} append to slot {slot} of {kind} {row_or_page}, which sequence \
                         {sequence} also uses; expected slots of its own"
                    );
                }
            }
        }
        Ok(())
    }

    fn rotary_dim(&self) -> Option<usize> {
        self.rotary.as_ref().map(|rotary| 2 * rotary.tables[0].shape[1])
    }

    pub fn describe(&self, slots: usize) -> String {
        let kind =
            if self.block_table.is_some() { format!("cache in pages of {slots}") } else { "contiguous cache".into() };
        let parts = [
            Some(kind),
            self.batch_idx.as_ref().map(|_| "chosen rows".into()),
            self.leftpad.as_ref().map(|_| "left padding".into()),
            self.new.map(|_| "appending".into()),
            self.rotary_dim().map(|dim| format!("rotary dim {dim}")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    pub fn to_json(&self, slots: usize) -> Value {
        json!({
            "page_size": self.block_table.as_ref().map(|_| slots), "batch_idx": self.batch_idx.is_some(),
            "leftpad": self.leftpad.is_some(), "append": self.new.is_some(), "rotary_dim": self.rotary_dim(),
            "rotary_interleaved": self.rotary.as_ref().map(|rotary| rotary.interleaved),
        })
    }
}

/// The numbers under `count`, in a seeded order.
pub fn shuffled(count: usize, seed: u64) -> Vec<i32> {
    let (ranks, mut order) = (random::normal::<f32>(count, !seed), Vec::from_iter(0..count as i32));
    order.sort_by(|&a, &b| ranks[a as usize].total_cmp(&ranks[b as usize]));
    order
}
