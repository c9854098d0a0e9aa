//! A problem as data: its shapes, options, memory layouts and values.

use crate::masks::{Masks, Scores};
use ferroflash::inputs::{Inputs, OptionalInputs};
use ferroflash::{DType, Element, Options, Overrides, random, raw::View};
use std::ops::Range;

/// Extents in the order (batch, length, heads, dim).
pub type Shape = [usize; 4];

#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// Of the output, and of the inputs that are not e4m3.
    pub dtype: DType,
    pub fp8: Option<Fp8>,
    pub batch: usize,
    pub seqlen_q: usize,
    pub seqlen_k: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// `None` is the head dim.
    pub value_dim: Option<usize>,
    /// With it the values are the keys' first columns.
    pub mla: Option<Mla>,
    /// Of the queries and the keys. With them, `batch` is 1 and the lengths count all tokens.
    pub offsets: Option<[&'static [i32]; 2]>,
    pub causal: bool,
    pub window: (Option<usize>, Option<usize>),
    pub masks: Masks,
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    pub alibi: Option<PerHead>,
    /// The heads take these in turn.
    pub sinks: Option<&'static [f32]>,
    /// Its probability. The seed of the case gives its seed and offset.
    pub dropout: Option<f32>,
    pub splits: Option<usize>,
    pub batch_invariant: bool,
    pub max_seqlen_q: Option<usize>,
    pub overrides: Overrides,
    /// Whether the LSE is asked for.
    pub lse: bool,
    /// Of Q, K, V and the output.
    pub layouts: [Layout; 4],
    /// Of their gradients, in a backward pass.
    pub gradient_layouts: [Layout; 4],
    /// Whether a backward pass has a gradient of the LSE.
    pub dlse: bool,
    pub values: Values,
    pub seed: u64,
}

/// How a call says that the keys contain the values.
#[derive(Clone, Copy, Debug)]
pub enum Mla {
    View,
    Qv,
}

/// Which inputs are e4m3.
#[derive(Clone, Copy, Debug)]
pub struct Fp8 {
    /// Keys and values always are.
    pub queries: bool,
    /// Of Q, K and V.
    pub descales: [Descales; 3],
}

/// Some descales and the shape of their tensor. Its elements take them in turn.
pub type Descales = Option<(&'static [f32], PerHead)>;

impl Fp8 {
    /// Neighbouring heads and sequences all differ.
    pub const ALL: Self = Self {
        queries: true,
        descales: [
            Some((&[0.11, 0.5, 0.03, 0.25, 0.07], PerHead::PerSequence)),
            Some((&[0.3, 0.02, 0.125, 0.06, 0.2, 1.5, 0.045], PerHead::PerSequence)),
            Some((&[0.05, 0.7, 0.019], PerHead::PerSequence)),
        ],
    };
    pub const KEYS: Self = Self { queries: false, descales: [None, Self::ALL.descales[1], Self::ALL.descales[2]] };
    /// For keys that contain their values.
    pub const LATENT: Self = Self { queries: false, descales: [None, Self::ALL.descales[1], Self::ALL.descales[1]] };
    pub const UNSCALED: Self = Self { queries: true, descales: [None; 3] };
}

/// Calls `$run::<Q, KV, Out>(...)` with the types of a case's queries, its keys and values, and its output.
macro_rules! with_types {
    ($case:expr, $run:ident $arguments:tt) => {{
        use ferroflash::{DType::F16, float8::F8E4M3, half::{bf16, f16}};
        match ($case.fp8.map(|fp8| fp8.queries), $case.dtype) {
            (None, F16) => $run::<f16, f16, f16> $arguments,
            (None, _) => $run::<bf16, bf16, bf16> $arguments,
            (Some(false), F16) => $run::<f16, F8E4M3, f16> $arguments,
            (Some(false), _) => $run::<bf16, F8E4M3, bf16> $arguments,
            (Some(true), F16) => $run::<F8E4M3, F8E4M3, f16> $arguments,
            (Some(true), _) => $run::<F8E4M3, F8E4M3, bf16> $arguments,
        }
    }};
}
pub(crate) use with_types;

/// The shape of the slopes, or of descales.
#[derive(Clone, Copy, Debug)]
pub enum PerHead {
    Shared,
    PerSequence,
}

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    /// (batch, length, heads, dim) without gaps.
    Compact,
    /// (batch, heads, length, dim), as in PyTorch.
    HeadsFirst,
    /// (length, batch, heads, dim).
    LengthFirst,
    /// A corner of a tensor that is larger along every axis.
    Padded,
    /// This axis has stride 0. For inputs only.
    Repeated(usize),
    /// Every axis but the last has stride 0.
    OneVector,
    /// One axis has this stride, and the others lie compactly inside it.
    Far { axis: usize, stride: usize },
}

