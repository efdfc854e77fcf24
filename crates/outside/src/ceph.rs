//! A connection to one Ceph pool. A thread of its own makes it, and keeps watch on its health and room.

use crate::librados::{self, Cluster, Connected, Context, Library, Reply, Step};
use crate::{lock, set_trouble};
use bytes::Bytes;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use varve_cluster::{CephRecord, Epoch};
use varve_pool::{Objects, Outcome, PoolError, Rados, Standing};

const EPOCH: &CStr = c"varve.epoch";
const CONNECT_SECONDS: &str = "5";
const REQUEST_SECONDS: &str = "15";
const WATCH_PAUSE: Duration = Duration::from_secs(2);
/// After Ceph has refused a write for want of space, it is taken to be full for this long.
const FULL_TIME: Duration = Duration::from_secs(5);

pub struct Client(Arc<Shared>);

struct Shared {
    record: CephRecord,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    cluster: Option<Arc<Connected>>,
    /// By namespace.
    contexts: BTreeMap<String, Arc<Context>>,
    standing: Standing,
    refused: Option<Instant>,
}

#[derive(Deserialize)]
struct Usage {
    pools: Vec<PoolUsage>,
}

#[derive(Deserialize)]
struct PoolUsage {
    name: String,
    stats: PoolStats,
}

#[derive(Deserialize)]
struct PoolStats {
    stored: u64,
    max_avail: u64,
    #[serde(default)]
    quota_bytes: u64,
}

fn describe(errno: i32) -> std::io::Error {
    std::io::Error::from_raw_os_error(errno)
}

fn connect(CephRecord { conf, pool, user, keyring }: &CephRecord) -> Result<Arc<Connected>, String> {
    let library = Library::load()?;
    for path in [conf].into_iter().chain(keyring) {
        match std::fs::metadata(path) {
            Ok(found) if found.is_file() => {}
            Ok(_) => return Err(format!("{path} is not a file")),
            Err(cause) => return Err(format!("{path} cannot be read: {cause}")),
        }
    }
    let user = user.as_deref().unwrap_or("admin");
    let client = format!("client.{}", user.strip_prefix("client.").unwrap_or(user));
    let configure = || {
        let cluster = Cluster::new(library, &client)?;
        cluster.read_conf(conf)?;
        keyring.iter().try_for_each(|keyring| cluster.set(c"keyring", keyring))?;
        cluster.set(c"client_mount_timeout", CONNECT_SECONDS)?;
        cluster.set(c"rados_mon_op_timeout", CONNECT_SECONDS)?;
        cluster.set(c"rados_osd_op_timeout", REQUEST_SECONDS)?;
        // Its throttles would block a core. Stores bound what they have in flight.
        cluster.set(c"objecter_inflight_ops", "0")?;
        cluster.set(c"objecter_inflight_op_bytes", "0")?;
        Ok(cluster)
    };
    let cluster =
        configure().map_err(|errno| format!("{conf} is not a Ceph configuration: {}", describe(errno)))?;
    let cluster = cluster.connect().map_err(|errno| {
        let advice = match errno {
            libc::ETIMEDOUT => "check that its monitors run and can be reached",
            _ => "check the monitors' addresses, the user and the keyring",
        };
        format!("cannot connect to the Ceph cluster of {conf} as {client}: {}; {advice}", describe(errno))
    })?;
    match cluster.context(pool, "").and_then(|context| context.needs_alignment()) {
        Ok(false) => Ok(cluster),
        Ok(true) => Err(format!("the Ceph pool {pool} is erasure-coded; set its allow_ec_overwrites")),
        Err(libc::ENOENT) => {
            Err(format!("the Ceph cluster of {conf} has no pool {pool}; see `ceph osd pool ls`"))
        }
        Err(errno) => Err(format!("the Ceph pool {pool} cannot be opened: {}", describe(errno))),
    }
}

