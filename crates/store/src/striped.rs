//! Reads cells of an erasure-coded segment whose own shard cannot give them.
//!
//! Invariant: a restored cell is checked like any other.

use crate::cell::{self, CELL_BYTES, Coder, Wanted};
use crate::media::{Cells, Media, Miss};
use bytes::Bytes;
use smallvec::smallvec;
use varve_pool::{Layout, PoolError, StripeReader, Stripes};

/// Splits cells in slot order by the stripe that they lie in.
pub fn by_stripe(code: Stripes, cells: &[Wanted]) -> impl Iterator<Item = (u64, &[Wanted])> {
    let stripe = move |wanted: &Wanted| code.locate(cell::offset_of(wanted.slot)).0;
    cells.chunk_by(move |a, b| stripe(a) == stripe(b)).map(move |cells| (stripe(&cells[0]), cells))
}

/// A cell of a stripe whose data shards are `units`.
pub fn cell_in(code: Stripes, units: &[Bytes], coder: &Coder, wanted: &Wanted) -> Result<Bytes, Miss> {
    let (_, shard, within) = code.locate(cell::offset_of(wanted.slot));
    coder.open(&units[shard as usize], within as usize, *wanted).map_err(|_| Miss::Lost)
}

impl Media {
    fn stripes<'a>(&'a self, layout: &'a Layout, code: Stripes) -> StripeReader<'a> {
        StripeReader { pool: &*self.pool, layout, code, suspects: self.bad(layout.number) }
    }

    /// The data shards of one stripe. Marks the shards that it finds damaged, among `all` if asked.
    pub async fn read_stripe(
        &self,
        layout: &Layout,
        code: Stripes,
        stripe: u64,
        all: bool,
    ) -> Result<Vec<Bytes>, Miss> {
        let (reading, mut miss) = (self.stripes(layout, code).read(stripe, all).await, Miss::Lost);
        for (place, error) in reading.faults {
            if matches!(error, None | Some(PoolError::BadPiece)) {
                self.accuse(layout.number, place);
            }
            miss = miss.max(error.map_or(Miss::Lost, Miss::from));
        }
        reading.units.ok_or(miss)
    }

    /// The cells lie in one unit.
    pub(crate) async fn read_coded(
        &self,
        layout: &Layout,
        code: Stripes,
        salt: u64,
        wanted: &[Wanted],
    ) -> Cells {
        let (first, last) = (wanted[0].slot, wanted[wanted.len() - 1].slot);
        let (stripe, shard, _) = code.locate(cell::offset_of(first));
        let mut cells: Cells = smallvec![Err(Miss::Lost); wanted.len()];
        if let Some(place) = self.pool.sources(layout, 0).into_iter().find(|place| place.shard == shard) {
            cells = self.read_from(layout, place, salt, wanted).await;
        }
        if cells.iter().all(Result::is_ok) {
            return cells;
        }

        let coder = match self.coder(layout, salt) {
            Ok(coder) => coder,
            Err(miss) => return smallvec![Err(miss); wanted.len()],
        };
        // The same range of the other shards is cheap, but one of them may be wrong as well.
        let length_bytes = (last - first + 1) as usize * CELL_BYTES;
        if let Some(bytes) = self.stripes(layout, code).restore(cell::offset_of(first), length_bytes).await {
            for (cell, wanted) in cells.iter_mut().zip(wanted).filter(|(cell, _)| cell.is_err()) {
                let at = (wanted.slot - first) as usize * CELL_BYTES;
                // A copy, so that a few blocks do not hold on to a whole unit.
                if let Ok(restored) =
                    coder.open(&Bytes::copy_from_slice(&bytes[at..at + CELL_BYTES]), 0, *wanted)
                {
                    *cell = Ok(restored);
                }
            }
        }
        if cells.iter().any(Result::is_err) {
            let units = self.read_stripe(layout, code, stripe, false).await;
            for (cell, wanted) in cells.iter_mut().zip(wanted).filter(|(cell, _)| cell.is_err()) {
                *cell = units
                    .as_ref()
                    .map_err(|miss| *miss)
                    .and_then(|units| cell_in(code, units, &coder, wanted));
            }
        }
        cells
    }
}
