//! The compile-time choices of a forward kernel.

use crate::arch::Format;
use crate::kernel::Family;
use crate::tile::{Extent, Storage};

/// How the number that the softmax subtracts from a row's scores follows their maximum. Each has a file in `softmax/max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaxPolicy {
    /// It is the running maximum, and every block of keys rescales the output.
    Exact,
    /// Every block takes its maximum, but rescales only if P would otherwise outgrow its type.
    Conditional,
    /// As `Conditional`, with the same bits, but most blocks take no maximum unless their P has outgrown its type.
    Speculative,
    /// It is the running maximum of a fragment's 16 rows together.
    Group,
}

/// Where the entries of a row of P are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSum {
    /// On the vector units, before rounding. Only an exact row max keeps the accuracy rule with it.
    Vector,
    /// On the vector units, after rounding.
    Rounded,
    /// By a product of its own with a matrix of ones.
    Product,
    /// By 8 columns of ones beside the values.
    Widened,
}

/// What a kernel can hide from a query, or add to its scores. Each kind serves the calls of those before it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Masking {
    /// A causal mask or a window.
    Window,
    /// Also a custom mask: key ranges, a block mask or a boolean one. Its tiles visit the blocks of a list.
    Custom,
    /// Also a bias.
    Bias,
}

impl Masking {
    pub const fn is_custom(self) -> bool {
        !matches!(self, Self::Window)
    }

    pub const fn has_bias(self) -> bool {
        matches!(self, Self::Bias)
    }
}

/// The shared memory in which a warp's output waits for TMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    /// The stage of the tile's queries. The next tile's are in a second one.
    Queries,
    /// In e4m3, the second level of accumulation.
    SecondLevel,
    /// One of its own, which two warpgroups use in turn.
    Common,
}

/// The compile-time choices of a forward kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    /// The widest queries and keys; narrower ones are padded with zeros as they are loaded.
    pub head_dim: usize,
    /// The widest values.
    pub value_dim: usize,
    /// Keys in a block.
    pub keys: usize,
    /// Consumer warps: those that compute.
    pub warps: u32,
    /// Fragments of 16 queries in each warp.
    pub fragments: usize,
    /// Whether the queries stay in registers.
    pub holds_queries: bool,
    /// CTAs that a multiprocessor's registers must hold. With two, Hopper's consumers take one step at a time.
    pub blocks: u32,
    /// Whether it has the registers for a paged cache.
    pub reads_pages: bool,
    /// Whether a further warpgroup of Hopper's loads the keys and values with `cp.async`, and widens those in e4m3.
    pub gathers: bool,
    /// Whether each CTA of Hopper's takes one split of one tile's keys.
    pub splits: bool,
    /// Whether it applies dropout. One that takes custom masks also runs without.
    pub drops: bool,
    pub masking: Masking,

    /// Hopper's stages for keys, and as many for values.
    pub stages: u32,
    /// Hopper's stages for each warpgroup's queries.
    pub query_stages: u32,
    /// Where Hopper's epilogue leaves the output for TMA, if it does.
    pub room: Option<Room>,
    /// Whether Hopper's warpgroups take turns on the tensor cores (ping-pong).
    pub has_ping_pong: bool,

    pub max: MaxPolicy,
    pub row_sum: RowSum,
    /// The fragments of 8 keys whose exponentials a speculative kernel takes while the last block's P V is still under
    /// way. It keeps their scores too, so each costs four registers.
    pub early_fragments: usize,
    /// The sixteenths of the scores that the tensor cores scale and shift.
    pub tensor_scale: usize,
    /// The sixteenths of the output that the tensor cores rescale.
    pub tensor_rescale: usize,
}

impl Variant {
    /// Queries in a tile.
    pub const fn queries(&self) -> usize {
        16 * self.fragments * self.warps as usize
    }

    /// Consumer warpgroups.
    pub const fn groups(&self) -> u32 {
        self.warps / 4
    }

    /// The keys in a step of the fallback, which must fit the main loop's registers.
    pub(crate) const fn fallback_keys(&self, family: Family) -> usize {
        if matches!(family, Family::Sm90) && self.blocks == 2 { 16 } else { 32 }
    }

    pub(crate) const fn softmax(self, max: MaxPolicy, row_sum: RowSum) -> Self {
        Self { max, row_sum, ..self }
    }

