//! Which kernel runs a problem.

use super::schedule::{count_tiles, is_paged, is_uneven};
use super::{launch, splits};
use crate::problem::{Limits, Problem};
use crate::{Arch, DType, Error, Result, Softmax};
use ferroflash_kernels::arch::Format;
use ferroflash_kernels::params::Window;
use ferroflash_kernels::variants::{self, Family, ForwardKernel, Kernel, Masking, Role, Variant};

/// The driver keeps this much of a multiprocessor's shared memory for each CTA.
const RESERVED_BYTES: u32 = 1024;
/// From this length on, larger tiles gain more than they waste under a causal mask.
const LONG: usize = 4096;
/// Below so many keys a tile's start and end take too much of its time for larger tiles to gain.
const FEWEST_FOR_LARGE_TILES: usize = 384;
/// What a tile's start and end cost, in keys.
const TILE_OVERHEAD: usize = 160;
/// Below this length, smaller tiles waste enough less to win even in e4m3. At head dim 64 it is half as much.
const SHORT: usize = 2048;
/// Up to so many keys for the mean query, two CTAs that take one step at a time beat one that overlaps its steps.
const FEW_KEYS: usize = 640;
/// The same for the longest tile, where each has a multiprocessor to itself.
const FEW_KEYS_IN_ONE_WAVE: usize = 448;
/// A block's fixed cost in that loop, in keys.
const BLOCK_OVERHEAD: usize = 24;
/// TMA keeps up with boxes of so many keys.
const FEWEST_BOX_KEYS: usize = 8;

pub(super) fn choose(problem: &Problem, limits: &Limits, family: Family) -> Result<&'static ForwardKernel> {
    let Problem { sizes, options, .. } = problem;
    if let (Some(_), mode @ (Softmax::Tensor | Softmax::TensorFull)) = (problem.dropout, options.softmax) {
        return Err(Error::unsupported("dropout with softmax", mode, "auto, vector"));
    }
    if sizes.dtype == DType::E4m3 && family != Family::Sm90 {
        return Err(Error::unsupported(
            "e4m3 queries on",
            "sm80",
            "sm90; f16 or bf16 queries over e4m3 keys on any GPU",
        ));
    }
    if sizes.dtype == DType::E4m3 && options.softmax == Softmax::TensorFull {
        return Err(Error::unsupported("e4m3 queries with softmax", options.softmax, "auto, vector, tensor"));
    }
    let masking = problem.masking();
    if masking.is_custom() && sizes.dtype == DType::E4m3 {
        return Err(Error::unsupported("a mask or a bias with queries of", "e4m3", "f16, bf16; the keys may be e4m3"));
    }
    if masking.is_custom() && options.softmax == Softmax::TensorFull {
        return Err(Error::unsupported("a mask or a bias with softmax", options.softmax, "auto, vector, tensor"));
    }
    let mut able = variants::forward().filter(|forward| {
        forward.format == format(sizes.dtype)
            && forward.variant.head_dim >= sizes.head_dim
            && forward.variant.value_dim >= sizes.value_dim
            && suits(forward.variant.masking, problem)
            && (forward.variant.drops == problem.dropout.is_some() || forward.variant.drops && masking.is_custom())
            && (forward.variant.reads_pages || !is_paged(problem))
            && (forward.variant.gathers || sizes.kv_dtype == sizes.dtype)
            && forward.kernel.shared_bytes <= limits.shared_bytes_per_block
    });
    if let Some(name) = options.overrides.kernel {
        let runs = |kernel: Family| kernel == family || options.arch == Arch::Auto && kernel == Family::Sm80;
        return able
            .find(|forward| forward.kernel.name == name && runs(forward.kernel.family))
            .ok_or_else(|| Error::unsupported("the name", name, "one that suits the problem and the device"));
    }
    able.filter(|forward| forward.kernel.family == family && serves(forward, problem, limits))
        .min_by_key(|forward| {
            let width = forward.variant.head_dim + forward.variant.value_dim;
            (
                forward.variant.gathers != wants_gathering(problem),
                forward.role != Role::Split,
                width,
                (forward.variant.masking, forward.variant.drops),
                resident_ctas(&forward.kernel, limits) < forward.kernel.min_blocks,
                !matches!(forward.role, Role::Long | Role::Short | Role::FewKeys),
                if forward.role == Role::FewKeys { cost_of_blocks(problem, forward.variant.keys) } else { 0 },
                forward.role != Role::Auto,
            )
        })
        .ok_or_else(|| too_little_shared_memory(limits))
}

