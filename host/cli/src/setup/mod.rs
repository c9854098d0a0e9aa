//! Turns the flags that `run` and `bench` share into a problem.

mod cache;
mod features;
mod sizes;

pub use cache::with_cache;
pub use features::{check_max_seqlen_q, with_backward, with_features};
pub use sizes::{dense, seeded, with_mla};
