//! What the planner is given: a checked call, and the device's limits.

use crate::error::{Result, require};
use crate::raw::masks::Masks;
use crate::sizes::Sizes;
use crate::{DType, Options};
use ferroflash_kernels::backward::dbias::Target;
use ferroflash_kernels::params::{Descale, Tensor};
use ferroflash_kernels::variants::Masking;

/// The widest heads of the main and the decoding kernels.
pub(crate) const NARROW_DIM: usize = 256;

/// One of Q, K, V and the output. Strides count bytes, and the last axis is contiguous.
///
/// The address and the strides are multiples of 16, and the strides are under 2^40. An axis of extent 1 has
/// stride 0; an empty tensor is all zeros.
pub(crate) type Operand = Tensor;

/// A forward pass whose arguments are consistent. The queries are `F16`, `Bf16` or `E4m3`, and both dims are
/// multiples of 8, or in e4m3 of 16, up to 512. In MLA the head dim may also count the latent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub sizes: Sizes,
    /// Their splits are from 1 to 128.
    pub options: Options,
    /// That of the options, or the default: finite.
    pub scale: f32,
    /// That of the options: finite and positive, or 0 for none.
    pub softcap: f32,
    /// That of the queries, unless that is `E4m3`.
    pub out_dtype: DType,
    /// Of Q, K and V.
    pub descales: [Descale; 3],
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    pub out: Operand,
    /// The address of a compact f32 (batch, heads, seqlen_q), packed (heads, tokens); or 0 if it is not wanted.
    pub lse: u64,
    /// The addresses of a packed batch's `batch + 1` i32 offsets of queries and of keys; that of the keys is 0 in a
    /// cache. A packed tensor's batch stride is 0.
    pub offsets: Option<[u64; 2]>,
    pub cache: Option<Cache>,
    pub append: Option<Append>,
    /// The address of the f32 ALiBi slopes, or 0.
    pub alibi: u64,
    /// In elements; 0 if the sequences share their slopes.
    pub alibi_batch_stride: u64,
    /// The address of one f32 logit for each head, or 0.
    pub sinks: u64,
    /// A probability above 0, and the address of the seed and the offset.
    pub dropout: Option<(f32, u64)>,
    pub masks: Masks,
    pub mla: Option<Mla>,
    /// The rows of each query's list of slots.
    pub indices: Option<Operand>,
}

/// How a forward pass gives keys that contain their values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mla {
    /// `q` and `k` are only the further columns, and this meets the values.
    Qv(Operand),
    /// `v` is a view of the first columns of `k`.
    ValuesInKeys,
}

impl Problem {
    /// What a kernel must be able to do for it.
    pub fn masking(&self) -> Masking {
        match self.masks {
            Masks { bias: Some(_), .. } => Masking::Bias,
            _ if self.has_custom_mask() => Masking::Custom,
            _ => Masking::Window,
        }
    }

    /// Whether only the wide kernels can run its forward pass.
    pub fn is_wide(&self) -> bool {
        self.sizes.head_dim.max(self.sizes.value_dim) > NARROW_DIM || self.mla.is_some() || self.indices.is_some()
    }

    /// Whether the blocks that a tile visits may differ from those of the window.
    pub fn has_custom_mask(&self) -> bool {
        self.masks.ranges.is_some() || self.masks.map.is_some()
    }
}

/// The addresses of a cache's lists, or 0 for those that it lacks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cache {
    pub lengths: u64,
    pub rows: u64,
    pub left_pads: u64,
    pub table: u64,
    /// In elements.
    pub table_stride: u64,
}

/// What a call writes into its cache first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Append {
    pub k: Operand,
    pub v: Operand,
    pub rotary: Option<Rotary>,
    /// Whether writing the keys writes the values too.
    pub has_values_in_keys: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rotary {
    /// Their rows are positions.
    pub cos: Operand,
    pub sin: Operand,
    pub positions: usize,
    pub dim: usize,
    pub interleaved: bool,
    pub is_f32: bool,
}

/// What a backward pass has beyond its forward [`Problem`], whose output and LSE it reads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gradients {
    pub dout: Operand,
    /// Laid out as the LSE, or 0.
    pub dlse: u64,
    /// Those of Q, K and V.
    pub inputs: [Operand; 3],
    /// The address of one f32 for each head, or 0.
    pub dsinks: u64,
    pub dbias: Option<Target>,
    pub has_all_keys: bool,
}

/// What the planner needs to know about a device. To describe another, change the fields of [`Limits::H100`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Major and minor.
    pub compute_capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
    /// The most shared memory that one CTA (thread block) can opt in to.
    pub shared_bytes_per_block: u32,
    /// The shared memory that the CTAs on one multiprocessor divide between them.
    pub shared_bytes_per_multiprocessor: u32,
    /// The size of the L2 cache.
    pub l2_bytes: u64,
}

impl Limits {
    /// An H100 SXM5.
    pub const H100: Self = Self {
        compute_capability: (9, 0),
        multiprocessors: 132,
        shared_bytes_per_block: 227 << 10,
        shared_bytes_per_multiprocessor: 228 << 10,
        l2_bytes: 50 << 20,
    };

    /// The emulator's default: an H100 with so few multiprocessors that small problems give each several tiles.
    pub const EMULATOR: Self = Self { multiprocessors: 4, ..Self::H100 };

    /// What a call may use of the device.
    pub(crate) fn left_to(&self, options: &Options) -> Result<Self> {
        let (margin, most) = (options.sm_margin, self.multiprocessors.saturating_sub(1));
        require!(margin <= most as usize, "sm_margin", "{margin}", "0 to {most}, which leaves one multiprocessor");
        Ok(Self { multiprocessors: most + 1 - margin as u32, ..*self })
    }
}
