//! Runs the operations of one compound, in order, until one fails.
//!
//! Invariant: a request that has taken a slot runs once. Its retry gets the cached reply, or is
//! told that there is none.

use std::rc::Rc;

use tokio::time::Instant;
use varve_io::mix;
use varve_share::{Attr, Caller, FileId, HolderId, Once};

use super::V4;
use super::clients::{Client, Reply, Session};
use super::extras::{ALLOCATE, COPY, DEALLOCATE, REMOVEXATTR, SETXATTR};
use super::names::{PSEUDO_ROOT, pseudo_root};
use super::repeats::Intent;
use super::request::{Operation, Request, Sequence, code};
use super::states::Stateid;
use super::status::{Done, Status};
use crate::rpc::{Call, MAX_RECORD_BYTES};
use crate::xdr::{Mark, Writer};

/// The longest result of a change. None is made unless that fits in the reply.
const CHANGE_RESULT_BYTES: usize = 72;
/// What any reply may take without asking the budget.
const UNRESERVED_BYTES: usize = 8 << 10;
const RECORD_MARK_BYTES: usize = 4;

#[derive(Clone, Copy)]
pub struct Handle {
    pub file: FileId,
    pub stateid: Option<Stateid>,
}

impl Handle {
    /// Puts the current stateid in place of the one that stands for it.
    pub fn resolve(self, stateid: Stateid) -> Done<Stateid> {
        if stateid == Stateid::CURRENT { self.stateid.ok_or(Status::BAD_STATEID) } else { Ok(stateid) }
    }
}

pub struct Compound<'a> {
    pub server: &'a Rc<V4>,
    pub call: &'a Call,
    pub request: &'a Request,
    /// For all but changes.
    pub caller: Caller,
    /// Of the operation that is running.
    pub index: usize,
    pub sequence: Option<Sequence>,
    /// Once it has taken its slot.
    pub session: Option<Rc<Session>>,
    pub replay: Option<Reply>,
    /// How long the reply may be, and the error beyond that.
    pub limit: (usize, Status),
    pub current: Option<Handle>,
    pub saved: Option<Handle>,
    /// What an earlier operation has learned of the current file, which saves asking again.
    pub attr: Option<Attr>,
    pub rights: Option<u32>,
    /// The term of the locks that the running operation relies on. It may wait for longer than they last.
    pub under: Option<(HolderId, u64)>,
    /// The running operation's, and the key of its earlier sending.
    pub intent: Option<Intent>,
    intent_key: Option<u128>,
}

impl<'a> Compound<'a> {
    pub fn new(server: &'a Rc<V4>, call: &'a Call, request: &'a Request) -> Self {
        Self {
            server,
            call,
            request,
            caller: call.caller(),
            index: 0,
            sequence: None,
            session: None,
            replay: None,
            limit: (MAX_RECORD_BYTES, Status::REP_TOO_BIG),
            current: None,
            saved: None,
            attr: None,
            rights: None,
            under: None,
            intent: None,
            intent_key: None,
        }
    }

    pub async fn run(mut self, out: &mut Writer) {
        let (request, start) = (self.request, out.blank());
        let count = out.opaque(&request.tag).blank();
        if !request.is_spoken() {
            return out.patch(start, Status::MINOR_VERS_MISMATCH.0);
        }
        let reply_bytes = request.most_reply_bytes();
        if reply_bytes > UNRESERVED_BYTES {
            self.call.room.reserve(reply_bytes).await;
        }
        for (index, (code, operation)) in request.operations.iter().enumerate() {
            self.index = index;
            out.patch(count, index as u32 + 1);
            let status = out.u32(*code).blank();
            let body = out.mark();
            let done = self.step(*code, operation, out).await;
            if let Some(Reply::Cached(reply)) = &self.replay {
                out.truncate(start);
                out.fixed(reply);
                return;
            }
            if let Err(error) = done {
                // A denied lock says what is in its way.
                if error != Status::DENIED {
                    out.truncate(body);
                }
                if *code == code::SETATTR {
                    out.u32(0);
                }
                out.patch(status, error.0);
                out.patch(start, error.0);
                break;
            }
        }
        self.free_slot(start, out);
    }

