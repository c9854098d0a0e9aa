//! What a case's tensors hold before and after its call, worked out without the library.

use super::{
    case::{Cached, Rotation},
    lists::{Lists, PADS},
};
use crate::case::{Case, Shape};
use anyhow::{Context, Result};
use ferroflash::Element;

/// All in row-major order. `KV` is the caches' type.
pub struct Contents<T, KV> {
    /// Q, the new keys and the new values. Rows of no sequence are NaN.
    pub inputs: [Vec<T>; 3],
    /// The cosines and the sines.
    pub tables: [Vec<T>; 2],
    pub table_shape: [usize; 2],
    /// The caches of keys and of values.
    pub before: [Vec<KV>; 2],
    pub after: [Vec<KV>; 2],
    pub cache_shapes: [Shape; 2],
    /// Q, K and V of [`Cached::uncached`], already rotated.
    pub uncached: (Vec<T>, [Vec<KV>; 2]),
}

impl<T: Element, KV: Element> Contents<T, KV> {
    pub fn new(case: &Cached, lists: &Lists) -> Result<Self> {
        let (whole, [batch, seqlen_k]) = (case.uncached(), lists.kv_extents);
        let [_, k_cache, v_cache, _] = Case { batch, seqlen_k, ..case.kind }.shapes();
        let table_shape @ [positions, pairs] =
            [lists.capacity() + whole.seqlen_q + 1, case.rotary.map_or(0, |rotation| rotation.dim / 2)];
        let angles = || (0..positions * pairs).map(|n| (n / pairs) as f32 * 0.8f32.powi((n % pairs) as i32));
        let tables: [Vec<T>; 2] = [f32::cos, f32::sin].map(|f| angles().map(|angle| T::from_f32(f(angle))).collect());
        let mut inputs = [0, 1, 2].map(|index| filled(case.shapes()[index], f32::NAN));
        let mut uncached = (filled(whole.shapes()[0], 0.0), [1, 2].map(|index| filled(whole.shapes()[index], 0.0)));
        let mut before = [k_cache, v_cache].map(|shape| filled(shape, case.stale));
        let mut after = before.clone();

        let rotated = |token: &[T], position| match case.rotary {
            Some(rotary) => {
                token.chunks(whole.head_dim).flat_map(|head| rotate(head, rotary, &tables, position)).collect()
            }
            None => token.to_vec(),
        };
        let is_masked = whole.causal || whole.window != (None, None);
        for (sequence, [queries, keys]) in whole.sequences().into_iter().enumerate() {
            let (own, held) = (sequence_values::<T>(case, sequence), case.lengths[sequence].1);
            let tokens = |index: usize| own[index].chunks(whole.shapes()[index][2..].iter().product()).enumerate();
            let pad = lists.count(PADS, sequence);
            for (index, query) in tokens(0) {
                put(&mut inputs[0], queries.start + index, query);
                put(
                    &mut uncached.0,
                    queries.start + index,
                    &rotated(query, pad + held + index * usize::from(is_masked)),
                );
            }
            for cache in 0..2 {
                let stored = |token: &[T]| -> Vec<KV> {
                    let descale = |column| whole.descale(1 + cache, sequence, column * whole.kv_heads / token.len());
                    token.iter().enumerate().map(|(column, x)| KV::from_f32(x.to_f32() / descale(column))).collect()
                };
                for (index, token) in tokens(1 + cache) {
                    let slot = lists.slot(sequence, pad + index).context("the cache has no room")?;
                    match index.checked_sub(held) {
                        Some(new) => {
                            put(&mut inputs[1 + cache], case.new_tokens(sequence, &queries).start + new, token)
                        }
                        None => put(&mut before[cache], slot, &stored(token)),
                    }
                    let token =
                        &if cache == 0 && index >= held { stored(&rotated(token, pad + index)) } else { stored(token) };
                    put(&mut after[cache], slot, token);
                    put(&mut uncached.1[cache], keys.start + index, token);
                }
            }
        }
        Ok(Self { inputs, tables, table_shape, before, after, cache_shapes: [k_cache, v_cache], uncached })
    }
}

fn filled<T: Element>(shape: Shape, x: f32) -> Vec<T> {
    vec![T::from_f32(x); shape.iter().product()]
}

fn put<T: Copy>(tensor: &mut [T], index: usize, token: &[T]) {
    tensor[index * token.len()..][..token.len()].copy_from_slice(token);
}

/// They follow from the sequence's own lengths, so that it can appear in several batches, unless it has a twin.
fn sequence_values<T: Element>(case: &Cached, sequence: usize) -> [Vec<T>; 3] {
    let own @ (queries, held) = case.lengths[sequence];
    let twins = case.lengths[..sequence].iter().filter(|&&other| other == own).count();
    let seed = case.kind.seed ^ (twins as u64) << 48 ^ (queries as u64) << 32 ^ (held as u64) << 8;
    Case { batch: 1, seqlen_q: queries, seqlen_k: held + case.appended(queries), seed, fp8: None, ..case.kind }.inputs()
}

/// The products are exact in f32, so there is only one right result.
fn rotate<T: Element>(
    vector: &[T],
    Rotation { dim, interleaved }: Rotation,
    tables: &[Vec<T>; 2],
    position: usize,
) -> Vec<T> {
    let mut rotated = vector.to_vec();
    for pair in 0..dim / 2 {
        let [i, j] = if interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pair + dim / 2] };
        let [cos, sin] = tables.each_ref().map(|table| table[position * dim / 2 + pair].to_f32());
        let (x, y) = (vector[i].to_f32(), vector[j].to_f32());
        (rotated[i], rotated[j]) = (T::from_f32(x * cos - y * sin), T::from_f32(x * sin + y * cos));
    }
    rotated
}
