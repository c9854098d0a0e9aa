//! Where everything is in the kernel's shared memory.

use crate::arch;
use crate::schedule::queue;
use crate::tile::{Extent, Operand, Pipeline, Shared, Warpgroup};
use crate::wide::jobs::{Job, Partials};
use crate::wide::scorer::P;
use crate::wide::{Config, Extra, Queries};
use crate::work::{SharedRows, WorkTile};
use core::marker::PhantomData;

/// A block of keys or of values.
pub type Whole<C> = Shared<<C as Config>::Element, <C as Config>::Keys, <C as Config>::Dim>;
/// The columns of it that one warpgroup of values takes.
pub type Half<C> = Shared<<C as Config>::Element, <C as Config>::Keys, <C as Config>::Columns>;
pub type ExtraColumns<C> = Shared<<C as Config>::Element, <C as Config>::Keys, Extra>;

/// The named barriers of the warpgroup of scores, and from the next on those of the others.
pub const SCORES_BARRIER: u32 = Warpgroup::FIRST_FREE_BARRIER;

/// The pipelines of a CTA. A block comes in two *parts*: its keys and its values. In MLA they are the first half of
/// the latent, and the second half with the further columns.
pub struct Layout<C>(PhantomData<C>);

impl<C: Config> Layout<C> {
    const STAGES: u32 = C::SHAPE.stages;
    const PART_BYTES: [u32; 2] = match C::SHAPE.is_mla {
        true => [Half::<C>::BYTES, Half::<C>::BYTES + ExtraColumns::<C>::BYTES],
        false => [Whole::<C>::BYTES; 2],
    };
    const STAGE_BYTES: u32 = Self::PART_BYTES[0] + Self::PART_BYTES[1];
    /// A tile and its [`Partials`].
    const JOB_BYTES: u32 = WorkTile::BYTES + 16;

    const QUERIES: u32 = Self::STAGES * Self::STAGE_BYTES;
    const MESSAGE: u32 = Self::QUERIES + Queries::<C>::BYTES;
    const JOBS: u32 = Self::MESSAGE + Message::<C>::BYTES;
    const COPIES: u32 = Self::JOBS + queue::SLOTS * Self::JOB_BYTES;
    const PART_BARRIERS: u32 = Self::COPIES + 4 * WorkTile::BYTES;
    const MESSAGE_BARRIERS: u32 = Self::PART_BARRIERS + 2 * Pipeline::barrier_bytes(Self::STAGES);
    const JOB_BARRIERS: u32 = Self::MESSAGE_BARRIERS + Pipeline::barrier_bytes(1);
    pub const BYTES: u32 = Self::JOB_BARRIERS + Pipeline::barrier_bytes(queue::SLOTS);

    /// Sets up the barriers, which count lanes.
    ///
    /// # Safety
    /// Every thread calls it first, and then the CTA synchronises.
    #[inline]
    pub unsafe fn init() {
        let of_values = C::SHAPE.column_groups() * Warpgroup::THREADS;
        if arch::thread_idx() == 0 {
            Self::part(0).init(64, Warpgroup::THREADS);
            Self::part(1).init(64, if C::SHAPE.is_mla { Warpgroup::THREADS } else { of_values });
            Self::messages().init(Warpgroup::THREADS, of_values);
            Self::jobs().init(32, Warpgroup::THREADS + of_values);
        }
    }

    #[inline]
    pub fn part(index: u32) -> Pipeline {
        Self::part_from(index, 0)
    }

    #[inline]
    pub fn part_bytes(index: u32) -> u32 {
        if index == 0 { Self::PART_BYTES[0] } else { Self::PART_BYTES[1] }
    }

    /// The stages of a warpgroup's columns of the values.
    #[inline]
    pub fn values(group: u32) -> Pipeline {
        if C::SHAPE.is_mla { Self::part(group) } else { Self::part_from(1, group * Half::<C>::BYTES) }
    }

    #[inline]
    fn part_from(index: u32, offset: u32) -> Pipeline {
        let barriers = Self::PART_BARRIERS + index * Pipeline::barrier_bytes(Self::STAGES);
        Pipeline::at(index * Self::PART_BYTES[0] + offset, Self::STAGE_BYTES, Self::STAGES, barriers)
    }

    #[inline]
    pub fn queries() -> Queries<C> {
        Queries::at(arch::shared_base() + Self::QUERIES)
    }

    /// Where a loading warp keeps its tile.
    #[inline]
    pub fn own_copy(warp: u32) -> SharedRows {
        SharedRows { address: arch::shared_base() + Self::COPIES + warp * WorkTile::BYTES, first: 0 }
    }

    #[inline]
    pub fn messages() -> Pipeline {
        Pipeline::at(Self::MESSAGE, 0, 1, Self::MESSAGE_BARRIERS)
    }

    #[inline]
    pub fn jobs() -> Pipeline {
        Pipeline::at(Self::JOBS, Self::JOB_BYTES, queue::SLOTS, Self::JOB_BARRIERS)
    }
}

/// Writes a job to a slot of the queue, or that there are no more.
///
/// # Safety
/// Nothing else is using the slot.
#[inline]
pub unsafe fn store_job(slot: u32, job: Option<&Job>) {
    let Some(Job { tile, blocks, partials }) = job else { return arch::store_shared_x4(slot, [0; 4]) };
    tile.store(slot, blocks.words(), [0; 2]);
    arch::store_shared_x4(slot + WorkTile::BYTES, [partials.0 as u32, (partials.0 >> 32) as u32, 0, 0]);
}

/// # Safety
/// The slot holds a job.
#[inline]
pub unsafe fn load_partials(slot: u32) -> Partials {
    let [low, high] = arch::load_shared_x2(slot + WorkTile::BYTES).map(|word| crate::tile::uniform(word));
    Partials(u64::from(high) << 32 | u64::from(low))
}

/// What a thread of scores passes to the threads of values that hold the same rows: four words, and a block's P.
/// Every method needs the message's stage to be this thread's to use.
#[derive(Clone, Copy)]
pub struct Message<C>(u32, PhantomData<C>);

impl<C: Config> Message<C> {
    const ROW_BYTES: u32 = 16 * Warpgroup::THREADS;
    const BYTES: u32 = (1 + C::Keys::N as u32 / 16) * Self::ROW_BYTES;

    /// That of a `thread` of the warpgroup.
    #[inline]
    pub fn at(stage: u32, thread: u32) -> Self {
        Self(stage + 16 * (thread % Warpgroup::THREADS), PhantomData)
    }

    #[inline]
    pub unsafe fn set_words(&self, factors: [f32; 2], [a, b]: [u32; 2]) {
        arch::store_shared_x4(self.0, [factors[0].to_bits(), factors[1].to_bits(), a, b]);
    }

    #[inline]
    pub unsafe fn words(&self) -> ([f32; 2], [u32; 2]) {
        let [upper, lower, a, b] = arch::load_shared_x4(self.0);
        ([upper, lower].map(f32::from_bits), [a, b])
    }

    #[inline]
    pub unsafe fn set_p(&self, p: &P<C>) {
        for step in 0..P::<C>::STEPS {
            arch::store_shared_x4(self.0 + (1 + step as u32) * Self::ROW_BYTES, p.step(step));
        }
    }

    #[inline]
    pub unsafe fn p(&self) -> P<C> {
        Operand::from_steps(|step| self.step_of_p(step as u32))
    }

    #[inline]
    pub unsafe fn step_of_p(&self, step: u32) -> [u32; 4] {
        arch::load_shared_x4(self.0 + (1 + step) * Self::ROW_BYTES)
    }
}