#[derive(Clone, Copy, Debug)]
pub enum Values {
    /// Normal, with these deviations.
    Normal { qk: f32, v: f32 },
    /// Standard normal, with one element in a thousand ten times larger.
    Outliers,
    /// Standard normal, but V has a mean of 1, and so has dO in a backward pass.
    Positive,
    /// Q and K are constant. So is V if given; else it is standard normal.
    Constant { q: f32, k: f32, v: Option<f32> },
    /// Standard normal, but the key at `position` has `margin` added to its logit.
    Dominant { position: usize, margin: f32 },
    /// Standard normal, but each query is a multiple of a key of its own, whose logit is then about `logit`.
    Matched { logit: f32 },
    /// Standard normal, but each key's logit is `step` above the one before.
    Ramp { step: f32 },
    /// Standard normal, but every logit is moved `by` so much.
    Shifted { by: f32 },
    /// Standard normal, but the logits of every second query are lower by `gap`.
    Lagging { gap: f32 },
}

impl Case {
    /// One head of standard normal bf16, without a mask. Cases state how they differ from this.
    pub fn new(seqlen_q: usize, seqlen_k: usize) -> Self {
        Self {
            dtype: DType::Bf16,
            fp8: None,
            batch: 1,
            seqlen_q,
            seqlen_k,
            heads: 1,
            kv_heads: 1,
            head_dim: 128,
            value_dim: None,
            mla: None,
            offsets: None,
            causal: false,
            window: (None, None),
            masks: Masks::default(),
            scale: None,
            softcap: None,
            alibi: None,
            sinks: None,
            dropout: None,
            splits: None,
            batch_invariant: false,
            max_seqlen_q: None,
            overrides: Overrides::default(),
            lse: true,
            layouts: [Layout::Compact; 4],
            gradient_layouts: [Layout::Compact; 4],
            dlse: false,
            values: Values::Normal { qk: 1.0, v: 1.0 },
            seed: 0,
        }
    }

    /// Sequences of these (queries, keys), packed, with `spare` rows of no sequence before and after them.
    pub fn packed(lengths: &[(usize, usize)], [before, after]: [usize; 2]) -> Self {
        let (mut q, mut k) = (vec![before as i32], vec![before as i32]);
        let mut end = (before, before);
        for &(queries, keys) in lengths {
            end = (end.0 + queries, end.1 + keys);
            q.push(end.0 as i32);
            k.push(end.1 as i32);
        }
        Self { offsets: Some([q.leak(), k.leak()]), ..Self::new(end.0 + after, end.1 + after) }
    }

    /// This case with a window, a softcap, ALiBi and sinks.
    pub fn with_every_option(self) -> Self {
        let (window, sinks) = ((Some(150), Some(20)), Some(&[1.0, -2.0][..]));
        Self { window, softcap: Some(5.0), alibi: Some(PerHead::PerSequence), sinks, ..self }
    }

    pub fn with(self, masks: impl Into<Masks>) -> Self {
        Self { masks: masks.into(), ..self }
    }

    pub fn options(&self) -> Options {
        let options = Options::new().causal(self.causal).window(self.window.0, self.window.1);
        let options = options.splits(self.splits).batch_invariant(self.batch_invariant).max_seqlen_q(self.max_seqlen_q);
        options.scale(self.scale).softcap(self.softcap).overrides(self.overrides)
    }

    /// The shapes of Q, K, V and the output.
    pub fn shapes(&self) -> [Shape; 4] {
        let queries = |dim| [self.batch, self.seqlen_q, self.heads, dim];
        let keys = |dim| [self.batch, self.seqlen_k, self.kv_heads, dim];
        let value_dim = self.value_dim.unwrap_or(self.head_dim);
        [queries(self.head_dim), keys(self.head_dim), keys(value_dim), queries(value_dim)]
    }

