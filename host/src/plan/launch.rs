//! Queues a plan's kernels, with the parameters that they share.

use super::{Main, Plan, bias};
use crate::problem::Problem;
use crate::queue::Queue;
use crate::{DType, Result};
use ferroflash_kernels::params::{Dropout, Forward, Fp8, Schedule, ScoreMod, Tensor, Window};

impl Plan {
    /// Queues the problem that this plan was made for.
    pub(crate) fn launch(&self, problem: &Problem, workspace: u64, queue: &mut impl Queue) -> Result<()> {
        let [of_tiles, rotated, of_masks, _] = self.workspace_parts();
        let q = match &self.append {
            Some(append) => append.launch(problem, workspace + of_tiles, queue)?,
            None => problem.q,
        };
        let (custom, bias) = self.masks.launch(problem, workspace + of_tiles + rotated, queue)?;
        let params = |schedule| Forward { q, custom, bias, ..params(problem, schedule) };
        match self.main() {
            Some(Main::Narrow(tiles)) => tiles.launch(problem, params, workspace, queue)?,
            Some(Main::Wide(tiles)) => tiles.launch(problem, params, workspace, queue)?,
            None => (),
        }
        let room = workspace + of_tiles + rotated + of_masks;
        self.decode().map_or(Ok(()), |decode| decode.launch(problem, params, room, queue))
    }
}

pub(super) fn params(problem: &Problem, schedule: Schedule) -> Forward {
    let Problem { sizes, .. } = problem;
    let (seqlen_q, heads) = (sizes.seqlen_q as u64, sizes.heads as u64);
    Forward {
        q: problem.q,
        k: problem.k,
        v: problem.v,
        out: problem.out,
        lse: Tensor {
            address: problem.lse,
            batch_stride: if problem.offsets.is_some() { 0 } else { 4 * heads * seqlen_q },
            row_stride: 4,
            head_stride: 4 * seqlen_q,
        },
        redone: 0,
        schedule,
        window: window(problem),
        score_mod: score_mod(problem),
        dropout: problem.dropout.map_or(Dropout::OFF, |(probability, state)| Dropout::new(probability, state)),
        head_dim: sizes.head_dim as u32,
        value_dim: sizes.value_dim as u32,
        box_keys: 0,
        zero: 0,
        fp8: Fp8 {
            descales: problem.descales,
            writes_bf16: (problem.out_dtype == DType::Bf16).into(),
            widens: (sizes.kv_dtype != sizes.dtype).into(),
            ..Fp8::default()
        },
        custom: Default::default(),
        bias: Default::default(),
        splits: Default::default(),
    }
}

pub(super) fn score_mod(problem: &Problem) -> ScoreMod {
    let with = |scale| ScoreMod::new(scale, problem.softcap, problem.alibi, problem.alibi_batch_stride, problem.sinks);
    match problem.masks.bias {
        None => with(problem.scale),
        // A bias is added to logits.
        Some(_) if bias::has_score_mod(problem) => with(problem.scale).unfused(),
        Some(_) => with(1.0),
    }
}

pub(super) fn window(problem: &Problem) -> Window {
    let options = &problem.options;
    Window { left: bound(options.window.0), right: if options.causal { 0 } else { bound(options.window.1) } }
}

fn bound(keys: Option<usize>) -> i32 {
    keys.map_or(Window::OPEN, |keys| keys.min(Window::OPEN as usize) as i32)
}
