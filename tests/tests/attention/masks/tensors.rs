//! Lays a case's masks and bias out as a call's tensors.

use super::case::{Axes, Bias, Form, Place, Ranges};
use crate::{
    case::Case,
    extras::{Contents, Order},
};
use ferroflash::{
    BlockMask, DType, Element,
    half::{bf16, f16},
    inputs::OptionalInputs,
};
use std::ops::Range;

/// The scores of a case, with or without a batch axis.
pub struct Scores<'a> {
    case: &'a Case,
    sequences: Vec<[Range<usize>; 2]>,
    is_packed: bool,
    /// The batch, heads, queries or tokens, and keys of a whole mask.
    extents: Place,
}

impl<'a> Scores<'a> {
    /// A packed case whose sequences have equally many queries can be laid out as a dense one, for a cache.
    pub fn new(case: &'a Case, is_packed: bool) -> Self {
        let sequences = case.sequences();
        let longest = sequences.iter().map(|[_, keys]| keys.len()).max().unwrap_or(0);
        let keys = match case.offsets {
            Some(_) => longest.saturating_sub(case.masks.shortfall).max(2),
            None => case.seqlen_k,
        };
        let (batch, queries) = match (is_packed, case.offsets) {
            (false, Some(_)) => (sequences.len(), sequences.first().map_or(0, |[queries, _]| queries.len())),
            _ => (case.batch, case.seqlen_q),
        };
        Self { case, sequences, is_packed, extents: [batch, case.heads, queries, keys] }
    }

    /// Whether the ranges and the pattern let a sequence's query see a key.
    pub fn shows_in_any_head(&self, [sequence, query, key]: [usize; 3]) -> bool {
        let (masks, seed, keys) = (&self.case.masks, self.case.seed, self.sequences[sequence][1].len());
        let mut places = (0..self.case.heads).map(|head| [sequence, head, query, key]);
        masks.ranges.is_none_or(|ranges| ranges.of(seed, [sequence, 0, query, key], keys).contains(&key))
            && masks.pattern.is_none_or(|pattern| places.any(|place| pattern.shows(seed, place)))
    }

    pub fn tensors(&self) -> OptionalInputs<Contents> {
        let (masks, seed, mut all) = (&self.case.masks, self.case.seed, OptionalInputs::NONE);
        all.key_ranges = masks.ranges.map(|ranges| self.ranges(ranges));
        if let Some(pattern) = masks.pattern {
            let booleans = self.tensor(pattern.axes, |place| u8::from(pattern.shows(seed, place)));
            match pattern.form {
                Form::Booleans => all.mask = Some(booleans),
                Form::Transposed => all.mask = Some(Contents { order: Order::Transposed, ..booleans }),
                Form::Blocks(size) => all.block_mask = Some(self.blocks(&booleans, size)),
            }
        }
        if let Some(bias) = masks.bias {
            *if bias.radius.is_some() { &mut all.relative_bias } else { &mut all.bias } =
                Some(match (bias.is_f32, self.case.dtype) {
                    (true, _) => self.bias::<f32>(bias),
                    (_, DType::F16) => self.bias::<f16>(bias),
                    _ => self.bias::<bf16>(bias),
                });
        }
        all
    }

    /// The extents of a tensor that differs along these axes, with a batch axis.
    fn extents(&self, [sequences, heads, queries, keys]: Axes) -> Place {
        let differs = [sequences, heads, queries || sequences && self.is_packed, keys];
        std::array::from_fn(|axis| if differs[axis] { self.extents[axis] } else { 1 })
    }

    fn tensor<T: Element>(&self, axes: Axes, at: impl Fn(Place) -> T) -> Contents {
        let extents = self.extents(axes);
        let values: Vec<T> = self.places(extents).map(at).collect();
        Contents::new(&extents[usize::from(self.is_packed)..], &values)
    }

