//! An etcd that someone else runs.

use crate::thread;
use futures_util::future::{join, join_all};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use varve_cluster::{Change, Revision, State};
use varve_etcd::{Endpoint, Etcd, Server, Tls};
use varve_io::{Result, fail};
use varve_node::{QuorumReport, VoterReport};
use varve_trust::Founding;

const MAX_URLS: usize = 16;
const MAX_PREFIX_BYTES: usize = 128;
/// Says that a cluster uses the prefix.
const MARK_KEY: &str = "in-use";

/// It holds the certificates themselves, so that a node that joins needs no files.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct External {
    pub urls: Vec<String>,
    /// Goes before every key.
    pub prefix: String,
    /// PEM, as are the two below.
    pub authorities: Option<String>,
    /// The client's certificate chain, and its key.
    pub identity: Option<(String, String)>,
}

/// Each founding has keys of its own, so a recovery starts on an empty state and deletes nothing.
pub fn state_prefix(external: Option<&External>, founding: Founding) -> String {
    format!("{}{founding}/", external.map_or("varve/", |external| &external.prefix))
}

impl External {
    pub(crate) fn servers(&self) -> Result<Vec<Server>> {
        if !(1..=MAX_URLS).contains(&self.urls.len()) {
            fail!(Invalid, "give --etcd 1 to {MAX_URLS} URLs");
        }
        let prefix = self.prefix.as_bytes();
        if !prefix.ends_with(b"/")
            || prefix.len() > MAX_PREFIX_BYTES
            || !prefix.iter().all(u8::is_ascii_graphic)
        {
            fail!(
                Invalid,
                "--etcd-prefix takes up to {MAX_PREFIX_BYTES} ASCII characters that end in /, and no space"
            );
        }
        let identity = self.identity.as_ref().map(|(chain, key)| (chain.as_str(), key.as_str()));
        let tls = match &self.authorities {
            None if identity.is_some() => fail!(Invalid, "--etcd-cert needs --etcd-ca"),
            None => None,
            Some(authorities) => {
                Some(Tls::new(authorities, identity).map_err(|error| error.about("TLS for etcd"))?)
            }
        };
        let server = |url: &String| Ok(Server::new(thread::runtime(), Endpoint::parse(url, tls.as_ref())?));
        self.urls.iter().map(server).collect()
    }

    fn root(&self) -> Result<Etcd> {
        Ok(Etcd::new(self.prefix.clone(), self.servers()?))
    }

    pub(crate) fn state(&self, founding: Founding) -> Result<Etcd> {
        Ok(Etcd::new(state_prefix(Some(self), founding), self.servers()?))
    }

    pub(crate) async fn is_in_use(&self) -> Result<bool> {
        Ok(self.root()?.get(MARK_KEY).await?.is_some())
    }

    pub(crate) async fn mark_in_use(&self) -> Result<()> {
        let mark = Change { key: MARK_KEY.to_owned(), expected: Revision(0), value: Some(b"varve".to_vec()) };
        self.root()?.commit(vec![mark]).await.map(drop)
    }
}

/// The voters are the URLs that were given. Varve does not look for other members.
pub async fn report(state: &Etcd, servers: &[Server]) -> QuorumReport {
    let read = tokio::time::timeout(crate::survey::REPORT_TIME, state.get(MARK_KEY));
    let (statuses, read) = join(join_all(servers.iter().map(Server::status)), read).await;
    let voter = |(server, status): (&Server, &Result<varve_etcd::Status>)| VoterReport {
        node: None,
        url: server.url(),
        up: status.is_ok(),
        leader: status.as_ref().is_ok_and(|status| status.leads()),
    };
    let alarms: BTreeSet<_> = statuses.iter().flatten().flat_map(|status| status.alarms()).collect();
    QuorumReport {
        external: true,
        held: matches!(read, Ok(Ok(_))),
        voters: servers.iter().zip(&statuses).map(voter).collect(),
        voters_wanted: servers.len(),
        alarms: alarms.into_iter().map(str::to_owned).collect(),
        size_bytes: statuses.iter().flatten().map(|status| status.size_bytes).max().unwrap_or(0),
    }
}
