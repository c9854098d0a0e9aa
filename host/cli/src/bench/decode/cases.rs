//! The batches that `bench --decode` times, and where their caches lie.

use crate::bench::data::{DATA, Run};
use crate::failure::Result;
use crate::problem::{Extents, KvCache, Shape, Table, Types};
use crate::setup;
use ferroflash::Options;

pub const HEADS: usize = 32;
pub const KV_HEADS: usize = 8;
pub const DIM: usize = 128;
/// The elements of one token's keys, or of its values.
pub const TOKEN: usize = KV_HEADS * DIM;
const PAGE_SIZE: usize = 16;
/// A case's caches add up to this many bytes, so that the L2 cache holds none of them when its turn comes.
const ROTATED_BYTES: usize = 1 << 28;

type Batch = (&'static str, &'static [Run]);

const EMULATOR_BATCHES: &[Batch] = &[
    ("uniform", &[(1, 1, 40)]),
    ("skewed", &[(2, 1, 16), (1, 1, 150)]),
    ("mixed", &[(1, 1, 16), (1, 20, 20)]),
    ("speculative", &[(1, 4, 32)]),
    ("invariant", &[(2, 1, 32)]),
];

/// One batch over one kind of cache.
pub struct Case {
    pub name: &'static str,
    pub shape: Shape,
    pub options: Options,
    /// The caches that take turns.
    pub caches: usize,
    /// The tokens from one row or page to the next.
    stride: usize,
}

/// Each batch, contiguous and then paged, in each of the types.
pub fn cases(is_emulator: bool, types: &[Types], seed: u64) -> Result<Vec<Case>> {
    let full: Vec<Batch> = DATA.decode.iter().map(|batch| (&batch.name[..], &batch.runs[..])).collect();
    let (batches, rotated_bytes) = if is_emulator { (EMULATOR_BATCHES, 0) } else { (&full[..], ROTATED_BYTES) };
    let kinds = batches.iter().flat_map(|&batch| [false, true].map(|paged| (batch, paged)));
    let of_kind = |(batch, paged)| types.iter().map(move |&types| Case::new(batch, paged, types, rotated_bytes, seed));
    kinds.flat_map(of_kind).collect()
}

impl Case {
    fn new((name, runs): Batch, paged: bool, types: Types, rotated_bytes: usize, seed: u64) -> Result<Self> {
        let sequences = runs.iter().flat_map(|&(count, queries, keys)| vec![(queries, keys); count]);
        let (queries, keys): (Vec<_>, Vec<_>) = sequences.unzip();
        let (batch, longest) = (keys.len(), keys.iter().copied().max().unwrap_or(0));
        let is_packed = queries.iter().any(|&count| count != queries[0]);
        let offsets = (0..=batch).map(|end| queries[..end].iter().sum::<usize>() as i32).collect();
        let lengths = Table::list(keys.iter().map(|&keys| keys as i32).collect());
        let mut cache = KvCache::new(lengths, is_packed.then_some(offsets));
        let (rows_or_pages, slots, stride) = if paged {
            let pages: Vec<_> = keys.iter().map(|keys| keys.div_ceil(PAGE_SIZE)).collect();
            cache.shuffle_pages(&pages, longest.div_ceil(PAGE_SIZE), seed);
            (pages.iter().sum(), PAGE_SIZE, PAGE_SIZE)
        } else {
            // The longest sequence is last, so the rows can overlap in their unused slots. Apart, those of the skewed
            // batch would take 64 GiB.
            (batch, longest, keys[..batch - 1].iter().copied().max().unwrap_or(longest))
        };
        let q = if is_packed { [1, queries.iter().sum(), HEADS, DIM] } else { [batch, queries[0], HEADS, DIM] };
        let k = [rows_or_pages, slots, KV_HEADS, DIM];
        let mut shape = setup::seeded(Shape::dense(types, [q, k, k]))?;
        shape.extras_mut().cache = Some(cache);
        let options =
            Options::new().causal(queries.iter().any(|&count| count > 1)).batch_invariant(name == "invariant");
        let bytes = 2 * keys.iter().sum::<usize>() * TOKEN * types.kv.bytes();
        Ok(Self { name, shape, options, caches: (rotated_bytes / bytes).max(2), stride })
    }

    pub fn is_paged(&self) -> bool {
        self.shape.cache().is_some_and(|cache| cache.block_table.is_some())
    }

    /// The size of the keys and values that one call reads.
    pub fn bytes(&self) -> f64 {
        self.shape.visible_cache_bytes(self.options).unwrap_or(0.0)
    }

    pub fn strides(&self) -> [u64; 4] {
        [self.stride * TOKEN, TOKEN, DIM, 1].map(|stride| stride as u64)
    }

    /// The element of the pool at which a cache's keys (`half` 0) or values (1) start.
    pub fn start(&self, cache: usize, half: usize) -> usize {
        let Extents { batch: rows_or_pages, length: slots, .. } = self.shape.k;
        (2 * cache + half) * ((rows_or_pages - 1) * self.stride + slots) * TOKEN
    }

    /// The elements from there to one token of a sequence.
    pub fn offset(&self, sequence: usize, position: usize) -> usize {
        let slots = self.shape.k.length;
        let (row_or_page, slot) =
            self.shape.cache().map_or((sequence, position), |cache| cache.locate(sequence, position, slots));
        (row_or_page * self.stride + slot) * TOKEN
    }

    /// The elements of the pool that all its caches take.
    pub fn pool_len(&self) -> usize {
        self.start(self.caches, 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Layout;
    use ferroflash::{DType, Device};
    use std::collections::HashSet;

    #[test]
    fn the_cases_of_a_gpu_have_kernels_outgrow_l2_and_read_no_token_twice() {
        let types = Types::pairs(&[DType::Bf16], &[DType::Bf16, DType::E4m3]).unwrap();
        for case in cases(false, &types, 0).unwrap() {
            case.shape.plan(&Device::emulator(), Layout::Bshd, case.options).unwrap();
            assert!(case.bytes() * case.caches as f64 >= ROTATED_BYTES as f64 && case.pool_len() <= 1 << 31);
            let tokens = case
                .shape
                .sequences()
                .enumerate()
                .flat_map(|(index, (_, keys))| (0..keys).map(move |key| (index, key)));
            let offsets: HashSet<_> = tokens.map(|(sequence, position)| case.offset(sequence, position)).collect();
            assert_eq!(
                (2 * case.shape.types.kv.bytes() * TOKEN * offsets.len()) as f64,
                case.bytes(),
                "{}",
                case.shape
            );
            assert!(offsets.iter().all(|offset| offset + TOKEN <= case.start(0, 1)));
        }
    }
}
