//! dQ as a plain product of a [panel](super::panel) of dS with the keys. Its limit is the memory.
//!
//! A CTA takes one tile of queries. All warps copy the keys, and each warp its own squares of dS, several blocks ahead.

use super::gradients::store_gradient;
use super::panel::{Panel, PanelRow, SQUARE_BYTES};
use crate::arch;
use crate::kernel::Family;
use crate::mask::Window;
use crate::schedule::Schedule;
use crate::tensor::Tensor;
use crate::tile::{
    Accumulator, Element, Extent, InFlight, Operand, Product, Shared, Threads, lane, transpose_square, uniform, warp,
};
use crate::work::{Rows, WorkTile};

/// The longest sum that it takes. It has no second level.
pub const MOST_KEYS: usize = crate::tile::FLUSH_INTERVAL;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub panel: Panel,
    pub k: Tensor,
    pub dq: Tensor,
    /// Of the panel's heads, with one head in a tile.
    pub schedule: Schedule,
    pub window: Window,
    pub scale: f32,
    pub head_dim: u32,
}

/// The compile-time choices of the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub family: Family,
    /// The widest head dim.
    pub dim: usize,
    /// Keys in a block.
    pub block: usize,
    /// Warps, and their fragments of 16 queries.
    pub warps: u32,
    pub fragments: usize,
    pub stages: u32,
    /// CTAs that a multiprocessor's registers must hold.
    pub blocks: u32,
}

impl Shape {
    /// Queries in a tile.
    pub const fn rows(&self) -> usize {
        16 * self.fragments * self.warps as usize
    }

    const fn stage_bytes(&self) -> u32 {
        (2 * self.block * (self.dim.next_multiple_of(64) + self.rows())) as u32
    }

    pub(crate) const fn shared_bytes(&self) -> u32 {
        self.stages * self.stage_bytes()
    }
}

/// A [`Shape`] and an element type, as types.
pub(crate) trait Config {
    const SHAPE: Shape;
    type Element: Element;
    type Dim: Extent;
    type Block: Extent;
}

type Keys<C> = Shared<<C as Config>::Element, <C as Config>::Block, <C as Config>::Dim>;

/// A warp's fragments of dQ. One that it does not have takes no registers.
struct Sums<C: Config>([Accumulator<C::Dim>; 2]);

impl<C: Config> Product for Sums<C> {
    #[inline]
    fn pin(&mut self) {
        self.0[..C::SHAPE.fragments].iter_mut().for_each(Product::pin);
    }
}

/// One thread of the kernel.
///
/// # Safety
/// The launch has the shape's warps and shared memory, and one CTA for each tile. `params` describes valid tensors, and
/// a panel that an earlier kernel has filled.
#[inline]
pub(crate) unsafe fn kernel<C: Config>(params: &Params, _: u64) {
    let Shape { fragments, stages, family, .. } = C::SHAPE;
    let Some(tile) = params.schedule.tile_if_custom(arch::block_idx(), true) else { return };
    let blocks = params.window.blocks(&tile, C::SHAPE.rows() as u32, C::Block::N as u32);
    let [lowest, end] = blocks.words().map(|word| uniform(word));
    let mut loader = Loader::new::<C>(params, tile, lowest..end);
    (1..stages).for_each(|_| loader.start_next::<C>());

    let mut sums = Sums::<C>([Accumulator::zero(); 2]);
    for block in lowest..end {
        wait_for_oldest::<C>();
        let (keys, squares) = stage::<C>(block, loader.warp);
        let ds = [0, 1].map(|i| {
            let square = |step: usize| transpose_square(arch::load_shared_x4(square_at::<C>(squares, step, i)));
            if i < fragments { Operand::from_steps(square) } else { Operand::zero() }
        });
        if matches!(family, Family::Sm90) {
            sums.pin();
            let product =
                InFlight::start(sums, |sums| (0..fragments).for_each(|i| sums.0[i].add_product(&ds[i], keys)));
            loader.start_next::<C>();
            sums = product.wait::<0>();
        } else {
            loader.start_next::<C>();
            warp::add_product(sums.0.each_mut(), fragments, &ds, keys);
        }
    }
    for i in 0..fragments {
        let rows = &Rows { tile, first: 16 * (loader.warp * fragments as u32 + i as u32) };
        sums.0[i].scale_rows([params.scale; 2]);
        store_gradient::<C::Element, _>(&params.window, rows, &sums.0[i], &params.dq, params.head_dim);
    }
}

/// The keys of the stage that a block goes through, and this lane's place in its warp's first square there.
#[inline]
fn stage<C: Config>(block: u32, warp: u32) -> (Keys<C>, u32) {
    let first = arch::shared_base() + block % C::SHAPE.stages * C::SHAPE.stage_bytes();
    let warp_bytes = (C::SHAPE.fragments * C::Block::N / 16) as u32 * SQUARE_BYTES;
    (Shared::at(first), first + Keys::<C>::BYTES + warp * warp_bytes + 16 * lane())
}

#[inline]
fn square_at<C: Config>(first: u32, step: usize, fragment: usize) -> u32 {
    first + (step * C::SHAPE.fragments + fragment) as u32 * SQUARE_BYTES
}

/// After this the oldest stage is complete, and no warp still reads the one before it.
#[inline]
unsafe fn wait_for_oldest<C: Config>() {
    match C::SHAPE.stages {
        2 => arch::cp_async_wait::<0>(),
        3 => arch::cp_async_wait::<1>(),
        _ => arch::cp_async_wait::<2>(),
    }
    if matches!(C::SHAPE.family, Family::Sm90) {
        arch::fence_async_proxy();
    }
    arch::sync_threads();
}

/// Copies a tile's blocks in their order. The whole CTA calls each method together, converged.
struct Loader<'a> {
    params: &'a Params,
    tile: WorkTile,
    warp: u32,
    blocks: core::ops::Range<u32>,
    /// The panel's first row of the next block.
    row: PanelRow,
}

impl<'a> Loader<'a> {
    #[inline]
    unsafe fn new<C: Config>(params: &'a Params, tile: WorkTile, blocks: core::ops::Range<u32>) -> Self {
        let head = uniform(params.panel.head_number(tile.sequence.batch, tile.head, true));
        let row = params.panel.row(head, blocks.start * (C::Block::N / 16) as u32);
        Self { params, tile, warp: warp(), blocks, row }
    }

    /// Starts the next block, if there is one, as a group of copies. What the panel leaves out becomes zeros.
    #[inline]
    unsafe fn start_next<C: Config>(&mut self) {
        if let Some(block) = self.blocks.next() {
            let (Params { panel, k, head_dim, .. }, WorkTile { sequence, kv_head, token, .. }) =
                (self.params, self.tile);
            let ((keys, squares), start) = (stage::<C>(block, self.warp), block * C::Block::N as u32);
            for step in 0..C::Block::N / 16 {
                let first = token / 16 + self.warp * C::SHAPE.fragments as u32;
                for i in 0..C::SHAPE.fragments {
                    let (from, is_held) = panel.locate(self.row, first + i as u32);
                    arch::cp_async(square_at::<C>(squares, step, i), from, is_held);
                }
                self.row = panel.next_row(self.row, start / 16 + step as u32 + 1);
            }
            let first = k.row(sequence.batch, start, kv_head);
            keys.copy_strided(Threads::all(32 * C::SHAPE.warps), *head_dim, first, k.row_stride, sequence.keys - start);
        }
        arch::cp_async_commit();
    }
}
