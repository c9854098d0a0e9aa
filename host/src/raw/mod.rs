//! Attention on memory and streams that the caller owns.
//!
//! Nothing here mentions another CUDA crate's types, so it fits beside any of them: describe each tensor with a
//! [`View`], gather them in a [`Forward`], and hand that to an [`Engine`].

mod backward;
mod engine;
mod forward;
mod lists;
mod prepared;
pub(crate) mod shapes;
pub(crate) mod validate;
mod view;

pub use crate::merge::Merge;
pub use backward::Backward;
pub(crate) use engine::Backend;
pub use engine::{Engine, Stream, Workspace};
pub use forward::Forward;
pub(crate) use lists::{Lists, check_offsets};
#[doc(hidden)]
pub use prepared::Prepared;
pub use view::View;
