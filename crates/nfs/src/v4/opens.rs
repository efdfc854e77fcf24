//! Opening and closing files.
//!
//! Invariant: the share is told of a client's first open of a file and of its last close, each in
//! the client's turn at that file, so that the two cannot cross.

use std::rc::Rc;

use varve_share::{Changed, Edit, Fault, FileId, IfExists, New, SetTime, Time, may};

use super::attrs::{self, Mask, Settings};
use super::clients::Client;
use super::compound::Compound;
use super::data::check_regular;
use super::leases::Tenancy;
use super::request::{Claim, Open};
use super::states::{Kind, READ, Stateid, WRITE};
use super::status::{Done, Status};
use crate::xdr::Writer;

const LOCKS_ARE_POSIX: u32 = 4;
/// So the client need not hide a file that it unlinks while it has it open.
const PRESERVES_UNLINKED: u32 = 8;

/// How the current file was arrived at.
#[derive(Default)]
struct Arrival {
    directory: Option<Changed>,
    is_new: bool,
}

impl Compound<'_> {
    pub async fn open(&mut self, asked: &Open, out: &mut Writer) -> Done {
        let (client, is_reclaim) = (self.client()?, matches!(asked.claim, Claim::Previous));
        self.file()?;
        check_phase(&client, is_reclaim)?;
        self.server.states.borrow().check_room(&client)?;
        let arrival = match (&asked.claim, &asked.create) {
            (Claim::Name(name), Some((if_exists, settings))) => self.make(name, *if_exists, settings).await?,
            (Claim::Name(name), None) => self.arrive(name).await?,
            _ => Arrival::default(),
        };
        let settings = asked.create.map(|(_, settings)| settings).unwrap_or_default();
        let truncates = !arrival.is_new && settings.edit.size_bytes == Some(0);
        let stateid = match self.open_current(&client, asked, arrival.is_new, truncates).await {
            // It was removed since it was found. The client's next try sees what has the name then.
            Err(Status::STALE) if arrival.directory.is_some() => {
                self.intent = None;
                return Err(Status::DELAY);
            }
            opened => opened?,
        };
        self.give(stateid, out);
        match &arrival.directory {
            Some(directory) => attrs::write_change(directory, out),
            None => _ = out.bool(false).u64(0).u64(0),
        }
        out.u32(LOCKS_ARE_POSIX | PRESERVES_UNLINKED);
        match (arrival.is_new, truncates) {
            (true, _) => settings.mask.write(out),
            (false, true) => Mask::SIZE.write(out),
            (false, false) => Mask::default().write(out),
        }
        // No delegation, and for a client that has spoken of one, why not.
        match asked.wish {
            0 => out.u32(0),
            4 => out.u32(3).u32(0),
            5 => out.u32(3).u32(7),
            _ => out.u32(3).u32(3),
        };
        Ok(())
    }

    async fn open_current(
        &mut self,
        client: &Rc<Client>,
        asked: &Open,
        is_new: bool,
        truncates: bool,
    ) -> Done<Stateid> {
        let is_reclaim = matches!(asked.claim, Claim::Previous);
        let file = self.check_open(asked.access, is_new || is_reclaim).await?;
        Status::INVAL.unless(!truncates || asked.access & WRITE != 0)?;
        let _turn = self.server.turns.of_file(client.holder, file).await;
        let tenancy = self.server.tenancy(client, file.share).await?;
        if is_reclaim {
            tenancy.reclaim_open()?;
        }
        self.hold(client, &tenancy, asked, truncates).await
    }

    async fn arrive(&mut self, name: &[u8]) -> Done<Arrival> {
        let file = self.find(name).await?;
        let directory = self.stat().await?;
        self.enter(file);
        Ok(Arrival { directory: Some(Changed { before: Some(directory), after: directory }), is_new: false })
    }

    async fn make(&mut self, name: &[u8], if_exists: IfExists, settings: &Settings) -> Done<Arrival> {
        let new = New { edit: settings.edit, if_exists, ..New::default() };
        match self.server.files.create(&self.changer(), self.real_file(Status::ROFS)?, name, new).await {
            Ok(created) => {
                self.enter(created.file);
                Ok(Arrival { directory: Some(created.directory), is_new: created.is_new })
            }
            // What exists may be opened where nothing may be made.
            Err(fault @ (Fault::Access | Fault::ReadOnly)) if if_exists == IfExists::Keep => self
                .arrive(name)
                .await
                .map_err(|status| if status == Status::NOENT { fault.into() } else { status }),
            Err(fault) => Err(self.directory_status(fault).await),
        }
    }

    /// Whoever has made a file, or had it open, may open it whatever its mode now says.
    async fn check_open(&mut self, access: u32, is_entitled: bool) -> Done<FileId> {
        let (file, rights) = match is_entitled {
            true => (self.stat().await?, may::READ | may::WRITE),
            false => self.rights().await?,
        };
        check_regular(&file)?;
        if access & WRITE != 0 && rights & may::WRITE == 0 {
            // An edit whose condition cannot hold changes nothing, and tells the two causes apart.
            let never = Edit { if_changed_at: Some(Time { seconds: i64::MIN, nanos: 0 }), ..Edit::default() };
            let is_read_only =
                self.server.files.edit(&self.caller, file.id, never).await == Err(Fault::ReadOnly);
            return Err(if is_read_only { Status::ROFS } else { Status::ACCESS });
        }
        // To run a program, a client has to read it.
        Status::ACCESS.unless(access & READ == 0 || rights & (may::READ | may::EXECUTE) != 0)?;
        Ok(file.id)
    }

    /// Records the open of the current file, or widens the one that its owner has.
    async fn hold(
        &mut self,
        client: &Rc<Client>,
        tenancy: &Tenancy,
        asked: &Open,
        truncates: bool,
    ) -> Done<Stateid> {
        let (server, file) = (self.server, self.file()?);
        let (number, before, is_first) = {
            let mut states = server.states.borrow_mut();
            let own = states
                .on(file)
                .find(|state| state.is_of(client) && state.is_open() && state.owner == asked.owner);
            let (own, before) = own.map(|state| (state.number, state.kind)).unzip();
            let denied = if matches!(asked.claim, Claim::Previous) {
                Status::RECLAIM_CONFLICT
            } else {
                Status::SHARE_DENIED
            };
            denied.unless(!states.is_denied(file, own, asked.access, asked.deny))?;
            let is_first = !states.has_open(client, file);
            match (own, before) {
                (Some(own), Some(Kind::Open { access, deny })) => {
                    states.set_modes(own, access | asked.access, deny | asked.deny)?;
                    (own, Some((access, deny)), is_first)
                }
                _ => {
                    let kind = Kind::Open { access: asked.access, deny: asked.deny };
                    (states.insert(client, file, asked.owner, kind)?, None, is_first)
                }
            }
        };
        let mut done = Ok(());
        if is_first && file.view == FileId::PRESENT {
            done = server.files.open(&self.caller, file, client.holder).await.map(drop);
        }
        if truncates && done.is_ok() {
            let edit = Edit { size_bytes: Some(0), modified: Some(SetTime::Now), ..Edit::default() };
            done = server.files.edit(&self.caller, file, edit).await.map(|changed| self.learn(changed.after));
        }
        let Err(fault) = done else { return server.states.borrow_mut().advance(number) };
        if fault == Fault::NoHolder {
            tenancy.doubt();
        }
        match before {
            Some((access, deny)) => server.states.borrow_mut().set_modes(number, access, deny)?,
            None => self.release(client, file, number).await,
        }
        Err(fault.into())
    }

    async fn release(&self, client: &Client, file: FileId, number: u64) {
        self.server.states.borrow_mut().remove(number);
        if file.view == FileId::PRESENT && !self.server.states.borrow().has_open(client, file) {
            self.server.wait_for_listing(client, file.share).await;
            // At worst an unlinked file keeps its space until the client leaves.
            _ = self.server.files.close(&self.caller, file, client.holder).await;
        }
    }

    /// It frees the locks that came from the open.
    pub async fn close(&mut self, stateid: Stateid, out: &mut Writer) -> Done {
        let (client, file, stateid) = (self.client()?, self.file()?, self.resolve(stateid)?);
        let _turn = self.server.turns.of_file(client.holder, file).await;
        let (number, owners) = {
            let states = self.server.states.borrow();
            let open = states.named(&client, stateid)?;
            Status::BAD_STATEID.unless(open.is_open() && open.file == file)?;
            if !open.is_revoked() {
                states.valid(&client, stateid)?;
            }
            let locks = states.on(file).filter(|state| state.kind == Kind::Lock { open: open.number });
            (
                open.number,
                locks.filter(|state| !state.held.is_empty()).map(|state| state.owner).collect::<Vec<_>>(),
            )
        };
        for owner in owners {
            self.server.unlock(&client, file, owner, (0, u64::MAX)).await?;
        }
        self.release(&client, file, number).await;
        self.give(Stateid::INVALID, out);
        Ok(())
    }

    pub async fn downgrade(&mut self, stateid: Stateid, wanted: u32, denied: u32, out: &mut Writer) -> Done {
        let (client, file, stateid) = (self.client()?, self.file()?, self.resolve(stateid)?);
        let _turn = self.server.turns.of_file(client.holder, file).await;
        let mut states = self.server.states.borrow_mut();
        let open = states.valid_for(&client, stateid, file)?;
        let (number, Kind::Open { access, deny }) = (open.number, open.kind) else {
            return Err(Status::BAD_STATEID);
        };
        Status::INVAL.unless(wanted != 0 && wanted & !access == 0 && denied & !deny == 0)?;
        states.set_modes(number, wanted, denied)?;
        self.give(states.advance(number)?, out);
        Ok(())
    }

    pub fn test_stateids(&self, stateids: &[Stateid], out: &mut Writer) -> Done {
        let (client, states) = (self.client()?, self.server.states.borrow());
        out.u32(stateids.len() as u32);
        for &stateid in stateids {
            out.u32(states.valid(&client, stateid).err().map_or(0, |status| status.0));
        }
        Ok(())
    }

    pub async fn free_stateid(&self, stateid: Stateid) -> Done {
        let (client, stateid) = (self.client()?, self.resolve(stateid)?);
        let file = self.server.states.borrow().named(&client, stateid)?.file;
        let _turn = self.server.turns.of_file(client.holder, file).await;
        let mut states = self.server.states.borrow_mut();
        let state = states.named(&client, stateid)?;
        if !state.is_revoked() {
            states.valid(&client, stateid)?;
            Status::LOCKS_HELD.unless(!state.is_open() && state.held.is_empty())?;
        }
        let number = state.number;
        states.remove(number);
        Ok(())
    }
}

/// A client reclaims first, and takes new state afterwards. Others do not wait for it.
pub fn check_phase(client: &Client, is_reclaim: bool) -> Done {
    let otherwise = if is_reclaim { Status::NO_GRACE } else { Status::GRACE };
    otherwise.unless(client.is_reclaiming.get() == is_reclaim)
}
