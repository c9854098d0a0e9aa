//! A warpgroup's asynchronous matrix instructions.
//!
//! The product is computed at once, but its reads are stamped with their commit group: nobody may overwrite the
//! operands, or claim the result, without having waited for it.

use std::array::from_fn;

use bytemuck::cast;

use super::words;
use crate::block::{Block, Collective, Parked};
use crate::e4m3::Vector;
use crate::fault::require;
use crate::matrix::{Format, Tile, Word, fragment, left_from_registers, multiply_add, set_fragment};
use crate::order::{Agent, Stamp};
use crate::scheduler::{converge, with};
use crate::shared::{Access, CHUNK, Shared, swizzle};

#[derive(Default)]
pub(crate) struct Warpgroup {
    /// How many warps wait at `collective`.
    arrived: usize,
    collective: Collective,
    /// The accumulators in 16-bit products: for each warp, a tile for each 8 columns.
    sums: [Vec<Tile>; 4],
    /// The last operands in e4m3: the rows of A, then the columns of B. Each thread sums its own products.
    vectors: Vec<Vector>,
    pub last_issue: Stamp,
}

impl Block {
    /// The running thread's warpgroup.
    fn warpgroup_index(&self, name: &str) -> usize {
        let threads = self.threads;
        require!(
            threads.is_multiple_of(128),
            IllegalInstruction,
            "{name} needs whole warpgroups, not {threads} threads"
        );
        self.thread / 128
    }

    /// The end of the running warpgroup's commit group with this number.
    fn commit_group(&self, name: &str, number: u32) -> Stamp {
        Stamp { agent: self.agents.id(Agent::Wgmma(self.warpgroup_index(name))), epoch: number }
    }
}

/// As [`converge`], for four warps. `complete` gets the number of the warpgroup. This orders no memory accesses.
#[inline(always)]
pub(crate) fn converge_warpgroup<const N: usize>(
    collective: Collective,
    inputs: [u32; N],
    complete: impl FnOnce(&mut Block, usize),
) {
    converge(collective, inputs, |block| {
        let index = block.warpgroup_index(collective.name);
        let group = &mut block.warpgroups[index];
        if group.arrived == 0 {
            group.collective = collective;
        }
        let theirs = group.collective;
        require!(theirs == collective, Divergence, "this warp is at {collective} while its warpgroup is at {theirs}");
        group.arrived = (group.arrived + 1) % 4;
        if group.arrived == 0 {
            complete(block, index);
            block.warps[4 * index..][..4].iter_mut().for_each(|warp| warp.unpark());
        } else {
            block.park(Parked::Warpgroup);
        }
    });
}

/// A matrix in shared memory: groups of eight 128-byte rows.
#[derive(Clone, Copy)]
struct Descriptor {
    start: u32,
    /// From one panel of 64 columns to the next, in an N-major operand.
    leading_bytes: u32,
    /// From one group of rows to the next.
    stride_bytes: u32,
}

impl Descriptor {
    fn decode(bits: u64) -> Self {
        const FIELDS: u64 = 0x3fff | 0x3fff << 16 | 0x3fff << 32;
        require!(
            bits & !FIELDS == 1 << 62,
            IllegalInstruction,
            "wgmma has descriptor {bits:#x}; only 128-byte swizzle with no base offset is modelled"
        );
        let field = |shift: u32| ((bits >> shift) as u32 & 0x3fff) << 4;
        Self { start: field(0), leading_bytes: field(16), stride_bytes: field(32) }
    }

    /// The `chunk`th 16 bytes of a row.
    #[inline(always)]
    fn read_bytes(self, shared: &mut Shared, access: &Access, row: usize, chunk: usize) -> [u8; CHUNK] {
        let (row, chunk) = (row as u32, chunk as u32);
        let offset = row / 8 * self.stride_bytes + row % 8 * 128 + chunk / 8 * self.leading_bytes + chunk % 8 * 16;
        shared.read(swizzle(self.start + offset), access)
    }

    /// As [`Self::read_bytes`], as pairs of 16-bit elements.
    #[inline(always)]
    fn read(self, shared: &mut Shared, access: &Access, row: usize, chunk: usize) -> [u32; 4] {
        words(self.read_bytes(shared, access, row, chunk))
    }

