//! The forward and the backward pass on a device.

mod backward;
mod forward;
mod uploaded;

pub use backward::BackwardCall;
pub use forward::{Call, median_milliseconds};
pub use uploaded::Uploaded;
