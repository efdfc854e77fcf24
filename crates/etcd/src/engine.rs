//! [`State`] over the members of one etcd.
//!
//! Invariant: no call returns an older revision than one that had ended before it began. etcd
//! promises that too, but a member restored from a backup does not know that it breaks the promise.

use crate::grpc::{self, Failure};
use crate::messages as m;
use crate::server::{ATTEMPT_TIME, Server};
use prost::Message;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::{Change, Entry, Revision, State};
use varve_io::{Error, ErrorKind, LocalFuture, Result, error, fail};

const CALL_TIME: Duration = Duration::from_millis(2500);
/// An attempt with less time than this would blame a member that is merely last in line.
const LEAST_ATTEMPT_TIME: Duration = Duration::from_millis(200);
const ROUND_PAUSE: Duration = Duration::from_millis(50);
/// How long a member that failed is asked last.
const SHUN_TIME: Duration = Duration::from_secs(10);
const PAGE_KEYS: u64 = 128;
/// How often a list starts again because its revision was compacted away.
const LIST_ATTEMPTS: usize = 3;

pub struct Etcd {
    prefix: String,
    /// In the order of preference, each with when it last failed.
    servers: Mutex<Vec<(Server, Option<Instant>)>>,
    newest_revision: AtomicU64,
    last_answer: Mutex<Option<Instant>>,
}

impl Etcd {
    /// `prefix` goes before every key. The nearest member should be the first.
    pub fn new(prefix: String, servers: Vec<Server>) -> Etcd {
        let etcd = Etcd {
            prefix,
            servers: Mutex::default(),
            newest_revision: AtomicU64::new(0),
            last_answer: Mutex::default(),
        };
        etcd.set_servers(servers);
        etcd
    }

    pub fn set_servers(&self, servers: Vec<Server>) {
        let mut kept = self.servers();
        let failed = |server: &Server| kept.iter().find(|(old, _)| old.is(server)).and_then(|(_, at)| *at);
        *kept = servers.iter().map(|server| (server.clone(), failed(server))).collect();
    }

    /// Whether a call has just succeeded, which takes a quorum.
    pub fn answered_lately(&self) -> bool {
        self.last_answer.lock().expect("a panic ends the process").is_some_and(|at| at.elapsed() < CALL_TIME)
    }

