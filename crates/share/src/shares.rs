//! One core's way to all shares. It keeps a session with each one that is in use.
//!
//! Invariant: a share is called stale only when every store has answered that it does not have it.

use crate::call::{Answer, Call, Caller, Once, Request, Via};
use crate::fault::{Fault, Outcome};
use crate::file::{Changed, Data, FileId, ShareId, Time};
use crate::files::Route;
use crate::owner::whole::{Describe, Description};
use crate::owner::{Ask, Content, Counted, Read, Write, combine};
use crate::settings::ShareInfo;
use bytes::Bytes;
use futures_util::future::join_all;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use varve_client::traffic::Access;
use varve_client::{Attachment, Client};
use varve_dataset::{DatasetInfo, Kind};
use varve_io::{Error, ErrorKind, LocalFuture, Payload, Result, error};
use varve_store::{BLOCK_BYTES, Found, trim_to};

/// A session that has not been used for about this long is ended.
const IDLE: Duration = Duration::from_secs(60);
/// Anyone can send a handle that is not known, and each such search asks every store.
const SEARCH_GAP: Duration = Duration::from_millis(100);

pub type Clock = Arc<dyn Fn() -> Time + Send + Sync>;

pub fn system_clock() -> Clock {
    Arc::new(|| {
        let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Time { seconds: since.as_secs() as i64, nanos: since.subsec_nanos() }
    })
}

pub struct Shares {
    this: Weak<Shares>,
    client: Client,
    clock: Clock,
    links: RefCell<BTreeMap<ShareId, Rc<Link>>>,
    /// When the last listing of all shares began, and what it found.
    search: Mutex<Option<(Instant, Rc<Vec<DatasetInfo>>)>>,
    last_key: Cell<u128>,
}

pub(crate) struct Link {
    pub attachment: Rc<Attachment>,
    /// As it was when the session began.
    pub info: ShareInfo,
    changes: Cell<u64>,
    used: Cell<bool>,
}

impl Link {
    /// The requests of a stranger, which the owner will refuse, must not use up the tenant's rate.
    async fn admit(&self, via: Via, access: Access, bytes: u64) -> Option<impl Sized> {
        let pacer = self.attachment.pacer();
        if pacer.is_limited()
            && matches!(via, Via::Nfs(peer) if !varve_dataset::allows(&pacer.allow.borrow(), peer))
        {
            pacer.was_used.set(true);
            return None;
        }
        Some((pacer.traffic.begin(access, bytes), pacer.admit(bytes).await))
    }

    fn note<T>(&self, (changes, outcome): Counted<T>) -> Outcome<T> {
        self.changes.set(self.changes.get().max(changes));
        outcome
    }
}

/// One request, through all its sendings.
struct Sending {
    request: Request,
    /// What the share was known to have had before the first.
    since: Cell<Option<u64>>,
}

impl Sending {
    fn next(&self, link: &Link) -> Request {
        let (mut request, earlier) = (self.request.clone(), self.since.get());
        self.since.set(earlier.or(Some(link.changes.get())));
        request.caller.once = request.caller.once.map(|once| Once { since: once.since.or(earlier), ..once });
        request
    }
}

impl Shares {
    pub fn new(client: Client, clock: Clock) -> Rc<Self> {
        let last_key = Cell::new(u128::from(client.cores().random()) << 64);
        let (links, search) = Default::default();
        let shares =
            Rc::new_cyclic(|this| Self { this: this.clone(), client, clock, links, search, last_key });
        tokio::task::spawn_local(end_idle(Rc::downgrade(&shares)));
        shares
    }

    pub(crate) fn request(&self, caller: &Caller, file: FileId) -> Request {
        Request { caller: caller.clone(), file, now: (self.clock)() }
    }

    fn sending(&self, caller: &Caller, file: FileId, is_change: bool) -> Sending {
        let mut request = self.request(caller, file);
        if is_change && caller.once.is_none() {
            self.last_key.update(|key| key + 1);
            request.caller.once = Some(Once::new(self.last_key.get()));
        }
        Sending { request, since: Cell::new(None) }
    }

