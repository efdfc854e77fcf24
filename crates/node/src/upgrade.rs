//! Switching a new format on, once every node has a release that knows it.

use crate::Node;
use crate::control::Control;
use serde::{Deserialize, Serialize};
use varve_cluster::{LeaseRecord, Map, NEWEST_FORMAT, ReleaseRecord, Revision};
use varve_io::{Result, fail};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Upgrade {
    /// The format that is switched on.
    pub format: u8,
    pub nodes: Vec<NodeRelease>,
    /// Every node knows a newer format.
    pub can_finish: bool,
}

/// Nothing is known of a node that is down, or whose release is too old to say.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct NodeRelease {
    pub name: String,
    pub version: Option<String>,
    pub newest_format: Option<u32>,
}

impl Control {
    async fn declare_release(&self) -> Result<()> {
        let Some(holder) = self.cores.lease().holder() else { return Ok(()) };
        let own = ReleaseRecord { holder, version: VERSION.to_owned(), newest_format: NEWEST_FORMAT.into() };
        let name = self.this().0.to_string();
        match self.records().get::<ReleaseRecord>(&name).await? {
            Some(old) if old.record == own => Ok(()),
            old => self
                .records()
                .swap(&name, old.map_or(Revision::default(), |old| old.revision), Some(&own))
                .await
                .map(drop),
        }
    }

    async fn upgrade(&self, map: &Map) -> Result<Upgrade> {
        let mut releases = self.records().list::<ReleaseRecord>().await?;
        let leases = self.records().list::<LeaseRecord>().await?;
        releases.retain(|release| leases.iter().any(|lease| lease.record.holder == release.record.holder));
        let mut nodes = vec![];
        for node in &map.nodes {
            let said =
                releases.iter().map(|found| &found.record).find(|release| release.holder.node == node.id);
            let own = (node.id == self.this().0).then(|| (VERSION.to_owned(), NEWEST_FORMAT.into()));
            let (version, newest_format) =
                own.or(said.map(|said| (said.version.clone(), said.newest_format))).unzip();
            nodes.push(NodeRelease { name: node.name.clone(), version, newest_format });
        }
        let can_finish = nodes.iter().all(|node| node.newest_format > Some(map.format().into()));
        Ok(Upgrade { format: map.format(), nodes, can_finish })
    }
}

/// Says which release this is, under each new lease.
pub async fn declare_release(control: std::sync::Arc<Control>) {
    let mut declared = None;
    loop {
        let holder = control.cores.lease().holder();
        if holder != declared && control.declare_release().await.is_ok() {
            declared = holder;
        }
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }
}

impl Node {
    pub async fn upgrade(&self) -> Result<Upgrade> {
        self.run(async |control, _| control.upgrade(&control.map()).await).await
    }

    pub async fn finish_upgrade(&self) -> Result<Upgrade> {
        self.run(async |control, _| {
            control.refresh_map().await?;
            let seen = control.map();
            let found = control.upgrade(&seen).await?;
            if let Some(node) = found.nodes.iter().find(|node| node.newest_format.is_none()) {
                fail!(
                    Conflict,
                    "node {} is down or runs an older release; upgrade and start it, or remove it",
                    node.name
                );
            }
            let format = found.nodes.iter().filter_map(|node| node.newest_format).min().unwrap_or(0);
            let switch = |map: &mut Map| {
                if map.last_node != seen.last_node {
                    fail!(Conflict, "a node has just joined; try again");
                }
                map.format = map.format.max(format);
                Ok(())
            };
            control.change_map(switch).await?;
            control.upgrade(&control.map()).await
        })
        .await
    }
}
