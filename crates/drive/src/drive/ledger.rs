//! A drive's decisions: who may write, which extents they get, and when those are free again.
//! No I/O.

use super::{DriveError, Result};
use crate::free::{FreeSpace, Run};
use crate::label::Label;
use crate::table::{self, Edit, Extents, Note, PieceId, Table};
use varve_cluster::{Epoch, StoreId};
use varve_io::sabotage::{Fault, broken};
use varve_io::{SECTOR_BYTES, Span, Spans};

/// A piece doubles as it grows, by at most this many extents, so that few appends wait for the log.
const GROWTH_EXTENTS: u32 = 32;
/// An append of this size is taken to start a long piece. On a disk, each growth costs three seeks.
const STREAM_BYTES: usize = 256 << 10;
const STREAM_GROWTH_BYTES: u64 = 32 << 20;

struct Release {
    ticket: u64,
    piece: PieceId,
    runs: Vec<Run>,
}

pub struct Ledger {
    label: Label,
    /// Includes edits that are not yet durable.
    pub table: Table,
    pub free: FreeSpace,
    /// Encoded edits that wait for the log.
    pub pending: Vec<u8>,
    /// Each edit takes the next ticket.
    tickets: u64,
    pub durable: u64,
    writes: Vec<PieceId>,
    releases: Vec<Release>,
}

impl Ledger {
    pub fn new(label: Label, table: Table) -> Option<Self> {
        let used = table.pieces.values().flat_map(|piece| piece.runs.iter().copied()).collect();
        let free = FreeSpace::around(used, label.extents())?;
        Some(Self {
            label,
            table,
            free,
            pending: vec![],
            tickets: 0,
            durable: 0,
            writes: vec![],
            releases: vec![],
        })
    }

    pub fn free_bytes(&self) -> u64 {
        u64::from(self.free.extents()) * self.label.extent_bytes
    }

    pub fn last_ticket(&self) -> u64 {
        self.tickets
    }

    pub fn next_ticket(&mut self) -> u64 {
        self.tickets += 1;
        self.tickets
    }

    pub fn push(&mut self, edit: Edit) -> u64 {
        let ticket = self.next_ticket();
        self.table.apply(&edit, ticket);
        table::encode(edit, &mut self.pending);
        ticket
    }

    pub fn fence_of(&self, store: StoreId) -> Epoch {
        self.table.fences.get(&store).copied().unwrap_or_default()
    }

    pub fn admit(&self, store: StoreId, epoch: Epoch) -> Result<()> {
        if epoch < self.fence_of(store) && !broken(Fault::IgnoreFence) {
            Err(DriveError::Fenced)
        } else {
            Ok(())
        }
    }

    /// The table must fit its area. The last eighth is kept for notes and fences.
    fn check_table_room(&self, eighths: u64, more_bytes: usize) -> Result<()> {
        let bytes = self.table.snapshot_bound_bytes() + (more_bytes + SECTOR_BYTES) as u64;
        if bytes > self.label.area_bytes / 8 * eighths { Err(DriveError::NoSpace) } else { Ok(()) }
    }

    pub fn create(&mut self, piece: PieceId) -> Result<()> {
        self.admit(StoreId(piece.store), Epoch(piece.epoch))?;
        self.check_table_room(6, 0)?;
        if !self.table.pieces.contains_key(&piece) {
            self.push(Edit::Set(Extents { piece, runs: vec![] }));
        }
        Ok(())
    }

    pub fn note(&mut self, epoch: Epoch, note: Note) -> Result<()> {
        self.admit(StoreId(note.subject), epoch)?;
        let kept = self.table.notes.get(&note.subject);
        if kept.is_none_or(|kept| kept.age() < note.age()) {
            self.check_table_room(8, note.body.len().saturating_sub(kept.map_or(0, |kept| kept.body.len())))?;
            self.push(Edit::Note(note));
        }
        Ok(())
    }

    pub fn delete(&mut self, epoch: Epoch, piece: PieceId) -> Result<()> {
        self.admit(StoreId(piece.store), epoch)?;
        if piece.epoch > epoch.0 && !broken(Fault::DeleteLaterEpoch) {
            return Err(DriveError::Fenced);
        }
        if let Some(runs) = self.table.pieces.get(&piece).map(|held| held.runs.to_vec()) {
            let ticket = self.push(Edit::Delete(piece));
            self.release(Release { ticket, piece, runs });
        }
        Ok(())
    }