    /// The share that has this name now.
    pub(crate) async fn describe(&self, name: &str) -> Result<(Rc<Link>, Description)> {
        varve_dataset::check_name("share", name)?;
        let request = self.request(&Caller::administrator(), FileId::root(ShareId::default()));
        let describe = |session| Describe(session, request.clone());
        let known = self.links.borrow().values().find(|link| link.info.name == name).cloned();
        if let Some(link) = known {
            match link.attachment.ask(describe).await {
                Ok(description) => return Ok((link, description)),
                Err(error) if !self.drops(&link, &error) => return Err(error),
                Err(_) => {}
            }
        }
        let target = varve_dataset::find_as(&self.client, Some(Kind::Share), name).await?;
        let attachment = Rc::new(varve_dataset::attach(&self.client, &target).await?);
        let description = attachment.ask(describe).await?;
        let (info, changes) = (description.info.clone(), Cell::new(description.changes));
        let link = Rc::new(Link { attachment, info, changes, used: Cell::new(true) });
        Ok((self.links.borrow_mut().entry(link.info.id).or_insert(link).clone(), description))
    }

    /// Forgets a session that has ended: the share was deleted or rolled back, or this node cut off.
    fn drops(&self, link: &Rc<Link>, error: &Error) -> bool {
        let has_ended = link.attachment.has_ended() || *error == varve_store::ended();
        if has_ended {
            self.links.borrow_mut().retain(|_, kept| !Rc::ptr_eq(kept, link));
        }
        has_ended
    }

    /// From a listing that began after the call.
    async fn search(&self) -> Result<Rc<Vec<DatasetInfo>>> {
        let asked = Instant::now();
        let mut last = self.search.lock().await;
        match &*last {
            Some((began, found)) if *began > asked => return Ok(found.clone()),
            Some((began, _)) => sleep_until(*began + SEARCH_GAP).await,
            None => {}
        }
        let (began, mut found) = (Instant::now(), varve_dataset::list(&self.client, None).await?);
        found.retain(|dataset| dataset.kind == Kind::Share);
        Ok(last.insert((began, Rc::new(found))).1.clone())
    }

    async fn link(&self, share: ShareId) -> Outcome<Rc<Link>> {
        if let Some(link) = self.links.borrow().get(&share) {
            link.used.set(true);
            return Ok(link.clone());
        }
        Box::pin(self.find(share)).await
    }

    async fn find(&self, share: ShareId) -> Outcome<Rc<Link>> {
        // A share that moves may leave a store that is yet to be asked for one that has been.
        for _ in 0..2 {
            let all = self.search().await?;
            let Some(found) = all.iter().find(|found| found.online && found.incarnation == share.0) else {
                if all.iter().any(|found| !found.online) {
                    return Err(error!(Unavailable, "the share may be offline; see `varve status`").into());
                }
                continue;
            };
            match self.describe(&found.name).await {
                Ok((link, _)) if link.info.id == share => return Ok(link),
                Ok(_) | Err(Error { kind: ErrorKind::NotFound, .. }) => {}
                Err(error) => return Err(error!(Unavailable, "{error}").into()),
            }
        }
        Err(Fault::Stale)
    }

    /// A session with the share at its present store.
    pub async fn attachment(&self, share: ShareId) -> Outcome<Rc<Attachment>> {
        let link = self.link(share).await?;
        if !link.attachment.has_ended() {
            return Ok(link.attachment.clone());
        }
        self.links.borrow_mut().remove(&share);
        Ok(self.link(share).await?.attachment.clone())
    }

    /// Its allow-list may be out of date.
    pub async fn info(&self, share: ShareId) -> Outcome<ShareInfo> {
        Ok(self.link(share).await?.info.clone())
    }

    /// How many changes this core knows the share to have had: see [`Once::since`].
    pub fn changes(&self, share: ShareId) -> u64 {
        self.links.borrow().get(&share).map_or(0, |link| link.changes.get())
    }

