//! What monitoring needs of a node: its traffic, the settings of alerts, and a way to ask the others.
//!
//! Questions and answers are text that only monitoring reads, so they can change without a new call.

use crate::Node;
use crate::calls::Inquire;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use varve_client::reuse::Sampler;
use varve_client::traffic::Counts;
use varve_cluster::{MONITORING_FORMAT, Map, NodeId};
use varve_io::{Result, fail};

const PATIENCE: Duration = Duration::from_secs(2);

/// It may block. It gives `None` for a topic that it does not know.
pub type Informant = Arc<dyn Fn(&str) -> Option<String> + Send + Sync>;

impl Node {
    /// By the datasets' identities, since the last call.
    pub fn drain_traffic(&self) -> BTreeMap<u64, Counts> {
        self.control.cores.meters().traffics.drain()
    }

    /// Of the reads that clients make through this node.
    pub fn sampler(&self) -> &Sampler {
        &self.control.cores.meters().sampler
    }

    /// For what would mislead without the other nodes' answers. `refusal` begins the error.
    pub fn check_can_inquire(&self, refusal: &str) -> Result<()> {
        let map = self.map();
        if map.nodes.len() > 1 && map.format() < MONITORING_FORMAT {
            fail!(Conflict, "{refusal} until the upgrade is finished; see `varve upgrade status`");
        }
        Ok(())
    }

    pub fn answer_inquiries(&self, informant: Informant) {
        self.control.seen().informant = Some(informant);
    }

    /// It costs no I/O.
    pub fn map(&self) -> Arc<Map> {
        self.control.map()
    }

    /// `None` if that node gives no answer in time, or cannot be asked until an upgrade is finished.
    pub async fn inquire(&self, node: NodeId, topic: &str) -> Option<String> {
        if node != self.id() && self.map().format() < MONITORING_FORMAT {
            return None;
        }
        let call = Inquire(topic.to_owned());
        let ask = self.run(async move |control, _| control.ask(node, call).await);
        tokio::time::timeout(PATIENCE, ask).await.ok()?.ok()?
    }

    pub async fn set_alerts(&self, webhooks: Option<Vec<String>>, auto_drain: Option<bool>) -> Result<()> {
        let change = move |map: &mut Map| {
            if map.format() < MONITORING_FORMAT {
                fail!(
                    Conflict,
                    "alerts cannot be set until the upgrade is finished; see `varve upgrade status`"
                );
            }
            map.webhooks = webhooks.clone().unwrap_or(std::mem::take(&mut map.webhooks));
            map.auto_drain = auto_drain.unwrap_or(map.auto_drain);
            Ok(())
        };
        self.run(async move |control, _| control.change_map(change).await).await
    }
}
