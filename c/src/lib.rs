//! `libferroflash.so`: the raw interface for C and C++. See docs/c.md.
//!
//! The doc comments of public items go into `include/ferroflash.h`, so they use C's names.

#[cfg(panic = "abort")]
compile_error!("the C interface turns panics into statuses, which needs `panic = \"unwind\"`");

pub mod backward;
pub mod block_mask;
pub mod choices;
pub mod engine;
pub mod forward;
pub mod merge;
mod pointers;
pub mod status;
pub mod tensor;
pub mod write;

use std::ffi::c_char;

/// The library's version, such as "0.1.0". The text is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn ferroflash_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
