//! A drive in service.
//!
//! Invariants:
//! - A released extent is reused only after its release is durable and every write to it has
//!   returned. Otherwise a power cut, or a stalled write landing late, would put one piece's bytes
//!   in another.
//! - Once `fence` returns, no work of an earlier epoch is under way or can start.
//!
//! The table sits behind a lock that is never held across I/O, and the I/O runs on the caller's
//! core: handing each request to another core would cost more than a flash read does.

mod ledger;

use crate::health::{Gauge, Health};
use crate::label::Label;
use crate::log::Log;
use crate::table::{Edit, Fence, Note, PieceId, Table};
use bytes::Bytes;
use futures_util::future::join;
use ledger::Ledger;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use varve_cluster::{Epoch, StoreId};
use varve_io::sabotage::{Fault, broken};
use varve_io::{Disk, SECTOR_BYTES};

/// I/O that takes longer than this marks its drive as stalled.
pub const STALL_AFTER: Duration = Duration::from_secs(5);
/// This many failed reads in a row mark a drive as failed.
const READ_ERRORS: u32 = 16;
/// How long a delete waits for its space to be free. Discards can take far longer than a stall.
const REAP_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DriveError {
    #[error("the store has a newer owner")]
    Fenced,
    #[error("the drive is full")]
    NoSpace,
    #[error("the drive has no such piece")]
    NoPiece,
    /// One read failed. The rest of the drive may be well.
    #[error("a read failed: {0}")]
    Unreadable(String),
    #[error("the drive is down")]
    Down,
}

type Result<T> = std::result::Result<T, DriveError>;

#[derive(Default)]
pub struct Usage {
    pub written_bytes: AtomicU64,
    pub read_bytes: AtomicU64,
    /// Pieces that failed a read or gave wrong bytes.
    pub bad_reads: AtomicU64,
}

pub struct Drive {
    disk: Arc<dyn Disk>,
    label: Label,
    ledger: Mutex<Ledger>,
    log: tokio::sync::Mutex<Log>,
    gauge: Gauge,
    free_bytes: AtomicU64,
    latency_micros: AtomicU64,
    read_errors: AtomicU32,
    probing: AtomicBool,
    suspect: AtomicBool,
    pub usage: Usage,
}

impl Drive {
    /// Makes `disk` an empty drive, whatever it held.
    pub async fn format(disk: Arc<dyn Disk>, label: Label) -> io::Result<Arc<Self>> {
        label.write(&*disk).await?;
        let mut log = Log::new(label);
        log.start_generation(&*disk, &[]).await?;
        Self::assemble(disk, label, log, Table::default())
    }

    /// Reads a drive's table, and changes nothing. The first edit starts a new generation of its log.
    pub async fn open(disk: Arc<dyn Disk>, label: Label) -> io::Result<Arc<Self>> {
        if disk.size_bytes() < label.size_bytes {
            return Err(io::Error::other(format!("it has shrunk from {} bytes", label.size_bytes)));
        }
        // A killed process may have left releases readable but not durable.
        disk.flush().await?;
        let (log, table) = Log::load(&*disk, label).await?;
        Self::assemble(disk, label, log, table)
    }

    fn assemble(disk: Arc<dyn Disk>, label: Label, log: Log, table: Table) -> io::Result<Arc<Self>> {
        let ledger = Ledger::new(label, table).ok_or_else(|| io::Error::other("its pieces overlap"))?;
        Ok(Arc::new(Self {
            disk,
            label,
            free_bytes: ledger.free_bytes().into(),
            ledger: Mutex::new(ledger),
            log: tokio::sync::Mutex::new(log),
            gauge: Gauge::default(),
            latency_micros: 0.into(),
            read_errors: 0.into(),
            probing: false.into(),
            suspect: false.into(),
            usage: Usage::default(),
        }))
    }

    pub fn label(&self) -> &Label {
        &self.label
    }

    pub fn health(&self) -> Health {
        self.gauge.get()
    }

    pub fn trouble(&self) -> Option<String> {
        self.gauge.reason()
    }

