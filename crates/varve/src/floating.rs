//! Holding the floating addresses that this node is given, and serving every protocol at them.

use crate::settings::Settings;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};
use varve_float::{Floating, Holder, dns};
use varve_listen::{Acceptor, Aliases};
use varve_node::{Assignment, Holding, Node};

const TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_millis(250);
const LOOK_PAUSE: Duration = Duration::from_millis(500);
/// After the kernel has refused an address, other nodes get their turn.
const RETRY_PAUSE: Duration = Duration::from_secs(10);
const HAND_OVER_TIME: Duration = Duration::from_secs(2);

pub struct Keeping(oneshot::Sender<()>, JoinHandle<()>);

impl Keeping {
    /// `ports` are those of the gateways.
    pub fn start(node: &Node, settings: &Settings, ports: Vec<Aliases>) -> Self {
        let (stop, stopped) = oneshot::channel();
        let (smb, mut tasks) = (Aliases::default(), JoinSet::new());
        // Samba binds only addresses that exist when it starts, unless it binds all.
        if let Some(port) = settings.files.smb_port.filter(|_| !settings.listen.is_unspecified()) {
            tasks.spawn(varve_float::forward(
                Acceptor::of_aliases(port, &smb),
                SocketAddr::new(settings.listen, port),
            ));
        }
        let keeper = Keeper {
            node: node.clone(),
            ports,
            listen: settings.listen,
            dns_port: settings.san.dns_port,
            holder: Holder::default(),
            looks: BTreeMap::new(),
            responders: BTreeMap::new(),
            smb,
            tasks,
        };
        Self(stop, tokio::spawn(keeper.run(stopped)))
    }

    /// Hands the addresses to other nodes. Call it while the gateways still serve.
    pub async fn stop(self) {
        drop(self.0);
        let _ = self.1.await;
    }
}

struct Keeper {
    node: Node,
    ports: Vec<Aliases>,
    /// For SMB, whose port is bound only once a share has been exported.
    smb: Aliases,
    listen: IpAddr,
    dns_port: Option<u16>,
    holder: Holder,
    /// When each address is next looked at, and why it cannot be held, if so.
    looks: BTreeMap<u32, (Instant, Option<String>)>,
    /// `None` where the port could not be bound.
    responders: BTreeMap<IpAddr, Option<AbortHandle>>,
    tasks: JoinSet<()>,
}

fn floating(assignment: &Assignment) -> Floating {
    Floating { network: assignment.network, interface: assignment.interface.clone() }
}

impl Keeper {
    async fn run(mut self, mut stopped: oneshot::Receiver<()>) {
        loop {
            let all = self.node.assignments();
            self.listen_at(&all);
            self.hold(&all);
            self.node.report_holding(self.holding(&all));
            let pause = if all.is_empty() && self.holder.is_empty() { IDLE_TICK } else { TICK };
            if timeout(pause, &mut stopped).await.is_ok() {
                break;
            }
        }
        let node = self.node.clone();
        let hand_over = async {
            let _ = node.hand_over_addresses().await;
            std::future::pending().await
        };
        let let_go = async {
            while !self.holder.is_empty() {
                sleep(TICK).await;
                self.hold(&node.assignments());
            }
        };
        let _ = timeout(HAND_OVER_TIME, async {
            tokio::select! { biased; () = hand_over => {}, () = let_go => {} }
        })
        .await;
    }

    fn listen_at(&mut self, all: &[Assignment]) {
        let mut ips: Vec<_> = all.iter().map(|assignment| assignment.network.addr()).collect();
        self.ports.iter().for_each(|port| port.set(&ips));
        self.smb.set(if self.node.smb_revision() > 0 { &ips } else { &[] });
        ips.push(self.listen);
        let port = self.dns_port.filter(|_| self.node.dns_name().is_some());
        let gone = self.responders.extract_if(.., |ip, _| port.is_none() || !ips.contains(ip));
        gone.filter_map(|(_, responder)| responder).for_each(|responder| responder.abort());
        while self.tasks.try_join_next().is_some() {}
        for address in ips.into_iter().filter_map(|ip| Some(SocketAddr::new(ip, port?))) {
            self.responders.entry(address.ip()).or_insert_with(|| {
                let socket = dns::bind(address).inspect_err(|error| {
                    tracing::warn!(
                        "cannot answer DNS on {address}: {error}; restart the node with another --dns-port"
                    );
                });
                let node = self.node.clone();
                let held = |node: &Node| {
                    node.addresses().iter().filter(|info| info.held).map(|info| info.address).collect()
                };
                Some(
                    self.tasks
                        .spawn(dns::respond(socket.ok()?, move || Some((node.dns_name()?, held(&node))))),
                )
            });
        }
    }

    fn hold(&mut self, all: &[Assignment]) {
        let now = Instant::now();
        self.looks.retain(|id, (next, _)| *next > now && all.iter().any(|assignment| assignment.id == *id));
        for assignment in all {
            self.looks
                .entry(assignment.id)
                .or_insert_with(|| (now + LOOK_PAUSE, self.holder.obstacle(&floating(assignment))));
        }
        if !self.node.may_hold_addresses() {
            return self.holder.drop_all();
        }
        let own = || all.iter().filter(|assignment| assignment.node == Some(self.node.id()));
        let wanted: Vec<_> =
            own().filter(|assignment| self.looks[&assignment.id].1.is_none()).map(floating).collect();
        for (address, why) in self.holder.hold(&wanted) {
            tracing::warn!("cannot hold the floating address {}: {why}", address.network);
            let failed = own().find(|assignment| floating(assignment) == address);
            self.looks.extend(failed.map(|assignment| (assignment.id, (now + RETRY_PAUSE, Some(why)))));
        }
    }

    fn holding(&self, all: &[Assignment]) -> Holding {
        let held = all.iter().filter(|assignment| self.holder.holds(&floating(assignment)));
        let obstacles = self.looks.iter().map(|(id, (_, obstacle))| (*id, obstacle.clone()));
        Holding { held: held.map(|assignment| assignment.id).collect(), obstacles: obstacles.collect() }
    }
}
