//! TMA's tiled loads and stores. A store is a [bulk copy](super::bulk) of each row.
//!
//! A load's bytes are moved at once, but stamped with the end of their mbarrier's phase: nobody may touch them
//! without having waited for it.

use super::bulk::enqueue;
use crate::block::Block;
use crate::fault::{raise, require};
use crate::scheduler::with;
use crate::shared::{CHUNK, swizzle};
use crate::{FaultKind, TensorMapSpec};
use std::ops::Range;

/// The width of the swizzle, and the only width of box that is modelled.
const ROW: usize = 128;

/// Reads a map, and checks it against the coordinates of a copy.
///
/// # Safety
/// `map` is the address of 128 readable bytes.
unsafe fn read_map(map: u64, at: &[i32]) -> TensorMapSpec {
    // SAFETY: the caller's contract.
    let words = unsafe { std::ptr::with_exposed_provenance::<[u64; 16]>(map as usize).read_unaligned() };
    let Some(spec) = TensorMapSpec::decode(&words) else {
        raise(FaultKind::IllegalInstruction, format!("TMA finds no tensor map at {map:#x}"))
    };
    let (rank, row) = (spec.rank as usize, (spec.box_dims[0] * spec.element_bytes) as usize);
    require!(at.len() == rank, IllegalInstruction, "TMA has {} coordinates for a map of rank {rank}", at.len());
    require!(row == ROW, IllegalInstruction, "TMA's box is {row} bytes wide; only {ROW} is modelled");
    let start = i64::from(at[0]) * i64::from(spec.element_bytes);
    require!(start % 16 == 0, Misaligned, "TMA's box starts {start} bytes into a row, not at a multiple of 16");
    with(|block| block.global("TMA, at its map's base address,", spec.address, CHUNK, CHUNK, false));
    spec
}

/// Which bytes of row number `row` of the box at `at` lie inside the tensor, and the address of the first.
fn find_row(spec: &TensorMapSpec, at: &[i32], mut row: u32) -> Option<(Range<usize>, u64)> {
    let mut address = spec.address;
    for (axis, &origin) in at.iter().enumerate().skip(1) {
        let coordinate = i64::from(origin) + i64::from(row % spec.box_dims[axis]);
        if !(0..spec.dims[axis] as i64).contains(&coordinate) {
            return None;
        }
        address = address.wrapping_add((coordinate as u64).wrapping_mul(spec.strides[axis - 1]));
        row /= spec.box_dims[axis];
    }
    let size = i64::from(spec.element_bytes);
    let origin = i64::from(at[0]) * size;
    let (start, end) = (origin.max(0), (origin + ROW as i64).min(spec.dims[0] as i64 * size));
    (start < end).then(|| ((start - origin) as usize..(end - origin) as usize, address.wrapping_add(start as u64)))
}

/// That row, with zeros for whatever lies outside the tensor.
fn read_row(block: &Block, spec: &TensorMapSpec, at: &[i32], row: u32) -> [u8; ROW] {
    let mut bytes = [0; ROW];
    if let Some((inside, address)) = find_row(spec, at, row) {
        let inside = &mut bytes[inside];
        let source = block.global("TMA", address, inside.len(), 16, false);
        // SAFETY: the source is in a region, which the caller of `launch` keeps readable.
        inside.copy_from_slice(unsafe { std::slice::from_raw_parts(source, inside.len()) });
    }
    bytes
}

/// The rows of a box, whose first is at a `shared` address.
fn box_rows(spec: &TensorMapSpec, shared: u32) -> u32 {
    require!(
        shared.is_multiple_of(ROW as u32),
        Misaligned,
        "TMA needs {ROW}-byte alignment at shared address {shared}"
    );
    spec.box_dims[1..spec.rank as usize].iter().fold(1, |rows: u32, &extent| rows.saturating_mul(extent))
}

fn copy_box(block: &mut Block, spec: &TensorMapSpec, at: &[i32], to: u32, barrier: u32) {
    let rows = box_rows(spec, to);
    let (index, stamp) = block.start_copy("TMA", barrier);
    for row in 0..rows {
        let bytes = read_row(block, spec, at, row);
        let (shared, access) = block.shared_async("TMA", stamp);
        for (column, &chunk) in bytes.as_chunks::<CHUNK>().0.iter().enumerate() {
            let address = to.wrapping_add(row * ROW as u32 + (column * CHUNK) as u32);
            shared.write(swizzle(address), chunk, &access);
        }
    }
    block.count_on_mbarrier(index, 0, -i64::from(rows) * ROW as i64);
}

/// `cp.async.bulk.tensor`, from global to shared memory.
///
/// # Safety
/// `map` is the address of 128 readable bytes.
pub unsafe fn tma_load<const RANK: usize>(to: u32, map: u64, at: [i32; RANK], barrier: u32) {
    // SAFETY: the caller's contract.
    let spec = unsafe { read_map(map, &at) };
    with(|block| copy_box(block, &spec, &at, to, barrier));
}

/// `cp.async.bulk.tensor`, from shared to global memory.
///
/// # Safety
/// As [`tma_load`].
pub unsafe fn tma_store<const RANK: usize>(map: u64, at: [i32; RANK], from: u32) {
    // SAFETY: the caller's contract.
    let spec = unsafe { read_map(map, &at) };
    require!(at.iter().all(|&origin| origin >= 0), IllegalInstruction, "TMA stores a box that starts at {at:?}");
    for row in 0..box_rows(&spec, from) {
        let Some((inside, to)) = find_row(&spec, &at, row) else { continue };
        require!(inside.len().is_multiple_of(CHUNK), IllegalInstruction, "only whole chunks of a store are modelled");
        let first = from + row * ROW as u32;
        let sources: Vec<_> = inside.step_by(CHUNK).map(|offset| swizzle(first + offset as u32)).collect();
        with(|block| enqueue(block, "TMA", to, &sources, false));
    }
}

/// `cp.async.bulk.prefetch.tensor`, which only checks its operands.
///
/// # Safety
/// As [`tma_load`].
pub unsafe fn tma_prefetch<const RANK: usize>(map: u64, at: [i32; RANK]) {
    // SAFETY: the caller's contract.
    unsafe { read_map(map, &at) };
}
