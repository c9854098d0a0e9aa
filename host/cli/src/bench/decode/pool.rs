//! One large buffer of keys and values, which all caches view.

use crate::failure::Result;
use crate::tensors::{Elements, with_values};
use ferroflash::{DType, Device, Tensor};

/// Primes. A vector starts at a multiple of the head dim, so none comes again within head dim times so many elements.
const PERIOD: usize = 16_777_259;
const EMULATOR_PERIOD: usize = 10_007;

/// A block of draws from N(0, 1), repeated on the device.
pub struct Pool {
    block: Elements,
    pub tensor: Tensor,
}

impl Pool {
    pub fn new(device: &Device, dtype: DType, len: usize, seed: u64) -> Result<Self> {
        let block = Elements::normal(dtype, if device.is_emulator() { EMULATOR_PERIOD } else { PERIOD }, seed);
        let mut tensor = Tensor::zeros(device, dtype, &[len])?;
        for start in (0..len).step_by(block.len()) {
            with_values!(&block, block => tensor.write(start, &block[..block.len().min(len - start)]))?;
        }
        Ok(Self { block, tensor })
    }

    /// The bytes of the vectors of `dim` elements, at most a period, that start at each of `starts`.
    pub fn gather(&self, starts: impl ExactSizeIterator<Item = usize>, dim: usize) -> Vec<u8> {
        let (block, size) = (self.block.bytes(), self.block.dtype().bytes());
        let mut vectors = Vec::with_capacity(starts.len() * dim * size);
        for start in starts {
            let rest = &block[start * size % block.len()..];
            vectors.extend_from_slice(&rest[..rest.len().min(dim * size)]);
            vectors.extend_from_slice(&block[..(dim * size).saturating_sub(rest.len())]);
        }
        vectors
    }
}
