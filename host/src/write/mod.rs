//! Writing new tokens to a cache by a slot for each.

mod plan;
mod raw;
mod safe;

/// Tokens to write to a cache, as serving engines do: each to the slot that a list names. `T` is the interface's kind of
/// tensor.
///
/// | tensor | shape | type |
/// |---|---|---|
/// | `slot_mapping` | (tokens) | i32 or i64 |
/// | `k`, `v` | (tokens, kv_heads, dim) | f16 or bf16 |
/// | the caches | (pages, page size, kv_heads, dim) | theirs, or e4m3 |
///
/// Slot `s` is row `s % page size` of page `s / page size`. A token whose number names no slot, such as -1, is skipped.
/// Two tokens must not have the same slot. The strides are those that [`Forward`](crate::raw::Forward) accepts.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct NewTokens<T> {
    slot_mapping: T,
    k: T,
    v: Option<T>,
    descales: [Option<T>; 2],
}

impl<T> NewTokens<T> {
    /// Keys alone, as in MLA, where they contain their values.
    pub fn new(slot_mapping: impl Into<T>, k: impl Into<T>) -> Self {
        Self { slot_mapping: slot_mapping.into(), k: k.into(), v: None, descales: [None, None] }
    }

    /// Adds their values.
    pub fn values(self, v: impl Into<T>) -> Self {
        Self { v: Some(v.into()), ..self }
    }

    /// For an e4m3 cache: the keys are divided by these f32 (kv_heads), and saturate. The default is 1.
    pub fn k_descale(mut self, descale: impl Into<T>) -> Self {
        self.descales[0] = Some(descale.into());
        self
    }

    /// As [`Self::k_descale`], for the values.
    pub fn v_descale(mut self, descale: impl Into<T>) -> Self {
        self.descales[1] = Some(descale.into());
        self
    }

    /// Converts each tensor, given its name.
    fn try_map<U, E>(&self, convert: impl Fn(&T, &str) -> Result<U, E>) -> Result<NewTokens<U>, E> {
        let optional = |tensor: &Option<T>, name| tensor.as_ref().map(|tensor| convert(tensor, name)).transpose();
        Ok(NewTokens {
            slot_mapping: convert(&self.slot_mapping, "slot_mapping")?,
            k: convert(&self.k, "k")?,
            v: optional(&self.v, "v")?,
            descales: [optional(&self.descales[0], "k_descale")?, optional(&self.descales[1], "v_descale")?],
        })
    }
}
