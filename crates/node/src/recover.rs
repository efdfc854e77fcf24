//! Rebuilds the cluster state from the notes on the drives.

use crate::api::Node;
use crate::control::{map_note, path_of};
use crate::intake::{newer_format, read_disk};
use crate::member::FIRST_NODE;
use crate::platform::{DriveSpec, Machine, Platform, blocking};
use crate::share::Share;
use serde::Serialize;
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use varve_cluster::{DriveId, Embedded, Epoch, Map, NodeId, Records, Recovery, Revision, StoreRecord};
use varve_drive::{Contents, Drive};
use varve_io::{Result, error, fail};

#[derive(Clone, Debug, Serialize)]
pub struct Recovered {
    pub cluster_id: String,
    pub generation: u64,
    pub drives_found: usize,
    pub drives_missing: Vec<PathBuf>,
    pub pools: usize,
    pub stores: usize,
}

/// What the drives know, ready to be written to an empty cluster state.
pub struct Salvage {
    map: Map,
    host: NodeId,
    stores: Vec<StoreRecord>,
    drives: BTreeMap<DriveId, Arc<Drive>>,
}

impl Node {
    /// An old state file in `dir` is set aside. `force` goes on although drives are absent that may
    /// hold newer writes.
    pub async fn recover(dir: &Path, drives: &[PathBuf], force: bool) -> Result<Recovered> {
        let (dir, drives) = (dir.to_owned(), drives.to_vec());
        on_a_core(async move || {
            let salvage = Salvage::read(&Machine, &drives, force).await?;
            let state = blocking(move || Embedded::start_over(&dir)).await?;
            salvage.restore(&Records(Arc::new(state))).await
        })
        .await
    }

    /// [`Salvage::read_share`] for this machine's drives, which are let go of again.
    pub async fn read_share(drives: &[PathBuf]) -> Result<Salvage> {
        let drives = drives.to_vec();
        on_a_core(async move || Salvage::read_share(&Machine, &drives).await).await
    }
}

async fn on_a_core<T: Send + 'static>(work: impl AsyncFnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (reply, outcome) = tokio::sync::oneshot::channel();
    Machine.start_core(0, Box::new(move || Box::pin(async move { drop(reply.send(work().await)) })))?;
    outcome.await.unwrap_or_else(|_| Err(error!(Unavailable, "the recovery was cut short")))
}

async fn open(platform: &dyn Platform, spec: &DriveSpec) -> Result<Arc<Drive>> {
    let path = spec.path.display();
    match read_disk(platform, spec).await? {
        (_, Contents::NewerFormat { found, known }, _) => Err(newer_format(spec, found, known)),
        (_, _, Some(drive)) => {
            drive.map_err(|cause| error!(Damaged, "{path} cannot be opened, as {cause}; leave it out"))
        }
        _ => Err(error!(Invalid, "{path} is not a Varve drive; leave it out")),
    }
}

async fn read_all(platform: &dyn Platform, paths: &[PathBuf]) -> Result<(Share, Vec<Arc<Drive>>)> {
    let (mut share, mut found) = (Share::default(), Vec::<Arc<Drive>>::new());
    for path in paths {
        let drive = open(platform, &DriveSpec { path: path.clone(), ..DriveSpec::default() }).await?;
        for (earlier, other) in paths.iter().zip(&found) {
            let (this, that) = (path.display(), earlier.display());
            if other.label().cluster != drive.label().cluster {
                fail!(Invalid, "{that} and {this} belong to different clusters; give the drives of one");
            }
            if other.label().drive == drive.label().drive {
                fail!(Invalid, "{that} and {this} are copies of one drive; give only the newer");
            }
        }
        share.add(Share::of(&drive, path.as_os_str().as_bytes().to_vec(), FIRST_NODE.0));
        found.push(drive);
    }
    Ok((share, found))
}

fn is_member(map: &Map, drive: &Drive) -> bool {
    map.drive(drive.label().id()).is_some_and(|member| member.serial == drive.label().serial)
}

impl Salvage {
    /// All the drives of a single machine. Changes nothing.
    pub async fn read(platform: &dyn Platform, paths: &[PathBuf], force: bool) -> Result<Self> {
        let (share, found) = read_all(platform, paths).await?;
        let (map, stores) = share.settle(force)?;
        let members = found.into_iter().filter(|drive| is_member(&map, drive));
        let drives = members.map(|drive| (drive.label().id(), drive)).collect();
        Ok(Self { map, host: FIRST_NODE, stores, drives })
    }

    /// The drives of one node of a cluster, for [`Self::begin`]. Changes nothing.
    pub async fn read_share(platform: &dyn Platform, paths: &[PathBuf]) -> Result<Self> {
        let (share, found) = read_all(platform, paths).await?;
        let mut map = share.map()?;
        let first =
            found.iter().find(|drive| is_member(&map, drive)).and_then(|drive| map.drive(drive.label().id()));
        let host = first.ok_or_else(|| error!(Invalid, "these drives have all left their cluster"))?.host;
        for drive in share.drives {
            if let Some(member) =
                map.drive_mut(DriveId(drive.id)).filter(|member| member.serial == drive.serial)
            {
                (member.path, member.host) = (drive.path, host);
            }
        }
        Ok(Self { map, host: NodeId(host), stores: vec![], drives: BTreeMap::new() })
    }

    /// The node that the drives belonged to.
    pub fn host(&self) -> NodeId {
        self.host
    }

    pub fn map(&self) -> &Map {
        &self.map
    }

    /// Puts a stand-in map in an empty state. The nodes finish the recovery as they start.
    pub async fn begin(&self, records: &Records, force: bool) -> Result<()> {
        let recovery = if force { Recovery::Forced } else { Recovery::Careful };
        let stand_in = Map { recovery: Some(recovery.into()), ..self.map.clone() };
        records.swap("", Revision::default(), Some(&stand_in)).await.map(drop)
    }

    /// The map goes last, so a recovery that is cut short leaves a state that no node will start on.
    pub async fn restore(self, records: &Records) -> Result<Recovered> {
        for drive in self.drives.values() {
            if let Err(cause) = drive.note(Epoch(0), map_note(&self.map)).await {
                fail!(Unavailable, "{} cannot be written ({cause}); leave it out", drive.label().id());
            }
        }
        for store in &self.stores {
            records.swap(&store.id.to_string(), Revision::default(), Some(store)).await?;
        }
        records.swap("", Revision::default(), Some(&self.map)).await?;
        let missing = self.map.drives.iter().filter(|drive| !self.drives.contains_key(&DriveId(drive.id)));
        Ok(Recovered {
            cluster_id: format!("{:016x}", self.map.cluster),
            generation: self.map.generation,
            drives_found: self.drives.len(),
            drives_missing: missing.map(path_of).collect(),
            pools: self.map.pools.len(),
            stores: self.stores.len(),
        })
    }
}