    /// The 16 elements of a row of a K-major operand.
    #[inline(always)]
    fn read_row(self, shared: &mut Shared, access: &Access, row: usize) -> [u32; 8] {
        cast([self.read(shared, access, row, 0), self.read(shared, access, row, 1)])
    }

    fn read_e4m3(self, shared: &mut Shared, access: &Access, row: usize) -> Vector {
        let chunks = [0, 1].map(|chunk| self.read_bytes(shared, access, row, chunk));
        Vector::new(from_fn(|k| chunks[k / CHUNK][k % CHUNK]))
    }
}

/// What all threads of the warpgroup agree on.
#[derive(Clone, Copy)]
struct Operands {
    format: Format,
    /// `None` when A is in registers.
    a: Option<u64>,
    b: u64,
    /// Whether B is N-major, and an A in shared memory M-major.
    transposed: bool,
    panels: usize,
}

#[inline(never)]
fn compute(block: &mut Block, index: usize, Operands { format, a, b, transposed, panels }: Operands) {
    require!((1..=32).contains(&panels), IllegalInstruction, "wgmma has N = {}; it must be 8 to 256", 8 * panels);
    let warps = &block.warps[4 * index..][..4];
    require!(warps.iter().all(|warp| warp.wgmma_fenced), MissingFence, "wgmma has no wgmma.fence since the last wait");
    let commits = warps[0].wgmma_commits;
    require!(warps.iter().all(|warp| warp.wgmma_commits == commits), Divergence, "warps differ in their wgmma commits");

    // Any of the four warps may read any byte, so each must have synchronised with its writer.
    let mut clock = warps[0].clock.clone();
    warps[1..].iter().for_each(|warp| clock.meet(&warp.clock));
    let stamp = block.commit_group("wgmma", commits + 1);
    let access = Access { instruction: "wgmma", clock: &clock, stamp, async_proxy: true };
    let (shared, group) = (&mut block.shared, &mut block.warpgroups[index]);
    group.last_issue = stamp;

    if format == Format::E4m3 {
        require!(!transposed, IllegalInstruction, "wgmma has an N-major operand in e4m3; it must be K-major");
        let (a, b) = (a.map(Descriptor::decode), Descriptor::decode(b));
        let from_registers = |row: usize, k: usize| {
            warps[row / 16].inputs[row % 8 * 4 + k % 16 / 4][k / 16 * 2 + row / 8 % 2].to_le_bytes()[k % 4]
        };
        group.vectors.clear();
        group.vectors.extend((0..64).map(|row| match a {
            Some(a) => a.read_e4m3(shared, &access, row),
            None => Vector::new(from_fn(|k| from_registers(row, k))),
        }));
        return group.vectors.extend((0..8 * panels).map(|column| b.read_e4m3(shared, &access, column)));
    }

    let (word, a) = (Word::pair_of(format), a.map(Descriptor::decode));
    for (warp, left) in block.left.iter_mut().enumerate() {
        let mut rows = [[0; 8]; 16];
        match a {
            Some(a) if transposed => {
                for (k, half) in (0..32).map(|index| (index / 2, index % 2)) {
                    let column: [u16; 8] = cast(a.read(shared, &access, k, 2 * warp + half));
                    (0..8).for_each(|row| rows[8 * half + row][k / 2] |= u32::from(column[row]) << (k % 2 * 16));
                }
            }
            Some(a) => (0..16).for_each(|row| rows[row] = a.read_row(shared, &access, 16 * warp + row)),
            None => rows = left_from_registers(&warps[warp].inputs),
        }
        left.decode(word, &rows);
    }

    let (b, mut pairs) = (Descriptor::decode(b), [[0; 8]; 8]);
    for panel in 0..panels {
        for i in 0..8 {
            if transposed {
                let even: [u16; 8] = cast(b.read(shared, &access, 2 * i, panel));
                let odd: [u16; 8] = cast(b.read(shared, &access, 2 * i + 1, panel));
                pairs[i] = from_fn(|n| u32::from(even[n]) | u32::from(odd[n]) << 16);
            } else {
                let column = b.read_row(shared, &access, 8 * panel + i);
                pairs.iter_mut().zip(column).for_each(|(row, pair)| row[i] = pair);
            }
        }
        block.right.decode(word, &pairs);
        for (left, tiles) in block.left.iter().zip(&mut group.sums) {
            multiply_add(left, &block.right, &mut tiles[panel]);
        }
    }
}

