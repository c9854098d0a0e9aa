//! Block sparsity: which blocks of keys each block of queries sees.

mod build;

/// A mask as lists of blocks. `T` is the interface's kind of tensor.
///
/// The scores are cut into square blocks. Each row of blocks has a list of those that are visible, in any order and
/// without repeats. A listed block is *full*, or it is *partial* and has a pattern of bits.
///
/// | i32 tensor | shape | holds |
/// |---|---|---|
/// | `counts` | (batch, heads, rows of blocks) | the length of each list |
/// | `indices` | the same, then the room of a list | each entry's column of blocks |
/// | `patterns` | as `indices` | each entry's pattern in `bits`, or -1 if its block is full |
/// | `bits` | (patterns, block size or 1, block size / 32) | for query `i` and key `j` of a block, bit `j % 32` of `[i][j / 32]` |
///
/// Each of the first three axes may be 1, and is then broadcast. With packed queries there is no batch axis, and the
/// rows count the tokens of the whole batch. Columns always count from a sequence's first key. `bits` is contiguous, and
/// the lists have a last stride of 1.
///
/// Only the kernels read the tensors, so their numbers may change under a CUDA graph. They leave out entries that name
/// no block or no pattern, and so access nothing outside a tensor.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BlockMask<T> {
    pub(crate) block_size: usize,
    pub(crate) counts: T,
    pub(crate) indices: T,
    /// The patterns and their bits.
    pub(crate) partial: Option<[T; 2]>,
}

impl<T> BlockMask<T> {
    /// A mask whose listed blocks are all full. `block_size` is 64 or 128.
    pub fn new(block_size: usize, counts: impl Into<T>, indices: impl Into<T>) -> Self {
        Self { block_size, counts: counts.into(), indices: indices.into(), partial: None }
    }

    /// Adds partial blocks.
    pub fn partial(self, patterns: impl Into<T>, bits: impl Into<T>) -> Self {
        Self { partial: Some([patterns.into(), bits.into()]), ..self }
    }

    /// The side of a block.
    pub fn block_size(&self) -> usize {
        self.block_size
    }

    /// The counts and the indices, and then the patterns and the bits if there are any.
    pub fn tensors(&self) -> impl Iterator<Item = &T> {
        [&self.counts, &self.indices].into_iter().chain(self.partial.iter().flatten())
    }

    /// As [`Self::tensors`], to change them.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut T> {
        [&mut self.counts, &mut self.indices].into_iter().chain(self.partial.iter_mut().flatten())
    }

    /// Converts each tensor, given its name. Not a stable interface.
    #[doc(hidden)]
    pub fn try_map<'a, U, E>(
        &'a self,
        mut convert: impl FnMut(&'a T, &str) -> Result<U, E>,
    ) -> Result<BlockMask<U>, E> {
        Ok(BlockMask {
            block_size: self.block_size,
            counts: convert(&self.counts, NAMES[0])?,
            indices: convert(&self.indices, NAMES[1])?,
            partial: crate::inputs::try_map_pair(&self.partial, [NAMES[2], NAMES[3]], convert)?,
        })
    }
}

pub(crate) const NAMES: [&str; 4] = ["block_counts", "block_indices", "block_patterns", "block_bits"];
