//! The structs that the host fills and a kernel receives by value.

use crate::tile::{E4m3, Storage, uniform};
use crate::work::WorkTile;

pub use crate::{
    bias::Bias,
    divisor::Divisor,
    dropout::Dropout,
    forward::hopper::TileSplits,
    mask::{BlockLists, BlockMap, CustomMask, Window},
    schedule::{Offsets, Schedule},
    score::ScoreMod,
    split::Partition,
    tensor::{Descale, Tensor, TensorMap},
    transpose::Slots,
    work::Cache,
};

/// The tensor maps of Hopper's forward kernel, over (column, head, token, batch, 1). Every box is 128 bytes wide.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Maps {
    /// A box holds the queries of one warpgroup.
    pub q: TensorMap,
    /// A box holds `box_keys` keys of one head.
    pub k: TensorMap,
    /// As `k`. In e4m3 it maps the [transposed](crate::transpose) values, over (key, head, column, slot, 1).
    pub v: TensorMap,
    /// A box holds the rows of one warp. Only variants with a [room](crate::variants::Variant::room) for the output read it.
    pub out: TensorMap,
}

/// The parameters of the main forward kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Mapped {
    /// First, because a map must be aligned to 64 bytes. Only Hopper's kernels read them.
    pub maps: Maps,
    pub forward: Forward,
}

/// What every forward kernel knows of its problem.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Forward {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub out: Tensor,
    /// One f32 a row; its address is 0 when the caller does not want it.
    pub lse: Tensor,
    /// A word that counts the rows which the fallback computes again, or 0.
    pub redone: u64,
    pub schedule: Schedule,
    pub window: Window,
    pub score_mod: ScoreMod,
    /// Only kernels that were compiled for it read it.
    pub dropout: Dropout,
    pub head_dim: u32,
    pub value_dim: u32,
    /// The keys in one box of the maps `k` and `v`; it divides the kernel's key block, and a page.
    pub box_keys: u32,
    /// 0, which the compilers cannot know.
    pub zero: u32,
    /// Only kernels whose keys may be e4m3 read it.
    pub fp8: Fp8,
    /// Only kernels whose [`Masking`](crate::variants::Masking) has them read these.
    pub custom: CustomMask,
    pub bias: Bias,
    /// Only Hopper's main kernels that [split](crate::variants::Variant::splits) read it.
    pub splits: TileSplits,
}

/// What a kernel for e4m3 knows beyond the others.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Fp8 {
    /// Of Q, K and V.
    pub descales: [Descale; 3],
    /// With e4m3 queries: 1 if the output is bf16, and 0 if it is f16.
    pub writes_bf16: u32,
    /// With e4m3 queries: where the transposed values are.
    pub slots: Slots,
    /// In a kernel that gathers: 1 if the keys and values are e4m3, which it then widens.
    pub widens: u32,
}

impl Forward {
    /// The keys with their columns if `which` is 0, and the values if it is 1.
    #[inline]
    pub(crate) fn cached(&self, which: u32) -> (Tensor, u32) {
        if which == 0 { (self.k, self.head_dim) } else { (self.v, self.value_dim) }
    }

    /// The score mod of a tile whose keys are of type `S`.
    ///
    /// # Safety
    /// The warp is converged, and the descales are readable.
    #[inline]
    pub(crate) unsafe fn score_mod_of<S: Storage>(&self, tile: &WorkTile) -> ScoreMod {
        if S::BYTES == 2 {
            return self.score_mod;
        }
        self.score_mod.descaled(f32::from_bits(uniform(self.descale_of_dots(tile).to_bits())))
    }

    /// The factors on a tile's dot products and on its output, if its keys and values are e4m3.
    ///
    /// # Safety
    /// The descales are readable.
    #[inline]
    pub(crate) unsafe fn descales_of(&self, tile: &WorkTile) -> [f32; 2] {
        [self.descale_of_dots(tile), self.value_descale::<E4m3>(tile)]
    }

    #[inline]
    unsafe fn descale_of_dots(&self, tile: &WorkTile) -> f32 {
        let [q, k] = [0, 1].map(|which| self.fp8.descales[which].at(tile.sequence.batch, tile.kv_head));
        q * k
    }

    /// The factor on the output of a tile whose values are of type `S`.
    ///
    /// # Safety
    /// The descales are readable.
    #[inline]
    pub(crate) unsafe fn value_descale<S: Storage>(&self, tile: &WorkTile) -> f32 {
        if S::BYTES == 2 { 1.0 } else { self.fp8.descales[2].at(tile.sequence.batch, tile.kv_head) }
    }
}
