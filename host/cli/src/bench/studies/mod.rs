//! What `bench` can do to compare kernels, in place of timing the grid.

mod ablation;
mod errors;
mod sweep;
mod tune;

pub use ablation::ablation;
pub use errors::errors;
pub use tune::{tune, tune_backward};
