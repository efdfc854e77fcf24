//! A cluster for scripts: one drive to a node, and a volume named `v` that node 1 owns.

use crate::site::{BLOCK, Check, text};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{sleep, timeout};
use varve_cluster::NodeId;
use varve_node::{Error, FailureDomain, Node, PoolSpec, Protection, Report};
use varve_sim::{Cluster, Connection, Ending, Host, Shape, Verbosity, ensure};
use varve_store::Tuning;

/// By then the stores of a node that has fallen silent have been taken over.
pub const TAKEOVER: Duration = Duration::from_secs(8);

pub struct Fleet(Rc<Cluster>);

impl std::ops::Deref for Fleet {
    type Target = Rc<Cluster>;

    fn deref(&self) -> &Rc<Cluster> {
        &self.0
    }
}

pub struct Client(Connection);

pub async fn seconds(count: u64) {
    sleep(Duration::from_secs(count)).await;
}

impl Fleet {
    pub fn run(seed: u64, nodes: usize, copies: u32, script: impl AsyncFnOnce(&Self) -> Check) -> Check {
        Self::with_cores(seed, nodes, 1, copies, script)
    }

    pub fn with_cores(
        seed: u64,
        nodes: usize,
        cores: usize,
        copies: u32,
        script: impl AsyncFnOnce(&Self) -> Check,
    ) -> Check {
        let tuning = Tuning {
            layer_entries: 64,
            page_rows: 16,
            section_leaves: 4,
            merge_stacks: 256,
            cold_seconds: 100,
        };
        let outcome =
            Cluster::run(seed, Shape { drives: 1, cores, tuning }, Verbosity::Quiet, async |cluster| {
                let fleet = Self(cluster.clone());
                fleet.form(nodes).await.map_err(text)?;
                fleet.until_whole().await?;
                let make = async move |node: Node| {
                    node.create_pool(PoolSpec::new(
                        "own",
                        Protection::copies(copies),
                        Some(FailureDomain::Host),
                    ))
                    .await?;
                    node.create_volume("v", 1 << 30, Some("own"), None).await
                };
                fleet.ask(1, make).await?;
                fleet.move_to(1).await?;
                fleet.until_whole().await?;
                script(&fleet).await
            });
        outcome.violation.map_or(Ok(()), Err)
    }

    pub fn node(&self, node: u32) -> Rc<Host> {
        self.host(NodeId(node))
    }

    pub async fn ask<T: 'static>(
        &self,
        node: u32,
        call: impl AsyncFnOnce(Node) -> Result<T, Error> + 'static,
    ) -> Check<T> {
        self.node(node).call(call).await.map_err(text)
    }

    pub async fn move_to(&self, node: u32) -> Check {
        self.ask(node, async move |asked| asked.move_volume_to_node("v", &node.to_string()).await)
            .await
            .map(drop)
    }

    pub async fn report(&self, node: u32) -> Check<Report> {
        self.ask(node, async |node| Ok(node.report().await)).await
    }

    /// Whether `node` counts `other` as up just now.
    pub fn answers(&self, node: u32, other: u32) -> bool {
        let roster = self.node(node).node().expect("it serves").roster();
        roster.nodes.iter().any(|(record, answers)| record.id == other && *answers)
    }

    pub async fn until(&self, node: u32, wanted: impl Fn(&Report) -> bool) -> Check<Report> {
        for _ in 0..1000 {
            let report = self.report(node).await?;
            if wanted(&report) {
                return Ok(report);
            }
            sleep(Duration::from_millis(200)).await;
        }
        Err(format!("node {node} still says {:?}", self.report(node).await?))
    }

    pub async fn until_whole(&self) -> Check {
        for host in self.hosts() {
            self.await_ready(&host).await.map_err(text)?;
            self.until(host.id.0, |report| report.protected && report.nodes.iter().all(|node| node.up))
                .await?;
        }
        Ok(())
    }

    pub async fn client(&self, node: u32) -> Check<Client> {
        self.connect(&self.node(node), "v").await.map(Client).map_err(text)
    }

    pub fn cut_power(&self, node: u32) {
        self.crash(&self.node(node), Ending::PowerCut);
    }

    pub async fn restart(&self, node: u32) -> Check {
        self.start(&self.node(node));
        self.await_ready(&self.node(node)).await.map_err(text)
    }

    pub fn cut(&self, from: u32, to: u32) {
        self.network.cut(NodeId(from), NodeId(to));
    }

    pub fn mend(&self) {
        self.network.mend(Duration::ZERO);
        self.state.mend();
    }

    /// How many sectors of the node's disks hold a block of `byte`.
    pub fn sectors_of(&self, node: u32, byte: u8) -> usize {
        let machine = &self.node(node).machine;
        machine.plugged().into_values().map(|disk| machine.edit(disk, &[byte; 2048], |_, _| {})).sum()
    }
}

impl Client {
    pub async fn fill(&self, blocks: Range<usize>, byte: u8) -> Check {
        self.0
            .write((blocks.start * BLOCK) as u64, vec![byte; blocks.len() * BLOCK].into())
            .await
            .map_err(text)
    }

    pub async fn write(&self, block: usize, byte: u8) -> Check {
        self.fill(block..block + 1, byte).await
    }

    /// Gives up after a second, and leaves the write with the gateway. Says if it was acknowledged.
    pub async fn try_write(&self, block: usize, byte: u8) -> bool {
        timeout(Duration::from_secs(1), self.write(block, byte)).await == Ok(Ok(()))
    }

    pub async fn read(&self, block: usize) -> Check<u8> {
        let bytes = self.0.read((block * BLOCK) as u64, BLOCK as u32).await.map_err(text)?;
        ensure!(bytes == [bytes[0]; BLOCK], "block {block} is mixed");
        Ok(bytes[0])
    }

    /// `None` if it fails, or has no answer within a second.
    pub async fn try_read(&self, block: usize) -> Option<u8> {
        timeout(Duration::from_secs(1), self.read(block)).await.ok()?.ok()
    }

    pub async fn expect(&self, blocks: Range<usize>, byte: u8) -> Check {
        for block in blocks {
            let found = self.read(block).await?;
            ensure!(found == byte, "block {block} holds {found}, not {byte}");
        }
        Ok(())
    }
}
