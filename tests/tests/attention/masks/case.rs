//! A case's masks and bias, as data. Each is a function of the seed and of a score's place in its sequence.

use std::ops::Range;

/// A score's sequence, head, query and key.
pub type Place = [usize; 4];

/// The axes of a [`Place`] along which a tensor differs. It is broadcast along the others.
pub type Axes = [bool; 4];

pub const ALL_AXES: Axes = [true; 4];
pub const KEY_PADDING: Axes = [true, false, false, true];
pub const PER_HEAD: Axes = [false, true, true, true];

#[derive(Clone, Copy, Debug, Default)]
pub struct Masks {
    pub ranges: Option<Ranges>,
    pub pattern: Option<Pattern>,
    pub bias: Option<Bias>,
    /// The keys by which a boolean mask or a bias is shorter than the longest sequence of a packed batch or a cache.
    pub shortfall: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Ranges {
    /// Of this length, in every sequence.
    Documents(usize),
    /// Causal, but every query sees so many first keys.
    Prefix(usize),
    /// One range for all of a sequence's queries.
    Padding,
    /// Unrelated to their neighbours. Some are empty.
    Random,
}

/// Squares that are empty, full or random.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub side: usize,
    pub axes: Axes,
    pub form: Form,
}

#[derive(Clone, Copy, Debug)]
pub enum Form {
    Booleans,
    /// With the keys as the outer of the last two axes.
    Transposed,
    /// Lists of blocks of this size.
    Blocks(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Bias {
    pub axes: Axes,
    /// With it the bias is relative, up to this distance, and only the heads of `axes` count.
    pub radius: Option<usize>,
    pub is_f32: bool,
    pub is_transposed: bool,
    /// The numbers are uniform up to this, either way.
    pub limit: f32,
    /// What a third of the scores get instead, and all of every seventh query's.
    pub hiding: Option<f32>,
    /// Whether the backward pass of a dense batch computes its gradient.
    pub is_learned: bool,
}

fn hash(seed: u64, numbers: impl IntoIterator<Item = usize>) -> usize {
    let mix = |state: u64, number| {
        let product = (state ^ number as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (product ^ product >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(32)
    };
    numbers.into_iter().fold(seed, mix) as usize
}

fn along(axes: Axes, place: Place) -> Place {
    std::array::from_fn(|axis| if axes[axis] { place[axis] } else { 0 })
}

impl Masks {
    pub fn every_kind() -> Self {
        let pattern = Pattern::new(64, Form::Booleans);
        Self { ranges: Some(Ranges::Random), bias: Some(Bias::PLAIN), ..pattern.into() }
    }

    pub fn is_any(&self) -> bool {
        self.ranges.is_some() || self.pattern.is_some() || self.bias.is_some()
    }
}

impl From<Ranges> for Masks {
    fn from(ranges: Ranges) -> Self {
        Self { ranges: Some(ranges), ..Self::default() }
    }
}

impl From<Pattern> for Masks {
    fn from(pattern: Pattern) -> Self {
        Self { pattern: Some(pattern), ..Self::default() }
    }
}

impl From<Bias> for Masks {
    fn from(bias: Bias) -> Self {
        Self { bias: Some(bias), ..Self::default() }
    }
}

impl Ranges {
    /// They lie within the sequence's `keys`.
    pub fn of(self, seed: u64, [sequence, _, query, _]: Place, keys: usize) -> Range<usize> {
        let drawn = |query| {
            let [a, b] = [0, 1].map(|side| hash(seed, [sequence, query, side]) % (keys + 1));
            if a % 9 == 1 { b..b } else { a.min(b) / 2..a.max(b) }
        };
        match self {
            Self::Documents(length) => (query / length * length).min(keys)..((query / length + 1) * length).min(keys),
            Self::Prefix(length) => 0..length.max(query + 1).min(keys),
            Self::Padding => drawn(0),
            Self::Random => drawn(query),
        }
    }
}

impl Pattern {
    pub fn new(side: usize, form: Form) -> Self {
        Self { side, axes: ALL_AXES, form }
    }

    pub fn shows(&self, seed: u64, place: Place) -> bool {
        let own @ [sequence, head, query, key] = along(self.axes, place);
        match hash(seed, [sequence, head, query / self.side, key / self.side, 7]) % 3 {
            0 => false,
            1 => true,
            _ => hash(seed, own).is_multiple_of(2),
        }
    }
}

impl Bias {
    pub const PLAIN: Self = Self {
        axes: ALL_AXES,
        radius: None,
        is_f32: false,
        is_transposed: false,
        limit: 3.0,
        hiding: None,
        is_learned: true,
    };

    /// A relative bias takes its column as the key.
    pub fn at(&self, seed: u64, place: Place) -> f32 {
        let own @ [_, _, query, _] = if self.radius.is_some() { place } else { along(self.axes, place) };
        let drawn = hash(!seed, own);
        match self.hiding {
            Some(value) if drawn.is_multiple_of(3) || query % 7 == 3 => value,
            _ => self.limit * ((drawn >> 8 & 0xffff) as f32 / 32768.0 - 1.0),
        }
    }
}