/// Ends with the client.
fn watch(client: Weak<Shared>) {
    while let Some(shared) = client.upgrade() {
        let trouble = shared.examine().err();
        set_trouble(&mut lock(&shared.state).standing.trouble, trouble, "Ceph");
        drop(shared);
        std::thread::sleep(WATCH_PAUSE);
    }
}

impl Shared {
    fn examine(&self) -> Result<(), String> {
        let known = lock(&self.state).cluster.clone();
        let cluster = known.map_or_else(|| connect(&self.record), Ok)?;
        let troubled = {
            let mut state = lock(&self.state);
            state.cluster = Some(cluster.clone());
            state.standing.trouble.is_some()
        };
        if troubled {
            let space = lock(&self.state).contexts.keys().next().cloned().unwrap_or_default();
            let context =
                cluster.context(&self.record.pool, &space).map_err(|errno| self.complaint(errno))?;
            // Any answer will do. The name varies, so that one placement group does not speak for all.
            let name = CString::new(format!("probe-{:x}", varve_io::entropy())).expect("it has no zero byte");
            match context.read(&name, 0, 1).blocking_recv() {
                Ok(Err(errno)) if errno != libc::ENOENT => return Err(self.complaint(errno)),
                _ => {}
            }
        }
        // Without a manager, or the right to ask, there are no figures.
        let usage =
            cluster.command(cr#"{"prefix": "df", "detail": "detail", "format": "json"}"#).unwrap_or_default();
        let pools = serde_json::from_slice::<Usage>(&usage).map_or(vec![], |usage| usage.pools);
        let stats = pools.into_iter().find(|pool| pool.name == self.record.pool).map(|pool| pool.stats);
        let sizes = stats.filter(|stats| stats.stored + stats.max_avail > 0).map(|stats| {
            let quota_bytes = if stats.quota_bytes == 0 { u64::MAX } else { stats.quota_bytes };
            let total_bytes = quota_bytes.min(stats.stored + stats.max_avail);
            (total_bytes, total_bytes.saturating_sub(stats.stored))
        });
        let standing = &mut lock(&self.state).standing;
        (standing.total_bytes, standing.free_bytes) = sizes.unzip();
        Ok(())
    }

    fn complaint(&self, errno: i32) -> String {
        let advice = match errno {
            libc::EPERM | libc::EACCES => "give its user the right to read and write it",
            _ => "see `ceph status`",
        };
        format!("requests to the Ceph pool {} fail: {}; {advice}", self.record.pool, describe(errno))
    }

    fn judge<T>(&self, outcome: librados::Outcome<T>) -> Result<T, PoolError> {
        outcome.map_err(|errno| match errno {
            libc::ECANCELED => PoolError::Fenced,
            libc::ENOENT => PoolError::BadPiece,
            // One object is at fault, and it is still there.
            libc::EIO => PoolError::Down,
            libc::ENOSPC | libc::EDQUOT => {
                lock(&self.state).refused = Some(Instant::now());
                PoolError::NoSpace
            }
            _ => {
                set_trouble(&mut lock(&self.state).standing.trouble, Some(self.complaint(errno)), "Ceph");
                PoolError::Stalled
            }
        })
    }

    /// Waits for the first attempt to connect.
    async fn context(self: &Arc<Self>, space: String) -> Result<Arc<Context>, PoolError> {
        let cluster = loop {
            match &*lock(&self.state) {
                State { cluster: Some(cluster), .. } => break cluster.clone(),
                State { standing: Standing { trouble: Some(_), .. }, .. } => return Err(PoolError::Stalled),
                _ => {}
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        };
        let shared = self.clone();
        let open = move || {
            let context =
                shared.judge(cluster.context(&shared.record.pool, &space)).map_err(|_| PoolError::Stalled)?;
            Ok(lock(&shared.state).contexts.entry(space).or_insert(context).clone())
        };
        tokio::task::spawn_blocking(open).await.map_err(|_| PoolError::Down)?
    }
}

impl Client {
    pub fn start(record: CephRecord) -> Self {
        let shared = Arc::new(Shared { record, state: Mutex::default() });
        let watched = Arc::downgrade(&shared);
        if let Err(cause) = std::thread::Builder::new().name("ceph".to_owned()).spawn(|| watch(watched)) {
            lock(&shared.state).standing.trouble = Some(format!("cannot start a thread: {cause}"));
        }
        Self(shared)
    }

    fn request(
        &self,
        space: &str,
        name: &str,
        send: impl FnOnce(&Arc<Context>, &CStr) -> Reply + 'static,
    ) -> Outcome<'static, Vec<u8>> {
        let (shared, name) = (self.0.clone(), CString::new(name).expect("names have no zero byte"));
        let known = lock(&shared.state).contexts.get(space).cloned();
        let sent = match known {
            Some(context) => Ok(send(&context, &name)),
            None => Err((space.to_owned(), send)),
        };
        Box::pin(async move {
            let reply = match sent {
                Ok(reply) => reply,
                Err((space, send)) => send(&shared.context(space).await?, &name),
            };
            shared.judge(reply.await.map_err(|_| PoolError::Down)?)
        })
    }

    fn change(&self, space: &str, name: &str, steps: Vec<Step>) -> Outcome<'static, ()> {
        let changed = self.request(space, name, move |context, name| context.change(name, &steps));
        Box::pin(async { changed.await.map(drop) })
    }
}

