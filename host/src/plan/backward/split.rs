//! Into how many parts a backward pass splits each tile.

use crate::plan::lists;
use crate::problem::Problem;

/// Times are counted in streamed rows, since all of them grow with the head dim alike. These are a tile's start and
/// end, storing and reading a part's partial gradient, and launching the kernel that adds the parts.
const TILE_ROWS: u64 = 200;
const PARTIAL_ROWS: u64 = 320;
pub(super) const LAUNCH_ROWS: u64 = 200;
/// In a dense batch, the parts of all tiles are at most so many for each multiprocessor, which bounds the workspace.
const MOST_PARTS: u64 = 8;

/// The parts along the streamed heads and along the streamed length.
pub(super) type Parts = [u32; 2];
pub(super) const WHOLE: Parts = [1, 1];

/// A pass before it is split.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    pub tiles: u64,
    /// The heads that each tile streams.
    pub heads: u32,
    /// What the longest tile and the mean one stream of each.
    pub longest: u64,
    pub mean: u64,
    pub is_uneven: bool,
    pub multiprocessors: u64,
    /// The CTAs that each of those holds.
    pub resident: u64,
}

/// The rows that the longest and the mean tile of so many `rows` stream, where they see from `behind` keys before
/// their place to `ahead` after it.
pub(super) fn streamed_rows(stationary: u64, streamed: u64, rows: u64, [behind, ahead]: [u64; 2]) -> [u64; 2] {
    // The last stationary row is in line with the last streamed one.
    let seen = |from_end: u64| {
        let [hidden_after, reach] = [from_end.saturating_sub(ahead), from_end + rows + behind];
        reach.min(streamed).saturating_sub(hidden_after)
    };
    let span = stationary.saturating_sub(rows);
    let samples = [0, 1, 2, 3, 4].map(|quarter| seen(span * quarter / 4));
    [samples.into_iter().max().unwrap_or(0), samples.into_iter().sum::<u64>() / 5]
}

/// Splitting changes the order of the sums. So the choice must not depend on the batch where a sequence's gradients are
/// promised not to.
pub(super) fn choose(problem: &Problem, load: &Load, most_lengths: u32) -> Parts {
    if load.tiles == 0 {
        return WHOLE;
    }
    // Otherwise each head of a tile would visit the blocks of all.
    if load.heads > 1 && lists::varies(problem)[1] && problem.options.overrides.parts.is_none() {
        return [load.heads, 1];
    }
    let most_lengths = if load.heads > 1 && lists::varies(problem)[1] { 1 } else { most_lengths };
    if let Some([heads, lengths]) = problem.options.overrides.parts {
        let divisor = (1..=heads.min(load.heads)).rfind(|parts| load.heads.is_multiple_of(*parts));
        return [divisor.unwrap_or(1), lengths.clamp(1, most_lengths)];
    }
    if problem.offsets.is_some() {
        return [by_heads_alone(load.heads, problem.sizes.kv_heads), 1];
    }
    let longest = load.longest * u64::from(load.heads);
    if problem.options.batch_invariant || longest <= PARTIAL_ROWS + LAUNCH_ROWS {
        return WHOLE;
    }
    let most = (MOST_PARTS * load.multiprocessors / load.tiles) as u32;
    let by_heads = (2..=load.heads.min(most)).filter(|&parts| load.heads.is_multiple_of(parts)).map(|parts| [parts, 1]);
    let by_length = (2..=(most / load.heads).min(most_lengths)).map(|lengths| [load.heads, lengths]);
    // The model is rough, so a small gain is not worth the workspace.
    let best = by_heads.chain(by_length).min_by_key(|&parts| load.time(parts));
    best.filter(|&parts| 10 * load.time(parts) < 9 * load.time(WHOLE)).unwrap_or(WHOLE)
}

/// The parts of a tile that streams so many `heads`. Four heads of keys, whole or in parts, fill a large GPU from about
/// 8k tokens on.
fn by_heads_alone(heads: u32, kv_heads: usize) -> u32 {
    let wanted = (4 / kv_heads.max(1) as u32).clamp(1, heads);
    (wanted..=2 * wanted).find(|&parts| heads.is_multiple_of(parts)).unwrap_or(1)
}

impl Load {
    pub fn time(&self, [heads, lengths]: Parts) -> u64 {
        let parts = u64::from(heads * lengths);
        self.time_of(self.tiles * parts, parts) + if parts == 1 { 0 } else { LAUNCH_ROWS }
    }

    /// That of a launch of `count` parts, of which a tile has so many.
    pub fn time_of(&self, count: u64, parts: u64) -> u64 {
        let overhead = if parts == 1 { TILE_ROWS } else { TILE_ROWS + PARTIAL_ROWS };
        let [longest, mean] = [self.longest, self.mean].map(|rows| rows * u64::from(self.heads) / parts + overhead);
        let slots = (self.multiprocessors * self.resident).max(1);
        // Uneven tiles start with the longest, so little time is lost at the end. By then a CTA has its multiprocessor
        // more and more to itself.
        let last = longest * (self.resident + 1) / (2 * self.resident);
        if self.is_uneven { last.max(count * mean / slots + last / 8) } else { count.div_ceil(slots) * longest }
    }
}
