//! The gateway's side of the bulk path: reading and writing a store's cells without its owner.
//!
//! Invariant: a gateway pins nothing, and needs no luck. A cell that has been deleted since it was
//! located fails its check, and the caller then asks the owner for the data.

use crate::catalog::Moment;
use crate::cell::{self, CELL_BYTES, Coder, Wanted};
use crate::grant::{Grant, Placed};
use crate::key::{BLOCK_BYTES, Key};
use crate::media::{Media, coder};
use crate::owner::add;
use crate::resources::Resources;
use crate::store::Store;
use crate::view::{Part, Parts, Reader, Selection, gather};
use serde::{Deserialize, Serialize};
use std::rc::Rc;
use varve_cluster::DriveId;
use varve_io::{Buffer, Payload, Result};
use varve_pool::{Layout, Place, Pool};
use varve_rpc::Attached;

/// The owner answers a read of up to this many blocks itself, if it has them on its own drives.
pub const NEAR_BLOCKS: u64 = 16;

#[derive(Serialize, Deserialize)]
pub enum Found {
    Data(Attached),
    Located(Located),
    /// Only the owner can read them, and they are too many for this reply.
    Withheld,
}

impl Found {
    /// The most data that a read of so many blocks brings back.
    pub fn most_bytes(blocks: u64, may_locate: bool) -> usize {
        (if may_locate { blocks.min(NEAR_BLOCKS) } else { blocks }) as usize * BLOCK_BYTES
    }
}

/// Where some blocks lay at one moment.
#[derive(Serialize, Deserialize)]
pub struct Located {
    salt: u64,
    layouts: Vec<Layout>,
    parts: Vec<Spot>,
}

#[derive(Serialize, Deserialize)]
enum Spot {
    Zeros(u64),
    Cells { layout: usize, cells: Vec<Wanted>, selection: Option<Selection> },
}

/// Cells that a gateway could not read from one place.
#[derive(Clone, Serialize, Deserialize)]
pub struct Suspicion {
    segment: u64,
    place: Place,
    cells: Vec<Wanted>,
}

impl Store {
    /// A read for a gateway on another core or node, which `may_locate` the blocks and read them itself.
    pub async fn find(&self, key: Key, blocks: u64, moment: Moment, may_locate: bool) -> Result<Found> {
        let reader = self.0.reader();
        self.answer(self.parts(&reader, key, blocks, moment).await?, blocks, may_locate).await
    }

    /// The same, but `None` if any of the blocks is a hole.
    pub async fn find_whole(
        &self,
        key: Key,
        blocks: u64,
        moment: Moment,
        may_locate: bool,
    ) -> Result<Option<Found>> {
        let reader = self.0.reader();
        let parts = self.parts(&reader, key, blocks, moment).await?;
        if parts.iter().any(|part| matches!(part, Part::Zeros { is_hole: true, .. })) {
            return Ok(None);
        }
        self.answer(parts, blocks, may_locate).await.map(Some)
    }

    async fn parts<'a>(
        &self,
        reader: &'a Reader<'_>,
        key: Key,
        blocks: u64,
        moment: Moment,
    ) -> Result<Parts<'a>> {
        self.check()?;
        add(&self.0.totals.read_bytes, blocks * BLOCK_BYTES as u64);
        reader.parts(key, blocks, moment).await.map_err(|error| self.explain(error))
    }

    async fn answer(&self, parts: Parts<'_>, blocks: u64, may_locate: bool) -> Result<Found> {
        let media = &self.0.media;
        let is_near = |part: &Part| match part {
            Part::Zeros { .. } => true,
            Part::Cells(layout, ..) => media.pool.is_near(layout),
        };
        // Only the owner has the cache, and reaches Ceph and the cold tier.
        let any = |is: &dyn Fn(&Layout) -> bool| {
            parts.iter().any(|part| matches!(part, Part::Cells(layout, ..) if is(layout)))
        };
        let is_cached = || self.0.hot().enabled.get() && any(&|layout| media.pool.is_slow(layout));
        if may_locate && any(&Layout::is_outside) && blocks > NEAR_BLOCKS {
            return Ok(Found::Withheld);
        }
        let is_handy = || parts.iter().all(is_near) || any(&Layout::is_outside) || is_cached();
        if !may_locate || (blocks <= NEAR_BLOCKS && is_handy()) {
            let data = gather(media, &parts).await.map_err(|error| self.explain(error))?;
            add(&self.0.totals.relayed_bytes, blocks * BLOCK_BYTES as u64);
            return Ok(Found::Data(Attached(data)));
        }
        let mut layouts = Vec::<Layout>::new();
        let spot = |part| match part {
            Part::Zeros { blocks, .. } => Spot::Zeros(blocks),
            Part::Cells(layout, cells, selection) => {
                let known = layouts.iter().rposition(|known| known.number == layout.number);
                let layout = known.unwrap_or_else(|| {
                    layouts.push(layout.clone());
                    layouts.len() - 1
                });
                Spot::Cells { layout, cells: cells.into_vec(), selection }
            }
        };
        let parts = parts.into_iter().map(spot).collect();
        Ok(Found::Located(Located { salt: media.salt, layouts, parts }))
    }

    /// The drives that a read of the block would use. A hint: it may move at any time.
    pub async fn drives_of(&self, key: Key, moment: Moment) -> Result<Vec<DriveId>> {
        self.check()?;
        let reader = self.0.reader();
        let parts = reader.parts(key, 1, moment).await.map_err(|error| self.explain(error))?;
        let Some(Part::Cells(layout, ..)) = parts.first() else { return Ok(Vec::new()) };
        let has_data = |place: &&Place| layout.code().is_none_or(|code| place.shard < code.data_shards);
        Ok(layout.places.iter().filter(has_data).map(|place| place.drive()).collect())
    }

    /// Reads what a gateway found bad, which gets it repaired if it is.
    pub async fn examine(&self, Suspicion { segment, place, cells }: Suspicion) {
        let (view, media) = (self.0.view(), &self.0.media);
        if let Some(layout) = view.layout(segment).filter(|layout| layout.places.contains(&place)) {
            match layout.code() {
                Some(_) => media.read(layout, media.salt, &cells).await,
                None => media.read_from(layout, place, media.salt, &cells).await,
            };
        }
    }
}

