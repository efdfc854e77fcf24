//! What one key reaches: its share, and those that are joined beneath it.
//!
//! Invariant: a request is let through only on settings that were read less than [`TRUSTED`] ago,
//! counted from the start of the read. While they cannot be read, nothing is let through.

use crate::handshake::Rebuff;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use varve_client::Client;
use varve_io::{ErrorKind, error};
use varve_share::{Fault, Join, MountKey, Outcome, ShareId, ShareInfo, Shares, manage};

const TRUSTED: Duration = Duration::from_secs(3);
/// After this long a request has the settings read again, without waiting for that.
const FRESH: Duration = Duration::from_secs(1);
/// The most shares that are looked at beneath a key's own.
const MOST_SHARES: usize = 4096;

/// The part of a share's settings that matters here.
struct Reading {
    began: Instant,
    info: ShareInfo,
    keys: Vec<MountKey>,
    joins: Vec<Join>,
}

/// `None` if there is no such share.
async fn read(client: &Client, name: &str) -> Outcome<Option<Rc<Reading>>> {
    let began = Instant::now();
    match timeout(TRUSTED, manage::settings(client, name)).await {
        Ok(Ok((info, settings))) => {
            Ok(Some(Rc::new(Reading { began, info, keys: settings.keys, joins: settings.joins })))
        }
        Ok(Err(error)) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Invalid) => Ok(None),
        Ok(Err(error)) => Err(error!(Unavailable, "the mount's key cannot be checked: {error}").into()),
        Err(_) => Err(error!(Unavailable, "the share {name} does not answer; see `varve status`").into()),
    }
}

pub struct Scope {
    client: Client,
    shares: Rc<Shares>,
    pub key: MountKey,
    /// Of the key's own share.
    name: String,
    is_closed: Cell<bool>,
    /// Each share that has been found in reach, and when the oldest reading on the way to it began.
    reached: RefCell<BTreeMap<ShareId, Instant>>,
    /// Requests that wait for one reading need no other.
    reading: Mutex<()>,
    is_refreshing: Cell<bool>,
}

impl Scope {
    /// `knows` says whether the mount has proved a secret.
    pub async fn open(
        client: &Client,
        shares: &Rc<Shares>,
        (share, key): (&str, &str),
        knows: impl Fn(&[u8]) -> bool,
    ) -> Result<Rc<Self>, Rebuff> {
        let top = read(client, share).await.map_err(|_| Rebuff::Busy)?.ok_or(Rebuff::Refused)?;
        let key = top.keys.iter().find(|other| other.name == key && knows(&other.secret));
        Ok(Rc::new(Self {
            client: client.clone(),
            shares: shares.clone(),
            key: key.ok_or(Rebuff::Refused)?.clone(),
            reached: BTreeMap::from([(top.info.id, top.began)]).into(),
            name: share.to_owned(),
            is_closed: Cell::new(false),
            reading: Mutex::new(()),
            is_refreshing: Cell::new(false),
        }))
    }

    /// It closes when it finds that the key has been revoked.
    pub fn is_closed(&self) -> bool {
        self.is_closed.get()
    }

    /// Lets nothing more through, even what is being checked now.
    pub fn close(&self) {
        self.is_closed.set(true);
        self.reached.borrow_mut().clear();
    }

    fn age(&self, share: ShareId) -> Duration {
        self.reached.borrow().get(&share).map_or(Duration::MAX, Instant::elapsed)
    }

    pub async fn check(self: &Rc<Self>, share: ShareId) -> Outcome<()> {
        let age = self.age(share);
        if age >= TRUSTED {
            return Box::pin(self.confirm(share, TRUSTED)).await;
        }
        if age >= FRESH && !self.is_refreshing.replace(true) {
            let scope = self.clone();
            tokio::task::spawn_local(async move {
                drop(scope.confirm(share, FRESH).await);
                scope.is_refreshing.set(false);
            });
        }
        Ok(())
    }

    /// A share that is out of reach is not there.
    pub async fn share(&self, name: &str) -> Outcome<ShareInfo> {
        let top = self.read_top().await?;
        if top.info.name == name {
            return Ok(top.info.clone());
        }
        let info = read(&self.client, name).await?.ok_or(Fault::NoEntry)?.info.clone();
        if self.leads_to(top, &info).await? { Ok(info) } else { Err(Fault::NoEntry) }
    }

    /// In order of name, without those that are offline.
    pub async fn all(&self) -> Outcome<Vec<ShareInfo>> {
        let mut found = vec![self.read_top().await?];
        let mut next = 0;
        while let Some(parent) = found.get(next).cloned() {
            for join in &parent.joins {
                let is_new = found.iter().all(|other| other.info.identity != join.identity);
                if is_new && found.len() < MOST_SHARES {
                    found.extend(self.follow(join).await.ok().flatten());
                }
            }
            next += 1;
        }
        let mut all: Vec<_> = found.iter().map(|reading| reading.info.clone()).collect();
        all.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// Makes sure that the share was in reach less than `within` ago.
    async fn confirm(&self, share: ShareId, within: Duration) -> Outcome<()> {
        let slow = || error!(Unavailable, "the mount's key cannot be checked just now; see `varve status`");
        let turn = timeout(TRUSTED, self.reading.lock()).await.map_err(|_| slow())?;
        if self.age(share) < within {
            return Ok(());
        }
        let top = self.read_top().await?;
        if top.info.id == share {
            return Ok(());
        }
        // A joined share that is offline must not hold up the others.
        drop(turn);
        let info = match timeout(TRUSTED, self.shares.info(share)).await {
            // The cause may name a share that is out of reach.
            Err(_) | Ok(Err(Fault::Storage(_))) => return Err(slow().into()),
            Ok(info) => info?,
        };
        if info.identity == top.info.identity {
            return Err(Fault::Stale);
        }
        let began = top.began;
        let is_found = self.leads_to(top, &info).await?;
        let mut reached = self.reached.borrow_mut();
        reached.retain(|other, since| *other != share && since.elapsed() < TRUSTED);
        if !is_found || self.is_closed() {
            return Err(Fault::Refused);
        }
        reached.insert(share, began);
        if began.elapsed() < TRUSTED { Ok(()) } else { Err(slow().into()) }
    }

    async fn read_top(&self) -> Outcome<Rc<Reading>> {
        let top = if self.is_closed() { None } else { read(&self.client, &self.name).await? };
        let Some(top) = top.filter(|top| top.keys.contains(&self.key) && !self.is_closed()) else {
            self.close();
            return Err(Fault::Refused);
        };
        self.reached.borrow_mut().insert(top.info.id, top.began);
        Ok(top)
    }

    async fn follow(&self, join: &Join) -> Outcome<Option<Rc<Reading>>> {
        Ok(read(&self.client, &join.share).await?.filter(|child| child.info.identity == join.identity))
    }

    /// Looks at the nearest joins first.
    async fn leads_to(&self, top: Rc<Reading>, share: &ShareInfo) -> Outcome<bool> {
        let (mut seen, mut ahead, mut trouble) = (BTreeSet::new(), VecDeque::new(), None);
        let mut parent = Some(top);
        loop {
            for join in parent.iter().flat_map(|parent| &parent.joins) {
                if join.share == share.name && join.identity == share.identity {
                    return Ok(true);
                }
                if seen.len() < MOST_SHARES && seen.insert(join.identity) {
                    ahead.push_back(join.clone());
                }
            }
            let Some(join) = ahead.pop_front() else { return trouble.map_or(Ok(false), Err) };
            parent = self.follow(&join).await.unwrap_or_else(|fault| {
                trouble = Some(fault);
                None
            });
        }
    }
}
