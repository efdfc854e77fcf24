//! The drive's table on disk: a snapshot, then records of edits, in one of two areas.
//!
//! Invariants: a new generation starts in the other area, so the last durable one stays whole until
//! the next is. A generation takes no record after a failed write, or after a restart. Everything is
//! written to two mirrors, so a decayed last record cannot pass for a torn one.

use crate::envelope::{Envelope, HEADER_BYTES};
use crate::label::Label;
use crate::table::{Edits, Table};
use bytes::Bytes;
use futures_util::future::join;
use prost::Message;
use std::io;
use std::ops::Range;
use varve_io::{Disk, SECTOR_BYTES, Span};

/// Records beyond this, or beyond the snapshot's size if that is more, start a new generation.
/// That bounds the time to open a drive.
const RECORDS_BYTES: u64 = 1 << 20;
/// How far past the log's end to look for records that would prove it cut short.
const LOOK_AHEAD_BYTES: u64 = 128 << 10;
/// The mirrors lie at opposite ends of the disk, so each is read this much at a time.
const WINDOW_BYTES: u64 = 1 << 20;

pub struct Log {
    label: Label,
    area: usize,
    generation: u64,
    sequence: u64,
    end_bytes: u64,
    /// Records may be appended up to here. Zero when the next write must be a snapshot.
    limit_bytes: u64,
}

struct Found {
    generation: u64,
    sequence: u64,
    body: Bytes,
}

/// Reads one mirror of one area from front to back.
struct Mirror<'a> {
    disk: &'a dyn Disk,
    envelope: Envelope,
    area: Range<u64>,
    window: Range<u64>,
    /// `None` if some of the window cannot be read. Its records are then read one by one.
    bytes: Option<Bytes>,
}

impl Mirror<'_> {
    async fn read(&mut self, at: u64, length: usize) -> io::Result<Bytes> {
        if at >= self.window.end {
            self.window = at..(at + WINDOW_BYTES).min(self.area.end);
            self.bytes = self.disk.read(Span::one(at, (self.window.end - at) as usize)).await.ok();
        }
        let from = (at - self.window.start) as usize;
        match &self.bytes {
            Some(bytes) if from + length <= bytes.len() => Ok(bytes.slice(from..from + length)),
            _ => self.disk.read(Span::one(at, length)).await,
        }
    }

    async fn record(&mut self, offset: u64) -> io::Result<Option<Found>> {
        let at = self.area.start + offset;
        let room = self.area.end - at;
        if room == 0 {
            return Ok(None);
        }
        let mut bytes = self.read(at, SECTOR_BYTES).await?;
        let Some(header) = self.envelope.header(&bytes).filter(|header| header.record_bytes() as u64 <= room)
        else {
            return Ok(None);
        };
        if header.record_bytes() > SECTOR_BYTES {
            bytes = self.read(at, header.record_bytes().next_multiple_of(SECTOR_BYTES)).await?;
        }
        let (generation, sequence) = (header.generation.get(), header.sequence.get());
        Ok(self.envelope.body(&bytes).map(|body| Found { generation, sequence, body: bytes.slice_ref(body) }))
    }
}

/// The valid records at one offset of both mirrors. Fails only if neither can be read.
async fn records([first, second]: &mut [Mirror<'_>; 2], offset: u64) -> io::Result<Vec<Found>> {
    match join(first.record(offset), second.record(offset)).await {
        (Err(error), Err(_)) => Err(error),
        (first, second) => Ok([first, second].into_iter().flatten().flatten().collect()),
    }
}

fn padded(body_bytes: usize) -> u64 {
    (HEADER_BYTES + body_bytes).next_multiple_of(SECTOR_BYTES) as u64
}

fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("its table of contents {what}"))
}

impl Log {
    pub fn new(label: Label) -> Self {
        Self { label, area: 1, generation: 0, sequence: 0, end_bytes: 0, limit_bytes: 0 }
    }

    fn envelope(&self) -> Envelope {
        Envelope { magic: *b"VARVELOG", salt: self.label.serial }
    }

