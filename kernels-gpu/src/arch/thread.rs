//! Who a thread is, and what the lanes of a warp exchange.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// An optimisation barrier that returns `x`. LLVM does not hoist what is computed from it out of loops, so that holds
/// no registers while they run.
#[inline(always)]
pub fn opaque(x: u32) -> u32 {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: it copies a register.
    let x = unsafe { result_of!("mov.b32 {}, {};", in(reg32) x, options(nomem, nostack)) };
    x
}

/// Keeps ptxas from moving instructions across this point, as it does across a wgmma's wait. It is a loop that never
/// repeats: `zero` is a uniform 0 that the compilers cannot know.
#[inline(always)]
pub fn scheduling_fence(zero: u32) {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: it touches no memory.
    unsafe {
        asm!("{{ .reg .pred p; AGAIN: .pragma \"nounroll\"; bar.warp.sync -1; setp.ne.b32 p, {0}, 0; shr.u32 {0}, {0}, 1; @p bra.uni AGAIN; }}",
            inout(reg32) zero => _)
    };
    debug_assert_eq!(zero, 0);
}

/// Whether `vote` holds in any lane. A branch on it waits less than one on a [`ballot`].
///
/// # Safety
/// The warp is converged.
#[inline(always)]
pub unsafe fn vote_any(vote: bool) -> bool {
    #[cfg(target_arch = "nvptx64")]
    let votes: u32 = result_of!(
        "{{ .reg .pred p; setp.ne.b32 p, {1}, 0; vote.sync.any.pred p, p, -1; selp.b32 {0}, 1, 0, p; }}",
        in(reg32) vote as u32, options(nomem));
    #[cfg(not(target_arch = "nvptx64"))]
    let votes = ballot(vote);
    votes != 0
}

instructions! {
    /// The thread's index in its CTA.
    pub fn thread_idx() -> u32 { pure!("mov.u32 {}, %tid.x;") }

    /// The CTA's index in the grid.
    pub fn block_idx() -> u32 { pure!("mov.u32 {}, %ctaid.x;") }

    /// The number of CTAs in the grid.
    pub fn grid_dim() -> u32 { pure!("mov.u32 {}, %nctaid.x;") }

    /// The `value` of lane `source`.
    ///
    /// # Safety
    /// The warp is converged.
    pub unsafe fn shuffle(value: u32, source: u32) -> u32 {
        result_of!("shfl.sync.idx.b32 {}, {}, {}, 31, -1;", in(reg32) value, in(reg32) source, options(nomem))
    }

    /// The `value` of the lane whose number differs in the bits of `mask`.
    ///
    /// # Safety
    /// The warp is converged.
    pub unsafe fn shuffle_xor(value: u32, mask: u32) -> u32 {
        result_of!("shfl.sync.bfly.b32 {}, {}, {}, 31, -1;", in(reg32) value, in(reg32) mask, options(nomem))
    }

    /// Bit `i` is lane `i`'s vote.
    ///
    /// # Safety
    /// The warp is converged.
    pub unsafe fn ballot(vote: bool) -> u32 {
        result_of!("{{ .reg .pred p; setp.ne.b32 p, {1}, 0; vote.sync.ballot.b32 {0}, p, -1; }}",
            in(reg32) vote as u32, options(nomem))
    }

    /// The warp's largest `value`.
    ///
    /// # Safety
    /// The warp is converged.
    pub unsafe fn redux_max(value: i32) -> i32 {
        result_of!("redux.sync.max.s32 {}, {}, -1;", in(reg32) value, options(nomem))
    }

    /// The warp's smallest `value`.
    ///
    /// # Safety
    /// The warp is converged.
    pub unsafe fn redux_min(value: i32) -> i32 {
        result_of!("redux.sync.min.s32 {}, {}, -1;", in(reg32) value, options(nomem))
    }

    /// True in exactly one lane, always the same. Needs sm_90.
    ///
    /// # Safety
    /// The warp is converged.
    pub unsafe fn elect_one() -> bool {
        let elected: u32 = result_of!("{{ .reg .pred p; elect.sync _|p, -1; selp.b32 {}, 1, 0, p; }}", options(nomem));
        elected != 0
    }

    /// Orders the warp's memory accesses before this point ahead of those after it.
    ///
    /// # Safety
    /// Every lane of the warp calls it.
    pub unsafe fn sync_warp() { asm!("bar.warp.sync -1;") }

    /// Gives up registers until each thread has `COUNT`.
    ///
    /// # Safety
    /// The whole warpgroup calls it, converged.
    pub unsafe fn release_registers<const COUNT>() { asm!("setmaxnreg.dec.sync.aligned.u32 {};", const COUNT) }

    /// Takes registers until each thread has `COUNT`.
    ///
    /// # Safety
    /// The whole warpgroup calls it, converged, and the other warpgroups release enough.
    pub unsafe fn claim_registers<const COUNT>() { asm!("setmaxnreg.inc.sync.aligned.u32 {};", const COUNT) }
}
