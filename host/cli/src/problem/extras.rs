//! A problem's small tensors: offsets, a cache's lists and rotary tables, descales, ALiBi slopes, sinks,
//! dropout's state, `dlse`; and its masks and bias.

use super::cache::KvCache;
use super::masks::Masks;
use super::table::Table;
use crate::failure::Result;
use bytemuck::cast_slice;
use ferroflash::inputs::OptionalInputs;
use ferroflash::{Cache, DType, Device, Rotary, Tensor};

#[derive(Clone, Copy)]
pub struct Dropout {
    pub probability: f32,
    /// The generator's seed and offset.
    pub state: [u64; 2],
}

#[derive(Clone, Default)]
pub struct Extras {
    /// Those of a packed batch's queries and keys: equally many, from 0, never falling, and within their tensors.
    pub offsets: Option<[Vec<i32>; 2]>,
    /// Never beside `offsets`.
    pub cache: Option<KvCache>,
    /// Those of q, k and v.
    pub descales: [Option<Table>; 3],
    pub alibi_slopes: Option<Table>,
    pub sinks: Option<Table>,
    pub dropout: Option<Dropout>,
    pub masks: Masks,
    /// A gradient that arrives through the LSE. It belongs to the backward pass, so [`Extras::convert`] leaves it out.
    pub dlse: Option<Table>,
}

impl Extras {
    pub fn query_offsets(&self) -> Option<&Vec<i32>> {
        self.offsets.as_ref().map(|[queries, _]| queries).or_else(|| self.cache.as_ref()?.query_offsets.as_ref())
    }

    /// Them as the library takes them, in the kind of tensor that `convert` makes of bytes, a type and a shape.
    pub fn convert<'a, T>(
        &'a self,
        convert: impl Fn(&'a [u8], DType, &[usize]) -> ferroflash::Result<T>,
    ) -> Result<OptionalInputs<T>> {
        let offsets = |list: &'a Vec<i32>| convert(cast_slice(list), DType::I32, &[list.len()]);
        let list = |list: &'a Table<i32>| convert(cast_slice(&list.values), DType::I32, &list.shape);
        let table = |table: &'a Option<Table>| {
            table.as_ref().map(|table| convert(cast_slice(&table.values), DType::F32, &table.shape)).transpose()
        };
        let [q, k, v] = &self.descales;
        let mut inputs = OptionalInputs {
            descales: [table(q)?, table(k)?, table(v)?],
            alibi_slopes: table(&self.alibi_slopes)?,
            sinks: table(&self.sinks)?,
            ..self.masks.convert(&convert)?
        };
        if let Some([queries, keys]) = &self.offsets {
            inputs.offsets = Some([offsets(queries)?, offsets(keys)?]);
        }
        if let Some(Dropout { probability, state }) = &self.dropout {
            inputs.dropout = Some((*probability, convert(cast_slice(state), DType::I64, &[2])?));
        }
        let Some(given) = &self.cache else { return Ok(inputs) };
        let mut cache = Cache::new(list(&given.seqlens)?);
        if let Some(queries) = &given.query_offsets {
            cache = cache.packed(offsets(queries)?);
        }
        if let Some(pages) = &given.block_table {
            cache = cache.block_table(list(pages)?);
        }
        if let Some(rows) = &given.batch_idx {
            cache = cache.batch_idx(list(rows)?);
        }
        if let Some(pads) = &given.leftpad {
            cache = cache.leftpad(list(pads)?);
        }
        inputs.cache = Some(cache);
        if let Some(rotary) = &given.rotary {
            let [cos, sin] = rotary.tables.each_ref().map(|table| convert(&table.values, rotary.dtype, &table.shape));
            inputs.rotary =
                Some(if rotary.interleaved { Rotary::interleaved(cos?, sin?) } else { Rotary::halves(cos?, sin?) });
        }
        Ok(inputs)
    }

    pub fn upload(&self, device: &Device) -> Result<OptionalInputs<Tensor>> {
        self.convert(|bytes, dtype, shape| Tensor::from_bytes(device, dtype, shape, bytes))
    }
}
