//! The extents of one tensor, by name.

/// In attention's order, whatever the layout. A packed batch has those of one long sequence, and a cache those of its
/// rows or pages.
#[derive(Clone, Copy, Default)]
pub struct Extents {
    pub batch: usize,
    pub length: usize,
    pub heads: usize,
    pub dim: usize,
}

impl Extents {
    /// The library takes extents under this.
    pub const LIMIT: usize = 1 << 30;

    pub fn to_array(self) -> [usize; 4] {
        [self.batch, self.length, self.heads, self.dim]
    }

    /// The number of vectors.
    pub fn rows(self) -> usize {
        self.batch * self.length * self.heads
    }
}

impl From<[usize; 4]> for Extents {
    fn from([batch, length, heads, dim]: [usize; 4]) -> Self {
        Self { batch, length, heads, dim }
    }
}
