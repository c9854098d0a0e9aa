//! Launches on a GPU, through a driver that is opened at run time.

mod context;
#[doc(hidden)]
pub mod driver;
mod gpu;
mod images;
mod launch;
mod modules;
mod ptx_delta;

pub(crate) use gpu::Gpu;
pub use images::Image;
pub(crate) use launch::{Launcher, preloader};
