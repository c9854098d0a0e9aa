//! Checks every instruction: the emulator against plain Rust, and the GPU against both.

use anyhow::{Result, ensure};
use ferroflash::testing::{self, Image};
use ferroflash::{DType, Device, Tensor, float8::F8E4M3};
use ferroflash_emulator::TensorMapSpec;
use ferroflash_kernels::conformance::{self, Params};
use ferroflash_kernels::variants::Kernel;
use ferroflash_tests::Suite;
use half::{bf16, f16};
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::{array::from_fn, collections::BTreeMap, process::ExitCode};

include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

/// What one word of the output should be.
#[derive(Clone, Copy, Debug)]
enum Want {
    Bits(u32),
    /// A float and the error allowed. Any NaN matches any other.
    Near(f32, f32),
    /// As `Near`, but the GPU must also give the emulator's very result.
    Cut(f32, f32),
}
use Want::{Bits, Cut, Near};

impl Want {
    fn accepts(self, bits: u32) -> bool {
        let got = f32::from_bits(bits);
        match self {
            Bits(want) => want == bits,
            Near(want, error) | Cut(want, error) => {
                want == got || want.is_nan() && got.is_nan() || (want - got).abs() <= error
            }
        }
    }

    /// The same tolerance, around another result.
    fn around(self, bits: u32) -> Self {
        match self {
            Bits(_) => Bits(bits),
            Near(_, error) => Near(f32::from_bits(bits), error),
            Cut(..) => Near(f32::from_bits(bits), 0.0),
        }
    }
}

type Record = [Want; 4];
const ZEROS: Record = [Bits(0); 4];

/// A launch, and the records that each of its threads should write.
struct Case {
    kernel: &'static Kernel,
    input: Vec<u32>,
    map: Option<TensorMapSpec>,
    threads: Vec<Vec<Record>>,
}

impl Case {
    fn new(kernel: &'static Kernel, grid: u32, input: &[u32], records: impl Fn(usize) -> Vec<Record>) -> Self {
        let threads = (0..(grid * kernel.threads) as usize).map(records).collect();
        Self { kernel, input: input.to_vec(), map: None, threads }
    }

    fn run(&self, device: &Device) -> Result<Vec<u32>> {
        let input = Tensor::from_bytes(device, DType::F32, &[self.input.len()], bytemuck::cast_slice(&self.input))?;
        let output = Tensor::zeros(device, DType::F32, &[self.threads.len(), self.threads[0].len(), 4])?;
        let address = input.as_raw().address();
        let map = self.map.map(|spec| testing::tensor_map(device, &TensorMapSpec { address, ..spec })).transpose()?;
        let params = Params { map: map.unwrap_or_default(), input: address, output: output.as_raw().address() };
        let grid = self.threads.len() as u32 / self.kernel.threads;
        // SAFETY: the images are those of the conformance kernels.
        unsafe { testing::load(device, self.kernel, IMAGES) }?;
        // SAFETY: every conformance kernel takes `Params`, and each case sizes the tensors as its kernel describes.
        unsafe { testing::launch(device, self.kernel, grid, &params, &[&input, &output]) }?;
        Ok(bytemuck::pod_collect_to_vec(&output.to_bytes()?))
    }

    /// Reports each wrong word of each record, with a count and the first thread that has it wrong.
    fn check(&self, device: &Device) -> Result<()> {
        let got = self.run(device)?;
        let emulated = if device.is_emulator() { got.clone() } else { self.run(&Device::emulator())? };
        let (words, mut wrong) = (4 * self.threads[0].len(), BTreeMap::new());
        for (i, &want) in self.threads.iter().flatten().flatten().enumerate() {
            if !want.accepts(got[i]) || !want.around(emulated[i]).accepts(got[i]) {
                let (thread, bits, emulated, float) = (i / words, got[i], emulated[i], f32::from_bits(got[i]));
                let first =
                    format!("thread {thread} has {bits:#x} ({float:e}), emulated {emulated:#x}, wanted {want:x?}");
                wrong.entry((i % words / 4, i % 4)).or_insert((0, first)).0 += 1;
            }
        }
        let line = |((record, word), (count, first))| format!("record {record}, word {word}: {count} wrong; {first}");
        ensure!(wrong.is_empty(), "{}", wrong.into_iter().map(line).collect::<Vec<_>>().join("\n"));
        Ok(())
    }
}

