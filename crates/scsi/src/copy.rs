//! EXTENDED COPY, by reference where the blocks line up in one store.
//!
//! Invariant: it reaches only volumes to which the initiator could log in with what it has proved.

use crate::blocks::{STEP_BYTES, steps};
use crate::cdb::{Cdb, number};
use crate::sense::{Failure, Outcome, Sense, ensure};
use crate::{Disk, Reply};
use bytes::{BufMut, Bytes};
use std::rc::Rc;
use varve_fabric::{Unit, names};
use varve_volume::{Identity, Profile};

const MOST_TARGETS: usize = 8;
const MOST_SEGMENTS: usize = 16;
const TARGET_BYTES: usize = 32;
const SEGMENT_BYTES: usize = 28;
const MOST_LIST_BYTES: usize = 1024;

/// What RECEIVE COPY RESULTS tells of the last copy that asked for that.
#[derive(Clone, Copy)]
pub struct Done {
    list: u8,
    segments: u16,
    bytes: u64,
    has_failed: bool,
}

#[derive(Debug, PartialEq)]
struct Segment {
    /// Each is an index among the targets, and a sector.
    from: (usize, u64),
    to: (usize, u64),
    sectors: u64,
    counts_destination: bool,
}

/// A target is `None` unless it has a name of the kind that volumes have.
fn parse(list: &[u8]) -> Outcome<(Vec<Option<u64>>, Vec<Segment>)> {
    let (head, rest) = list.split_at_checked(16).ok_or(Sense::LIST_LENGTH)?;
    let (target_bytes, segment_bytes) = (number(&head[2..4]) as usize, number(&head[8..12]) as usize);
    let described_bytes = target_bytes + segment_bytes;
    ensure(described_bytes <= MOST_LIST_BYTES && described_bytes <= rest.len(), Sense::LIST_LENGTH)?;
    ensure(number(&head[12..]) == 0, Sense::BAD_PARAMETER)?;
    ensure(target_bytes <= MOST_TARGETS * TARGET_BYTES, Sense::TOO_MANY_TARGETS)?;
    ensure(segment_bytes <= MOST_SEGMENTS * SEGMENT_BYTES, Sense::TOO_MANY_SEGMENTS)?;
    let target = |target: &[u8]| {
        ensure(target[0] == 0xe4, Sense::UNKNOWN_TARGET_TYPE)?;
        ensure(target.len() == TARGET_BYTES, Sense::LIST_LENGTH)?;
        let is_disk_with_naa = target[1] & 0x1f == 0 && target[5] & 0x3f == 3 && target[7] == 8;
        Ok(is_disk_with_naa.then(|| number(&target[8..16])))
    };
    let segment = |segment: &[u8]| {
        ensure(segment[0] == 0x02, Sense::UNKNOWN_SEGMENT_TYPE)?;
        ensure(segment.len() == SEGMENT_BYTES && number(&segment[2..4]) == 24, Sense::LIST_LENGTH)?;
        Ok(Segment {
            from: (number(&segment[4..6]) as usize, number(&segment[12..20])),
            to: (number(&segment[6..8]) as usize, number(&segment[20..])),
            sectors: number(&segment[10..12]),
            counts_destination: segment[1] & 2 != 0,
        })
    };
    let (targets, segments) = rest[..described_bytes].split_at(target_bytes);
    let targets = targets.chunks(TARGET_BYTES).map(target).collect::<Outcome<_>>()?;
    Ok((targets, segments.chunks(SEGMENT_BYTES).map(segment).collect::<Outcome<_>>()?))
}

async fn copy(source: &Unit, destination: &Unit, segment: &Segment) -> Outcome<u64> {
    let length =
        segment.sectors * if segment.counts_destination { destination } else { source }.sector_bytes();
    let offset = |unit: &Unit, sector: u64| {
        let room = unit.sectors().checked_sub(sector)? * unit.sector_bytes();
        (length <= room && length.is_multiple_of(unit.sector_bytes())).then(|| sector * unit.sector_bytes())
    };
    let from = offset(source, segment.from.1).ok_or(Sense::COPY_ABORTED)?;
    let to = offset(destination, segment.to.1).ok_or(Sense::COPY_ABORTED)?;
    let identity = source.profile().identity;
    let overlaps = identity == destination.profile().identity && from.abs_diff(to) < length;
    let shared = if overlaps {
        0
    } else {
        destination.volume.copy((&source.target, identity), from, to, length).await?
    };
    let mut rest: Vec<_> = steps(length - shared, STEP_BYTES).collect();
    if to > from {
        // So that nothing is overwritten before it is read.
        rest.reverse();
    }
    for (at, step) in rest {
        let data = source.volume.read(from + shared + at, step as u32).await?;
        destination.volume.write(to + shared + at, data.concat().into()).await?;
    }
    Ok(length)
}

