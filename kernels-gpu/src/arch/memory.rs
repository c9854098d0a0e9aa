//! Ordinary loads and stores.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

instructions! {
    /// The address of the CTA's shared memory, a multiple of 1024.
    pub fn shared_base() -> u32 { pure!("mov.u32 {}, smem;") }

    /// Reads 16 bytes of shared memory.
    ///
    /// # Safety
    /// The address is aligned and in bounds, and no write to it is under way.
    pub unsafe fn load_shared_x4(address: u32) -> [u32; 4] {
        let mut x = [0; 4];
        asm!("ld.shared.v4.b32 {{{}, {}, {}, {}}}, [{}];",
            out(reg32) x[0], out(reg32) x[1], out(reg32) x[2], out(reg32) x[3], in(reg32) address);
        x
    }

    /// As [`load_shared_x4`] where `active` holds. It gives zeros elsewhere.
    ///
    /// # Safety
    /// As [`load_shared_x4`], where `active` holds.
    pub unsafe fn load_shared_x4_if(address: u32, active: bool) -> [u32; 4] {
        let mut x = [0; 4];
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p ld.shared.v4.b32 {{{}, {}, {}, {}}}, [{}]; }}",
            in(reg32) active as u32,
            inout(reg32) x[0], inout(reg32) x[1], inout(reg32) x[2], inout(reg32) x[3], in(reg32) address);
        x
    }

    /// Reads 4 bytes of shared memory.
    ///
    /// # Safety
    /// As [`load_shared_x4`].
    pub unsafe fn load_shared(address: u32) -> u32 { result_of!("ld.shared.b32 {}, [{}];", in(reg32) address) }

    /// Reads 8 bytes of shared memory.
    ///
    /// # Safety
    /// As [`load_shared_x4`].
    pub unsafe fn load_shared_x2(address: u32) -> [u32; 2] {
        let mut x = [0; 2];
        asm!("ld.shared.v2.b32 {{{}, {}}}, [{}];", out(reg32) x[0], out(reg32) x[1], in(reg32) address);
        x
    }

    /// Writes 4 bytes of shared memory where `active` holds.
    ///
    /// # Safety
    /// As [`store_shared_x4`].
    pub unsafe fn store_shared(address: u32, x: u32, active: bool) {
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.shared.b32 [{}], {}; }}",
            in(reg32) active as u32, in(reg32) address, in(reg32) x)
    }

    /// Writes 8 bytes of shared memory where `active` holds.
    ///
    /// # Safety
    /// As [`store_shared_x4`].
    pub unsafe fn store_shared_x2(address: u32, x: [u32; 2], active: bool) {
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.shared.v2.b32 [{}], {{{}, {}}}; }}",
            in(reg32) active as u32, in(reg32) address, in(reg32) x[0], in(reg32) x[1])
    }

    /// Writes 16 bytes of shared memory.
    ///
    /// # Safety
    /// The address is aligned and in bounds, and no other access to it is under way.
    pub unsafe fn store_shared_x4(address: u32, x: [u32; 4]) {
        asm!("st.shared.v4.b32 [{}], {{{}, {}, {}, {}}};",
            in(reg32) address, in(reg32) x[0], in(reg32) x[1], in(reg32) x[2], in(reg32) x[3])
    }

    /// Reads 4 bytes of global memory.
    ///
    /// # Safety
    /// The address is aligned and readable.
    pub unsafe fn load_global(address: u64) -> u32 { result_of!("ld.global.b32 {}, [{}];", in(reg64) address) }

    /// As [`load_global`], of one byte.
    ///
    /// # Safety
    /// As [`load_global`].
    pub unsafe fn load_global_u8(address: u64) -> u32 { result_of!("ld.global.u8 {}, [{}];", in(reg64) address) }

    /// As [`load_global`], of two bytes.
    ///
    /// # Safety
    /// As [`load_global`].
    pub unsafe fn load_global_u16(address: u64) -> u32 { result_of!("ld.global.u16 {}, [{}];", in(reg64) address) }

    /// As [`load_global`] where `active` holds. It gives `otherwise` elsewhere.
    ///
    /// # Safety
    /// As [`load_global`], where `active` holds.
    pub unsafe fn load_global_or(address: u64, active: bool, otherwise: u32) -> u32 {
        let mut x = otherwise;
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p ld.global.b32 {}, [{}]; }}",
            in(reg32) active as u32, inout(reg32) x, in(reg64) address);
        x
    }

    /// As [`load_global_x4`], of 8 bytes.
    ///
    /// # Safety
    /// As [`load_global_x4`].
    pub unsafe fn load_global_x2(address: u64, active: bool) -> [u32; 2] {
        let mut x = [0; 2];
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p ld.global.v2.b32 {{{}, {}}}, [{}]; }}",
            in(reg32) active as u32, inout(reg32) x[0], inout(reg32) x[1], in(reg64) address);
        x
    }

    /// Reads 16 bytes of global memory where `active` holds, and gives zeros elsewhere.
    ///
    /// # Safety
    /// Where `active` holds, the address is aligned and readable.
    pub unsafe fn load_global_x4(address: u64, active: bool) -> [u32; 4] {
        let mut x = [0; 4];
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p ld.global.v4.b32 {{{}, {}, {}, {}}}, [{}]; }}",
            in(reg32) active as u32,
            inout(reg32) x[0], inout(reg32) x[1], inout(reg32) x[2], inout(reg32) x[3], in(reg64) address);
        x
    }

    /// Brings a line of global memory into L2.
    ///
    /// # Safety
    /// The address is readable.
    pub unsafe fn prefetch(address: u64) { asm!("prefetch.global.L2 [{}];", in(reg64) address) }

    /// Writes 4 bytes of global memory where `active` holds.
    ///
    /// # Safety
    /// Where `active` holds, the address is aligned and writable.
    pub unsafe fn store_global(address: u64, x: u32, active: bool) {
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.b32 [{}], {}; }}",
            in(reg32) active as u32, in(reg64) address, in(reg32) x)
    }

    /// As [`store_global`], of the two low bytes of `x`.
    ///
    /// # Safety
    /// As [`store_global`].
    pub unsafe fn store_global_u16(address: u64, x: u32, active: bool) {
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.u16 [{}], {}; }}",
            in(reg32) active as u32, in(reg64) address, in(reg32) x)
    }

    /// Writes 8 bytes of global memory where `active` holds.
    ///
    /// # Safety
    /// Where `active` holds, the address is aligned and writable.
    pub unsafe fn store_global_x2(address: u64, x: [u32; 2], active: bool) {
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.v2.b32 [{}], {{{}, {}}}; }}",
            in(reg32) active as u32, in(reg64) address, in(reg32) x[0], in(reg32) x[1])
    }

    /// Writes 16 bytes of global memory where `active` holds.
    ///
    /// # Safety
    /// Where `active` holds, the address is aligned and writable.
    pub unsafe fn store_global_x4(address: u64, x: [u32; 4], active: bool) {
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.v4.b32 [{}], {{{}, {}, {}, {}}}; }}",
            in(reg32) active as u32, in(reg64) address, in(reg32) x[0], in(reg32) x[1], in(reg32) x[2], in(reg32) x[3])
    }

    /// As [`store_global_x4`], of bytes that L2 should evict before any others.
    ///
    /// # Safety
    /// As [`store_global_x4`].
    pub unsafe fn store_streaming_x4(address: u64, x: [u32; 4], active: bool) {
        asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.cs.v4.b32 [{}], {{{}, {}, {}, {}}}; }}",
            in(reg32) active as u32, in(reg64) address, in(reg32) x[0], in(reg32) x[1], in(reg32) x[2], in(reg32) x[3])
    }
}
