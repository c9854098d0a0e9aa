//! The row statistics: what the gradients need to know of a query's forward pass.

use super::Upstream;
use crate::reference::Row;
use crate::reference::compute::Forward;
use crate::reference::score_mod::Normaliser;
use crate::reference::vectors::{Vector, dot};
use rayon::prelude::*;

/// Rows whose outputs are held at one time.
const BATCH: usize = 1 << 14;

/// Each field is exact, then plain.
#[derive(Clone, Copy, Default)]
pub struct RowStats {
    pub normalisers: [Normaliser; 2],
    /// `dO . O`, less the LSE's gradient.
    pub deltas: [f64; 2],
}

/// From the reference's own forward pass.
pub fn computed(forward: &Forward, upstream: &Upstream, rows: &[Row]) -> Vec<RowStats> {
    let mut stats = Vec::with_capacity(rows.len());
    for batch in rows.chunks(BATCH) {
        let room = || Vector::new(forward.sizes().value_dim);
        stats.par_extend(forward.rows(batch).into_par_iter().map_init(room, |room, expected| {
            let deltas = [&expected.out, &expected.plain].map(|out| delta(forward, upstream, expected.row, out, room));
            RowStats { normalisers: expected.normalisers, deltas }
        }));
    }
    stats
}

/// From the trusted result, if there is one.
pub fn trusted(forward: &Forward, upstream: &Upstream, rows: &[Row]) -> Option<Vec<RowStats>> {
    let ((out, lse), sizes) = (upstream.trusted?, forward.sizes());
    let rooms = || [0, 1].map(|_| Vector::new(sizes.value_dim));
    let row_stats = |[first, second]: &mut [Vector; 2], &row: &Row| RowStats {
        normalisers: [Normaliser::from_lse(lse[row.place(sizes.rows())].into()); 2],
        deltas: [delta(forward, upstream, row, first.load(&out, row.index()), second); 2],
    };
    Some(rows.par_iter().map_init(rooms, row_stats).collect())
}

fn delta(forward: &Forward, upstream: &Upstream, row: Row, out: &[f64], room: &mut Vector) -> f64 {
    let dlse = upstream.dlse.map_or(0.0, |dlse| dlse[row.place(forward.sizes().rows())]);
    dot(room.load(&upstream.dout, row.index()), out) - f64::from(dlse)
}
