//! Products that four warps compute together on Hopper's tensor cores, each warp holding 16 of the 64 rows.

use super::{Accumulator, Extent, N, Operand, Shared, Storage, any};
use crate::arch;

/// Registers that a wgmma writes.
pub trait Product {
    /// Calls [`arch::pin`] on each.
    fn pin(&mut self);
}

impl<W: Extent> Product for Accumulator<W> {
    #[inline]
    fn pin(&mut self) {
        for j in 0..W::N / 8 {
            for i in 0..4 {
                arch::pin(&mut self.fragments_mut()[j][i]);
            }
        }
    }
}

/// A product that is being computed. Only waiting gives its registers back.
#[must_use]
pub struct InFlight<T> {
    product: T,
    ticket: u32,
}

impl<T: Product> InFlight<T> {
    /// Starts the wgmmas that `issue` applies to `product`, as one group.
    ///
    /// # Safety
    /// The whole warpgroup calls it, converged, and the operands stay unchanged until [`Self::wait`].
    #[inline]
    pub unsafe fn start(mut product: T, issue: impl FnOnce(&mut T)) -> Self {
        arch::wgmma_fence();
        issue(&mut product);
        Self { product, ticket: arch::wgmma_commit() }
    }

    /// Waits for the product, but not for the `LATER` ones that were started after it.
    ///
    /// # Safety
    /// The whole warpgroup calls it, converged, and at least `LATER` products were started since.
    #[inline]
    pub unsafe fn wait<const LATER: u32>(mut self) -> T {
        arch::wgmma_wait::<LATER>();
        arch::wgmma_claim(self.ticket);
        self.product.pin();
        self.product
    }
}

/// One of a CTA's consumer warpgroups. All four warps call each method together, converged.
#[derive(Clone, Copy)]
pub struct Warpgroup {
    pub index: u32,
    count: u32,
    has_ping_pong: bool,
}

/// The first named barrier of each kind; there is one for each of up to four warpgroups.
const PING_PONG_BARRIER: u32 = 1;
const VOTE_BARRIER: u32 = 5;

impl Warpgroup {
    pub const THREADS: u32 = 128;
    /// The first named barrier that warpgroups leave to others.
    pub const FIRST_FREE_BARRIER: u32 = VOTE_BARRIER + 4;

    /// Warpgroup `index` of `count`. With ping-pong they take turns, so that one's products run while the others do
    /// vector work.
    ///
    /// # Safety
    /// Each of the warpgroups calls it once, converged, and they all take the same number of turns.
    #[inline]
    pub unsafe fn join(index: u32, count: u32, has_ping_pong: bool) -> Self {
        let group = Self { index, count, has_ping_pong };
        if index == count - 1 {
            group.pass_turn();
        }
        group
    }

    /// Starts products when it is this warpgroup's turn on the tensor cores.
    ///
    /// # Safety
    /// As [`Self::join`].
    #[inline(always)]
    pub unsafe fn ping_pong<T>(&self, start: impl FnOnce() -> T) -> T {
        if self.has_ping_pong {
            arch::barrier_sync(PING_PONG_BARRIER + self.index, 2 * Self::THREADS);
        }
        let started = start();
        self.pass_turn();
        started
    }

    #[inline]
    unsafe fn pass_turn(&self) {
        if self.has_ping_pong {
            let next = if self.index + 1 == self.count { 0 } else { self.index + 1 };
            arch::barrier_arrive(PING_PONG_BARRIER + next, 2 * Self::THREADS);
        }
    }

    /// Whether `vote` holds in any thread of the warpgroup.
    ///
    /// # Safety
    /// The whole warpgroup calls it, converged.
    #[inline]
    pub unsafe fn any(&self, vote: bool) -> bool {
        // The second vote changes nothing, but tells ptxas that the lanes agree.
        any(arch::barrier_any(VOTE_BARRIER + self.index, Self::THREADS, vote))
    }
}

/// A right operand of `K` rows by `W` columns in shared memory.
pub trait Right<E, K, W>: Copy {
    /// Adds the product of `a` with the `step`th rows to `d`.
    ///
    /// # Safety
    /// It is called under the contract of [`InFlight::start`], from its `issue`.
    unsafe fn add_step(self, d: &mut [[f32; 4]], a: [u32; 4], step: usize);
}

/// In 16 bits only.
impl<E: Storage, K: Extent, W: Extent> Right<E, K, W> for Shared<E, K, W> {
    #[inline]
    unsafe fn add_step(self, d: &mut [[f32; 4]], a: [u32; 4], step: usize) {
        arch::wgmma_registers::<true>(E::FORMAT, d, a, self.across_rows(step), true);
    }
}

/// A tile that is taken at most 128 columns at a time. ptxas allows no wider instruction in a CTA of 512 threads.
#[derive(Clone, Copy)]
pub struct InHalves<T>(pub T);