    /// The axes that a call sees: a packed one has no batch axis.
    pub fn axes<'a, T>(&self, all: &'a [T]) -> &'a [T] {
        &all[usize::from(self.offsets.is_some())..]
    }

    /// A view with a batch axis, as a call sees it.
    pub fn seen(&self, view: View) -> ferroflash::Result<View> {
        View::new(view.address(), view.dtype(), self.axes(view.shape()), self.axes(view.strides()))
    }

    /// The inputs of a call on Q, K and V, in the case's form of MLA.
    pub fn call_inputs(
        &self,
        [q, k, v]: [View; 3],
        optional: OptionalInputs<View>,
    ) -> ferroflash::Result<Inputs<View>> {
        let columns = |view: View, range| view.narrow(view.shape().len() - 1, range);
        let (latent, extra) = (0..self.shapes()[2][3], self.shapes()[2][3]..self.head_dim);
        Ok(match self.mla {
            None => Inputs::new(q, k, v, optional),
            Some(Mla::View) => Inputs::new(q, k, columns(k, latent)?, optional),
            Some(Mla::Qv) => {
                let optional = OptionalInputs { qv: Some(columns(q, latent)?), ..optional };
                Inputs::new(columns(q, extra.clone())?, columns(k, extra)?, v, optional)
            }
        })
    }

    /// The queries and the keys of each sequence, as tokens counted through the whole batch.
    pub fn sequences(&self) -> Vec<[Range<usize>; 2]> {
        match self.offsets {
            Some(both) => {
                (1..both[0].len()).map(|n| both.map(|offsets| offsets[n - 1] as usize..offsets[n] as usize)).collect()
            }
            None => (0..self.batch).map(|n| [self.seqlen_q, self.seqlen_k].map(|len| n * len..(n + 1) * len)).collect(),
        }
    }

    /// For each query token, whether it sees a key in any head.
    pub fn sees_keys(&self) -> Vec<bool> {
        let (options, scores) = (self.options(), Scores::new(self, self.offsets.is_some()));
        let mut sees_keys = vec![false; self.batch * self.seqlen_q];
        for (sequence, [queries, keys]) in self.sequences().into_iter().enumerate() {
            for (query, token) in queries.clone().enumerate() {
                let mut window = options.visible_keys(query, queries.len(), keys.len());
                sees_keys[token] = window.any(|key| scores.shows_in_any_head([sequence, query, key]));
            }
        }
        sees_keys
    }

    /// For each key token, whether a query sees it.
    pub fn seen_keys(&self) -> Vec<bool> {
        let scores = Scores::new(self, self.offsets.is_some());
        let mut seen = vec![false; self.batch * self.seqlen_k];
        for (sequence, [queries, keys]) in self.sequences().into_iter().enumerate() {
            for query in 0..queries.len() {
                let (window, seen) =
                    (self.options().visible_keys(query, queries.len(), keys.len()), &mut seen[keys.clone()]);
                if self.masks.is_any() {
                    window.for_each(|key| seen[key] = seen[key] || scores.shows_in_any_head([sequence, query, key]));
                } else {
                    seen[window].fill(true);
                }
            }
        }
        seen
    }

    /// The descale of Q, K or V for one sequence and KV head.
    pub fn descale(&self, which: usize, sequence: usize, kv_head: usize) -> f32 {
        let Some((values, shape)) = self.fp8.and_then(|fp8| fp8.descales[which]) else { return 1.0 };
        let first = if matches!(shape, PerHead::Shared) { 0 } else { sequence * self.kv_heads };
        values[(first + kv_head) % values.len()]
    }

    /// The elements of Q, K and V in row-major order.
    pub fn inputs<T: Element>(&self) -> [Vec<T>; 3] {
        self.numbers().map(|numbers| rounded(&numbers))
    }

    /// As [`Self::inputs`], before rounding. Those in e4m3 are divided by their descale, unless that is 0.
    pub fn numbers(&self) -> [Vec<f32>; 3] {
        let noise = |index: usize| {
            let seed = self.seed.wrapping_mul(3).wrapping_add(index as u64);
            random::normal::<f32>(self.shapes()[index].iter().product(), seed)
        };
        let [mut q, mut k, mut v] = [0, 1, 2].map(noise);
        match self.values {
            Values::Normal { qk, v: deviation } => {
                q.iter_mut().chain(&mut k).for_each(|x| *x *= qk);
                v.iter_mut().for_each(|x| *x *= deviation);
            }
            Values::Outliers => [&mut q, &mut k, &mut v].into_iter().flatten().step_by(997).for_each(|x| *x *= 10.0),
            Values::Positive => v.iter_mut().for_each(|x| *x += 1.0),
            Values::Constant { q: query, k: key, v: value } => {
                q.fill(query);
                k.fill(key);
                v.iter_mut().for_each(|x| *x = value.unwrap_or(*x));
            }
            Values::Dominant { position, margin } => {
                self.bias_logits(&mut q, &mut k, |key| if key == position { margin } else { 0.0 });
            }
            Values::Matched { logit } => {
                let (dim, factor) = (self.head_dim, logit / (self.head_dim as f32).sqrt());
                for (query, key) in q.chunks_mut(dim).zip(k.chunks(dim).rev().cycle()) {
                    query.iter_mut().zip(key).for_each(|(query, key)| *query = factor * key);
                }
            }
            Values::Ramp { step } => self.bias_logits(&mut q, &mut k, |key| key as f32 * step),
            Values::Shifted { by } => self.bias_logits(&mut q, &mut k, |_| by),
            Values::Lagging { gap } => {
                self.bias_logits(&mut q, &mut k, |_| -gap);
                q.chunks_mut(self.heads * self.head_dim)
                    .step_by(2)
                    .flatten()
                    .step_by(self.head_dim)
                    .for_each(|x| *x = 0.0);
            }
        }
        let mut all = [q, k, v];
        for (sequence, tokens) in self.sequences().into_iter().enumerate().filter(|_| self.fp8.is_some()) {
            for (which, numbers) in all.iter_mut().enumerate() {
                let (width, tokens) = (self.shapes()[which][2..].iter().product::<usize>(), &tokens[which.min(1)]);
                // Offsets may be bad on purpose.
                let own = numbers.get_mut(tokens.start.saturating_mul(width)..tokens.end.saturating_mul(width));
                for (n, group) in own.unwrap_or_default().chunks_mut(width / self.kv_heads).enumerate() {
                    let descale = self.descale(which, sequence, n % self.kv_heads);
                    group.iter_mut().filter(|_| descale != 0.0).for_each(|x| *x /= descale);
                }
            }
        }
        if self.mla.is_some() {
            all[2] = all[1].chunks(self.head_dim).flat_map(|key| &key[..self.shapes()[2][3]]).copied().collect();
        }
        all
    }

    /// Uses the first dim to add `bias(key's position)` to each logit, under the default scale.
    fn bias_logits(&self, q: &mut [f32], k: &mut [f32], bias: impl Fn(usize) -> f32) {
        q.iter_mut().step_by(self.head_dim).for_each(|x| *x = (self.head_dim as f32).sqrt());
        for (vector, x) in k.iter_mut().step_by(self.head_dim).enumerate() {
            *x = bias(vector / self.kv_heads % self.seqlen_k);
        }
    }
}

