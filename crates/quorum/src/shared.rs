//! What the tasks of one running node share.

use crate::charter::Charter;
use crate::external::state_prefix;
use crate::site::Site;
use crate::survey::Survey;
use crate::thread;
use crate::view::{Contact, Role, View};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::Instant;
use varve_cluster::{NodeId, Records};
use varve_etcd::{Endpoint, Etcd, Server, Tls};
use varve_io::Result;
use varve_node::{Node, Roster};
use varve_trust::{Founding, Identity, Port, node_name};

pub struct Shared {
    pub site: Site,
    pub node: NodeId,
    /// The one that this run acts on. The charter's is greater once a recovery has been heard of.
    pub founding: Founding,
    pub identity: Arc<Identity>,
    pub port: Arc<Port>,
    pub state: Arc<Etcd>,
    pub external: Option<Vec<Server>>,
    /// Fires when the view changes.
    pub changed: watch::Sender<()>,
    pub survey: watch::Sender<Arc<Survey>>,
    /// Set while the node serves.
    pub serving: Mutex<Option<Node>>,
    /// When each node was last spoken with.
    pub heard: Mutex<BTreeMap<u32, Instant>>,
    /// Why this node's etcd member does not run, although it has a seat.
    pub seat_trouble: Mutex<Option<String>>,
    tls: Tls,
    charter: Mutex<Charter>,
    /// The text on disk.
    saved: tokio::sync::Mutex<String>,
    servers: Mutex<BTreeMap<u32, (SocketAddr, Server)>>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

impl Shared {
    /// Writes nothing, and connects to nobody yet.
    pub fn new(site: Site, mut charter: Charter) -> Result<Arc<Shared>> {
        let (node, founding) = (charter.node, charter.view.founding);
        charter.view.settle(node.0, &site);
        let identity = Arc::new(Identity::new(&charter.authority, node, founding, site.address.ip())?);
        let own = &identity.certificate;
        let external = charter.view.external.as_ref();
        let prefix = state_prefix(external, founding);
        let external = external.map(|external| external.servers()).transpose()?;
        let shared = Shared {
            site,
            node,
            founding,
            port: Port::new(identity.clone(), charter.encrypts),
            state: Arc::new(Etcd::new(prefix, external.clone().unwrap_or_default())),
            external,
            changed: watch::Sender::default(),
            survey: watch::Sender::default(),
            serving: Mutex::default(),
            heard: Mutex::default(),
            seat_trouble: Mutex::default(),
            tls: Tls::new(charter.authority.certificate(), Some((&own.certificate, &own.key)))?,
            identity,
            charter: Mutex::new(charter),
            saved: Default::default(),
            servers: Mutex::default(),
        };
        shared.follow_members(&shared.charter().view);
        Ok(Arc::new(shared))
    }

    /// Not to be held across an `await`. The view is changed through [`Self::update`].
    pub fn charter(&self) -> MutexGuard<'_, Charter> {
        lock(&self.charter)
    }

    pub fn records(&self) -> Records {
        Records(self.state.clone())
    }

    pub fn roster(&self) -> Option<Roster> {
        lock(&self.serving).as_ref().map(Node::roster)
    }

    pub fn contact(&self, node: u32) -> Option<Contact> {
        self.charter().view.contacts.get(&node).copied()
    }

    pub fn is_superseded(&self) -> bool {
        self.charter().view.founding != self.founding
    }

    /// The etcd member on `node`, if its address is known.
    pub fn server(&self, node: u32) -> Option<Server> {
        lock(&self.servers).get(&node).map(|(_, server)| server.clone())
    }

    pub fn update<T>(&self, edit: impl FnOnce(&mut View) -> T) -> T {
        let mut charter = self.charter();
        let before = charter.view.clone();
        let value = edit(&mut charter.view);
        if charter.view.founding != self.founding {
            charter.seat = None;
        }
        if charter.view != before {
            self.follow_members(&charter.view);
            self.changed.send_replace(());
        }
        value
    }

    /// Points the state at the voters: this node's first, and then in an order that spreads the load.
    fn follow_members(&self, view: &View) {
        if view.founding != self.founding {
            return self.state.set_servers(Vec::new());
        }
        if self.external.is_some() {
            return;
        }
        let mut servers = lock(&self.servers);
        let place = |node: &u32| Some((*node, view.contacts.get(node)?.client_address()?));
        let places: BTreeMap<_, _> = view.members.keys().filter_map(place).collect();
        servers.retain(|node, (address, _)| places.get(node) == Some(address));
        for (node, address) in places {
            servers.entry(node).or_insert_with(|| {
                let name = node_name(NodeId(node), Some(self.founding));
                let endpoint = Endpoint::named(address, self.site.address.ip(), &self.tls, name);
                (address, Server::new(thread::runtime(), endpoint))
            });
        }
        // A learner comes last, and is there because it may have been promoted since.
        let order = |node: u32| {
            let spread = varve_io::mix(self.node.0.into(), node.into());
            (view.members[&node] == Role::Learner, node != self.node.0, spread)
        };
        let mut ordered: Vec<_> = servers.iter().collect();
        ordered.sort_by_key(|(node, _)| order(**node));
        self.state.set_servers(ordered.into_iter().map(|(_, (_, server))| server.clone()).collect());
    }

    /// Writes the charter, if it has changed.
    pub async fn save(self: &Arc<Self>) -> Result<()> {
        let shared = self.clone();
        // Not cancelled with its caller, so that two writes never overlap.
        thread::run(async move || {
            let mut saved = shared.saved.lock().await;
            let (dir, text) = (shared.site.dir.clone(), shared.charter().text());
            if text != *saved {
                *saved = thread::blocking(move || Charter::write_text(&dir, &text).map(|()| text)).await?;
            }
            Ok(())
        })
        .await
    }

    pub async fn write_certificates(self: &Arc<Self>) -> Result<()> {
        let (shared, authority) = (self.clone(), self.charter().authority.clone());
        thread::blocking(move || shared.site.write_certificates(&authority, &shared.identity)).await
    }
}
