//! Turns a call into a [`Problem`], or says what is wrong with it. Only a refusal allocates.

use super::shapes::expect;
use super::{Backward, Forward, View, masks};
use crate::DType;
use crate::error::{Error, Result, require};
use crate::inputs::{CACHE_NAMES, DESCALE_NAMES, Inputs, OFFSET_NAMES, OptionalInputs};
use crate::problem::{Append, Cache, Gradients, Operand, Problem, Rotary};
use crate::sizes::Sizes;
use ferroflash_kernels::params::Descale;

const AXES: [&str; 4] = ["batch", "length", "head", "dim"];
pub(super) const ALIGNMENT: u64 = 16;
const LARGEST_DIM: usize = 256;

fn problem(call: &Forward) -> Result<Problem> {
    let (sizes, inputs) = (call.inputs.sizes()?, &call.inputs);
    let OptionalInputs { offsets, alibi_slopes, sinks, .. } = &inputs.optional;
    let [(k_name, k), (v_name, v)] = inputs.attended();
    let Sizes { dtype, kv_dtype, batch, head_dim, value_dim, .. } = sizes;
    require!(matches!(dtype, DType::F16 | DType::Bf16 | DType::E4m3), "the type of q", "{dtype}", "f16, bf16 or e4m3");
    // Before the strides, which a bad dim spoils too.
    check_dim("head_dim", head_dim, kv_dtype)?;
    check_dim("value_dim", value_dim, kv_dtype)?;
    let out_dtype = if dtype == DType::E4m3 { call.out.dtype() } else { dtype };
    require!(matches!(out_dtype, DType::F16 | DType::Bf16), "the type of out", "{out_dtype}", "f16 or bf16");
    expect("out", &call.out, out_dtype, &sizes.out())?;
    let descale = |which: usize| descale(DESCALE_NAMES[which], inputs.optional.descales[which].as_ref());
    let problem = Problem {
        sizes,
        options: call.options,
        out_dtype,
        descales: [descale(0)?, descale(1)?, descale(2)?],
        q: operand("q", &inputs.q)?,
        k: operand(k_name, k)?,
        v: operand(v_name, v)?,
        out: operand("out", &call.out)?,
        lse: call.lse.map_or(Ok(0), |view| lse("lse", &view, &sizes))?,
        offsets: match inputs.optional.query_offsets() {
            Some(q) => Some([list(OFFSET_NAMES[0], q)?, offsets.map_or(Ok(0), |[_, k]| list(OFFSET_NAMES[1], &k))?]),
            None => None,
        },
        cache: inputs.optional.cache.as_ref().map(cache).transpose()?,
        append: inputs.targets.as_ref().map(|targets| append(inputs, targets, &sizes)).transpose()?,
        alibi: alibi_slopes.map_or(Ok(0), |view| list("alibi_slopes", &view))?,
        alibi_batch_stride: match alibi_slopes {
            Some(view) if view.shape().len() == 2 && batch > 1 => view.strides()[0],
            _ => 0,
        },
        sinks: sinks.map_or(Ok(0), |view| list("sinks", &view))?,
        dropout: inputs
            .optional
            .dropout
            .filter(|&(p, _)| p > 0.0)
            .map(|(p, state)| Ok((p, list("rng_state", &state)?)))
            .transpose()?,
        masks: masks::masks(&inputs.optional, &sizes)?,
        softcap: call.options.checked_softcap()?,
        scale: call.options.scale_for(head_dim)?,
    };
    if let Some(splits) = call.options.splits {
        require!((1..=128).contains(&splits), "splits", "{splits}", "1 to 128");
    }
    Ok(problem)
}

pub(super) fn forward(call: &Forward) -> Result<Problem> {
    let problem = problem(call)?;
    writable("out", &call.out).map(|()| problem)
}

