//! Gives a shape its packed lengths, ALiBi, sinks, dropout and backward pass.

use crate::args::{BackwardArgs, FeatureArgs, SplitArgs};
use crate::failure::{Result, refuse};
use crate::problem::{Dropout, Shape, Table};
use crate::terminal::report::notice;
use ferroflash::random;

/// Refuses a promise that has no bearing on `shape`, or that it breaks.
pub fn check_max_seqlen_q(shape: &Shape, args: &SplitArgs) -> Result<()> {
    let Some(most) = args.max_seqlen_q else { return Ok(()) };
    let Some(offsets) = shape.cache().and_then(|cache| cache.query_offsets.as_ref()) else {
        refuse!("--max-seqlen-q needs packed queries over a cache");
    };
    match offsets.windows(2).map(|pair| (pair[1] - pair[0]) as usize).max() {
        Some(longest) if longest > most => {
            refuse!("--max-seqlen-q is {most}; expected at least the longest sequence's {longest} queries")
        }
        _ => Ok(()),
    }
}

/// `shape` with the packed lengths, which replace its batch and lengths, and with dropout, the slopes and the
/// sinks. Those that it already has, from a file, win.
pub fn with_features(mut shape: Shape, args: &FeatureArgs, seed: u64) -> Result<Shape> {
    if !args.packed.is_empty() {
        let (queries, keys) = (&args.packed, if args.packed_k.is_empty() { &args.packed } else { &args.packed_k });
        if keys.len() != queries.len() {
            refuse!("--packed-k lists {} lengths; expected {}, like --packed", keys.len(), queries.len());
        }
        shape.extras_mut().offsets = Some([offsets("--packed", queries)?, offsets("--packed-k", keys)?]);
        for (extents, lengths) in [(&mut shape.q, queries), (&mut shape.k, keys), (&mut shape.v, keys)] {
            (extents.batch, extents.length) = (1, lengths.iter().sum());
        }
    }
    let (heads, extras) = (shape.q.heads, shape.extras_mut());
    let geometric = || (1..=heads).map(|head| (-8.0 * head as f32 / heads as f32).exp2()).collect();
    per_head("--alibi-slopes", args.alibi_slopes.as_deref(), heads, geometric, &mut extras.alibi_slopes)?;
    per_head("--sinks", args.sinks.as_deref(), heads, || random::normal(heads, !seed), &mut extras.sinks)?;
    let probability = args.dropout_p.filter(|&probability| probability > 0.0);
    extras.dropout = probability.map(|probability| Dropout { probability, state: [seed, 0] });
    Ok(shape)
}

pub fn with_backward(shape: Shape, args: BackwardArgs) -> Result<Shape> {
    let asked = [("--backward", args.backward), ("--dropout-p", shape.extras.dropout.is_some())];
    if let Some((flag, _)) = asked.iter().find(|(_, is_given)| *is_given && shape.cache().is_some()) {
        refuse!("{flag} does not run over a cache (`cache_seqlens` or --page-size); expected dense or packed keys");
    }
    if let Some((flag, _)) = asked.iter().find(|(_, is_given)| *is_given && shape.types.has_e4m3()) {
        refuse!("{flag} does not run on e4m3; expected f16 or bf16 queries, keys and values");
    }
    Ok(Shape { backward: args.backward, ..shape })
}

fn offsets(flag: &str, lengths: &[usize]) -> Result<Vec<i32>> {
    let total: u128 = lengths.iter().map(|&length| length as u128).sum();
    if total >= 1 << 30 {
        refuse!("the lengths of {flag} add up to {total}; expected under 2^30 tokens");
    }
    let ends = lengths.iter().scan(0, |end, &length| {
        *end += length as i32;
        Some(*end)
    });
    Ok([0].into_iter().chain(ends).collect())
}

/// Fills `table` as a flag asks, unless a file has filled it.
fn per_head(
    flag: &str,
    given: Option<&[f32]>,
    heads: usize,
    default: impl FnOnce() -> Vec<f32>,
    table: &mut Option<Table>,
) -> Result<()> {
    let Some(given) = given else { return Ok(()) };
    if let Some(value) = given.iter().find(|value| !value.is_finite()) {
        refuse!("{flag} holds {value}; expected finite numbers");
    }
    if table.is_some() {
        notice(format_args!("note: the file's tensor wins over {flag}"));
        return Ok(());
    }
    if heads >= 1 << 30 {
        refuse!("{flag} is asked for {heads} heads; expected under 2^30");
    }
    let values = match *given {
        [] => default(),
        [value] => vec![value; heads],
        _ if given.len() == heads => given.to_vec(),
        _ => refuse!("{flag} lists {} values; expected one, or one for each of the {heads} heads", given.len()),
    };
    *table = Some(Table::list(values));
    Ok(())
}
