//! Decides what is at a path, and makes new drives.
//!
//! Invariant: nothing is written to a disk unless it is blank, was one of this cluster's drives and
//! has left it, or the user said to wipe it.

use crate::control::{Control, MAP_NOTE, path_of};
use crate::platform::{DriveSpec, Opened, Platform};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use tokio::time::timeout;
use varve_cluster::{DriveId, DriveRecord, Map, NodeId, StoreRecord};
use varve_drive::{Contents, Drive, Label, STALL_AFTER};
use varve_io::sabotage::{Fault, broken};
use varve_io::{Error, ErrorKind, Progress, Result, error, fail};

/// The table of a large disk takes some seconds to read.
const OPEN_TIME: std::time::Duration = std::time::Duration::from_secs(20);

pub enum Found {
    Member(Arc<Drive>),
    /// It may become a new drive. `None` is a file that has yet to be made.
    Free(Option<Opened>),
    /// It holds something else, or does not work.
    Unusable(Error),
    /// Something else has it open.
    Busy(Error),
    /// A protected member that another node has, and may be writing by a path of its own.
    Held(DriveId, NodeId),
}

/// A disk that is ready to be labelled.
pub struct Prepared {
    spec: DriveSpec,
    disk: Arc<dyn varve_io::Disk>,
}

/// Opens a disk and reads its label, and its table if it has one. Changes nothing.
pub async fn read_disk(
    platform: &dyn Platform,
    spec: &DriveSpec,
) -> Result<(Opened, Contents, Option<std::io::Result<Arc<Drive>>>)> {
    let path = spec.path.display();
    let silent = |_| error!(Unavailable, "{path} does not answer");
    let opened = timeout(STALL_AFTER, platform.open_disk(spec.clone(), false)).await.map_err(silent)??;
    let contents = timeout(STALL_AFTER, varve_drive::inspect(&*opened.disk)).await.map_err(silent)?;
    let contents = contents.map_err(|cause| error!(Unavailable, "{path} cannot be read: {cause}"))?;
    let drive = match contents {
        Contents::Drive(label) => {
            Some(timeout(OPEN_TIME, Drive::open(opened.disk.clone(), label)).await.map_err(silent)?)
        }
        _ => None,
    };
    Ok((opened, contents, drive))
}

pub const UNDECLARED: &str = "it is blank, and only you can say whether it is protected like the drive that was there; \
     add it with ,protected or with its class";

pub fn newer_format(spec: &DriveSpec, found: u32, known: u32) -> Error {
    error!(
        Invalid,
        "{} has format {found}, and this release reads up to {known}; upgrade Varve",
        spec.path.display()
    )
}

fn stale(spec: &DriveSpec) -> Error {
    error!(
        Conflict,
        "the cluster state is older than the drive {}, as a restored backup would be; \
         run `varve recover` with all the drives to rebuild it",
        spec.path.display()
    )
}

impl Control {
    /// Fails if going on could do harm: the disk is newer than this node knows.
    pub async fn identify(&self, spec: &DriveSpec) -> Result<Found> {
        self.identify_from(spec, self.this()).await
    }

