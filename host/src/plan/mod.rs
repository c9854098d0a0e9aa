//! The planner: from a problem and a device's limits to kernels and their launches, without touching the device.

mod append;
mod backward;
mod bias;
mod decode;
mod kernel;
mod launch;
mod lists;
pub(crate) mod map;
mod maps;
mod masks;
mod overrides;
mod schedule;
mod tiles;
mod transpose;

pub use backward::BackwardPlan;
pub use overrides::{DqMethod, Overrides};

use crate::problem::{Limits, Problem};
use crate::{Arch, Error, Result, Softmax};
use append::Append;
use decode::Decode;
use ferroflash_kernels::variants::{ForwardKernel, Kernel, MaxPolicy, RowSum};
use masks::Masks;
use tiles::Tiles;

/// How a call will run. Where it takes both the main kernel and the one for decoding, the methods describe the first.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    append: Option<Append>,
    masks: Masks,
    work: Work,
}

/// Which kernels attend.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "planning must not allocate")]
enum Work {
    Tiles(Tiles),
    Decode(Decode),
    /// Each sequence goes to one of them, by its number of queries.
    Both(Tiles, Decode),
}

/// Picks the kernels, tiles, shared-memory sizes and grids.
pub(crate) fn plan(problem: &Problem, limits: &Limits) -> Result<Plan> {
    let limits = &limits.left_to(&problem.options)?;
    let family = kernel::family(problem, limits)?;
    let work = match decode::route(problem, limits)? {
        decode::Route::None => Work::Tiles(Tiles::new(problem, limits, family, 0)?),
        decode::Route::All => Work::Decode(Decode::new(problem, limits, family, u32::MAX)?),
        decode::Route::UpTo(queries) => Work::Both(
            Tiles::new(problem, limits, family, queries + 1)?,
            Decode::new(problem, limits, family, queries)?,
        ),
    };
    let plan = Plan { append: Append::new(problem)?, masks: Masks::new(problem)?, work };
    match plan.workspace_parts().iter().try_fold(0u64, |sum, &bytes| sum.checked_add(bytes)) {
        Some(bytes) if bytes <= isize::MAX as u64 => Ok(plan),
        _ => Err(Error::unsupported("a workspace of", "2^63 bytes or more", "smaller problems")),
    }
}

impl Plan {
    /// The kernel's name, as a profiler shows it. Names may change between releases.
    pub fn kernel(&self) -> &'static str {
        self.main().name
    }

    /// The kernel's family; never `Auto`.
    pub fn arch(&self) -> Arch {
        Arch::of(self.main().family)
    }

    /// The kernel's softmax mode; never `Auto`.
    pub fn softmax(&self) -> Softmax {
        match self.forward().map(|forward| (forward.variant.max, forward.variant.row_sum)) {
            Some((MaxPolicy::Group, _) | (MaxPolicy::Exact, RowSum::Product | RowSum::Widened)) => Softmax::TensorFull,
            Some((_, RowSum::Vector)) | None => Softmax::Vector,
            Some(_) => Softmax::Tensor,
        }
    }

    /// The queries and the keys in one step of a CTA. Not a stable interface.
    #[doc(hidden)]
    pub fn tile(&self) -> (usize, usize) {
        match &self.work {
            Work::Tiles(tiles) | Work::Both(tiles, _) => (tiles.forward.variant.queries(), tiles.forward.variant.keys),
            Work::Decode(decode) => (ferroflash_kernels::decode::ROWS as usize, decode.kernel.keys),
        }
    }

    /// The shared memory of a CTA. Not a stable interface.
    #[doc(hidden)]
    pub fn shared_bytes(&self) -> usize {
        self.main().shared_bytes as usize
    }

    /// The device memory that the call needs beyond its tensors.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_parts().iter().sum::<u64>() as usize
    }

    pub(crate) fn forward(&self) -> Option<&'static ForwardKernel> {
        self.tiles().map(|tiles| tiles.forward)
    }

    /// The bytes of the main kernel's counters and transposed values or lists, of the rotated queries, of the masks,
    /// and of decoding's lists and partial results, in their order. Each is a multiple of 16.
    fn workspace_parts(&self) -> [u64; 4] {
        let (tiles, append) =
            (self.tiles().map(Tiles::workspace_bytes), self.append.map(|append| append.workspace_bytes));
        [tiles, append, Some(self.masks.bytes()), self.decode().map(Decode::workspace_bytes)]
            .map(Option::unwrap_or_default)
    }

    fn main(&self) -> &'static Kernel {
        match &self.work {
            Work::Tiles(tiles) | Work::Both(tiles, _) => &tiles.forward.kernel,
            Work::Decode(decode) => &decode.kernel.kernel,
        }
    }

    fn tiles(&self) -> Option<&Tiles> {
        match &self.work {
            Work::Tiles(tiles) | Work::Both(tiles, _) => Some(tiles),
            Work::Decode(_) => None,
        }
    }

    fn decode(&self) -> Option<&Decode> {
        match &self.work {
            Work::Decode(decode) | Work::Both(_, decode) => Some(decode),
            Work::Tiles(_) => None,
        }
    }
}
