//! A problem's large tensors on the host.

mod elements;
mod inputs;
mod named;
mod outputs;
pub mod quantise;

pub(crate) use elements::with_values;
pub use elements::{Elements, SEEDED_DESCALE, overflowing};
pub use inputs::Inputs;
pub use named::Named;
pub use outputs::Outputs;
