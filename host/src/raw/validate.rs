//! Turns a call into a [`Problem`], or says what is wrong with it. Only a refusal allocates.

use super::shapes::expect;
use super::{Backward, Forward, View, masks};
use crate::DType;
use crate::error::{Error, Result, require};
use crate::inputs::{CACHE_NAMES, DESCALE_NAMES, Inputs, OFFSET_NAMES, OptionalInputs};
use crate::problem::{Append, Cache, Gradients, Mla, NARROW_DIM, Operand, Problem, Rotary};
use crate::sizes::Sizes;
use ferroflash_kernels::params::Descale;
use ferroflash_kernels::wide::EXTRA_DIM;

const AXES: [&str; 4] = ["batch", "length", "head", "dim"];
pub(super) const ALIGNMENT: u64 = 16;
const LARGEST_DIM: usize = 512;

fn problem(call: &Forward, is_forward: bool) -> Result<Problem> {
    let (sizes, inputs) = (call.inputs.sizes()?, &call.inputs);
    let OptionalInputs { offsets, alibi_slopes, sinks, .. } = &inputs.optional;
    let [(k_name, k), (v_name, v)] = inputs.attended();
    let Sizes { dtype, batch, head_dim, value_dim, .. } = sizes;
    require!(matches!(dtype, DType::F16 | DType::Bf16 | DType::E4m3), "the type of q", "{dtype}", "f16, bf16 or e4m3");
    let drops = inputs.optional.dropout.is_some_and(|(probability, _)| probability > 0.0);
    let may_be_mla = is_forward && !drops && !sizes.has_qv && dtype != DType::E4m3 && head_dim > NARROW_DIM;
    let has_values_in_keys = may_be_mla && holds_values(k, v);
    // Before the strides, which a bad dim spoils too.
    check_dim("head_dim", head_dim - if has_values_in_keys { value_dim } else { 0 }, &sizes)?;
    check_dim("value_dim", value_dim, &sizes)?;
    check_serving(call, &sizes, drops)?;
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
        mla: match &inputs.optional.qv {
            Some(qv) => Some(Mla::Qv(operand("qv", qv)?)),
            None => has_values_in_keys.then_some(Mla::ValuesInKeys),
        },
        indices: inputs.optional.indices.as_ref().map(indices).transpose()?,
        softcap: call.options.checked_softcap()?,
        scale: call.options.scale_for(sizes.score_dim())?,
    };
    if let Some(splits) = call.options.splits {
        require!((1..=128).contains(&splits), "splits", "{splits}", "1 to 128");
    }
    Ok(problem)
}

pub(super) fn forward(call: &Forward) -> Result<Problem> {
    let problem = problem(call, true)?;
    writable("out", &call.out).map(|()| problem)
}

pub(super) fn backward(call: &Backward) -> Result<(Problem, Gradients)> {
    let Forward { inputs, out, lse: given_lse, .. } = &call.forward;
    require!(inputs.optional.cache.is_none(), "a cache", "given to a backward pass", "dense or packed keys");
    require!(given_lse.is_some(), "lse", "missing", "the one that the forward pass wrote");
    let problem = problem(&call.forward, false)?;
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

/// The kernels load vectors 16 bytes at a time, and the keys and values have the narrowest type.
fn check_dim(name: &str, dim: usize, sizes: &Sizes) -> Result<()> {
    let (step, note) = if sizes.kv_dtype == DType::E4m3 { (16, " in e4m3") } else { (8, "") };
    let largest = if sizes.dtype == DType::E4m3 { NARROW_DIM } else { LARGEST_DIM };
    if dim > largest {
        let may_be_mla = name == "head_dim" && largest == LARGEST_DIM && dim <= largest + EXTRA_DIM;
        let mla = if may_be_mla { "; 64 more in a forward pass whose v is a view of k's first columns" } else { "" };
        let accepted = format_args!("multiples of {step} up to {largest}{mla}");
        return Err(Error::unsupported(name, format_args!("{dim}{note}"), accepted));
    }
    require!(dim.is_multiple_of(step), "{name}", "{dim}{note}", "a multiple of {step} up to {largest}");
    Ok(())
}

/// Whether `v` is a view of all but up to [`EXTRA_DIM`] of the columns of `k`, whose other extents it has. Equal views
/// do not count, since a call may be planned with one made-up address for every tensor.
fn holds_values(k: &View, v: &View) -> bool {
    let last = k.shape().len() - 1;
    let is_alike = |axis: usize| k.shape()[axis] == 1 || k.strides()[axis] == v.strides()[axis];
    let extra = k.shape()[last]
        .checked_sub(v.shape()[last])
        .filter(|&extra| (1..=EXTRA_DIM).contains(&extra) && extra % 8 == 0);
    extra.is_some() && (k.is_empty() || k.address() == v.address() && (0..last).all(is_alike))
}

/// What `qv` and `indices` rule out, beyond the shapes.
fn check_serving(call: &Forward, sizes: &Sizes, drops: bool) -> Result<()> {
    for (name, _) in [("qv", sizes.has_qv), ("indices", sizes.has_indices)].into_iter().filter(|&(_, has)| has) {
        require!(!drops, "dropout", "given beside {name}", "only one of them");
        require!(sizes.dtype != DType::E4m3, "the type of q", "e4m3 beside {name}", "f16 or bf16");
    }
    let Sizes { head_dim, has_qv, has_indices, .. } = *sizes;
    require!(!has_qv || head_dim <= EXTRA_DIM, "head_dim", "{head_dim} beside qv", "at most {EXTRA_DIM}");
    let has_window = call.options.has_window();
    require!(!has_indices || !has_window, "a causal mask or a window", "given beside indices", "only one of them");
    Ok(())
}

fn indices(view: &View) -> Result<Operand> {
    list("indices", view).and_then(|_| Ok(masks::Broadcast::along("indices", view, &[0, 2, 3])?.rows))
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
    let table = |name, view: &View| list(name, view).and_then(|_| Ok(masks::Broadcast::of(name, view)?.rows));
    let rotary = |(crate::Rotary { cos, sin, interleaved }, [positions, dim]): (crate::Rotary<View>, [usize; 2])| {
        let (is_f32, cos, sin) = (cos.dtype() == DType::F32, table("rotary_cos", &cos)?, table("rotary_sin", &sin)?);
        Ok(Rotary { cos, sin, positions, dim, interleaved, is_f32 })
    };
    let has_values_in_keys = !targets[0].is_empty() && holds_values(&targets[0], &targets[1]);
    if has_values_in_keys {
        let is_alike = holds_values(&inputs.k, &inputs.v);
        require!(is_alike, "v", "apart from k", "a view of k's first columns, as v_cache is of k_cache's");
        let accepted = "the rotary columns as q, k and k_cache, and the others as qv, v and v_cache";
        require!(sizes.rotary.is_none(), "rotary embedding", "given for keys that contain their values", "{accepted}");
    }
    Ok(Append {
        k: operand("k", &inputs.k)?,
        v: operand("v", &inputs.v)?,
        has_values_in_keys,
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
pub(crate) fn list(name: &str, view: &View) -> Result<u64> {
    if view.is_empty() {
        return Ok(0);
    }
    let strides = view.strides();
    let adjacent = strides.last() == Some(&1) || view.shape().last() == Some(&1);
    require!(adjacent, "the list of strides of {name}", "{strides:?}", "a last stride of 1");
    aligned(name, view.address(), view.dtype().bytes() as u64)
}

pub(crate) fn descale(name: &str, view: Option<&View>) -> Result<Descale> {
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
