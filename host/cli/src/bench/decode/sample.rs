//! The rows of a case that are checked, and their right answers.

use super::cases::{Case, DIM, HEADS, KV_HEADS};
use super::pool::Pool;
use crate::failure::Result;
use ferroflash::reference::{Array, Expected, Reference, Row};
use half::bf16;
use rayon::prelude::*;

/// The query heads of one KV head.
pub const GROUP: usize = HEADS / KV_HEADS;

/// One query's heads over one KV head, in the launch on one cache.
pub struct Sample {
    cache: usize,
    /// The first of its rows.
    row: Row,
    pub expected: Expected,
}

impl Sample {
    /// One for each KV head, spread from the first query of the first launch to the last query of the last.
    pub fn spread(case: &Case, pool: &Pool, q: &[bf16]) -> Result<Vec<Self>> {
        let sequences: Vec<_> = case.shape.sequences().collect();
        let sample = |kv_head: usize| {
            let pick = |count: usize| kv_head * (count - 1) / (KV_HEADS - 1);
            let (cache, sequence) = (pick(case.caches), pick(sequences.len()));
            let (queries, keys) = sequences[sequence];
            let token = sequences[..sequence].iter().map(|(queries, _)| queries).sum::<usize>() + pick(queries);
            let seen = case.options.visible_keys(pick(queries), queries, keys);
            let [k, v] = [0, 1].map(|half| {
                let start = case.start(cache, half) + kv_head * DIM;
                pool.gather(seen.clone().map(|position| start + case.offset(sequence, position)), DIM)
            });
            let (head, shape, seqlen) = (kv_head * GROUP, [1, seen.len(), 1, DIM], case.shape.q.length);
            let q = Array::new(&q[(token * HEADS + head) * DIM..][..GROUP * DIM], &[1, 1, GROUP, DIM])?;
            let [k, v] = [&k, &v].map(|bytes| Array::from_bytes(bytes, case.shape.types.kv, &shape));
            let descale = |index: usize| {
                let table = case.shape.extras.descales[index].as_ref();
                table.map(|table| Array::new(&table.values[kv_head..=kv_head], &[1])).transpose()
            };
            let expected = Reference::new(q, k?, v?).k_descale(descale(1)?).v_descale(descale(2)?).compute()?;
            Ok(Self { cache, row: Row { batch: token / seqlen, head, query: token % seqlen }, expected })
        };
        (0..KV_HEADS).into_par_iter().map(sample).collect()
    }

    /// Where one of its heads starts among the outputs of all launches, and where it is among their LSEs.
    pub fn locate(&self, case: &Case, member: usize) -> (usize, usize) {
        let ([batch, _, seqlen], Row { query, .. }) = (case.shape.lse(), self.row);
        let (batch, head) = (self.cache * batch + self.row.batch, self.row.head + member);
        (((batch * seqlen + query) * HEADS + head) * DIM, (batch * HEADS + head) * seqlen + query)
    }

    pub fn describe(&self) -> String {
        let Row { batch, head, query } = self.row;
        format!("cache {}, batch {batch}, query {query}, heads from {head}", self.cache)
    }
}
