//! Where a sequence's keys are in a KV cache. Every number that is read from the device is forced into bounds.

use super::Sequence;
use crate::arch;
use crate::divisor::Divisor;
use crate::tensor::Tensor;

/// The i32 lists that describe a cache, each with an entry for every sequence. An address of 0 is a list left out.
///
/// The first axis of K and V counts cache rows, which hold whole sequences, or pages.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Cache {
    /// The slots in use before this call. Without it there is no cache.
    pub lengths: u64,
    /// Each sequence's cache row, in a cache without pages.
    pub rows: u64,
    /// Each sequence's first slot.
    pub left_pads: u64,
    /// Each sequence's pages.
    pub table: u64,
    /// The bytes between the table's rows.
    pub table_stride: u64,
    pub page_size: Divisor,
    /// The pages, or the rows of a cache without pages; at least 1.
    pub pages: u32,
    /// The keys that this call appends to each sequence, or [`Self::ONE_PER_QUERY`].
    pub appended: u32,
}

/// Where one token is in K and V.
#[derive(Clone, Copy, Default)]
pub struct Slot {
    /// Or the cache row, in a cache without pages.
    pub page: u32,
    pub row: u32,
}

impl Slot {
    #[inline]
    pub fn address(self, tensor: &Tensor, head: u32) -> u64 {
        tensor.row(self.page, self.row, head)
    }
}

/// An entry of a list, with negative ones as 0.
#[inline]
unsafe fn count(list: u64, index: u32) -> u32 {
    (arch::load_global(list + 4 * index as u64) as i32).max(0) as u32
}

impl Cache {
    pub const ONE_PER_QUERY: u32 = u32::MAX;

    #[inline]
    pub(crate) fn exists(&self) -> bool {
        self.lengths != 0
    }

    #[inline]
    pub(crate) fn is_paged(&self) -> bool {
        self.table != 0
    }

    /// The same cache, for rare code. Otherwise whether it is paged would be held in a predicate through the kernel.
    #[inline]
    pub(crate) fn opaque(&self) -> Self {
        Self { table: self.table + arch::opaque(0) as u64, ..*self }
    }

    /// The slots that a sequence used before this call, which may be more than it has.
    ///
    /// # Safety
    /// The cache exists, and has that sequence.
    #[inline]
    pub(crate) unsafe fn length(&self, batch: u32) -> u32 {
        count(self.lengths, batch)
    }

    /// The keys that this call appends to a sequence.
    #[inline]
    pub(crate) fn appended_to(&self, sequence: &Sequence) -> u32 {
        if self.appended == Self::ONE_PER_QUERY { sequence.queries } else { self.appended }
    }

    /// `sequence`, with the keys that the cache holds for it once this call has appended its own.
    ///
    /// # Safety
    /// As [`Self::length`].
    #[inline]
    pub(crate) unsafe fn with_keys(&self, sequence: Sequence, capacity: u32) -> Sequence {
        let batch = sequence.batch;
        let first = if self.left_pads == 0 { 0 } else { count(self.left_pads, batch) };
        let cache_row = self.listed_row(batch).min(self.pages - 1);
        let end = (self.length(batch) + self.appended_to(&sequence)).min(capacity);
        Sequence { cache_row, first_key: first.min(end), keys: end.saturating_sub(first), ..sequence }
    }

    /// The slot of a sequence's key. A key past the end counts as part of the last page, and may lie outside it.
    ///
    /// # Safety
    /// The sequence came from the schedule of this cache, or of none.
    #[inline]
    pub(crate) unsafe fn slot(&self, sequence: &Sequence, key: u32) -> Slot {
        if self.is_paged() {
            self.slot_in_page(sequence, key)
        } else {
            Slot { page: sequence.cache_row, row: sequence.first_key + key }
        }
    }

    /// As [`Self::slot`].
    ///
    /// # Safety
    /// As [`Self::slot`], and the cache is paged.
    #[inline]
    pub(crate) unsafe fn slot_in_page(&self, sequence: &Sequence, key: u32) -> Slot {
        self.slot_in(arch::load_global(self.page_entry(sequence, key)), sequence, key)
    }

    /// Where the table names a key's page.
    #[inline]
    pub(crate) fn page_entry(&self, sequence: &Sequence, key: u32) -> u64 {
        self.entry(sequence.batch, self.page_index(sequence, key))
    }

    /// A key's slot, given the `page` that the table names.
    #[inline]
    pub(crate) fn slot_in(&self, page: u32, sequence: &Sequence, key: u32) -> Slot {
        Slot { page: page.min(self.pages - 1), row: key - self.page_index(sequence, key) * self.page_size.value }
    }

    #[inline]
    fn page_index(&self, sequence: &Sequence, key: u32) -> u32 {
        self.page_size.divide(key.min(sequence.keys.saturating_sub(1)))
    }

    /// The slot at a position, unless the lists put it outside the cache. Writes must not land in another's slot.
    ///
    /// # Safety
    /// As [`Self::length`], and the position is within a sequence's capacity.
    #[inline]
    pub(crate) unsafe fn writable_slot(&self, batch: u32, position: u32) -> Option<Slot> {
        let slot = if self.is_paged() {
            let index = self.page_size.divide(position);
            Slot { page: self.listed_page(batch, index), row: position - index * self.page_size.value }
        } else {
            Slot { page: self.listed_row(batch), row: position }
        };
        (slot.page < self.pages).then_some(slot)
    }

    #[inline]
    unsafe fn listed_row(&self, batch: u32) -> u32 {
        if self.rows == 0 { batch } else { arch::load_global(self.rows + 4 * batch as u64) }
    }

    #[inline]
    unsafe fn listed_page(&self, batch: u32, index: u32) -> u32 {
        arch::load_global(self.entry(batch, index))
    }

    #[inline]
    fn entry(&self, batch: u32, index: u32) -> u64 {
        self.table + batch as u64 * self.table_stride + 4 * index as u64
    }
}
