//! Key ranges, boolean masks, block masks and bias, forward and backward.

mod bad_lists;
mod bias;
mod builder;
mod case;
mod hiding;
mod sweeps;
mod tensors;

pub use case::Masks;
pub use sweeps::any_masks;
pub use tensors::Scores;

use crate::{backward::Training, case::Case, check::Call, launching::replays_in_a_graph};
use case::{Bias, Form, KEY_PADDING, PER_HEAD, Pattern, Ranges};
use ferroflash::half::bf16;
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    sweeps::add(suite, config);
    if config.is_auto() {
        for add in [hiding::add, bias::add, bad_lists::add, builder::add] {
            add(suite, config);
        }
    }
}

/// Each replay has other masks in the same tensors.
pub fn add_launching(suite: &mut Suite, config: Config) {
    if !config.is_auto() {
        return;
    }
    suite.add_gpu_alone("masks::replay_in_a_graph", move |device| {
        each_kind().into_iter().try_for_each(|masks| {
            let case = Case { batch: 2, heads: 3, head_dim: 64, ..Case::new(300, 400) }.with(masks);
            replays_in_a_graph(Call::<bf16>::new(device, config, &case)?, |call, replay| call.reseed(replay as u64))?;
            replays_in_a_graph(Training::<bf16>::new(device, config, &case)?, |training, replay| {
                training.call.reseed(replay as u64)?;
                training.reset()
            })
        })
    });
}

/// One of each way to give a mask or a bias.
pub fn each_kind() -> Vec<Masks> {
    vec![
        Ranges::Random.into(),
        Pattern::new(64, Form::Booleans).into(),
        Pattern { axes: KEY_PADDING, ..Pattern::new(32, Form::Booleans) }.into(),
        Pattern::new(64, Form::Blocks(64)).into(),
        Pattern::new(128, Form::Blocks(128)).into(),
        Bias { axes: PER_HEAD, ..Bias::PLAIN }.into(),
        Bias { radius: Some(20), is_f32: true, ..Bias::PLAIN }.into(),
        Masks::every_kind(),
    ]
}
