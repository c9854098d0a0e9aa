//! Ordinary loads and stores.

use std::sync::atomic::{AtomicU16, AtomicU32, Ordering::Relaxed};

use crate::scheduler::with;
use crate::shared::BASE;

/// The registers that some bytes of memory fill.
#[inline(always)]
pub(crate) fn words<const BYTES: usize, const WORDS: usize>(bytes: [u8; BYTES]) -> [u32; WORDS] {
    const { assert!(BYTES == 4 * WORDS) };
    std::array::from_fn(|i| u32::from_le_bytes(bytes.as_chunks().0[i]))
}

/// The inverse of [`words`].
#[inline(always)]
pub(crate) fn bytes<const BYTES: usize, const WORDS: usize>(words: [u32; WORDS]) -> [u8; BYTES] {
    const { assert!(BYTES == 4 * WORDS) };
    std::array::from_fn(|i| words[i / 4].to_le_bytes()[i % 4])
}

/// The address of the block's shared memory, a multiple of 1024.
#[inline]
pub fn shared_base() -> u32 {
    BASE
}

fn read_shared<const N: usize>(address: u32) -> [u8; N] {
    with(|block| {
        let (shared, access) = block.shared("ld.shared");
        shared.read(address, &access)
    })
}

fn write_shared<const N: usize>(address: u32, value: [u8; N], active: bool) {
    if active {
        with(|block| {
            let (shared, access) = block.shared("st.shared");
            shared.write(address, value, &access);
        });
    }
}

/// `ld.shared.b32`.
pub fn load_shared(address: u32) -> u32 {
    u32::from_le_bytes(read_shared(address))
}

/// `ld.shared.v2.b32`.
pub fn load_shared_x2(address: u32) -> [u32; 2] {
    words(read_shared::<8>(address))
}

/// `ld.shared.v4.b32`.
pub fn load_shared_x4(address: u32) -> [u32; 4] {
    words(read_shared::<16>(address))
}

/// `ld.shared.v4.b32` where `active` holds, and zeros elsewhere.
pub fn load_shared_x4_if(address: u32, active: bool) -> [u32; 4] {
    if active { load_shared_x4(address) } else { [0; 4] }
}

/// `st.shared.b32`, where `active` holds.
pub fn store_shared(address: u32, x: u32, active: bool) {
    write_shared(address, x.to_le_bytes(), active);
}

/// `st.shared.v2.b32`, where `active` holds.
pub fn store_shared_x2(address: u32, x: [u32; 2], active: bool) {
    write_shared::<8>(address, bytes(x), active);
}

/// `st.shared.v4.b32`.
pub fn store_shared_x4(address: u32, value: [u32; 4]) {
    write_shared::<16>(address, bytes(value), true);
}

/// Checks that the kernel may access a `T` at `address`, which must be aligned to its size.
pub(crate) fn global<T>(instruction: &str, address: u64, write: bool) -> *mut T {
    with(|block| block.global(instruction, address, size_of::<T>(), size_of::<T>(), write).cast())
}

/// The `N` words at `address`. Bad offsets can make blocks race on them, which must not be undefined here.
fn global_words<'a, const N: usize>(instruction: &str, address: u64, write: bool) -> [&'a AtomicU32; N] {
    let first = global::<[u32; N]>(instruction, address, write).cast::<AtomicU32>();
    // SAFETY: the words are aligned and in a region, which the caller of `launch` keeps valid.
    std::array::from_fn(|index| unsafe { &*first.add(index) })
}

pub(crate) fn load<const N: usize>(instruction: &str, address: u64) -> [u32; N] {
    global_words(instruction, address, false).map(|word| word.load(Relaxed))
}

pub(crate) fn store<const N: usize>(address: u64, values: [u32; N], active: bool) {
    if active {
        let words = global_words::<N>("st.global", address, true);
        words.into_iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
    }
}

/// `ld.global.b32`.
pub fn load_global(address: u64) -> u32 {
    load::<1>("ld.global", address)[0]
}

/// `ld.global.b32` where `active` holds, and `otherwise` elsewhere.
pub fn load_global_or(address: u64, active: bool, otherwise: u32) -> u32 {
    if active { load_global(address) } else { otherwise }
}

/// `ld.global.u8`, of memory that the launch does not write.
pub fn load_global_u8(address: u64) -> u32 {
    // SAFETY: the byte is in a region, which the caller of `launch` keeps valid.
    unsafe { global::<u8>("ld.global", address, false).read() }.into()
}

fn global_half<'a>(instruction: &str, address: u64, write: bool) -> &'a AtomicU16 {
    // SAFETY: as in `global_words`.
    unsafe { &*global::<AtomicU16>(instruction, address, write) }
}

/// `ld.global.u16`.
pub fn load_global_u16(address: u64) -> u32 {
    global_half("ld.global", address, false).load(Relaxed).into()
}

/// `st.global.u16`, where `active` holds.
pub fn store_global_u16(address: u64, value: u32, active: bool) {
    if active {
        global_half("st.global", address, true).store(value as u16, Relaxed);
    }
}

/// `ld.global.v4.b32` where `active` holds, and zeros elsewhere.
pub fn load_global_x4(address: u64, active: bool) -> [u32; 4] {
    if active { load("ld.global", address) } else { [0; 4] }
}

/// As [`load_global_x4`], for `v2`.
pub fn load_global_x2(address: u64, active: bool) -> [u32; 2] {
    if active { load("ld.global", address) } else { [0; 2] }
}

/// `prefetch.global.L2`, which only checks its address.
pub fn prefetch(address: u64) {
    global::<u8>("prefetch", address, false);
}

/// `st.global.b32`, where `active` holds.
pub fn store_global(address: u64, value: u32, active: bool) {
    store(address, [value], active);
}

/// `st.global.v2.b32`, where `active` holds.
pub fn store_global_x2(address: u64, x: [u32; 2], active: bool) {
    store(address, x, active);
}

/// `st.global.v4.b32`, where `active` holds.
pub fn store_global_x4(address: u64, value: [u32; 4], active: bool) {
    store(address, value, active);
}

/// `st.global.cs.v4.b32`, where `active` holds.
pub fn store_streaming_x4(address: u64, value: [u32; 4], active: bool) {
    store(address, value, active);
}
