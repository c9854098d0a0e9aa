//! Checks a binary that users get.

use crate::linkage;
use anyhow::{Result, ensure};
use std::{fs, path::Path};

/// How the name of every test kernel starts.
const TEST_KERNEL: &str = "conformance_";

/// Fails if the file is bound to what a user may lack, or holds a test kernel.
pub fn check(file: &Path) -> Result<()> {
    linkage::check(file)?;
    ensure!(!names_a_test_kernel(&fs::read(file)?), "{} holds a `{TEST_KERNEL}` kernel", file.display());
    Ok(())
}

fn names_a_test_kernel(binary: &[u8]) -> bool {
    memchr::memmem::find(binary, TEST_KERNEL.as_bytes()).is_some()
}

#[cfg(test)]
mod tests {
    #[test]
    fn finds_a_test_kernels_name() {
        assert!(super::names_a_test_kernel(b"\x7fELF\xffmerge_f16conformance_mma\0"));
        assert!(!super::names_a_test_kernel(b"\x7fELF\xffmerge_f16\0"));
    }
}
