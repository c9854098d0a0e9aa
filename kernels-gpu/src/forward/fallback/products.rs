//! The fallback's two products, with `mma.sync` on operands from global memory. They widen e4m3 to f16.

use super::non_finite::non_finite_halves;
use crate::arch;
use crate::mask::Mask;
use crate::params::Forward;
use crate::tile::{Accumulator, Extent, N, Operand, Storage, column, lane};
use crate::work::Rows;

/// Keys in one step.
pub type Keys = N<32>;
/// The output's columns in one pass over the keys.
pub type Columns = N<64>;
/// Each lane loads 8 adjacent columns of V, so column `n` of fragment `j` is the output's column `8n + j`.
pub type Output = Accumulator<Columns>;

/// The dot products with the keys from `start`. Each lane loads 8 adjacent columns of both operands: their order does
/// not matter.
///
/// # Safety
/// The warp is converged, and `params` describes the tensors that the rows are in.
#[inline]
pub unsafe fn dot_products<E: Storage>(params: &Forward, rows: &Rows, start: u32) -> Accumulator<Keys> {
    let tile = &rows.tile;
    let queries = rows.mine().map(|query| tile.query_address(&params.q, query));
    let key = |j: usize| start + 8 * j as u32 + lane() / 4;
    let keys: [u64; Keys::N / 8] =
        core::array::from_fn(|j| tile.key_address(&params.schedule.cache, &params.k, key(j)));
    let (mut scores, mut first_column) = (Accumulator::zero(), 0);
    while first_column < params.head_dim {
        for half in [0, 32] {
            let at = first_column + half + 4 * column();
            let load =
                |row: u64, exists: bool| E::load_wide(row + (E::BYTES * at) as u64, exists & (at < params.head_dim));
            let [upper, lower] = queries.map(|query| load(query, true));
            for j in 0..Keys::N / 8 {
                let (k, d) = (load(keys[j], key(j) < tile.sequence.keys), &mut scores.fragments_mut()[j]);
                for i in [0, 2] {
                    *d = arch::mma(
                        E::Wide::FORMAT,
                        [upper[i], lower[i], upper[i + 1], lower[i + 1]],
                        [k[i], k[i + 1]],
                        *d,
                    );
                }
            }
        }
        first_column += 64;
    }
    scores
}

/// P V for the keys from `start`. A value that is not finite makes a NaN in the rows that see it, and in no others.
///
/// # Safety
/// As [`dot_products`], and the mask is that of the rows.
#[inline]
pub unsafe fn times_values<E: Storage>(
    params: &Forward,
    rows: &Rows,
    mask: &Mask,
    [start, first_column]: [u32; 2],
    p: &Operand<E::Wide, Keys>,
) -> Output {
    let (tile, at) = (&rows.tile, first_column + lane() / 4 * 8);
    let v: [[[u32; 4]; 4]; Keys::N / 16] = core::array::from_fn(|step| {
        [0, 1, 8, 9].map(|offset| {
            let key = start + 16 * step as u32 + column() + offset;
            let address = tile.key_address(&params.schedule.cache, &params.v, key) + (E::BYTES * at) as u64;
            E::load_wide(address, (key < tile.sequence.keys) & (at < params.value_dim))
        })
    });
    let product = |left: &Operand<E::Wide, Keys>, j: usize, part: &dyn Fn(u32) -> u32| {
        (0..Keys::N / 16).fold([0.0; 4], |sum, step| {
            let picks = if j.is_multiple_of(2) { 0x5410 } else { 0x7632 };
            let b = [0, 2].map(|key| part(arch::permute(v[step][key][j / 2], v[step][key + 1][j / 2], picks)));
            arch::mma(E::Wide::FORMAT, left.step(step), b, sum)
        })
    };
    let mut output = Output::zero();
    if !mask.is_partial::<Keys>(start) {
        (0..Columns::N / 8).for_each(|j| output.fragments_mut()[j] = product(p, j, &|pair| pair));
        return output;
    }
    let mut visible = Accumulator::<Keys>::zero();
    visible.update(|_, _, _| 1.0);
    mask.apply(&mut visible, start, 0.0);
    let visible = visible.narrow();
    for j in 0..Columns::N / 8 {
        let finite = product(p, j, &|pair| pair & !non_finite_halves::<E::Wide>(pair));
        let others = product(&visible, j, &|pair| E::Wide::ONES & non_finite_halves::<E::Wide>(pair));
        output.fragments_mut()[j] = core::array::from_fn(|i| if others[i] > 0.0 { f32::NAN } else { finite[i] });
    }
    output
}
