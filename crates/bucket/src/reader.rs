//! Gives the data of one version in order, reading a little ahead.

use crate::bucket::{Bucket, Opened, Source, detached};
use crate::budget::Room;
use crate::composed::Cursor;
use crate::fault::Outcome;
use crate::owner::content::{Read, Reading, Release};
use bytes::Bytes;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use varve_client::traffic::Access;
use varve_io::{LocalFuture, Payload};
use varve_store::{BLOCK_BYTES, touched, trim_to};

const BLOCK: u64 = BLOCK_BYTES as u64;
const MOST_FLIGHTS: usize = 4;

/// While it is held, the owner puts off freeing the blob.
pub(crate) struct Pin {
    pub bucket: Bucket,
    pub reading: Reading,
}

impl Drop for Pin {
    fn drop(&mut self) {
        // If this fails, the pin lapses in time.
        drop(self.bucket.send(Release(self.reading), ()));
    }
}

pub struct Reader {
    source: Source,
    /// The bytes of the blob that are yet to be asked for.
    ranges: VecDeque<Range<u64>>,
    flights: VecDeque<LocalFuture<'static, Outcome<(Payload, Room)>>>,
    /// For what was last given out.
    room: Option<Room>,
    cursor: Cursor,
}

impl Reader {
    pub(crate) fn new(opened: &Opened, range: Range<u64>) -> Self {
        assert!(range.start <= range.end && range.end <= opened.object.size_bytes);
        let whole = opened.parts.is_empty().then_some((0, opened.object.size_bytes));
        let (mut ranges, mut start) = (VecDeque::new(), 0);
        for (first, bytes) in
            opened.parts.iter().map(|part| (part.first_block * BLOCK, part.size_bytes)).chain(whole)
        {
            let (from, to) = (range.start.max(start), range.end.min(start + bytes));
            ranges.extend((from < to).then(|| first + from - start..first + to - start));
            start += bytes;
        }
        let (source, flights) = (opened.source.clone(), VecDeque::new());
        Self { source, ranges, flights, room: None, cursor: Cursor::default() }
    }

    /// The next bytes, or `None` at the end. After an error, or if this future is dropped, drop the reader.
    pub async fn next(&mut self) -> Outcome<Option<Payload>> {
        self.room = None;
        let pin = match &self.source {
            Source::Here(data) => return Ok(self.ranges.pop_front().map(|range| cut(data, range))),
            Source::Composed(plan) => return plan.next(&mut self.cursor, self.ranges.front_mut()).await,
            Source::Pinned(pin) => pin,
        };
        let pacer = pin.bucket.pacer();
        if !self.ranges.is_empty() {
            pacer.pay(0, 0).await;
        }
        // What waits for its rate must not hold the memory that all tenants share.
        let most_flights = if pacer.is_limited() { 1 } else { MOST_FLIGHTS };
        while let Some(range) = self.ranges.front_mut().filter(|_| self.flights.len() < most_flights) {
            let (budget, first) = (&pin.bucket.buckets.0.reading, range.start / BLOCK * BLOCK);
            let wanted_bytes = range.end.next_multiple_of(BLOCK) - first;
            let room = match budget.spare(wanted_bytes) {
                Some(room) => room,
                None if self.flights.is_empty() => budget.take(wanted_bytes).await,
                None => break,
            };
            let end = range.end.min(first + room.bytes());
            let start = std::mem::replace(&mut range.start, end);
            self.ranges.pop_front_if(|range| range.is_empty());
            self.flights.push_back(Box::pin(detached(fetch(pin.clone(), start..end, room))));
        }
        let Some(flight) = self.flights.pop_front() else { return Ok(None) };
        let (data, room) = flight.await?;
        self.room = Some(room);
        Ok(Some(data))
    }
}

async fn fetch(pin: Rc<Pin>, range: Range<u64>, room: Room) -> Outcome<(Payload, Room)> {
    let (offset, length) = (range.start, range.end - range.start);
    pin.bucket.pacer().charge(Access::Read, length);
    pin.bucket.pacer().probe.read(pin.reading.blob, offset, length);
    let _turn = pin.bucket.pacer().turn(length).await;
    let read = |session, may_locate| Read {
        session,
        reading: pin.reading,
        blocks: touched(offset, length),
        may_locate,
    };
    Ok((trim_to(pin.bucket.link.attachment.read(read).await?, offset, length), room))
}

fn cut(data: &[Bytes], range: Range<u64>) -> Payload {
    let (mut payload, mut start) = (Payload::new(), 0);
    for part in data {
        let (from, to) = ((range.start as usize).max(start), (range.end as usize).min(start + part.len()));
        payload.extend((from < to).then(|| part.slice(from - start..to - start)));
        start += part.len();
    }
    payload
}
