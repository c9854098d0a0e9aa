//! What the host needs to know of any kernel to load and launch it.

/// The instructions that a kernel is written in, by the first GPUs that have them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Sm80 = 80,
    Sm90 = 90,
}

/// Why a kernel is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Product = 0,
    /// Only for measurements; built with the `experiments` feature.
    Experiment = 1,
    /// Compares the emulator with the GPU.
    Test = 2,
}

/// An entry point and how to launch it. It takes one parameter struct by value.
#[derive(Debug)]
pub struct Kernel {
    pub name: &'static str,
    pub family: Family,
    pub threads: u32,
    /// How many CTAs must fit in a multiprocessor's registers.
    pub min_blocks: u32,
    pub shared_bytes: u32,
    pub purpose: Purpose,
    /// One thread's body on the emulator; it takes a pointer to the parameter struct.
    pub emulate: Option<unsafe fn(*const u8)>,
}
