//! The shape of seeded inputs.

use crate::args::SizeArgs;
use crate::device;
use crate::failure::Result;
use crate::problem::{Extents, Shape, Table, Types};
use crate::tensors::SEEDED_DESCALE;
use ferroflash::DType;

/// The shape whose q is `default`, except where `sizes` says otherwise.
pub fn dense(types: Types, default: Extents, sizes: &SizeArgs) -> Shape {
    let q =
        Extents { batch: sizes.batch.unwrap_or(default.batch), heads: sizes.heads.unwrap_or(default.heads), ..default };
    let k = Extents { length: sizes.seqlen_k.unwrap_or(q.length), heads: sizes.kv_heads.unwrap_or(q.heads), ..q };
    Shape::dense(types, [q, k, Extents { dim: sizes.value_dim.unwrap_or(k.dim), ..k }])
}

/// `shape` with the descales of seeded inputs.
pub fn seeded(mut shape: Shape) -> Result<Shape> {
    let (types, kv_heads) = (shape.types, shape.k.heads);
    if types.has_e4m3() {
        device::require_host_room(12.0 * kv_heads as f64)?;
        let descale = |dtype| (dtype == DType::E4m3).then(|| Table::list(vec![SEEDED_DESCALE; kv_heads]));
        shape.extras_mut().descales = [types.q, types.kv, types.kv].map(descale);
    }
    Ok(shape)
}
