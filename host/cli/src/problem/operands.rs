//! The large inputs of a problem, by name.

use crate::failure::Result;
use serde::Deserialize;
use std::ops::{Index, IndexMut};

/// A large input. Its number seeds its draws, so a new one goes last.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operand {
    Q,
    K,
    V,
    KNew,
    VNew,
    Dout,
    Qv,
}

impl Operand {
    pub const ALL: &[Self] = &[Self::Q, Self::K, Self::V, Self::KNew, Self::VNew, Self::Dout, Self::Qv];
    /// Those that every problem has. Only they may be e4m3, and their numbers are the places of their descales.
    pub const QKV: [Self; 3] = [Self::Q, Self::K, Self::V];

    /// Its name in a file.
    pub fn name(self) -> &'static str {
        Operands { q: "q", k: "k", v: "v", k_new: "k_new", v_new: "v_new", dout: "dout", qv: "qv" }[self]
    }
}

/// Something for each large input.
#[derive(Clone, PartialEq)]
pub struct Operands<T> {
    pub q: T,
    pub k: T,
    pub v: T,
    /// The keys that are appended to the cache `k`.
    pub k_new: T,
    pub v_new: T,
    pub dout: T,
    /// In MLA, the part of the queries that meets the values.
    pub qv: T,
}

impl<T> Operands<T> {
    pub fn from_fn(mut make: impl FnMut(Operand) -> T) -> Self {
        use Operand::{Dout, K, KNew, Q, Qv, V, VNew};
        Self {
            q: make(Q),
            k: make(K),
            v: make(V),
            k_new: make(KNew),
            v_new: make(VNew),
            dout: make(Dout),
            qv: make(Qv),
        }
    }

    pub fn try_from_fn(make: impl FnMut(Operand) -> Result<T>) -> Result<Self> {
        let Operands { q, k, v, k_new, v_new, dout, qv } = Operands::from_fn(make);
        Ok(Self { q: q?, k: k?, v: v?, k_new: k_new?, v_new: v_new?, dout: dout?, qv: qv? })
    }
}

impl<T> Index<Operand> for Operands<T> {
    type Output = T;

    fn index(&self, operand: Operand) -> &T {
        match operand {
            Operand::Q => &self.q,
            Operand::K => &self.k,
            Operand::V => &self.v,
            Operand::KNew => &self.k_new,
            Operand::VNew => &self.v_new,
            Operand::Dout => &self.dout,
            Operand::Qv => &self.qv,
        }
    }
}

impl<T> IndexMut<Operand> for Operands<T> {
    fn index_mut(&mut self, operand: Operand) -> &mut T {
        match operand {
            Operand::Q => &mut self.q,
            Operand::K => &mut self.k,
            Operand::V => &mut self.v,
            Operand::KNew => &mut self.k_new,
            Operand::VNew => &mut self.v_new,
            Operand::Dout => &mut self.dout,
            Operand::Qv => &mut self.qv,
        }
    }
}
