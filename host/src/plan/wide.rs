//! Which wide kernel runs a problem, its parameters, and its launch over whole tiles.

use super::lists::{Lists, Tiling};
use super::{kernel, maps, schedule, tiles};
use crate::Result;
use crate::problem::{Limits, Mla, Problem};
use crate::queue::Queue;
use ferroflash_kernels::decode;
use ferroflash_kernels::params::{Divisor, Forward, Partition, Schedule, Tensor, TensorMap};
use ferroflash_kernels::variants::{Family, WIDE_KERNELS, WideKernel};
use ferroflash_kernels::wide::{Indices, LONG, Params};

/// With more TMA boxes than this in one part of a block, gathering is faster.
const MOST_BOXES: usize = 8;

pub(super) fn choose(problem: &Problem, limits: &Limits, family: Family) -> Result<&'static WideKernel> {
    let (sizes, is_mla) = (&problem.sizes, problem.mla.is_some());
    let suits = |WideKernel { kernel, format, shape }: &&WideKernel| {
        (kernel.family, *format, shape.is_mla) == (family, kernel::format(sizes.dtype), is_mla)
            && (is_mla || shape.dim >= sizes.head_dim.max(sizes.value_dim))
            && (shape.is_general || !problem.masking().is_custom() && problem.dropout.is_none())
            && kernel.shared_bytes <= limits.shared_bytes_per_block
    };
    WIDE_KERNELS.iter().find(suits).ok_or_else(|| kernel::too_little_shared_memory(limits))
}

/// The room for the second level of so many CTAs.
pub(super) fn second_level_bytes(problem: &Problem, kernel: &WideKernel, grid: u32) -> u64 {
    let is_needed = kernel.shape.family == Family::Sm90 && problem.sizes.seqlen_k > LONG;
    if is_needed { u64::from(grid) * kernel.shape.second_level_bytes() } else { 0 }
}

/// Those of a launch over splits.
pub(super) fn params(
    problem: &Problem,
    kernel: &WideKernel,
    mut decode: decode::Params,
    second_level: u64,
    queue: &mut impl Queue,
) -> Result<Params> {
    let (sizes, forward) = (&problem.sizes, &mut decode.forward);
    let qv = match problem.mla {
        None => Tensor::default(),
        Some(Mla::Qv(qv)) => qv,
        Some(Mla::ValuesInKeys) => {
            let qv = forward.q;
            forward.q.address += (sizes.value_dim * sizes.dtype.bytes()) as u64;
            forward.k.address += (sizes.value_dim * sizes.kv_dtype.bytes()) as u64;
            forward.head_dim -= forward.value_dim;
            qv
        }
    };
    let [pages, page_size] = sizes.kv_extents;
    let indices = problem.indices.map_or(Indices::default(), |lists| Indices {
        lists,
        page_size: Divisor::new(page_size.max(1) as u32),
        slots: (pages * page_size) as u32,
    });
    let block_keys = kernel.shape.keys;
    let box_keys = kernel::box_keys(problem, block_keys);
    let columns = if kernel.shape.is_mla { kernel.shape.columns() } else { kernel.shape.dim };
    let boxes = block_keys / box_keys as usize * columns / 64;
    let mut maps = [TensorMap::default(); 2];
    if kernel.shape.family == Family::Sm90
        && problem.indices.is_none()
        && !kernel::wants_gathering(problem)
        && boxes <= MOST_BOXES
        // A map has at least one column.
        && forward.head_dim > 0
    {
        forward.box_keys = box_keys;
        for (map, (tensor, dim)) in maps.iter_mut().zip([(forward.k, forward.head_dim), (forward.v, forward.value_dim)])
        {
            *map = queue.tensor_map(&maps::keys(problem, forward, &tensor, dim as usize))?;
        }
    }
    Ok(Params { maps, decode, qv, indices, second_level, takes_whole_tiles: 0, block_keys: block_keys as u32 })
}

#[derive(Clone, Copy, Debug)]
pub(super) struct WideTiles {
    pub kernel: &'static WideKernel,
    grid: u32,
    schedule: Schedule,
    lists: Option<Lists>,
    second_level_bytes: u64,
}

impl WideTiles {
    /// Plans the sequences that have at least so many queries.
    pub fn new(problem: &Problem, limits: &Limits, family: Family, fewest_queries: u32) -> Result<Self> {
        let kernel @ WideKernel { shape, .. } = choose(problem, limits, family)?;
        let rows = shape.rows();
        let pack_log2 = if problem.indices.is_some() { rows.ilog2() } else { tiles::pack_log2(problem, rows) };
        let schedule = Schedule { fewest_queries, ..schedule::cut(problem, rows, pack_log2)? };
        let at_once = limits.multiprocessors * kernel::resident_ctas(&kernel.kernel, limits);
        let schedule = schedule::balanced(schedule, schedule::is_uneven(problem), at_once);
        let (tokens, takes) = (Some(schedule.tile_tokens), [fewest_queries, u32::MAX]);
        let tiling = Tiling { tokens, block: shape.keys, heads: 1, is_over_keys: false, takes };
        let grid = schedule.tiles().min(kernel::max_grid(&kernel.kernel, limits));
        let (lists, second_level_bytes) =
            (Lists::new(problem, shape.is_general, tiling)?, second_level_bytes(problem, kernel, grid));
        Ok(Self { kernel, grid, schedule, lists, second_level_bytes })
    }

    pub fn workspace_bytes(&self) -> u64 {
        self.second_level_bytes + Lists::bytes(&self.lists)
    }

    /// `forward` gives the parameters for a schedule.
    pub fn launch(
        &self,
        problem: &Problem,
        forward: impl Fn(Schedule) -> Forward,
        workspace: u64,
        queue: &mut impl Queue,
    ) -> Result<()> {
        if self.grid == 0 {
            return Ok(());
        }
        let mut forward = forward(self.schedule);
        forward.custom = Lists::launch(&self.lists, forward.custom, workspace + self.second_level_bytes, queue)?;
        let unsplit = decode::Params {
            forward,
            partition: Partition { ranges: Divisor::new(1), pairs: Divisor::new(1), splits: 0, shortest: 1 },
            counters: 0,
            partials: Tensor::default(),
            split_stride: 0,
            packs_partials: 0,
        };
        let params = Params { takes_whole_tiles: 1, ..params(problem, self.kernel, unsplit, workspace, queue)? };
        queue.launch_promptly(&self.kernel.kernel, self.grid, &params)
    }
}
