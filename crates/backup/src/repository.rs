//! A backup that has been opened with its secret.
//!
//! Invariant: every object but the locks is encrypted under a key of its own, and bound to its name. So
//! whoever holds the objects can read none, and cannot change or exchange one unnoticed.

use crate::lock::Lock;
use crate::points::{Point, Points};
use crate::shelf::Shelf;
use crate::{digest, random};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use std::collections::BTreeSet;
use varve_io::{Result, error, fail};
use varve_stream::{Frame, Position, split_frames};
use varve_vault::{Secret, Secrets};

const CONFIG: (&str, &str) = ("config", "varve-backup");
const MAGIC: &[u8] = b"VARVEBAK";
const VERSION: u8 = 1;
const POINTS: &str = "points";
const PACKS: &str = "packs";
const OBJECTS_AT_ONCE: usize = 16;

pub struct Repository {
    shelf: Shelf,
    secret: Secret,
    /// Random.
    pub id: u32,
    /// Its config is missing or damaged, and its id comes from its points.
    pub lacks_config: bool,
}

fn label(space: &str, name: &str) -> u64 {
    digest(&[&[VERSION], space.as_bytes(), name.as_bytes()])
}

/// Whether a name is one that a backup gives to a point, or starts so.
fn is_named_by_point(name: &str) -> bool {
    name.get(..16).is_some_and(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

impl Repository {
    pub async fn exists(shelf: &Shelf) -> Result<bool> {
        Ok(shelf.get(CONFIG.0, CONFIG.1).await?.is_some() || !shelf.list(POINTS).await?.is_empty())
    }

    pub async fn create(shelf: Shelf, secret: Secret) -> Result<()> {
        shelf.prepare().await?;
        let new = Self { shelf, secret, id: u32::from_le_bytes(random()?), lacks_config: true };
        let lock = new.lock().await?;
        let create = async {
            if Self::exists(&new.shelf).await? || !new.shelf.list(PACKS).await?.is_empty() {
                fail!(Conflict, "there is a backup there already, or a directory named {PACKS}");
            }
            new.mend_config().await
        };
        let outcome = create.await;
        lock.release().await;
        outcome
    }

    pub async fn mend_config(&self) -> Result<()> {
        if self.lacks_config {
            let wrapped =
                self.secret.wrap(random()?, label(CONFIG.0, CONFIG.1), self.id.to_le_bytes().into());
            self.shelf.put(CONFIG.0, CONFIG.1, [MAGIC, &[VERSION], &wrapped].concat().into()).await?;
        }
        Ok(())
    }

    pub async fn open(shelf: Shelf, Secrets(secrets): Secrets) -> Result<Self> {
        let config = shelf.get(CONFIG.0, CONFIG.1).await?.unwrap_or_default();
        let (version, wrapped) =
            config.strip_prefix(MAGIC).and_then(<[u8]>::split_first).unwrap_or((&0, &[]));
        for secret in &secrets {
            if let Some(id) =
                secret.unwrap(label(CONFIG.0, CONFIG.1), wrapped).and_then(|text| text.try_into().ok())
            {
                return Ok(Self {
                    shelf,
                    secret: secret.clone(),
                    id: u32::from_le_bytes(id),
                    lacks_config: *version != VERSION,
                });
            }
        }
        // The loss of that one object must not cost the backup.
        for secret in secrets {
            let repository = Self { shelf: shelf.clone(), secret, id: 0, lacks_config: true };
            if let Some(point) = repository.records().await?.into_iter().find_map(|(point, _)| point) {
                return Ok(Self { id: point.backup, ..repository });
            }
        }
        match Self::exists(&shelf).await? {
            _ if *version > VERSION => fail!(
                Invalid,
                "the backup has format {version}, and this release reads {VERSION}; upgrade Varve"
            ),
            true => fail!(Invalid, "that is not the backup's secret"),
            false => fail!(NotFound, "there is no backup there; `varve backup init` makes one"),
        }
    }

    pub async fn lock(&self) -> Result<Lock> {
        Lock::take(&self.shelf).await
    }

    /// What the names of the snapshots that it is made from start with.
    pub fn snapshot_prefix(&self) -> String {
        format!("backup-{:08x}-", self.id)
    }

    async fn put(&self, space: &'static str, name: &str, text: Vec<u8>) -> Result<()> {
        self.shelf.put(space, name, self.secret.wrap(random()?, label(space, name), text).into()).await
    }

    /// `None` if it is missing or damaged.
    async fn get(&self, space: &str, name: &str) -> Result<Option<Bytes>> {
        let wrapped = self.shelf.get(space, name).await?;
        Ok(wrapped.and_then(|wrapped| self.secret.unwrap(label(space, name), &wrapped)).map(Bytes::from))
    }

    async fn records(&self) -> Result<Vec<(Option<Point>, String)>> {
        let names = self
            .shelf
            .list(POINTS)
            .await?
            .into_iter()
            .filter(|name| name.len() == 16 && is_named_by_point(name));
        let read = async |name: String| {
            Ok((self.get(POINTS, &name).await?.and_then(|text| Point::decode(text).ok()), name))
        };
        stream::iter(names).map(read).buffered(OBJECTS_AT_ONCE).try_collect().await
    }

    pub async fn points(&self) -> Result<Points> {
        let mut points = Points::default();
        for (point, name) in self.records().await? {
            // Another backup may have the same secret.
            match point.filter(|point| point.backup == self.id) {
                Some(point) => points.all.push(point),
                None => points.damaged.push(name),
            }
        }
        points.all.sort_by_key(|point| point.number);
        Ok(points)
    }

    /// Gives a test of whether all of a point's packs are there. It does not read them.
    pub async fn take_stock(&self) -> Result<impl Fn(&Point) -> bool + use<>> {
        let names = BTreeSet::from_iter(self.shelf.list(PACKS).await?);
        Ok(move |point: &Point| (0..point.packs).all(|number| names.contains(&point.pack_name(number))))
    }

    pub async fn add_pack(&self, lock: &mut Lock, point: &mut Point, pack: Bytes) -> Result<()> {
        lock.keep().await?;
        let name = point.pack_name(point.packs);
        (point.packs, point.stored_bytes) = (point.packs + 1, point.stored_bytes + pack.len() as u64);
        self.put(PACKS, &name, pack.into()).await
    }

    /// Makes it a part of the backup.
    pub async fn commit(&self, lock: &mut Lock, point: &Point) -> Result<()> {
        lock.check().await?;
        self.put(POINTS, &point.name(), point.encode_to_vec()).await
    }

    /// They come newest first. Their packs stay until the next [`Self::sweep`].
    pub async fn remove(&self, lock: &mut Lock, names: impl IntoIterator<Item = String>) -> Result<()> {
        for name in names {
            lock.check().await?;
            self.shelf.remove(POINTS, &name).await?;
            self.shelf.settle(POINTS).await?;
        }
        Ok(())
    }

    /// Removes the packs that have no point: those of removed ones, and of runs that were broken off.
    pub async fn sweep(&self, lock: &mut Lock) -> Result<()> {
        let (mut packs, points) =
            (self.shelf.list(PACKS).await?, BTreeSet::from_iter(self.shelf.list(POINTS).await?));
        packs.retain(|name| is_named_by_point(name) && !points.contains(&name[..16]));
        lock.check().await?;
        for some in packs.chunks(OBJECTS_AT_ONCE) {
            lock.keep().await?;
            futures_util::future::try_join_all(some.iter().map(|name| self.shelf.remove(PACKS, name)))
                .await?;
        }
        Ok(())
    }

    pub fn read<'a>(&'a self, point: &'a Point) -> Reader<'a> {
        Reader { repository: self, point, next: 0 }
    }

    /// Reads all of a point, and checks that its frames make its whole stream. `progress` gets each pack's size.
    pub async fn verify(&self, point: &Point, mut progress: impl FnMut(u64)) -> Result<()> {
        let (mut reader, mut reached) = (self.read(point), Position::START);
        while let Some(pack) = reader.next().await? {
            progress(pack.len() as u64);
            for frame in split_frames(pack)? {
                let batch = Frame::decode(&frame)?.batch()?;
                if batch.continues(point.header.id(), &reached)? {
                    reached = batch.end;
                }
            }
        }
        if reached == Position::End { Ok(()) } else { Err(error!(Damaged, "its stream is cut short")) }
    }
}

/// Gives a point's packs in order.
pub struct Reader<'a> {
    repository: &'a Repository,
    point: &'a Point,
    next: u64,
}

impl Reader<'_> {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        if self.next == self.point.packs {
            return Ok(None);
        }
        let name = self.point.pack_name(self.next);
        self.next += 1;
        self.repository
            .get(PACKS, &name)
            .await?
            .map(Some)
            .ok_or_else(|| error!(Damaged, "{PACKS}/{name} is missing or damaged"))
    }
}
