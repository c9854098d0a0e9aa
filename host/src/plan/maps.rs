//! The tensor maps through which Hopper's kernels load and store, over (column, head, token, batch, 1).

use crate::DType;
use crate::problem::Problem;
use ferroflash_emulator::TensorMapSpec;
use ferroflash_kernels::params::{Forward, Tensor};

/// The width of every box.
const BOX_BYTES: u32 = 128;

/// A box holds the 64 queries of one warpgroup.
pub(super) fn queries(problem: &Problem, Forward { q, schedule, .. }: &Forward) -> TensorMapSpec {
    let shape = [problem.sizes.batch, problem.sizes.seqlen_q, problem.sizes.heads, problem.sizes.head_dim];
    map(problem.sizes.dtype, q, shape, [1 << schedule.pack_log2, 64 >> schedule.pack_log2])
}

/// A box holds the 16 rows of one warp. The output has 16 bits, whichever its type.
pub(super) fn output(Problem { sizes, .. }: &Problem, Forward { out, schedule, .. }: &Forward) -> TensorMapSpec {
    let heads = 16.min(1 << schedule.pack_log2);
    map(DType::Bf16, out, [sizes.batch, sizes.seqlen_q, sizes.heads, sizes.value_dim], [heads, 16 / heads])
}

/// Of the keys or the values.
pub(super) fn keys(problem: &Problem, params: &Forward, tensor: &Tensor, dim: usize) -> TensorMapSpec {
    let sizes = &problem.sizes;
    let shape = [sizes.kv_extents[0], sizes.kv_extents[1], sizes.kv_heads, dim];
    by_head(sizes.dtype, tensor, shape, params.box_keys, params.q.address)
}

/// A map with boxes of one head. A map cannot be empty, so in place of an empty tensor it covers 16 bytes at
/// `stand_in`, which then count as past the end.
pub(super) fn by_head(
    dtype: DType,
    tensor: &Tensor,
    shape: [usize; 4],
    box_tokens: u32,
    stand_in: u64,
) -> TensorMapSpec {
    let (tensor, shape) = match tensor.address {
        0 => (Tensor { address: stand_in, ..Tensor::default() }, [1, 1, 1, 16 / dtype.bytes()]),
        _ => (*tensor, shape),
    };
    map(dtype, &tensor, shape, [1, box_tokens])
}

fn map(
    dtype: DType,
    tensor: &Tensor,
    [batch, tokens, heads, dim]: [usize; 4],
    [box_heads, box_tokens]: [u32; 2],
) -> TensorMapSpec {
    let element_bytes = dtype.bytes() as u32;
    TensorMapSpec {
        address: tensor.address,
        element_bytes,
        rank: 5,
        dims: [dim, heads, tokens, batch, 1].map(|extent| extent.max(1) as u64),
        strides: [tensor.head_stride, tensor.row_stride, tensor.batch_stride, 0],
        box_dims: [BOX_BYTES / element_bytes, box_heads, box_tokens, 1, 1],
    }
}