    pub fn shorten(&mut self, epoch: Epoch, piece: PieceId, length_bytes: u64) -> Result<()> {
        self.admit(StoreId(piece.store), epoch)?;
        let mut keep = length_bytes.div_ceil(self.label.extent_bytes) as u32;
        let (mut kept, mut cut) = (vec![], vec![]);
        for run in &self.table.pieces.get(&piece).ok_or(DriveError::NoPiece)?.runs {
            let count = keep.min(run.count);
            keep -= count;
            kept.extend((count > 0).then_some(Run { first: run.first, count }));
            cut.extend(
                (count < run.count).then_some(Run { first: run.first + count, count: run.count - count }),
            );
        }
        if !cut.is_empty() {
            let ticket = self.push(Edit::Set(Extents { piece, runs: kept }));
            self.release(Release { ticket, piece, runs: cut });
        }
        Ok(())
    }

    fn release(&mut self, release: Release) {
        if broken(Fault::ReuseBeforeRelease) {
            release.runs.into_iter().for_each(|run| self.free.give(run));
        } else {
            self.releases.push(release);
        }
    }

    pub fn take_ripe(&mut self) -> Vec<Run> {
        let ripe =
            |release: &mut Release| release.ticket <= self.durable && !self.writes.contains(&release.piece);
        self.releases.extract_if(.., ripe).flat_map(|release| release.runs).collect()
    }

    /// Where the write goes, and the ticket that it must wait for.
    pub fn begin_write(
        &mut self,
        piece: PieceId,
        offset_bytes: u64,
        length_bytes: usize,
    ) -> Result<(Spans, u64)> {
        assert!(
            offset_bytes.is_multiple_of(SECTOR_BYTES as u64) && length_bytes.is_multiple_of(SECTOR_BYTES)
        );
        self.admit(StoreId(piece.store), Epoch(piece.epoch))?;
        let extents = (offset_bytes + length_bytes as u64).div_ceil(self.label.extent_bytes) as u32;
        self.grow(piece, extents, length_bytes >= STREAM_BYTES)?;
        self.writes.push(piece);
        Ok((self.spans(piece, offset_bytes, length_bytes)?, self.table.pieces[&piece].ticket))
    }

    fn grow(&mut self, piece: PieceId, extents: u32, streams: bool) -> Result<()> {
        let held = self.table.pieces.get(&piece).ok_or(DriveError::NoPiece)?;
        let needed = extents.saturating_sub(held.extents());
        if needed == 0 {
            return Ok(());
        }
        if needed > self.free.extents() {
            return Err(DriveError::NoSpace);
        }
        self.check_table_room(7, needed as usize * 14)?;
        let ahead = match streams {
            true => (STREAM_GROWTH_BYTES / self.label.extent_bytes) as u32,
            false => held.extents().min(GROWTH_EXTENTS),
        };
        let mut wanted = needed.max(ahead.min(self.free.extents() / 16));
        let mut runs = held.runs.to_vec();
        while wanted > 0 {
            let run = self.free.take(runs.last().map(|run| run.end()), wanted).expect("enough are free");
            wanted -= run.count;
            match runs.last_mut() {
                Some(last) if last.end() == run.first => last.count += run.count,
                _ => runs.push(run),
            }
        }
        self.push(Edit::Set(Extents { piece, runs }));
        Ok(())
    }

    pub fn end_write(&mut self, piece: PieceId) {
        let at = self.writes.iter().position(|writing| *writing == piece).expect("the write began");
        self.writes.swap_remove(at);
    }

    pub fn writing(&self, matches: impl Fn(&PieceId) -> bool) -> bool {
        self.writes.iter().any(matches)
    }

    pub fn span_of(&self, run: Run) -> Span {
        Span {
            offset_bytes: self.label.data_offset() + u64::from(run.first) * self.label.extent_bytes,
            length_bytes: run.count as usize * self.label.extent_bytes as usize,
        }
    }

    /// Where a range of a piece lies, as far as the piece reaches.
    pub fn spans(&self, piece: PieceId, mut offset_bytes: u64, mut length_bytes: usize) -> Result<Spans> {
        let mut spans = Spans::new();
        for run in &self.table.pieces.get(&piece).ok_or(DriveError::NoPiece)?.runs {
            let whole = self.span_of(*run);
            let skip = offset_bytes.min(whole.length_bytes as u64);
            let take = length_bytes.min(whole.length_bytes - skip as usize);
            if take > 0 {
                spans.push(Span { offset_bytes: whole.offset_bytes + skip, length_bytes: take });
            }
            offset_bytes -= skip;
            length_bytes -= take;
        }
        Ok(spans)
    }
}
