//! The small kernels that bring a custom mask and a bias into the forms that attention reads.

pub mod bias;
pub mod lists;
pub mod map;

use crate::kernel::Kernel;

pub static KERNELS: [&Kernel; 5] =
    [&bias::KERNEL, &lists::KERNEL, &map::FROM_BOOLEANS, &map::FROM_LISTS, &map::TO_LISTS];