fn random<T>(count: usize, mut draw: impl FnMut(&mut StdRng) -> T) -> Vec<T> {
    let mut rng = StdRng::seed_from_u64(1);
    (0..count).map(|_| draw(&mut rng)).collect()
}

/// Elements with few significant bits as f16 and as bf16, so that sums of their products are exact.
fn elements(count: usize) -> Vec<u16> {
    random(count, |rng| 0x4000 | rng.random::<u16>() & 0x80f0)
}

fn pair(low: u16, high: u16) -> u32 {
    u32::from(low) | u32::from(high) << 16
}

const WIDEN: [fn(u16) -> f32; 2] = [|bits| f16::from_bits(bits).to_f32(), |bits| bf16::from_bits(bits).to_f32()];

/// A lane's share of a 16 x 8 tile with these elements.
fn fragment(lane: usize, element: impl Fn(usize, usize, usize) -> Want) -> Record {
    from_fn(|i| element(lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2, i))
}

fn scalar() -> Case {
    let special = [0.0, -0.0, 1.0, -2.5, 1e-40, 6e-8, 65520.0, 3e38, -126.5, 1.0039062, f32::INFINITY, f32::NAN];
    let special: Vec<f32> = special.into_iter().chain([f32::NEG_INFINITY]).collect();
    let mut input = random(4 * 512, |rng| rng.random_range(-30.0..30.0f32));
    for (i, thread) in input.chunks_mut(4).take(special.len().pow(2)).enumerate() {
        (thread[0], thread[1]) = (special[i / special.len()], special[i % special.len()]);
    }
    Case::new(&conformance::scalar::KERNEL, 8, bytemuck::cast_slice(&input), |thread| {
        let [a, b, c] = from_fn(|i| input[4 * thread + i]);
        let (low, high) = if a.total_cmp(&b).is_lt() { (a, b) } else { (b, a) };
        let nan_or = |x: f32| Bits(if a.is_nan() || b.is_nan() { 0x7fff_ffff } else { x.to_bits() });
        let pack = |round: fn(f32) -> u16| {
            let [low, high] = [a, b].map(|x| if x.is_nan() { 0x7fff } else { round(x) });
            Bits(pair(low, high))
        };
        let fused = |operands: [f32; 3]| {
            let [a, b, c] = operands.map(|x| bf16::from_f32(x).to_f32());
            // However small, an addend breaks a tie. This one survives the rounding to f32.
            let least = (a * b).abs() / (1 << 20) as f32;
            let sum =
                a.mul_add(b, if c != 0.0 && c.abs() < least && least.is_finite() { least.copysign(c) } else { c });
            if sum.is_nan() { 0x7fff } else { bf16::from_f32(sum).to_bits() }
        };
        let sign = |x: f32, byte: usize| if x.to_le_bytes()[byte] >= 128 { 0xff } else { 0 };
        let flush = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
        // PTX bounds the error by 2 ulp, or for a logarithm near zero by 2^-22; the expectation is rounded too.
        let near =
            |x: f32, floor: f32| Near(x, if x.is_finite() { 3.0 * f32::EPSILON * x.abs().max(floor) } else { 0.0 });
        vec![
            [Near(a.mul_add(b, c), 0.0), Near(a.max(b), 0.0), nan_or(high), nan_or(low)],
            [
                pack(|x| f16::from_f32(x).to_bits()),
                pack(|x| bf16::from_f32(x).to_bits()),
                Near(WIDEN[0]((c.to_bits() >> 16) as u16), 0.0),
                Bits(pair(fused([a, b, c]), fused([b, c, a]))),
            ],
            [
                near(flush(a.exp2()), 0.0),
                near(flush(a).log2(), 1.0),
                near(flush(1.0 / flush(a)), 0.0),
                Near(a.abs(), 0.0),
            ],
            [
                pack(|x| if x > 0.0 { f16::from_f32(x).to_bits() } else { 0 }),
                pack(|x| if x > 0.0 { bf16::from_f32(x).to_bits() } else { 0 }),
                Bits(a.to_bits() | b.to_bits() & !c.to_bits()),
                Bits(u32::from_le_bytes([sign(a, 0), sign(a, 3), sign(b, 3), a.to_le_bytes()[1]])),
            ],
            // Hopper's error, and the emulator's on top.
            [a, a / 8.0, b / 16.0, c / 64.0].map(|x| Near(x.tanh(), 2e-5 * x.tanh().abs() + f32::MIN_POSITIVE)),
        ]
    })
}

