//! What goes to stdout and stderr.

mod progress;
pub mod report;

pub use progress::Progress;
