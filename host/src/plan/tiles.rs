//! The launch of the main forward kernel, which takes whole tiles of queries.

use super::lists::{self, Lists, Tiling};
use super::schedule::{self, LARGEST_PACK_LOG2, Sharing, is_uneven};
use super::splits::Splits;
use super::transpose::Transpose;
use super::{kernel, maps};
use crate::problem::{Limits, Problem};
use crate::queue::Queue;
use crate::{DType, Error, Result};
use ferroflash_kernels::params::{Forward, Mapped, Maps, Schedule};
use ferroflash_kernels::variants::{Family, ForwardKernel};

/// The counter of tiles in 8 bytes, the counter of redone rows, and padding.
const COUNTER_BYTES: u64 = 16;
/// The 32-bit word of the workspace that counts the redone rows, if the overrides ask for that.
pub const REDONE_WORD: usize = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiles {
    pub forward: &'static ForwardKernel,
    grid: u32,
    schedule: Schedule,
    /// Whether the tile scheduler is dynamic, with a counter in the workspace.
    is_dynamic: bool,
    counts_redone: bool,
    splits: Option<Splits>,
    transpose: Option<Transpose>,
    lists: Option<Lists>,
}

impl Tiles {
    /// Plans the sequences that have at least so many queries.
    pub fn new(problem: &Problem, limits: &Limits, family: Family, fewest_queries: u32) -> Result<Self> {
        let forward = kernel::choose(problem, limits, family)?;
        let rows = forward.variant.queries();
        let schedule = Schedule { fewest_queries, ..schedule::cut(problem, rows, pack_log2(problem, rows))? };
        let max_grid = kernel::max_grid(&forward.kernel, limits);
        // Where the softmax is the limit, CTAs run at speeds different enough to pay for the counter too.
        let gains = is_uneven(problem) || forward.variant.head_dim <= 64 || forward.variant.groups() == 3;
        let splits = Splits::new(problem, limits, &forward.variant, &schedule);
        let is_dynamic = problem.options.overrides.draws_tiles.unwrap_or(gains && schedule.tiles() > max_grid);
        if is_dynamic && forward.kernel.family != Family::Sm90 {
            return Err(Error::unsupported("dealing tiles by", "a counter", "sm90"));
        }
        let schedule = match problem.options.overrides.tail_heads {
            Some(heads) => {
                schedule::regrouped(schedule, schedule.group_pairs, heads.saturating_mul(schedule.group_pairs))
            }
            None => {
                schedule::balanced(schedule, is_uneven(problem), limits.multiprocessors * forward.kernel.min_blocks)
            }
        };
        let schedule = Sharing::arrange(Sharing::new(problem, limits), schedule);
        let (tokens, block, takes) = (Some(schedule.tile_tokens), forward.variant.keys, [fewest_queries, u32::MAX]);
        let tiling = Tiling { tokens, block, heads: 1, is_over_keys: false, takes };
        let lists = Lists::new(problem, forward.variant.masking.is_custom(), tiling)?;
        let counts_redone = problem.options.overrides.counts_redone;
        let transposes = problem.sizes.dtype == DType::E4m3 && schedule.tiles() > 0;
        let transpose = transposes.then(|| Transpose::new(problem, forward.variant.keys)).transpose()?;
        Ok(Self {
            forward,
            grid: splits.map_or(schedule.tiles().min(max_grid), |splits| splits.grid()),
            schedule,
            is_dynamic,
            counts_redone,
            splits,
            transpose,
            lists,
        })
    }

    pub fn workspace_bytes(&self) -> u64 {
        let transposed = self.transpose.map_or(0, |transpose| transpose.workspace_bytes());
        let rooms = self.splits.map_or(0, |splits| splits.room_bytes());
        (self.counter_bytes() + Lists::bytes(&self.lists) + rooms).saturating_add(transposed)
    }

    fn counter_bytes(&self) -> u64 {
        match self.splits {
            Some(splits) => COUNTER_BYTES + splits.counter_bytes(),
            None if self.is_dynamic || self.counts_redone => COUNTER_BYTES,
            None => 0,
        }
    }

    /// `params` gives the parameters for a schedule.
    pub fn launch(
        &self,
        problem: &Problem,
        params: impl Fn(Schedule) -> Forward,
        workspace: u64,
        queue: &mut impl Queue,
    ) -> Result<()> {
        let sizes = &problem.sizes;
        if self.grid == 0 {
            return Ok(());
        }
        let keys = self.forward.variant.keys;
        let mut params = Forward {
            redone: if self.counts_redone { workspace + 4 * REDONE_WORD as u64 } else { 0 },
            box_keys: kernel::box_keys(problem, keys),
            splits: self.splits.map(|splits| splits.params(workspace + COUNTER_BYTES)).unwrap_or_default(),
            ..params(Schedule { counter: if self.is_dynamic { workspace } else { 0 }, ..self.schedule })
        };
        // The counter of tiles starts by itself.
        if self.splits.is_some() || self.counts_redone {
            queue.zero(workspace, self.counter_bytes() as usize / size_of::<u32>())?;
        }
        params.custom = Lists::launch(&self.lists, params.custom, workspace + self.counter_bytes(), queue)?;
        let mut maps = Maps::default();
        if self.forward.variant.gathers {
            maps.q = queue.tensor_map(&maps::queries(problem, &params))?;
        } else if self.forward.kernel.family == Family::Sm90 {
            let values = match &self.transpose {
                Some(transpose) => {
                    params.fp8.slots = transpose.slots;
                    let values = transpose.launch(problem, workspace + self.counter_bytes(), queue)?;
                    let columns = self.forward.variant.value_dim as u32;
                    maps::by_head(sizes.dtype, &values, transpose.shape, columns, params.q.address)
                }
                None => maps::keys(problem, &params, &params.v, sizes.value_dim),
            };
            maps = Maps {
                q: queue.tensor_map(&maps::queries(problem, &params))?,
                k: queue.tensor_map(&maps::keys(problem, &params, &params.k, sizes.head_dim))?,
                v: queue.tensor_map(&values)?,
                ..maps
            };
        }
        if self.forward.variant.room.is_some() {
            maps.out = queue.tensor_map(&maps::output(problem, &params))?;
        }
        let params = &Mapped { maps, forward: params };
        match self.transpose {
            Some(_) => queue.launch_early(&self.forward.kernel, self.grid, params),
            None => queue.launch(&self.forward.kernel, self.grid, params),
        }
    }
}

/// As few heads in a tile as give the fewest tiles. Which rows share a warp can change their rounding, so for batch
/// invariance it depends on the heads alone.
pub(super) fn pack_log2(problem: &Problem, rows: usize) -> u32 {
    // Dropout's random words are shared by adjacent rows, which must be adjacent tokens. And a list is of one head.
    if problem.dropout.is_some() || lists::varies(problem)[1] {
        return 0;
    }
    let largest = LARGEST_PACK_LOG2.min(rows.ilog2());
    if problem.options.batch_invariant {
        return (problem.sizes.heads / problem.sizes.kv_heads).trailing_zeros().min(largest);
    }
    (0..=largest).min_by_key(|&pack_log2| schedule::count_tiles(problem, rows, pack_log2)).unwrap_or(0)
}
