//! What a launch promises its caller about streams, graphs, contexts and memory.

use crate::{
    case::Case,
    check::{Call, Launch},
    driver,
    edge_cases::crowded,
};
use anyhow::{Context, Result, ensure};
use ferroflash::{
    Attention, DType, Device, Options, Tensor,
    driver::{Driver, call},
    half::bf16,
    random,
    raw::{Stream, View},
};
use ferroflash_tests::{Config, Suite, is_light};
use std::{ffi::c_void, ptr, thread, time::Duration};

pub fn add(suite: &mut Suite, config: Config) {
    if !config.stands_for_family() {
        return;
    }
    suite.add_gpu_alone("uses_the_callers_stream", move |device| uses_the_callers_stream(device, config));
    suite.add_gpu_alone("replays_in_a_graph", move |device| {
        replays_in_a_graph(Call::<bf16>::new(device, config, &crowded(device))?, |call, replay| {
            call.reseed(replay as u64)
        })
    });
    suite.add_gpu_alone("replays_with_other_offsets", move |device| {
        let packings =
            [[(300, 300), (300, 300), (0, 0)], [(1, 500), (0, 7), (590, 90)], [(130, 0), (129, 257), (5, 5)]];
        let [captured, replayed @ ..] = packings.map(|lengths| Case::packed(&lengths, [0, 0]));
        let case = Case { heads: 40, kv_heads: 20, head_dim: 64, causal: true, ..captured };
        replays_in_a_graph(Call::<bf16>::new(device, config, &case)?, |call, replay| {
            call.repack(replayed[replay - 1].offsets.context("dense")?)
        })
    });
    suite.add_gpu_alone("keeps_the_current_context", move |device| keeps_the_current_context(device, config));
    // A sanitizer allocates device memory of its own.
    if !is_light() {
        suite.add_gpu_alone("128k_tokens_take_under_1_mb", move |device| takes_little_memory(device, config));
    }
}

fn uses_the_callers_stream(device: &Device, config: Config) -> Result<()> {
    let mut call = Call::<bf16>::new(device, config, &Case::new(300, 300))?;
    call.run()?;
    call.reseed(1)?;
    waits_for_the_stream(&call, call.views()[0])
}

/// Slow work, then the write of a compact `input`, then the call. On any other stream, it would read NaNs.
pub fn waits_for_the_stream(call: &impl Launch, input: View) -> Result<()> {
    extern "C" fn slow_work(_: *mut c_void) {
        thread::sleep(Duration::from_millis(150));
    }
    let device = call.device();
    let backup = Tensor::zeros(device, DType::Bf16, input.shape())?;
    device.synchronize()?;
    let (input, backup, bytes) = (input.address(), backup.as_raw().address(), input.span_bytes() as usize);
    let cuda = Driver::get()?;
    // SAFETY: both tensors hold `bytes` bytes, and outlive the stream's work.
    driver::with_stream(|stream| unsafe {
        call!(cuda, cuMemcpyDtoDAsync_v2(backup, input, bytes, stream))?;
        call!(cuda, cuMemsetD8Async(input, 0xff, bytes, stream))?;
        driver::synchronize(stream)?;
        call!(cuda, cuLaunchHostFunc(stream, slow_work, ptr::null_mut()))?;
        call!(cuda, cuMemcpyDtoDAsync_v2(input, backup, bytes, stream))?;
        call.enqueue(Stream::from_raw(stream))?;
        // A sanitizer makes launches wait.
        ensure!(is_light() || call!(cuda, cuStreamQuery(stream)).is_err(), "the launch waited for the stream");
        Ok(())
    })?;
    call.verify().map(drop)
}

/// Capture fails if the launch allocates or synchronises. The second replay fails if a counter is reset outside.
/// `change` prepares replay 1 and replay 2.
pub fn replays_in_a_graph<L: Launch>(mut call: L, change: impl Fn(&mut L, usize) -> Result<()>) -> Result<()> {
    const THREAD_LOCAL: u32 = 1;
    let cuda = Driver::get()?;
    // SAFETY: each handle is created before its use, and the stream is idle whenever `call` is used.
    driver::with_stream(|stream| unsafe {
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        call.preload()?;
        call!(cuda, cuStreamBeginCapture_v2(stream, THREAD_LOCAL))?;
        let captured = call.enqueue(Stream::from_raw(stream));
        captured.and(call!(cuda, cuStreamEndCapture(stream, &mut graph)).map_err(Into::into))?;
        ensure!(call.is_untouched()?, "the kernel ran during capture");
        call!(cuda, cuGraphInstantiateWithFlags(&mut executable, graph, 0))?;
        let mut replayed = Vec::new();
        for replay in [1, 2] {
            change(&mut call, replay)?;
            call!(cuda, cuGraphLaunch(executable, stream))?;
            driver::synchronize(stream)?;
            replayed = call.verify().with_context(|| format!("replay {replay}"))?;
        }
        change(&mut call, 2)?;
        ensure!(call.run()? == replayed, "the replay differs from a plain launch");
        call!(cuda, cuGraphExecDestroy(executable))?;
        Ok(call!(cuda, cuGraphDestroy(graph))?)
    })
}

fn keeps_the_current_context(device: &Device, config: Config) -> Result<()> {
    let values = random::normal::<bf16>(100 * 64, 0);
    let self_attention = || -> Result<Vec<u8>> {
        let x = Tensor::from_slice(device, &[1, 100, 1, 64], &values)?;
        let options = Options::new().arch(config.arch).softmax(config.softmax);
        Ok(device.forward(&Attention::new(&x, &x, &x).options(options))?.out.to_bytes()?)
    };
    let on_a_new_thread = || {
        Call::<bf16>::new(device, config, &Case::new(100, 100))?.run()?;
        let expected = self_attention()?;
        ensure!(driver::current_context()?.is_null(), "a thread that had no context was left with one");
        driver::with_own_context(|context| {
            ensure!(self_attention()? == expected, "the result depends on the current context");
            ensure!(driver::current_context()? == context, "the caller's context is no longer current");
            Ok(())
        })
    };
    thread::scope(|scope| scope.spawn(on_a_new_thread).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The workspace, and whatever the driver takes during the call. A short call loads the kernel's code first.
fn takes_little_memory(device: &Device, config: Config) -> Result<()> {
    let case = |length| Case { causal: true, ..Case::new(length, length) };
    Call::<bf16>::new(device, config, &case(256))?.run()?;
    let call = Call::<bf16>::new(device, config, &case(128 << 10))?;
    let free = || device.free_memory()?.context("the free memory is unknown");
    let before = free()?;
    call.run()?;
    let extra = before.saturating_sub(free()?) + device.engine().workspace_bytes(&call.forward()?)? as u64;
    ensure!(extra < 1_000_000, "the call took {extra} bytes beyond its tensors");
    Ok(())
}