    /// Tries again with a new session if one ends. But a request that `commits` ends with this node's
    /// lease: its client may have sent it elsewhere under another key, and gone on.
    async fn with_link<T>(
        &self,
        (share, commits): (ShareId, bool),
        work: impl AsyncFn(&Link) -> Result<Outcome<T>>,
    ) -> Outcome<T> {
        let lease = self.client.cores().lease();
        for _ in 0..3 {
            let link = self.link(share).await?;
            if commits && lease.has_ended() {
                break;
            }
            match work(&link).await {
                Err(error) if self.drops(&link, &error) => {}
                outcome => return outcome?,
            }
        }
        Err(error!(Unavailable, "this node cannot keep a session with the share; see `varve status`").into())
    }

    async fn ask(&self, sending: Sending, call: Call) -> Outcome<Answer> {
        let waits = call.is_change() && !matches!(call, Call::Remove { .. } | Call::Lock { .. });
        let ask = async |link: &Link| {
            let _turn = if call.is_paced() {
                link.admit(sending.request.caller.via, Access::Other, 0).await
            } else {
                None
            };
            let parts = || (sending.next(link), call.clone());
            let reply = match waits {
                true => link.attachment.ask(|session| Ask::<true>::new(session, parts())).await,
                false => link.attachment.ask(|session| Ask::<false>::new(session, parts())).await,
            };
            Ok(link.note(reply?))
        };
        self.with_link((sending.request.file.share, call.commits()), ask).await
    }

    fn is_bulk(&self, link: &Link, via: Via, offset: u64, bytes: u64) -> bool {
        let (is_welcome, streams) = match via {
            // A stranger must not fill the drives before the owner has refused it.
            Via::Nfs(peer) => {
                (bytes >= 4 * BLOCK_BYTES as u64 && varve_dataset::allows(&link.info.allow, peer), false)
            }
            Via::Mount { read_only } => {
                (!read_only, self.client.cores().is_clustered() && bytes >= self.client.least_bulk_bytes())
            }
        };
        is_welcome
            && (offset | bytes).is_multiple_of(BLOCK_BYTES as u64)
            && offset <= crate::MAX_FILE_BYTES
            && (link.attachment.is_bulk(offset, bytes) || streams)
    }

    /// Of a mount's large write in a cluster, only the partial blocks at its ends go by the owner.
    async fn send(&self, sending: Sending, offset: u64, data: Bytes) -> Outcome<Changed> {
        let head = (offset.wrapping_neg() as usize % BLOCK_BYTES).min(data.len());
        let tail = data.len() - (data.len() - head) % BLOCK_BYTES;
        if tail - head == data.len()
            || !matches!(sending.request.caller.via, Via::Mount { .. })
            || !self.client.cores().is_clustered()
            || ((tail - head) as u64) < self.client.least_bulk_bytes()
            || offset > crate::MAX_FILE_BYTES - u64::from(crate::MAX_IO_BYTES)
        {
            return self.send_part(&sending, offset, data).await;
        }
        let parts = [0..head, head..tail, tail..data.len()].into_iter().filter(|part| !part.is_empty());
        let parts = parts.map(|part| self.send_part(&sending, offset + part.start as u64, data.slice(part)));
        combine(join_all(parts).await)
    }

    async fn send_part(&self, sending: &Sending, offset: u64, data: Bytes) -> Outcome<Changed> {
        let send = async |link: &Link| {
            let _turn = link.admit(sending.request.caller.via, Access::Write, data.len() as u64).await;
            link.attachment.pacer().probe.write(sending.request.file.inode, offset, data.len() as u64);
            let write = |session, skip: u64, content| Write {
                session,
                request: sending.next(link),
                offset: offset.saturating_add(skip),
                content,
            };
            if !self.is_bulk(link, sending.request.caller.via, offset, data.len() as u64) {
                let reply = link
                    .attachment
                    .ask(|session| write(session, 0, Content::Bytes(data.clone().into())))
                    .await?;
                return Ok(link.note(reply));
            }
            let commit = |session, _, skip, placed| write(session, skip, Content::Placed(placed));
            let carry = |session, _, skip, part: Bytes| write(session, skip, Content::Bytes(part.into()));
            let replies: Vec<_> =
                Box::pin(link.attachment.write_in_bulk(data.clone(), commit, carry)).await?;
            Ok(combine(replies.into_iter().map(|reply| link.note(reply))))
        };
        self.with_link((sending.request.file.share, true), send).await
    }