fn warp() -> Case {
    let input = random(4 * 64, |rng| rng.random::<u32>());
    Case::new(&conformance::warp::KERNEL, 3, &input, |index| {
        let (thread, lane, odd) = (index % 64, index % 32, index % 2 == 1);
        let words = |thread: usize| from_fn(|i| input[4 * thread + i]);
        let lanes: [u32; 32] = from_fn(|source| input[4 * (thread - lane + source)]);
        let (x, mut sorted) = (lanes[lane], lanes);
        sorted.sort_by_key(|&x| x as i32);
        let only = |condition: bool, words: [u32; 4]| if condition { words } else { [0; 4] };
        let total = if index == 0 { 3 * (0..64).sum::<u32>() } else { 0 };
        let records: [_; conformance::warp::RECORDS] = [
            [thread as u32, index as u32 / 64, 3, 0],
            [lanes[thread * 7 % 32], lanes[lane ^ 5], (0..32).map(|i| (lanes[i] % 2) << i).sum(), 0],
            [sorted[31], sorted[0], 0, 0],
            words(thread ^ 1),
            words(thread ^ 32),
            only(thread >= 32, words(lane)),
            [1, 0, 0, 0],
            only(odd, words(thread)),
            only(!odd, words(thread)),
            if odd { [x.wrapping_add(1), x, x, 0] } else { [x, 0, 0, total] },
        ];
        records.map(|record| record.map(Bits)).to_vec()
    })
}

fn memory() -> Case {
    let input = random(4 * 64, |rng| rng.random::<u32>());
    let wide = |word: usize| u64::from(input[word]) | u64::from(input[word + 1]) << 32;
    let total = (0..3 * 64).map(|index| wide(index % 64 * 4)).fold(0, u64::wrapping_add);
    Case::new(&conformance::memory::KERNEL, 3, &input, |index| {
        let (thread, odd) = (index % 64, index % 2 == 1);
        let (x, y, [a, b, c]) = (wide(4 * thread), wide(4 * thread + 2), from_fn(|i| input[4 * (thread ^ 32) + i]));
        let left = if odd { [x.wrapping_add(y), y] } else { [x, x] };
        let shared = if odd { [1, a, 3, 4] } else { [1, 2, b, c] };
        let own: [u32; 4] = from_fn(|i| input[4 * thread + i]);
        let narrow =
            [own[0] >> 24 | if odd { own[3] << 16 } else { 0 }, own[1] >> 16, if odd { own[0] } else { 5 }, shared[1]];
        let pairs: [_; conformance::memory::RECORDS - 1] = [
            if odd { [x, 0] } else { [0, y] },
            left,
            [0, if odd { x } else { 0 }],
            [x, if odd { x } else { 0 }],
            if thread % 4 < 2 { left } else { [0; 2] },
            bytemuck::cast(narrow),
            [if index == 0 { total } else { 0 }, 0],
        ];
        [shared].into_iter().chain(pairs.map(bytemuck::cast)).map(|record| record.map(Bits)).collect()
    })
}

