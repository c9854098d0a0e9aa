//! The shape of seeded inputs.

use crate::args::SizeArgs;
use crate::device;
use crate::failure::{Result, refuse};
use crate::problem::{Extents, Mla, Shape, Table, Types};
use crate::tensors::SEEDED_DESCALE;
use ferroflash::DType;

/// The shape whose q is `default`, except where `sizes` says otherwise.
pub fn dense(types: Types, default: Extents, sizes: &SizeArgs) -> Shape {
    let q =
        Extents { batch: sizes.batch.unwrap_or(default.batch), heads: sizes.heads.unwrap_or(default.heads), ..default };
    let k = Extents { length: sizes.seqlen_k.unwrap_or(q.length), heads: sizes.kv_heads.unwrap_or(q.heads), ..q };
    Shape::dense(types, [q, k, Extents { dim: sizes.value_dim.unwrap_or(k.dim), ..k }])
}

/// The columns of MLA's keys that are no values, unless `--value-dim` says otherwise.
const ROTARY_DIM: usize = 64;

/// `shape` with its values in its keys, if `--mla` asks for that.
pub fn with_mla(shape: Shape, sizes: &SizeArgs) -> Result<Shape> {
    if !sizes.mla {
        return Ok(shape);
    }
    let (whole, dim) = (shape.k.dim, sizes.value_dim.unwrap_or(shape.k.dim.saturating_sub(ROTARY_DIM)));
    if !(1..=whole).contains(&dim) {
        refuse!("--mla leaves a value dim of {dim}; expected a --value-dim from 1 to the head dim, {whole}");
    }
    for (is_given, other) in
        [(shape.backward, "--backward"), (shape.appends(), "appending"), (shape.mla.is_some(), "`qv`")]
    {
        if is_given {
            refuse!("--mla is given beside {other}; expected only one of them");
        }
    }
    Ok(Shape { v: Extents { dim, ..shape.k }, mla: Some(Mla::ValuesInKeys), ..shape })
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
