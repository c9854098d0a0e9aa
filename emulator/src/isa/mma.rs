//! A warp's matrix instructions.

use std::array::from_fn;

use super::{bytes, words};
use crate::block::{Block, Collective};
use crate::fault::require;
use crate::matrix::{Format, Word, fragment, left_from_registers, multiply_add, right_from_registers, set_fragment};
use crate::scheduler::{converge, with};
use crate::shared::CHUNK;

/// Transposes an 8 x 8 matrix of 16-bit elements, of which lane `l` holds pair `l`.
#[inline(always)]
fn transpose(pairs: &[u32]) -> [u32; 32] {
    let element = |row: usize, column: usize| pairs[4 * row + column / 2] >> (column % 2 * 16) & 0xffff;
    from_fn(|lane| element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16)
}

#[inline(always)]
fn load_matrices(name: &'static str, row: u32, transposed: bool) -> [u32; 4] {
    converge(Collective::new(name, []), [row], |block| {
        let addresses = block.warp().inputs.map(|input| input[0]);
        let (shared, access) = block.shared(name);
        let rows = addresses.map(|address| words::<CHUNK, 4>(shared.read(address, &access)));
        for (output, rows) in block.warp().outputs.iter_mut().zip(rows.as_chunks::<8>().0) {
            if transposed {
                *output = transpose(rows.as_flattened());
            } else {
                output.copy_from_slice(rows.as_flattened());
            }
        }
    });
    with(|block| {
        let lane = block.lane();
        from_fn(|i| block.warp().outputs[i][lane])
    })
}

/// `ldmatrix.x4`.
#[inline(always)]
pub fn ldmatrix(row: u32) -> [u32; 4] {
    load_matrices("ldmatrix", row, false)
}

/// `ldmatrix.x4.trans`.
#[inline(always)]
pub fn ldmatrix_transposed(row: u32) -> [u32; 4] {
    load_matrices("ldmatrix.trans", row, true)
}

/// `stmatrix.x4`.
pub fn stmatrix(row: u32, x: [u32; 4]) {
    converge(Collective::new("stmatrix", []), [row, x[0], x[1], x[2], x[3]], |block| {
        let inputs = block.warp().inputs;
        let (shared, access) = block.shared("stmatrix");
        for (lane, input) in inputs.iter().enumerate() {
            let words = from_fn(|pair| inputs[lane % 8 * 4 + pair][1 + lane / 8]);
            shared.write(input[0], bytes::<CHUNK, 4>(words), &access);
        }
    });
}

/// `movmatrix.trans`.
#[inline(always)]
pub fn movmatrix(pair: u32) -> u32 {
    converge(Collective::new("movmatrix", []), [pair], |block| {
        let warp = block.warp();
        warp.outputs[0] = transpose(&warp.inputs.map(|input| input[0]));
    });
    with(|block| {
        let lane = block.lane();
        block.warp().outputs[0][lane]
    })
}

/// Pools each lane's four A registers, two B registers and four accumulators, and returns its share of the result.
#[inline(always)]
fn pool(name: &'static str, word: Word, registers: [u32; 6], c: [f32; 4]) -> [f32; 4] {
    with(|block| {
        let lane = block.lane();
        set_fragment(&mut block.warp().sums, lane, c);
    });
    converge(Collective::new(name, []), registers, |block| compute(block, word));
    with(|block| {
        let lane = block.lane();
        fragment(&block.warp().sums, lane)
    })
}

#[inline(never)]
fn compute(block: &mut Block, word: Word) {
    let (left, right, warp) = (&mut block.left[0], &mut block.right, &mut block.warps[block.thread / 32]);
    left.decode(word, &left_from_registers(&warp.inputs));
    right.decode(word, &right_from_registers(&warp.inputs));
    multiply_add(left, right, &mut warp.sums);
}

/// `mma.sync.m16n8k16`, with f32 accumulators.
#[inline(always)]
pub fn mma(format: Format, a: [u32; 4], b: [u32; 2], c: [f32; 4]) -> [f32; 4] {
    require!(format != Format::E4m3, IllegalInstruction, "mma.sync has e4m3 operands; only 16 bits are modelled");
    let name = if format == Format::F16 { "mma.f16" } else { "mma.bf16" };
    pool(name, Word::pair_of(format), [a[0], a[1], a[2], a[3], b[0], b[1]], c)
}

/// `mma.sync.m16n8k8.tf32`, which ignores the low 13 bits of each operand.
pub fn mma_tf32(a: [f32; 4], b: [f32; 2], c: [f32; 4]) -> [f32; 4] {
    pool("mma.tf32", Word::Tf32, [a[0], a[1], a[2], a[3], b[0], b[1]].map(f32::to_bits), c)
}
