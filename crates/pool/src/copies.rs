//! The engine that keeps whole copies of each segment on native drives.

use crate::{
    Assessment, Inventory, Layout, Note, Outcome, Outlook, Place, Pool, PoolError, Reserve, Shape, Shelf,
    Tier,
};
use bytes::Bytes;
use futures_util::future::{join_all, select_all};
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use varve_cluster::{DriveId, Epoch, PoolId, PoolRecord, StoreId};
use varve_drive::{DriveError, Health};
use varve_io::LocalFuture;
use varve_io::sabotage::{Fault, broken};

pub struct Copies {
    shelf: Arc<Shelf>,
    /// As it was at first. It stands in only once the pool has been deleted.
    pool: PoolRecord,
    store: StoreId,
}

impl From<DriveError> for PoolError {
    fn from(error: DriveError) -> Self {
        match error {
            DriveError::Fenced => Self::Fenced,
            DriveError::NoSpace => Self::NoSpace,
            DriveError::NoPiece | DriveError::Unreadable(_) => Self::BadPiece,
            DriveError::Down => Self::Down,
        }
    }
}

/// The first error, unless one says that the store is fenced.
fn all_of(outcomes: impl IntoIterator<Item = Result<(), DriveError>>) -> Result<(), PoolError> {
    let errors = outcomes.into_iter().filter_map(Result::err);
    errors.min_by_key(|error| *error != DriveError::Fenced).map_or(Ok(()), |error| Err(error.into()))
}

impl Copies {
    pub fn new(shelf: Arc<Shelf>, pool: PoolRecord, store: StoreId) -> Self {
        Self { shelf, pool, store }
    }

    fn with<T>(&self, act: impl FnOnce(&Inventory, &PoolRecord) -> T) -> T {
        let inventory = self.shelf.inventory();
        act(&inventory, inventory.map.pool(PoolId(self.pool.id)).unwrap_or(&self.pool))
    }

    /// Starts `act` on the drive of each place, unless one of them is down.
    fn on_each<F>(
        &self,
        layout: &Layout,
        act: impl Fn(&Arc<varve_drive::Drive>, varve_drive::PieceId) -> F,
    ) -> Result<SmallVec<[F; 3]>, PoolError> {
        let inventory = self.shelf.inventory();
        let drives: Option<SmallVec<[_; 5]>> =
            layout.places.iter().map(|place| inventory.up(place.drive())).collect();
        let pieces = layout.places.iter().map(|place| place.piece(self.store, layout.number));
        Ok(drives
            .ok_or(PoolError::Down)?
            .into_iter()
            .zip(pieces)
            .map(|(drive, piece)| act(drive, piece))
            .collect())
    }

    async fn make(&self, layout: Layout) -> Result<Layout, PoolError> {
        all_of(join_all(self.on_each(&layout, |drive, piece| drive.create(piece))?).await)?;
        Ok(layout)
    }
}

fn places(drives: &[DriveId], epoch: Epoch, serial: u32) -> Vec<Place> {
    drives.iter().map(|drive| Place { drive: drive.0, epoch: epoch.0, serial }).collect()
}

impl Pool for Copies {
    fn store(&self) -> StoreId {
        self.store
    }

    fn shape(&self) -> Shape {
        self.with(Inventory::shape)
    }

    fn version(&self) -> u64 {
        self.shelf.inventory().version()
    }

    fn writable(&self) -> bool {
        self.with(|inventory, pool| inventory.domains_up(pool) >= pool.min)
    }

    fn room_bytes(&self, reserve: Reserve) -> u64 {
        self.with(|inventory, pool| inventory.room_bytes(pool, reserve))
    }

    fn confer(&self, outlook: Outlook) -> Outlook {
        self.shelf.confer(self.store, outlook)
    }

