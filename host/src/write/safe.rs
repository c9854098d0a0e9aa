//! The write on borrowed tensors.

use super::NewTokens;
use crate::{Device, Result, TensorMut, TensorRef};

impl Device {
    /// Writes tokens to their slots. There is a `v_cache` if they have values.
    ///
    /// ```
    /// # use ferroflash_cust_shim as _;
    /// use ferroflash::{DType, Device, NewTokens, Tensor, half::bf16};
    ///
    /// let device = Device::auto()?;
    /// let mut cache = Tensor::zeros(&device, DType::Bf16, &[2, 4, 1, 8])?;
    /// let k = Tensor::from_slice(&device, &[2, 1, 8], &[bf16::ONE; 16])?;
    /// let slot_mapping = Tensor::from_slice(&device, &[2], &[7, -1])?;
    ///
    /// device.write_cache(&NewTokens::new(&slot_mapping, &k), &mut cache, None)?;
    /// assert_eq!(cache.to_f32()?, [&[0.0; 56][..], &[1.0; 8]].concat());
    /// # Ok::<(), ferroflash::Error>(())
    /// ```
    pub fn write_cache<'a>(
        &self,
        new: &NewTokens<TensorRef>,
        k_cache: impl Into<TensorMut<'a>>,
        v_cache: Option<TensorMut<'_>>,
    ) -> Result<()> {
        let (new, k_cache) = (new.try_map(|view, name| view.on(self, name))?, k_cache.into().on(self, "k_cache")?);
        let v_cache = v_cache.map(|cache| cache.on(self, "v_cache")).transpose()?;
        // SAFETY: the views lie inside live tensors of this device, and the caches are borrowed exclusively. Whatever
        // uses or frees them later is ordered after this stream's work.
        self.with_workspace(0, |_, stream| unsafe { self.engine().write_cache(&new, k_cache, v_cache, stream) })
    }
}
