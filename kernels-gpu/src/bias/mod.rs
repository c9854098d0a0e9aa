//! An additive bias: a number for each score, which is added after the scale, the softcap and ALiBi.

mod stage;

pub(crate) use stage::BiasStage;

use crate::arch;
use crate::tensor::Tensor;
use crate::tile::{Accumulator, Element, Extent, column, lane};
use crate::work::{Rows, Sequence};

/// Where the bias is. Kernels read it in *chunks*: one query's numbers for 8 keys from a multiple of 8, aligned to 16
/// bytes. The host [copies](crate::prepare::bias) a bias that does not lie so.
///
/// A dense bias has a row of chunks for each query. A relative one has one row for all of them, with a chunk for each
/// distance from the query to the chunk's first key. Keys outside a row get its nearest chunk.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Bias {
    /// Its address is 0 if there is no bias.
    pub rows: Tensor,
    /// A key's chunk has the index `key + origin - slope * position`, for a query at that position.
    pub origin: i32,
    /// 1 in a relative bias, and otherwise 0.
    pub slope: u32,
    pub last_index: i32,
    /// The bytes from one index to the next.
    pub step: u32,
    /// 1 if it holds f32, and 0 if the queries' type.
    pub is_f32: u32,
    /// What is left to do of the scale after the score mod, which then gives logits.
    pub factor: f32,
}

/// One query's row of the bias.
#[derive(Clone, Copy)]
pub(crate) struct BiasRow {
    address: u64,
    origin: i32,
}

impl Bias {
    #[inline]
    pub(crate) fn exists(&self) -> bool {
        self.rows.address != 0
    }

    #[inline]
    pub(crate) fn row(&self, sequence: &Sequence, token: u32, head: u32) -> BiasRow {
        BiasRow {
            address: self.rows.row(sequence.batch, sequence.first_query + token, head),
            origin: self.origin.wrapping_sub(self.slope as i32 * sequence.position(token)),
        }
    }

    /// The address of a row's chunk from `key`, a multiple of 8.
    #[inline]
    fn chunk(&self, row: BiasRow, key: u32) -> u64 {
        row.address + row.origin.wrapping_add(key as i32).min(self.last_index).max(0) as u32 as u64 * self.step as u64
    }

    /// Whether every row holds the keys before `end`, one after the other.
    #[inline]
    fn is_dense_before(&self, end: u32) -> bool {
        self.slope == 0 && end <= self.last_index as u32 + 8
    }

    /// Turns the scores of a block into logits, straight from global memory. The rows are queries and the columns the
    /// keys from `start`; or, given the `streamed_head` whose queries the columns are, the rows are keys.
    ///
    /// # Safety
    /// The bias exists, and covers the sequence.
    #[inline]
    pub(crate) unsafe fn add<E: Element, W: Extent>(
        &self,
        scores: &mut Accumulator<W>,
        rows: &Rows,
        streamed_head: Option<u32>,
        start: u32,
    ) {
        if streamed_head.is_some() && rows.tile.sequence.transposed().queries == 0 {
            return;
        }
        // The address of an entry's chunk, and its place in that.
        let locate = |row: usize, offset: usize| match streamed_head {
            None => {
                let query = rows.mine()[row];
                let of_query = self.row(&rows.tile.sequence, query.token, query.head);
                (self.chunk(of_query, start + offset as u32 / 8 * 8), column() + offset as u32 % 2)
            }
            Some(head) => {
                let sequence = rows.tile.sequence.transposed();
                let token = (start + column() + offset as u32).min(sequence.queries.saturating_sub(1));
                (
                    self.chunk(self.row(&sequence, token, head), rows.tile.token + rows.first + 8 * row as u32),
                    lane() / 4,
                )
            }
        };
        if self.is_f32 != 0 {
            scores.update(|score, row, offset| {
                let (chunk, place) = locate(row, offset);
                arch::fma(score, self.factor, f32::from_bits(arch::load_global(chunk + 4 * place as u64)))
            });
        } else {
            scores.update(|score, row, offset| {
                let (chunk, place) = locate(row, offset);
                arch::fma(score, self.factor, E::unpack(arch::load_global_u16(chunk + 2 * place as u64))[0])
            });
        }
    }
}
