//! What CTAs and grids tell each other through global memory.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

instructions! {
    /// Adds `x` to a word of global memory where `active` holds, and returns what it held (0 elsewhere).
    ///
    /// # Safety
    /// Where `active` holds, the address is aligned and writable.
    pub unsafe fn atomic_add(address: u64, x: u32, active: bool) -> u32 {
        let mut old = 0;
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p atom.global.add.u32 {}, [{}], {}; }}",
            in(reg32) active as u32, inout(reg32) old, in(reg64) address, in(reg32) x);
        old
    }

    /// As [`atomic_add`], on 8 bytes. It releases what this thread has written or synchronised with, and acquires.
    ///
    /// # Safety
    /// As [`atomic_add`].
    pub unsafe fn atomic_add_u64(address: u64, x: u64, active: bool) -> u64 {
        let mut old = 0;
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p atom.acq_rel.gpu.global.add.u64 {}, [{}], {}; }}",
            in(reg32) active as u32, inout(reg64) old, in(reg64) address, in(reg64) x);
        old
    }

    /// As [`atomic_add`], on 8 bytes.
    ///
    /// # Safety
    /// As [`atomic_add`].
    pub unsafe fn atomic_add_u64_relaxed(address: u64, x: u64, active: bool) -> u64 {
        let mut old = 0;
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p atom.global.add.u64 {}, [{}], {}; }}",
            in(reg32) active as u32, inout(reg64) old, in(reg64) address, in(reg64) x);
        old
    }

    /// Replaces 8 bytes by `new` if they are `expected`, where `active` holds. Returns what they held (0 elsewhere).
    ///
    /// # Safety
    /// As [`atomic_add`].
    pub unsafe fn atomic_cas_u64(address: u64, expected: u64, new: u64, active: bool) -> u64 {
        let mut old = 0;
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p atom.global.cas.b64 {}, [{}], {}, {}; }}",
            in(reg32) active as u32, inout(reg64) old, in(reg64) address, in(reg64) expected, in(reg64) new);
        old
    }

    /// Waits until a word of global memory is `value`, and acquires what was released with it.
    ///
    /// # Safety
    /// The address is aligned and readable. A CTA that has already started is going to store that value.
    pub unsafe fn wait_for_word(address: u64, value: u32) {
        asm!("{{ .reg .pred p; .reg .b32 x; POLL: ld.acquire.gpu.global.b32 x, [{}]; setp.ne.b32 p, x, {}; @p bra.uni POLL; }}",
            in(reg64) address, in(reg32) value)
    }

    /// Stores a word of global memory, and with it releases what this thread has written or waited for.
    ///
    /// # Safety
    /// The address is aligned and writable.
    pub unsafe fn release_word(address: u64, value: u32) {
        asm!("st.release.gpu.global.b32 [{}], {};", in(reg64) address, in(reg32) value)
    }

    /// As [`load_global_x4`](super::load_global_x4), past L1, which may not know what other CTAs have written.
    ///
    /// # Safety
    /// Where `active` holds, the address is aligned and readable.
    pub unsafe fn load_fresh_x4(address: u64, active: bool) -> [u32; 4] {
        let mut x = [0; 4];
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p ld.global.cg.v4.b32 {{{}, {}, {}, {}}}, [{}]; }}",
            in(reg32) active as u32,
            inout(reg32) x[0], inout(reg32) x[1], inout(reg32) x[2], inout(reg32) x[3], in(reg64) address);
        x
    }

    /// Waits until the stream's previous kernel has ended and its writes can be seen.
    ///
    /// # Safety
    /// Needs sm_90.
    pub unsafe fn wait_for_previous_grid() { asm!("griddepcontrol.wait;") }

    /// Lets the stream's next kernel start, if that waits for this one by itself.
    ///
    /// # Safety
    /// Needs sm_90.
    pub unsafe fn allow_next_grid() { asm!("griddepcontrol.launch_dependents;") }
}