impl Objects for Client {
    fn standing(&self) -> Standing {
        let state = lock(&self.0.state);
        let full = state.refused.is_some_and(|at| at.elapsed() < FULL_TIME);
        Standing {
            free_bytes: if full { Some(0) } else { state.standing.free_bytes },
            ..state.standing.clone()
        }
    }

    fn read(
        &self,
        space: &str,
        name: &str,
        offset_bytes: u64,
        length_bytes: usize,
    ) -> Outcome<'static, Bytes> {
        let read =
            self.request(space, name, move |context, name| context.read(name, offset_bytes, length_bytes));
        Box::pin(async move { read.await.map(Bytes::from) })
    }

    fn remove(&self, space: &str, name: &str) -> Outcome<'static, ()> {
        let removed = self.change(space, name, vec![Step::Remove]);
        Box::pin(async {
            removed.await.or_else(|error| if error == PoolError::BadPiece { Ok(()) } else { Err(error) })
        })
    }

    fn list(&self, space: &str, prefix: &str) -> Outcome<'static, Vec<String>> {
        let (shared, space, prefix) = (self.0.clone(), space.to_owned(), prefix.to_owned());
        Box::pin(async move {
            let context = shared.context(space).await?;
            let names =
                tokio::task::spawn_blocking(move || context.list()).await.map_err(|_| PoolError::Down)?;
            // One placement group that is down fails a listing, which says little of the rest.
            Ok(names
                .map_err(|_| PoolError::Stalled)?
                .into_iter()
                .filter(|name| name.starts_with(&prefix))
                .collect())
        })
    }
}

impl Rados for Client {
    fn create(&self, space: &str, name: &str, epoch: Epoch) -> Outcome<'static, ()> {
        self.change(space, name, vec![Step::Create, Step::SetAttribute(EPOCH, epoch.0.to_string())])
    }

    fn write(
        &self,
        space: &str,
        name: &str,
        epoch: Epoch,
        offset_bytes: u64,
        data: Bytes,
    ) -> Outcome<'static, ()> {
        let bears_epoch = Step::AssertAttribute(EPOCH, epoch.0.to_string());
        self.change(space, name, vec![Step::AssertExists, bears_epoch, Step::Write(offset_bytes, data)])
    }

    fn stamp(&self, space: &str, name: &str, epoch: Epoch) -> Outcome<'static, ()> {
        self.change(space, name, vec![Step::AssertExists, Step::SetAttribute(EPOCH, epoch.0.to_string())])
    }
}