/// TMA does not widen e4m3, and is slow with the small boxes that some pages need.
pub(super) fn wants_gathering(problem @ Problem { sizes, .. }: &Problem) -> bool {
    sizes.kv_dtype != sizes.dtype || is_paged(problem) && !sizes.kv_extents[1].is_multiple_of(FEWEST_BOX_KEYS)
}

/// Whether a main kernel can take 16-bit queries over e4m3 keys.
pub(super) fn can_widen(problem: &Problem, family: Family) -> bool {
    family == Family::Sm90 && problem.options.softmax == Softmax::Auto && !problem.masking().has_bias()
}

/// Whether a kernel with this `masking` can serve a problem, and is not one for custom masks where there is none.
pub(super) fn suits(masking: Masking, problem: &Problem) -> bool {
    masking >= problem.masking() && masking.is_custom() == problem.masking().is_custom()
}

pub(super) fn too_little_shared_memory(limits: &Limits) -> Error {
    Error::unsupported("shared memory of", limits.shared_bytes_per_block, "99 KiB a block or more")
}

pub(super) fn format(dtype: DType) -> Format {
    match dtype {
        DType::F16 => Format::F16,
        DType::E4m3 => Format::E4m3,
        _ => Format::Bf16,
    }
}

/// wgmma exists on compute capability 9.0 alone; the driver compiles the sm_80 kernels for every other GPU.
pub(super) fn family(problem: &Problem, limits: &Limits) -> Result<Family> {
    let capability @ (major, minor) = limits.compute_capability;
    match problem.options.arch {
        _ if major < 8 => {
            Err(Error::unsupported("compute capability", format_args!("{major}.{minor}"), "8.0 or later"))
        }
        Arch::Auto | Arch::Sm90 if capability == (9, 0) => Ok(Family::Sm90),
        Arch::Auto | Arch::Sm80 => Ok(Family::Sm80),
        Arch::Sm90 => {
            Err(Error::unsupported("arch", format_args!("sm90 on compute capability {major}.{minor}"), "auto, sm80"))
        }
    }
}

/// How often the device is filled by tiles of so many `rows`.
fn waves(problem: &Problem, limits: &Limits, rows: usize) -> u128 {
    count_tiles(problem, rows, 0).div_ceil(limits.multiprocessors.max(1).into())
}

/// Whether a `large` variant's tiles of 192 rows beat those of 128. For each key, they take as long as 160 rows of the
/// smaller ones at head dim 64, and as 170 at 96.
fn is_long(problem @ Problem { sizes, options, .. }: &Problem, limits: &Limits, large: &Variant) -> bool {
    // Only blocks of as many keys give the same bits.
    if !is_dense(problem) || options.window.0.is_some() || options.batch_invariant && large.keys != 128 {
        return false;
    }
    let (is_narrow, is_stepwise) = (large.head_dim <= 64, large.head_dim <= 64 && has_few_keys(problem, limits));
    let cost = |rows, weight: u128, keys| {
        waves(problem, limits, rows) * weight * (sizes.seqlen_k.next_multiple_of(keys) + TILE_OVERHEAD) as u128
    };
    let saves_time =
        cost(192, if is_narrow { 160 } else { 170 }, large.keys) < cost(128, 128, if is_stepwise { 64 } else { 128 });
    if !is_uneven(problem) {
        return saves_time && sizes.seqlen_k >= FEWEST_FOR_LARGE_TILES;
    }
    // In a few waves, the short tiles at the end decide.
    let is_crowded = is_narrow && sizes.seqlen_k > 2 * FEW_KEYS && waves(problem, limits, 192) > 2;
    sizes.seqlen_q.min(sizes.seqlen_k) >= LONG || saves_time && is_crowded
}

