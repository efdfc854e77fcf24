//! Byte-range locks. The share grants and keeps them; the gateway only notes who may hold what.

use varve_share::{Fault, Lock, LockMode};

use super::clients::Client;
use super::compound::Compound;
use super::data::check_regular;
use super::opens::check_phase;
use super::request::{LockRequest, Span};
use super::states::{Kind, Stateid, WRITE};
use super::status::{Done, Status};
use crate::xdr::Writer;

impl Compound<'_> {
    pub async fn lock(&mut self, asked: &LockRequest, out: &mut Writer) -> Done {
        let (server, span) = (self.server, asked.span);
        let (client, file, stateid) = (self.client()?, self.file()?, self.resolve(asked.stateid)?);
        check_phase(&client, asked.is_reclaim)?;
        let _turn = server.turns.of_file(client.holder, file).await;
        server.states.borrow().valid_for(&client, stateid, file)?;
        let tenancy = server.tenancy(&client, file.share).await?;
        let (lock, number, is_new) = {
            let mut states = server.states.borrow_mut();
            let named = states.valid_for(&client, stateid, file)?;
            Status::BAD_STATEID.unless(named.is_open() == asked.owner.is_some())?;
            Status::OPENMODE.unless(span.mode == LockMode::Read || states.access(named) & WRITE != 0)?;
            let (lock, open) = (lock_of(&client, asked.owner.unwrap_or(named.owner), span), named.number);
            Status::RECLAIM_BAD.unless(!asked.is_reclaim || tenancy.has_kept(file, &lock))?;
            states.check_room(&client)?;
            match states.lock_state(&client, file, lock.owner) {
                Some(state) => (lock, state.number, false),
                None => (lock, states.insert(&client, file, lock.owner, Kind::Lock { open })?, true),
            }
        };
        let outcome =
            server.files.lock(&self.changer(), file, lock, span.may_wait && !asked.is_reclaim).await;
        let may_hold = outcome.as_ref().map_or_else(Fault::may_pass, Option::is_none);
        if may_hold {
            let noted = server.states.borrow_mut().set_held(number, (span.first, span.last), true);
            if noted.is_err() {
                // The state was lost meanwhile, so nothing would ever free the lock.
                server.unlock(&client, file, lock.owner, (span.first, span.last)).await?;
            }
            noted?;
        } else if is_new {
            server.states.borrow_mut().remove(number);
        }
        match outcome {
            Ok(None) => {
                self.give(server.states.borrow_mut().advance(number)?, out);
                Ok(())
            }
            Ok(Some(_)) if asked.is_reclaim => Err(Status::RECLAIM_CONFLICT),
            Ok(Some(other)) => deny(&other, out),
            Err(fault) => {
                if fault == Fault::NoHolder {
                    tenancy.doubt();
                }
                Err(fault.into())
            }
        }
    }

    pub async fn test_lock(&mut self, span: Span, owner: u64, out: &mut Writer) -> Done {
        let (client, file) = (self.client()?, self.stat().await?);
        check_regular(&file)?;
        match self.server.files.test_lock(&self.caller, file.id, lock_of(&client, owner, span)).await? {
            Some(other) => deny(&other, out),
            None => Ok(()),
        }
    }

    pub async fn unlock(&mut self, stateid: Stateid, span: Span, out: &mut Writer) -> Done {
        let (server, range) = (self.server, (span.first, span.last));
        let (client, file, stateid) = (self.client()?, self.file()?, self.resolve(stateid)?);
        let _turn = server.turns.of_file(client.holder, file).await;
        let (number, owner) = {
            let states = server.states.borrow();
            let state = states.valid_for(&client, stateid, file)?;
            Status::BAD_STATEID.unless(!state.is_open())?;
            if state.held.runs().iter().any(|run| run.0 < span.first && span.last < run.1) {
                states.check_room(&client)?;
            }
            (state.number, state.owner)
        };
        server.unlock(&client, file, owner, range).await?;
        let mut states = server.states.borrow_mut();
        states.set_held(number, range, false)?;
        self.give(states.advance(number)?, out);
        Ok(())
    }
}

fn lock_of(client: &Client, owner: u64, Span { mode, first, last, .. }: Span) -> Lock {
    Lock {
        holder: client.holder.0,
        owner,
        mode: mode.into(),
        first,
        last,
        is_flock: false,
        pid: client.mark(),
    }
}

fn deny(other: &Lock, out: &mut Writer) -> Done {
    let length = if other.last == u64::MAX { u64::MAX } else { other.last - other.first + 1 };
    out.u64(other.first).u64(length).u32(if other.mode() == LockMode::Read { 1 } else { 2 });
    out.u64(other.holder).opaque(&other.owner.to_be_bytes());
    Err(Status::DENIED)
}