    /// The same, where the node `former` is known to have let go of its drives.
    pub async fn identify_from(&self, spec: &DriveSpec, former: NodeId) -> Result<Found> {
        let (map, path) = (self.map(), spec.path.display());
        crate::arrays::check_format(&map, spec)?;
        let (opened, contents, drive) = match read_disk(&*self.platform, spec).await {
            Ok(read) => read,
            Err(error) if error.kind == ErrorKind::NotFound => return Ok(Found::Free(None)),
            Err(error) if error.kind == ErrorKind::Conflict => return Ok(Found::Busy(error)),
            Err(error) => return Ok(Found::Unusable(error)),
        };
        let refusal = match (contents, drive) {
            (Contents::Blank, _) => None,
            (Contents::NewerFormat { found, known }, _) => return Err(newer_format(spec, found, known)),
            (Contents::Drive(label), Some(drive)) if label.cluster == map.cluster => {
                let ahead = self.is_ahead(&label, drive.as_deref().ok()).await?;
                let map = self.map();
                if ahead && !broken(Fault::TrustStaleState) {
                    return Err(stale(spec));
                }
                let is_member = map.drive(label.id()).is_some_and(|member| member.serial == label.serial);
                if let Some(holder) =
                    self.other_holder(&map, label.id()).filter(|holder| is_member && *holder != former)
                {
                    return Ok(Found::Held(label.id(), holder));
                }
                match drive {
                    _ if !is_member => None,
                    Ok(drive) => {
                        crate::arrays::check_member(&map, label.id(), spec)?;
                        return Ok(Found::Member(drive));
                    }
                    Err(cause) if cause.kind() == std::io::ErrorKind::InvalidData => {
                        Some(format!("is {}, but {cause}", label.id()))
                    }
                    Err(cause) => {
                        return Ok(Found::Unusable(error!(
                            Unavailable,
                            "{path} is {}, but cannot be opened: {cause}",
                            label.id()
                        )));
                    }
                }
            }
            (Contents::Drive(label), _) => Some(format!(
                "belongs to another cluster ({:016x}); if its node's directory is lost, `varve recover` rebuilds that",
                label.cluster
            )),
            (Contents::Other, _) => Some("holds something that is not a Varve drive".to_owned()),
        };
        Ok(match refusal.filter(|_| !spec.wipe) {
            Some(why) => Found::Unusable(error!(
                Conflict,
                "{path} {why}. To erase it and use it, give it as {path},wipe"
            )),
            None => Found::Free(Some(opened)),
        })
    }

    /// The node that has a protected member, unless that is this one.
    pub fn other_holder(&self, map: &Map, id: DriveId) -> Option<NodeId> {
        map.drive(id)
            .filter(|drive| !drive.is_of(None) && drive.host != self.this().0)
            .map(|drive| NodeId(drive.host))
    }

    /// Whether the drive knows of anything that the cluster state does not.
    async fn is_ahead(&self, label: &Label, drive: Option<&Drive>) -> Result<bool> {
        let mut judged = None;
        // Other nodes may have changed the map, as by deleting a store.
        while judged != Some(self.map().version) {
            let map = self.map();
            if label.drive <= map.last_drive && !self.has_newer_note(&map, drive).await? {
                return Ok(false);
            }
            judged = Some(map.version);
            self.refresh_map().await?;
        }
        Ok(true)
    }

