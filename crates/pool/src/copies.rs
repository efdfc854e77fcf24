//! The engine that keeps whole copies of each segment on native drives.

use crate::orders::{Edit, Fence, List, NewestNote, Read};
use crate::{
    Assessment, Inventory, Layout, Note, Outcome, Outlook, Place, Pool, PoolError, Reach, Reserve, Shape,
    Tier,
};
use bytes::Bytes;
use futures_util::future::{join_all, select_all};
use smallvec::SmallVec;
use std::collections::BTreeMap;
use varve_cluster::{DriveId, Epoch, PoolId, PoolRecord, StoreId};
use varve_drive::PieceId;
use varve_io::LocalFuture;
use varve_io::sabotage::{Fault, broken};

pub struct Copies {
    reach: Reach,
    /// As it was at first. It stands in only once the pool has been deleted.
    pool: PoolRecord,
    store: StoreId,
}

type Started = SmallVec<[Outcome<'static, ()>; 3]>;

/// Waits for all, and gives the first error, unless one says that the store is fenced.
async fn all_of(started: Started) -> Result<(), PoolError> {
    let errors = join_all(started).await.into_iter().filter_map(Result::err);
    errors.min_by_key(|error| *error != PoolError::Fenced).map_or(Ok(()), Err)
}

impl Copies {
    pub fn new(reach: Reach, pool: PoolRecord, store: StoreId) -> Self {
        Self { reach, pool, store }
    }

    fn with<T>(&self, act: impl FnOnce(&Inventory, &PoolRecord) -> T) -> T {
        let inventory = self.reach.shelf.inventory();
        act(&inventory, inventory.map.pool(PoolId(self.pool.id)).unwrap_or(&self.pool))
    }

    fn on_each(&self, layout: &Layout, edit: impl Fn(PieceId) -> Edit) -> Started {
        let inventory = self.reach.shelf.inventory();
        let start = |place: &Place| {
            self.reach.edit(&inventory, place.drive(), edit(place.piece(self.store, layout.number)))
        };
        layout.places.iter().map(start).collect()
    }

    /// Starts nothing if some place is down.
    fn on_all(&self, layout: &Layout, edit: impl Fn(PieceId) -> Edit) -> Result<Started, PoolError> {
        let inventory = self.reach.shelf.inventory();
        let working = layout.places.iter().all(|place| inventory.works(place.drive()));
        working.then(|| self.on_each(layout, edit)).ok_or(PoolError::Down)
    }

    async fn make(&self, layout: Layout) -> Result<Layout, PoolError> {
        all_of(self.on_all(&layout, Edit::Create)?).await?;
        Ok(layout)
    }
}

fn places(drives: &[DriveId], epoch: Epoch, serial: u32) -> Vec<Place> {
    drives.iter().map(|drive| Place { drive: drive.0, epoch: epoch.0, serial }).collect()
}

impl Pool for Copies {
    fn id(&self) -> PoolId {
        PoolId(self.pool.id)
    }

    fn store(&self) -> StoreId {
        self.store
    }

    fn shape(&self) -> Shape {
        self.with(Inventory::shape)
    }

    fn version(&self) -> u64 {
        self.reach.shelf.inventory().version()
    }

    fn map_version(&self) -> u64 {
        self.reach.shelf.inventory().map.version
    }

    fn writable(&self) -> bool {
        self.with(|inventory, pool| inventory.domains_up(pool) >= pool.min)
    }

    fn room_bytes(&self, reserve: Reserve) -> u64 {
        self.with(|inventory, pool| inventory.room_bytes(pool, reserve))
    }

    fn confer(&self, outlook: Outlook) -> Outlook {
        self.reach.shelf.confer(self.store, outlook)
    }

    fn create(&self, epoch: Epoch, number: u64, _: Tier) -> Outcome<'_, Layout> {
        Box::pin(async move {
            let drives = self.with(|inventory, pool| inventory.place(pool, self.store, number))?;
            self.make(Layout { epoch: epoch.0, number, places: places(&drives, epoch, 0) }).await
        })
    }

    fn append(&self, layout: &Layout, offset_bytes: u64, data: Bytes) -> Outcome<'static, ()> {
        assert!(!layout.places.is_empty());
        let offset_bytes = u32::try_from(offset_bytes).expect("segments are small");
        let started =
            self.on_all(layout, |piece| Edit::Append { piece, offset_bytes, data: data.clone().into() });
        Box::pin(async move {
            if broken(Fault::AckFirstCopy) { select_all(started?).await.0 } else { all_of(started?).await }
        })
    }

    fn seal(&self, epoch: Epoch, layout: &Layout, length_bytes: u64) -> LocalFuture<'static, ()> {
        let started = self.on_each(layout, |piece| Edit::Seal { epoch, piece, length_bytes });
        Box::pin(async { drop(join_all(started).await) })
    }

    fn sources(&self, layout: &Layout, offset_bytes: u64) -> SmallVec<[Place; 5]> {
        let inventory = self.reach.shelf.inventory();
        let mut sources = SmallVec::from_slice(&layout.places);
        // Reads are spread over the nearest copies, a megabyte to each in turn.
        let turn = (layout.number + (offset_bytes >> 20)) as usize % sources.len().max(1);
        sources.rotate_left(turn);
        sources.sort_by_key(|place: &Place| inventory.distance(place.drive(), self.reach.shelf.this));
        sources
    }

    fn is_near(&self, layout: &Layout) -> bool {
        let inventory = self.reach.shelf.inventory();
        layout.places.iter().any(|place| inventory.distance(place.drive(), self.reach.shelf.this) == 0)
    }

    fn read<'a>(
        &'a self,
        layout: &'a Layout,
        source: Place,
        offset_bytes: u64,
        length_bytes: usize,
    ) -> Outcome<'a, Bytes> {
        let piece = source.piece(self.store, layout.number);
        Box::pin(self.reach.read(Read { drive: source.drive(), piece, offset_bytes, length_bytes }))
    }

    fn blame(&self, source: Place) {
        self.reach.blame(source.drive());
    }

    fn fence(&self, epoch: Epoch) -> Outcome<'_, Vec<DriveId>> {
        Box::pin(async move {
            let by_node: Result<Vec<_>, _> =
                self.reach.poll(Fence(self.store, epoch)).await.into_iter().collect();
            Ok(by_node?.concat())
        })
    }

    fn delete(&self, epoch: Epoch, layouts: Vec<Layout>) -> LocalFuture<'_, ()> {
        let mut by_drive = BTreeMap::<DriveId, Vec<_>>::new();
        for layout in layouts {
            for place in layout.places {
                by_drive.entry(place.drive()).or_default().push(place.piece(self.store, layout.number));
            }
        }
        let inventory = self.reach.shelf.inventory();
        let delete = |(id, pieces)| self.reach.edit(&inventory, id, Edit::Delete(epoch, pieces));
        let started = join_all(by_drive.into_iter().map(delete));
        Box::pin(async { drop(started.await) })
    }

    fn list(&self) -> LocalFuture<'_, Vec<(u64, Place)>> {
        Box::pin(async { self.reach.poll(List(self.store)).await.concat() })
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
            let start = |inventory: &Inventory, pool: &PoolRecord| {
                let start = |id| self.reach.edit(inventory, id, Edit::Note(epoch, note.clone()));
                inventory.place(pool, self.store, 0).map(|drives| drives.into_iter().map(start).collect())
            };
            all_of(self.with(start)?).await
        })
    }

    fn newest_note(&self) -> LocalFuture<'_, Option<Note>> {
        Box::pin(async {
            self.reach.poll(NewestNote(self.store)).await.into_iter().flatten().max_by_key(Note::age)
        })
    }
}
