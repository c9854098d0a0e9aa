//! What the adapter cannot do, it refuses by name.

use crate::unfused::{SCALE, noise};
use candle_core::{DType, Device, Result, Tensor, Var};
use ferroflash_candle::*;

crate::tests!(bad_tensors, bad_lists, gradients);

#[track_caller]
fn refused<T>(result: Result<T>, message: &str) {
    let error = result.err().expect("the call was accepted").to_string();
    assert!(error.contains(message), "{error:?} lacks {message:?}");
}

fn bad_tensors(device: &Device) -> Result<()> {
    let tensor = |dim, dtype| noise((1, 8, 8, dim), dtype, 0, device);
    let alone = |x: Tensor| flash_attn(&x, &x, &x, SCALE, false);
    let x = &tensor(64, DType::BF16)?;
    refused(alone(tensor(64, DType::F32)?), "the type of q is f32; expected f16 or bf16");
    refused(alone(tensor(1024, DType::BF16)?), "1024");
    refused(alone(x.narrow(3, 1, 32)?), "the address of q");
    refused(alone(x.transpose(2, 3)?), "the dim stride of q is 64; expected 1");
    refused(alone(x.squeeze(0)?), "the shape of q is [8, 8, 64]");
    refused(alone(x.unsqueeze(0)?), "q: the shape is [1, 1, 8, 8, 64]");
    refused(flash_attn(x, &tensor(64, DType::F16)?, x, SCALE, false), "the type of k is f16; expected bf16");
    refused(flash_attn(x, x, x, f32::NAN, false), "scale is NaN");
    let slopes = noise(8, DType::F64, 0, device)?;
    refused(flash_attn_alibi(x, x, x, &slopes, SCALE, false), "the type of alibi_slopes is f64; expected f32");
    Ok(())
}

fn bad_lists(device: &Device) -> Result<()> {
    let k = &noise((1, 8, 2, 64), DType::BF16, 0, device)?;
    let (q, offsets, table) = (&k.squeeze(0)?, &Tensor::new(&[0u32, 8], device)?, &Tensor::new(&[[0u32]], device)?);
    let paged = |keys, table, ranges, page| {
        flash_attn_varlen_paged_windowed(q, k, k, offsets, keys, table, ranges, 8, 8, SCALE, None, None, page, None)
    };
    let (ranges, wide) = (&Tensor::new(&[[0i32, 4]], device)?, &Tensor::new(&[[0i64]], device)?);
    let (longer, signed) = (&Tensor::new(&[0u32, 4, 8], device)?, &Tensor::new(&[0i64, 8], device)?);
    refused(
        paged(offsets, table, Some(ranges), 8),
        "mm_prefix_ranges is i32 [1, 2]; expected i32 or u32 [1, ranges, 2]",
    );
    refused(paged(offsets, table, None, 32), "page_block_size is 32; expected the second of k's four extents");
    refused(paged(offsets, wide, None, 8), "the type of block_table is i64; expected u32 or i32");
    refused(paged(longer, table, None, 8), "the shape of seqlens_k is [3]; expected [2]");
    refused(flash_attn_varlen(q, q, q, signed, offsets, 8, 8, SCALE, false), "seqlens_q is i64 [2]; expected u32");
    Ok(())
}

/// A silent lack of gradients would leave a model's attention untrained.
fn gradients(device: &Device) -> Result<()> {
    let x = Var::from_tensor(&noise((1, 8, 1, 64), DType::BF16, 0, &Device::Cpu)?)?.to_device(device)?;
    let out = flash_attn(&x, &x, &x, SCALE, false)?.to_device(&Device::Cpu)?;
    refused(out.backward(), "backward is not supported for ferroflash");
    Ok(())
}

pub fn other_device(gpu: &Device) -> Result<()> {
    let (x, slopes) = (noise((1, 8, 2, 64), DType::BF16, 0, gpu)?, Tensor::new(&[0.5f32, 0.1], &Device::Cpu)?);
    refused(flash_attn_alibi(&x, &x, &x, &slopes, SCALE, false), "the device of alibi_slopes is Cpu; expected q's");
    Ok(())
}