/// Brings the running thread's accumulators to the next product.
fn pool(block: &mut Block, d: &[[f32; 4]], accumulate: bool) {
    let (thread, index) = (block.thread, block.warpgroup_index("wgmma"));
    let tiles = &mut block.warpgroups[index].sums[thread / 32 % 4];
    if tiles.len() < d.len() {
        tiles.resize(d.len(), Tile::default());
    }
    for (tile, &d) in tiles.iter_mut().zip(d) {
        set_fragment(tile, thread % 32, if accumulate { d } else { [0.0; 4] });
    }
}

fn issue(operands: Operands, d: &mut [[f32; 4]], registers: [u32; 4], accumulate: bool) {
    let Operands { format, a, b, transposed, panels } = operands;
    let shape = (panels as u64) << 16 | (format as u64) << 8 | u64::from(transposed) << 4 | u64::from(accumulate);
    let collective = Collective::new("wgmma", [shape, a.unwrap_or(0), b]);
    if format != Format::E4m3 {
        with(|block| pool(block, d, accumulate));
    }
    converge_warpgroup(collective, registers, |block, index| compute(block, index, operands));
    with(|block| {
        let thread = block.thread;
        if format == Format::E4m3 {
            let (rows, columns) = block.warpgroups[thread / 128].vectors.split_at(64);
            let (row, column) = (thread / 32 % 4 * 16 + thread % 32 / 4, thread % 4 * 2);
            for (d, columns) in d.iter_mut().zip(columns.chunks(8)) {
                *d = from_fn(|i| {
                    rows[row + i / 2 * 8].dot_add(&columns[column + i % 2], if accumulate { d[i] } else { 0.0 })
                });
            }
            return;
        }
        for (d, tile) in d.iter_mut().zip(&block.warpgroups[thread / 128].sums[thread / 32 % 4]) {
            *d = fragment(tile, thread % 32);
        }
    });
}

/// `wgmma.mma_async.m64nNk16`, or `k32` in e4m3, with both operands in shared memory, K-major unless `transposed`.
/// N is 8 times the length of `d`.
pub fn wgmma_shared(format: Format, d: &mut [[f32; 4]], a: u64, b: u64, transposed: bool, accumulate: bool) {
    issue(Operands { format, a: Some(a), b, transposed, panels: d.len() }, d, [0; 4], accumulate);
}

/// As [`wgmma_shared`], with `a` in registers. `b` is N-major if `transposed`.
pub fn wgmma_registers(format: Format, d: &mut [[f32; 4]], a: [u32; 4], b: u64, transposed: bool, accumulate: bool) {
    issue(Operands { format, a: None, b, transposed, panels: d.len() }, d, a, accumulate);
}

/// `wgmma.fence`.
pub fn wgmma_fence() {
    converge(Collective::new("wgmma.fence", []), [], |block| block.warp().wgmma_fenced = true);
}

/// `wgmma.commit_group`. Returns the group's ticket for [`wgmma_claim`].
pub fn wgmma_commit() -> u32 {
    converge(Collective::new("wgmma.commit_group", []), [], |block| block.warp().wgmma_commits += 1);
    with(|block| block.warp().wgmma_commits)
}

/// `wgmma.wait_group`.
pub fn wgmma_wait(pending: u32) {
    const NAME: &str = "wgmma.wait_group";
    converge(Collective::new(NAME, [pending.into()]), [], |block| {
        let complete = block.warp().wgmma_commits.saturating_sub(pending);
        let stamp = block.commit_group(NAME, complete);
        block.warp().clock.advance(stamp);
        let warp = block.warp();
        (warp.wgmma_fenced, warp.wgmma_complete) = (false, warp.wgmma_complete.max(complete));
    });
}

/// No instruction: faults unless this warp has waited for the group with this `ticket`.
pub fn wgmma_claim(ticket: u32) {
    let complete = with(|block| block.warp().wgmma_complete);
    require!(
        ticket <= complete,
        MissingWait,
        "the result of wgmma group {ticket} is used before it has been waited for"
    );
}
