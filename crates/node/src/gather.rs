//! Recovers a cluster's state, whose drives are spread over its nodes.
//!
//! While the map is a stand-in, each node that starts deposits its [`Share`] and waits. Whichever
//! sees that the shares are enough writes the stores' records, and then the real map.
//!
//! Invariant: until then no drive is written, and none is judged by the stand-in.

use crate::control::Control;
use crate::intake::{read_disk, remembered};
use crate::platform::DriveSpec;
use crate::share::Share;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_cluster::{Map, NodeId, Recovery, Revision, Versioned};
use varve_io::{ErrorKind, Result};

/// How long a forced recovery gives the nodes to start.
const FORCED_WAIT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(500);

impl Control {
    /// Returns once the map is no longer a stand-in.
    pub async fn take_part_in_recovery(&self, stand_in: &Map, given: &[DriveSpec]) -> Result<()> {
        let (name, share) = (self.this().0.to_string(), self.read_share(stand_in, given).await);
        let revision = self.records().get::<Share>(&name).await?.map(|old| old.revision);
        self.records().swap(&name, revision.unwrap_or_default(), Some(&share)).await?;
        let (began, mut said) = (Instant::now(), String::new());
        while let Some(stand_in) =
            self.records().get::<Map>("").await?.filter(|map| map.record.recovery.is_some())
        {
            let force = stand_in.record.recovery() == Recovery::Forced && began.elapsed() >= FORCED_WAIT;
            match self.finish_recovery(stand_in, force).await {
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                Err(error) if error.message != said => {
                    tracing::warn!("the recovery waits for more nodes to start: {error}");
                    said = error.message;
                }
                Err(_) => sleep(PAUSE).await,
                Ok(()) => {}
            }
        }
        Ok(())
    }

    async fn read_share(&self, stand_in: &Map, given: &[DriveSpec]) -> Share {
        let (mut share, mut specs, mut at) = (Share::default(), given.to_vec(), 0);
        specs.extend(stand_in.drives_of(self.this()).map(remembered));
        while let Some(spec) = specs.get(at).cloned() {
            let is_new = specs[..at].iter().all(|earlier| earlier.path != spec.path);
            at += 1;
            if is_new
                && let Ok((_, _, Some(Ok(drive)))) = read_disk(&*self.platform, &spec).await
                && drive.label().cluster == stand_in.cluster
            {
                share.add(Share::of(&drive, spec.path.as_os_str().as_bytes().to_vec(), self.this().0));
                // These drives may know of others that the stand-in does not.
                specs.extend(share.map().unwrap_or_default().drives_of(self.this()).map(remembered));
            }
        }
        share
    }

    async fn finish_recovery(&self, stand_in: Versioned<Map>, force: bool) -> Result<()> {
        let (shares, mut all) = (self.records().list::<Share>().await?, Share::default());
        shares.iter().for_each(|share| all.add(share.record.clone()));
        let (mut map, stores) = all.settle(force)?;
        let joined = stand_in.record.nodes.iter().filter(|node| {
            node.id > map.last_node || shares.iter().any(|share| share.name == node.id.to_string())
        });
        for node in joined.cloned().collect::<Vec<_>>() {
            if let Err(at) = map.nodes.binary_search_by_key(&node.id, |known| known.id) {
                map.nodes.insert(at, node);
            }
        }
        // A node whose drives have all come back under another's name is not coming back itself.
        for drive in &all.map()?.drives {
            let orphaned = map.drives_of(NodeId(drive.host)).next().is_none();
            if let Some(node) = map.node_mut(NodeId(drive.host)).filter(|_| orphaned) {
                node.draining = true;
            }
        }
        map.last_node = map.last_node.max(stand_in.record.last_node);
        map.generation = map.generation.max(stand_in.record.generation);
        map.stamp = self.platform.random();
        for store in &stores {
            match self.records().swap(&store.id.to_string(), Revision::default(), Some(store)).await {
                // Another node has written it, from shares that were enough as well.
                Err(error) if error.kind == ErrorKind::Conflict => {}
                outcome => drop(outcome?),
            }
        }
        self.records().swap("", stand_in.revision, Some(&map)).await?;
        for share in shares {
            // One that is left does no harm.
            let _ = self.records().swap::<Share>(&share.name, share.revision, None).await;
        }
        Ok(())
    }
}