impl Disk {
    async fn reach(&self, name: Option<u64>) -> Outcome<Rc<Unit>> {
        let Unit { client, visitor, nexus, .. } = &*self.unit;
        if name == Some(self.unit.world_wide_name()) {
            return Ok(self.unit.clone());
        }
        let is_wanted = |profile: &Profile| {
            let chap = profile.settings.export(visitor.protocol).and_then(|export| export.chap.as_ref());
            name == Some(names::world_wide(visitor.fabric.site.cluster(), profile.identity))
                && chap.is_none_or(|chap| Some(chap) == self.credential.as_ref())
        };
        let attach = async {
            let profile = visitor.discover(client).await.ok()?.into_iter().find(is_wanted)?;
            let target = varve_volume::find(client, &profile.name).await.ok()?;
            let path = format!("copy {:x}", varve_io::entropy());
            let identity = Identity { name: nexus.clone(), path };
            Unit::attach(client, visitor.clone(), (profile, target), identity)
                .await
                .ok()
                .inspect(|helper| self.unit.employ(helper))
        };
        attach.await.ok_or(Sense::COPY_TARGET_UNREACHABLE.into())
    }

    pub(crate) async fn extended_copy(&self, cdb: &Cdb, data: Bytes) -> Outcome {
        if cdb.data_bytes() == 0 {
            return Ok(Reply::default());
        }
        let list = data.get(..cdb.data_bytes() as usize).ok_or(Sense::LIST_LENGTH)?;
        let (targets, segments) = parse(list)?;
        let (_turn, mut units) = (self.workbench.lock().await, vec![]);
        self.look(None).await?;
        for name in targets {
            units.push(self.reach(name).await?);
        }
        let mut done = Done { list: list[0], segments: 0, bytes: 0, has_failed: false };
        let all = async {
            for segment in &segments {
                let unit = |index: usize| units.get(index).ok_or(Sense::COPY_TARGET_UNREACHABLE);
                // A new login may have replaced this session, which another volume's does not show.
                self.unit.refresh().await?;
                done.bytes += copy(unit(segment.from.0)?, unit(segment.to.0)?, segment).await?;
                done.segments += 1;
            }
            Ok(Reply::took(cdb.data_bytes()))
        };
        let outcome: Outcome = all.await;
        done.has_failed = outcome.is_err();
        self.last_copy.set((list[1] & 0x18 == 0).then_some(done));
        // The session that was lost may be the other volume's.
        outcome.map_err(|failure| {
            if failure == Failure::Lost { Sense::COPY_TARGET_UNREACHABLE.into() } else { failure }
        })
    }

    pub(crate) fn copy_results(&self, cdb: &Cdb) -> Outcome<Vec<u8>> {
        if cdb.action() == 0 {
            let done = self.last_copy.get().filter(|done| done.list == cdb.0[2]).ok_or(Sense::bad_byte(2))?;
            let mut out = vec![0, 0, 0, 8, 1 + u8::from(done.has_failed)];
            // In units of bytes, or of KiB.
            let (unit, count) =
                u32::try_from(done.bytes).map_or((1, (done.bytes >> 10) as u32), |bytes| (0, bytes));
            out.put_u16(done.segments);
            out.push(unit);
            out.put_u32(count);
            return Ok(out);
        }
        let sector_bytes = self.unit.sector_bytes() as u32;
        // A list needs no identifier.
        let mut out = vec![0, 0, 0, 42, 1, 0, 0, 0];
        out.put_u16(MOST_TARGETS as u16);
        out.put_u16(MOST_SEGMENTS as u16);
        out.put_u32(MOST_LIST_BYTES as u32);
        out.put_u32(u32::from(u16::MAX) / 8 * 8 * sector_bytes);
        out.resize(34, 0);
        // One copy at a time, and two kinds of descriptor.
        out.extend([0, 1, 1, sector_bytes.ilog2() as u8, 0, 0, 0, 0, 0, 2, 0x02, 0xe4]);
        Ok(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn list() -> Vec<u8> {
        let mut list = vec![0; 16 + TARGET_BYTES + SEGMENT_BYTES];
        for (at, byte) in
            [(3, 32), (11, 28), (16, 0xe4), (21, 3), (23, 8), (31, 9), (48, 2), (51, 24), (59, 5), (75, 7)]
        {
            list[at] = byte;
        }
        list
    }

    #[test]
    fn a_list_is_read() {
        let segment = Segment { from: (0, 0), to: (0, 7), sectors: 5, counts_destination: false };
        assert_eq!(parse(&list()), Ok((vec![Some(9)], vec![segment])));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_list_gives_no_more_than_it_holds(at in 0..76usize, byte: u8, length in 0..120usize) {
            let mut list = list();
            list[at] = byte;
            list.resize(length, 0);
            if let Ok((targets, segments)) = parse(&list) {
                prop_assert!(16 + targets.len() * TARGET_BYTES + segments.len() * SEGMENT_BYTES <= length);
            }
        }
    }
}
