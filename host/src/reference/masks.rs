//! What a boolean mask or a block mask hides, and what a bias adds.

use super::sequence::{Blocks, Placed};
use super::{Array, Row};
use crate::inputs::OptionalInputs;

pub(super) struct Masks<'a> {
    pub optional: &'a OptionalInputs<Array<'a>>,
}

impl Masks<'_> {
    /// Whether the row sees one of its [`Placed::keys`].
    pub fn shows(&self, Placed { row: Row { batch, head, query }, blocks, .. }: &Placed, position: usize) -> bool {
        let OptionalInputs { mask, bias, block_mask, indices, .. } = self.optional;
        let is_covered = |array: &Array| array.shape().last().is_some_and(|&keys| keys == 1 || position < keys);
        let in_block = |(size, listed): &Blocks| match listed.get(&(position / size)) {
            Some(&Some(pattern)) => block_mask.and_then(|mask| mask.partial).is_some_and(|[_, bits]| {
                bits.element::<i32>(bits.offset(&[pattern, query % size, position % size / 32])) >> (position % 32) & 1
                    == 1
            }),
            entry => entry.is_some(),
        };
        mask.iter().chain(bias).all(is_covered)
            && mask.is_none_or(|mask| mask.number([*batch, *head, *query, position]) != 0.0)
            && indices.is_none_or(|lists| lists.element::<i32>(lists.offset(&[*batch, *query, position])) >= 0)
            && blocks.as_ref().is_none_or(in_block)
    }

    /// The index along the last axis of the bias or of the relative bias, for a key that the row sees.
    pub fn bias_column(&self, placed: &Placed, position: usize) -> Option<usize> {
        let last = self.optional.any_bias()?.1.shape().last()? - 1;
        let column = match self.optional.relative_bias {
            Some(_) => position as i64 - placed.diagonal + last as i64 / 2,
            None => position as i64,
        };
        Some(column.clamp(0, last as i64) as usize)
    }

    pub fn bias(&self, placed: &Placed, position: usize) -> Option<f32> {
        let (Row { batch, head, query }, column) = (placed.row, self.bias_column(placed, position)?);
        let dense = self.optional.bias.map(|bias| bias.number([batch, head, query, column]));
        dense.or(self.optional.relative_bias.map(|bias| bias.number([head, column])))
    }
}
