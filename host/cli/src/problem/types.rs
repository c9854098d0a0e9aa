//! The element types of a problem.

use super::operands::Operands;
use crate::failure::{Result, refuse};
use ferroflash::DType;
use serde_json::{Value, json};
use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Types {
    pub q: DType,
    /// That of `q`, or e4m3.
    pub kv: DType,
    /// That of `q`, unless that is e4m3.
    pub out: DType,
}

impl From<DType> for Types {
    fn from(dtype: DType) -> Self {
        Self { q: dtype, kv: dtype, out: dtype.output() }
    }
}

impl Types {
    /// As `--dtype` and `--kv-dtype` ask.
    pub fn new(q: DType, kv: Option<DType>) -> Result<Self> {
        match kv.unwrap_or(q) {
            kv if kv == q || kv == DType::E4m3 => Ok(Self { kv, ..q.into() }),
            kv if q == DType::E4m3 => refuse!("--kv-dtype is {kv}; expected e4m3, like the queries"),
            kv => refuse!("--kv-dtype is {kv}; expected e4m3, or the queries' {q}"),
        }
    }

    /// The pairs that go together. Each type of either list must be in one.
    pub fn pairs(queries: &[DType], keys: &[DType]) -> Result<Vec<Self>> {
        let of = |q| keys.iter().filter_map(move |&kv| Self::new(q, Some(kv)).ok());
        let pairs: Vec<_> = queries.iter().flat_map(|&q| of(q).chain(keys.is_empty().then(|| q.into()))).collect();
        let lone_q = queries.iter().find(|&&q| pairs.iter().all(|pair| pair.q != q)).map(|&q| (q, keys[0]));
        let lone_kv = keys.iter().find(|&&kv| pairs.iter().all(|pair| pair.kv != kv)).map(|&kv| (queries[0], kv));
        lone_q.or(lone_kv).map(|(q, kv)| Self::new(q, Some(kv))).transpose()?;
        Ok(pairs)
    }

    /// With the output that `--out-dtype` asks for.
    pub fn writing(self, out: Option<DType>) -> Result<Self> {
        match out.unwrap_or(self.out) {
            out if self.q == DType::E4m3 || out == self.q => Ok(Self { out, ..self }),
            out => refuse!("--out-dtype is {out}; expected the queries' {}, unless they are e4m3", self.q),
        }
    }

    pub fn has_e4m3(self) -> bool {
        self.kv == DType::E4m3
    }

    pub fn stored(self) -> Operands<DType> {
        Operands { q: self.q, k: self.kv, v: self.kv, k_new: self.q, v_new: self.q, dout: self.out, qv: self.q }
    }

    /// For a table: that of the queries, and after a slash any other of the keys and values.
    pub fn label(self) -> String {
        if self.kv == self.q { self.q.to_string() } else { format!("{}/{}", self.q, self.kv) }
    }

    pub fn to_json(self) -> Value {
        json!({ "dtype": self.q.to_string(), "kv_dtype": self.kv.to_string(), "out_dtype": self.out.to_string() })
    }
}

impl fmt::Display for Types {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { q, kv, .. } if kv != q => write!(f, "{q} over {kv} keys and values"),
            Self { q, out, .. } if out != q => write!(f, "{q} to {out}"),
            Self { q, .. } => q.fmt(f),
        }
    }
}
