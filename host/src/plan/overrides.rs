//! Choices that measurements take away from the planner.

/// Choices that the ablation and the tuning sweep make for the planner. Not a stable interface.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    /// The kernel's name.
    pub kernel: Option<&'static str>,
    /// Whether the tile scheduler is dynamic.
    pub draws_tiles: Option<bool>,
    /// KV heads in the last L2 group.
    pub tail_heads: Option<u32>,
    /// The parts of each tile of a backward pass: at most so many along the heads, and so many along the length.
    pub parts: Option<[u32; 2]>,
    /// Whether the workspace's second `u32` counts the rows that the fallback computes again.
    pub counts_redone: bool,
}