/// At head dim 64 the smaller tiles win only where a mask adds to the waste.
fn is_short(problem @ Problem { sizes, .. }: &Problem) -> bool {
    let length = sizes.seqlen_q.max(sizes.seqlen_k);
    let is_narrow = sizes.head_dim.max(sizes.value_dim) <= 64;
    is_dense(problem) && if is_narrow { is_uneven(problem) && length < SHORT / 2 } else { length < SHORT }
}

/// Whether a tile's start and end weigh more than overlapping its products gains.
fn has_few_keys(problem: &Problem, limits: &Limits) -> bool {
    let (sizes, Window { left, right }) = (&problem.sizes, launch::window(problem));
    // Two CTAs for each multiprocessor would spread over those of the margin too.
    if problem.options.sm_margin > 0 || problem.options.batch_invariant {
        return false;
    }
    let seen = match (problem.offsets.is_some(), problem.cache.is_some()) {
        // A packed sequence's bits must not depend on the others, so the lengths have no say. Encoders mostly pack
        // short sequences, and causal models long ones.
        (true, false) if right != 0 || sizes.head_dim.max(sizes.value_dim) <= 32 => return true,
        (true, false) => usize::MAX,
        (false, false) if waves(problem, limits, 128) == 1 => {
            return sizes.seqlen_k.min(left as usize + right as usize) <= FEW_KEYS_IN_ONE_WAVE;
        }
        (false, _) if right == 0 => sizes.seqlen_k - sizes.seqlen_q.min(sizes.seqlen_k) / 2,
        _ => sizes.seqlen_k,
    };
    seen.min(left as usize + right as usize) <= FEW_KEYS
}

/// What a tile's blocks of so many `keys` cost, in keys. If tiles differ in length, the smallest blocks waste least.
fn cost_of_blocks(problem: &Problem, keys: usize) -> usize {
    if is_uneven(problem) { keys } else { problem.sizes.seqlen_k.div_ceil(keys) * (keys + BLOCK_OVERHEAD) }
}

fn is_dense(problem: &Problem) -> bool {
    problem.offsets.is_none() && problem.cache.is_none()
}

fn serves(&ForwardKernel { role, variant, .. }: &ForwardKernel, problem: &Problem, limits: &Limits) -> bool {
    match problem.options.softmax {
        Softmax::Auto if problem.dropout.is_some() => matches!(role, Role::Auto | Role::Vector),
        Softmax::Auto if role == Role::Long => is_long(problem, limits, &variant),
        Softmax::Auto if role == Role::Short => is_short(problem),
        Softmax::Auto if role == Role::FewKeys => has_few_keys(problem, limits),
        Softmax::Auto if role == Role::Split => splits::pay(problem, limits),
        Softmax::Auto => matches!(role, Role::Auto | Role::Tensor),
        Softmax::Vector => role == Role::Vector,
        Softmax::Tensor => role == Role::Tensor,
        Softmax::TensorFull => role == Role::TensorFull,
    }
}

/// The most CTAs in a grid of whole tiles. Hopper's are persistent, and each takes many.
pub(super) fn max_grid(kernel: &Kernel, limits: &Limits) -> u32 {
    if kernel.family == Family::Sm90 { limits.multiprocessors.max(1) * resident_ctas(kernel, limits) } else { u32::MAX }
}

/// The CTAs that a multiprocessor holds, up to as many as the kernel was tuned for.
pub(super) fn resident_ctas(kernel: &Kernel, limits: &Limits) -> u32 {
    (limits.shared_bytes_per_multiprocessor / (kernel.shared_bytes + RESERVED_BYTES)).clamp(1, kernel.min_blocks)
}

/// The keys in a TMA box: the most that divide both a block of so many `keys` and a page.
pub(super) fn box_keys(problem: &Problem, keys: usize) -> u32 {
    (if is_paged(problem) { common_divisor(keys, problem.sizes.kv_extents[1]) } else { keys }) as u32
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}
