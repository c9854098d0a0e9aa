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
    /// A forward kernel that splits takes the second.
    pub parts: Option<[u32; 2]>,
    /// Whether decoding takes one large CTA for each multiprocessor, if there is such a kernel.
    pub decodes_in_one_cta: Option<bool>,
    /// How a backward pass computes dQ, if the call allows that.
    pub dq: Option<DqMethod>,
    /// The most bytes of stored dS.
    pub panel_bytes: Option<u64>,
    /// Whether the workspace's second `u32` counts the rows that the fallback computes again.
    pub counts_redone: bool,
}

/// How a backward pass computes dQ. Not a stable interface.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DqMethod {
    /// In a pass over queries, which computes the scores a second time.
    OwnPass,
    /// In the pass over keys, whose tiles add their shares in order.
    OrderedAdds,
    /// From the dS that the pass over keys stores.
    StoredDs,
}