impl<E: Storage, K: Extent, W: Extent> Right<E, K, W> for InHalves<Shared<E, K, W>> {
    #[inline]
    unsafe fn add_step(self, d: &mut [[f32; 4]], a: [u32; 4], step: usize) {
        let (left, right) = d.split_at_mut(if W::N > 128 { 16 } else { d.len() });
        self.0.add_step(left, a, step);
        if !right.is_empty() {
            self.0.columns::<W>(128).add_step(right, a, step);
        }
    }
}

/// The transpose of a tile.
#[derive(Clone, Copy)]
pub struct Transposed<T>(pub T);

impl<E: Storage, K: Extent, W: Extent> Right<E, K, W> for Transposed<Shared<E, W, K>> {
    #[inline]
    unsafe fn add_step(self, d: &mut [[f32; 4]], a: [u32; 4], step: usize) {
        // An instruction takes at most 256 columns.
        let (left, right) = d.split_at_mut(if d.len() > 32 { 16 } else { d.len() });
        arch::wgmma_registers::<false>(E::FORMAT, left, a, self.0.across_columns(step), true);
        if !right.is_empty() {
            arch::wgmma_registers::<false>(E::FORMAT, right, a, self.0.part::<W>(128).across_columns(step), true);
        }
    }
}

/// The wgmmas of a product. Each is called under the contract of [`InFlight::start`], from its `issue`.
impl<W: Extent> Accumulator<W> {
    /// Becomes `a * b^T`.
    #[inline]
    pub unsafe fn set_transposed_product<E: Storage, K: Extent>(&mut self, a: Shared<E, N<64>, K>, b: Shared<E, W, K>) {
        self.transposed_product(a, b, false);
    }

    /// Becomes `a * b^T`, plus itself if it `accumulates`.
    #[inline]
    pub unsafe fn transposed_product<E: Storage, K: Extent>(
        &mut self,
        a: Shared<E, N<64>, K>,
        b: Shared<E, W, K>,
        accumulates: bool,
    ) {
        for step in 0..Operand::<E, K>::STEPS {
            arch::wgmma_shared::<false>(
                E::FORMAT,
                self.fragments_mut(),
                a.across_columns(step),
                b.across_columns(step),
                accumulates || step > 0,
            );
        }
    }

    /// Becomes `a * b^T`, with `a` in registers.
    #[inline]
    pub unsafe fn set_transposed_product_of<E: Storage, K: Extent>(&mut self, a: &Operand<E, K>, b: Shared<E, W, K>) {
        for step in 0..Operand::<E, K>::STEPS {
            arch::wgmma_registers::<false>(
                E::FORMAT,
                self.fragments_mut(),
                a.step(step),
                b.across_columns(step),
                step > 0,
            );
        }
    }

    /// Becomes `a^T * b`, plus itself if it `accumulates`. In 16 bits only.
    #[inline]
    pub unsafe fn product_of_transposed<E: Storage, K: Extent>(
        &mut self,
        a: Shared<E, K, N<64>>,
        b: Shared<E, K, W>,
        accumulates: bool,
    ) {
        for step in 0..K::N / 16 {
            let (a, b) = (a.across_rows(step), b.across_rows(step));
            arch::wgmma_shared::<true>(E::FORMAT, self.fragments_mut(), a, b, accumulates || step > 0);
        }
    }

    /// Adds `a * b`.
    #[inline]
    pub unsafe fn add_product<E: Storage, K: Extent>(&mut self, a: &Operand<E, K>, b: impl Right<E, K, W>) {
        for step in 0..Operand::<E, K>::STEPS {
            b.add_step(self.fragments_mut(), a.step(step), step);
        }
    }

    /// Adds `a * b`, and in the same instructions adds to `beside` the product with the 8 columns that follow `b`.
    #[inline]
    pub unsafe fn add_widened_product<E: Storage, K: Extent>(
        &mut self,
        beside: &mut Accumulator<N<8>>,
        a: &Operand<E, K>,
        b: impl Right<E, K, W>,
    ) {
        let (mut joined, last) = ([[0.0; 4]; 33], W::N / 8);
        for j in 0..last + 1 {
            joined[j] = if j < last { self.fragments()[j] } else { beside.fragments()[0] };
        }
        for step in 0..Operand::<E, K>::STEPS {
            b.add_step(&mut joined[..last + 1], a.step(step), step);
        }
        for j in 0..last + 1 {
            *(if j < last { &mut self.fragments_mut()[j] } else { &mut beside.fragments_mut()[0] }) = joined[j];
        }
    }

    /// Adds the sum of each row of `a` to every column of that row.
    #[inline]
    pub unsafe fn add_row_sums<E: Storage, K: Extent>(&mut self, a: &Operand<E, K>, ones: Shared<E, W, N<64>>) {
        for step in 0..Operand::<E, K>::STEPS {
            arch::wgmma_registers::<false>(E::FORMAT, self.fragments_mut(), a.step(step), ones.across_columns(0), true);
        }
    }
}
