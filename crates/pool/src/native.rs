//! The engine that keeps segments on the cluster's own drives, as copies or as stripes. It passes
//! those of the cold tier on.

use crate::cold::Cold;
use crate::objects::space_of;
use crate::orders::{Edit, Fence, List, NewestNote, Read};
use crate::{
    Assessment, Inventory, Layout, Note, Outcome, Outlook, Place, Plan, Pool, PoolError, Reach, Reserve,
    Rule, Shape, Stripes, Tier, Tiers, stripes,
};
use bytes::Bytes;
use futures_util::future::{join_all, ready, select_all};
use smallvec::SmallVec;
use std::collections::BTreeMap;
use varve_cluster::{DriveId, Epoch, Flash, PoolId, PoolRecord, StoreId};
use varve_drive::PieceId;
use varve_io::LocalFuture;
use varve_io::sabotage::{Fault, broken};

pub struct Native {
    reach: Reach,
    /// As it was at first. It stands in only once the pool has been deleted.
    pool: PoolRecord,
    store: StoreId,
    flash: Flash,
}

type Started = SmallVec<[Outcome<'static, ()>; 3]>;

/// Waits for all, and gives the first error, unless one says that the store is fenced.
async fn all_of(started: Started) -> Result<(), PoolError> {
    let errors = join_all(started).await.into_iter().filter_map(Result::err);
    errors.min_by_key(|error| *error != PoolError::Fenced).map_or(Ok(()), Err)
}

fn failed<T: 'static>(error: PoolError) -> Outcome<'static, T> {
    Box::pin(ready(Err(error)))
}

impl Native {
    pub fn new(reach: Reach, pool: PoolRecord, store: StoreId, flash: Flash) -> Self {
        Self { reach, pool, store, flash }
    }

    fn with<T>(&self, act: impl FnOnce(&Inventory, &Tiers) -> T) -> T {
        let inventory = self.reach.shelf.inventory();
        act(&inventory, &inventory.tiers(&self.pool, self.flash))
    }

    fn cold(&self) -> Result<Cold, PoolError> {
        let inventory = self.reach.shelf.inventory();
        let record = inventory.present(&self.pool).cold.as_ref().ok_or(PoolError::Down)?;
        Ok(Cold { bucket: self.reach.shelf.bucket(record), space: space_of(&inventory.map, self.store) })
    }

    fn on_each(&self, layout: &Layout, edit: impl Fn(PieceId, &Place) -> Edit) -> Started {
        let inventory = self.reach.shelf.inventory();
        let start = |place: &Place| {
            self.reach.edit(&inventory, place.drive(), edit(place.piece(self.store, layout.number), place))
        };
        layout.places.iter().filter(|_| !layout.is_outside()).map(start).collect()
    }

    /// Starts nothing if some place is down.
    fn on_all(&self, layout: &Layout, edit: impl Fn(PieceId, &Place) -> Edit) -> Result<Started, PoolError> {
        let inventory = self.reach.shelf.inventory();
        let working = layout.places.iter().all(|place| inventory.works(place.drive()));
        working.then(|| self.on_each(layout, edit)).ok_or(PoolError::Down)
    }

    /// This node's emptiest flash drive, unless it is over half full.
    fn near_flash(&self, inventory: &Inventory, rule: &Rule) -> Option<Vec<DriveId>> {
        let own = inventory.map.drives_of(self.reach.shelf.this);
        let fit =
            own.filter(|drive| rule.admits(drive) && inventory.is_up(drive) && !inventory.is_spared(drive));
        let emptiest = fit.max_by_key(|drive| inventory.free_bytes(drive))?;
        (inventory.free_bytes(emptiest) > emptiest.size_bytes / 2).then(|| vec![DriveId(emptiest.id)])
    }

    fn lay_out(&self, epoch: Epoch, number: u64, tier: Tier, unit_bytes: u32) -> Result<Layout, PoolError> {
        self.with(|inventory, tiers| {
            let rule = tiers.rule(tier).ok_or(PoolError::Down)?;
            let near = (tier == Tier::Cache).then(|| self.near_flash(inventory, &rule)).flatten();
            let drives = near.map_or_else(|| inventory.place(&rule, self.store, number), Ok)?;
            let stripes = rule.protection.is_coded().then(|| Stripes::new(rule.protection, unit_bytes));
            let place =
                |(drive, shard)| Place { shard: stripes.map_or(0, |_| shard), ..Place::new(drive, epoch.0) };
            Ok(Layout {
                stripes,
                ..Layout::new(epoch.0, number, drives.into_iter().zip(0..).map(place).collect())
            })
        })
    }

    async fn make(&self, layout: Layout) -> Result<Layout, PoolError> {
        all_of(self.on_all(&layout, |piece, _| Edit::Create(piece))?).await?;
        Ok(layout)
    }
}

impl Pool for Native {
    fn id(&self) -> PoolId {
        PoolId(self.pool.id)
    }

    fn store(&self) -> StoreId {
        self.store
    }

    fn shape(&self) -> Shape {
        self.reach.shelf.shape(&self.pool, self.flash)
    }

    fn version(&self) -> u64 {
        self.reach.shelf.inventory().version()
    }

    fn map_version(&self) -> u64 {
        self.reach.shelf.inventory().map.version
    }

    fn writable(&self) -> bool {
        self.with(|inventory, tiers| inventory.domains_up(&tiers.log) >= tiers.log.min)
    }

    fn trouble(&self) -> Option<String> {
        self.cold().ok()?.bucket.standing().trouble
    }

    fn room_bytes(&self, tier: Tier, reserve: Reserve) -> u64 {
        self.reach.shelf.room_bytes(&self.pool, self.flash, tier, reserve)
    }

    fn confer(&self, outlook: Outlook) -> Outlook {
        self.reach.shelf.confer(self.store, outlook)
    }

    fn create(&self, epoch: Epoch, number: u64, tier: Tier, unit_bytes: u32) -> Outcome<'_, Layout> {
        Box::pin(async move {
            match tier {
                Tier::Cold => self.cold()?.create(epoch, number, unit_bytes),
                _ => self.make(self.lay_out(epoch, number, tier, unit_bytes)?).await,
            }
        })
    }

    fn append(&self, layout: &Layout, offset_bytes: u64, data: Bytes) -> Outcome<'static, ()> {
        assert!(!layout.places.is_empty());
        if layout.is_outside() {
            return self.cold().map_or_else(failed, |cold| cold.append(layout, offset_bytes, data));
        }
        let append = |piece, offset_bytes, data: &Bytes| Edit::Append {
            piece,
            offset_bytes: u32::try_from(offset_bytes).expect("segments are small"),
            data: data.clone().into(),
        };
        let started = match layout.code() {
            Some(code) => {
                let (offset_bytes, units) = stripes::encode(self.store, layout, code, offset_bytes, &data);
                self.on_all(layout, |piece, place| append(piece, offset_bytes, &units[place.shard as usize]))
            }
            None => self.on_all(layout, |piece, _| append(piece, offset_bytes, &data)),
        };
        Box::pin(async move {
            if broken(Fault::AckFirstCopy) { select_all(started?).await.0 } else { all_of(started?).await }
        })
    }

    fn seal(&self, epoch: Epoch, layout: &Layout, length_bytes: u64) -> LocalFuture<'static, ()> {
        let length_bytes = layout.piece_bytes(length_bytes);
        let started = self.on_each(layout, |piece, _| Edit::Seal { epoch, piece, length_bytes });
        Box::pin(async { drop(join_all(started).await) })
    }

    fn sources(&self, layout: &Layout, offset_bytes: u64) -> SmallVec<[Place; 5]> {
        let inventory = self.reach.shelf.inventory();
        let mut sources = SmallVec::from_slice(&layout.places);
        if let Some(code) = layout.code() {
            // Data shards need no decoding, which is worth more than a short way.
            let is_ailing = |place: &Place| inventory.distance(place.drive(), self.reach.shelf.this).max(2);
            sources.sort_by_key(|place: &Place| (is_ailing(place), place.shard >= code.data_shards));
            return sources;
        }
        // Reads are spread over the nearest copies, a megabyte to each in turn.
        let turn = (layout.number + (offset_bytes >> 20)) as usize % sources.len().max(1);
        sources.rotate_left(turn);
        sources.sort_by_key(|place: &Place| inventory.distance(place.drive(), self.reach.shelf.this));
        sources
    }

    fn is_near(&self, layout: &Layout) -> bool {
        let inventory = self.reach.shelf.inventory();
        let is_here = |place: &Place| inventory.distance(place.drive(), self.reach.shelf.this) == 0;
        match layout.code() {
            Some(_) => layout.places.iter().all(is_here),
            None => layout.places.iter().any(is_here),
        }
    }

    fn is_slow(&self, layout: &Layout) -> bool {
        let on_disks = |inventory: &Inventory, tiers: &Tiers| {
            tiers.fronts_disks() && tiers.holder(&inventory.map, layout) == Tier::Capacity
        };
        layout.is_outside() || self.with(on_disks)
    }

    fn holder(&self, layout: &Layout) -> Tier {
        self.with(|inventory, tiers| tiers.holder(&inventory.map, layout))
    }

    fn suits(&self, layout: &Layout, tier: Tier) -> bool {
        self.with(|inventory, tiers| tiers.suits(&inventory.map, layout, tier))
    }

    fn read<'a>(
        &'a self,
        layout: &'a Layout,
        source: Place,
        offset_bytes: u64,
        length_bytes: usize,
    ) -> Outcome<'a, Bytes> {
        if layout.is_outside() {
            return self.cold().map_or_else(failed, |cold| cold.read(layout, offset_bytes, length_bytes));
        }
        let offset_bytes = layout.code().map_or(offset_bytes, |code| {
            let (stripe, _, within) = code.locate(offset_bytes);
            stripe * code.stride_bytes() + within
        });
        let piece = source.piece(self.store, layout.number);
        Box::pin(self.reach.read(Read { drive: source.drive(), piece, offset_bytes, length_bytes }))
    }

    fn blame(&self, source: Place) {
        self.reach.blame(source.drive());
    }

    fn fence<'a>(&'a self, epoch: Epoch, _: &'a [Layout]) -> Outcome<'a, Vec<DriveId>> {
        Box::pin(async move {
            let by_node: Result<Vec<_>, _> =
                self.reach.poll(Fence(self.store, epoch)).await.into_iter().collect();
            Ok(by_node?.concat())
        })
    }

    fn delete(&self, epoch: Epoch, layouts: Vec<Layout>) -> Outcome<'static, ()> {
        let (outside, layouts): (Vec<_>, Vec<_>) = layouts.into_iter().partition(Layout::is_outside);
        let cold = (!outside.is_empty()).then(|| self.cold().map(|cold| cold.delete(outside)));
        let mut by_drive = BTreeMap::<DriveId, Vec<_>>::new();
        for layout in layouts {
            for place in layout.places {
                by_drive.entry(place.drive()).or_default().push(place.piece(self.store, layout.number));
            }
        }
        let inventory = self.reach.shelf.inventory();
        let delete = |(id, pieces)| self.reach.edit(&inventory, id, Edit::Delete(epoch, pieces));
        let started = join_all(by_drive.into_iter().map(delete));
        Box::pin(async {
            let on_drives = started.await.into_iter().collect();
            match cold {
                Some(cold) => cold?.await.and(on_drives),
                None => on_drives,
            }
        })
    }

    fn list(&self) -> LocalFuture<'_, Vec<(u64, Place)>> {
        Box::pin(async { self.reach.poll(List(self.store)).await.concat() })
    }

    fn list_outside(&self) -> Option<Outcome<'static, Vec<Layout>>> {
        Some(self.cold().ok()?.list())
    }

    fn assess(&self, layout: &Layout, length_bytes: u64, bad: &[Place]) -> Assessment {
        self.with(|inventory, tiers| match layout.is_outside() {
            true => Assessment::outside(tiers.log.protection.width, self.trouble().is_none()),
            false => inventory.assess(tiers, self.store, layout, length_bytes, bad),
        })
    }

    fn rebuild<'a>(
        &'a self,
        layout: &'a Layout,
        plan: &'a Plan,
        epoch: Epoch,
        serial: u32,
    ) -> Outcome<'a, Layout> {
        assert_ne!(serial, 0, "that serial belongs to the first pieces");
        let place = |(&drive, &shard)| Place { serial, shard, ..Place::new(drive, epoch.0) };
        Box::pin(self.make(layout.at(plan.add.iter().zip(&plan.shards).map(place).collect())))
    }

    fn note(&self, epoch: Epoch, note: Note) -> Outcome<'_, ()> {
        Box::pin(async move {
            let start = |inventory: &Inventory, tiers: &Tiers| {
                let start = |id| self.reach.edit(inventory, id, Edit::Note(epoch, note.clone()));
                inventory
                    .place(&tiers.log, self.store, 0)
                    .map(|drives| drives.into_iter().map(start).collect())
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
