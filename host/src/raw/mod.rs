//! Attention on memory and streams that the caller owns.
//!
//! Nothing here mentions another CUDA crate's types, so it fits beside any of them: describe each tensor with a
//! [`View`], gather them in a [`Forward`], and hand that to an [`Engine`].

mod backward;
mod check;
mod engine;
mod forward;
mod lists;
mod mask_lists;
pub(crate) mod masks;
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
pub(crate) use mask_lists::Shaped;
#[doc(hidden)]
pub use prepared::Prepared;
pub(crate) use prepared::{enqueue, preload};
pub use view::View;
