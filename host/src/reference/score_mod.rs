//! From dot products to logits, and on to probabilities.

use super::Reference;
use super::dropout::Dropout;
use super::masks::Masks;
use super::sequence::Placed;
use crate::sizes::Sizes;
use crate::{DType, Result};

/// The options that act on single scores.
pub(super) struct ScoreMod<'a> {
    pub scale: f64,
    softcap: f64,
    heads: usize,
    /// One for each head, or for each sequence and head. Empty without ALiBi.
    slopes: Vec<f32>,
    sinks: Vec<f32>,
    dropout: Option<Dropout>,
    pub masks: Masks<'a>,
    /// That to which a plain logit is rounded.
    dtype: DType,
}

impl<'a> ScoreMod<'a> {
    pub fn of(call: &'a Reference, sizes: &Sizes) -> Result<Self> {
        let [slopes, sinks] = [call.inputs.optional.alibi_slopes, call.inputs.optional.sinks]
            .map(|array| array.map_or(Vec::new(), |list| list.elements()));
        let (scale, softcap) =
            (call.options.scale_for(sizes.score_dim())?.into(), call.options.checked_softcap()?.into());
        let (masks, dtype) = (Masks { optional: &call.inputs.optional }, sizes.dtype.output());
        Ok(Self { scale, softcap, heads: sizes.heads, slopes, sinks, dropout: Dropout::of(call), masks, dtype })
    }

    /// The exact and the plain logit of one of [`Placed::keys`], and their derivative by the scaled product. They are -inf
    /// if the key is hidden.
    pub fn logit(&self, product: f64, placed: &Placed, position: usize) -> ([f64; 2], f64) {
        if !self.masks.shows(placed, position) {
            return ([f64::NEG_INFINITY; 2], 0.0);
        }
        let scaled = self.scale * product;
        let tanh = (self.softcap > 0.0).then(|| (scaled / self.softcap).tanh());
        let (capped, derivative) = tanh.map_or((scaled, 1.0), |tanh| (self.softcap * tanh, 1.0 - tanh * tanh));
        let first = if self.slopes.len() > self.heads { placed.sequence.index * self.heads } else { 0 };
        let distance = placed.diagonal.abs_diff(position as i64) as f64;
        let slope = self.slopes.get(first + placed.row.head);
        let (score, bias) =
            (slope.map_or(capped, |&slope| capped - f64::from(slope) * distance), self.masks.bias(placed, position));
        // The rounding of this sum is what gives a row that is masked by -1e9 equal probabilities.
        let biased = |score: f64| bias.map_or(score, |bias| DType::F32.round(score + f64::from(bias)));
        ([score, self.dtype.round(score)].map(biased), derivative)
    }

    /// A sink of -inf weighs nothing, and is none.
    pub fn sink(&self, head: usize) -> Option<f64> {
        self.sinks.get(head).map(|&sink| sink.into()).filter(|&sink| sink != f64::NEG_INFINITY)
    }

    /// The factor that dropout puts on a probability.
    pub fn dropout_factor(&self, placed: &Placed, position: usize) -> f64 {
        self.dropout.as_ref().map_or(1.0, |dropout| dropout.factor(placed, position))
    }
}

/// What turns a row's logits into probabilities.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Normaliser {
    max: f64,
    sum: f64,
}

impl Normaliser {
    pub fn of(logits: impl Iterator<Item = f64> + Clone) -> Self {
        let logits = logits.filter(|&logit| logit != f64::NEG_INFINITY);
        let max = logits.clone().fold(f64::NEG_INFINITY, f64::max);
        Self { max, sum: logits.map(|logit| (logit - max).exp()).sum() }
    }

    pub fn from_lse(lse: f64) -> Self {
        Self { max: lse, sum: 1.0 }
    }

    pub fn probability(&self, logit: f64) -> f64 {
        (logit - self.max).exp() / self.sum
    }

    pub fn largest_probability(&self) -> f64 {
        self.sum.recip()
    }

    pub fn lse(&self) -> f64 {
        self.max + self.sum.ln()
    }
}