    /// Rises whenever the health changes.
    pub fn health_changes(&self) -> u64 {
        self.gauge.changes()
    }

    pub fn free_bytes(&self) -> u64 {
        self.free_bytes.load(Relaxed)
    }

    /// A running average over recent appends and checks.
    pub fn latency_micros(&self) -> u64 {
        self.latency_micros.load(Relaxed)
    }

    fn took(&self, began: Instant) {
        self.latency_micros
            .store((3 * self.latency_micros() + began.elapsed().as_micros() as u64) / 4, Relaxed);
    }

    pub fn note_on(&self, subject: u32) -> Option<Note> {
        self.ledger().table.notes.get(&subject).cloned()
    }

    pub fn list(&self, store: StoreId) -> Vec<PieceId> {
        self.ledger().table.pieces_of(store).collect()
    }

    pub fn notes(&self) -> Vec<Note> {
        self.ledger().table.notes.values().cloned().collect()
    }

    pub fn fences(&self) -> Vec<(StoreId, Epoch)> {
        self.ledger().table.fences.iter().map(|(store, epoch)| (*store, *epoch)).collect()
    }

    pub fn fence_of(&self, store: StoreId) -> Epoch {
        self.ledger().fence_of(store)
    }

    pub fn create(self: &Arc<Self>, piece: PieceId) -> impl Future<Output = Result<()>> + use<> {
        self.edit(move |ledger| ledger.create(piece))
    }

    /// Gives back the extents beyond `length_bytes`.
    pub fn seal(
        self: &Arc<Self>,
        epoch: Epoch,
        piece: PieceId,
        length_bytes: u64,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.edit(move |ledger| ledger.shorten(epoch, piece, length_bytes))
    }

    pub fn delete(
        self: &Arc<Self>,
        epoch: Epoch,
        pieces: Vec<PieceId>,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.edit(move |ledger| pieces.into_iter().try_for_each(|piece| ledger.delete(epoch, piece)))
    }

    /// Keeps `note` unless the drive has a newer one. A store's note obeys its fence.
    pub fn note(self: &Arc<Self>, epoch: Epoch, note: Note) -> impl Future<Output = Result<()>> + use<> {
        self.edit(move |ledger| ledger.note(epoch, note))
    }

    /// Deletes all that the drive holds of a store that no longer exists, and fences it for good.
    pub fn purge(self: &Arc<Self>, store: StoreId) -> impl Future<Output = Result<()>> + use<> {
        self.edit(move |ledger| {
            ledger.push(Edit::Fence(Fence { store: store.0, epoch: u32::MAX }));
            ledger.push(Edit::DropNote(store.0));
            let pieces: Vec<_> = ledger.table.pieces_of(store).collect();
            pieces.into_iter().try_for_each(|piece| ledger.delete(Epoch(u32::MAX), piece))
        })
    }

    /// Refuses from now on all work for `store` from before `epoch`, and makes durable what it wrote.
    pub fn fence(self: &Arc<Self>, store: StoreId, epoch: Epoch) -> impl Future<Output = Result<()>> + use<> {
        let drive = self.clone();
        self.start(async move {
            let ticket = drive.change(|ledger| {
                ledger.admit(store, epoch)?;
                Ok(ledger.push(Edit::Fence(Fence { store: store.0, epoch: epoch.0 })))
            })?;
            drive.sync(ticket).await?;
            while drive.ledger().writing(|piece| piece.store == store.0 && piece.epoch < epoch.0) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            drive.disk.flush().await.map_err(|error| drive.fail(&error))
        })
    }