    fn servers(&self) -> MutexGuard<'_, Vec<(Server, Option<Instant>)>> {
        self.servers.lock().expect("a panic ends the process")
    }

    fn in_turn(&self) -> Vec<Server> {
        let mut servers = self.servers().clone();
        servers.sort_by_key(|(_, failed)| failed.filter(|at| at.elapsed() < SHUN_TIME));
        servers.into_iter().map(|(server, _)| server).collect()
    }

    fn mark(&self, server: &Server, failed: Option<Instant>) {
        self.servers().iter_mut().filter(|(kept, _)| kept.is(server)).for_each(|(_, at)| *at = failed);
    }

    fn key(&self, key: &str) -> Vec<u8> {
        [&self.prefix, key].concat().into_bytes()
    }

    fn entry(&self, found: m::KeyValue) -> Result<Entry> {
        let key = found.key.strip_prefix(self.prefix.as_bytes()).and_then(|key| str::from_utf8(key).ok());
        let key =
            key.ok_or_else(|| error!(Damaged, "etcd has a key under {} that is not Varve's", self.prefix))?;
        Ok(Entry { key: key.to_owned(), value: found.value, revision: Revision(found.mod_revision) })
    }

    async fn call<T: Message + Default>(
        &self,
        method: &'static str,
        request: &impl Message,
        header: fn(&T) -> m::Header,
    ) -> Result<T> {
        let (framed, deadline) = (grpc::frame(request), Instant::now() + CALL_TIME);
        let floor = self.newest_revision.load(Ordering::Acquire);
        let mut failures = BTreeMap::new();
        while Instant::now() + LEAST_ATTEMPT_TIME < deadline {
            for server in self.in_turn() {
                let left = deadline.saturating_duration_since(Instant::now());
                if left < LEAST_ATTEMPT_TIME {
                    break;
                }
                let failure = match server.attempt(method, framed.clone(), left.min(ATTEMPT_TIME)).await {
                    Ok(reply) if header(&reply).revision >= floor => {
                        self.newest_revision.fetch_max(header(&reply).revision, Ordering::AcqRel);
                        self.mark(&server, None);
                        *self.last_answer.lock().expect("a panic ends the process") = Some(Instant::now());
                        return Ok(reply);
                    }
                    Ok(_) => Failure::broken("its data has gone back in time, so `varve recover` is needed"),
                    Err(failure) => final_error(&failure).map_or(Ok(failure), Err)?,
                };
                self.mark(&server, Some(Instant::now()));
                failures.insert(server.url(), failure);
            }
            tokio::time::sleep(ROUND_PAUSE).await;
        }
        let causes: Vec<_> = failures.iter().map(|(url, failure)| format!("{url}: {failure}")).collect();
        if causes.is_empty() {
            fail!(Unavailable, "etcd has no quorum: the address of no voter is known");
        }
        fail!(Unavailable, "etcd has no quorum, or cannot be reached ({})", causes.join("; "))
    }

    async fn range(&self, range: &m::Range) -> Result<m::RangeReply> {
        self.call("KV/Range", range, |reply: &m::RangeReply| reply.header).await
    }

    async fn list_once(&self, prefix: &str) -> Result<Vec<Entry>> {
        let key = self.key(prefix);
        // No byte of UTF-8 is 0xff. The empty key is no key to etcd, so the least is one zero.
        let range_end = [&key[..], &[0xff]].concat();
        let key = if key.is_empty() { vec![0] } else { key };
        let mut range = m::Range { key, range_end, limit: PAGE_KEYS, revision: 0 };
        let mut entries = Vec::new();
        loop {
            let page = self.range(&range).await?;
            let next = page.found.last().filter(|_| page.more).map(|last| [&last.key[..], &[0]].concat());
            for found in page.found {
                entries.push(self.entry(found)?);
            }
            let Some(next) = next else { return Ok(entries) };
            range.key = next;
            if range.revision == 0 {
                range.revision = page.header.revision;
            }
        }
    }
}

/// The answers that every other member would give too.
fn final_error(failure: &Failure) -> Option<Error> {
    let Failure::Answered { code, message } = failure else { return None };
    if message.contains("database space exceeded") {
        Some(error!(Unavailable, "etcd is full, and takes no writes while its NOSPACE alarm is raised"))
    } else if *code == grpc::OUT_OF_RANGE && message.contains("compacted") {
        Some(error!(Conflict, "etcd: {failure}"))
    } else if *code == grpc::INVALID_ARGUMENT || message.contains("larger than max") {
        Some(error!(Invalid, "etcd refuses the request: {failure}"))
    } else {
        None
    }
}

impl State for Etcd {
    fn get<'a>(&'a self, key: &'a str) -> LocalFuture<'a, Result<Option<Entry>>> {
        Box::pin(async move {
            let mut reply = self.range(&m::Range { key: self.key(key), ..m::Range::default() }).await?;
            reply.found.pop().map(|found| self.entry(found)).transpose()
        })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> LocalFuture<'a, Result<Vec<Entry>>> {
        Box::pin(async move {
            for _ in 0..LIST_ATTEMPTS {
                match self.list_once(prefix).await {
                    Err(error) if error.kind == ErrorKind::Conflict => {}
                    outcome => return outcome,
                }
            }
            fail!(Unavailable, "etcd compacts its history faster than {prefix} can be listed")
        })
    }

    fn commit(&self, changes: Vec<Change>) -> LocalFuture<'_, Result<Option<Revision>>> {
        let mut txn = m::Txn::default();
        for Change { key, expected, value } in changes {
            let (key, mod_revision) = (self.key(&key), Some(expected.0));
            txn.compare.push(m::Compare { target: m::TARGET_MOD_REVISION, key: key.clone(), mod_revision });
            txn.success.push(match value {
                Some(value) => m::Operation { put: Some(m::Put { key, value }), delete: None },
                None => m::Operation { put: None, delete: Some(m::Delete { key }) },
            });
        }
        Box::pin(async move {
            let reply = self.call("KV/Txn", &txn, |reply: &m::TxnReply| reply.header).await?;
            Ok(reply.succeeded.then_some(Revision(reply.header.revision)))
        })
    }
}