fn mma() -> Case {
    let input = elements(2 * 256);
    let a = |m: usize, k: usize| if m == conformance::mma::ZERO_ROW as usize { 0 } else { input[16 * m + k] };
    let b = |k: usize, n: usize| input[256 + 16 * k + n];
    // A register holds two elements that are neighbours along k. As tf32, the pair is one element.
    let a_pair = |m, k: usize| pair(a(m, 2 * k), a(m, 2 * k + 1));
    let b_pair = |k: usize, n| pair(b(2 * k, n), b(2 * k + 1, n));
    let tf32 = |bits: u32| f32::from_bits(bits & !conformance::mma::TF32_NOISE);
    Case::new(&conformance::mma::KERNEL, 1, &bytemuck::pod_collect_to_vec(&input), |lane| {
        let product = |format: usize| {
            let term = |m, n, k| WIDEN[format](a(m, k)) * WIDEN[format](b(k, 8 * format + n));
            fragment(lane, |m, n, i| Near((0..16).map(|k| term(m, n, k)).sum::<f32>() + (i + 1) as f32, 0.0))
        };
        let term = |m, n, k| tf32(a_pair(m, k)) * tf32(b_pair(k, n));
        vec![
            from_fn(|i| Bits(a_pair(lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4))),
            from_fn(|i| Bits(b_pair(lane % 4 + i % 2 * 4, lane / 4 + i / 2 * 8))),
            product(0),
            product(1),
            // These sums are not exact. Each side may lose eight ulp of the largest, 450; the noise is about 0.04.
            fragment(lane, |m, n, i| Near((0..8).map(|k| term(m, n, k)).sum::<f32>() + (i + 1) as f32, 5e-4)),
        ]
    })
}

fn tma() -> Case {
    use conformance::tma::{BOX, COPIES, KERNEL};
    // Rows are padded, the third axis is the outermost in memory, and the last overlaps the second.
    let (dims, strides) = ([70, 20, 3, 2, 2], [160, 8000, 3680, 320]);
    let input = random(12_000, |rng| rng.random::<u16>());
    let element = |at: [i32; 5]| {
        let inside = at.iter().zip(dims).all(|(&at, dim)| (0..dim as i32).contains(&at));
        let offset = at[0] + at[1..].iter().zip(strides).map(|(at, stride)| at * stride as i32 / 2).sum::<i32>();
        if inside { input[offset as usize] } else { 0 }
    };
    let case = Case::new(&KERNEL, 4, &bytemuck::pod_collect_to_vec(&input), |index| {
        let (row, chunk) = (index as i32 % 128 / 8, index as i32 % 8);
        let copy = |(offset, [x, y, z, u, v]): (u32, [i32; 5])| {
            let column = 8 * (chunk ^ ((offset as i32 / 128 + row) % 8));
            let at = |i: usize| element([x + column + i as i32, y + row % 8, z + row / 8, u, v]);
            from_fn(|i| Bits(pair(at(2 * i), at(2 * i + 1))))
        };
        COPIES.map(copy).into_iter().chain([[1, 1, 0, 1].map(Bits)]).collect()
    });
    let map = TensorMapSpec { address: 0, element_bytes: 2, rank: 5, dims, strides, box_dims: BOX };
    Case { map: Some(map), ..case }
}

fn bulk() -> Case {
    let input = random(4 * 32, |rng| rng.random::<u32>());
    let element = |row: usize, column: usize| (input[4 * (4 * row + column / 2)] >> (column % 2 * 16)) as u16;
    Case::new(&conformance::bulk::KERNEL, 3, &input, |index| {
        let (lane, only) = (index % 32, |condition: bool, word: u32| if condition { word } else { 0 });
        let transposed = pair(element(lane % 4 * 2, lane / 4), element(lane % 4 * 2 + 1, lane / 4));
        let sums = |first: usize| from_fn(|i| only(index == 0, ((1 + 2 + 4) as f32 * (first + i) as f32).to_bits()));
        let records: [_; conformance::bulk::RECORDS] = [
            from_fn(|i| input[4 * (lane % 8 * 4 + i) + lane / 8]),
            [only(lane % 3 != 0, transposed), 0, 0, 0],
            sums(0),
            sums(4),
            [only(index == 0, 3), 0, 0, 0],
        ];
        records.map(|record| record.map(Bits)).to_vec()
    })
}

