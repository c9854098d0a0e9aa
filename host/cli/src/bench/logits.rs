//! Gives N(0, 1) inputs the large logits or the NaN of a pattern, and says which rows a NaN reaches.

use super::cells::{Cell, LAYOUT};
use super::data::{Change, Input, Pattern};
use crate::call::Outputs;
use crate::elements::Elements;
use crate::failure::{Failure, Result};
use crate::inputs::Inputs;
use crate::shape::Shape;
use ferroflash::reference::Row;
use rayon::prelude::*;
use std::fmt;

/// The first column of every query. That of a key then adds the same amount to all its logits.
const LEVER: f32 = 16.0;

/// A pattern, in all heads or in those of the middle KV head.
#[derive(Clone, Copy)]
pub struct Logits {
    pub pattern: &'static Pattern,
    pub in_one_head: bool,
}

fn token_at(position: f64, length: usize) -> usize {
    (position * (length - 1) as f64) as usize
}

impl Logits {
    pub fn has_nan(self) -> bool {
        matches!(self.pattern.change, Change::Nan { .. })
    }

    /// Whether it changes a head of a tensor that has so many.
    fn covers(self, shape: &Shape, head: usize, heads: usize) -> bool {
        let kv_heads = shape.inputs[1][2];
        !self.in_one_head || head * kv_heads / heads == kv_heads / 2
    }

    pub fn apply(self, shape: &Shape, normal: &Inputs) -> Result<Inputs> {
        let key = |logit: f32| logit * (shape.inputs[0][3] as f32).sqrt() / LEVER;
        normal.map(shape.types.q, |tensor, index, x| {
            let Some(&[_, length, heads, dim]) = shape.inputs.get(tensor) else { return x };
            let (token, head, column) = (index / dim / heads % length, index / dim % heads, index % dim);
            let is_at = |position| token == token_at(position, length);
            match (self.pattern.change, [Input::Q, Input::K, Input::V][tensor], column) {
                _ if !self.covers(shape, head, heads) => x,
                (Change::Deviation { logit }, Input::Q, _) => logit * x,
                (Change::Nan { tensor, position }, input, 0) if input == tensor && is_at(position) => f32::NAN,
                (Change::Key { .. } | Change::Offset { .. }, Input::Q, 0) => LEVER,
                (Change::Key { logit, position }, Input::K, 0) if is_at(position) => key(logit),
                (Change::Key { .. }, Input::K, 0) => 0.0,
                (Change::Offset { logit }, Input::K, 0) => key(logit),
                _ => x,
            }
        })
    }

    pub fn sees_nan(self, cell: &Cell, row: Row) -> bool {
        let Change::Nan { tensor, position } = self.pattern.change else { return false };
        let [[_, queries, heads, _], [_, keys, ..], _] = cell.shape.inputs;
        self.covers(&cell.shape, row.head, heads)
            && match tensor {
                Input::Q => row.query == token_at(position, queries),
                _ => cell.options().visible_keys(row.query, queries, keys).contains(&token_at(position, keys)),
            }
    }

    /// Fails unless the output has a NaN in exactly the rows that see one.
    pub fn check_nans(self, cell: &Cell, outputs: &Outputs) -> Result<()> {
        let extents @ [batch, queries, heads, dim] = cell.shape.out();
        let out = Elements::from_bytes(cell.shape.types.out, &outputs.out);
        let is_nan: Vec<_> = out.widened().map(f32::is_nan).collect();
        let (mut extra, mut missing) = (0, 0);
        for n in 0..batch * queries * heads {
            let row = Row { batch: n / heads / queries, query: n / heads % queries, head: n % heads };
            let (has, sees) = (is_nan[LAYOUT.locate(extents, row)..][..dim].contains(&true), self.sees_nan(cell, row));
            extra += usize::from(has && !sees);
            missing += usize::from(sees && !has);
        }
        if extra + missing == 0 {
            return Ok(());
        }
        Err(Failure::Failed(format!("NaN in {extra} rows that see none, and none in {missing} rows that see one")))
    }
}

impl fmt::Display for Logits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.pattern.name, if self.in_one_head { " in one head" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::super::data::DATA;
    use super::*;
    use ferroflash::{DType, Options};
    use half::bf16;

    const EXTENTS: [usize; 4] = [1, 9, 2, 64];

    fn in_one_head(name: &str) -> Logits {
        Logits { pattern: DATA.scores.patterns.iter().find(|pattern| pattern.name == name).unwrap(), in_one_head: true }
    }

    #[test]
    fn a_pattern_gives_its_head_the_logits_that_it_names() {
        let shape = Shape::dense(DType::Bf16, [EXTENTS; 3]);
        let normal = Inputs::generate(shape.types, LAYOUT, &[shape], 0);
        for (name, query, logit) in
            [("middle key 120 above", 3, 0.0), ("middle key 120 above", 4, 120.0), ("offset -8000", 0, -8000.0)]
        {
            let inputs = in_one_head(name).apply(&shape, &normal).unwrap();
            let rows = [0, 1].map(|head| Row { batch: 0, head, query });
            let answers = inputs.reference(&shape, Options::new().causal(true)).unwrap().rows(rows).compute().unwrap();
            for (row, logit) in answers.rows().iter().zip([0.0, logit]) {
                assert!((row.lse - logit).abs() < 5.0, "{name}: {} in {:?}", row.lse, row.row);
            }
        }
    }

    #[test]
    fn a_nan_must_be_in_the_rows_that_see_it_and_in_no_other() {
        let shape = Shape::dense(DType::Bf16, [EXTENTS; 3]);
        let cell = Cell::new(shape, Options::new().causal(true));
        let verdict = |first: usize| {
            let mut out = vec![bf16::ZERO; EXTENTS.iter().product()];
            (first..9).for_each(|query| out[LAYOUT.locate(EXTENTS, Row { batch: 0, head: 1, query })] = bf16::NAN);
            let outputs = Outputs { out: bytemuck::cast_slice(&out).to_vec(), lse: Vec::new(), shape, layout: LAYOUT };
            in_one_head("NaN in v").check_nans(&cell, &outputs).map_err(|failure| failure.to_string())
        };
        assert_eq!(verdict(4), Ok(()));
        assert!(verdict(2).unwrap_err().starts_with("NaN in 2 rows that see none, and none in 0"));
        assert!(verdict(5).unwrap_err().contains("none in 1 rows that see one"));
    }
}