pub(super) fn backward(call: &Backward) -> Result<(Problem, Gradients)> {
    let Forward { inputs, out, lse: given_lse, .. } = &call.forward;
    require!(inputs.optional.cache.is_none(), "a cache", "given to a backward pass", "dense or packed keys");
    require!(given_lse.is_some(), "lse", "missing", "the one that the forward pass wrote");
    let problem = problem(&call.forward)?;
    let sizes = &problem.sizes;
    sizes.expect_differentiable()?;
    expect("dout", &call.dout, sizes.dtype, out.shape())?;
    let gradient = |name, gradient: &View, input: &View| {
        expect(name, gradient, sizes.dtype, input.shape())?;
        writable(name, gradient).and_then(|()| operand(name, gradient))
    };
    let dsinks = |view: View| {
        require!(inputs.optional.sinks.is_some(), "dsinks", "given alone", "it only in a call with sinks");
        expect("dsinks", &view, DType::F32, &[sizes.heads]).and_then(|()| list("dsinks", &view))
    };
    let [dq, dk, dv] = &call.gradients;
    let gradients = Gradients {
        dout: operand("dout", &call.dout)?,
        dlse: call.dlse.map_or(Ok(0), |view| lse("dlse", &view, sizes))?,
        inputs: [gradient("dq", dq, &inputs.q)?, gradient("dk", dk, &inputs.k)?, gradient("dv", dv, &inputs.v)?],
        dsinks: call.dsinks.map_or(Ok(0), dsinks)?,
        dbias: call.dbias.map_or(Ok(None), |view| masks::dbias(&view, &inputs.optional, sizes))?,
        has_all_keys: !call.is_partial,
    };
    Ok((problem, gradients))
}

/// The kernels load vectors 16 bytes at a time. `dtype` is that of the keys and values, which is the narrowest.
fn check_dim(name: &str, dim: usize, dtype: DType) -> Result<()> {
    let (step, note) = if dtype == DType::E4m3 { (16, " in e4m3") } else { (8, "") };
    if dim > LARGEST_DIM {
        let accepted = format_args!("multiples of {step} up to {LARGEST_DIM}");
        return Err(Error::unsupported(name, format_args!("{dim}{note}"), accepted));
    }
    require!(dim.is_multiple_of(step), "{name}", "{dim}{note}", "a multiple of {step} up to {LARGEST_DIM}");
    Ok(())
}

fn cache(cache: &crate::Cache<View>) -> Result<Cache> {
    let optional = |name, view: &Option<View>| view.as_ref().map_or(Ok(0), |view| list(name, view));
    Ok(Cache {
        lengths: list("cache_seqlens", &cache.seqlens)?,
        rows: optional("cache_batch_idx", &cache.batch_idx)?,
        left_pads: optional("cache_leftpad", &cache.leftpad)?,
        table: optional("block_table", &cache.block_table)?,
        table_stride: cache.block_table.filter(|table| table.shape()[0] > 1).map_or(0, |table| table.strides()[0]),
    })
}

fn append(inputs: &Inputs<View>, targets: &[View; 2], sizes: &Sizes) -> Result<Append> {
    CACHE_NAMES.iter().zip(targets).try_for_each(|(name, cache)| writable(name, cache))?;
    let table = |name, view: &View| {
        let (shape, strides) = (view.shape(), view.strides());
        operand(name, &View::new(view.address(), view.dtype(), &[shape[0], 1, shape[1]], &[strides[0], 0, strides[1]])?)
    };
    let rotary = |(crate::Rotary { cos, sin, interleaved }, [positions, dim]): (crate::Rotary<View>, [usize; 2])| {
        Ok(Rotary { cos: table("rotary_cos", &cos)?, sin: table("rotary_sin", &sin)?, positions, dim, interleaved })
    };
    Ok(Append {
        k: operand("k", &inputs.k)?,
        v: operand("v", &inputs.v)?,
        rotary: inputs.optional.rotary.zip(sizes.rotary).map(rotary).transpose()?,
    })
}

pub(crate) fn writable(name: &str, view: &View) -> Result<()> {
    let strides = view.strides();
    require!(is_disjoint(view), "the list of strides of {name}", "{strides:?}", "strides that keep its rows apart");
    Ok(())
}

pub(crate) fn aligned(name: &str, address: u64, alignment: u64) -> Result<u64> {
    let usable = address != 0 && address.is_multiple_of(alignment);
    require!(usable, "the address of {name}", "{address:#x}", "a non-null address aligned to {alignment} bytes");
    Ok(address)
}

