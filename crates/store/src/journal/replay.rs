//! Replays the journal from a checkpoint's cut. It applies effects, and reads no index.
//!
//! Invariant: the journal ends only where no copy has a whole frame, at least one copy was read
//! there, and no later frame says that more was durable. Anything else is damage, and is reported.

use super::frame::{Framer, HEADER_BYTES, Header};
use super::{Position, Use};
use crate::cell::{self, CELL_BYTES, Wanted};
use crate::key::Address;
use crate::owner::Owner;
use bytes::Bytes;
use std::collections::BTreeMap;
use varve_cluster::DriveId;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Result, SECTOR_BYTES, breathe, error, fail};
use varve_pool::{Layout, Place};

const WINDOW_BYTES: usize = 2 << 20;

/// One fenced copy of a segment, read through a window.
struct Source {
    place: Place,
    window: (u64, Bytes),
}

struct Segment<'a> {
    owner: &'a Owner,
    layout: &'a Layout,
    framer: Framer,
    sources: Vec<Source>,
}

/// What the copies together have at one offset.
#[derive(Default)]
struct Finding {
    head: Option<(Header, Bytes)>,
    good_cells: Vec<Option<Bytes>>,
    /// Some copy was read without an error.
    read: bool,
    lacking: Vec<Place>,
}

pub async fn replay(owner: &Owner, fenced: &[DriveId], granted: &[u64]) -> Result<()> {
    let (view, cut) = (owner.view(), owner.fresh.borrow().position);
    let journal = || view.journal.keys().filter(|number| !granted.contains(number));
    let open = |number| Segment::new(owner, &view.journal[&number], fenced);

    // The newest segment that was begun leads back, through sealed lengths, to the cut.
    let mut previous = BTreeMap::new();
    for &number in journal().filter(|number| **number != cut.segment) {
        previous.extend(open(number)?.previous().await?.map(|found| (number, found)));
    }
    let mut chain = vec![(previous.keys().next_back().copied().unwrap_or(cut.segment), None)];
    while let Some(&(number, _)) = chain.last().filter(|(number, _)| *number != cut.segment) {
        let (before, sealed_bytes) = *previous.get(&number).ok_or_else(|| damaged(number, 0))?;
        chain.push((before, Some(sealed_bytes).filter(|_| !broken(Fault::IgnoreSealedLength))));
    }

    let mut used: BTreeMap<_, _> =
        journal().map(|number| (*number, Use { length_bytes: 0, sealed: true })).collect();
    for (number, sealed_bytes) in chain.into_iter().rev() {
        let start_bytes = if number == cut.segment { cut.offset_bytes } else { 0 };
        match used.get_mut(&number) {
            Some(used) => used.length_bytes = open(number)?.replay(start_bytes, sealed_bytes).await?,
            None if sealed_bytes.is_none_or(|sealed| sealed == start_bytes) => {}
            None => return Err(damaged(number, start_bytes)),
        }
    }
    for number in granted {
        let flushed_bytes = view.tree.segments.get(number).map_or(0, |segment| segment.length_bytes);
        let replayed_bytes = owner.journal.used.borrow().get(number).map_or(0, |used| used.length_bytes);
        used.insert(*number, Use { length_bytes: flushed_bytes.max(replayed_bytes), sealed: true });
    }
    owner.journal.used.replace(used);
    let unseen = |number| view.journal[number].places.iter().any(|place| !fenced.contains(&place.drive()));
    owner.tail_in_doubt.set(owner.media.marks() > 0 || journal().any(unseen));
    Ok(())
}

fn damaged(segment: u64, offset_bytes: u64) -> varve_io::Error {
    error!(
        Damaged,
        "acknowledged writes are damaged on every working copy (journal segment {segment}, byte {offset_bytes})"
    )
}

impl<'a> Segment<'a> {
    fn new(owner: &'a Owner, layout: &'a Layout, fenced: &[DriveId]) -> Result<Self> {
        let places = layout.places.iter().filter(|place| fenced.contains(&place.drive()));
        let mut sources: Vec<_> =
            places.map(|place| Source { place: *place, window: (0, Bytes::new()) }).collect();
        if broken(Fault::FirstTail) {
            sources.truncate(1);
        }
        Ok(Self { owner, layout, framer: owner.framer(layout)?, sources })
    }

    fn unreadable(&self) -> varve_io::Error {
        if self.layout.is_outside() {
            return error!(Unavailable, "its journal cannot be read from Ceph");
        }
        let drives: Vec<_> = self.layout.places.iter().map(|place| place.drive().to_string()).collect();
        error!(Unavailable, "part of its journal is on {}, and no copy can be read", drives.join(" and "))
    }

    /// `None` after an error. The result is short where the piece ends.
    async fn fetch(&mut self, source: usize, offset_bytes: u64, length_bytes: usize) -> Option<Bytes> {
        if length_bytes == 0 {
            return Some(Bytes::new());
        }
        let Source { place, window } = &mut self.sources[source];
        if offset_bytes < window.0 || offset_bytes + length_bytes as u64 > window.0 + window.1.len() as u64 {
            let read = |length_bytes| self.owner.pool().read(self.layout, *place, offset_bytes, length_bytes);
            let bytes = match read(length_bytes.max(WINDOW_BYTES)).await {
                Ok(bytes) => bytes,
                Err(_) => read(length_bytes).await.ok()?,
            };
            *window = (offset_bytes, bytes);
        }
        let start = (offset_bytes - window.0) as usize;
        Some(window.1.slice(start..window.1.len().min(start + length_bytes)))
    }