    /// Those of a tensor's elements. A token of no sequence counts as the first one's first.
    fn places(&self, [batch, heads, rows, keys]: Place) -> impl Iterator<Item = Place> {
        (0..batch * heads * rows).flat_map(move |n| {
            let (mut sequence, head, mut query) = (n / rows / heads, n / rows % heads, n % rows);
            if self.is_packed {
                let own = self.sequences.iter().position(|[queries, _]| queries.contains(&query));
                (sequence, query) = own.map_or((0, 0), |own| (own, query - self.sequences[own][0].start));
            }
            (0..keys).map(move |key| [sequence, head, query, key])
        })
    }

    fn ranges(&self, ranges: Ranges) -> Contents {
        let differs = self.case.offsets.is_some() || matches!(ranges, Ranges::Padding | Ranges::Random);
        let extents @ [batch, _, rows, _] = self.extents([differs, false, !matches!(ranges, Ranges::Padding), false]);
        let bounds = self.places(extents).flat_map(|place| {
            let keys = self.sequences.get(place[0]).map_or(0, |[_, keys]| keys.len());
            let range = ranges.of(self.case.seed, place, keys);
            [range.start as i32, range.end as i32]
        });
        Contents::new(&[batch, rows, 2][usize::from(self.is_packed)..], &bounds.collect::<Vec<_>>())
    }

    fn bias<T: Element>(&self, bias: Bias) -> Contents {
        let at = |place| T::from_f32(bias.at(self.case.seed, place));
        let contents = match bias.radius {
            Some(radius) => {
                let (heads, length) = (self.extents(bias.axes)[1], 2 * radius + 1);
                Contents::new(&[heads, length], &Vec::from_iter((0..heads * length).map(|n| at([0, 0, 0, n]))))
            }
            None => self.tensor(bias.axes, at),
        };
        Contents { order: if bias.is_transposed { Order::Transposed } else { Order::RowMajor }, ..contents }
    }

    /// The lists run backwards, and what follows their ends names no block.
    fn blocks(&self, booleans: &Contents, size: usize) -> BlockMask<Contents> {
        let (outer, &[rows, own_keys]) = booleans.shape.split_last_chunk().expect("a mask has two axes or more");
        let (keys, words, bit_rows) = (self.extents[3], size / 32, if rows == 1 { 1 } else { size });
        let (block_rows, columns) = (rows.div_ceil(size), keys.div_ceil(size));
        let lists = outer.iter().product::<usize>() * block_rows;
        let (mut counts, mut bits) = (vec![0; lists], vec![0i32; lists * columns * bit_rows * words]);
        let [mut indices, mut patterns] = [(); 2].map(|()| vec![i32::MAX; lists * columns]);
        for (list, column) in (0..lists).flat_map(|list| (0..columns).rev().map(move |column| (list, column))) {
            let (pattern, mut shown) = (list * columns + column, 0);
            for (i, j) in (0..bit_rows * size).map(|n| (n / size, n % size)) {
                let (row, key) = (list % block_rows * size + i, column * size + j);
                let element = (list / block_rows * rows + row) * own_keys + key % own_keys.max(1);
                if row < rows && key < keys && booleans.bytes[element] != 0 {
                    bits[(pattern * bit_rows + i) * words + j / 32] |= 1 << (j % 32);
                    shown += 1;
                }
            }
            if shown > 0 {
                let entry = list * columns + counts[list] as usize;
                indices[entry] = column as i32;
                patterns[entry] = if shown == bit_rows * size { -1 } else { pattern as i32 };
                counts[list] += 1;
            }
        }
        let of_lists = |entries: &[i32]| Contents::new(&[outer, &[block_rows, columns]].concat(), entries);
        BlockMask::new(size, Contents::new(&[outer, &[block_rows]].concat(), &counts), of_lists(&indices))
            .partial(of_lists(&patterns), Contents::new(&[lists * columns, bit_rows, words], &bits))
    }
}
