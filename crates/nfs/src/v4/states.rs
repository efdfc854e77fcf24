//! Open files and lock owners, as stateids name them. No I/O.
//!
//! Invariant: what a lock state says it holds includes all that the share may hold for that owner,
//! so that closing the file leaves no lock behind.

use std::collections::BTreeMap;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tokio::time::Instant;
use varve_share::{FileId, ShareId};

use super::clients::Client;
use super::leases::LEASE;
use super::ranges::Ranges;
use super::status::{Done, Status};
use crate::xdr::{Parsed, Reader, Writer};

pub const READ: u32 = 1;
pub const WRITE: u32 = 2;
pub const BOTH: u32 = READ | WRITE;

/// Of opens, lock owners and locked ranges together. Beyond either, more are refused.
const MAX_CLIENT_ITEMS: usize = 16 << 10;
const MAX_CORE_ITEMS: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stateid {
    pub version: u32,
    boot: u32,
    number: u64,
}

impl Stateid {
    pub const ANONYMOUS: Self = Self { version: 0, boot: 0, number: 0 };
    pub const BYPASS: Self = Self { version: u32::MAX, boot: u32::MAX, number: u64::MAX };
    pub const CURRENT: Self = Self { version: 1, ..Self::ANONYMOUS };
    pub const INVALID: Self = Self { version: u32::MAX, ..Self::ANONYMOUS };

    pub fn read(args: &mut Reader) -> Parsed<Self> {
        Ok(Self { version: args.u32()?, boot: args.u32()?, number: args.u64()? })
    }

    pub fn write(self, out: &mut Writer) {
        out.u32(self.version).u32(self.boot).u64(self.number);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Open {
        access: u32,
        deny: u32,
    },
    /// With the number of the open that it came from.
    Lock {
        open: u64,
    },
}

pub struct State {
    pub number: u64,
    pub client: Rc<Client>,
    pub file: FileId,
    pub owner: u64,
    pub kind: Kind,
    pub held: Ranges,
    version: u32,
    /// When it was lost. It is then kept only for the client to find out.
    revoked: Option<Instant>,
}

impl State {
    pub fn is_open(&self) -> bool {
        matches!(self.kind, Kind::Open { .. })
    }

    pub fn is_of(&self, client: &Client) -> bool {
        self.client.id == client.id
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.is_some()
    }
}

pub struct States {
    boot: u32,
    last_number: u64,
    items: usize,
    by_number: FxHashMap<u64, State>,
    by_file: BTreeMap<FileId, Vec<u64>>,
}

impl States {
    pub fn new(boot: u32) -> Self {
        Self { boot, last_number: 0, items: 0, by_number: FxHashMap::default(), by_file: BTreeMap::new() }
    }

    pub fn check_room(&self, client: &Client) -> Done {
        Status::NOSPC.unless(self.items < MAX_CORE_ITEMS && client.items.get() < MAX_CLIENT_ITEMS)
    }

    /// It has no stateid until [`Self::advance`].
    pub fn insert(&mut self, client: &Rc<Client>, file: FileId, owner: u64, kind: Kind) -> Done<u64> {
        Status::EXPIRED.unless(!client.is_gone.get())?;
        self.check_room(client)?;
        self.last_number += 1;
        let (number, held) = (self.last_number, Ranges::default());
        let state =
            State { number, client: client.clone(), file, owner, kind, held, version: 0, revoked: None };
        self.by_number.insert(number, state);
        self.by_file.entry(file).or_default().push(number);
        self.items += 1;
        client.items.update(|items| items + 1);
        Ok(number)
    }

    /// An open takes its lock states with it.
    pub fn remove(&mut self, number: u64) {
        let Some(file) = self.by_number.get(&number).map(|state| state.file) else { return };
        let mut numbers = self.by_file.remove(&file).unwrap_or_default();
        numbers.retain(|other| {
            let goes = *other == number || self.by_number[other].kind == Kind::Lock { open: number };
            if goes && let Some(state) = self.by_number.remove(other) {
                let items = 1 + state.held.runs().len();
                self.items -= items;
                state.client.items.update(|all| all - items);
                state.client.revoked.update(|all| all - usize::from(state.is_revoked()));
            }
            !goes
        });
        if !numbers.is_empty() {
            self.by_file.insert(file, numbers);
        }
    }

    pub fn remove_all(&mut self, goes: impl Fn(&State) -> bool) {
        let numbers: Vec<_> =
            self.by_number.values().filter(|state| goes(state)).map(|state| state.number).collect();
        numbers.into_iter().for_each(|number| self.remove(number));
    }