    /// Panics, and so fails the build, if the kernels cannot serve these choices.
    pub(crate) const fn check(&self, family: Family, format: Format) {
        let (is_fp8, is_grouped) = (matches!(format, Format::E4m3), matches!(self.max, MaxPolicy::Group));
        let speculates = matches!(self.max, MaxPolicy::Speculative);
        let (sums_unrounded, is_widened) =
            (matches!(self.row_sum, RowSum::Vector), matches!(self.row_sum, RowSum::Widened));
        assert!(self.head_dim.is_multiple_of(32) && self.value_dim.is_multiple_of(32), "dims are multiples of 32");
        assert!(self.keys.is_multiple_of(if is_fp8 { 32 } else { 16 }), "a product takes 32 bytes of a row at a time");
        assert!(!self.drops || !is_fp8, "dropout takes 16 bits");
        assert!(
            !self.masking.is_custom() || !is_fp8 && !is_grouped && self.queries().is_power_of_two(),
            "custom masks take 16 bits, a max for each row, and tiles that lists can count by a shift"
        );
        assert!(!speculates || !sums_unrounded, "a speculative block's sum must wait until its P is accepted");
        assert!(self.early_fragments <= if speculates { self.keys / 8 } else { 0 }, "too many early fragments");
        assert!(self.tensor_scale <= 16 && self.tensor_rescale <= 16, "shares count sixteenths");
        assert!(is_grouped || self.tensor_scale + self.tensor_rescale == 0, "tf32 scaling needs a group maximum");
        match family {
            Family::Sm90 => {
                assert!(self.fragments == 1 && matches!(self.warps, 8 | 12), "two or three warpgroups of 64 rows");
                assert!(self.stages >= 2 && self.query_stages >= 1, "too few stages");
                assert!(
                    self.warps == 8 || !(self.masking.is_custom() || self.drops),
                    "these need tiles that do not move"
                );
                let has_room = match self.room {
                    None => true,
                    Some(Room::Queries) => self.query_stages == 2 && !is_fp8 && self.head_dim == self.value_dim,
                    Some(Room::SecondLevel) => is_fp8,
                    Some(Room::Common) => self.warps == 8,
                };
                assert!(has_room, "the output does not fit its room");
                assert!(
                    self.room.is_none() || self.blocks == 1 && !self.splits,
                    "these main loops store by themselves"
                );
                let is_plain = !(is_fp8 || self.gathers || self.masking.is_custom());
                assert!(is_plain || self.blocks == 1 && !self.splits, "only the plain kernel has these main loops");
                let sums_late = matches!(self.row_sum, RowSum::Product | RowSum::Widened);
                assert!(!self.splits || sums_late, "splits keep their row sums beside the output");
                let is_simple = self.warps == 8 && !(speculates || self.holds_queries || self.has_ping_pong);
                assert!(self.blocks == 1 || self.blocks == 2 && is_simple, "two CTAs leave 104 registers a thread");
                assert!(!self.drops || !sums_late, "the row sum must be taken before dropout");
                assert!(!self.gathers || self.head_dim == self.value_dim, "the same code gathers keys and values");
                assert!(!self.gathers || !self.masking.has_bias(), "the keys' descale would reach the bias");
                assert!(!is_grouped, "the group maximum is for mma.sync");
                assert!(!is_fp8 || !self.reads_pages, "e4m3 values are transposed, and so not paged");
                assert!(
                    !is_widened || is_fp8 || matches!(self.value_dim, 64 | 128 | 192),
                    "the ones must follow a whole panel of values, within 256 columns"
                );
            }
            Family::Sm80 => {
                assert!(matches!(self.fragments, 1 | 2), "a warp holds one or two fragments");
                assert!(self.stages == 2 && self.query_stages == 1, "cp.async is double-buffered");
                assert!(!(is_fp8 || is_widened || speculates || self.has_ping_pong || self.splits), "this needs wgmma");
            }
        }
    }
}

/// Whether fragment `index` belongs to a share of so many `sixteenths`, spread evenly so that the two kinds of
/// instruction alternate.
#[inline]
pub(crate) const fn is_among(sixteenths: usize, index: usize) -> bool {
    index * sixteenths % 16 < sixteenths
}

/// A [`Variant`] and an element type, as types.
pub(crate) trait Config {
    const VARIANT: Variant;
    const IS_HOPPER: bool;
    const IS_FP8: bool = Self::Element::BYTES == 1;
    const IS_CUSTOM: bool = Self::VARIANT.masking.is_custom();
    /// Whether its keys and values may have descales.
    const IS_SCALED: bool = Self::IS_FP8 || Self::VARIANT.gathers;
    const HAS_BIAS: bool = Self::VARIANT.masking.has_bias();
    type Element: Storage;
    type HeadDim: Extent;
    type ValueDim: Extent;
    type Keys: Extent;
    /// Those of [`Variant::fallback_keys`].
    type FallbackKeys: Extent;
    type Queries: Extent;
}
