//! `bench --cases`: the cells of the models' shapes and of the scores.

use super::cells::{Cell, or};
use super::data::{DATA, Dense};
use super::logits::Logits;
use crate::args::{BenchArgs, DTYPES, Group};
use crate::failure::{Result, refuse};
use crate::problem::{Dropout, Extents, Shape};
use crate::setup;
use ferroflash::{DType, Device, Options};

/// The emulator gets at most so many queries and keys, in one sequence with at most two KV heads.
const EMULATOR_LENGTH: usize = 136;

pub fn cells(args: &BenchArgs, device: &Device) -> Result<Vec<Cell>> {
    let mut cells = Vec::new();
    for group in &args.cases {
        cells.extend(match group {
            Group::Models => models(args, device)?,
            Group::Scores => scores(args, device)?,
        });
    }
    let has =
        |cell: &Cell, word: &String| cell.case().is_some_and(|name| name.to_lowercase().contains(&word.to_lowercase()));
    if let Some(word) = args.matches.iter().find(|word| !cells.iter().any(|cell| has(cell, word))) {
        let first = cells.iter().filter(|cell| cell.shape.types == cells[0].shape.types);
        let names: Vec<_> = first.filter_map(Cell::case).collect();
        refuse!("--match {word} is in no case's name; expected a part of one of: {}", names.join(", "));
    }
    cells.retain(|cell| args.matches.is_empty() || args.matches.iter().any(|word| has(cell, word)));
    Ok(cells)
}

fn models(args: &BenchArgs, device: &Device) -> Result<Vec<Cell>> {
    let of_type = |&dtype| DATA.models.iter().map(move |model| cell(&model.name, &model.shape, dtype, args, device));
    or(&args.dtype, &[DType::Bf16]).iter().flat_map(of_type).collect()
}

/// N(0, 1) inputs, then each pattern. Gradients through a NaN have no right value to check.
fn scores(args: &BenchArgs, device: &Device) -> Result<Vec<Cell>> {
    if args.dtype.contains(&DType::E4m3) {
        refuse!("--dtype is e4m3, which cannot hold the large logits of --cases scores; expected bf16 or f16");
    }
    let named = |name: &String| DTYPES.into_iter().find(|dtype| dtype.to_string() == *name);
    let (usual, mut cells) = (Vec::from_iter(DATA.scores.dtypes.iter().filter_map(named)), Vec::new());
    for &dtype in or(&args.dtype, &usual) {
        let normal = cell("N(0, 1)", &DATA.scores.shape, dtype, args, device)?;
        cells.push(normal.clone());
        for in_one_head in [false, true] {
            let all = DATA.scores.patterns.iter().map(|pattern| Logits { pattern, in_one_head });
            let checkable = all.filter(|logits| !(normal.shape.backward && logits.has_nan()));
            cells.extend(checkable.map(|logits| normal.clone().with_logits(logits)));
        }
    }
    Ok(cells)
}

fn cell(name: &'static str, dense: &Dense, dtype: DType, args: &BenchArgs, device: &Device) -> Result<Cell> {
    let (keys, kv_heads) = (dense.keys.unwrap_or(dense.queries), dense.kv_heads.unwrap_or(dense.heads));
    let q = Extents { batch: dense.batch, length: dense.queries, heads: dense.heads, dim: dense.head_dim };
    let k = Extents { length: keys, heads: kv_heads, ..q };
    let mut inputs = [q, k, Extents { dim: dense.value_dim.unwrap_or(k.dim), ..k }];
    if device.is_emulator() {
        inputs = inputs.map(|Extents { length, heads, dim, .. }| Extents {
            batch: 1,
            length: length.min(EMULATOR_LENGTH),
            heads: heads / kv_heads * kv_heads.min(2),
            dim,
        });
    }
    let mut shape = Shape::dense(dtype, inputs);
    shape.extras_mut().dropout =
        dense.dropout_p.map(|probability| Dropout { probability, state: [args.sizes.seed, 0] });
    let shape = setup::with_backward(setup::seeded(shape)?, args.backward)?;
    Ok(Cell::new(shape, Options::new().causal(dense.causal)).named(name))
}