    pub async fn load(disk: &dyn Disk, label: Label) -> io::Result<(Self, Table)> {
        let mut log = Self::new(label);
        let mut areas = [0, 1].map(|area| [0, 1].map(|mirror| log.mirror(disk, mirror, area)));
        let mut next = None;
        for (area, mirrors) in areas.iter_mut().enumerate() {
            let snapshots = records(mirrors, 0).await?.into_iter().filter(|found| found.sequence == 0);
            for found in snapshots {
                if found.generation > log.generation {
                    (log.area, log.generation, next) = (area, found.generation, Some(found));
                }
            }
        }
        if next.is_none() {
            return Err(damaged("is missing"));
        }
        let mut table = Table::default();
        while let Some(found) = next {
            for entry in Edits::decode(&found.body[..]).map_err(|_| damaged("cannot be read"))?.entries {
                table.apply(&entry.edit.ok_or_else(|| damaged("is from a newer release"))?, 0);
            }
            log.end_bytes += padded(found.body.len());
            log.sequence += 1;
            let candidates = records(&mut areas[log.area], log.end_bytes).await?;
            next = candidates.into_iter().find(|found| (found.generation, found.sequence) == log.position());
        }
        log.check_nothing_follows(disk).await?;
        Ok((log, table))
    }

    fn position(&self) -> (u64, u64) {
        (self.generation, self.sequence)
    }

    fn mirror<'a>(&self, disk: &'a dyn Disk, mirror: usize, area: usize) -> Mirror<'a> {
        let start = self.label.area_offset(mirror, area);
        let area = start..start + self.label.area_bytes;
        Mirror { disk, envelope: self.envelope(), area, window: 0..0, bytes: None }
    }

    /// A record is written only once the one before it is durable, so a later one proves damage.
    async fn check_nothing_follows(&self, disk: &dyn Disk) -> io::Result<()> {
        for (area, offset) in [(self.area, self.end_bytes), (1 - self.area, 0)] {
            let length = (self.label.area_bytes - offset).min(LOOK_AHEAD_BYTES) as usize;
            for mirror in (0..2).filter(|_| length > 0) {
                let read = disk.read(Span::one(self.label.area_offset(mirror, area) + offset, length)).await;
                let bytes = read.unwrap_or_default();
                let mut headers =
                    bytes.chunks(SECTOR_BYTES).filter_map(|sector| self.envelope().header(sector));
                if headers.any(|at| {
                    at.sequence.get() > 0 && (at.generation.get(), at.sequence.get()) > self.position()
                }) {
                    return Err(damaged("is damaged in both copies"));
                }
            }
        }
        Ok(())
    }

    pub fn has_room(&self, body_bytes: usize) -> bool {
        self.end_bytes + padded(body_bytes) <= self.limit_bytes
    }

    pub fn end_generation(&mut self) {
        self.limit_bytes = 0;
    }

    pub async fn append(&mut self, disk: &dyn Disk, body: &[u8]) -> io::Result<()> {
        assert!(self.has_room(body.len()));
        let record = self.envelope().wrap(self.generation, self.sequence, body);
        self.write(disk, self.area, self.end_bytes, record).await.inspect_err(|_| self.end_generation())?;
        self.end_bytes += padded(body.len());
        self.sequence += 1;
        Ok(())
    }

    pub async fn start_generation(&mut self, disk: &dyn Disk, snapshot: &[u8]) -> io::Result<()> {
        self.end_generation();
        let end_bytes = padded(snapshot.len());
        if end_bytes > self.label.area_bytes {
            return Err(damaged("has outgrown its area"));
        }
        self.generation += 1;
        self.write(disk, 1 - self.area, 0, self.envelope().wrap(self.generation, 0, snapshot)).await?;
        (self.area, self.sequence, self.end_bytes) = (1 - self.area, 1, end_bytes);
        self.limit_bytes = (end_bytes + end_bytes.max(RECORDS_BYTES)).min(self.label.area_bytes);
        Ok(())
    }

    async fn write(&self, disk: &dyn Disk, area: usize, offset: u64, record: Bytes) -> io::Result<()> {
        let to = |mirror| {
            disk.write(Span::one(self.label.area_offset(mirror, area) + offset, record.len()), record.clone())
        };
        let (first, second) = join(to(0), to(1)).await;
        first.and(second)
    }
}
