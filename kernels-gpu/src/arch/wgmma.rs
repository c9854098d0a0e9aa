//! A warpgroup's asynchronous matrix instructions.
//!
//! An accumulator is a slice of 16x8 fragments, so N is 8 times its length. A shared operand is a descriptor. K spans
//! 32 bytes. With e4m3, sums keep only 14 bits.

use super::Format;
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// One instruction for the N that `$d` has. Its text after the accumulators is `$tail` and, for 16 bits, `$majors`.
#[cfg(target_arch = "nvptx64")]
macro_rules! wgmma {
    ($format:ident, $d:ident, $accumulate:ident, $tail:literal, $majors:literal, $($operands:tt)*) => {
        match $format {
            Format::F16 => wgmma!(@widths "k16.f32.f16.f16" $d ($accumulate, $tail, $majors, $($operands)*)),
            Format::Bf16 => wgmma!(@widths "k16.f32.bf16.bf16" $d ($accumulate, $tail, $majors, $($operands)*)),
            Format::E4m3 => wgmma!(@widths "k32.f32.e4m3.e4m3" $d ($accumulate, $tail, "", $($operands)*)),
        }
    };
    // Each pair is a width and the index of its last fragment.
    (@widths $types:literal $d:ident $rest:tt) => {
        wgmma!(@next $types $d $rest [] 16 1 24 2 32 3 40 4 48 5 56 6 64 7 72 8 80 9 88 10 96 11 104 12 112 13 120 14
            128 15 136 16 144 17 152 18 160 19 168 20 176 21 184 22 192 23 200 24 208 25 216 26 224 27 232 28 240 29
            248 30 256 31; 8)
    };
    (@next $types:literal $d:ident $rest:tt [$($i:literal)*] $wider:literal $last:literal $($more:literal)*; $n:literal) => {
        if 8 * $d.len() == $n {
            wgmma!(@issue $types $d $n [$($i)*] $rest)
        } else {
            wgmma!(@next $types $d $rest [$($i)* $last] $($more)*; $wider)
        }
    };
    (@next $types:literal $d:ident $rest:tt $indices:tt; $n:literal) => { wgmma!(@issue $types $d $n $indices $rest) };
    (@issue $types:literal $d:ident $n:literal [$($i:literal)*]
     ($accumulate:ident, $tail:literal, $majors:literal, $($operands:tt)*)) => {
        asm!(concat!("{{ .reg .pred p; setp.ne.b32 p, {keep}, 0; wgmma.mma_async.sync.aligned.m64n", $n,
                $types, " {{{},{},{},{}", $(wgmma!(@fragment $i),)* "}}, ", $tail, $majors, "; }}"),
            inout(reg32) $d[0][0], inout(reg32) $d[0][1], inout(reg32) $d[0][2], inout(reg32) $d[0][3],
            $(inout(reg32) $d[$i][0], inout(reg32) $d[$i][1], inout(reg32) $d[$i][2], inout(reg32) $d[$i][3],)*
            keep = in(reg32) $accumulate as u32, $($operands)*)
    };
    (@fragment $i:literal) => { ",{},{},{},{}" };
}

/// Starts `d = a * b`, plus `d` if `accumulate`, with both operands in shared memory. They are K-major, unless
/// `TRANSPOSED`, which takes 16 bits.
///
/// # Safety
/// The whole warpgroup calls it, converged, after [`wgmma_fence`]. Until the group that it joins has been waited for,
/// only other wgmmas use `d`, and nothing writes the operands. `d` has a constant length from 1 to 32.
#[inline]
pub unsafe fn wgmma_shared<const TRANSPOSED: bool>(
    format: Format,
    d: &mut [[f32; 4]],
    a: u64,
    b: u64,
    accumulate: bool,
) {
    #[cfg(target_arch = "nvptx64")]
    if TRANSPOSED {
        wgmma!(format, d, accumulate, "{a}, {b}, p, 1, 1", ", 1, 1", a = in(reg64) a, b = in(reg64) b)
    } else {
        wgmma!(format, d, accumulate, "{a}, {b}, p, 1, 1", ", 0, 0", a = in(reg64) a, b = in(reg64) b)
    }
    #[cfg(not(target_arch = "nvptx64"))]
    ferroflash_emulator::isa::wgmma_shared(format.into(), d, a, b, TRANSPOSED, accumulate);
}

/// As [`wgmma_shared`], with `a` in registers. `b` is N-major if `TRANSPOSED`, which takes 16 bits, else K-major.
///
/// # Safety
/// As [`wgmma_shared`].
#[inline]
pub unsafe fn wgmma_registers<const TRANSPOSED: bool>(
    format: Format,
    d: &mut [[f32; 4]],
    a: [u32; 4],
    b: u64,
    accumulate: bool,
) {
    #[cfg(target_arch = "nvptx64")]
    {
        macro_rules! issue {
            ($majors:literal) => {
                wgmma!(format, d, accumulate, "{{{a0},{a1},{a2},{a3}}}, {b}, p, 1, 1", $majors,
                    a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2], a3 = in(reg32) a[3], b = in(reg64) b)
            };
        }
        if TRANSPOSED { issue!(", 1") } else { issue!(", 0") }
    }
    #[cfg(not(target_arch = "nvptx64"))]
    ferroflash_emulator::isa::wgmma_registers(format.into(), d, a, b, TRANSPOSED, accumulate);
}

instructions! {
    /// Orders earlier register accesses before the wgmmas that follow.
    ///
    /// # Safety
    /// The whole warpgroup calls it, converged.
    pub unsafe fn wgmma_fence() { asm!("wgmma.fence.sync.aligned;") }

    /// Closes a group of wgmmas, which may be empty. The result is the group's ticket for [`wgmma_claim`].
    ///
    /// # Safety
    /// The whole warpgroup calls it, converged.
    pub unsafe fn wgmma_commit() -> u32 {
        asm!("wgmma.commit_group.sync.aligned;");
        0
    }

    /// Waits until at most `PENDING` groups are under way.
    ///
    /// # Safety
    /// The whole warpgroup calls it, converged.
    pub unsafe fn wgmma_wait<const PENDING>() { asm!("wgmma.wait_group.sync.aligned {};", const PENDING) }

    /// Says that a group's results are about to be used. No instruction; the emulator checks the contract.
    ///
    /// # Safety
    /// The group with this `ticket` has been waited for.
    pub unsafe fn wgmma_claim(ticket: u32) { let _ = ticket; }
}

/// Ties a register to this point of the program. LLVM believes that a wgmma's result is ready at once, and would
/// otherwise move its uses across the wait.
#[inline(always)]
pub fn pin(x: &mut f32) {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: a comment.
    unsafe {
        asm!("// {}", inout(reg32) * x)
    };
    let _ = x;
}