    /// The segment before this one and its sealed length, or `None` if this one was never begun.
    async fn previous(&mut self) -> Result<Option<(u64, u64)>> {
        let mut read = false;
        for source in 0..self.sources.len() {
            let Some(bytes) = self.fetch(source, 0, HEADER_BYTES).await else { continue };
            if let Some(header) = Header::parse(&self.framer, 0, &bytes) {
                return Ok(Some((header.previous_segment.get(), header.previous_bytes.get().into())));
            }
            read = true;
        }
        if !read {
            return Err(self.unreadable());
        }
        if self.was_durable(0).await? { Err(damaged(self.layout.number, 0)) } else { Ok(None) }
    }

    /// Whether a later frame says that the one at `offset_bytes` was acknowledged.
    async fn was_durable(&mut self, offset_bytes: u64) -> Result<bool> {
        for source in (0..self.sources.len()).filter(|_| !broken(Fault::DamageIsTornTail)) {
            let (mut at, mut errors) = (offset_bytes, 0);
            while errors < 64 {
                at += SECTOR_BYTES as u64;
                match self.fetch(source, at, HEADER_BYTES).await {
                    // Ceph has no bad sectors to skip.
                    None if self.layout.is_outside() => return Err(self.unreadable()),
                    None => errors += 1,
                    Some(bytes) if bytes.is_empty() => break,
                    Some(bytes) => {
                        let later = Header::parse(&self.framer, at, &bytes);
                        if later.is_some_and(|later| u64::from(later.durable_bytes.get()) > offset_bytes) {
                            return Ok(true);
                        }
                    }
                }
            }
        }
        Ok(false)
    }

    /// Adds to `finding` what one copy has. Returns whether that is the whole frame, or `None`
    /// after an error.
    async fn examine(&mut self, source: usize, at: Position, finding: &mut Finding) -> Option<bool> {
        let bytes = self.fetch(source, at.offset_bytes, HEADER_BYTES).await?;
        let expected =
            |header: &Header| header.sequence.get() == at.sequence || broken(Fault::IgnoreSealedLength);
        let own = Header::parse(&self.framer, at.offset_bytes, &bytes).filter(expected);
        let Some(header) = own.or(finding.head.as_ref().map(|head| head.0)) else { return Some(false) };
        let effects = self
            .fetch(source, at.offset_bytes + HEADER_BYTES as u64, header.effects_bytes.get() as usize)
            .await?;
        let mut whole = own.is_some() && header.matches(&effects);
        if whole {
            finding.head = Some((header, effects));
        }
        let first_slot = header.outline(at.offset_bytes).first_slot;
        finding.good_cells.resize(header.cells.get() as usize, None);
        let cells = self.fetch(source, cell::offset_of(first_slot), header.cells_bytes()).await?;
        for (n, good) in finding.good_cells.iter_mut().enumerate() {
            match self.framer.cells.open(
                &cells,
                n * CELL_BYTES,
                Wanted::at(at.segment, first_slot + n as u32),
            ) {
                Ok(cell) => *good = Some(cell),
                Err(_) => whole = false,
            }
        }
        Some(whole)
    }

    /// Returns the segment's length.
    async fn replay(&mut self, start_bytes: u64, sealed_bytes: Option<u64>) -> Result<u64> {
        let (owner, segment) = (self.owner, self.layout.number);
        let mut at =
            Position { segment, offset_bytes: start_bytes, sequence: owner.fresh.borrow().position.sequence };
        while sealed_bytes.is_none_or(|sealed| at.offset_bytes < sealed) {
            let mut finding = Finding::default();
            for source in 0..self.sources.len() {
                let whole = self.examine(source, at, &mut finding).await;
                finding.read |= whole.is_some();
                if whole != Some(true) {
                    finding.lacking.push(self.sources[source].place);
                } else if sealed_bytes.is_some() {
                    break;
                }
            }
            if finding.head.is_none() || finding.good_cells.contains(&None) {
                if !finding.read {
                    return Err(self.unreadable());
                }
                if sealed_bytes.is_none() && !self.was_durable(at.offset_bytes).await? {
                    break;
                }
            }
            // A frame that was acknowledged counts even with a bad block: reading that block fails.
            let Some((header, effects)) = finding.head else { return Err(damaged(segment, at.offset_bytes)) };
            let outline = header.outline(at.offset_bytes);
            if sealed_bytes.is_some_and(|sealed| outline.end_bytes > sealed) {
                fail!(Damaged, "journal segment {segment} is sealed in the middle of a frame");
            }
            let effects = header.effects(&self.framer, at.offset_bytes, &effects)?;
            owner.apply(&effects, &mut Address::new(segment, outline.first_slot));
            at = Position { segment, offset_bytes: outline.end_bytes, sequence: at.sequence + 1 };
            owner.fresh.borrow_mut().position = at;

            if sealed_bytes.is_none() && finding.lacking.len() + 1 >= self.sources.len() {
                for (cell, slot) in finding.good_cells.iter().zip(outline.first_slot..) {
                    cell.iter().for_each(|cell| owner.media.hold(Address::new(segment, slot), cell));
                }
            }

            // A copy that was not read may lack the tail too.
            let unread = |place: &&Place| {
                sealed_bytes.is_none() && self.sources.iter().all(|source| source.place != **place)
            };
            for place in finding.lacking.iter().chain(self.layout.places.iter().filter(unread)) {
                if !broken(Fault::SkipReprotect) {
                    owner.media.mark(segment, *place);
                }
            }
            if at.sequence.is_multiple_of(64) {
                breathe().await;
            }
        }
        Ok(at.offset_bytes)
    }
}
