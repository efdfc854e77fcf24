//! The operations that make, use and end clients and sessions.

use std::rc::Rc;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::clients::{Client, MAX_CLIENTS, Reply, Slot};
use super::compound::Compound;
use super::leases::Parting;
use super::request::{Channel, CreateSession, Sequence};
use super::status::{Done, Status};
use crate::once;
use crate::xdr::Writer;

const USE_NON_PNFS: u32 = 0x1_0000;
const UPDATE: u32 = 0x4000_0000;
const CONFIRMED: u32 = 0x8000_0000;
const EXCHANGE_FLAGS: u32 = UPDATE | 0x7_0103;
const SESSION_FLAGS: u32 = 7;
const SOME_STATE_REVOKED: u32 = 0x10;
/// The same everywhere, or Linux would not reclaim after a failover. The share decides what it gets.
const SCOPE: &[u8] = b"varve";
/// A call or a reply with nothing but `SEQUENCE`.
const LEAST_MESSAGE_BYTES: u32 = 80;

impl Compound<'_> {
    /// The cases are those of RFC 8881, section 18.35.4.
    pub fn exchange_id(&self, verifier: u64, name: &[u8], flags: u32, out: &mut Writer) -> Done {
        Status::INVAL.unless(flags & !EXCHANGE_FLAGS == 0)?;
        let local = self.call.local;
        let owner = once::hash(&[format!("{} {local}", self.call.peer).as_bytes(), name]);
        let known = self.server.clients.borrow().owned_by(owner, true);
        let is_same_principal =
            known.as_ref().is_some_and(|known| known.principal == self.call.credentials.uid);
        let client = match known {
            Some(known) if is_same_principal && known.verifier == verifier => {
                // The server's address has been at another node and come back, so this record is outdated.
                if known.has_strayed.get() && flags & UPDATE == 0 {
                    self.server.dismiss(&known, Parting::Returning);
                    self.new_client(owner, verifier)?
                } else {
                    known
                }
            }
            None if flags & UPDATE != 0 => return Err(Status::NOENT),
            Some(_) if flags & UPDATE != 0 => {
                return Err(if is_same_principal { Status::NOT_SAME } else { Status::PERM });
            }
            Some(known) if !is_same_principal => {
                Status::CLID_INUSE.unless(!self.has_state(&known))?;
                self.server.dismiss(&known, Parting::Asked);
                self.new_client(owner, verifier)?
            }
            _ => self.new_client(owner, verifier)?,
        };
        let flags = USE_NON_PNFS | if client.is_confirmed.get() { CONFIRMED } else { 0 };
        out.u64(client.id).u32(client.creation.borrow().0.wrapping_add(1)).u32(flags).u32(0);
        // Each core is a server of its own: they share no sessions, so a client must not trunk them.
        let server = format!("varve {local} {} {:016x}", self.server.address.port(), self.server.seed);
        out.u64(0).opaque(server.as_bytes()).opaque(SCOPE).u32(0);
        Ok(())
    }

    fn new_client(&self, owner: u128, verifier: u64) -> Done<Rc<Client>> {
        let clients = &self.server.clients;
        let mut displaced = clients.borrow().owned_by(owner, false);
        if displaced.is_none() && clients.borrow().all().len() >= MAX_CLIENTS {
            displaced = Some(clients.borrow().most_idle().ok_or(Status::DELAY)?);
        }
        if let Some(displaced) = displaced {
            self.server.dismiss(&displaced, Parting::Silent);
        }
        let client = Rc::new(Client::new(self.server.new_name(), self.call, owner, verifier));
        clients.borrow_mut().insert(client.clone());
        self.server.start_tending();
        Ok(client)
    }

    fn has_state(&self, client: &Client) -> bool {
        client.items.get() > 0 || self.server.clients.borrow().session_count(client) > 0
    }

    pub fn create_session(&self, asked: &CreateSession, out: &mut Writer) -> Done {
        let clients = &self.server.clients;
        let client = clients.borrow().get(self.call.peer, asked.client)?;
        Status::CLID_INUSE
            .unless(client.is_confirmed.get() || client.principal == self.call.credentials.uid)?;
        match &*client.creation.borrow() {
            (last, Some(answer)) if *last == asked.number => {
                out.fixed(answer);
                return Ok(());
            }
            (last, _) => Status::SEQ_MISORDERED.unless(last.wrapping_add(1) == asked.number)?,
        }
        Status::INVAL.unless(asked.flags & !SESSION_FLAGS == 0)?;
        let fits = |channel: Channel| channel.request_bytes.min(channel.reply_bytes) >= LEAST_MESSAGE_BYTES;
        Status::TOOSMALL.unless(fits(asked.fore) && fits(asked.back))?;
        Status::INVAL.unless(asked.fore.slots > 0 && asked.fore.operations > 0)?;
        let session = clients.borrow_mut().add_session(self.server.new_name(), &client, asked.fore)?;
        if !client.is_confirmed.get() {
            let earlier_life = clients.borrow().owned_by(client.owner, true);
            if let Some(earlier_life) = earlier_life {
                self.server.dismiss(&earlier_life, Parting::Asked);
            }
            client.is_confirmed.set(true);
        }
        client.heard.set(Instant::now());
        let start = out.mark();
        // No flags: the session is not persistent, and has no back channel.
        write_session(session.id, out).u32(asked.number).u32(0);
        for channel in [session.limits, asked.back] {
            out.u32(0).u32(channel.request_bytes).u32(channel.reply_bytes).u32(channel.cached_bytes);
            out.u32(channel.operations).u32(channel.slots).u32(0);
        }
        client.creation.replace((asked.number, Some(out.copy_since(start))));
        Ok(())
    }

    /// Takes the slot, or else finds that the request is a retry and sets `replay`.
    pub fn sequence(&mut self, asked: Sequence, out: &mut Writer) -> Done {
        self.sequence = Some(asked);
        let found = self.server.clients.borrow().session(self.call.peer, asked.session);
        let session = found.inspect_err(|_| {
            let clients = self.server.clients.borrow();
            clients
                .all()
                .filter(|client| client.peer == self.call.peer)
                .for_each(|client| client.has_strayed.set(true));
            if let Some(intent) = self.request.intent {
                self.server.repeats.borrow_mut().note(self.call, intent, self.key(intent.index));
            }
        })?;
        let (client, limits) = (&session.client, session.limits);
        Status::TOO_MANY_OPS.unless(self.request.count <= limits.operations as usize)?;
        Status::REQ_TOO_BIG.unless(self.request.bytes <= limits.request_bytes as usize)?;
        let mut slots = session.slots.borrow_mut();
        let slot = slots.get_mut(asked.slot as usize).ok_or(Status::BADSLOT)?;
        let digest = self.request.digest ^ self.call.credentials.uid;
        client.heard.set(Instant::now());
        client.has_strayed.set(false);

        write_session(session.id, out).u32(asked.number).u32(asked.slot);
        out.u32(limits.slots - 1).u32(limits.slots - 1);
        out.u32(if client.revoked.get() > 0 { SOME_STATE_REVOKED } else { 0 });
        let is_retry = asked.number == slot.number;
        match &slot.reply {
            Reply::Pending if is_retry => return Err(Status::DELAY),
            Reply::Cached(_) | Reply::Uncached if is_retry => {
                Status::SEQ_FALSE_RETRY.unless(slot.digest == digest)?;
                self.replay = Some(slot.reply.clone());
                return Ok(());
            }
            Reply::Pending => return Err(Status::SEQ_MISORDERED),
            _ => Status::SEQ_MISORDERED.unless(asked.number == slot.number.wrapping_add(1))?,
        }
        self.limit = match asked.must_cache && limits.cached_bytes < limits.reply_bytes {
            true => (limits.cached_bytes as usize, Status::REP_TOO_BIG_TO_CACHE),
            false => (limits.reply_bytes as usize, Status::REP_TOO_BIG),
        };
        self.check_room(0, out)?;
        *slot = Slot { number: asked.number, digest, reply: Reply::Pending };
        client.running.update(|running| running + 1);
        self.session = Some(session.clone());
        Ok(())
    }

    /// Any connection from the client's address may use a session, so there is nothing to record.
    pub fn bind_connection(&self, session: u64, directions: u32, out: &mut Writer) -> Done {
        Status::NOT_ONLY_OP.unless(self.request.count == 1)?;
        self.server.clients.borrow().session(self.call.peer, session)?;
        let granted = match directions {
            1 | 2 => directions,
            3 | 7 => 3,
            _ => return Err(Status::INVAL),
        };
        write_session(session, out).u32(granted).bool(false);
        Ok(())
    }

    pub fn destroy_session(&self, id: u64) -> Done {
        let is_own = self.session.as_ref().is_some_and(|own| own.id == id);
        Status::NOT_ONLY_OP.unless(!is_own || self.index + 1 == self.request.count)?;
        let mut clients = self.server.clients.borrow_mut();
        clients.session(self.call.peer, id)?;
        clients.remove_session(id);
        Ok(())
    }

    pub async fn destroy_client(&self, id: u64) -> Done {
        let client = self.server.clients.borrow().get(self.call.peer, id)?;
        Status::CLIENTID_BUSY.unless(!self.has_state(&client))?;
        // Once it has been unmounted, a share may be deleted.
        join_all(self.server.dismiss(&client, Parting::Asked)).await;
        Ok(())
    }

    pub async fn reclaim_complete(&self, is_for_one: bool) -> Done {
        if is_for_one {
            return self.file().map(drop);
        }
        let client = self.client()?;
        Status::COMPLETE_ALREADY.unless(client.is_reclaiming.replace(false))?;
        let shares: Vec<_> = client.tenancies.borrow().keys().copied().collect();
        // What fails here is done with the next renewal.
        join_all(shares.into_iter().map(|share| self.server.tenancy(&client, share))).await;
        Ok(())
    }
}

fn write_session(id: u64, out: &mut Writer) -> &mut Writer {
    out.u64(id).u64(0)
}
