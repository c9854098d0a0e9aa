//! A gradient as a plain product of a [panel](super::panel) with the other side's tensor. Its limit is the memory.
//!
//! A CTA takes one tile of queries, for dQ; or one of keys, for the columns of dK or dV that a
//! [sliced](super::Pass::is_sliced) pass has left. All warps copy the streamed rows, and each warp its own squares of the
//! panel, several blocks ahead.

use super::Split;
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
pub const MOST_TERMS: usize = crate::tile::FLUSH_INTERVAL;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub panel: Panel,
    pub streamed: Tensor,
    /// If the tiles are split: the first part's partial gradient.
    pub gradient: Tensor,
    /// Only tiles of keys can be split, and only along the heads.
    pub split: Split,
    /// Of the panel's heads, with one head in a tile.
    pub schedule: Schedule,
    pub window: Window,
    pub scale: f32,
    pub columns: u32,
    /// The query heads that a tile of keys or its part streams.
    pub heads: u32,
}

/// The compile-time choices of the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub family: Family,
    pub is_over_keys: bool,
    /// The most columns.
    pub dim: usize,
    /// Rows in a streamed block.
    pub block: usize,
    /// Warps, and their fragments of 16 rows.
    pub warps: u32,
    pub fragments: usize,
    pub stages: u32,
    /// CTAs that a multiprocessor's registers must hold.
    pub blocks: u32,
}

impl Shape {
    /// Rows in a tile.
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

type Streamed<C> = Shared<<C as Config>::Element, <C as Config>::Block, <C as Config>::Dim>;

/// A warp's fragments of the gradient. One that it does not have takes no registers.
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
    let Shape { fragments, stages, family, is_over_keys, .. } = C::SHAPE;
    let Some(tile) = params.schedule.tile_if_custom(arch::block_idx(), true) else { return };
    let (tile, part) = if is_over_keys { params.split.along_heads(tile) } else { (tile, 0) };
    let blocks = params.window.blocks(&tile, C::SHAPE.rows() as u32, C::Block::N as u32);
    let [lowest, end] = blocks.words().map(|word| uniform(word));
    let mut loader = Loader::new::<C>(params, tile, lowest..end);
    (1..stages).for_each(|_| loader.start_next::<C>());

    let mut sums = Sums::<C>([Accumulator::zero(); 2]);
    for turn in 0..(end - lowest) * Loader::heads::<C>(params) {
        wait_for_oldest::<C>();
        let (streamed, squares) = stage::<C>(turn, loader.warp);
        let left = [0, 1].map(|i| {
            let square = |step: usize| {
                let square = arch::load_shared_x4(square_at::<C>(squares, step, i));
                if is_over_keys { square } else { transpose_square(square) }
            };
            if i < fragments { Operand::from_steps(square) } else { Operand::zero() }
        });
        if matches!(family, Family::Sm90) {
            sums.pin();
            let product =
                InFlight::start(sums, |sums| (0..fragments).for_each(|i| sums.0[i].add_product(&left[i], streamed)));
            loader.start_next::<C>();
            sums = product.wait::<0>();
        } else {
            loader.start_next::<C>();
            warp::add_product(sums.0.each_mut(), fragments, &left, streamed);
        }
    }
    for i in 0..fragments {
        let rows = &Rows { tile, first: 16 * (loader.warp * fragments as u32 + i as u32) };
        if is_over_keys && params.split.is_on() {
            params.split.rows_of_part(rows.in_tensor(&params.gradient, params.columns), part).store_f32(&sums.0[i]);
        } else {
            sums.0[i].scale_rows([params.scale; 2]);
            store_gradient::<C::Element, _>(&params.window, rows, &sums.0[i], &params.gradient, params.columns);
        }
    }
}

/// The streamed rows in the stage that a `turn` goes through, and this lane's place in its warp's first square there.
#[inline]
fn stage<C: Config>(turn: u32, warp: u32) -> (Streamed<C>, u32) {
    let first = arch::shared_base() + turn % C::SHAPE.stages * C::SHAPE.stage_bytes();
    let warp_bytes = (C::SHAPE.fragments * C::Block::N / 16) as u32 * SQUARE_BYTES;
    (Shared::at(first), first + Streamed::<C>::BYTES + warp * warp_bytes + 16 * lane())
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

/// Copies a tile's blocks in their order, each in all its heads. The whole CTA calls each method together, converged.
struct Loader<'a> {
    params: &'a Params,
    tile: WorkTile,
    warp: u32,
    blocks: core::ops::Range<u32>,
    /// The next of the streamed heads.
    head: u32,
    turn: u32,
    /// The panel's first row of the next block, or in a tile of keys the warp's own row in the first head.
    row: PanelRow,
}

impl<'a> Loader<'a> {
    #[inline]
    unsafe fn new<C: Config>(params: &'a Params, tile: WorkTile, blocks: core::ops::Range<u32>) -> Self {
        const { assert!(!C::SHAPE.is_over_keys || C::SHAPE.fragments == 1, "a warp keeps one row of the panel") };
        let (head, row) = match C::SHAPE.is_over_keys {
            true => (tile.kv_head * params.heads, tile.token / 16 + warp()),
            false => (tile.head, blocks.start * (C::Block::N / 16) as u32),
        };
        let row = params.panel.row(uniform(params.panel.head_number(tile.sequence.batch, head, true)), row);
        Self { params, tile, warp: warp(), blocks, head: 0, turn: 0, row }
    }

    #[inline]
    fn heads<C: Config>(params: &Params) -> u32 {
        if C::SHAPE.is_over_keys { params.heads } else { 1 }
    }

    /// Starts the next block, if there is one, as a group of copies. What the panel leaves out becomes zeros.
    #[inline]
    unsafe fn start_next<C: Config>(&mut self) {
        if !self.blocks.is_empty() {
            let (Params { streamed, columns, .. }, sequence) = (self.params, self.tile.sequence);
            let ((rows, squares), start) = (stage::<C>(self.turn, self.warp), self.blocks.start * C::Block::N as u32);
            self.copy_squares::<C>(squares, start / 16);
            let heads = Self::heads::<C>(self.params);
            let first = streamed.row(sequence.batch, start, self.tile.kv_head * heads + self.head);
            let threads = Threads::all(32 * C::SHAPE.warps);
            rows.copy_strided(threads, *columns, first, streamed.row_stride, sequence.keys - start);
            let is_last_head = !C::SHAPE.is_over_keys || self.head + 1 == heads;
            self.head = if is_last_head { 0 } else { self.head + 1 };
            self.blocks.start += is_last_head as u32;
            self.turn += 1;
        }
        arch::cp_async_commit();
    }

    /// Copies the warp's squares of a block, whose `first` 16 rows have this number.
    #[inline]
    unsafe fn copy_squares<C: Config>(&mut self, to: u32, first: u32) {
        let panel = &self.params.panel;
        for step in 0..C::Block::N / 16 {
            for i in 0..C::SHAPE.fragments {
                let own = self.tile.token / 16 + self.warp * C::SHAPE.fragments as u32 + i as u32;
                let (from, is_held) = match C::SHAPE.is_over_keys {
                    true => panel.locate(panel.of_head(self.row, self.head), first + step as u32),
                    false => panel.locate(self.row, own),
                };
                arch::cp_async(square_at::<C>(to, step, i), from, is_held);
            }
            if !C::SHAPE.is_over_keys {
                self.row = panel.next_row(self.row, first + step as u32 + 1);
            }
        }
    }
}
