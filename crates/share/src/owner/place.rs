//! One request's view of its share: who asks, and what is durable.

use super::live::{Live, Lives, Stated};
use super::rights::Who;
use crate::call::{Once, Request, Via};
use crate::fault::{Fault, Outcome};
use crate::file::{FileId, Time};
use crate::locks::HolderId;
use crate::rows::{self, INODES, Inode};
use crate::settings::Join;
use prost::Message;
use std::rc::Rc;
use varve_cluster::decode;
use varve_io::{Result, crc32c};
use varve_store::{Key, Moment, Session, SessionId, Store, interrupted};

pub struct Place<'a> {
    pub store: &'a Store,
    pub session: Rc<Session>,
    pub live: Rc<Live>,
    /// As it was when the request came.
    pub stated: Rc<Stated>,
    pub who: Who,
    pub file: FileId,
    pub now: Time,
    pub once: Option<Once>,
    pub under: Option<(HolderId, u64)>,
    /// Stands for the client among the receipts.
    pub source: u64,
    pub is_nfs: bool,
    is_read_only: bool,
}

fn state_of(store: &Store, session: &Session) -> Result<(Rc<Live>, Rc<Stated>)> {
    store.check().and(session.check())?;
    store.companion::<Lives>().of(store, store.catalog().get(session.dataset).ok_or_else(interrupted)?)
}

fn check_file(stated: &Stated, file: FileId) -> Outcome<()> {
    (file.share == stated.id && (1..INODES).contains(&file.inode)).then_some(()).ok_or(Fault::Stale)
}

/// The key of a file's block, and the moment at which to read it.
pub fn place_of(store: &Store, session: &Session, file: FileId, block: u64) -> Outcome<(Key, Moment)> {
    let (_, stated) = state_of(store, session)?;
    stated.check_not_held()?;
    check_file(&stated, file)?;
    if block > varve_store::MAX_BLOCKS / 2 {
        return Err(Fault::TooLarge);
    }
    Ok((Key::new(session.dataset, file.inode, block), stated.moment_of(file)?))
}

impl<'a> Place<'a> {
    pub async fn new(store: &'a Store, session: SessionId, request: Request) -> Outcome<Self> {
        let at = Self::for_settings(store, session, request)?;
        at.stated.check_not_held()?;
        if !at.live.is_loaded() {
            Box::pin(at.live.load(store, at.session.dataset)).await?;
        }
        Ok(at)
    }

    /// It also serves a share that is held, and must not be used for its rows.
    pub fn for_settings(
        store: &'a Store,
        session: SessionId,
        Request { caller, file, now }: Request,
    ) -> Outcome<Self> {
        let session = store.sessions().get(session)?;
        let (live, stated) = state_of(store, &session)?;
        let (once, under) = (caller.once, caller.under);
        let (is_nfs, is_read_only, source) = match caller.via {
            Via::Nfs(peer) if !stated.allows(peer) => return Err(Fault::Refused),
            Via::Nfs(std::net::IpAddr::V4(peer)) => {
                (true, stated.settings.nfs_read_only, peer.to_bits().into())
            }
            Via::Nfs(std::net::IpAddr::V6(peer)) => {
                (true, stated.settings.nfs_read_only, crc32c(&peer.octets()).into())
            }
            Via::Mount { read_only } => (false, read_only, once.map_or(0, |once| (once.key >> 64) as u64)),
        };
        check_file(&stated, file)?;
        let who = Who::new(caller, stated.settings.root_squash);
        Ok(Self { store, session, live, stated, who, file, now, once, under, source, is_nfs, is_read_only })
    }

    pub fn check_file(&self, file: FileId) -> Outcome<()> {
        check_file(&self.stated, file)
    }

    pub fn check_writable(&self) -> Outcome<()> {
        (!self.is_read_only && self.file.view == FileId::PRESENT).then_some(()).ok_or(Fault::ReadOnly)
    }

    /// The catalog's entry as it is now.
    pub fn restated(&self) -> Result<Rc<Stated>> {
        state_of(self.store, &self.session).map(|(_, stated)| stated)
    }

    /// Follows each read. A rollback ends the session before it takes effect, and a snapshot that is
    /// still there has lost nothing.
    pub fn confirm(&self, file: FileId) -> Outcome<()> {
        match file.view {
            FileId::PRESENT => Ok(self.session.check()?),
            _ => self.restated()?.moment_of(file).map(drop),
        }
    }

    pub fn key(&self, inode: u64, block: u64) -> Key {
        Key::new(self.session.dataset, inode, block)
    }

    /// A row as the view of `file` has it.
    pub async fn get<T: Message + Default>(&self, file: FileId, key: &[u8]) -> Outcome<Option<T>> {
        let value = Box::pin(self.store.get(self.session.dataset, key, self.stated.moment_of(file)?)).await;
        self.confirm(file)?;
        Ok(value?.map(|value| decode(&value)).transpose()?)
    }

    pub async fn find(&self, file: FileId) -> Outcome<Option<Inode>> {
        check_file(&self.stated, file)?;
        let found: Option<Inode> = self.get(file, &rows::inode(file.inode)).await?;
        Ok(if file.is_list() {
            found.filter(Inode::is_directory).map(|of| self.stated.list_inode(&of))
        } else {
            found
        })
    }

    pub async fn inode(&self, file: FileId) -> Outcome<Inode> {
        self.find(file).await?.ok_or(Fault::Stale)
    }

    pub fn join_at(&self, file: FileId, inode: &Inode) -> Option<&Join> {
        let joins = self.stated.settings.joins.iter();
        joins
            .take_while(|_| inode.is_junction && file.view == FileId::PRESENT)
            .find(|join| join.inode == file.inode)
    }
}