impl Located {
    /// Also says what the owner should look at, whether or not another copy gave the blocks.
    pub async fn read(self, pool: Rc<dyn Pool>, resources: &Resources) -> (Result<Payload>, Vec<Suspicion>) {
        let media = Media::borrowed(pool, self.salt, resources.keyring.clone());
        let part = |spot: &Spot| match spot {
            Spot::Zeros(blocks) => Part::Zeros { blocks: *blocks, is_hole: false },
            Spot::Cells { layout, cells, selection } => {
                Part::Cells(&self.layouts[*layout], cells[..].into(), *selection)
            }
        };
        let parts: Vec<_> = self.parts.iter().map(part).collect();
        let payload = gather(&media, &parts).await;
        let mut suspicions = Vec::new();
        for part in parts.iter().filter(|_| media.marks() > 0) {
            if let Part::Cells(layout, cells, _) = part {
                let suspect = |place| Suspicion { segment: layout.number, place, cells: cells.to_vec() };
                suspicions.extend(media.bad(layout.number).into_iter().map(suspect));
            }
        }
        (payload, suspicions)
    }
}

/// Fills one grant.
pub struct Packer {
    grant: Grant,
    coder: Coder,
    length_bytes: u64,
}

impl Packer {
    /// Fails if this node lacks the key.
    pub fn new(grant: Grant, pool: &dyn Pool, resources: &Resources) -> Result<Self> {
        Ok(Self {
            coder: coder(&resources.keyring, pool, &grant.layout, grant.salt)?,
            grant,
            length_bytes: 0,
        })
    }

    /// How many blocks an append must have, if the grant takes only whole stripes.
    pub fn stripe_blocks(&self) -> Option<usize> {
        self.grant.layout.code().map(|code| code.stripe_bytes() as usize / CELL_BYTES)
    }

    pub fn segment(&self) -> u64 {
        self.grant.layout.number
    }

    pub fn is_begun(&self) -> bool {
        self.length_bytes > 0
    }

    /// Starts to append whole blocks, unless they do not fit.
    pub fn append(
        &mut self,
        pool: &dyn Pool,
        data: &[u8],
    ) -> Option<impl Future<Output = Result<Placed>> + use<>> {
        let (Grant { layout, limit_bytes, .. }, start_bytes) = (&self.grant, self.length_bytes);
        let (slot, blocks) = (cell::slot_from(start_bytes), (data.len() / BLOCK_BYTES) as u32);
        let end_bytes = if layout.code().is_some() {
            cell::offset_of(slot + blocks)
        } else {
            cell::length_to(slot + blocks)
        };
        if end_bytes > *limit_bytes || self.stripe_blocks().is_some_and(|stripe| stripe != blocks as usize) {
            return None;
        }
        let mut buffer = Buffer::with_capacity((end_bytes - start_bytes) as usize);
        buffer.pad_to((cell::offset_of(slot) - start_bytes) as usize);
        for (block, slot) in data.chunks(BLOCK_BYTES).zip(slot..) {
            self.coder.push(&mut buffer, Wanted::at(layout.number, slot), block);
        }
        buffer.pad_to((end_bytes - start_bytes) as usize);
        self.length_bytes = end_bytes;
        let (append, segment) = (pool.append(layout, start_bytes, buffer.freeze()), layout.number);
        Some(async move { Ok(append.await.map(|()| Placed { segment, slot, blocks })?) })
    }
}
