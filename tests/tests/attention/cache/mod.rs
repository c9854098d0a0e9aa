//! Attention over KV caches. A test is a list of [`case::Cached`]s, given to [`call::check`].
//!
//! `auto` reaches the decoding kernel, alone or beside the main one. The other modes reach only the main kernel.

mod appending;
mod bad_lists;
mod call;
mod case;
mod contents;
mod invariance;
mod launching;
mod lists;
mod masks;
mod mla;
mod reading;
mod sweeps;
mod widening;
mod writing;

pub use launching::add as add_launching;

use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    for add in [
        reading::add,
        appending::add,
        bad_lists::add,
        invariance::add,
        masks::add,
        sweeps::add,
        mla::add,
        widening::add,
        writing::add,
    ] {
        add(suite, config);
    }
}
