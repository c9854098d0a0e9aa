//! What a backward pass promises its caller about streams, graphs and memory.

use super::{call::Training, edge_cases::crowded, methods::by};
use crate::{
    case::Case,
    check::Launch,
    launching::{replays_in_a_graph, waits_for_the_stream},
};
use anyhow::{Context, Result, ensure};
use ferroflash::{
    Attention, Device, DqMethod, Options, Tensor, Upstream,
    half::bf16,
    random,
    reference::{self, Array, Reference, Row},
};
use ferroflash_tests::{Config, Suite, is_light};

pub fn add(suite: &mut Suite, config: Config) {
    if !config.is_auto() {
        return;
    }
    suite.add_gpu_alone("backward::uses_the_callers_stream", move |device| {
        let mut training = Training::<bf16>::new(device, config, &Case { sinks: Some(&[6.0]), ..Case::new(70, 70) })?;
        training.run()?;
        training.reset()?;
        waits_for_the_stream(&training, training.dout.0.view)
    });
    suite.add_gpu_alone("backward::replays_in_a_graph", move |device| replays_with_other_masks(device, config));
    suite.add_gpu_alone("backward::each_method_replays_in_a_graph", move |device| {
        [DqMethod::OrderedAdds, DqMethod::StoredDs].into_iter().try_for_each(|method| {
            let case = by(method, Case { heads: 4, kv_heads: 2, head_dim: 16, causal: true, ..Case::new(400, 400) });
            replays_in_a_graph(Training::<bf16>::new(device, config, &case)?, |training, replay| {
                training.call.reseed(replay as u64)?;
                training.reset()
            })
        })
    });
    if !is_light() {
        suite.add_gpu("backward::128k_tokens", move |device| long_sequence(device, config));
        suite.add_gpu("backward::one_million_tokens", move |device| one_million_tokens(device, config));
    }
}

/// Only dropout's offset changes between the replays, and each is held to the reference's mask for its own.
fn replays_with_other_masks(device: &Device, config: Config) -> Result<()> {
    let case = Case { dropout: Some(0.5), head_dim: 16, sinks: None, ..crowded(device) };
    replays_in_a_graph(Training::<bf16>::new(device, config, &case)?, |training, replay| {
        training.call.reseed(case.seed)?;
        training.call.extras.store_rng_state([5, replay as i64])?;
        training.reset()
    })
}

fn long_sequence(device: &Device, config: Config) -> Result<()> {
    const TOKENS: usize = 128 << 10;
    const SHAPE: [usize; 4] = [1, TOKENS, 1, 64];
    let values = [0, 1, 2, 3].map(|seed| random::normal::<bf16>(SHAPE.iter().product(), seed));
    let [q, k, v, dout] = values.each_ref().map(|values| Tensor::from_slice(device, &SHAPE, values));
    let (q, k, v, dout, options) = (q?, k?, v?, dout?, Options::new().causal(true).arch(config.arch));
    let call = Attention::new(&q, &k, &v).options(options);
    let output = device.forward(&call)?;
    let gradients = device.backward(&call, &Upstream::new(&output, &dout))?;
    let plan = device.plan(&call)?;

    // No early row is among them: its large gradients would loosen the bound on the others.
    let rows = (0..12).map(|n| Row { batch: 0, head: 0, query: TOKENS - 1 - n * 10_007 });
    let array = |values| Array::new::<bf16>(values, &SHAPE);
    let reference = Reference::new(array(&values[0])?, array(&values[1])?, array(&values[2])?);
    let (reference, out, lse) = (reference.options(options).rows(rows), output.out.to_vec()?, output.lse.to_vec()?);
    let forward = reference.compute()?.compare(array(&out)?, Some(&lse), &plan)?;
    ensure!(forward.passed(), "{forward}");
    let expected = reference.backward(reference::Upstream::new(array(&values[3])?).trusting(array(&out)?, &lse))?;
    let [dq, dk, dv] = [gradients.dq.to_vec()?, gradients.dk.to_vec()?, gradients.dv.to_vec()?];
    let comparison = expected.compare(array(&dq)?, array(&dk)?, array(&dv)?, None)?;
    ensure!(comparison.passed(), "{comparison}");
    [&dq, &dk, &dv].iter().all(|all| all.iter().all(|x| x.is_finite())).then_some(()).context("a row is not finite")
}

/// No reference is fast enough for dK and dV here. But P sums to 1 in each row, so dV sums to what dO does.
fn one_million_tokens(device: &Device, config: Config) -> Result<()> {
    const SHAPE: [usize; 4] = [1, 1 << 20, 1, 16];
    let values = [0, 1, 2].map(|seed| random::normal::<bf16>(SHAPE.iter().product(), seed));
    let [q, k, v] = values.each_ref().map(|values| Tensor::from_slice(device, &SHAPE, values));
    let (q, k, v, dout) = (q?, k?, v?, Tensor::from_slice(device, &SHAPE, &vec![bf16::ONE; values[0].len()])?);
    let call = Attention::new(&q, &k, &v).options(Options::new().causal(true).arch(config.arch));
    let gradients = device.backward(&call, &Upstream::new(&device.forward(&call)?, &dout))?;
    let mean = |tensor: &Tensor| -> Result<f64> {
        Ok(tensor.to_vec::<bf16>()?.iter().map(|x| x.to_f64()).sum::<f64>() / values[0].len() as f64)
    };
    let [dq, dk, dv] = [mean(&gradients.dq)?, mean(&gradients.dk)?, mean(&gradients.dv)?];
    // The rows of dS sum to 0, and so does dK.
    ensure!(dq.is_finite() && dk.abs() < 1e-4 && (dv - 1.0).abs() < 4e-3, "the means are {dq}, {dk} and {dv}");
    Ok(())
}