pub(crate) fn operand(name: &str, view: &View) -> Result<Operand> {
    if view.is_empty() {
        return Ok(Operand::default());
    }
    let (shape, strides) = (view.shape(), view.strides());
    let dim_stride = strides[shape.len() - 1];
    require!(dim_stride == 1 || shape[shape.len() - 1] == 1, "the dim stride of {name}", "{dim_stride}", "1");
    let stride = |index: usize| {
        // A packed tensor has no batch axis.
        let own = (index + shape.len()).checked_sub(AXES.len()).filter(|&own| shape[own] > 1);
        let (axis, stride) = (AXES[index], own.map_or(0, |own| strides[own]));
        let bytes = stride.saturating_mul(view.dtype().bytes() as u64);
        require!(bytes < 1 << 40, "the {axis} stride of {name}", "{stride} elements", "under 2^40 bytes");
        let whole = bytes.is_multiple_of(ALIGNMENT);
        require!(whole, "the {axis} stride of {name}", "{stride} elements", "a multiple of {ALIGNMENT} bytes");
        Ok(bytes)
    };
    let address = aligned(name, view.address(), ALIGNMENT)?;
    Ok(Operand { address, batch_stride: stride(0)?, row_stride: stride(1)?, head_stride: stride(2)? })
}

/// The address of numbers that are adjacent along their last axis, or 0 if there are none.
pub(super) fn list(name: &str, view: &View) -> Result<u64> {
    if view.is_empty() {
        return Ok(0);
    }
    let strides = view.strides();
    let adjacent = strides.last() == Some(&1) || view.shape().last() == Some(&1);
    require!(adjacent, "the list of strides of {name}", "{strides:?}", "a last stride of 1");
    aligned(name, view.address(), view.dtype().bytes() as u64)
}

fn descale(name: &str, view: Option<&View>) -> Result<Descale> {
    let Some(view) = view.filter(|view| !view.is_empty()) else { return Ok(Descale::default()) };
    let (shape, strides) = (view.shape(), view.strides());
    let stride = |from_end: usize| {
        let stride = shape.len().checked_sub(from_end).filter(|&axis| shape[axis] > 1).map_or(0, |axis| strides[axis]);
        require!(stride <= u32::MAX.into(), "the list of strides of {name}", "{strides:?}", "strides under 2^32");
        Ok(stride * size_of::<f32>() as u64)
    };
    let address = aligned(name, view.address(), size_of::<f32>() as u64)?;
    Ok(Descale { address, batch_stride: stride(2)?, head_stride: stride(1)? })
}

fn lse(name: &str, view: &View, sizes: &Sizes) -> Result<u64> {
    expect(name, view, DType::F32, &sizes.lse()).and_then(|()| compact(name, view))
}

/// The address of numbers that lie in row-major order without gaps, or 0 if there are none.
pub(super) fn compact(name: &str, view: &View) -> Result<u64> {
    if view.is_empty() {
        return Ok(0);
    }
    let compact = View::contiguous(0, view.dtype(), view.shape())?;
    let (strides, wanted) = (view.strides(), compact.strides());
    let is_compact = (0..strides.len()).all(|axis| view.shape()[axis] == 1 || strides[axis] == wanted[axis]);
    require!(is_compact, "the list of strides of {name}", "{strides:?}", "{wanted:?}");
    aligned(name, view.address(), view.dtype().bytes() as u64)
}

/// Whether each axis, taken in order of stride, steps over all that the smaller ones cover.
fn is_disjoint(view: &View) -> bool {
    if view.is_empty() {
        return true;
    }
    let axis = |axis| view.shape().get(axis).map_or((0, 1), |&extent| (view.strides()[axis], extent as u64));
    let mut axes: [_; 4] = std::array::from_fn(axis);
    axes.sort_unstable();
    let step = |covered, (stride, extent)| (extent == 1 || stride >= covered).then(|| covered + stride * (extent - 1));
    axes.into_iter().try_fold(1, step).is_some()
}
