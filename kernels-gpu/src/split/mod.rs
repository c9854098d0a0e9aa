//! Split-KV: several CTAs share the keys of one tile, and the last to finish merges their partial results.

mod ranges;
mod semaphore;

pub use ranges::Partition;
pub(crate) use ranges::{Cutting, Split, Splits};
pub(crate) use semaphore::Semaphore;
