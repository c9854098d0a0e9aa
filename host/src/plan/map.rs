//! The launch that turns a boolean mask or a block mask into a block map in the workspace.

use crate::problem::Problem;
use crate::queue::Queue;
use crate::raw::masks::{Broadcast, MapSource};
use crate::{Error, Result};
use ferroflash_kernels::params::{BlockMap, Tensor};
use ferroflash_kernels::prepare::map::{Booleans, FROM_BOOLEANS, FROM_LISTS, Params, WARPS};

/// The side of a cell in the map of a boolean mask.
const SIDE: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Map {
    /// The map's addresses count from the start of its room, but for a block mask's own bits.
    params: Params,
    is_boolean: bool,
    pub bytes: u64,
}

impl Map {
    pub fn new(problem: &Problem) -> Result<Option<Self>> {
        let Some(source) = &problem.masks.map else { return Ok(None) };
        let keys = problem.masks.keys.unwrap_or(usize::MAX).min(problem.sizes.seqlen_k);
        let (params, extents) = match source {
            MapSource::Booleans(mask) => {
                let [batch, heads, queries, _] = mask.extents;
                let map =
                    BlockMap { side_log2: SIDE.ilog2(), pattern_rows: queries.min(SIDE) as u32, ..BlockMap::default() };
                let booleans = booleans(&Broadcast { extents: [batch, heads, queries, keys], ..*mask });
                (Params { map, booleans, ..Params::default() }, [batch, heads, queries.div_ceil(SIDE)])
            }
            MapSource::Lists(mask) => (Params { map: mask.map, lists: mask.lists, ..Params::default() }, mask.extents),
        };
        let width = keys.div_ceil(1 << params.map.side_log2);
        let cells = extents.iter().fold(width as u128, |cells, &extent| cells * extent as u128);
        if cells >= 1 << 31 {
            return Err(Error::unsupported("a mask whose blocks number", cells, "under 2^31"));
        }
        let (is_boolean, cell_bytes) =
            (matches!(source, MapSource::Booleans(_)), (4 * cells as u64).next_multiple_of(16));
        let pattern_bytes =
            if is_boolean { cells as u64 * u64::from(params.map.pattern_rows) * SIDE as u64 / 8 } else { 0 };
        let map = BlockMap { cells: compact(extents, 4 * width as u64), width: width as u32, ..params.map };
        let map = BlockMap { bits: if is_boolean { cell_bytes } else { map.bits }, ..map };
        let params = Params { map, extents: extents.map(|extent| extent as u32), ..params };
        Ok(Some(Self { params, is_boolean, bytes: cell_bytes + pattern_bytes.next_multiple_of(16) }))
    }

    /// Fills the room at an address.
    pub fn launch(&self, address: u64, queue: &mut impl Queue) -> Result<BlockMap> {
        let mut params = self.params;
        params.map.cells.address = address;
        if self.is_boolean {
            params.map.bits += address;
            launch_from_booleans(&params, queue)?;
        } else {
            queue.launch(&FROM_LISTS, grid(&params, 1), &params)?;
        }
        Ok(params.map)
    }
}

/// The strides of a tensor of (batch, heads, rows) without gaps. Axes of extent 1 are broadcast.
pub(super) fn compact(extents: [usize; 3], row_bytes: u64) -> Tensor {
    let stride = |axis: usize| match extents[axis] {
        1 => 0,
        _ => extents[axis + 1..].iter().fold(row_bytes, |bytes, &extent| bytes.saturating_mul(extent as u64)),
    };
    Tensor { address: 0, batch_stride: stride(0), head_stride: stride(1), row_stride: stride(2) }
}

pub(crate) fn booleans(&Broadcast { rows, step, extents: [.., queries, keys], .. }: &Broadcast) -> Booleans {
    Booleans { rows, step, queries: queries as u32, keys: keys as u32 }
}

/// That with so many `warps` for each row of cells.
pub(crate) fn grid(params: &Params, warps: u32) -> u32 {
    (params.extents.iter().product::<u32>() * warps).div_ceil(WARPS)
}

pub(crate) fn launch_from_booleans(params: &Params, queue: &mut impl Queue) -> Result<()> {
    queue.launch(&FROM_BOOLEANS, grid(params, params.map.width), params)
}
