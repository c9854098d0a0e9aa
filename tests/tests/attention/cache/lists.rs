//! Where a case's sequences lie in its cache.

use super::case::{Cached, Store};
use ferroflash::Cache;
use rand::{SeedableRng, rngs::SmallRng, seq::SliceRandom};

/// The indices of [`Lists::values`].
pub const OFFSETS: usize = 0;
pub const LENGTHS: usize = 1;
pub const TABLE: usize = 2;
pub const ROWS: usize = 3;
pub const PADS: usize = 4;

#[derive(Clone, Debug)]
pub struct Lists {
    /// Those that the case has.
    pub values: [Option<Vec<i32>>; 5],
    /// The cache's pages or rows, and the slots in each.
    pub kv_extents: [usize; 2],
    /// The pages or rows that one sequence can have.
    pub width: usize,
    batch: usize,
}

impl Lists {
    /// Some pages or rows stay unused, and the table's entries past a sequence's last page are no pages.
    pub fn new(case: &Cached) -> Self {
        let (batch, is_padded) = (case.lengths.len(), matches!(case.store, Store::Rows { padded: true, .. }));
        let pad = |sequence: usize| if is_padded { [5, 0, 131, 16][sequence % 4] } else { 0 };
        let lengths: Vec<_> = case.lengths.iter().enumerate().map(|(n, &(_, keys))| pad(n) + keys).collect();
        let ends: Vec<_> = lengths.iter().zip(case.lengths).map(|(keys, &(q, _))| keys + case.appended(q)).collect();
        let capacity = ends.iter().copied().fold(case.least[0], usize::max);
        let (kv_extents, width) = match case.store {
            Store::Pages(size) => {
                let used: usize = ends.iter().map(|end| end.div_ceil(size)).sum();
                ([case.least[1].max(used + 2), size], capacity.div_ceil(size))
            }
            Store::Rows { .. } => ([batch + 1, capacity], 1),
        };
        let mut free: Vec<_> = (0..kv_extents[0] as i32).collect();
        free.shuffle(&mut SmallRng::seed_from_u64(case.kind.seed));

        let mut values = [const { None }; 5];
        values[OFFSETS] = case.spare.and(case.uncached().offsets).map(|[queries, _]| queries.to_vec());
        values[LENGTHS] = Some(lengths.iter().map(|&length| length as i32).collect());
        values[PADS] = is_padded.then(|| (0..batch).map(|sequence| pad(sequence) as i32).collect());
        match case.store {
            Store::Pages(size) => {
                let mut table = Vec::new();
                for used in ends.iter().map(|end| end.div_ceil(size)) {
                    table.extend(free.drain(free.len() - used..));
                    table.extend([-1, i32::MAX, kv_extents[0] as i32, i32::MIN].into_iter().cycle().take(width - used));
                }
                values[TABLE] = Some(table);
            }
            Store::Rows { indexed, .. } => values[ROWS] = indexed.then(|| free[..batch].to_vec()),
        }
        Self { values, kv_extents, width, batch }
    }

    pub fn shape(&self, list: usize) -> Vec<usize> {
        match list {
            OFFSETS => vec![self.batch + 1],
            TABLE => vec![self.batch, self.width],
            _ => vec![self.batch],
        }
    }

    pub fn capacity(&self) -> usize {
        self.width * self.kv_extents[1]
    }

    /// A sequence's length or left pad. A negative or missing one is 0.
    pub fn count(&self, list: usize, sequence: usize) -> usize {
        self.values[list].as_ref().map_or(0, |values| values[sequence].max(0) as usize)
    }

    /// The slot at a sequence's position, counted through the whole cache, if there is one.
    pub fn slot(&self, sequence: usize, position: usize) -> Option<usize> {
        let [rows_or_pages, size] = self.kv_extents;
        let row_or_page = match (&self.values[TABLE], &self.values[ROWS]) {
            _ if position >= self.capacity() => return None,
            (Some(table), _) => table[sequence * self.width + position / size],
            (_, Some(rows)) => rows[sequence],
            _ => sequence as i32,
        };
        (0..rows_or_pages as i32).contains(&row_or_page).then(|| row_or_page as usize * size + position % size)
    }

    /// The argument of a call, in which `tensor(list, its values)` stands for each list.
    pub fn cache<'a, T>(
        &'a self,
        tensor: impl Fn(usize, &'a [i32]) -> ferroflash::Result<T>,
    ) -> ferroflash::Result<Cache<T>> {
        let mut cache = Cache::new(tensor(LENGTHS, self.values[LENGTHS].as_deref().unwrap_or_default())?);
        for (list, values) in self.values.iter().enumerate().filter_map(|(list, values)| Some((list, values.as_ref()?)))
        {
            cache = match list {
                OFFSETS => cache.packed(tensor(list, values)?),
                TABLE => cache.block_table(tensor(list, values)?),
                ROWS => cache.batch_idx(tensor(list, values)?),
                PADS => cache.leftpad(tensor(list, values)?),
                _ => cache,
            };
        }
        Ok(cache)
    }
}
