//! Makes a block mask of a boolean one, on the device.

use super::{BlockMask, NAMES};
use crate::error::{Result, require};
use crate::plan::map;
use crate::queue::Queue;
use crate::raw::masks::{self, Broadcast};
use crate::raw::shapes::expect;
use crate::raw::{Engine, Stream, View, validate};
use crate::{DType, Device, Tensor, TensorRef};
use ferroflash_kernels::params::BlockMap;
use ferroflash_kernels::prepare::map::{Params, TO_LISTS};

/// The shapes of a block mask's four tensors.
type Shapes = [Vec<usize>; 4];

impl BlockMask<View> {
    /// The shapes of the counts, indices, patterns and bits that [`Engine::build_block_mask`] makes of a boolean mask.
    /// There is room for every block to be partial, which is an eighth of the mask's bytes.
    pub fn shapes_for(mask: &[usize], block_size: usize) -> Result<Shapes> {
        masks::check_block_size(block_size)?;
        let (outer, queries, keys) = match *mask {
            [ref outer @ .., queries @ 1..0x4000_0000, keys @ 1..0x4000_0000] if matches!(outer.len(), 1 | 2) => {
                (outer, queries, keys)
            }
            _ => {
                let accepted = "batch, heads, queries and keys, or the last three; with 1 to 2^30 queries and keys";
                return Err(crate::Error::invalid("the shape of mask", format_args!("{mask:?}"), accepted));
            }
        };
        let counts = [outer, &[queries.div_ceil(block_size)]].concat();
        let lists = [&counts[..], &[keys.div_ceil(block_size)]].concat();
        let blocks = lists.iter().fold(1usize, |blocks, &extent| blocks.saturating_mul(extent));
        require!(blocks < 1 << 31, "the number of blocks of mask", "{blocks}", "under 2^31");
        Ok([counts, lists.clone(), lists, vec![blocks, if queries == 1 { 1 } else { block_size }, block_size / 32]])
    }
}

fn params(mask: &View, into: &BlockMask<View>) -> Result<Params> {
    let shapes = BlockMask::shapes_for(mask.shape(), into.block_size)?;
    expect("mask", mask, DType::Bool, mask.shape())?;
    require!(into.partial.is_some(), "block_patterns", "missing", "room for the partial blocks");
    for ((name, view), shape) in NAMES.iter().zip(into.tensors()).zip(&shapes) {
        expect(name, view, DType::I32, shape)?;
        validate::writable(name, view)?;
    }
    let (lists, booleans) = (masks::block_lists(into)?, Broadcast::of("mask", mask)?);
    let width = lists.lists.capacity;
    let map = BlockMap { cells: lists.lists.patterns, width, ..lists.map };
    let extents = Broadcast::of(NAMES[1], &into.indices)?.shape.map(|extent| extent as u32);
    let booleans = map::booleans(&Broadcast { extents: booleans.shape, ..booleans });
    Ok(Params { map, extents: [extents[0], extents[1], extents[2]], booleans, lists: lists.lists })
}

fn launch(params: &Params, queue: &mut impl Queue) -> Result<()> {
    map::launch_from_booleans(params, queue)?;
    queue.launch(&TO_LISTS, map::grid(params, 1), params)
}

impl Engine {
    /// Checks the arguments of [`Engine::build_block_mask`] and loads its kernels. It touches no tensor.
    pub fn preload_block_mask(&self, mask: View, into: &BlockMask<View>) -> Result<()> {
        let params = params(&mask, into)?;
        crate::raw::preload!(self.backend, |queue| launch(&params, queue))
    }

    /// Queues the work that fills a block mask from a boolean `mask` of any strides: (batch, heads, queries, keys), or
    /// for packed queries (heads, tokens, keys). Any axis but the keys may be 1, and is then broadcast. The block
    /// mask's tensors have the [shapes](BlockMask::shapes_for) for that mask. It needs no workspace, and does not wait.
    ///
    /// # Safety
    /// As [`Engine::forward`], where the block mask's tensors are the outputs.
    pub unsafe fn build_block_mask(&self, mask: View, into: &BlockMask<View>, stream: Stream) -> Result<()> {
        let params = params(&mask, into)?;
        let views = into.tensors().map(|&view| (view, true)).chain([(mask, false)]);
        // SAFETY: the caller vouches for the stream and the views.
        unsafe {
            crate::raw::enqueue!(self.backend, stream, views.map(crate::emulated::region_of), |queue| launch(
                &params, queue
            ))
        }
    }
}

impl BlockMask<Tensor> {
    /// Borrows it for a call.
    pub fn view(&self) -> BlockMask<TensorRef<'_>> {
        let Ok(view) = self.try_map(|tensor, _| Ok::<_, std::convert::Infallible>(tensor.view()));
        view
    }
}

impl Device {
    /// Makes a block mask of a boolean one, as [`Engine::build_block_mask`] describes. Any number of calls can share it.
    pub fn block_mask<'a>(&self, mask: impl Into<TensorRef<'a>>, block_size: usize) -> Result<BlockMask<Tensor>> {
        let mask = mask.into().on(self, "mask")?;
        expect("mask", &mask, DType::Bool, mask.shape())?;
        let [counts, indices, patterns, bits] =
            BlockMask::shapes_for(mask.shape(), block_size)?.map(|shape| Tensor::zeros(self, DType::I32, &shape));
        let built = BlockMask::<Tensor>::new(block_size, counts?, indices?).partial(patterns?, bits?);
        let into = built.try_map(|tensor, _| Result::<_>::Ok(tensor.as_raw()))?;
        // SAFETY: the mask is borrowed and the other tensors are new. Their later uses are ordered after this stream.
        self.with_workspace(0, |_, stream| unsafe { self.engine().build_block_mask(mask, &into, stream) })?;
        Ok(built)
    }
}
