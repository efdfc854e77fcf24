//! Turns data into the units of an erasure code's shards, and back.
//!
//! Invariant: a unit is used for a repair only if its checksum holds, and that is salted with its
//! place. Parity covers dead blocks too, so the checksums of the living ones would not be enough.

use crate::{Layout, Place, Pool, PoolError, Stripes};
use bytes::Bytes;
use futures_util::future::join_all;
use varve_cluster::StoreId;
use varve_code::COLUMN_BYTES;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Buffer, crc32c_salted, mix};

fn checksum(store: StoreId, layout: &Layout, stripe: u64, shard: u32, unit: &[u8]) -> [u8; 4] {
    let salt =
        [layout.epoch.into(), layout.number, stripe, shard.into()].into_iter().fold(store.0.into(), mix);
    crc32c_salted(salt, unit).to_le_bytes()
}

/// What each shard's piece takes for up to one stripe of data, and at which offset.
pub(crate) fn encode(
    store: StoreId,
    layout: &Layout,
    code: Stripes,
    offset_bytes: u64,
    data: &[u8],
) -> (u64, Vec<Bytes>) {
    assert!(offset_bytes.is_multiple_of(code.stripe_bytes()) && data.len() as u64 <= code.stripe_bytes());
    let stripe = offset_bytes / code.stripe_bytes();
    let unit = |bytes: &[u8]| {
        let mut unit = Buffer::with_capacity(code.stride_bytes() as usize);
        unit.push(bytes);
        unit.pad_to(code.coded_bytes());
        unit
    };
    let parts = data.chunks(code.unit_bytes as usize).chain(std::iter::repeat(&[][..]));
    let mut units: Vec<_> = parts.take(code.data_shards as usize).map(unit).collect();
    if layout.places.iter().any(|place| place.shard >= code.data_shards) {
        let (shards, mut parity) = (units.iter().map(|unit| &unit[..]).collect::<Vec<_>>(), Vec::new());
        varve_code::encode(&shards, code.parity_shards as usize, &mut |shard| parity.push(unit(shard)));
        units.extend(parity);
    }
    let finish = |(mut unit, shard): (Buffer, u32)| {
        let sum = checksum(store, layout, stripe, shard, &unit);
        unit.push(&sum);
        unit.pad_to_sector();
        unit.freeze()
    };
    (stripe * code.stride_bytes(), units.into_iter().zip(0..).map(finish).collect())
}

/// What reading a stripe came to.
pub struct Reading {
    /// The data shards, unless too few shards were good.
    pub units: Option<Vec<Bytes>>,
    /// The places that failed. Without an error, the bytes were wrong.
    pub faults: Vec<(Place, Option<PoolError>)>,
}

/// Reads the stripes of one segment.
pub struct StripeReader<'a> {
    pub pool: &'a dyn Pool,
    pub layout: &'a Layout,
    pub code: Stripes,
    /// These are read last.
    pub suspects: Vec<Place>,
}

impl StripeReader<'_> {
    /// Restores a range inside one unit from the same range of other shards. Nothing is checked.
    pub async fn restore(&self, offset_bytes: u64, length_bytes: usize) -> Option<Bytes> {
        let (stripe, shard, within) = self.code.locate(offset_bytes);
        let skip = within as usize % COLUMN_BYTES;
        let mut places = self.places();
        places.retain(|place| place.shard != shard);
        let start_bytes = stripe * self.code.stride_bytes() + within - skip as u64;
        let range = (start_bytes, (skip + length_bytes).next_multiple_of(COLUMN_BYTES));
        let reading = self.gather(places, range, false, |_, bytes| Some(bytes)).await;
        Some(reading.units?[shard as usize].slice(skip..skip + length_bytes))
    }

    /// Reads and checks as many units as it takes, or `all`.
    pub async fn read(&self, stripe: u64, all: bool) -> Reading {
        let (code, coded_bytes) = (self.code, self.code.coded_bytes());
        let check = |place: Place, bytes: Bytes| {
            let (unit, sum) = bytes.split_at(coded_bytes);
            let holds = checksum(self.pool.store(), self.layout, stripe, place.shard, unit) == sum;
            (holds || broken(Fault::TrustShards)).then(|| bytes.slice(..coded_bytes))
        };
        let range = (stripe * code.stride_bytes(), coded_bytes + size_of::<u32>());
        let mut reading = self.gather(self.places(), range, all, check).await;
        reading.units.iter_mut().flatten().for_each(|unit| unit.truncate(code.unit_bytes as usize));
        reading
    }

    fn places(&self) -> Vec<Place> {
        let mut places = self.pool.sources(self.layout, 0).into_vec();
        places.sort_by_key(|place| self.suspects.contains(place));
        places
    }

    async fn gather(
        &self,
        mut places: Vec<Place>,
        (offset_bytes, length_bytes): (u64, usize),
        all: bool,
        check: impl Fn(Place, Bytes) -> Option<Bytes>,
    ) -> Reading {
        let (data_shards, pieces) =
            (self.code.data_shards as usize, Layout { stripes: None, ..self.layout.at(vec![]) });
        let (mut shards, mut faults) =
            (vec![None::<Bytes>; self.code.protection().width as usize], Vec::new());
        loop {
            let lacking = data_shards.saturating_sub(shards.iter().flatten().count());
            let is_useful = |place: &mut Place| all || shards[place.shard as usize].is_none();
            let round: Vec<_> =
                places.extract_if(.., is_useful).take(if all { usize::MAX } else { lacking }).collect();
            if round.is_empty() {
                break;
            }
            let read = |place: &Place| self.pool.read(&pieces, *place, offset_bytes, length_bytes);
            for (place, outcome) in round.iter().zip(join_all(round.iter().map(read)).await) {
                match outcome
                    .map(|bytes| (bytes.len() == length_bytes).then(|| check(*place, bytes)).flatten())
                {
                    Ok(Some(bytes)) => shards[place.shard as usize] = Some(bytes),
                    outcome => faults.push((*place, outcome.err())),
                }
            }
        }
        if shards.iter().flatten().count() >= data_shards {
            let present: Vec<_> = shards.iter().map(Option::as_deref).collect();
            for (at, unit) in varve_code::restore(&present, data_shards) {
                shards[at] = Some(unit.into());
            }
        }
        Reading { units: shards.into_iter().take(data_shards).collect(), faults }
    }
}