    async fn fetch(&self, request: Request, offset: u64, length: u32) -> Outcome<Data> {
        let fetch = async |link: &Link| {
            let (_turn, mut may_locate) = (link.admit(request.caller.via, Access::Read, 0).await, true);
            loop {
                let read = |session| Read { session, request: request.clone(), offset, length, may_locate };
                let (file, length, found) = match link.note(link.attachment.ask(read).await?) {
                    Ok(reply) => reply,
                    Err(fault) => return Ok(Err(fault)),
                };
                let blocks = match found {
                    _ if length == 0 => return Ok(Ok(Data { file, bytes: Payload::new() })),
                    Found::Data(data) => Some(data.0),
                    Found::Located(located) => Box::pin(link.attachment.fetch(located)).await.ok(),
                    Found::Withheld => None,
                };
                if let Some(blocks) = blocks {
                    link.attachment.pacer().charge(Access::Read, length);
                    link.attachment.pacer().probe.read(request.file.inode, offset, length);
                    return Ok(Ok(Data { file, bytes: trim_to(blocks, offset, length) }));
                }
                may_locate = false;
            }
        };
        self.with_link((request.file.share, false), fetch).await
    }

    /// On the owner's own core an operation runs inside its caller, which may be dropped.
    pub(crate) async fn to_the_end<T: 'static>(
        work: impl Future<Output = Outcome<T>> + 'static,
    ) -> Outcome<T> {
        let task = tokio::task::spawn_local(Box::pin(work) as LocalFuture<'static, _>);
        task.await.unwrap_or_else(|_| Err(error!(Unavailable, "the node is stopping").into()))
    }

    fn this(&self) -> Rc<Self> {
        self.this.upgrade().expect("it is borrowed")
    }
}

impl Route for Shares {
    fn share<'a>(&'a self, name: &'a str) -> LocalFuture<'a, Outcome<ShareInfo>> {
        Box::pin(async move {
            match self.describe(name).await {
                Ok((_, description)) => Ok(description.info),
                Err(Error { kind: ErrorKind::NotFound | ErrorKind::Invalid, .. }) => Err(Fault::NoEntry),
                Err(error) => Err(error.into()),
            }
        })
    }

    fn shares(&self) -> LocalFuture<'_, Outcome<Vec<ShareInfo>>> {
        let info = |found: &DatasetInfo| ShareInfo {
            name: found.name.clone(),
            id: ShareId(found.incarnation),
            identity: found.identity,
            allow: found.allow.clone(),
        };
        Box::pin(
            async move { Ok(self.search().await?.iter().filter(|found| found.online).map(info).collect()) },
        )
    }

    fn call<'a>(&'a self, caller: &'a Caller, file: FileId, call: Call) -> LocalFuture<'a, Outcome<Answer>> {
        let (this, sending) = (self.this(), self.sending(caller, file, call.is_change()));
        let commits = call.commits();
        let ask = async move { this.ask(sending, call).await };
        if commits { Box::pin(Self::to_the_end(ask)) } else { Box::pin(ask) }
    }

    fn read<'a>(
        &'a self,
        caller: &'a Caller,
        file: FileId,
        offset: u64,
        length: u32,
    ) -> LocalFuture<'a, Outcome<Data>> {
        Box::pin(self.fetch(self.request(caller, file), offset, length))
    }

    fn write<'a>(
        &'a self,
        caller: &'a Caller,
        file: FileId,
        offset: u64,
        data: Bytes,
    ) -> LocalFuture<'a, Outcome<Changed>> {
        let (this, sending) = (self.this(), self.sending(caller, file, true));
        Box::pin(Self::to_the_end(async move { this.send(sending, offset, data).await }))
    }
}

async fn end_idle(shares: Weak<Shares>) {
    loop {
        sleep(IDLE).await;
        let Some(shares) = shares.upgrade() else { return };
        shares.links.borrow_mut().retain(|_, link| link.used.take() || Rc::strong_count(link) > 1);
    }
}
