//! The forward pass for heads whose output is too wide for one warp's registers: dims up to 512, and MLA. It also
//! serves queries that list their keys and, on Hopper, decoding with many rows for each KV head.
//!
//! A launch takes either whole tiles, or the splits that [decoding](crate::decode) would. [`combine`] merges those.
//!
//! In MLA a key is its value, called the *latent*, and then some further columns. Here `qv` is the part of the query that
//! meets the latent, and `q` and `k` are only those further columns.

pub mod ampere;
pub mod combine;
pub mod hopper;
mod jobs;
mod keys;
mod notes;
mod output;
mod scorer;

pub use keys::Indices;
pub use notes::NOTE_BYTES;

use crate::decode;
use crate::kernel::Family;
use crate::params::{Forward, ScoreMod, Tensor, TensorMap};
use crate::tile::{E4m3, Element, Extent, N, Shared, Threads};
use crate::work::WorkTile;

/// The most columns that MLA's keys have beside the latent.
pub const EXTRA_DIM: usize = 64;
type Extra = N<EXTRA_DIM>;

/// The parameters of the wide kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Those of the keys and of the values, if the forward pass has `box_keys`.
    pub maps: [TensorMap; 2],
    /// In place of counters it has [`NOTE_BYTES`] for each CTA, or 0 if nothing is split.
    pub decode: decode::Params,
    /// Only MLA's kernels read it.
    pub qv: Tensor,
    pub indices: Indices,
    /// On Hopper: [`Shape::second_level_bytes`] for each CTA, if a sequence can have more than [`LONG`] keys.
    pub second_level: u64,
    /// 1 if it takes whole tiles, and 0 if splits.
    pub takes_whole_tiles: u32,
    /// Keys in a block.
    pub block_keys: u32,
}

/// The most keys of a sum without a second level.
pub const LONG: usize = crate::tile::FLUSH_INTERVAL;

/// The compile-time choices of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub family: Family,
    /// The widest values. Unless it `is_mla`, also the widest queries and keys.
    pub dim: usize,
    pub is_mla: bool,
    /// Keys in a block.
    pub keys: usize,
    pub stages: u32,
    /// Whether it takes a custom mask, a bias and dropout.
    pub is_general: bool,
}

impl Shape {
    /// The rows of a tile.
    pub const fn rows(&self) -> usize {
        if matches!(self.family, Family::Sm90) { 64 } else { 32 }
    }

    /// The columns of the output that one warp holds.
    pub const fn columns(&self) -> usize {
        if self.dim > 256 { self.dim / 2 } else { self.dim }
    }

    /// The warps that share a row of the output.
    const fn column_groups(&self) -> u32 {
        (self.dim / self.columns()) as u32
    }

    /// The room for a tile's output in f32.
    pub const fn second_level_bytes(&self) -> u64 {
        (4 * self.rows() * self.dim) as u64
    }
}

/// A [`Shape`] and an element type, as types.
pub(crate) trait Config {
    const SHAPE: Shape;
    type Element: Element;
    type Dim: Extent;
    type Columns: Extent;
    type Keys: Extent;
    type HalfKeys: Extent;
    type Rows: Extent;
}

impl Params {
    #[inline]
    fn forward(&self) -> &Forward {
        &self.decode.forward
    }

    /// A tile's score mod, with the keys' descale, which must not reach a bias.
    ///
    /// # Safety
    /// As [`Forward::score_mod_of`].
    #[inline]
    unsafe fn score_mod(&self, tile: &WorkTile, may_have_bias: bool) -> ScoreMod {
        let (forward, score_mod) = (self.forward(), self.forward().score_mod_of::<E4m3>(tile));
        if may_have_bias && forward.bias.exists() { score_mod.unfused() } else { score_mod }
    }

    /// On Hopper: whether all blocks are gathered. The fence before a wgmma is then left to the warps that read them.
    #[inline]
    fn gathers_all(&self) -> bool {
        self.forward().box_keys == 0
    }

    /// Whether a row can be fully masked although the window leaves it keys. Only its sum of 0 then tells.
    #[inline]
    fn hides_at_will(&self) -> bool {
        self.forward().custom.lists.exist() | self.indices.exist()
    }
}

/// A tile's queries in shared memory.
struct Queries<C: Config> {
    /// In MLA, `qv`.
    main: Shared<C::Element, C::Rows, C::Dim>,
    /// Only MLA has it.
    extra: Shared<C::Element, C::Rows, Extra>,
}

impl<C: Config> Queries<C> {
    const MAIN_BYTES: u32 = Shared::<C::Element, C::Rows, C::Dim>::BYTES;
    const BYTES: u32 = Self::MAIN_BYTES + C::SHAPE.is_mla as u32 * Shared::<C::Element, C::Rows, Extra>::BYTES;

    #[inline]
    fn at(address: u32) -> Self {
        Self { main: Shared::at(address), extra: Shared::at(address + Self::MAIN_BYTES) }
    }

    /// # Safety
    /// As [`Shared::copy_rows`], and `params` describes the tensors that the tile is in.
    #[inline]
    unsafe fn start_loading(&self, threads: Threads, params: &Params, tile: &WorkTile) {
        let Forward { q, head_dim, value_dim, .. } = params.forward();
        let source = |tensor: &Tensor, row| (tile.query_address(tensor, tile.query(row)), tile.query(row).exists);
        if C::SHAPE.is_mla {
            self.main.copy_rows(threads, *value_dim, |_, row| source(&params.qv, row));
            self.extra.copy_rows(threads, *head_dim, |_, row| source(q, row));
        } else {
            self.main.copy_rows(threads, *head_dim, |_, row| source(q, row));
        }
    }
}
