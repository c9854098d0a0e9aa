//! Gives N(0, 1) inputs the large logits or the NaN of a pattern, and says which rows a NaN reaches.

use super::data::{Change, Pattern};
use crate::failure::{Failure, Result};
use crate::problem::{Extents, Operand, Shape};
use crate::tensors::{Elements, Inputs, Outputs};
use ferroflash::Options;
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
        let kv_heads = shape.k.heads;
        !self.in_one_head || head * kv_heads / heads == kv_heads / 2
    }

    pub fn apply(self, shape: &Shape, normal: &Inputs) -> Result<Inputs> {
        let key = |logit: f32| logit * (shape.q.dim as f32).sqrt() / LEVER;
        let extents = shape.extents();
        normal.map(shape.types.q, |operand, index, x| {
            if !Operand::QKV.contains(&operand) {
                return x;
            }
            let Extents { length, heads, dim, .. } = extents[operand];
            let (token, head, column) = (index / dim / heads % length, index / dim % heads, index % dim);
            let is_at = |position| token == token_at(position, length);
            match (self.pattern.change, operand, column) {
                _ if !self.covers(shape, head, heads) => x,
                (Change::Deviation { logit }, Operand::Q, _) => logit * x,
                (Change::Nan { tensor, position }, input, 0) if input == tensor && is_at(position) => f32::NAN,
                (Change::Key { .. } | Change::Offset { .. }, Operand::Q, 0) => LEVER,
                (Change::Key { logit, position }, Operand::K, 0) if is_at(position) => key(logit),
                (Change::Key { .. }, Operand::K, 0) => 0.0,
                (Change::Offset { logit }, Operand::K, 0) => key(logit),
                _ => x,
            }
        })
    }

    pub fn sees_nan(self, shape: &Shape, options: Options, row: Row) -> bool {
        let Change::Nan { tensor, position } = self.pattern.change else { return false };
        let (queries, keys) = (shape.q.length, shape.k.length);
        self.covers(shape, row.head, shape.q.heads)
            && match tensor {
                Operand::Q => row.query == token_at(position, queries),
                _ => options.visible_keys(row.query, queries, keys).contains(&token_at(position, keys)),
            }
    }

    /// Fails unless the output has a NaN in exactly the rows that see one.
    pub fn check_nans(self, outputs: &Outputs, options: Options) -> Result<()> {
        let Outputs { shape, layout, .. } = outputs;
        let extents @ Extents { length: queries, heads, dim, .. } = shape.out();
        let out = Elements::from_bytes(shape.types.out, &outputs.out);
        let is_nan: Vec<_> = out.widened().map(f32::is_nan).collect();
        let (mut extra, mut missing) = (0, 0);
        for n in 0..extents.rows() {
            let row = Row { batch: n / heads / queries, query: n / heads % queries, head: n % heads };
            let has = is_nan[layout.locate(extents, row)..][..dim].contains(&true);
            let sees = self.sees_nan(shape, options, row);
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
    use crate::problem::Layout;
    use ferroflash::DType;
    use half::bf16;

    const LAYOUT: Layout = Layout::Bshd;
    const EXTENTS: [usize; 4] = [1, 9, 2, 64];

    fn in_one_head(name: &str) -> Logits {
        Logits { pattern: DATA.scores.patterns.iter().find(|pattern| pattern.name == name).unwrap(), in_one_head: true }
    }

    #[test]
    fn a_pattern_gives_its_head_the_logits_that_it_names() {
        let shape = Shape::dense(DType::Bf16, [EXTENTS; 3]);
        let normal = Inputs::generate(shape.types, LAYOUT, std::slice::from_ref(&shape), 0);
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
        let verdict = |first: usize| {
            let mut out = vec![bf16::ZERO; EXTENTS.iter().product()];
            (first..9).for_each(|query| out[LAYOUT.locate(shape.out(), Row { batch: 0, head: 1, query })] = bf16::NAN);
            let outputs = Outputs {
                out: bytemuck::cast_slice(&out).to_vec(),
                lse: Vec::new(),
                shape: shape.clone(),
                layout: LAYOUT,
            };
            in_one_head("NaN in v")
                .check_nans(&outputs, Options::new().causal(true))
                .map_err(|failure| failure.to_string())
        };
        assert_eq!(verdict(4), Ok(()));
        assert!(verdict(2).unwrap_err().starts_with("NaN in 2 rows that see none, and none in 0"));
        assert!(verdict(5).unwrap_err().contains("none in 1 rows that see one"));
    }
}
