//! Accepting connections. Core 0 takes their logins.

use crate::budget::{Account, Budget};
use crate::{Link, Site};
use socket2::{SockRef, TcpKeepalive};
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use varve_client::{Client, Cores};
use varve_listen::Port;
use varve_volume::Protocol;

/// Further initiators wait in the kernel's backlog.
const MAX_LOGINS: usize = 128;
const MAX_CONNECTIONS: u32 = 4096;
const MAX_DISCOVERIES: usize = 256;
const STOP_TIME: Duration = Duration::from_secs(3);
/// Ends the session of an initiator whose machine has vanished, and its RESERVE with it.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(5))
    .with_retries(3);

/// What all connections of both protocols share.
pub struct Fabric {
    pub cores: Cores,
    pub site: Arc<dyn Site>,
    budget: Budget,
    /// The share of each volume that has connections, and of discovery.
    accounts: Mutex<BTreeMap<Option<u64>, Weak<Account>>>,
    pub(crate) discoveries: Arc<Semaphore>,
    pub(crate) sessions: Arc<Semaphore>,
    stopping: watch::Sender<bool>,
}

impl Fabric {
    pub fn new(cores: Cores, site: Arc<dyn Site>, memory_bytes: u64) -> Arc<Self> {
        let (budget, sessions) = (Budget::new(memory_bytes), Semaphore::new(MAX_CONNECTIONS as usize).into());
        let (accounts, discoveries) = (Mutex::default(), Semaphore::new(MAX_DISCOVERIES).into());
        Arc::new(Self {
            cores,
            site,
            budget,
            accounts,
            discoveries,
            sessions,
            stopping: watch::Sender::new(false),
        })
    }

    pub(crate) fn account(&self, volume: Option<u64>) -> Arc<Account> {
        let mut accounts = self.accounts.lock().expect("a panic ends the process");
        accounts.retain(|_, account| account.strong_count() > 0);
        accounts.get(&volume).and_then(Weak::upgrade).unwrap_or_else(|| {
            let account =
                Arc::new(if volume.is_some() { self.budget.account() } else { Budget::new(0).account() });
            accounts.insert(volume, Arc::downgrade(&account));
            account
        })
    }

    pub fn serve<F: Future<Output = io::Result<()>> + 'static>(
        self: &Arc<Self>,
        (protocol, port): (Protocol, Port),
        welcome: impl Fn(Client, Link) -> F + Send + 'static,
    ) {
        let fabric = self.clone();
        self.cores.spawn(0, move |client| async move {
            let mut acceptor = match port.listen() {
                Ok(acceptor) => acceptor,
                Err(error) => return tracing::error!("cannot serve {protocol}: {error}; restart the node"),
            };
            let logins = Arc::new(Semaphore::new(MAX_LOGINS));
            let mut accept = async || {
                let permit = logins.clone().acquire_owned().await.expect("never closed");
                let (stream, _) = acceptor.accept().await?;
                stream.set_nodelay(true)?;
                SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
                Link::new((fabric.clone(), protocol), stream, permit)
            };
            loop {
                let accepted =
                    tokio::select! { accepted = accept() => accepted, () = fabric.stopped() => return };
                match accepted {
                    Ok(link) => {
                        let (report, visit) = (link.reporter(), welcome(client.clone(), link));
                        spawn_local(async move { report(visit.await) });
                    }
                    Err(error) if error.kind() == io::ErrorKind::NotConnected => {}
                    Err(error) => {
                        tracing::warn!("cannot accept an {protocol} connection: {error}");
                        // Most likely out of file descriptors, which trying again at once will not cure.
                        sleep(Duration::from_millis(250)).await;
                    }
                }
            }
        });
    }

    pub async fn stopped(&self) {
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }

    /// Call it before stopping the node, so that initiators see a lost path instead of I/O errors.
    pub async fn stop(&self) {
        self.stopping.send_replace(true);
        let _ = timeout(STOP_TIME, self.sessions.acquire_many(MAX_CONNECTIONS)).await;
    }
}
