//! The tensors that a forward pass reads, behind the builders of all three interfaces. Not a stable interface.

mod setters;

pub(crate) use setters::setters;

use crate::{BlockMask, Cache, Rotary};
use std::convert::Infallible;

pub(crate) const OFFSET_NAMES: [&str; 2] = ["cu_seqlens_q", "cu_seqlens_k"];
pub(crate) const CACHE_NAMES: [&str; 2] = ["k_cache", "v_cache"];
pub(crate) const DESCALE_NAMES: [&str; 3] = ["q_descale", "k_descale", "v_descale"];

/// The tensors that a forward pass reads, in whichever form an interface holds them.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<T> {
    pub q: T,
    pub k: T,
    pub v: T,
    pub optional: OptionalInputs<T>,
    /// The caches to which `k` and `v` are appended. It must stay private, or the safe interface could be made to
    /// write through a shared borrow.
    pub(crate) targets: Option<[T; 2]>,
}

/// The tensors beside Q, K and V.
#[derive(Clone, Copy, Debug)]
pub struct OptionalInputs<T> {
    /// Of the queries and of the keys.
    pub offsets: Option<[T; 2]>,
    pub cache: Option<Cache<T>>,
    pub rotary: Option<Rotary<T>>,
    pub alibi_slopes: Option<T>,
    pub sinks: Option<T>,
    /// Of Q, K and V.
    pub descales: [Option<T>; 3],
    /// The probability, and the seed and the offset.
    pub dropout: Option<(f32, T)>,
    pub key_ranges: Option<T>,
    pub mask: Option<T>,
    pub block_mask: Option<BlockMask<T>>,
    pub bias: Option<T>,
    pub relative_bias: Option<T>,
    pub qv: Option<T>,
    pub indices: Option<T>,
}

impl<T> OptionalInputs<T> {
    pub const NONE: Self = Self {
        offsets: None,
        cache: None,
        rotary: None,
        alibi_slopes: None,
        sinks: None,
        descales: [None, None, None],
        dropout: None,
        key_ranges: None,
        mask: None,
        block_mask: None,
        bias: None,
        relative_bias: None,
        qv: None,
        indices: None,
    };

    /// Converts each tensor, given its name.
    pub fn try_map<'a, U, E>(
        &'a self,
        mut convert: impl FnMut(&'a T, &str) -> Result<U, E>,
    ) -> Result<OptionalInputs<U>, E> {
        let mut one = |tensor: &'a Option<T>, name| tensor.as_ref().map(|tensor| convert(tensor, name)).transpose();
        let [q, k, v] = &self.descales;
        Ok(OptionalInputs {
            alibi_slopes: one(&self.alibi_slopes, "alibi_slopes")?,
            sinks: one(&self.sinks, "sinks")?,
            descales: [one(q, DESCALE_NAMES[0])?, one(k, DESCALE_NAMES[1])?, one(v, DESCALE_NAMES[2])?],
            key_ranges: one(&self.key_ranges, "key_ranges")?,
            mask: one(&self.mask, "mask")?,
            bias: one(&self.bias, "bias")?,
            relative_bias: one(&self.relative_bias, "relative_bias")?,
            qv: one(&self.qv, "qv")?,
            indices: one(&self.indices, "indices")?,
            block_mask: self.block_mask.as_ref().map(|mask| mask.try_map(&mut convert)).transpose()?,
            offsets: try_map_pair(&self.offsets, OFFSET_NAMES, &mut convert)?,
            cache: self.cache.as_ref().map(|cache| cache.try_map(&mut convert)).transpose()?,
            rotary: self.rotary.as_ref().map(|rotary| rotary.try_map(&mut convert)).transpose()?,
            dropout: self.dropout.as_ref().map(|(p, state)| Ok((*p, convert(state, "rng_state")?))).transpose()?,
        })
    }

    pub fn map<'a, U>(&'a self, mut convert: impl FnMut(&'a T) -> U) -> OptionalInputs<U> {
        let Ok(converted) = self.try_map(|tensor, _| Ok::<_, Infallible>(convert(tensor)));
        converted
    }

    /// The bias or the relative bias, with its name.
    pub fn any_bias(&self) -> Option<(&'static str, &T)> {
        let named = |name, bias| Option::map(bias, |bias| (name, bias));
        named("bias", self.bias.as_ref()).or(named("relative_bias", self.relative_bias.as_ref()))
    }

    pub(crate) fn query_offsets(&self) -> Option<&T> {
        self.offsets.as_ref().map(|[queries, _]| queries).or_else(|| self.cache.as_ref()?.cu_seqlens_q.as_ref())
    }
}

impl<T> Inputs<T> {
    pub fn new(q: T, k: T, v: T, optional: OptionalInputs<T>) -> Self {
        Self { q, k, v, optional, targets: None }
    }

    /// Converts each tensor, given its name.
    pub(crate) fn try_map<'a, U, E>(
        &'a self,
        mut convert: impl FnMut(&'a T, &str) -> Result<U, E>,
    ) -> Result<Inputs<U>, E> {
        Ok(Inputs {
            q: convert(&self.q, "q")?,
            k: convert(&self.k, "k")?,
            v: convert(&self.v, "v")?,
            optional: self.optional.try_map(&mut convert)?,
            targets: try_map_pair(&self.targets, CACHE_NAMES, &mut convert)?,
        })
    }

    pub(crate) fn map<'a, U>(&'a self, mut convert: impl FnMut(&'a T) -> U) -> Inputs<U> {
        let Ok(converted) = self.try_map(|tensor, _| Ok::<_, Infallible>(convert(tensor)));
        converted
    }

    pub(crate) fn all(&self) -> Vec<T>
    where
        T: Copy,
    {
        let mut all = Vec::new();
        self.map(|&tensor| all.push(tensor));
        all
    }

    /// The keys and the values that are attended to, with their names.
    pub(crate) fn attended(&self) -> [(&'static str, &T); 2] {
        match &self.targets {
            Some([k, v]) => [(CACHE_NAMES[0], k), (CACHE_NAMES[1], v)],
            None => [("k", &self.k), ("v", &self.v)],
        }
    }
}

pub(crate) fn try_map_pair<'a, T, U, E>(
    pair: &'a Option<[T; 2]>,
    names: [&str; 2],
    mut convert: impl FnMut(&'a T, &str) -> Result<U, E>,
) -> Result<Option<[U; 2]>, E> {
    pair.as_ref().map(|[a, b]| Ok([convert(a, names[0])?, convert(b, names[1])?])).transpose()
}