fn wgmma() -> Case {
    let input = elements(64 * 128);
    Case::new(&conformance::wgmma::KERNEL, 1, &bytemuck::pod_collect_to_vec(&input), |thread| {
        let Some(format) = (thread / 128).checked_sub(1) else { return vec![ZEROS; conformance::wgmma::RECORDS] };
        let at = |row: usize, column: usize| WIDEN[format](input[128 * row + column]);
        let product = |panels: usize, depth: usize, c: f32, b: &dyn Fn(usize, usize) -> f32| {
            let dot = |m: usize, n| (0..depth).map(|k| at(thread % 128 / 32 * 16 + m, k) * b(k, n)).sum::<f32>();
            (0..panels).map(|j| fragment(thread % 32, |m, n, _| Near(dot(m, 8 * j + n) + c, 0.0))).collect::<Vec<_>>()
        };
        let first = product(3, 32, 0.0, &|k, n| at(32 + n, 64 + k));
        let term = |m: usize, n, k: usize| at(16 + k, 64 + thread % 128 / 32 * 16 + m) * at(48 + k, n);
        let last = vec![fragment(thread % 32, |m, n, _| Near((0..16).map(|k| term(m, n, k)).sum(), 0.0))];
        [first, product(1, 16, 1.0, &|k, n| at(n, 16 + k)), product(9, 16, 0.0, &|k, n| at(16 + k, n)), last].concat()
    })
}

/// The left half of the matrix gives exact sums. The right half holds any numbers, and its sums lose bits.
fn e4m3() -> Case {
    let any =
        random(conformance::e4m3::MATRIX_BYTES as usize, |rng| rng.random_range(0..0x60u8) | rng.random::<u8>() & 0x80);
    let bytes: Vec<u8> = any.iter().enumerate().map(|(i, &x)| if i % 128 < 64 { x & 0x8c | 0x30 } else { x }).collect();
    let mut floats = random(4 * 128, |rng| rng.random_range(-1.0..1.0f32) * 2f32.powi(rng.random_range(-10..14)));
    floats[..8].copy_from_slice(&[0.0, -0.0, 464.0, -465.0, 1.0625, 1.1875, 1.0 / 1024.0, 3.0 / 1024.0]);
    let input: Vec<u32> = bytemuck::pod_collect_to_vec(&[&bytes[..], bytemuck::cast_slice(&floats)].concat());
    let number = |bits: u8| F8E4M3::from_bits(bits).to_f32();
    Case::new(&conformance::e4m3::KERNEL, 1, &input, |thread| {
        let (own, odd) = (&floats[4 * thread..][..4], thread % 2 == 1);
        let terms = |m: usize, [from, row, to, count]: [usize; 4]| {
            let (left, right) = (&bytes[128 * (thread / 32 * 16 + m) + from..], &bytes[128 * row + to..]);
            left.iter().zip(right).take(count).map(|(&a, &b)| number(a) * number(b))
        };
        let exact = |j: usize| fragment(thread % 32, |m, n, _| Near(terms(m, [0, 32 + 8 * j + n, 0, 64]).sum(), 0.0));
        let cut = |j: usize| {
            fragment(thread % 32, |m, n, i| {
                let terms = || terms(m, [64, 8 * j + n, 96, 32]).chain([own[i]]);
                let (sum, largest) = (terms().sum::<f32>(), terms().fold(0f32, |largest, x| largest.max(x.abs())));
                Cut(sum, (33.0 * largest + sum.abs()) / 8192.0)
            })
        };
        let half = |x: f32| if x.is_nan() { 0x7fff } else { f16::from_f32(x).to_bits() };
        let [low, high] = [thread, thread + 128].map(|bits| number(bits as u8));
        let [a, b] = [0, 8].map(|row| &bytes[128 * (thread / 32 * 16 + thread % 32 / 4 + row) + 64 + thread % 4 * 4..]);
        let words = [
            [
                u32::from_le_bytes(from_fn(|i| F8E4M3::from_f32(own[i]).to_bits())),
                pair(half(low), half(high)),
                pair(half(256.0 * low), half(high / 4.0)),
                u32::from_le_bytes([a[0], b[1], a[2], b[3]]),
            ],
            if odd { [input[2 * thread], input[2 * thread + 1], 0, 0] } else { [0; 4] },
            from_fn(|i| if odd { input[i] } else { 0 }),
        ];
        (0..3).map(exact).chain((0..2).map(cut)).chain(words.map(|record| record.map(Bits))).collect()
    })
}

