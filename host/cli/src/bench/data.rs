//! The parts of `bench/cases.json` that need no PyTorch. The comparisons with other libraries read the same file.

use crate::args::Mask;
use crate::problem::Operand;
use serde::Deserialize;
use std::sync::LazyLock;

pub static DATA: LazyLock<Data> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../../../bench/cases.json")).expect("cases.json is valid"));

#[derive(Deserialize)]
pub struct Data {
    pub grid: Grid,
    pub decode: Vec<Batch>,
    pub models: Vec<Model>,
    pub scores: Scores,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grid {
    pub head_dims: Vec<usize>,
    pub masks: Vec<Mask>,
    pub lengths: Vec<usize>,
    pub tokens: usize,
    pub width: usize,
}

/// So many sequences, of so many queries and keys each.
pub type Run = (usize, usize, usize);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Batch {
    pub name: String,
    pub runs: Vec<Run>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    pub name: String,
    pub shape: Dense,
}

/// A dense batch. The keys and values are like the queries, where it does not say.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dense {
    pub batch: usize,
    pub queries: usize,
    pub keys: Option<usize>,
    pub heads: usize,
    pub kv_heads: Option<usize>,
    pub head_dim: usize,
    pub value_dim: Option<usize>,
    #[serde(default)]
    pub causal: bool,
    pub dropout_p: Option<f32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scores {
    pub shape: Dense,
    pub dtypes: Vec<String>,
    pub patterns: Vec<Pattern>,
}

#[derive(Deserialize)]
pub struct Pattern {
    pub name: String,
    #[serde(flatten)]
    pub change: Change,
}

/// What becomes of N(0, 1) inputs. A position runs from 0 at the first token to 1 at the last.
#[derive(Clone, Copy, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Change {
    /// One key's logits rise by so much.
    Key { logit: f32, position: f64 },
    /// All logits do.
    Offset { logit: f32 },
    /// The logits get this deviation.
    Deviation { logit: f32 },
    /// One token gets one NaN.
    Nan { tensor: Operand, position: f64 },
}