    /// Writes whole sectors durably. Appends to one piece may overlap in time, but never in place.
    pub fn append(
        self: &Arc<Self>,
        piece: PieceId,
        offset_bytes: u64,
        data: Bytes,
    ) -> impl Future<Output = Result<()>> + use<> {
        let drive = self.clone();
        self.start(async move {
            let (offset_bytes, data) = drive.sabotaged(piece, offset_bytes, data).await?;
            let length_bytes = data.len();
            let (spans, ticket) =
                drive.change(|ledger| ledger.begin_write(piece, offset_bytes, length_bytes))?;
            // The extents' old owner is durably gone, so the data need not wait for their record.
            let began = Instant::now();
            let (written, synced) = join(drive.disk.write(spans, data), drive.sync(ticket)).await;
            drive.took(began);
            drive.usage.written_bytes.fetch_add(length_bytes as u64, Relaxed);
            drive.ledger().end_write(piece);
            written.map_err(|error| drive.fail(&error)).and(synced)?;
            drive.reap();
            // The new owner may not have waited for a stalled drive.
            drive.ledger().admit(StoreId(piece.store), Epoch(piece.epoch))
        })
    }

    async fn sabotaged(&self, piece: PieceId, offset_bytes: u64, data: Bytes) -> Result<(u64, Bytes)> {
        if !broken(Fault::RewriteAckedSector) || offset_bytes == 0 {
            return Ok((offset_bytes, data));
        }
        let earlier = offset_bytes - SECTOR_BYTES as u64;
        let sector = self.read(piece, earlier, SECTOR_BYTES).await?;
        Ok((earlier, varve_io::Buffer::padded(&[sector, data].concat()).freeze()))
    }

    /// Reads any range of a piece, unchecked. The result is short if the piece ends sooner.
    pub async fn read(&self, piece: PieceId, offset_bytes: u64, length_bytes: usize) -> Result<Bytes> {
        if self.health() == Health::Stalled {
            return Err(DriveError::Down);
        }
        let alignment = self.disk.read_alignment();
        let skip = offset_bytes as usize % alignment;
        let aligned_bytes = (skip + length_bytes).next_multiple_of(alignment);
        let spans = self.ledger().spans(piece, offset_bytes - skip as u64, aligned_bytes)?;
        if spans.is_empty() {
            return Ok(Bytes::new());
        }
        match timeout(STALL_AFTER, self.disk.read(spans)).await {
            Ok(Ok(mut bytes)) => {
                self.read_errors.store(0, Relaxed);
                self.usage.read_bytes.fetch_add(bytes.len() as u64, Relaxed);
                bytes.truncate(skip + length_bytes);
                bytes::Buf::advance(&mut bytes, skip);
                Ok(bytes)
            }
            Ok(Err(error)) if self.read_errors.fetch_add(1, Relaxed) >= READ_ERRORS => Err(self.fail(&error)),
            Ok(Err(error)) => Err(DriveError::Unreadable(error.to_string())),
            Err(_) => Err(self.stall()),
        }
    }

    /// Notices a drive that has gone, hung or been overwritten while nothing uses it.
    pub async fn feel_pulse(self: &Arc<Self>) {
        let drive = self.clone();
        let pulse = async move {
            let began = Instant::now();
            let mended = drive.label.mend(&*drive.disk).await.map_err(|error| drive.fail(&error))?;
            drive.took(began);
            drive.suspect.fetch_or(mended, Relaxed);
            Ok(())
        };
        // The outcome is in the drive's health.
        let _ = self.start(pulse).await;
    }

    /// Whether its label has been found damaged since the last call. The rest may be as well.
    pub fn take_suspicion(&self) -> bool {
        self.suspect.swap(false, Relaxed)
    }

    /// Writes the label and the table afresh. If that works, a drive that was down is up again.
    pub async fn refresh(self: &Arc<Self>) -> Result<()> {
        let hung = self.health() == Health::Stalled && self.ledger().writing(|_| true);
        if hung || self.probing.swap(true, Relaxed) {
            return Err(DriveError::Down);
        }
        let drive = self.clone();
        let probe = async move {
            drive.log.lock().await.end_generation();
            let ticket = drive.ledger().next_ticket();
            let outcome = match drive.label.mend(&*drive.disk).await {
                Ok(mended) => {
                    drive.suspect.fetch_or(mended && drive.health() != Health::Up, Relaxed);
                    drive.sync(ticket).await
                }
                Err(error) => Err(drive.fail(&error)),
            };
            drive.probing.store(false, Relaxed);
            outcome
        };
        self.start(probe).await?;
        if self.gauge.set(Health::Up, None) {
            tracing::info!("{} works again", self.label.id());
        }
        self.read_errors.store(0, Relaxed);
        self.edit(|_| Ok(())).await
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("a panic ends the process")
    }

