//! How a call finds its keys in a KV cache, and rotates new ones by rotary embedding.

/// Makes `k` and `v` a cache, in which each sequence has a length of its own. `T` is the interface's kind of tensor.
///
/// | | `k` and `v` |
/// |---|---|
/// | contiguous | (rows, capacity, kv_heads, dim) |
/// | paged | (pages, page size, kv_heads, dim) |
///
/// Every list is i32 with a last stride of 1, and only the kernels read it. They force its numbers into bounds, so bad
/// ones give meaningless rows but no access outside a tensor, and append nothing to a page or row that does not exist.
/// Slots outside a sequence may hold anything.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Cache<T> {
    pub(crate) seqlens: T,
    pub(crate) cu_seqlens_q: Option<T>,
    pub(crate) block_table: Option<T>,
    pub(crate) batch_idx: Option<T>,
    pub(crate) leftpad: Option<T>,
}

impl<T> Cache<T> {
    /// A contiguous cache in which sequence `b` has the first `cache_seqlens[b]` slots of row `b`, before the call
    /// appends any.
    pub fn new(cache_seqlens: impl Into<T>) -> Self {
        Self { seqlens: cache_seqlens.into(), cu_seqlens_q: None, block_table: None, batch_idx: None, leftpad: None }
    }

    /// Packs the queries, with (batch + 1) offsets as in [`Forward::packed`](crate::raw::Forward::packed).
    pub fn packed(self, cu_seqlens_q: impl Into<T>) -> Self {
        Self { cu_seqlens_q: Some(cu_seqlens_q.into()), ..self }
    }

    /// Makes the cache paged: key `j` of sequence `b` is in page `block_table[b][j / page size]`. The table is
    /// (batch, pages of the longest sequence), and entries past a sequence's last page may hold anything.
    pub fn block_table(self, block_table: impl Into<T>) -> Self {
        Self { block_table: Some(block_table.into()), ..self }
    }

    /// Gives sequence `b` row `cache_batch_idx[b]` of a contiguous cache.
    pub fn batch_idx(self, cache_batch_idx: impl Into<T>) -> Self {
        Self { batch_idx: Some(cache_batch_idx.into()), ..self }
    }

    /// Starts sequence `b` at slot `cache_leftpad[b]` of a contiguous cache. Its length still counts from slot 0.
    pub fn leftpad(self, cache_leftpad: impl Into<T>) -> Self {
        Self { leftpad: Some(cache_leftpad.into()), ..self }
    }

    /// Converts each tensor, given its name.
    pub(crate) fn try_map<'a, U, E>(
        &'a self,
        mut convert: impl FnMut(&'a T, &str) -> Result<U, E>,
    ) -> Result<Cache<U>, E> {
        let seqlens = convert(&self.seqlens, "cache_seqlens")?;
        let mut optional = |list: &'a Option<T>, name| list.as_ref().map(|list| convert(list, name)).transpose();
        Ok(Cache {
            seqlens,
            cu_seqlens_q: optional(&self.cu_seqlens_q, "cu_seqlens_q")?,
            block_table: optional(&self.block_table, "block_table")?,
            batch_idx: optional(&self.batch_idx, "cache_batch_idx")?,
            leftpad: optional(&self.leftpad, "cache_leftpad")?,
        })
    }
}

/// Rotary embedding of the queries, and of the keys that a call appends.
///
/// New key `t` of a sequence takes position `cache_seqlens + t`. So does query `t` under a causal mask or a window;
/// otherwise every query takes position `cache_seqlens`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rotary<T> {
    pub(crate) cos: T,
    pub(crate) sin: T,
    pub(crate) interleaved: bool,
}

impl<T> Rotary<T> {
    /// Rotates the pairs of columns `(2t, 2t + 1)` among the first `r`, an even number. Both tables are
    /// (positions, r / 2), in f32 or the type of `q`. A position past their end takes their last row.
    pub fn interleaved(cos: impl Into<T>, sin: impl Into<T>) -> Self {
        Self { cos: cos.into(), sin: sin.into(), interleaved: true }
    }

    /// As [`Rotary::interleaved`], with the pairs `(t, t + r / 2)`, as in GPT-NeoX and Llama.
    pub fn halves(cos: impl Into<T>, sin: impl Into<T>) -> Self {
        Self { interleaved: false, ..Self::interleaved(cos, sin) }
    }

    pub(crate) fn try_map<'a, U, E>(
        &'a self,
        mut convert: impl FnMut(&'a T, &str) -> Result<U, E>,
    ) -> Result<Rotary<U>, E> {
        let Self { cos, sin, interleaved } = self;
        Ok(Rotary { cos: convert(cos, "rotary_cos")?, sin: convert(sin, "rotary_sin")?, interleaved: *interleaved })
    }
}
