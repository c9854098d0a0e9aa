//! What a CTA works on: whole tiles, or splits.

use super::{Config, Params, notes};
use crate::arch;
use crate::decode::first_partial;
use crate::mask::KeyBlocks;
use crate::params::Forward;
use crate::schedule::{Schedule, number_in_round};
use crate::split::{Cutting, Split, Splits};
use crate::tile::{Extent, lane, uniform};
use crate::work::{Query, WorkTile};

/// A tile's splits are merged by as many CTAs as computed them, so it can have many.
const MOST_SPLITS: u32 = 256;
/// A further split, with its queries and its partial results, takes at least as long as so many blocks.
const SLACK: u32 = 1;

/// Some blocks of a tile's keys, which are visited from the lowest up.
pub struct Job {
    pub tile: WorkTile,
    pub blocks: KeyBlocks,
    pub partials: Partials,
}

/// Where a split stores its partial results: the address of its first row's, or 0 for a whole tile.
#[derive(Clone, Copy)]
pub struct Partials(pub u64);

impl Partials {
    /// Those of the `index`th split of a tile.
    #[inline]
    pub fn of(params: &Params, split @ Split { tile, .. }: &Split, index: u32) -> Self {
        let corner = Query { token: tile.token, head: tile.head, exists: true };
        Self(first_partial(&params.decode, split, tile, corner) + index as u64 * params.decode.split_stride)
    }

    #[inline]
    pub fn exist(self) -> bool {
        self.0 != 0
    }

    #[inline]
    pub fn of_query(self, params: &Params, tile: &WorkTile, query: Query) -> u64 {
        let rows = crate::params::Tensor { address: self.0, ..params.decode.partials };
        rows.row(0, query.token - tile.token, query.head - tile.head)
    }
}

/// The splits of a `cta`, in blocks of so many `keys`.
///
/// # Safety
/// As [`Splits::new`].
#[inline]
pub unsafe fn splits(params: &Params, cta: u32, keys: u32, has_lists: bool) -> Splits<'_> {
    let Forward { schedule, window, custom, .. } = params.forward();
    Splits::new(
        schedule,
        (window, has_lists.then_some(&custom.lists)),
        &params.decode.partition,
        cta,
        Cutting { block_keys: keys, most_splits: MOST_SPLITS, few_blocks: 0, slack: SLACK },
    )
}

/// Does the jobs of this CTA. Every warp that asks finds the same ones.
///
/// # Safety
/// As [`Splits::new`], and the schedule has no counter.
#[inline(always)]
pub unsafe fn for_each<C: Config>(params: &Params, mut work: impl FnMut(Job)) {
    let (mut splits, mut round) = (splits(params, arch::block_idx(), C::Keys::N as u32, C::SHAPE.is_general), 0);
    notes::clear(params);
    loop {
        let mut split = Split::default();
        let exists = match params.takes_whole_tiles {
            0 => splits.find(&mut split),
            _ => find_whole_tile::<C>(params, &mut round, &mut split),
        };
        if !exists {
            return;
        }
        if split.count > 1 {
            notes::store(params, &split);
        }
        let partials = if split.count > 1 { Partials::of(params, &split, split.index) } else { Partials(0) };
        let blocks = KeyBlocks::from_words([uniform(split.blocks.start), uniform(split.blocks.end)]);
        work(Job { tile: split.tile, blocks, partials });
    }
}

/// As [`Splits::find`].
#[inline(always)]
unsafe fn find_whole_tile<C: Config>(params: &Params, round: &mut u32, whole: &mut Split) -> bool {
    let Forward { schedule, window, custom, .. } = params.forward();
    loop {
        let number = number_in_round(*round, [arch::block_idx(), arch::grid_dim()]);
        *round += 1;
        if number >= schedule.tiles() {
            return false;
        }
        // Otherwise ptxas keeps the reciprocals of these in registers from job to job.
        let [group, pair_tiles, tile_tokens] =
            [schedule.group, schedule.pair_tiles, schedule.tile_tokens].map(|number| number + uniform(lane()));
        let (exists, tile) = Schedule { group, pair_tiles, tile_tokens, ..*schedule }.candidate(number, false);
        if exists {
            let [start, end] = match C::SHAPE.is_general {
                true => custom.lists.places(custom.lists.number(&tile, tile.head)).words(),
                false => window.blocks(&tile, schedule.tile_tokens, C::Keys::N as u32).words(),
            };
            (whole.tile, whole.blocks) = (tile, start..end);
            return true;
        }
    }
}
