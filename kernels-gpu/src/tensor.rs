//! Where tensors are in global memory.

use crate::arch;

/// A TMA descriptor, opaque to us.
pub type TensorMap = [u64; 16];

/// Where the rows of a (batch, length, heads, dim) tensor are. Strides are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tensor {
    pub address: u64,
    pub batch_stride: u64,
    pub row_stride: u64,
    pub head_stride: u64,
}

impl Tensor {
    /// The address of one head's vector for one token.
    #[inline]
    pub fn row(&self, batch: u32, token: u32, head: u32) -> u64 {
        self.address
            + batch as u64 * self.batch_stride
            + token as u64 * self.row_stride
            + head as u64 * self.head_stride
    }
}

/// The f32 factors that turn an e4m3 tensor's numbers into those that they stand for. Strides are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Descale {
    /// 0 if every factor is 1.
    pub address: u64,
    pub batch_stride: u64,
    pub head_stride: u64,
}

impl Descale {
    /// The factor of one sequence and KV head.
    ///
    /// # Safety
    /// It is readable.
    #[inline]
    pub(crate) unsafe fn at(&self, batch: u32, kv_head: u32) -> f32 {
        let offset = batch as u64 * self.batch_stride + kv_head as u64 * self.head_stride;
        if self.address == 0 { 1.0 } else { f32::from_bits(arch::load_global(self.address + offset)) }
    }
}
