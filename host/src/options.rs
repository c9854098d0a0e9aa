//! The scalar settings of a call.

use crate::Overrides;
use crate::error::{Result, require};
use ferroflash_kernels::variants::Family;
use std::fmt;
use std::ops::Range;

/// A family of kernels, named after the oldest GPU generation that runs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// The fastest family that the device runs.
    #[default]
    Auto,
    /// Ampere's instructions: `cp.async` and `mma.sync`.
    Sm80,
    /// Hopper's instructions: TMA and `wgmma`.
    Sm90,
}

/// Where the softmax's arithmetic runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Softmax {
    /// The fastest mode that keeps the accuracy rule.
    #[default]
    Auto,
    /// All of it on the vector units.
    Vector,
    /// The row sums on the tensor cores.
    Tensor,
    /// The row sums on the tensor cores, and on sm80 also a share of the scaling and rescaling.
    TensorFull,
}

impl Arch {
    pub(crate) fn of(family: Family) -> Self {
        match family {
            Family::Sm80 => Self::Sm80,
            Family::Sm90 => Self::Sm90,
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Sm80 => "sm80",
            Self::Sm90 => "sm90",
        })
    }
}

impl fmt::Display for Softmax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Vector => "vector",
            Self::Tensor => "tensor",
            Self::TensorFull => "tensor-full",
        })
    }
}

/// The scalar settings of a call. A choice for which there is no kernel is refused, never ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Options {
    /// Whether query `i` sees only the keys up to `i + seqlen_k - seqlen_q`: the mask is anchored bottom right.
    pub causal: bool,
    /// How many keys a query sees to the left and to the right of key `i + seqlen_k - seqlen_q`. `None` is open.
    /// `causal` overrides the right with 0.
    pub window: (Option<usize>, Option<usize>),
    /// The `c` with which a scaled score `s` becomes `c * tanh(s / c)`: finite and positive. `None` or 0 is no cap.
    pub softcap: Option<f32>,
    /// The factor on `q · k`: any finite number. `None` means `1 / sqrt(head_dim)`.
    pub scale: Option<f32>,
    /// The kernel family.
    pub arch: Arch,
    /// The softmax mode.
    pub softmax: Softmax,
    /// The most splits of each query's keys (split-KV): 1 to 128. `None` balances the splits over the device.
    /// More than 1 needs the `auto` or the `vector` softmax, and queries that are not e4m3.
    pub splits: Option<usize>,
    /// Whether a sequence's bits must not depend on the rest of the batch. It can cost speed and workspace.
    pub batch_invariant: bool,
    /// A promise that no sequence of a packed batch over a cache has more queries, which can save a launch. If it is
    /// broken the result is still right, but slower, and not batch-invariant.
    pub max_seqlen_q: Option<usize>,
    /// Multiprocessors to leave free, so that kernels of other streams, such as NCCL's, can start while this call runs.
    /// It must be under the device's number. Only Hopper's kernels would keep all of them to the end.
    pub sm_margin: usize,
    pub(crate) overrides: Overrides,
}

impl Options {
    /// No mask, the usual scale, and the fastest kernel.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`causal`](#structfield.causal).
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets [`window`](#structfield.window).
    pub fn window(self, left: impl Into<Option<usize>>, right: impl Into<Option<usize>>) -> Self {
        Self { window: (left.into(), right.into()), ..self }
    }

    /// Sets [`softcap`](#structfield.softcap).
    pub fn softcap(self, softcap: impl Into<Option<f32>>) -> Self {
        Self { softcap: softcap.into(), ..self }
    }

    /// Sets [`scale`](#structfield.scale).
    pub fn scale(self, scale: impl Into<Option<f32>>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// Sets [`arch`](#structfield.arch).
    pub fn arch(self, arch: Arch) -> Self {
        Self { arch, ..self }
    }

    /// Sets [`softmax`](#structfield.softmax).
    pub fn softmax(self, softmax: Softmax) -> Self {
        Self { softmax, ..self }
    }

    /// Sets [`splits`](#structfield.splits).
    pub fn splits(self, splits: impl Into<Option<usize>>) -> Self {
        Self { splits: splits.into(), ..self }
    }

    /// Sets [`batch_invariant`](#structfield.batch_invariant).
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// Sets [`max_seqlen_q`](#structfield.max_seqlen_q).
    pub fn max_seqlen_q(self, queries: impl Into<Option<usize>>) -> Self {
        Self { max_seqlen_q: queries.into(), ..self }
    }

    /// Sets [`sm_margin`](#structfield.sm_margin).
    pub fn sm_margin(self, sm_margin: usize) -> Self {
        Self { sm_margin, ..self }
    }

    #[doc(hidden)]
    pub fn overrides(self, overrides: Overrides) -> Self {
        Self { overrides, ..self }
    }

    /// The keys that the mask leaves to one query of a sequence with these lengths.
    pub fn visible_keys(&self, query: usize, seqlen_q: usize, seqlen_k: usize) -> Range<usize> {
        let diagonal = query as i128 + seqlen_k as i128 - seqlen_q as i128;
        let key = |offset: i128| (diagonal + offset).clamp(0, seqlen_k as i128) as usize;
        let (left, right) = (self.window.0, if self.causal { Some(0) } else { self.window.1 });
        left.map_or(0, |left| key(-(left as i128)))..right.map_or(seqlen_k, |right| key(right as i128 + 1))
    }

    /// Whether the keys that a query sees depend on its position. A causal mask counts as a window.
    pub(crate) fn has_window(&self) -> bool {
        self.causal || self.window != (None, None)
    }

    /// The cap, or 0 for none.
    pub(crate) fn checked_softcap(&self) -> Result<f32> {
        let softcap = self.softcap.unwrap_or(0.0);
        require!(softcap.is_finite() && softcap >= 0.0, "softcap", "{softcap}", "a finite positive number, or 0");
        Ok(softcap.abs())
    }

    pub(crate) fn scale_for(&self, head_dim: usize) -> Result<f32> {
        let scale = self.scale.unwrap_or_else(|| (head_dim as f64).sqrt().recip() as f32);
        require!(scale.is_finite(), "scale", "{scale}", "a finite number");
        Ok(scale)
    }
}
