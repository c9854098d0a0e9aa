//! The backward pass and dropout. A test is a list of [`Case`](crate::case::Case)s, given to [`call::check`].

mod call;
mod dropout;
mod edge_cases;
mod features;
mod judge;
mod kernels;
mod launching;
mod long_sums;
mod methods;
mod packed;
mod partial;
mod rounded_output;
mod splits;
mod sweeps;

use ferroflash_tests::{Config, Suite};

pub use call::{Training, check, check_all};
pub use kernels::fit;
pub use launching::add as add_launching;
pub use methods::{by, check_by};
pub use splits::split;
pub use sweeps::any_training;

/// The passes are the same for every softmax mode, so most tests follow an `auto` forward pass alone.
pub fn add(suite: &mut Suite, config: Config) {
    edge_cases::add(suite, config);
    if config.is_auto() {
        for add in [
            kernels::add,
            features::add,
            packed::add,
            partial::add,
            dropout::add,
            rounded_output::add,
            long_sums::add,
            splits::add,
            methods::add,
            sweeps::add,
        ] {
            add(suite, config);
        }
    }
}