/// Draws a 16-bit element.
type Draw = fn(&mut StdRng) -> u16;

/// Inputs whose sums lose bits. Each is read as f16, as bf16 and, in pairs, as tf32.
const INEXACT: [(&str, Draw); 5] = [
    ("close_exponents", |rng| 0x3c00 | rng.random::<u16>() & 0x83ff),
    ("spread_exponents", |rng| rng.random_range(0x2c00..0x4c00) | rng.random::<u16>() & 0x8000),
    // The kernels' accumulators, of 1 to 4, are far larger than these products.
    ("large_accumulator", |rng| rng.random_range(0..0x3c00) | rng.random::<u16>() & 0x8000),
    // Zeros, subnormal f16 numbers, and bf16 products about the least that f32 holds.
    ("tiny", |rng| {
        [0, rng.random_range(0..0x800), rng.random_range(0x1900..0x2000)][rng.random_range(0..3)]
            | rng.random::<u16>() & 0x8000
    }),
    // Overflows, infinities and NaNs.
    ("any_bits", |rng| match rng.random_range(0..128) {
        0 => 0x7c00,
        1 => 0xff80,
        2..48 => 0,
        _ => rng.random(),
    }),
];

/// Runs `case` on other inputs, and demands the emulator's very bits of the GPU.
fn sums_match(mut case: Case, draw: Draw, device: &Device) -> Result<()> {
    const ROUNDS: usize = 32;
    let (inputs, words) = (random(ROUNDS * 2 * case.input.len(), draw), 4 * case.threads[0].len());
    let (mut count, mut wrong) = (0, BTreeMap::<_, Vec<String>>::new());
    for (round, input) in inputs.chunks(inputs.len() / ROUNDS).enumerate() {
        case.input = bytemuck::pod_collect_to_vec(input);
        let (got, emulated) = (case.run(device)?, case.run(&Device::emulator())?);
        count += got.len();
        for (i, (got, emulated)) in got.into_iter().zip(emulated).enumerate().filter(|(_, (a, b))| a != b) {
            let example =
                format!("round {round}, thread {}, word {}: {got:#010x}, emulated {emulated:#010x}", i / words, i % 4);
            wrong.entry((i / words / 128, i % words / 4)).or_default().push(example);
        }
    }
    let differing: usize = wrong.values().map(Vec::len).sum();
    let line = |((group, record), examples): (_, Vec<String>)| {
        format!(
            "warpgroup {group}, record {record}: {} differ; {}",
            examples.len(),
            examples[..examples.len().min(3)].join("; ")
        )
    };
    ensure!(
        differing == 0,
        "{differing} of {count} words differ\n{}",
        wrong.into_iter().map(line).collect::<Vec<_>>().join("\n")
    );
    Ok(())
}

fn main() -> ExitCode {
    let mut suite = Suite::new();
    for case in [scalar(), warp(), memory(), mma(), tma(), wgmma(), e4m3(), bulk()] {
        suite.add(case.kernel.name, move |device| case.check(device));
    }
    for (instruction, case) in [("mma", mma as fn() -> Case), ("wgmma", wgmma)] {
        for (inputs, draw) in INEXACT {
            let name = format!("sums_are_bit_exact::{instruction}::{inputs}");
            suite.add_hopper(&name, move |device| sums_match(case(), draw, device));
        }
    }
    suite.run()
}
