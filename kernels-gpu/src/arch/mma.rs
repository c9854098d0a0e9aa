//! A warp's matrix instructions.

use super::Format;
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

#[cfg(target_arch = "nvptx64")]
macro_rules! mma {
    ($shape_and_types:literal, $a:ident, $b:ident, $c:ident) => {{
        let mut d = [0.0; 4];
        asm!(concat!("mma.sync.aligned.", $shape_and_types, " {{{},{},{},{}}}, {{{},{},{},{}}}, {{{},{}}}, {{{},{},{},{}}};"),
            lateout(reg32) d[0], lateout(reg32) d[1], lateout(reg32) d[2], lateout(reg32) d[3],
            in(reg32) $a[0], in(reg32) $a[1], in(reg32) $a[2], in(reg32) $a[3], in(reg32) $b[0], in(reg32) $b[1],
            in(reg32) $c[0], in(reg32) $c[1], in(reg32) $c[2], in(reg32) $c[3], options(nomem));
        d
    }};
}

#[cfg(target_arch = "nvptx64")]
macro_rules! ldmatrix {
    ($modifier:literal, $row:ident) => {{
        let mut x = [0; 4];
        asm!(concat!("ldmatrix.sync.aligned.m8n8.x4", $modifier, ".shared.b16 {{{},{},{},{}}}, [{}];"),
            out(reg32) x[0], out(reg32) x[1], out(reg32) x[2], out(reg32) x[3], in(reg32) $row);
        x
    }};
}

instructions! {
    /// Loads four 8x8 matrices; lane `8i + r` gives the address of row `r` of matrix `i`.
    ///
    /// # Safety
    /// The warp is converged, and each `row` is 16 aligned bytes of shared memory that nothing is writing.
    pub unsafe fn ldmatrix(row: u32) -> [u32; 4] { ldmatrix!("", row) }

    /// As [`ldmatrix`], with each matrix transposed.
    ///
    /// # Safety
    /// As [`ldmatrix`].
    pub unsafe fn ldmatrix_transposed(row: u32) -> [u32; 4] { ldmatrix!(".trans", row) }

    /// The inverse of [`ldmatrix`]. Needs sm_90.
    ///
    /// # Safety
    /// The warp is converged, and each `row` is 16 aligned bytes of shared memory that nothing else is using.
    pub unsafe fn stmatrix(row: u32, x: [u32; 4]) {
        asm!("stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{},{},{},{}}};",
            in(reg32) row, in(reg32) x[0], in(reg32) x[1], in(reg32) x[2], in(reg32) x[3])
    }

    /// Transposes an 8x8 matrix of 16-bit elements, of which lane `l` holds pair `l`.
    ///
    /// # Safety
    /// The warp is converged.
    pub unsafe fn movmatrix(pair: u32) -> u32 {
        result_of!("movmatrix.sync.aligned.m8n8.trans.b16 {}, {};", in(reg32) pair, options(nomem))
    }

    /// `a * b + c` on m16n8k8 fragments. The operands are cut to tf32's 10 fraction bits.
    ///
    /// # Safety
    /// The warp is converged.
    pub unsafe fn mma_tf32(a: [f32; 4], b: [f32; 2], c: [f32; 4]) -> [f32; 4] {
        mma!("m16n8k8.row.col.f32.tf32.tf32.f32", a, b, c)
    }
}

/// `a * b + c` on m16n8k16 fragments of a 16-bit format.
///
/// # Safety
/// The warp is converged.
#[inline(always)]
pub unsafe fn mma(format: Format, a: [u32; 4], b: [u32; 2], c: [f32; 4]) -> [f32; 4] {
    #[cfg(target_arch = "nvptx64")]
    match format {
        Format::F16 => mma!("m16n8k16.row.col.f32.f16.f16.f32", a, b, c),
        Format::Bf16 => mma!("m16n8k16.row.col.f32.bf16.bf16.f32", a, b, c),
        Format::E4m3 => unreachable!(),
    }
    #[cfg(not(target_arch = "nvptx64"))]
    ferroflash_emulator::isa::mma(format.into(), a, b, c)
}
