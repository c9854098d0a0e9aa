//! Attention against the `f64` reference. A test is a list of [`case::Case`]s, given to [`check::check`].

mod backward;
mod cache;
mod case;
mod check;
mod driver;
mod edge_cases;
mod extras;
mod features;
mod fp8;
mod judge;
mod kernels;
mod launching;
mod long_sums;
mod masks;
mod million;
mod non_finite;
mod other_gpus;
mod packed;
mod placed;
mod refusals;
mod scores;
mod sparse;
mod sweeps;
mod wide;

use ferroflash_tests::Suite;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut suite = Suite::new();
    // Tests that need the GPU to themselves come first, before there is anything to wait for.
    suite.for_each_config(launching::add);
    suite.for_each_config(cache::add_launching);
    suite.for_each_config(backward::add_launching);
    suite.for_each_config(fp8::add_launching);
    suite.for_each_config(masks::add_launching);
    million::add(&mut suite);
    suite.for_each_config(long_sums::add);
    suite.for_each_config(edge_cases::add);
    suite.for_each_config(features::add);
    suite.for_each_config(packed::add);
    suite.for_each_config(kernels::add);
    suite.for_each_config(scores::add);
    suite.for_each_config(non_finite::add);
    suite.for_each_config(fp8::add);
    suite.for_each_config(cache::add);
    suite.for_each_config(backward::add);
    suite.for_each_config(masks::add);
    suite.for_each_config(wide::add);
    suite.for_each_config(sparse::add);
    other_gpus::add(&mut suite);
    suite.for_each_config(refusals::add);
    suite.for_each_config(sweeps::add);
    suite.run()
}