    fn create(&self, epoch: Epoch, number: u64, _: Tier) -> Outcome<'_, Layout> {
        Box::pin(async move {
            let drives = self.with(|inventory, pool| inventory.place(pool, self.store, number))?;
            self.make(Layout { epoch: epoch.0, number, places: places(&drives, epoch, 0) }).await
        })
    }

    fn append(&self, layout: &Layout, offset_bytes: u64, data: Bytes) -> Outcome<'static, ()> {
        assert!(!layout.places.is_empty());
        let started = self.on_each(layout, |drive, piece| drive.append(piece, offset_bytes, data.clone()));
        Box::pin(async move {
            if broken(Fault::AckFirstCopy) {
                return Ok(select_all(started?.into_iter().map(Box::pin)).await.0?);
            }
            all_of(join_all(started?).await)
        })
    }

    fn seal(&self, epoch: Epoch, layout: &Layout, length_bytes: u64) -> LocalFuture<'static, ()> {
        let inventory = self.shelf.inventory();
        let seal = |place: &Place| {
            Some(inventory.up(place.drive())?.seal(
                epoch,
                place.piece(self.store, layout.number),
                length_bytes,
            ))
        };
        let started = join_all(layout.places.iter().filter_map(seal));
        Box::pin(async { drop(started.await) })
    }

    fn sources(&self, layout: &Layout, offset_bytes: u64) -> SmallVec<[Place; 5]> {
        let inventory = self.shelf.inventory();
        let mut sources = SmallVec::from_slice(&layout.places);
        // Reads are spread over the copies, a megabyte to each in turn.
        let turn = (layout.number + (offset_bytes >> 20)) as usize % sources.len().max(1);
        sources.rotate_left(turn);
        sources.sort_by_key(|place: &Place| inventory.up(place.drive()).is_none());
        sources
    }

    fn read<'a>(
        &'a self,
        layout: &'a Layout,
        source: Place,
        offset_bytes: u64,
        length_bytes: usize,
    ) -> Outcome<'a, Bytes> {
        Box::pin(async move {
            let drive = self.shelf.inventory().drives.get(&source.drive()).cloned().ok_or(PoolError::Down)?;
            match drive.read(source.piece(self.store, layout.number), offset_bytes, length_bytes).await {
                Err(_) if drive.health() == Health::Stalled => Err(PoolError::Stalled),
                Err(_) if drive.health() == Health::Failed => Err(PoolError::Down),
                outcome => Ok(outcome?),
            }
        })
    }

    fn blame(&self, source: Place) {
        if let Some(drive) = self.shelf.inventory().drives.get(&source.drive()) {
            drive.usage.bad_reads.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn fence(&self, epoch: Epoch) -> Outcome<'_, Vec<DriveId>> {
        Box::pin(async move {
            let inventory = self.shelf.inventory();
            let drives: Vec<_> = inventory.up_drives().collect();
            let outcomes = join_all(drives.iter().map(|drive| drive.fence(self.store, epoch))).await;
            if outcomes.contains(&Err(DriveError::Fenced)) {
                return Err(PoolError::Fenced);
            }
            Ok(drives
                .iter()
                .zip(outcomes)
                .filter(|(_, outcome)| outcome.is_ok())
                .map(|(drive, _)| drive.label().id())
                .collect())
        })
    }

    fn delete(&self, epoch: Epoch, layouts: Vec<Layout>) -> LocalFuture<'_, ()> {
        let mut by_drive = BTreeMap::<DriveId, Vec<_>>::new();
        for layout in layouts {
            for place in layout.places {
                by_drive.entry(place.drive()).or_default().push(place.piece(self.store, layout.number));
            }
        }
        let inventory = self.shelf.inventory();
        let started = join_all(
            by_drive.into_iter().filter_map(|(id, pieces)| Some(inventory.up(id)?.delete(epoch, pieces))),
        );
        Box::pin(async { drop(started.await) })
    }

    fn list(&self) -> LocalFuture<'_, Vec<(u64, Place)>> {
        let mut found = Vec::new();
        for drive in self.shelf.inventory().up_drives() {
            for piece in drive.list(self.store) {
                found.push((
                    piece.number,
                    Place { drive: drive.label().drive, epoch: piece.epoch, serial: piece.serial },
                ));
            }
        }
        Box::pin(async { found })
    }

    fn assess(&self, layout: &Layout, length_bytes: u64, bad: &[Place]) -> Assessment {
        self.with(|inventory, pool| inventory.assess(pool, self.store, layout, length_bytes, bad))
    }

    fn rebuild<'a>(
        &'a self,
        layout: &'a Layout,
        drives: &'a [DriveId],
        epoch: Epoch,
        serial: u32,
    ) -> Outcome<'a, Layout> {
        assert_ne!(serial, 0, "that serial belongs to the first pieces");
        Box::pin(self.make(layout.at(places(drives, epoch, serial))))
    }

    fn note(&self, epoch: Epoch, note: Note) -> Outcome<'_, ()> {
        Box::pin(async move {
            let (inventory, drives) =
                (self.shelf.inventory(), self.with(|all, pool| all.place(pool, self.store, 0))?);
            let started: Option<Vec<_>> =
                drives.iter().map(|id| Some(inventory.up(*id)?.note(epoch, note.clone()))).collect();
            all_of(join_all(started.ok_or(PoolError::Down)?).await)
        })
    }

    fn newest_note(&self) -> LocalFuture<'_, Option<Note>> {
        let inventory = self.shelf.inventory();
        let notes = inventory.drives.values().flat_map(|drive| drive.notes());
        let newest = notes.filter(|note| note.subject == self.store.0).max_by_key(Note::age);
        Box::pin(async { newest })
    }
}