pub fn rounded<T: Element>(numbers: &[f32]) -> Vec<T> {
    numbers.iter().copied().map(T::from_f32).collect()
}

impl Layout {
    /// In elements, by axis. `padding` elements keep the alignment.
    pub fn strides(self, shape: Shape, padding: usize) -> Shape {
        let [batch, length, heads, dim] = shape;
        let nested = |extents: Shape, outermost_first: Shape| {
            let (mut strides, mut stride) = ([0; 4], 1);
            for axis in outermost_first.into_iter().rev() {
                strides[axis] = stride;
                stride *= extents[axis];
            }
            strides
        };
        let with_stride = |axis: usize, stride| {
            let mut extents = shape;
            extents[axis] = 1;
            let mut strides = nested(extents, [0, 1, 2, 3]);
            strides[axis] = stride;
            strides
        };
        match self {
            Self::Compact => nested(shape, [0, 1, 2, 3]),
            Self::HeadsFirst => nested(shape, [0, 2, 1, 3]),
            Self::LengthFirst => nested(shape, [1, 0, 2, 3]),
            Self::Padded => nested([batch, length + 3, heads + 1, dim + padding], [0, 1, 2, 3]),
            Self::Repeated(axis) => with_stride(axis, 0),
            Self::OneVector => [0, 0, 0, 1],
            Self::Far { axis, stride } => with_stride(axis, stride),
        }
    }
}