    async fn has_newer_note(&self, map: &Map, drive: Option<&Drive>) -> Result<bool> {
        for note in drive.map(Drive::notes).unwrap_or_default() {
            let known = match note.subject {
                MAP_NOTE => Some((map.generation, map.version)),
                store if map.retired_stores.contains(&store) => continue,
                store => self
                    .records()
                    .get::<StoreRecord>(&store.to_string())
                    .await?
                    .map(|found| (found.record.generation, found.record.version)),
            };
            // A note from before a recovery may be of something that the recovery could not find.
            if known.map_or(note.generation >= map.generation, |known| note.age() > known) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn check_size(&self, spec: &DriveSpec, opened: Option<&Opened>) -> Result<()> {
        let least_bytes = self.platform.least_drive_bytes();
        if let Some(bytes) = opened
            .map(|opened| opened.disk.size_bytes())
            .or(spec.size_bytes)
            .filter(|bytes| *bytes < least_bytes)
        {
            fail!(
                Invalid,
                "{} has {bytes} bytes, and a drive needs at least {} MiB",
                spec.path.display(),
                least_bytes >> 20
            );
        }
        Ok(())
    }

    /// The slow part of making a drive. It needs no turn.
    pub async fn prepare(
        &self,
        mut spec: DriveSpec,
        opened: Option<Opened>,
        progress: Progress,
    ) -> Result<Prepared> {
        self.check_size(&spec, opened.as_ref())?;
        let Opened { disk, class, prepare } = match opened {
            Some(opened) => opened,
            None => self.platform.open_disk(spec.clone(), true).await?,
        };
        prepare(progress).await?;
        spec.class.get_or_insert(class);
        Ok(Prepared { spec, disk })
    }

    /// Labels a disk and adds it to the map. It takes the place of the member `replacing`, or of
    /// one of its kind that was last seen at the same path and is gone. The caller holds the turn.
    pub async fn enlist(
        &self,
        Prepared { spec, disk }: Prepared,
        replacing: Option<DriveId>,
    ) -> Result<DriveId> {
        let mut taken = None;
        let next_id = |map: &mut Map| {
            map.last_drive += 1;
            taken = Some((map.cluster, DriveId(map.last_drive)));
            Ok(((), vec![]))
        };
        // With every drive down the id cannot be noted, and a new drive is just what is needed.
        self.record_change(next_id).await?;
        let (cluster, id) = taken.expect("the change was made");
        let label = Label::new(cluster, id, self.platform.random(), disk.size_bytes());
        let path = spec.path.display();
        let formatted = timeout(STALL_AFTER, Drive::format(disk, label)).await;
        let drive = formatted.map_err(|_| error!(Unavailable, "{path} does not answer"))?;
        let drive = drive.map_err(|cause| error!(Unavailable, "{path} cannot be written: {cause}"))?;

        let inventory = self.shelf.inventory();
        let record = DriveRecord {
            id: id.0,
            serial: label.serial,
            path: spec.path.as_os_str().as_bytes().to_vec(),
            size_bytes: label.capacity_bytes(),
            class: spec.class.unwrap_or_default().into(),
            sparse: spec.sparse,
            host: self.this().0,
            rack: inventory.map.node(self.this()).map_or(0, |node| node.rack),
            ..DriveRecord::default()
        };
        let join = |map: &mut Map| {
            for old in &mut map.drives {
                let missing = old.host == record.host && !inventory.drives.contains_key(&DriveId(old.id));
                let alike = old.is_of(None) == record.is_of(None);
                let gone = missing && alike && path_of(old) == spec.path && old.id != id.0;
                old.draining |= gone || replacing == Some(DriveId(old.id));
            }
            if let Err(at) = map.drives.binary_search_by_key(&id.0, |drive| drive.id) {
                map.drives.insert(at, record.clone());
            }
            crate::pools::fit_automatic(map, |drive| drive.id == id.0 || inventory.is_up(drive));
            Ok(())
        };
        let joined = self.change_map(join).await;
        if self.map().drive(id).is_none() {
            return joined.map(|()| id);
        }
        self.shelf.update(|inventory| drop(inventory.drives.insert(id, drive)));
        self.seen().strays.retain(|stray| stray.path != spec.path);
        if !self.note_map().await {
            fail!(Unavailable, "no drive could record the change; see `varve status`");
        }
        Ok(id)
    }

    /// Puts a member that was missing back in service. The caller holds the turn.
    pub fn readmit(&self, spec: &DriveSpec, drive: Arc<Drive>) -> Result<DriveId> {
        let id = drive.label().id();
        if self.shelf.inventory().drives.contains_key(&id) {
            fail!(
                Conflict,
                "{} is a copy of {id}, which is in service; remove one of the two",
                spec.path.display()
            );
        }
        self.shelf.update(|inventory| drop(inventory.drives.insert(id, drive)));
        self.seen().strays.retain(|stray| stray.path != spec.path);
        Ok(id)
    }
}

/// Records where a member was found, and what the user now says of it.
pub fn seen_at(map: &mut Map, id: DriveId, spec: &DriveSpec, host: NodeId) {
    let rack = map.node(host).map_or(0, |node| node.rack);
    if let Some(record) = map.drive_mut(id) {
        (record.host, record.rack) = (host.0, rack);
        record.path = spec.path.as_os_str().as_bytes().to_vec();
        record.class = spec.class.map_or(record.class, i32::from);
        record.sparse |= spec.sparse;
        record.out = false;
    }
}

pub fn remembered(drive: &DriveRecord) -> DriveSpec {
    DriveSpec { path: path_of(drive), sparse: drive.sparse, ..DriveSpec::default() }
}
