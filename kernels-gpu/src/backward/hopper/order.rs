//! The direction in which a tile streams its blocks.
//!
//! L2 holds a block, and its sums of dQ, only for the tiles that reach it at nearly the same time. A *wave* is one tile
//! for each CTA. Under a causal mask the tiles of the first wave start together, and stay together from the last block
//! down. They end one after another, the shortest first. So each tile of the second wave starts just when its
//! predecessor, going up, reaches its first block. These end together, and the third wave goes down again.

use crate::backward::{Config, Params};
use crate::schedule::queue::Job;
use crate::tile::uniform;

/// The sum of a tile's first and last block if it goes up, or else 0.
#[derive(Clone, Copy)]
pub struct Direction(u32);

impl Direction {
    /// # Safety
    /// The warp is converged.
    #[inline]
    pub unsafe fn of<C: Config>(params: &Params, Job { tile, blocks }: &Job) -> Self {
        if !C::PASS.adds_dq() {
            return Self(0);
        }
        let wave = (uniform(tile.token) / C::PASS.rows() as u32).wrapping_mul(params.waves_per_tile) >> 16;
        Self(if wave % 2 == 1 { blocks.first() + blocks.last() } else { 0 })
    }

    /// The block that the tile streams when, going down, it would stream this one.
    #[inline]
    pub fn block<C: Config>(self, downward: u32) -> u32 {
        if C::PASS.adds_dq() { (self.0.wrapping_sub(downward) as i32).unsigned_abs() } else { downward }
    }
}
