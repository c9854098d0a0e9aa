//! Parses the flags' values.

use ferroflash::{Arch, DType, Softmax};
use std::fmt::Display;
use std::time::Duration;

pub const DTYPES: [DType; 3] = [DType::F16, DType::Bf16, DType::E4m3];
pub const ARCHS: [Arch; 3] = [Arch::Auto, Arch::Sm80, Arch::Sm90];
pub const SOFTMAXES: [Softmax; 4] = [Softmax::Auto, Softmax::Vector, Softmax::Tensor, Softmax::TensorFull];

pub type Window = (Option<usize>, Option<usize>);

/// The choice that prints as `text`.
fn choose<T: Copy + Display>(text: &str, choices: &[T]) -> Result<T, String> {
    let names: Vec<_> = choices.iter().map(T::to_string).collect();
    let index = names.iter().position(|name| name == text);
    index.map(|index| choices[index]).ok_or_else(|| format!("supported: {}", names.join(", ")))
}

pub fn dtype(text: &str) -> Result<DType, String> {
    choose(text, &DTYPES)
}

pub fn out_dtype(text: &str) -> Result<DType, String> {
    choose(text, &[DType::F16, DType::Bf16])
}

pub fn arch(text: &str) -> Result<Arch, String> {
    choose(text, &ARCHS)
}

pub fn softmax(text: &str) -> Result<Softmax, String> {
    choose(text, &SOFTMAXES)
}

pub fn config(text: &str) -> Result<(Arch, Softmax), String> {
    let (family, mode) = text.split_once(':').ok_or("expected ARCH:SOFTMAX, such as sm90:vector")?;
    Ok((arch(family)?, softmax(mode)?))
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("expected 0 or more seconds")
}

pub fn window(text: &str) -> Result<Window, &'static str> {
    let bound = |text: &str| if text == "-1" { Some(None) } else { text.parse().ok().map(Some) };
    let bounds = text.split_once(',').and_then(|(left, right)| bound(left).zip(bound(right)));
    bounds.ok_or("expected LEFT,RIGHT, each 0 or more, or -1 for open")
}

pub fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|p| (0.0..1.0).contains(p)).ok_or("expected a probability from 0 to under 1")
}
