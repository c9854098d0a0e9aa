//! What a problem costs in memory and in arithmetic.

use super::extents::Extents;
use super::operands::Operand;
use super::shape::Shape;
use ferroflash::{DType, Options};

impl Shape {
    /// The size of the inputs, the output, the LSE and any gradients together.
    pub fn bytes(&self) -> f64 {
        let count = |extents: &[usize]| extents.iter().map(|&extent| extent as f64).product::<f64>();
        let size = |extents: Extents, dtype: DType| count(&extents.to_array()) * dtype.bytes() as f64;
        let (extents, dtypes) = (self.extents(), self.types.stored());
        let inputs: f64 = Operand::ALL.iter().map(|&operand| size(extents[operand], dtypes[operand])).sum();
        let gradients: f64 = [self.q, self.k, self.v].map(|extents| size(extents, self.types.q)).iter().sum();
        let results = size(self.out(), self.types.out) + count(&self.lse()) * DType::F32.bytes() as f64;
        inputs + results + if self.backward { gradients } else { 0.0 }
    }

    /// The query-key pairs that the mask leaves, over all sequences and heads. As is usual, a plain causal mask's
    /// diagonal counts half, and so a causal square is half a full one.
    pub fn visible_pairs(&self, options: Options) -> f64 {
        let Extents { batch, heads, .. } = self.q;
        let diagonal = if options.causal && options.window.0.is_none() { 0.5 } else { 0.0 };
        let of_sequence = |queries, keys| {
            let of_row = |query| (options.visible_keys(query, queries, keys).len() as f64 - diagonal).max(0.0);
            (0..queries).map(of_row).fold(0.0, |sum, pairs| sum + pairs)
        };
        let of_head = if self.is_packed() || self.cache().is_some() {
            self.sequences().fold(0.0, |sum, (queries, keys)| sum + of_sequence(queries, keys))
        } else if batch == 0 {
            0.0
        } else {
            batch as f64 * of_sequence(self.q.length, self.seqlen_k())
        };
        heads as f64 * of_head
    }

    /// The usual count: two multiplications over the visible pairs, or for a backward pass five.
    pub fn flops(&self, options: Options) -> f64 {
        let factor = if self.backward { 2.5 } else { 1.0 };
        factor * 2.0 * self.visible_pairs(options) * (self.score_dim() + self.v.dim) as f64
    }

    /// The size of the cached keys and values that some query sees.
    pub fn visible_cache_bytes(&self, options: Options) -> Option<f64> {
        self.cache()?;
        let seen = self.sequences().filter(|&(queries, _)| queries > 0).map(|(queries, keys)| {
            let [first, last] = [0, queries - 1].map(|query| options.visible_keys(query, queries, keys));
            (first.start..last.end).len()
        });
        Some(
            seen.sum::<usize>() as f64
                * (self.k.heads * (self.k.dim + self.extents().v.dim) * self.types.kv.bytes()) as f64,
        )
    }
}
