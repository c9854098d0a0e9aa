//! Turns a function into a kernel on both targets.
//!
//! For the GPU this crate is compiled once, without any code. Each kernel is then a crate of its own that only calls
//! [`export_kernel`](crate::export_kernel), which finds the kernel by its name.

/// A kernel's body, which [`Named`] implements for each kernel.
pub trait Entry {
    type Params;

    /// # Safety
    /// It is launched as its [`Kernel`](crate::kernel::Kernel) says, under its own contract.
    unsafe fn run(params: &Self::Params, address: u64);
}

/// The kernel whose name has this [`hash`].
pub struct Named<const HASH: u64>;

/// FNV-1a. Two names that collide do not compile.
pub const fn hash(name: &str) -> u64 {
    let (mut hash, mut index) = (0xcbf2_9ce4_8422_2325u64, 0);
    while index < name.len() {
        (hash, index) = ((hash ^ name.as_bytes()[index] as u64).wrapping_mul(0x100_0000_01b3), index + 1);
    }
    hash
}

/// Defines the GPU's entry point of the kernel with this name.
#[macro_export]
macro_rules! export_kernel {
    ($name:ident) => {
        type This = $crate::entry::Named<{ $crate::entry::hash(stringify!($name)) }>;

        core::arch::global_asm!(".extern .shared .align 1024 .b8 smem[];");

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: <This as $crate::entry::Entry>::Params) {
            let address: u64;
            core::arch::asm!(
                concat!("cvta.param.u64 {}, ", stringify!($name), "_param_0;"),
                out(reg64) address,
                options(pure, nomem)
            );
            <This as $crate::entry::Entry>::run(&params, address)
        }
    };
}

/// Defines `pub const KERNEL: Kernel` and, on the GPU, the kernel's [`Entry`]. Use it once in a module.
///
/// `body` is an `unsafe fn(&Params, u64)`. Its second argument is the parameters' own address, for tensor maps: on the
/// GPU, taking a field's address would copy the whole struct to local memory.
macro_rules! entry {
    ($name:ident($params:ty) = $body:expr; family: $family:expr, threads: $threads:expr, min_blocks: $min_blocks:expr,
     shared_bytes: $shared_bytes:expr, purpose: $purpose:expr $(,)?) => {
        pub const KERNEL: $crate::kernel::Kernel = $crate::kernel::Kernel {
            name: stringify!($name),
            family: $family,
            threads: $threads,
            min_blocks: $min_blocks,
            shared_bytes: $shared_bytes,
            purpose: $purpose,
            // Experiments only ever run on the GPU; leaving them out keeps the CPU build short.
            emulate: if cfg!(target_arch = "nvptx64") || matches!($purpose, $crate::kernel::Purpose::Experiment) {
                None
            } else {
                // SAFETY: `Kernel::emulate` is called with a pointer to this kernel's parameters.
                Some(|params| unsafe { $body(&*params.cast::<$params>(), params as u64) })
            },
        };

        #[cfg(target_arch = "nvptx64")]
        impl $crate::entry::Entry for $crate::entry::Named<{ $crate::entry::hash(stringify!($name)) }> {
            type Params = $params;

            #[inline(always)]
            unsafe fn run(params: &$params, address: u64) {
                $body(params, address)
            }
        }

        #[cfg(target_arch = "nvptx64")]
        core::arch::global_asm!(
            concat!("// kernel ", stringify!($name), " sm={} threads={} min_blocks={} shared={} purpose={}"),
            const KERNEL.family as u32,
            const KERNEL.threads,
            const KERNEL.min_blocks,
            const KERNEL.shared_bytes,
            const KERNEL.purpose as u32,
        );
    };
}

/// Defines a module `name` with the `KERNEL` of a small kernel, which every GPU runs.
macro_rules! small_kernel {
    ($name:ident($params:ty) = $body:expr; threads: $threads:expr, min_blocks: $min_blocks:expr) => {
        small_kernel!($name($params) = $body; threads: $threads, min_blocks: $min_blocks, shared_bytes: 0);
    };
    ($name:ident($params:ty) = $body:expr; threads: $threads:expr, min_blocks: $min_blocks:expr, shared_bytes: $shared_bytes:expr) => {
        mod $name {
            use super::*;

            entry!($name($params) = $body;
                family: $crate::kernel::Family::Sm80, threads: $threads, min_blocks: $min_blocks,
                shared_bytes: $shared_bytes, purpose: $crate::kernel::Purpose::Product);
        }
    };
}

/// Defines `KERNELS` for a small kernel that may start early on Hopper: for sm80 and then for sm90, that for f16 and
/// that for bf16. `body` is generic over the type and over whether it is Hopper's, and `min_blocks` is for each family.
macro_rules! prompt_kernels {
    ($a:ident, $b:ident, $c:ident, $d:ident: $($rest:tt)*) => {
        pub static KERNELS: [$crate::kernel::Kernel; 4] = [$a::KERNEL, $b::KERNEL, $c::KERNEL, $d::KERNEL];

        prompt_kernels!(@one $a Sm80 F16 0 $($rest)*);
        prompt_kernels!(@one $b Sm80 Bf16 0 $($rest)*);
        prompt_kernels!(@one $c Sm90 F16 1 $($rest)*);
        prompt_kernels!(@one $d Sm90 Bf16 1 $($rest)*);
    };
    (@one $name:ident $family:ident $element:ident $index:literal
     $body:ident($params:ty); threads: $threads:expr, min_blocks: $min_blocks:expr) => {
        mod $name {
            use super::*;

            entry!($name($params) = $body::<$crate::tile::$element, { $index == 1 }>;
                family: $crate::kernel::Family::$family, threads: $threads, min_blocks: $min_blocks[$index],
                shared_bytes: 0, purpose: $crate::kernel::Purpose::Product);
        }
    };
}