    /// Fails if it was lost while its request waited.
    fn live(&mut self, number: u64) -> Done<&mut State> {
        self.by_number.get_mut(&number).filter(|state| !state.is_revoked()).ok_or(Status::EXPIRED)
    }

    pub fn advance(&mut self, number: u64) -> Done<Stateid> {
        let (boot, state) = (self.boot, self.live(number)?);
        state.version = state.version.wrapping_add(1).max(1);
        Ok(Stateid { version: state.version, boot, number })
    }

    pub fn set_modes(&mut self, number: u64, access: u32, deny: u32) -> Done {
        self.live(number).map(|state| state.kind = Kind::Open { access, deny })
    }

    pub fn set_held(&mut self, number: u64, (first, last): (u64, u64), is_held: bool) -> Done {
        let state = self.live(number)?;
        let before = state.held.runs().len();
        if is_held {
            state.held.add(first, last)
        } else {
            state.held.remove(first, last)
        }
        let after = state.held.runs().len();
        state.client.items.update(|items| items + after - before);
        self.items = self.items + after - before;
        Ok(())
    }

    /// Also if it is revoked.
    pub fn named(&self, client: &Client, stateid: Stateid) -> Done<&State> {
        let state = self
            .by_number
            .get(&stateid.number)
            .filter(|state| stateid.boot == self.boot && state.is_of(client));
        state.ok_or(Status::BAD_STATEID)
    }

    pub fn valid(&self, client: &Client, stateid: Stateid) -> Done<&State> {
        let state = self.named(client, stateid)?;
        Status::EXPIRED.unless(!state.is_revoked())?;
        // Zero stands for the latest. Versions wrap around.
        match stateid.version.wrapping_sub(state.version) as i32 {
            ahead if ahead == 0 || stateid.version == 0 => Ok(state),
            ..0 => Err(Status::OLD_STATEID),
            _ => Err(Status::BAD_STATEID),
        }
    }

    pub fn valid_for(&self, client: &Client, stateid: Stateid, file: FileId) -> Done<&State> {
        self.valid(client, stateid)
            .and_then(|state| Status::BAD_STATEID.unless(state.file == file).map(|()| state))
    }

    /// What the state's open allows.
    pub fn access(&self, state: &State) -> u32 {
        match state.kind {
            Kind::Open { access, .. } => access,
            Kind::Lock { open } => self.access(&self.by_number[&open]),
        }
    }

    /// All clients' states that are not revoked.
    pub fn on(&self, file: FileId) -> impl Iterator<Item = &State> {
        let numbers = self.by_file.get(&file).into_iter().flatten();
        numbers.map(|number| &self.by_number[number]).filter(|state| !state.is_revoked())
    }

    pub fn has_open(&self, client: &Client, file: FileId) -> bool {
        self.on(file).any(|state| state.is_of(client))
    }

    pub fn lock_state(&self, client: &Client, file: FileId, owner: u64) -> Option<&State> {
        self.on(file).find(|state| state.is_of(client) && state.owner == owner && !state.is_open())
    }

    /// Whether the modes go against those of an open other than `own`.
    pub fn is_denied(&self, file: FileId, own: Option<u64>, wanted: u32, denied: u32) -> bool {
        self.on(file).filter(|state| Some(state.number) != own).any(|state| match state.kind {
            Kind::Open { access, deny } => access & denied != 0 || deny & wanted != 0,
            Kind::Lock { .. } => false,
        })
    }

    fn files_in(&self, share: ShareId) -> impl Iterator<Item = FileId> {
        let files = self.by_file.range(FileId { share, view: 0, inode: 0 }..).map(|(file, _)| *file);
        files.take_while(move |file| file.share == share)
    }

    pub fn open_inodes(&self, client: &Client, share: ShareId) -> Vec<u64> {
        let files =
            self.files_in(share).filter(|&file| file.view == FileId::PRESENT && self.has_open(client, file));
        files.map(|file| file.inode).collect()
    }

    /// Revokes what the client has on each file where it has lost a lock.
    pub fn revoke_locks(&mut self, client: &Client, share: ShareId) {
        let mut lost = Vec::new();
        for file in self.files_in(share) {
            let own = || self.on(file).filter(|state| state.is_of(client));
            if own().any(|state| !state.held.is_empty()) {
                lost.extend(own().map(|state| state.number));
            }
        }
        client.revoked.update(|revoked| revoked + lost.len());
        for number in lost {
            self.by_number.entry(number).and_modify(|state| state.revoked = Some(Instant::now()));
        }
    }

    /// A client that never frees what was revoked would otherwise be told of it for ever.
    pub fn forget_revoked(&mut self) {
        self.remove_all(|state| state.revoked.is_some_and(|since| since.elapsed() > LEASE));
    }
}