    fn change<T>(&self, act: impl FnOnce(&mut Ledger) -> Result<T>) -> Result<T> {
        if self.health() != Health::Up {
            return Err(DriveError::Down);
        }
        let mut ledger = self.ledger();
        let outcome = act(&mut ledger);
        self.free_bytes.store(ledger.free_bytes(), Relaxed);
        outcome
    }

    fn edit<F>(self: &Arc<Self>, act: F) -> impl Future<Output = Result<()>> + use<F>
    where
        F: FnOnce(&mut Ledger) -> Result<()> + 'static,
    {
        let drive = self.clone();
        self.start(async move {
            let ticket = drive.change(|ledger| act(ledger).map(|()| ledger.last_ticket()))?;
            drive.sync(ticket).await?;
            if let Some(reaping) = drive.reap() {
                let _ = timeout(REAP_WAIT, reaping).await;
            }
            Ok(())
        })
    }

    /// Starts `work` at once, as a task of its own: it must run to its end even if the caller
    /// stops waiting.
    fn start<F>(self: &Arc<Self>, work: F) -> impl Future<Output = Result<()>> + use<F>
    where
        F: Future<Output = Result<()>> + 'static,
    {
        let (drive, task) = (self.clone(), timeout(STALL_AFTER, tokio::task::spawn_local(work)));
        async move {
            match task.await {
                Ok(Ok(outcome)) => outcome,
                Ok(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                Ok(Err(_)) => Err(DriveError::Down),
                Err(_) => Err(drive.stall()),
            }
        }
    }

    /// Makes all edits up to `ticket` durable. Edits that wait together share a record.
    async fn sync(&self, ticket: u64) -> Result<()> {
        if self.ledger().durable >= ticket {
            return Ok(());
        }
        let mut log = self.log.lock().await;
        let (body, whole, through) = {
            let mut ledger = self.ledger();
            if ledger.durable >= ticket {
                return Ok(());
            }
            let edits = std::mem::take(&mut ledger.pending);
            let whole = !log.has_room(edits.len());
            (if whole { ledger.table.snapshot() } else { edits }, whole, ledger.last_ticket())
        };
        let written = if whole {
            log.start_generation(&*self.disk, &body).await
        } else {
            log.append(&*self.disk, &body).await
        };
        self.usage
            .written_bytes
            .fetch_add(2 * (body.len() + 1).next_multiple_of(SECTOR_BYTES) as u64, Relaxed);
        written.map_err(|error| self.fail(&error))?;
        self.ledger().durable = through;
        Ok(())
    }

    /// Frees the released extents that are safe to use again.
    fn reap(self: &Arc<Self>) -> Option<JoinHandle<()>> {
        let (ripe, drive) = (self.ledger().take_ripe(), self.clone());
        (!ripe.is_empty()).then(|| {
            tokio::task::spawn_local(async move {
                for run in ripe {
                    let span = drive.ledger().span_of(run);
                    drive.disk.discard(span).await;
                    let mut ledger = drive.ledger();
                    ledger.free.give(run);
                    drive.free_bytes.store(ledger.free_bytes(), Relaxed);
                }
            })
        })
    }

    fn fail(&self, error: &io::Error) -> DriveError {
        if self.gauge.set(Health::Failed, Some(error.to_string())) {
            tracing::warn!("{} has failed: {error}", self.label.id());
        }
        DriveError::Down
    }

    fn stall(&self) -> DriveError {
        let reason = format!("it gave no answer for {} seconds", STALL_AFTER.as_secs());
        if self.gauge.set(Health::Stalled, Some(reason)) {
            tracing::warn!("{} has stalled", self.label.id());
        }
        DriveError::Down
    }
}
