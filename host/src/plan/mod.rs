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
mod route;
mod schedule;
mod splits;
mod tiles;
mod transpose;
mod wide;

pub use backward::BackwardPlan;
pub use overrides::{DqMethod, Overrides};
pub use tiles::REDONE_WORD;

use crate::problem::{Limits, Problem};
use crate::{Arch, Error, Result, Softmax};
use append::Append;
use decode::Decode;
use ferroflash_kernels::variants::{Family, ForwardKernel, Kernel, MaxPolicy, RowSum};
use masks::Masks;
use route::Route;
use tiles::Tiles;
use wide::WideTiles;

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
    Main(Main),
    Decode(Decode),
    /// Each sequence goes to one of them, by its number of queries.
    Both(Main, Decode),
}

/// The launch that takes whole tiles.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "planning must not allocate")]
enum Main {
    Narrow(Tiles),
    Wide(WideTiles),
}

impl Main {
    /// Plans the sequences that have at least so many queries.
    fn new(problem: &Problem, limits: &Limits, family: Family, fewest_queries: u32) -> Result<Self> {
        match problem.is_wide() {
            true => WideTiles::new(problem, limits, family, fewest_queries).map(Self::Wide),
            false => Tiles::new(problem, limits, family, fewest_queries).map(Self::Narrow),
        }
    }

    fn workspace_bytes(&self) -> u64 {
        match self {
            Self::Narrow(tiles) => tiles.workspace_bytes(),
            Self::Wide(tiles) => tiles.workspace_bytes(),
        }
    }
}

/// Picks the kernels, tiles, shared-memory sizes and grids.
pub(crate) fn plan(problem: &Problem, limits: &Limits) -> Result<Plan> {
    let limits = &limits.left_to(&problem.options)?;
    let family = kernel::family(problem, limits)?;
    let work = match route::route(problem, limits, family)? {
        Route::None => Work::Main(Main::new(problem, limits, family, 0)?),
        Route::All => Work::Decode(Decode::new(problem, limits, family, u32::MAX)?),
        Route::UpTo(queries) => {
            Work::Both(Main::new(problem, limits, family, queries + 1)?, Decode::new(problem, limits, family, queries)?)
        }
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
        self.first().0.name
    }

    /// The kernel's family; never `Auto`.
    pub fn arch(&self) -> Arch {
        Arch::of(self.first().0.family)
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
        self.first().1
    }

    /// The shared memory of a CTA. Not a stable interface.
    #[doc(hidden)]
    pub fn shared_bytes(&self) -> usize {
        self.first().0.shared_bytes as usize
    }

    /// The device memory that the call needs beyond its tensors.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_parts().iter().sum::<u64>() as usize
    }

    pub(crate) fn forward(&self) -> Option<&'static ForwardKernel> {
        self.tiles().map(|tiles| tiles.forward)
    }

    /// The bytes of the main kernel's counters and its transposed values, lists or splits, of the rotated queries, of the
    /// masks, and of decoding's lists and partial results, in their order. Each is a multiple of 16.
    fn workspace_parts(&self) -> [u64; 4] {
        let append = self.append.map(|append| append.workspace_bytes);
        [
            self.main().map(Main::workspace_bytes),
            append,
            Some(self.masks.bytes()),
            self.decode().map(Decode::workspace_bytes),
        ]
        .map(Option::unwrap_or_default)
    }

    /// The kernel that the methods describe, with the queries and the keys in one step of a CTA.
    fn first(&self) -> (&'static Kernel, (usize, usize)) {
        match &self.work {
            Work::Main(main) | Work::Both(main, _) => match main {
                Main::Narrow(Tiles { forward, .. }) => {
                    (&forward.kernel, (forward.variant.queries(), forward.variant.keys))
                }
                Main::Wide(WideTiles { kernel: wide, .. }) => (&wide.kernel, (wide.shape.rows(), wide.shape.keys)),
            },
            Work::Decode(Decode { kernel, .. }) => (kernel.entry(), (kernel.rows(), kernel.keys())),
        }
    }

    fn main(&self) -> Option<&Main> {
        match &self.work {
            Work::Main(main) | Work::Both(main, _) => Some(main),
            Work::Decode(_) => None,
        }
    }

    fn tiles(&self) -> Option<&Tiles> {
        if let Some(Main::Narrow(tiles)) = self.main() { Some(tiles) } else { None }
    }

    fn decode(&self) -> Option<&Decode> {
        match &self.work {
            Work::Decode(decode) | Work::Both(_, decode) => Some(decode),
            Work::Main(_) => None,
        }
    }
}