    fn free_slot(&self, start: Mark, out: &Writer) {
        let (Some(session), Some(sequence)) = (&self.session, self.sequence) else { return };
        let is_cached = sequence.must_cache || out.len() <= session.limits.cached_bytes as usize;
        let reply = if is_cached { Reply::Cached(out.copy_since(start).into()) } else { Reply::Uncached };
        session.slots.borrow_mut()[sequence.slot as usize].reply = reply;
        session.client.running.update(|running| running - 1);
        session.client.heard.set(Instant::now());
    }

    async fn step(&mut self, code: u32, operation: &Done<Operation>, out: &mut Writer) -> Done {
        use code::*;
        Status::RETRY_UNCACHED_REP.unless(self.replay.is_none())?;
        match code {
            SEQUENCE => Status::SEQUENCE_POS.unless(self.index == 0)?,
            _ if self.index > 0 || code == ILLEGAL => {}
            BIND_CONN_TO_SESSION | EXCHANGE_ID | CREATE_SESSION | DESTROY_SESSION | DESTROY_CLIENTID => {
                Status::NOT_ONLY_OP.unless(self.request.count == 1)?
            }
            _ => return Err(Status::OP_NOT_IN_SESSION),
        }
        let operation = operation.as_ref().map_err(|status| *status)?;
        if let CLOSE | CREATE | LINK | LOCK | LOCKU | OPEN | OPEN_DOWNGRADE | REMOVE | RENAME | SETATTR
        | WRITE | ALLOCATE | COPY | DEALLOCATE | SETXATTR | REMOVEXATTR = code
        {
            self.check_room(CHANGE_RESULT_BYTES, out)?;
        }
        self.under = None;
        self.intent = self.request.intent.filter(|intent| intent.index == self.index);
        self.intent_key =
            self.intent.and_then(|intent| self.server.repeats.borrow_mut().take(self.call, intent));
        let done = self.operate(operation, out).await;
        if let (Some(intent), Err(Status::DELAY)) = (self.intent, done) {
            let key = self.intent_key.unwrap_or_else(|| self.key(self.index));
            self.server.repeats.borrow_mut().note(self.call, intent, key);
        }
        done?;
        self.check_room(0, out)
    }

    async fn operate(&mut self, operation: &Operation, out: &mut Writer) -> Done {
        use Operation::*;
        match operation {
            Access(asked) => self.access(*asked, out).await,
            BackchannelControl => Ok(()),
            BindConnection { session, directions } => self.bind_connection(*session, *directions, out),
            Close(stateid) => self.close(*stateid, out).await,
            Commit { offset, count } => self.commit(*offset, *count, out).await,
            Create { name, new, mask } => self.create(name, new, *mask, out).await,
            CreateSession(asked) => self.create_session(asked, out),
            DestroyClient(id) => self.destroy_client(*id).await,
            DestroySession(id) => self.destroy_session(*id),
            Downgrade { stateid, access, deny } => self.downgrade(*stateid, *access, *deny, out).await,
            ExchangeId { verifier, owner, flags } => self.exchange_id(*verifier, owner, *flags, out),
            Extra(extra) => self.extra(extra, out).await,
            FreeStateid(stateid) => self.free_stateid(*stateid).await,
            GetAttr(mask) => self.get_attr(*mask, out).await,
            GetHandle => self.file().map(|file| _ = out.opaque(&file.handle())),
            Link(name) => self.link(name, out).await,
            Lock(asked) => self.lock(asked, out).await,
            LookUp(name) => self.find(name).await.map(|found| self.enter(found)),
            LookUpParent => self.parent().await.map(|found| self.enter(found)),
            Open(asked) => self.open(asked, out).await,
            PutHandle(file) => self.put(Some(Handle { file: *file, stateid: None })),
            Read { stateid, offset, count } => self.read(*stateid, *offset, *count, out).await,
            ReadDirectory { cookie, most_bytes, mask } => self.list(*cookie, *most_bytes, *mask, out).await,
            ReadLink => self.read_link(out).await,
            ReclaimComplete { is_for_one } => self.reclaim_complete(*is_for_one).await,
            Remove(name) => self.remove(name, out).await,
            Rename(from, to) => self.rename(from, to, out).await,
            RestoreHandle => self.put(self.saved),
            SaveHandle => self.file().map(|_| self.saved = self.current),
            Security(name) => self.find(name).await.map(|_| self.list_flavors(out)),
            SecurityNoName { of_parent: true } => self.parent().await.map(|_| self.list_flavors(out)),
            SecurityNoName { of_parent: false } => self.file().map(|_| self.list_flavors(out)),
            Sequence(asked) => self.sequence(*asked, out),
            SetAttr(stateid, settings) => self.set_attr(*stateid, settings, out).await,
            TestLock { span, owner } => self.test_lock(*span, *owner, out).await,
            TestStateids(stateids) => self.test_stateids(stateids, out),
            Unlock { stateid, span } => self.unlock(*stateid, *span, out).await,
            Verify { mask, values, wants_same } => self.verify(*mask, values.rest(), *wants_same).await,
            Write { stateid, offset, data } => self.write(*stateid, *offset, data, out).await,
        }
    }

