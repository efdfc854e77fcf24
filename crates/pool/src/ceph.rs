//! The engine that keeps each segment as a RADOS object. Placement and repair are Ceph's.
//!
//! Invariant: each write checks atomically that its object exists and still bears the epoch that made
//! it. A new owner stamps every journal object on record, so no old owner's frame is acknowledged
//! after that. All else that an old owner can do is to make objects that nothing names, and to delete
//! what its own published root has condemned.
//!
//! The store's record is noted on the drives of the first pool, where a recovery finds it.

use crate::objects::{name_of, segments_in, space_of};
use crate::{
    Assessment, Layout, Medium, Native, Note, Outcome, Outlook, Place, Plan, Pool, PoolError, Rados, Reach,
    Reserve, Shape, Shelf, Tier,
};
use bytes::Bytes;
use futures_util::future::{join_all, ready};
use futures_util::{StreamExt, TryStreamExt, stream};
use smallvec::SmallVec;
use std::sync::Arc;
use varve_cluster::{CephRecord, DriveId, Epoch, Flash, PoolId, PoolRecord, StoreId};
use varve_io::LocalFuture;
use varve_io::sabotage::{Fault, broken};

const DELETES_AT_ONCE: usize = 16;

pub(crate) struct Ceph {
    shelf: Arc<Shelf>,
    pool: PoolRecord,
    rados: Arc<dyn Rados>,
    space: String,
    notes: Native,
}

impl Ceph {
    pub fn new(reach: Reach, pool: PoolRecord, record: &CephRecord, store: StoreId) -> Self {
        let (shelf, inventory) = (reach.shelf.clone(), reach.shelf.inventory());
        let notes = Native::new(reach, inventory.first_pool(&pool).clone(), store, Flash::Auto);
        Self { rados: shelf.ceph(record), space: space_of(&inventory.map, store), shelf, pool, notes }
    }
}

impl Pool for Ceph {
    fn id(&self) -> PoolId {
        PoolId(self.pool.id)
    }

    fn store(&self) -> StoreId {
        self.notes.store()
    }

    fn shape(&self) -> Shape {
        self.shelf.shape(&self.pool, Flash::Auto)
    }

    fn version(&self) -> u64 {
        self.notes.version()
    }

    fn map_version(&self) -> u64 {
        self.notes.map_version()
    }

    fn writable(&self) -> bool {
        self.notes.writable() && self.trouble().is_none()
    }

    fn trouble(&self) -> Option<String> {
        self.rados.standing().trouble
    }

    fn room_bytes(&self, tier: Tier, reserve: Reserve) -> u64 {
        self.shelf.room_bytes(&self.pool, Flash::Auto, tier, reserve)
    }

    fn confer(&self, _: Outlook) -> Outlook {
        Outlook::default()
    }

    fn create(&self, epoch: Epoch, number: u64, _: Tier, _: u32) -> Outcome<'_, Layout> {
        let layout = Layout::outside(Medium::Ceph, epoch.0, number);
        let made = self.rados.create(&self.space, &name_of(&layout), epoch);
        Box::pin(async { made.await.map(|()| layout) })
    }

    fn append(&self, layout: &Layout, offset_bytes: u64, data: Bytes) -> Outcome<'static, ()> {
        self.rados.write(&self.space, &name_of(layout), Epoch(layout.epoch), offset_bytes, data)
    }

    fn seal(&self, _: Epoch, _: &Layout, _: u64) -> LocalFuture<'static, ()> {
        Box::pin(ready(()))
    }

    fn sources(&self, layout: &Layout, _: u64) -> SmallVec<[Place; 5]> {
        SmallVec::from_slice(&layout.places)
    }

    fn is_near(&self, _: &Layout) -> bool {
        true
    }

    fn is_slow(&self, _: &Layout) -> bool {
        false
    }

    fn holder(&self, _: &Layout) -> Tier {
        Tier::Capacity
    }

    fn suits(&self, _: &Layout, _: Tier) -> bool {
        true
    }

    fn read<'a>(
        &'a self,
        layout: &'a Layout,
        _: Place,
        offset_bytes: u64,
        length_bytes: usize,
    ) -> Outcome<'a, Bytes> {
        self.rados.read(&self.space, &name_of(layout), offset_bytes, length_bytes)
    }

    fn blame(&self, _: Place) {}

    fn fence<'a>(&'a self, epoch: Epoch, journal: &'a [Layout]) -> Outcome<'a, Vec<DriveId>> {
        Box::pin(async move {
            // Other stores wait to open meanwhile, so no request is left to time out.
            self.trouble().map_or(Ok(()), |_| Err(PoolError::Stalled))?;
            self.notes.fence(epoch, &[]).await?;
            let stamp = |layout| self.rados.stamp(&self.space, &name_of(layout), epoch);
            let journal = journal.iter().filter(|_| !broken(Fault::IgnoreFence));
            // An object that is gone takes no write either. Replay reports it.
            let mut outcomes = join_all(journal.map(stamp)).await;
            outcomes.retain(|outcome| *outcome != Err(PoolError::BadPiece));
            outcomes.into_iter().collect::<Result<(), _>>().map(|()| vec![Place::OUTSIDE])
        })
    }

    fn delete(&self, _: Epoch, layouts: Vec<Layout>) -> Outcome<'static, ()> {
        let (rados, space) = (self.rados.clone(), self.space.clone());
        let remove = move |layout| rados.remove(&space, &name_of(&layout));
        Box::pin(stream::iter(layouts).map(remove).buffer_unordered(DELETES_AT_ONCE).try_collect())
    }

    fn list(&self) -> LocalFuture<'_, Vec<(u64, Place)>> {
        Box::pin(ready(vec![]))
    }

    fn list_outside(&self) -> Option<Outcome<'static, Vec<Layout>>> {
        Some(segments_in(&*self.rados, &self.space, Medium::Ceph))
    }

    fn assess(&self, _: &Layout, _: u64, _: &[Place]) -> Assessment {
        Assessment::outside(1, self.trouble().is_none())
    }

    fn rebuild<'a>(&'a self, _: &'a Layout, _: &'a Plan, _: Epoch, _: u32) -> Outcome<'a, Layout> {
        unreachable!("an object on Ceph has no plan")
    }

    fn note(&self, epoch: Epoch, note: Note) -> Outcome<'_, ()> {
        self.notes.note(epoch, note)
    }

    fn newest_note(&self) -> LocalFuture<'_, Option<Note>> {
        self.notes.newest_note()
    }
}
