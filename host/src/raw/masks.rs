//! Checks a call's masks and bias, and puts them into the planner's terms.

use super::View;
use super::shapes::expect;
use super::validate::{aligned, compact, list, writable};
use crate::block_mask::NAMES;
use crate::error::{Error, Result, require};
use crate::inputs::OptionalInputs;
use crate::sizes::Sizes;
use crate::{BlockMask, DType};
use ferroflash_kernels::backward::dbias::Target;
use ferroflash_kernels::params::{BlockMap, Tensor};
use ferroflash_kernels::prepare::map::Lists;

/// What a call has beyond its window. A call without scores has nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Masks {
    pub ranges: Option<Broadcast>,
    pub map: Option<MapSource>,
    pub bias: Option<Bias>,
    /// Keys from this one on lie past the end of the mask or the bias.
    pub keys: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum MapSource {
    Booleans(Broadcast),
    Lists(BlockLists),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockLists {
    pub lists: Lists,
    /// Without its cells.
    pub map: BlockMap,
    /// The batch, heads and rows along which the lists differ.
    pub extents: [usize; 3],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bias {
    pub numbers: Broadcast,
    /// If so, it has one row for each head.
    pub is_relative: bool,
    pub is_f32: bool,
}

/// A tensor of (batch, heads, rows, columns), of which each axis may be broadcast. Strides count bytes, and are 0 there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Broadcast {
    pub rows: Tensor,
    pub step: u64,
    pub shape: [usize; 4],
    /// The shape, with 1 for an axis whose stride is 0.
    pub extents: [usize; 4],
}

impl Broadcast {
    /// The view's axes are the last of the four.
    pub fn of(name: &str, view: &View) -> Result<Self> {
        let first = 4 - view.shape().len();
        Self::along(name, view, &[0, 1, 2, 3][first..])
    }

    /// The view's last axes are these.
    pub fn along(name: &str, view: &View, axes: &[usize]) -> Result<Self> {
        let (mut shape, mut strides, bytes) = ([1; 4], [0; 4], view.dtype().bytes() as u64);
        for (&axis, (&extent, &stride)) in axes.iter().rev().zip(view.shape().iter().zip(view.strides()).rev()) {
            (shape[axis], strides[axis]) = (extent, if extent > 1 && !view.is_empty() { stride * bytes } else { 0 });
        }
        let address = if view.is_empty() { 0 } else { aligned(name, view.address(), bytes)? };
        Ok(Self {
            rows: Tensor { address, batch_stride: strides[0], head_stride: strides[1], row_stride: strides[2] },
            step: strides[3],
            shape,
            extents: std::array::from_fn(|axis| if strides[axis] == 0 { 1 } else { shape[axis] }),
        })
    }
}

pub(super) fn check_shapes(optional: &OptionalInputs<View>, sizes: &Sizes) -> Result<()> {
    let OptionalInputs { key_ranges, mask, block_mask, bias, relative_bias, .. } = optional;
    let Sizes { batch, heads, seqlen_q, seqlen_k, .. } = *sizes;
    require!(mask.is_none() || block_mask.is_none(), "mask", "given beside a block mask", "only one of them");
    require!(bias.is_none() || relative_bias.is_none(), "bias", "given beside relative_bias", "only one of them");
    if let Some(ranges) = key_ranges {
        let (full, shape) = (sizes.shape([batch, seqlen_q, 2]), ranges.shape());
        let fits = broadcasts(shape, &full) && shape.last() == Some(&2);
        require!(fits, "the shape of key_ranges", "{shape:?}", "{full:?}, or 1 for any axis but the last");
        expect("key_ranges", ranges, DType::I32, shape)?;
    }
    for (name, view) in [("mask", mask), ("bias", bias)] {
        let Some(shape) = view.as_ref().map(View::shape) else { continue };
        let has_own_lengths = sizes.packed || optional.cache.is_some();
        let keys = shape.last().copied().filter(|keys| has_own_lengths && (1..1 << 30).contains(keys));
        let full = sizes.shape([batch, heads, seqlen_q, keys.unwrap_or(seqlen_k)]);
        require!(broadcasts(shape, &full), "the shape of {name}", "{shape:?}", "{full:?}, or 1 for any axis");
    }
    mask.iter().try_for_each(|mask| expect("mask", mask, DType::Bool, mask.shape()))?;
    if let Some(shape) = relative_bias.as_ref().map(View::shape) {
        let fits = matches!(*shape, [own, length @ ..0x100_0000] if (own == heads || own == 1) && length % 2 == 1);
        require!(fits, "the shape of relative_bias", "{shape:?}", "{heads} heads or 1, then an odd length under 2^24");
    }
    if let Some((name, bias)) = optional.any_bias() {
        let (own, wide) = (bias.dtype(), sizes.dtype.output());
        require!(own == wide || own == DType::F32, "the type of {name}", "{own}", "{wide} or f32");
    }
    block_mask.iter().try_for_each(|mask| check_block_shapes(mask, sizes))
}

fn broadcasts(shape: &[usize], full: &[usize]) -> bool {
    shape.len() == full.len() && shape.iter().zip(full).all(|(&own, &full)| own == full || own == 1)
}

pub(crate) fn check_block_size(block_size: usize) -> Result<()> {
    require!(matches!(block_size, 64 | 128), "block_size", "{block_size}", "64 or 128");
    Ok(())
}

fn check_block_shapes(mask: &BlockMask<View>, sizes: &Sizes) -> Result<()> {
    let (size, shape, lists) = (mask.block_size, mask.counts.shape(), mask.indices.shape());
    check_block_size(size)?;
    let full = sizes.shape([sizes.batch, sizes.heads, sizes.seqlen_q.div_ceil(size)]);
    require!(broadcasts(shape, &full), "the shape of block_counts", "{shape:?}", "{full:?}, or 1 for any axis");
    let fits = matches!(lists.split_last(), Some((..0x4000_0000, outer)) if outer == shape);
    require!(fits, "the shape of block_indices", "{lists:?}", "{shape:?}, then the room of a list");
    if let Some([patterns, bits]) = &mask.partial {
        expect(NAMES[2], patterns, DType::I32, lists)?;
        let (shape, words) = (bits.shape(), size / 32);
        let fits = matches!(*shape, [..0x8000_0000, rows, own] if (rows == size || rows == 1) && own == words);
        require!(fits, "the shape of block_bits", "{shape:?}", "patterns, then {size} or 1, then {words}");
    }
    NAMES.iter().zip(mask.tensors()).try_for_each(|(name, view)| expect(name, view, DType::I32, view.shape()))
}

/// Of a block mask whose shapes are right.
pub(crate) fn block_lists(mask: &BlockMask<View>) -> Result<BlockLists> {
    let of_entries = |name, view: &View| list(name, view).and_then(|_| Broadcast::of(name, view));
    let (counts, indices) =
        (Broadcast::along(NAMES[0], &mask.counts, &[0, 1, 2])?, of_entries(NAMES[1], &mask.indices)?);
    let mut lists =
        Lists { counts: counts.rows, indices: indices.rows, capacity: indices.shape[3] as u32, ..Lists::default() };
    let mut map = BlockMap { side_log2: mask.block_size.ilog2(), pattern_rows: 1, ..BlockMap::default() };
    let mut extents = [0, 1, 2].map(|axis| counts.extents[axis].max(indices.extents[axis]));
    if let Some([patterns, bits]) = &mask.partial {
        let patterns = of_entries(NAMES[2], patterns)?;
        extents = [0, 1, 2].map(|axis| extents[axis].max(patterns.extents[axis]));
        (lists.patterns, lists.pattern_count) = (patterns.rows, bits.shape()[0] as u32);
        (map.bits, map.pattern_rows) = (compact(NAMES[3], bits)?, bits.shape()[1] as u32);
    }
    Ok(BlockLists { lists, map, extents })
}

/// Of a call whose shapes are right.
pub(super) fn masks(optional: &OptionalInputs<View>, sizes: &Sizes) -> Result<Masks> {
    let OptionalInputs { key_ranges, mask, block_mask, bias, relative_bias, .. } = optional;
    let mut masks = Masks::default();
    if let Some(ranges) = key_ranges {
        list("key_ranges", ranges)?;
        masks.ranges = Some(Broadcast::along("key_ranges", ranges, &[0, 2, 3])?);
    }
    if let Some(mask) = mask {
        masks.map = Some(MapSource::Booleans(Broadcast::of("mask", mask)?));
    } else if let Some(mask) = block_mask {
        masks.map = Some(MapSource::Lists(block_lists(mask)?));
    }
    if let Some((name, bias)) = optional.any_bias() {
        let is_relative = relative_bias.is_some();
        let (numbers, is_f32) = (bias_axes(name, bias, is_relative)?, bias.dtype() == DType::F32);
        masks.bias = Some(Bias { numbers, is_relative, is_f32 });
    }
    masks.keys = mask.iter().chain(bias).filter_map(|view| view.shape().last().copied().filter(|&keys| keys > 1)).min();
    let has_scores = sizes.batch > 0 && sizes.seqlen_q > 0 && sizes.seqlen_k > 0;
    Ok(if has_scores { masks } else { Masks::default() })
}

fn bias_axes(name: &str, view: &View, is_relative: bool) -> Result<Broadcast> {
    if is_relative { Broadcast::along(name, view, &[1, 3]) } else { Broadcast::of(name, view) }
}

/// Where a backward pass writes the gradient of the bias, unless that is empty.
pub(super) fn dbias(view: &View, optional: &OptionalInputs<View>, sizes: &Sizes) -> Result<Option<Target>> {
    let Some((_, bias)) = optional.any_bias() else {
        return Err(Error::invalid("dbias", "given alone", "it only in a call with a bias"));
    };
    if sizes.packed {
        let accepted = "a dense batch, in which key_ranges can keep documents apart";
        return Err(Error::unsupported("the gradient of a bias in", "a packed batch", accepted));
    }
    expect("dbias", view, bias.dtype(), bias.shape())?;
    writable("dbias", view).and_then(|()| list("dbias", view))?;
    let Broadcast { rows, shape, .. } = bias_axes("dbias", view, optional.relative_bias.is_some())?;
    let target =
        Target { rows, extents: shape.map(|extent| extent as u32), is_f32: (view.dtype() == DType::F32).into() };
    Ok((!view.is_empty()).then_some(target))
}