    /// How many more bytes the reply may have.
    pub fn room(&self, out: &Writer) -> usize {
        (self.limit.0 + RECORD_MARK_BYTES).saturating_sub(out.len())
    }

    pub fn check_room(&self, bytes: usize, out: &Writer) -> Done {
        self.limit.1.unless(out.len() + bytes <= self.limit.0 + RECORD_MARK_BYTES)
    }

    /// The same for each sending of the slot's request, on any node.
    pub fn key(&self, index: usize) -> u128 {
        let Some(Sequence { session, slot, number, .. }) = self.sequence else { return 0 };
        let place = mix(u64::from(slot) << 32 | u64::from(number), index as u64);
        let intent = self.request.intent.map_or(0, |intent| intent.digest);
        (u128::from(session) << 64 | u128::from(place)) ^ intent
    }

    /// For the one change that an operation makes.
    pub fn changer(&self) -> Caller {
        let key = self.intent_key.unwrap_or_else(|| self.key(self.index));
        Caller { once: Some(Once::new(key)), under: self.under, ..self.caller.clone() }
    }

    pub fn client(&self) -> Done<Rc<Client>> {
        self.session.as_ref().map(|session| session.client.clone()).ok_or(Status::OP_NOT_IN_SESSION)
    }

    pub fn file(&self) -> Done<FileId> {
        self.current.map(|handle| handle.file).ok_or(Status::NOFILEHANDLE)
    }

    /// The current file, or `otherwise` if that is the pseudo root.
    pub fn real_file(&self, otherwise: Status) -> Done<FileId> {
        self.file().and_then(|file| otherwise.unless(file != PSEUDO_ROOT).map(|()| file))
    }

    fn put(&mut self, handle: Option<Handle>) -> Done {
        (self.current, self.attr, self.rights) = (Some(handle.ok_or(Status::NOFILEHANDLE)?), None, None);
        Ok(())
    }

    pub fn enter(&mut self, file: Attr) {
        self.current = Some(Handle { file: file.id, stateid: None });
        self.learn(file);
    }

    /// The current file has changed.
    pub fn learn(&mut self, file: Attr) {
        (self.attr, self.rights) = (Some(file), None);
    }

    pub async fn stat(&mut self) -> Done<Attr> {
        let attr = match (self.attr, self.file()?) {
            (Some(attr), _) => attr,
            (None, PSEUDO_ROOT) => pseudo_root(),
            (None, file) => self.server.files.stat(&self.caller, file).await?,
        };
        Ok(*self.attr.insert(attr))
    }

    pub fn resolve(&self, stateid: Stateid) -> Done<Stateid> {
        self.current.map_or(Ok(stateid), |handle| handle.resolve(stateid))
    }

    /// Returns a stateid to the client, and makes it the current one.
    pub fn give(&mut self, stateid: Stateid, out: &mut Writer) {
        stateid.write(out);
        self.current = self.current.map(|handle| Handle { stateid: Some(stateid), ..handle });
    }
}
