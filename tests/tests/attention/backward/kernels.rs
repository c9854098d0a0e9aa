//! Every pass at its full width, and on the GPUs with the least shared memory.

use super::{call::check_all, methods::by, splits::split};
use crate::case::Case;
use anyhow::{Result, ensure};
use ferroflash::{Arch, DType, Device, DqMethod, Softmax};
use ferroflash_kernels::{
    arch::Format,
    backward::Outputs,
    variants::{BACKWARD_KERNELS, Family, PRODUCT_KERNELS},
};
use ferroflash_tests::{Config, Suite};

pub fn add(suite: &mut Suite, config: Config) {
    let family = if config.arch == Arch::Sm90 { Family::Sm90 } else { Family::Sm80 };
    let of_family = || {
        BACKWARD_KERNELS.iter().filter(move |other| other.kernel.family == family && !other.pass.masking.is_custom())
    };
    // Each type and pair of dims has one pass over queries with options.
    for first in of_family().filter(|backward| backward.pass.outputs == Outputs::Dq && backward.pass.has_options) {
        let (head_dim, dtype) = (first.pass.dim, if first.format == Format::F16 { DType::F16 } else { DType::Bf16 });
        let passes = of_family().filter(move |other| (other.format, other.pass.dim) == (first.format, head_dim));
        let value_dim = Some(first.pass.value_dim);
        // More streamed blocks than any pass has stages.
        let long = passes.clone().map(|other| other.pass.stages as usize * other.pass.block + 17).fold(0, usize::max);
        let dense = [Case::new(66, long), Case::new(long, 20), Case { causal: true, ..Case::new(137, 150) }];
        let adds = passes.clone().any(|other| other.pass.adds_dq()).then_some(DqMethod::OrderedAdds);
        let methods = [DqMethod::OwnPass, DqMethod::StoredDs].into_iter().chain(adds);
        let others = [
            Case { sinks: Some(&[1.0]), ..Case::new(20, long) },
            split(Case { heads: 2, ..Case::new(20, 140) }, [2, 2]),
            Case { heads: 2, dlse: true, ..Case::packed(&[(30, 70), (9, 5)], [0, 1]).with_every_option() },
        ];
        let cases = methods.flat_map(|method| dense.map(|case| by(method, case))).chain(others);
        let cases: Vec<_> = cases.map(|case| Case { dtype, head_dim, value_dim, ..case }).collect();
        suite.add(&format!("backward::kernels::{dtype}_d{head_dim}"), move |device| check_all(device, config, &cases));
    }
}

/// Every pass of the sm80 family fits the device's shared memory, and the widest run.
pub fn fit(device: &Device) -> Result<()> {
    let products = PRODUCT_KERNELS.iter().map(|product| &product.kernel);
    for kernel in
        BACKWARD_KERNELS.iter().map(|backward| &backward.kernel).chain(products).filter(|k| k.family == Family::Sm80)
    {
        let fits = kernel.shared_bytes <= device.limits().shared_bytes_per_block;
        ensure!(fits, "{} takes {} bytes of shared memory", kernel.name, kernel.shared_bytes);
    }
    let cases = [128, 256, 512].map(|head_dim| Case { head_dim, dropout: Some(0.2), ..Case::new(20, 30) });
    check_all(device, Config { arch: Arch::Sm80, softmax: Softmax::Auto }, &cases)
}
